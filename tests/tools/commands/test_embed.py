"""`flowprofile embed`, run as a subprocess."""

import csv
import json

import cv2
import numpy as np
import pytest

from flowprofile.stream import Source
from flowprofile.stream.errors import InputError
from flowprofile.tools.embeddings import video
from flowprofile.tools.validation.metrics import is_helix
from support.clips import write_clip
from support.command import run_flowprofile
from support.periodic_clips import create_linear_phase, render_blob

PHASES = {
    "a.mp4": create_linear_phase(120, 25),
    "=1+$x^{$ 日本.mp4": create_linear_phase(100, 21.5, 2),
}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    input_directory = tmp_path_factory.mktemp("embed")
    for name, phase in PHASES.items():
        clip = (255 * render_blob(phase + 0.7 * np.sin(phase), side=64)).astype(np.uint8)
        write_clip(input_directory / name, clip)
    (input_directory / "007").mkdir()
    for index in range(20):
        cv2.imwrite(str(input_directory / "007" / f"{index}.png"), clip[0])
    write_clip(input_directory / "short.mp4", clip[:9])
    (input_directory / "notes.mp4").write_text("not a video")
    return input_directory


def load_outputs(stem):
    assert cv2.imread(f"{stem}.png").std() > 10
    with stem.with_suffix(".csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file)), json.loads(stem.with_suffix(".json").read_text())


def get_columns(rows, *names):
    return np.array([[float(row[name]) for name in names] for row in rows])


@pytest.mark.slow
def test_single_video_saves_helix_and_rhythm(input_directory, tmp_path):
    result = run_flowprofile(
        "embed", "a.mp4", "-o", tmp_path / "new", "--xi-t", "0.85", cwd=input_directory
    )
    assert (result.returncode, result.stderr) == (0, "")
    rows, summary = load_outputs(tmp_path / "new" / "a-embedding")
    assert is_helix(get_columns(rows, "x", "y", "z"), PHASES["a.mp4"])
    np.testing.assert_allclose(
        get_columns(rows, "frame", "time_s"), np.outer(range(120), [1, 0.04])
    )
    assert summary["xi_t"] == 0.85
    assert summary["period_s"] == pytest.approx(1, abs=0.03)
    assert f"120 frames, {summary['cycles']:.1f} cycles" in result.stdout


@pytest.mark.slow
def test_several_videos_are_aligned_and_formula_like_name_is_escaped(input_directory, tmp_path):
    result = run_flowprofile("embed", *PHASES, "-o", tmp_path, cwd=input_directory)
    assert (result.returncode, result.stderr) == (0, "")
    rows, summary = load_outputs(tmp_path / "a-joint-embedding")
    assert [row["video"] for row in rows] == ["a.mp4"] * 120 + ["./=1+$x^{$ 日本.mp4"] * 100
    assert summary["match"] > 0.8
    first, second = (
        phase[entry["poses"]]
        for phase, entry in zip(PHASES.values(), summary["videos"], strict=True)
    )
    assert np.cos(first - second).min() > np.cos(np.radians(30))


@pytest.mark.slow
def test_directory_of_identical_frames_has_no_rhythm(input_directory, tmp_path):
    result = run_flowprofile("embed", "007", "-o", tmp_path, cwd=input_directory)
    assert (result.returncode, result.stderr) == (0, "")
    rows, summary = load_outputs(tmp_path / "007-embedding")
    assert {(row["video"], row["x"], row["phase"]) for row in rows} == {("./007", "0.0", "")}
    assert (summary["cycles"], summary["period_s"]) == (0, None)
    assert summary["reason"] in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["short.mp4"], "short.mp4: an embedding needs at least 16 frames, not 9"),
        (["a.mp4", "missing.mp4"], "missing.mp4: no such file"),
        (["a.mp4", "notes.mp4"], "notes.mp4"),
        (["a.mp4", "--xi-t", "2"], "from 0 to 1"),
        (["a.mp4", "--max-fps", "0"], "max_fps"),
        (["a.mp4", "-o", "notes.mp4"], "notes.mp4 is not a"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(
    input_directory, tmp_path, arguments, message
):
    result = run_flowprofile("embed", "-o", tmp_path / "new", *arguments, cwd=input_directory)
    assert result.returncode == 1
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert not (tmp_path / "new").exists()


def test_crops_are_the_requested_frames_without_second_decode(tmp_path):
    clip = np.zeros((30, 32, 32, 3), np.uint8)
    clip[..., 0] = 8 * np.arange(30)[:, None, None]
    decoded = video.DecodedVideo(Source(path := write_clip(tmp_path / "red.mp4", clip)), None)
    path.unlink()
    colors = [image.mean(axis=(0, 1)) for image in decoded.crop_frames([29, 0, 12])]
    np.testing.assert_allclose(colors, [[232, 0, 0], [0, 0, 0], [96, 0, 0]], atol=3.9)


def test_live_source_is_rejected_without_being_opened(monkeypatch):
    monkeypatch.delattr(video, "probe")
    with pytest.raises(InputError, match="is live") as error:
        video.check_recording("rtsp://admin:hunter2@127.0.0.1/live", None)
    assert "hunter2" not in str(error.value)


def test_long_video_is_rejected_before_decoding(input_directory, monkeypatch):
    monkeypatch.setattr(video, "MAX_FRAME_COUNT", 100)
    with pytest.raises(InputError, match=r"about 120 frames.* --max-fps"):
        video.check_recording(str(input_directory / "a.mp4"), None)
    source = video.check_recording(str(input_directory / "a.mp4"), 12.5)
    assert len(video.DecodedVideo(source, 12.5).clip) == 60
