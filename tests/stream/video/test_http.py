"""MJPEG, snapshots, authentication and HLS playlists, through `read_frames`."""

import base64
import gzip
import hashlib
import itertools
import resource
import time
from contextlib import closing
from urllib.request import parse_http_list, parse_keqv_list

import av
import cv2
import numpy as np
import pytest

from flowprofile.stream import Source, SourceError, read_frames
from flowprofile.stream.video import reader, timeouts
from flowprofile.stream.video.mjpeg import JpegSplitter
from flowprofile.stream.video.reader import open_input
from flowprofile.stream.video.source import LoginError
from support.clips import generate_moving_square, write_clip
from support.http_server import FRAGMENTED, serve_http

pytestmark = pytest.mark.slow

IMAGES = list(generate_moving_square(6, speed=20))
JPEGS = [cv2.imencode(".jpg", image[:, :, ::-1])[1].tobytes() for image in IMAGES]
MULTIPART = "multipart/x-mixed-replace;boundary=edge"


def take_frames(url, count):
    with closing(read_frames(url)) as frames:
        return list(itertools.islice(frames, count))


def get_image_indices(frames):
    errors = [[np.abs(f.rgb.astype(int) - image).mean() for image in IMAGES] for f in frames]
    return np.argmin(errors, axis=1).tolist()


def encode_part(jpeg, *, boundary=b"--edge\r\n", length_error=0):
    length = len(jpeg) + length_error
    return boundary + b"Content-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (
        length,
        jpeg,
    )


@pytest.mark.parametrize("content_type", [MULTIPART, "application/octet-stream"])
@pytest.mark.parametrize(
    "part_options",
    [
        {"boundary": b""},
        {"boundary": b"--edge\r\n--edge\r\n"},
        {"boundary": b"\r\n--other\n"},
        {"length_error": -2},
        {"length_error": 500},
    ],
)
def test_malformed_mjpeg_gives_every_frame_without_delay(content_type, part_options):
    def handle_get(request):
        request.send_head(Content_Type=content_type)
        request.wfile.write(b"".join(encode_part(jpeg, **part_options) for jpeg in JPEGS))
        request.server.stopped.wait()  # the last frame must not wait for another

    with serve_http(handle_get) as url:
        assert get_image_indices(take_frames(url, 6)) == list(range(6))


@pytest.mark.parametrize("chunk_size", [1, 7, 100_000])
def test_splitter_handles_thumbnails_progressive_scans_and_any_chunking(chunk_size):
    exif = b"\xff\xe1" + (len(JPEGS[1]) + 2).to_bytes(2) + JPEGS[1]
    options = [cv2.IMWRITE_JPEG_PROGRESSIVE, 1, cv2.IMWRITE_JPEG_RST_INTERVAL, 2]
    expected = [
        JPEGS[0][:2] + exif + JPEGS[0][2:],
        cv2.imencode(".jpg", IMAGES[0], options)[1].tobytes(),
    ]
    data, splitter = b"".join(map(encode_part, expected)), JpegSplitter()
    chunks = [data[offset : offset + chunk_size] for offset in range(0, len(data), chunk_size)]
    assert [image for chunk in chunks for image in splitter.split_images(chunk)] == expected


def test_truncated_jpeg_is_skipped_and_missing_end_marker_is_not(caplog):
    def handle_get(request):
        request.send_head(Content_Type=MULTIPART)
        jpegs = [JPEGS[0], JPEGS[1][: len(JPEGS[1]) // 2], JPEGS[2][:-2], JPEGS[3]]
        request.wfile.write(b"".join(map(encode_part, jpegs)))

    with serve_http(handle_get) as url:
        assert get_image_indices(take_frames(url, 3)) == [0, 2, 3]
    assert "damaged" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "content_type"),
    [(".jpg", "image/jpeg"), (".jpg", "text/plain"), (".png", "image/png")],
)
def test_snapshot_url_is_polled(suffix, content_type):
    images = iter(IMAGES)

    def handle_get(request):
        data = cv2.imencode(suffix, next(images)[:, :, ::-1])[1].tobytes()
        request.send_body(data, Content_Type=content_type)

    with serve_http(handle_get) as url:
        frames = take_frames(f"{url}/snapshot.cgi", 3)
    assert get_image_indices(frames) == [0, 1, 2]
    assert not any(frame.restart for frame in frames) and frames[-1].time_s > 0.19


def test_digest_login_is_reused_and_wrong_password_is_tried_once():
    logins = []

    def hash_fields(*values):
        return hashlib.md5(":".join(values).encode()).hexdigest()

    def handle_get(request):
        if header := request.headers["Authorization"]:
            fields = parse_keqv_list(parse_http_list(header.removeprefix("Digest ")))
            secret, target = hash_fields("admin:cam:p@ss"), hash_fields("GET", request.path)
            expected = hash_fields(secret, "123", fields["nc"], fields["cnonce"], "auth", target)
            logins.append(fields["response"] == expected)
            if logins[-1]:
                return request.send_body(JPEGS[0], Content_Type="image/jpeg")
        return request.send_head(
            401, WWW_Authenticate='Digest realm="cam", nonce="123", qop="auth"'
        )

    with serve_http(handle_get) as url:
        assert len(take_frames(url.replace("//", "//admin:p@ss@") + "/a?b=c", 2)) == 2
        with pytest.raises(LoginError, match="wrong user name or password"):
            take_frames(url.replace("//", "//admin:wrong@"), 1)
    assert logins == [True, True, False]


@pytest.mark.parametrize("content_type", [MULTIPART, "text/html"])
def test_response_without_video_is_an_error(content_type):
    with (
        serve_http(
            lambda request: request.send_body(b"<html>" * 9, Content_Type=content_type)
        ) as url,
        pytest.raises(SourceError, match=r"no complete JPEG|not video"),
    ):
        take_frames(url, 1)


@pytest.mark.parametrize(
    "options",
    [{}, {"hls_segment_type": "fmp4"}, {"hls_flags": "single_file"}, {"hls_enc": "1"}],
    ids=["mpegts", "fmp4", "byte_ranges", "aes"],
)
def test_hls_recording_is_read_through_redirect(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)  # the muxer writes the key to the working directory
    (tmp_path / "moved").mkdir()
    options = options | {"hls_time": "1", "hls_enc_key_url": "key", "hls_enc_key": "0" * 16}
    playlist = write_clip(
        tmp_path / "moved/a.m3u8", generate_moving_square(75), container_options=options
    )
    playlist.write_text(playlist.read_text().replace(f"file:{playlist.parent}/", ""))
    (tmp_path / "moved/key").write_text("0" * 16)

    def handle_get(request):
        if request.path == "/live":
            request.send_head(302, Location="/moved/a.m3u8")
        else:
            request.send_file(tmp_path)

    with serve_http(handle_get) as url:
        times_s = [frame.time_s for frame in read_frames(f"{url}/live")]
    assert times_s == pytest.approx(np.arange(75) / 25)


@pytest.mark.parametrize("fault", ["gzip", "missing_variant", 403, 404, 503])
def test_hls_recording_tolerates_server_fault(tmp_path, fault):
    write_clip(tmp_path / "a.m3u8", generate_moving_square(75), container_options={"hls_time": "1"})
    variants = ["absent.m3u8", "a.m3u8"] if fault == "missing_variant" else ["a.m3u8"]
    lines = [f"#EXT-X-STREAM-INF:BANDWIDTH=1000\n{variant}\n" for variant in variants]
    (tmp_path / "master.m3u8").write_text("".join(["#EXTM3U\n", *lines]))

    def handle_get(request):
        if fault == "gzip":
            data = gzip.compress((tmp_path / request.path[1:]).read_bytes())
            request.send_body(data, Content_Encoding="gzip")
        elif isinstance(fault, int) and request.path == "/a1.ts":
            request.send_head(fault)
        else:
            request.send_file(tmp_path)

    with serve_http(handle_get) as url, open_input(Source(f"{url}/master.m3u8")) as video_input:
        assert len(list(video_input.decode_frames())) == (50 if isinstance(fault, int) else 75)
        assert video_input.is_recording


@pytest.mark.parametrize("kind", ["concat", "hls", "concat_segment"])
def test_response_cannot_name_local_file(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    clip = write_clip(tmp_path / "local.ts", IMAGES)
    segment = clip.as_uri() if kind == "hls" else "a.ts"
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{segment}\n#EXT-X-ENDLIST\n"

    def handle_get(request):
        is_concat = kind == "concat" or request.path != "/a.mp4"
        request.send_head()
        request.wfile.write(
            b"ffconcat version 1.0\nfile local.ts\n" if is_concat else playlist.encode()
        )

    with serve_http(handle_get) as url, pytest.raises(SourceError):
        take_frames(f"{url}/a.mp4", 1)


@pytest.mark.parametrize("redirect_login", ["", "guest:other@"])
def test_login_is_sent_only_to_its_own_origin(redirect_login):
    target_logins = []

    def handle_target(request):
        if not (header := request.headers["Authorization"]):
            return request.send_head(401, WWW_Authenticate='Basic realm="target"')
        target_logins.append(base64.b64decode(header.removeprefix("Basic ")).decode())
        return request.send_body(JPEGS[0], Content_Type="image/jpeg")

    def handle_source(request):
        if not request.headers["Authorization"]:
            return request.send_head(401, WWW_Authenticate='Basic realm="source"')
        return request.send_head(302, Location=target_url.replace("//", f"//{redirect_login}"))

    with serve_http(handle_target) as target_url, serve_http(handle_source) as url:
        url = url.replace("//", "//admin:secret@")
        if redirect_login:
            assert len(take_frames(url, 1)) == 1
        else:
            with pytest.raises(LoginError):
                take_frames(url, 1)
    assert target_logins == (["guest:other"] if redirect_login else [])


def test_mp4_with_trailing_index_and_no_length_is_read_by_ranges(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (10, 240, 320, 3), np.uint8)
    data = write_clip(tmp_path / "a.mp4", images).read_bytes()

    def handle_get(request):
        start = int(request.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        headers = {"Content_Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}
        request.send_head(206, **headers) if request.headers["Range"] else request.send_head()
        request.wfile.write(data[start:])

    with serve_http(handle_get) as url:
        assert len(list(read_frames(f"{url}/a.mp4"))) == 10


@pytest.mark.parametrize(
    ("name", "options", "headers", "is_live"),
    [
        ("a.mkv", {}, {}, False),
        ("a.mkv", {"live": "1"}, {}, True),
        ("a.mp4", FRAGMENTED, {"Content_Disposition": "attachment"}, False),
        ("a.mp4", FRAGMENTED, {}, True),
    ],
)
def test_slow_download_is_not_live(tmp_path, monkeypatch, name, options, headers, is_live):
    monkeypatch.setattr(reader, "DOWNLOAD_PROBE_S", 0)
    data = write_clip(tmp_path / name, IMAGES, container_options=options).read_bytes()

    def handle_get(request):
        request.send_head(**headers)
        request.wfile.write(data[:-100])
        time.sleep(0.2)
        request.wfile.write(data[-100:])

    with serve_http(handle_get) as url, open_input(Source(f"{url}/{name}")) as video_input:
        assert (video_input.source.live, video_input.is_recording) == (is_live, not is_live)


def test_go2rtc_response_that_ends_at_once_is_not_a_recording(tmp_path):
    data = write_clip(tmp_path / "a.mp4", IMAGES, container_options=FRAGMENTED).read_bytes()

    def handle_get(request):
        request.send_head()
        request.wfile.write(data)

    with serve_http(handle_get) as url, pytest.raises(SourceError, match="has stopped"):
        list(read_frames(f"{url}/api/stream.mp4?src=door"))


def test_timeout_follows_packet_interval(monkeypatch):
    clock_s, timeout = [0.0], timeouts.AdaptiveTimeout()
    monkeypatch.setattr(timeouts, "time", type("Clock", (), {"monotonic": lambda: clock_s[0]}))

    def generate_packets():
        for interval_s in [0, 5, 5, 5, 0.04, 0.04, 0.04, 0.04, 5]:
            clock_s[0] += interval_s
            yield av.Packet(b"x")

    actual = [timeout.timeout_s for _ in timeout.measure_packets(generate_packets())]
    assert actual == [15, 15, 12, 12, 12, 12, 12, 4, 4]  # the last packet came after a timeout


@pytest.mark.parametrize("kind", ["file", "directory", "http", "rtsp"])
def test_descriptor_exhaustion_is_named(tmp_path, kind):
    clip = write_clip(tmp_path / "a.mp4", IMAGES)
    next(read_frames(clip))  # imports need descriptors too
    location = {"file": clip, "directory": tmp_path}.get(kind, f"{kind}://localhost:1/a")
    frames, limits = read_frames(location), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(SourceError, match="out of file descriptors"):
            next(frames)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
