"""Lost frames and truncated keyframes in H.264 and H.265."""

from statistics import median_low

import av
import numpy as np
import pytest

from flowprofile.nodes import Pipeline, Settings
from flowprofile.stream import Source, read_frames
from flowprofile.stream.video import ffmpeg
from flowprofile.stream.video.bitstream import is_hevc_keyframe_damaged
from flowprofile.stream.video.damage import FrameGapCounter
from flowprofile.stream.video.frame_builder import FrameBuilder
from flowprofile.stream.video.reader import open_input
from support.clips import generate_moving_square, write_clip

IMAGES = list(generate_moving_square(60, width=320, height=240, side=32))
KEYFRAME_INTERVAL = 20
MAX_ERROR = 10  # mean absolute error: intact frames have 4, and gray ones 40
X265_PARAMETERS = "log-level=none:scenecut=0:info=0:"
ENCODERS = {
    "h265": ("libx265", {"x265-params": X265_PARAMETERS + "pools=none:bframes=0:open-gop=0"}),
    "h265_open_gop": ("libx265", {"x265-params": X265_PARAMETERS + "pools=none:b-adapt=0"}),
    "h265_slices": ("libx265", {"x265-params": X265_PARAMETERS + "pools=2:slices=3:bframes=0"}),
    "h264": ("libx264", {"tune": "zerolatency"}),
    "h264_baseline": ("libx264", {"profile": "baseline", "x264-params": "scenecut=0"}),
    "h264_scaling_lists": ("libx264", {"x264-params": "cqm=jvt:bframes=0:scenecut=0"}),
}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clips")
    return {
        name: write_clip(
            directory / f"{name}.mp4",
            IMAGES,
            codec=codec,
            options=options,
            keyframe_every=KEYFRAME_INTERVAL,
        )
        for name, (codec, options) in ENCODERS.items()
    }


def rewrite_packets(input_path, output_path, frame_index, transform):
    """Copy a clip, with `transform` applied to one frame's bytes. An empty result drops it."""
    with av.open(input_path) as reader, av.open(output_path, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        packets = [packet for packet in reader.demux(video=0) if packet.size]
        target_pts = sorted(packet.pts for packet in packets)[frame_index]
        for original in packets:
            if data := transform(bytes(original)) if original.pts == target_pts else original:
                packet = av.Packet(bytes(data))
                packet.pts, packet.dts = original.pts, original.dts
                packet.time_base, packet.is_keyframe = original.time_base, original.is_keyframe
                packet.stream = stream
                writer.mux(packet)
    return output_path


def convert_to_transport_stream(input_path, directory):
    return rewrite_packets(input_path, directory / "intact.ts", 0, bytes)


def get_damaged_indices(frames):
    return [frame.index for frame in frames if frame.damaged]


def compute_max_error(frames):
    return max(np.abs(f.rgb.astype(int) - IMAGES[f.index]).mean() for f in frames)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_intact_video_is_not_flagged(clips, encoder, caplog):
    frames = list(read_frames(clips[encoder]))
    assert [frame.index for frame in frames] == list(range(60))
    assert not get_damaged_indices(frames) and not caplog.records


@pytest.mark.parametrize(("lost_index", "suffix"), [(20, "ts"), (25, "ts"), (25, "mkv")])
@pytest.mark.parametrize("encoder", [name for name in ENCODERS if name != "h265_open_gop"])
def test_lost_frame_is_counted_and_concealed(clips, tmp_path, caplog, encoder, lost_index, suffix):
    path = rewrite_packets(clips[encoder], tmp_path / f"a.{suffix}", lost_index, lambda _: b"")
    frames = list(read_frames(path))
    assert [frame.index / 25 for frame in frames] == pytest.approx([f.time_s for f in frames])
    assert get_damaged_indices(frames) == [f.index for f in frames if lost_index < f.index < 40]
    if lost_index % KEYFRAME_INTERVAL:
        assert [frame.index for frame in frames] == [i for i in range(60) if i != lost_index]
    assert compute_max_error(frames) < MAX_ERROR
    assert "damaged" in caplog.text


@pytest.mark.parametrize(("kept_fraction", "threaded"), [(0.3, True), (0.9, False)])
@pytest.mark.parametrize("encoder", ["h265", "h265_open_gop", "h265_slices", "h264"])
def test_truncated_keyframe_is_concealed(
    clips, tmp_path, monkeypatch, caplog, encoder, kept_fraction, threaded
):
    if threaded:
        monkeypatch.setattr(ffmpeg, "MIN_THREADED_PIXELS", 0)
    intact = convert_to_transport_stream(clips[encoder], tmp_path)
    path = rewrite_packets(
        intact, tmp_path / "a.ts", 20, lambda data: data[: int(kept_fraction * len(data))]
    )
    frames = list(read_frames(path))
    damaged_indices = get_damaged_indices(frames)
    assert len(frames) == 60 and "damaged" in caplog.text
    assert set(range(20, 40)) <= set(damaged_indices) <= set(range(16, 40))
    assert compute_max_error(frames) < MAX_ERROR


@pytest.mark.parametrize("encoder", ["h265", "h265_slices"])
def test_keyframe_check_detects_missing_bytes_at_any_offset(clips, tmp_path, encoder):
    with av.open(convert_to_transport_stream(clips[encoder], tmp_path)) as reader:
        extradata = reader.streams.video[0].codec_context.extradata
        data = [bytes(packet) for packet in reader.demux() if packet.is_keyframe][1]
    assert not is_hevc_keyframe_damaged(av.Packet(data), extradata)
    for offset in range(len(data) // 2, len(data) - 1400, len(data) // 20):
        for damaged in data[:offset], data[:offset] + data[offset + 1400 :]:
            assert is_hevc_keyframe_damaged(av.Packet(damaged), extradata), offset


def test_live_h264_decoder_reports_truncated_keyframe(clips, tmp_path, monkeypatch):
    monkeypatch.setattr(ffmpeg, "MIN_THREADED_PIXELS", 0)
    intact = convert_to_transport_stream(clips["h264"], tmp_path)
    path = rewrite_packets(intact, tmp_path / "a.ts", 20, lambda data: data[: len(data) // 2])
    with open_input(Source(path), low_latency=True) as video_input:
        assert sum(decoded.damaged for decoded in video_input.decode_frames()) == KEYFRAME_INTERVAL


def count_lost_frames(video_input):
    builder = FrameBuilder(camera="", width=64, max_fps=None, device="cpu")
    builder.attach_input(video_input)
    return len(list(builder.build_frames(video_input.decode_frames()))), builder.lost_count


@pytest.mark.parametrize(
    ("encoder", "lost_index"), [("h264", 19), ("h265", 39), ("h265_open_gop", 25)]
)
def test_lost_unreferenced_frame_is_counted(clips, tmp_path, encoder, lost_index):
    path = rewrite_packets(clips[encoder], tmp_path / "a.ts", lost_index, lambda _: b"")
    with open_input(Source(path)) as video_input:
        assert count_lost_frames(video_input) == (59, 1)


@pytest.mark.parametrize(
    ("intervals", "expected"),
    [
        ([1] * 20 + [2, 3] + [1] * 5, 3),
        ([1] * 20 + [2] * 20, 0),  # a change of rate
        ([1] * 20 + [1.6, 0.4] + [1] * 5, 0),  # jitter
        ([1] * 20 + [2.6] + [1] * 5, 0),  # not a whole number of frames
        ([1] * 20 + [30] + [1] * 5, 0),  # a pause
        ([1, 1, 1, 2] * 20, 0),  # a variable rate
    ],
)
def test_gap_is_counted_only_at_constant_rate(intervals, expected):
    counter = FrameGapCounter()
    nominal_intervals = [median_low([1, *intervals[:i]][-5:]) for i in range(len(intervals))]
    assert (
        sum(map(counter.count_lost_frames, intervals, nominal_intervals, strict=True)) == expected
    )


def test_joining_live_stream_between_keyframes_loses_no_frame(tmp_path, monkeypatch):
    path = write_clip(tmp_path / "a.ts", IMAGES[:10], fps=10, options={"tune": "zerolatency"})
    with open_input(Source(path)) as video_input:
        monkeypatch.setattr(Source, "live", True)
        video_input.fps = None  # as RTSP often leaves it
        assert not video_input.decode_packet(
            av.Packet(b"\0\0\1\x41\xff\xff")
        )  # a slice without its headers
        assert count_lost_frames(video_input) == (10, 0)


def test_intra_refresh_ends_damage(tmp_path):
    options = {"tune": "zerolatency", "x264-params": "intra-refresh=1:keyint=10"}
    clip = write_clip(tmp_path / "intact.ts", IMAGES, options=options, keyframe_every=10)
    frames = read_frames(rewrite_packets(clip, tmp_path / "a.ts", 25, lambda _: b""))
    assert get_damaged_indices(frames) == list(range(26, 40))


def test_frames_before_first_keyframe_are_discarded(clips, tmp_path):
    path = rewrite_packets(clips["h265"], tmp_path / "a.ts", 0, lambda _: b"")
    frames = list(read_frames(path))
    assert len(frames) == 40 and not get_damaged_indices(frames)


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_variable_frame_rate_and_scene_cut_are_not_damage(tmp_path, codec):
    images = IMAGES[:20] + [255 - image for image in IMAGES[20:40]]
    times_s = np.cumsum(np.random.default_rng(0).choice([0.04, 0.04, 0.2], 40)).tolist()
    path = write_clip(tmp_path / "a.mkv", images, codec=codec, times_s=times_s, keyframe_every=20)
    frames = list(read_frames(path))
    assert frames[-1].index == 39 and not get_damaged_indices(frames)


@pytest.mark.slow
@pytest.mark.parametrize("realtime", [False, True])
def test_status_reports_damage_and_lost_frames(clips, tmp_path, realtime):
    path = rewrite_packets(clips["h265"], tmp_path / "a.ts", 25, lambda _: b"")
    pipeline = Pipeline(Settings(cameras={"a": path}, device="cpu", width=64, realtime=realtime))
    messages = pipeline.subscribe("status/")
    with pipeline:
        status = [message.header for message in messages][-1]
    assert status["dropped"] == 60 - status["frames"] >= 1
    assert any("damaged video" in warning for warning in status["warnings"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "frame_count", "damaged_count"),
    [("h265_lost_frame.ts", 319, 139), ("h265_truncated_keyframes.ts", 320, 80)],
)
def test_real_damaged_recordings_are_concealed(data, name, frame_count, damaged_count):
    frames = list(read_frames(data.parent / "cases" / name, width=160))
    assert (len(frames), frames[-1].index) == (frame_count, 319)
    assert len(get_damaged_indices(frames)) == damaged_count
    assert max(np.abs(f.rgb.astype(int) - frames[0].rgb).mean() for f in frames) < 6
