"""`CaptureThread` on files, RTSP, HLS, MJPEG and endless MP4, with outages and lag."""

import threading
import time
from contextlib import contextmanager
from itertools import groupby
from types import SimpleNamespace

import cv2
import numpy as np
import psutil
import pytest

from flowprofile.nodes.capture import camera
from flowprofile.nodes.capture.camera import CaptureThread
from flowprofile.stream import Source, SourceError, read_frames
from flowprofile.stream.video import reader, timeouts
from flowprofile.stream.video.ffmpeg import FfmpegInput
from flowprofile.tools.synthetic.rtsp import VIEWER_USER, find_free_port
from support.clips import generate_moving_square, write_clip
from support.http_server import FRAGMENTED, serve_http
from support.rtsp import (
    LOGIN,
    PASSWORD,
    SECRET,
    create_rtsp_server,
    publish_clip,
    serve_mjpeg,
    write_camera_clip,
)
from support.waiting import wait_until

SEGMENT_FRAME_COUNT = 5


class CaptureLog:
    """A capture thread, and the frames and statuses that it has delivered."""

    def __init__(self, location, on_frame, options):
        def handle_frame(frame):
            self.frames.append(frame)
            on_frame(frame)

        self.frames, self.statuses = [], []
        self.camera = CaptureThread(
            "cam",
            Source(location),
            on_frame=handle_frame,
            on_status=self.statuses.append,
            **options,
        )

    def get_states(self):
        return [state for state, _ in groupby(status.state for status in self.statuses)]

    def wait_for_frames(self, count):
        """Return the next `count` frames."""
        start = len(self.frames)
        wait_until(lambda: len(self.frames) >= start + count)
        return self.frames[start : start + count]


@contextmanager
def run_camera(location, *, on_frame=lambda frame: None, **options):
    """Yield a `CaptureLog`. On exit, stop the thread and check that the frames are in order."""
    log = CaptureLog(location, on_frame, options)
    log.camera.start()
    try:
        yield log
    finally:
        log.camera.stop()
        assert log.camera.join(10)
    assert (np.diff([frame.index for frame in log.frames]) > 0).all()
    assert (np.diff([frame.time_s for frame in log.frames]) > 0).all()


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_camera_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture
def short_clip(tmp_path):
    return write_clip(tmp_path / "short_clip.mp4", generate_moving_square(10))


@pytest.fixture
def server(tmp_path):
    with create_rtsp_server(tmp_path) as server:
        yield server


def test_file_loses_no_frame_with_slow_consumer(short_clip):
    with run_camera(short_clip, on_frame=lambda frame: time.sleep(0.7 * (frame.index == 3))) as log:
        log.camera.join()
    assert [frame.index for frame in log.frames] == list(range(10))
    assert log.get_states() == ["connecting", "online", "ended"]
    assert log.camera.duration_s == 0.4 and log.camera.status.error is None


@pytest.mark.parametrize("realtime", [False, True])
def test_loop_continues_index_and_time(short_clip, realtime):
    with run_camera(short_clip, loop=True, realtime=realtime) as log:
        log.wait_for_frames(25)
    frames = log.frames[:25]
    assert [frame.time_s for frame in frames] == pytest.approx([f.index / 25 for f in frames])
    assert [frame.index for frame in frames if frame.restart] == [10, 20]
    if realtime:
        assert frames[-1].wall_s - frames[0].wall_s > 0.8


@pytest.mark.parametrize("realtime", [False, True])
def test_unreadable_file_ends_with_error(tmp_path, realtime):
    (tmp_path / "a.mp4").touch()
    with run_camera(tmp_path / "a.mp4", loop=True, realtime=realtime) as log:
        log.camera.join()
    assert isinstance(log.statuses[-1].error, SourceError) and "empty" in log.statuses[-1].cause


@pytest.mark.slow
def test_consumer_exception_ends_live_camera():
    with (
        serve_mjpeg(PASSWORD) as host,
        run_camera(f"http://{LOGIN}@{host}/", on_frame=lambda _: 1 / 0) as log,
    ):
        log.camera.join()
    assert isinstance(log.statuses[-1].error, ZeroDivisionError)


@pytest.mark.slow
def test_reconnect_includes_downtime_and_leaks_no_descriptor(server, clip):
    def count_descriptors():
        wait_until(lambda: sum(t.name == "demux cam" for t in threading.enumerate()) == 1)
        return psutil.Process().num_fds()

    with (
        publish_clip(server, "cam", clip) as publisher,
        run_camera(server.get_url("cam", LOGIN)) as log,
    ):
        log.wait_for_frames(3)
        descriptor_count = count_descriptors()
        for _ in range(3):
            publisher.stop()
            wait_until(lambda: log.camera.status.state == "offline")
            time.sleep(0.3)
            before = log.frames[-1]
            publisher.start()
            after = log.wait_for_frames(1)[0]
            assert after.restart and after.time_s - before.time_s >= 0.3
        assert count_descriptors() <= descriptor_count
    assert sum(frame.restart for frame in log.frames) == log.camera.status.reconnects == 3


@pytest.mark.parametrize("error", [SourceError, MemoryError])
def test_retries_back_off_and_continue(monkeypatch, error):
    attempt_times_s = []

    def fail_to_open(source, **_):
        attempt_times_s.append(time.monotonic())
        raise error("refused")

    monkeypatch.setattr(camera, "open_input", fail_to_open)
    monkeypatch.setattr(camera, "RETRY_DELAYS_S", (0.01, 0.08))
    with run_camera("rtsp://127.0.0.1/unused") as log:
        wait_until(lambda: len(attempt_times_s) > 15)
    assert (np.diff(attempt_times_s)[:8] >= [0.01, 0.02, 0.04, *[0.08] * 5]).all()
    assert log.get_states() == ["connecting", "offline"]


@pytest.mark.slow
def test_wrong_password_is_reported_and_not_retried_quickly(server, clip, caplog):
    with publish_clip(server, "cam", clip), run_camera(server.get_url("cam", f"{LOGIN}x")) as log:
        wait_until(lambda: sum(status.state == "offline" for status in log.statuses) >= 4)
    assert "wrong user name or password" in log.statuses[-1].cause
    assert server.log_path.read_text().count("closed: authentication failed") == 1
    assert caplog.text.count("wrong user name") == 1 and SECRET not in caplog.text


@pytest.mark.slow
def test_missing_password_is_reported_as_missing(server):
    with run_camera(server.get_url("cam")) as log:
        wait_until(lambda: "was given no password" in str(log.camera.status.cause))


@pytest.mark.slow
def test_stop_is_not_logged_as_outage(server, clip, caplog):
    with publish_clip(server, "cam", clip), run_camera(server.get_url("cam", LOGIN)) as log:
        log.wait_for_frames(3)
        caplog.clear()
    assert "offline" not in caplog.text


@pytest.mark.slow
def test_slow_decoder_skips_to_keyframes(server, clip, monkeypatch, caplog):
    def decode_slowly(self, packet, decode=FfmpegInput._run_decoder):
        time.sleep(0.1)
        return decode(self, packet)

    monkeypatch.setattr(FfmpegInput, "_run_decoder", decode_slowly)
    with publish_clip(server, "cam", clip), run_camera(server.get_url("cam", LOGIN)) as log:
        wait_until(lambda: sum(frame.restart for frame in log.frames) >= 3)
    gaps = np.diff([frame.index for frame in log.frames]) - 1
    assert [frame.restart for frame in log.frames[1:]] == list(gaps > 0)
    assert all(frame.index % 12 == 0 for frame in log.frames if frame.restart)
    assert all(frame.time_s == pytest.approx(frame.index / 25) for frame in log.frames)
    assert log.camera.status.dropped > 0 and log.get_states() == ["connecting", "online"]
    assert caplog.text.count("substream") == 1


@pytest.mark.slow
def test_video_that_never_decodes_is_offline(server, clip, monkeypatch):
    monkeypatch.setattr(FfmpegInput, "_run_decoder", lambda *_: None)
    monkeypatch.setattr(camera, "DECODE_TIMEOUT_S", 0.2)
    with publish_clip(server, "cam", clip), run_camera(server.get_url("cam", LOGIN)) as log:
        assert "cannot be decoded" in wait_until(lambda: log.camera.status.cause)


@pytest.mark.slow
def test_rate_change_and_wall_clock_step_cause_no_restart(server, clip, monkeypatch):
    with (
        publish_clip(server, "cam", clip) as publisher,
        run_camera(server.get_url("cam", LOGIN)) as log,
    ):
        for fps, step_s in [(25, 0), (5, 3600), (25, -7200)]:
            log.wait_for_frames(3)
            publisher.fps = fps
            monkeypatch.setattr(
                time, "time", lambda now=time.time, offset_s=step_s: now() + offset_s
            )
        log.wait_for_frames(5)
    steps_s = np.diff([frame.time_s for frame in log.frames]).round(3)
    assert [step_s for step_s, _ in groupby(steps_s)] == [0.04, 0.2, 0.04]
    assert not any(frame.restart for frame in log.frames)
    assert log.get_states() == ["connecting", "online"]


@pytest.mark.slow
def test_mjpeg_frames_use_arrival_time():
    with serve_mjpeg(PASSWORD, fps=10) as host, run_camera(f"http://{LOGIN}@{host}/") as log:
        frames = log.wait_for_frames(12)
    span_s = frames[-1].time_s - frames[0].time_s
    assert span_s == pytest.approx(frames[-1].wall_s - frames[0].wall_s, abs=0.05)


@pytest.mark.slow
def test_hls_packets_are_paced(tmp_path, clip):
    port = find_free_port()
    hls = {"hls": True, "hlsAddress": f"127.0.0.1:{port}", "hlsVariant": "mpegts"}
    with (
        create_rtsp_server(tmp_path, **hls) as server,
        publish_clip(server, "cam", clip),
        run_camera(f"http://{LOGIN}@127.0.0.1:{port}/cam/index.m3u8") as log,
    ):
        frames = log.wait_for_frames(60)
    assert np.diff([frame.time_s for frame in frames]) == pytest.approx(0.04)
    assert frames[-1].wall_s - frames[0].wall_s > 1.5


@pytest.mark.slow
def test_hls_recording_ends(tmp_path):
    write_clip(tmp_path / "a.m3u8", generate_moving_square(10))
    with (
        serve_http(lambda request: request.send_file(tmp_path)) as url,
        run_camera(url.replace("//", f"//{VIEWER_USER}@") + "/a.m3u8") as log,
    ):
        assert log.camera.join(60)
    assert len(log.frames) == 10 and log.get_states() == ["connecting", "online", "ended"]


def get_pixels(frames):
    return [frame.rgb.tobytes() for frame in frames]


@pytest.fixture
def disable_lag_skipping(monkeypatch):
    monkeypatch.setattr(camera, "MAX_LAG_S", 60)


def write_segments(directory, images, segment_type):
    """Write HLS segments a0, a1 and so on. Returns each frame's pixels."""
    directory.mkdir()
    options = {"hls_time": "0.2", "hls_list_size": "0", "hls_segment_type": segment_type}
    playlist = write_clip(
        directory / "a.m3u8",
        images,
        keyframe_every=SEGMENT_FRAME_COUNT,
        options={"tune": "zerolatency", "x264-params": "scenecut=0"},
        container_options=options,
    )
    return get_pixels(read_frames(playlist))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("segment_type", "end_tag"), [("mpegts", ""), ("mpegts", "#EXT-X-ENDLIST"), ("fmp4", "")]
)
@pytest.mark.usefixtures("disable_lag_skipping")
def test_stopped_playlist_is_offline_and_no_segment_is_repeated(
    tmp_path, monkeypatch, segment_type, end_tag
):
    monkeypatch.setattr(timeouts, "SEGMENT_TIMEOUT_S", 3)
    monkeypatch.setattr(timeouts, "INITIAL_TIMEOUT_S", 2)
    images = list(generate_moving_square(50))
    first_run = write_segments(tmp_path / "first", images[:35], segment_type)
    second_run = write_segments(tmp_path / "second", images[35:], segment_type)
    playlist, requests = SimpleNamespace(state=("first", 5, "")), []

    def handle_get(request):
        requests.append(request.path.partition(".")[0])
        directory, segment_count, last_line = playlist.state
        if request.path != "/a.m3u8":
            return request.send_file(tmp_path / directory)
        is_fmp4 = segment_type == "fmp4"
        lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:1", *['#EXT-X-MAP:URI="init.mp4"'] * is_fmp4]
        lines += [f"#EXTINF:0.2,\na{i}.{'m4s' if is_fmp4 else 'ts'}" for i in range(segment_count)]
        return request.send_body("\n".join([*lines, last_line, ""]).encode())

    with serve_http(handle_get) as url, run_camera(f"{url}/a.m3u8") as log:
        wait_until(lambda: log.frames)
        playlist.state = "first", 5, end_tag
        wait_until(lambda: requests.count("/a4") > 1 and log.camera.status.state == "offline")
        assert log.get_states() == ["connecting", "online", "offline"]
        playlist.state = "first", 7, ""  # it resumes
        wait_until(lambda: first_run[32] in get_pixels(log.frames))
        playlist.state = "second", 3, ""  # the encoder restarts, and reuses the names
        wait_until(lambda: second_run[12] in get_pixels(log.frames))
    actual = get_pixels(log.frames)
    positions = [(first_run + second_run).index(pixels) for pixels in actual]
    assert positions == sorted(set(positions))
    # The demuxer still holds up to two frames when a playlist stops.
    assert set(positions) >= set(range(10, 48)) - {23, 24, 33, 34} and positions[0] == 10


@pytest.mark.slow
@pytest.mark.usefixtures("disable_lag_skipping")
def test_endless_mp4_is_live_on_one_connection_and_reconnects(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "DOWNLOAD_PROBE_S", 0)
    clip = write_clip(
        tmp_path / "a.mp4",
        generate_moving_square(25),
        keyframe_every=5,
        container_options=FRAGMENTED,
    )
    requests, disconnect = [], threading.Event()

    def handle_get(request):
        requests.append(request.path)
        request.send_head(Content_Type="video/mp4")
        request.wfile.write(clip.read_bytes())
        while len(requests) > 1 or not disconnect.is_set():
            request.wfile.write(b"\0\0\0\x08free")  # an empty box
            time.sleep(0.05)

    with serve_http(handle_get) as url, run_camera(f"{url}/door.mp4") as log:
        wait_until(lambda: log.frames)
        disconnect.set()
        wait_until(lambda: len(log.frames) > 30)
        assert len(requests) == 2
    assert log.camera.live and log.camera.duration_s is None
    assert log.get_states() == ["connecting", "online", "offline", "online"]


def test_go2rtc_url_is_live_before_it_is_opened():
    assert Source("http://127.0.0.1:1984/api/stream.mp4?src=door").live


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "has_length"), [("a.mp4", True), ("a.mp4", False), ("a.mkv", False), ("a.ts", True)]
)
@pytest.mark.usefixtures("disable_lag_skipping")
def test_http_recording_ends(tmp_path, monkeypatch, name, has_length):
    monkeypatch.setattr(reader, "DOWNLOAD_PROBE_S", 30)
    options = FRAGMENTED if name == "a.mp4" else None
    clip = write_clip(tmp_path / name, generate_moving_square(10), container_options=options)

    def handle_get(request):
        request.send_head(**{"Content_Length": clip.stat().st_size} if has_length else {})
        request.wfile.write(clip.read_bytes())

    with serve_http(handle_get) as url, run_camera(f"{url}/{name}") as log:
        assert log.camera.join(60)
    assert len(log.frames) == 10 and log.get_states() == ["connecting", "online", "ended"]


@pytest.mark.slow
@pytest.mark.parametrize(("interval_s", "frame_count"), [(1.0, 4), (0.0, 10)])
@pytest.mark.usefixtures("disable_lag_skipping")
def test_timeout_spares_slow_camera_and_detects_freeze(monkeypatch, interval_s, frame_count):
    monkeypatch.setattr(timeouts, "READ_TIMEOUT_S", 0.6)
    jpeg = cv2.imencode(".jpg", next(generate_moving_square(1)))[1].tobytes()

    def handle_get(request):
        request.send_head(Content_Type="multipart/x-mixed-replace;boundary=edge")
        for _ in range(frame_count):
            request.wfile.write(b"--edge\r\n\r\n" + jpeg)
            time.sleep(interval_s)
        request.server.stopped.wait()

    with serve_http(handle_get) as url, run_camera(url) as log:
        wait_until(lambda: "offline" in log.get_states(), timeouts.INITIAL_TIMEOUT_S - 1)
    assert not any(frame.restart for frame in log.frames[:frame_count])
    assert len(log.frames) >= frame_count


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.usefixtures("disable_lag_skipping")
def test_camera_is_connecting_until_first_keyframe(tmp_path, monkeypatch, codec):
    monkeypatch.setattr(camera, "DECODE_TIMEOUT_S", 0.2)
    monkeypatch.setattr(camera, "CONNECTING_TIMEOUT_S", 60)
    clip = write_camera_clip(tmp_path, codec=codec, keyframe_every=72)
    with create_rtsp_server(tmp_path) as server, publish_clip(server, "cam", clip):
        time.sleep(0.2)  # miss the first keyframe
        with run_camera(server.get_url("cam", LOGIN)) as log:
            wait_until(lambda: log.frames)
    assert log.get_states() == ["connecting", "online"]
    assert not log.frames[0].damaged and not log.camera.status.damage_count
