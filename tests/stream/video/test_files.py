"""`read_frames` on generated files, image directories, and files from decoders' test suites."""

import gc
import os
from fractions import Fraction

import av
import cv2
import numpy as np
import psutil
import pytest

from flowprofile.stream import FlowprofileError, SourceError, read_frames
from flowprofile.stream.video.reader import probe
from support.clips import generate_moving_square, remux_clip, write_clip

IMAGES = list(generate_moving_square(50))
EXPECTED_ERRORS = {
    "sample_audio_only.mp4": "no video",
    "sample_fragmented_clearkey.mp4": "encrypted",
    "with-attached-pic.mp3": "no video",
}
# The frame count, the last frame's time, and the first frame's (height, width) at a width of 160.
EXPECTED_RESULTS = {
    "bear.h265": (30, 0.97, (90, 160)),  # no timestamps, and a false average rate
    "resolution_change_500frames-vp9.ivf": (500, 19.96, (90, 160)),  # every timestamp is 0
    "corrupted.mp4": (49, 4.9, (90, 160)),
    "video_90.mov": (3, 0.07, (284, 160)),
    "bbb_800x640_768kbps_30fps_avc_2b_firstpts_10_sec.mp4": (120, 3.97, (90, 160)),
    "pixel-motion-photo-2-hevc-tracks.mp4": (58, 2.1, (213, 160)),
    "sample.flv": (30, 0.97, (107, 160)),  # declares 1000 fps
    "discard_first_keyframe.mp4": (25, 0.96, (64, 64)),
    "0.ogg": (166, 5.73, (120, 160)),  # empty packets
}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "clip.mp4", IMAGES, keyframe_every=10)


def compute_error(frame, image):
    return np.abs(frame.rgb.astype(int) - image).mean()


def test_frames_have_correct_pixels_index_and_time(clip, device):
    frames = list(read_frames(clip, device=device))
    assert [frame.index for frame in frames] == list(range(50))
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(50) / 25)
    assert max(map(compute_error, frames, IMAGES, strict=True)) < 5
    assert not any(frame.restart for frame in frames)
    assert probe(clip) == (2, 50, 25)


@pytest.mark.parametrize(("width", "size"), [(640, (120, 160)), (150, (112, 150)), (1, (1, 1))])
def test_width_downscales_and_never_upscales(clip, width, size):
    frame = next(read_frames(clip, width=width))
    assert frame.size == size and frame.rgb.flags.c_contiguous


@pytest.mark.parametrize(("max_fps", "count"), [(5, 10), (10, 20), (24, 48), (25, 50), (99, 50)])
def test_max_fps_drops_frames_and_keeps_indices(clip, max_fps, count):
    frames = list(read_frames(clip, max_fps=max_fps))
    assert len(frames) == count
    assert all(frame.time_s == pytest.approx(frame.index / 25) for frame in frames)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_display_matrix_is_applied(tmp_path, quarter_turns, mirrored):
    def prepare(stream):
        stream.set_display_rotation(90 * quarter_turns, hflip=mirrored)

    path = write_clip(tmp_path / "a.mp4", IMAGES[:2], prepare=prepare)
    expected = np.rot90(IMAGES[1], quarter_turns)[:, :: -1 if mirrored else 1]
    assert compute_error(list(read_frames(path))[1], expected) < 5
    assert next(read_frames(path, width=60)).size == ((80, 60) if quarter_turns % 2 else (45, 60))


@pytest.mark.parametrize(("aspect", "size"), [(Fraction(4, 3), (90, 160)), (0.5, (120, 80))])
def test_pixels_are_made_square(tmp_path, aspect, size):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)

    path = write_clip(tmp_path / "a.mp4", IMAGES[:2], prepare=prepare)
    assert [frame.size for frame in read_frames(path)] == [size, size]


def test_interlaced_video_has_no_combing(tmp_path):
    fields = np.full((120, 160), 40, np.uint8)
    fields[::2, 40:80] = fields[1::2, 60:100] = 220
    path = write_clip(tmp_path / "a.mp4", [fields], options={"x264-params": "tff=1"})
    assert np.abs(np.diff(next(read_frames(path)).gray.astype(int), axis=0)).max() < 12


@pytest.mark.parametrize(
    "name", ["cam1:00.mp4", "100%d.mp4", "a b é.mp4", "-a.mp4", os.fsdecode(b"caf\xe9.mp4")]
)
def test_special_characters_in_file_name_are_literal(clip, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(clip.read_bytes())
    assert len(list(read_frames(name))) == 50


def test_percent_sign_in_image_name_is_not_a_pattern(tmp_path):
    cv2.imwrite(str(tmp_path / "a%03d.jpg"), IMAGES[0][:, :, ::-1])
    (frame,) = read_frames(tmp_path / "a%03d.jpg")
    assert compute_error(frame, IMAGES[0]) < 5


def test_single_frame_of_one_pixel_is_read(tmp_path):
    path = write_clip(tmp_path / "a.mp4", [np.full((1, 1), 99, np.uint8)], pixel_format="yuv444p")
    (frame,) = read_frames(path, width=640)
    assert frame.size == (1, 1) and compute_error(frame, 99) < 2


def test_non_utf8_metadata_is_tolerated(tmp_path):
    path = write_clip(
        tmp_path / "a.avi", IMAGES[:3], prepare=lambda s: s.metadata.update(title="cafe!")
    )
    assert b"cafe!" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"cafe!", b"caf\xe9!"))
    assert len(list(read_frames(path))) == 3


@pytest.mark.parametrize("size", [(160, 120), (1280, 720)])  # one decoder thread, and several
@pytest.mark.parametrize("damaged_index", [7, 17, 18, 19])
def test_damaged_packet_loses_only_its_own_frame(tmp_path, caplog, size, damaged_index):
    def corrupt_packet(index, packet):
        if index == damaged_index:
            packet.update(b"\xff" * packet.size)

    images = (cv2.resize(image, size) for image in IMAGES[:20])
    clip = write_clip(tmp_path / "a.mp4", images, keyframe_every=1)
    frames = list(read_frames(remux_clip(clip, tmp_path / "b.mp4", corrupt_packet), width=160))
    assert [round(frame.time_s * 25) for frame in frames] == [
        i for i in range(20) if i != damaged_index
    ]
    assert caplog.text.count("b.mp4: damaged") == 1


@pytest.mark.parametrize("name", ["a.mkv", "a.ts", "a.avi", "a.flv", "a.h264", "a.mp4"])
def test_truncated_recording_yields_its_intact_frames(tmp_path, name):
    options = {"movflags": "frag_keyframe+empty_moov"} if name == "a.mp4" else None
    path = write_clip(tmp_path / name, IMAGES, keyframe_every=5, container_options=options)
    os.truncate(path, path.stat().st_size * 3 // 4)
    frames = list(read_frames(path))
    assert 30 <= len(frames) < 50
    assert [frame.time_s for frame in frames[:30]] == pytest.approx(np.arange(30) / 25)
    assert max(map(compute_error, frames[:30], IMAGES[:30], strict=True)) < 5


def test_concatenated_recordings_restart_and_keep_time_continuous(tmp_path):
    parts = [IMAGES, generate_moving_square(10, width=320, height=180)]
    data = [write_clip(tmp_path / "part.ts", part).read_bytes() for part in parts]
    (tmp_path / "joined.ts").write_bytes(b"".join(data))
    frames = list(read_frames(tmp_path / "joined.ts"))
    assert [frame.size for frame in frames] == [(120, 160)] * 50 + [(180, 320)] * 10
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(60) / 25)
    assert [frame.index for frame in frames if frame.restart] == [50]


@pytest.mark.slow
def test_streams_that_appear_after_open_are_ignored(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (300, 120, 160), np.uint8)
    first = write_clip(tmp_path / "first.ts", noise)  # longer than FFmpeg reads at either end
    with av.open(first) as source, av.open(tmp_path / "writer.ts", "w") as writer:
        packet = next(source.demux())
        for stream in [writer.add_stream_from_template(packet.stream) for _ in range(40)]:
            copy = av.Packet(bytes(packet))
            copy.stream, copy.pts, copy.dts, copy.time_base = stream, 0, 0, packet.time_base
            writer.mux(copy)
    joined = tmp_path / "joined.ts"
    joined.write_bytes((tmp_path / "writer.ts").read_bytes().join([first.read_bytes()] * 2))
    assert len(list(read_frames(joined))) == 601


def test_variable_rate_and_pause_keep_their_times(tmp_path):
    times_s = [0, 0.04, 0.08, 0.5, 0.52, 90, 90.04]
    frames = list(read_frames(write_clip(tmp_path / "a.mkv", IMAGES[:7], times_s=times_s)))
    assert [frame.time_s for frame in frames] == pytest.approx(times_s)
    assert [frame.index for frame in frames if frame.restart] == [5]


def test_outlier_timestamp_is_ignored(tmp_path):
    def shift_timestamp(index, packet):
        packet.pts += 20 * 1000 * (index == 4)

    clip = write_clip(tmp_path / "a.mkv", IMAGES[:9], keyframe_every=1)
    frames = list(read_frames(remux_clip(clip, tmp_path / "b.mkv", shift_timestamp)))
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(9) / 25)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.mp4", lambda _: b"", "empty"),
        ("a.mp4", lambda _: b"<html>Not actual</html>", "not a video file"),
        ("a.txt", lambda _: b"Some notes.\n" * 500, "no video"),
        ("a.mp4", lambda clip: clip[: len(clip) // 2], "before its index was written"),
        ("a.y4m", lambda _: b"YUV4MPEG2 W9000 H9000 F25:1 Cmono\n", "over the limit"),
    ],
)
def test_unreadable_file_raises_one_line_error(clip, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content(clip.read_bytes()))
    with pytest.raises(SourceError, match=f"^{tmp_path / name}: .*{cause}.*$"):
        list(read_frames(tmp_path / name))


@pytest.mark.parametrize(
    "option", [{"width": 0}, {"width": 1.5}, {"max_fps": 0}, {"transport": "x"}, {"hwaccel": "x"}]
)
def test_error_names_invalid_option(clip, option):
    with pytest.raises(FlowprofileError, match=next(iter(option))):
        list(read_frames(clip, **option))


def test_hardware_decoding_gives_the_same_frames(clip, device):
    """On a GPU this is NVDEC. Elsewhere "auto" uses any available decoder, or software."""
    frames = list(read_frames(clip, hwaccel="cuda" if device.name == "cuda" else "auto"))
    assert len(frames) == 50 and max(map(compute_error, frames, IMAGES, strict=True)) < 5


def test_error_names_missing_camera():
    with pytest.raises(SourceError, match=r"^camera 97: "):
        next(read_frames(97))


def test_unreferenced_reader_closes_its_file(clip):
    gc.disable()
    try:
        next(read_frames(clip))
        assert str(clip) not in [file.path for file in psutil.Process().open_files()]
    finally:
        gc.enable()


def test_directory_is_read_in_natural_order(tmp_path, caplog):
    for index in range(12):
        name = f"frame{index}.{'PNG' if index % 2 else 'bmp'}"
        cv2.imwrite(str(tmp_path / name), IMAGES[index][:, :, ::-1])
    for name in ["._frame1.png", "notes.txt", "frame99.png"]:
        (tmp_path / name).write_bytes(b"")
    frames = list(read_frames(tmp_path))
    assert [compute_error(*pair) for pair in zip(frames, IMAGES[:12], strict=True)] == [0] * 12
    assert frames[-1].time_s == pytest.approx(11 / 25) and "damaged" in caplog.text
    assert next(read_frames(tmp_path, width=80)).size == (60, 80)


def test_directory_without_images_is_an_error(tmp_path):
    with pytest.raises(SourceError, match="no images"):
        next(read_frames(tmp_path))


@pytest.mark.slow
def test_real_files_decode_or_report_their_cause(data):
    paths = [*data.glob("awkward/*/*"), *data.glob("periodic/*.ogg")]
    assert {path.name for path in paths} >= {*EXPECTED_ERRORS, *EXPECTED_RESULTS}
    for path in paths:
        if path.name in EXPECTED_ERRORS:
            with pytest.raises(SourceError, match=f"{path.name}: .*{EXPECTED_ERRORS[path.name]}"):
                next(read_frames(path))
            continue
        frames = list(read_frames(path, width=160))
        times_s = [frame.time_s for frame in frames]
        assert times_s[0] == 0 and (np.diff(times_s) > 0.01).all(), path
        assert not any(frame.restart for frame in frames), path
        if path.name in EXPECTED_RESULTS:
            assert (len(frames), round(times_s[-1], 2), frames[0].size) == EXPECTED_RESULTS[
                path.name
            ], path
