"""`flowprofile summarize`, as a user runs it."""

import json
import os
import signal

import cv2
import numpy as np
import pytest

from flowprofile.stream import read_frames, summarize
from support.clips import generate_moving_square, write_clip
from support.command import BackgroundCommand, parse_headers, run_flowprofile
from support.summaries import hash_files, read_png
from support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_mirrors_tree_and_reports_bad_files_last(tmp_path):
    tree, output_directory = tmp_path / "tree", tmp_path / "out"
    (tree / "run" / "frames").mkdir(parents=True)
    (tree / "walk").mkdir()
    write_clip(tree / "walk" / "é 1%.mp4", generate_moving_square(20))
    for i, array in enumerate(generate_moving_square(12)):
        cv2.imwrite(str(tree / "run" / "frames" / f"img{i}.png"), array)
    (tree / "run" / "broken.mp4").write_text("not a video")
    (tree / "walk" / "empty.avi").touch()
    (tree / "walk" / "._é 1%.mp4").write_text("left by macOS")
    (tree / "labels.csv").touch()

    result = run_flowprofile("summarize", tree, "-o", output_directory, "-r", 2)

    assert result.returncode == 1
    assert result.stdout == ""
    broken, empty, last = result.stderr.splitlines()[-3:]
    assert ("broken.mp4: " in broken, "empty.avi: " in empty, "2 inputs" in last) == (True,) * 3
    assert "1 .csv" in result.stderr
    assert set(hash_files(output_directory)) == {
        "manifest.jsonl",
        "run/frames.png",
        "walk/é 1%.png",
    }
    header, *clips = map(json.loads, (output_directory / "manifest.jsonl").read_text().splitlines())
    assert (header["format"], header["settings"]["r"], header["settings"]["window"]) == (1, 2, None)
    for clip, count in zip(clips, (12, 20), strict=True):
        (image,) = clip["images"]
        assert (image["first"], image["last"], len(image["top"])) == (0, count - 1, 2)
        expected = summarize(read_frames(clip["source"]), r=2)
        np.testing.assert_array_equal(read_png(output_directory / image["path"]), expected)


@pytest.mark.parametrize(
    "options", [("--window", 12, "--stride", 5), ("--window", "0.6s", "--stride", "0.3s", "-r", 2)]
)
def test_window_images_equal_those_of_run(tmp_path, options):
    other_scene = np.random.default_rng(0).integers(0, 256, (120, 160), np.uint8)
    other_scene = cv2.resize(other_scene[:12, :16], (160, 120))
    arrays = [*generate_moving_square(33), *(np.roll(other_scene, i, axis=1) for i in range(24))]
    times = [(i + 4 * (i > 12)) / 25 for i in range(len(arrays))]
    clip = write_clip(tmp_path / "clip.mp4", arrays, times_s=times)

    live = run_flowprofile("run", clip, "--out", tmp_path / "live", "--jsonl", *options)
    assert run_flowprofile("summarize", clip, "-o", tmp_path / "out", *options).returncode == 0

    published = parse_headers(live.stdout, "fpi")
    images = json.loads((tmp_path / "out/manifest.jsonl").read_text().splitlines()[1])["images"]
    assert 33 in [image["first"] for image in images], "the cut restarts the window"
    for image, header in zip(images, published, strict=True):
        assert all(image[key] == header[key] for key in ("first", "last", "top", "still", "time_s"))
        saved = read_png(tmp_path / "out" / image["path"])
        np.testing.assert_array_equal(saved, read_png(header["path"]))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_run_resumes_to_identical_files(tmp_path, signal_number):
    (tmp_path / "tree").mkdir()
    clip = write_clip(tmp_path / "clip.mp4", generate_moving_square(40))
    for i in range(16):
        os.link(clip, tmp_path / "tree" / f"{i}.mp4")
    command = ("summarize", tmp_path / "tree", "--stride", 4, "-o")
    with BackgroundCommand(*command, tmp_path / "out") as running:
        wait_until(lambda: len(list(tmp_path.glob("out/*/"))) >= 4)
        running.wait_for_exit(signal_number)
    assert "Traceback" not in "".join(running.stderr_lines)
    assert all(read_png(path).shape == (120, 160, 3) for path in tmp_path.glob("out/*/*.png"))

    assert run_flowprofile(*command, tmp_path / "out").returncode == 0
    assert run_flowprofile(*command, tmp_path / "whole").returncode == 0
    assert hash_files(tmp_path / "out") == hash_files(tmp_path / "whole")


def test_compare_draws_eight_distinct_panels(tmp_path):
    clip = write_clip(tmp_path / "$a_$b^.mp4", generate_moving_square(20))
    result = run_flowprofile("summarize", clip, "--compare", "-o", tmp_path / "sheet.png")
    assert result.returncode == 0, result.stderr
    sheet = read_png(tmp_path / "sheet.png")
    panels = [sheet[y : y + 200, x : x + 200] for y in (100, 450) for x in range(150, 1400, 385)]
    assert len({round(panel.mean(), 1) for panel in panels}) == 8


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["missing.mp4"], "missing.mp4: No such file"),
        (["."], "no videos or numbered frames"),
        (["rtsp://admin:secret@127.0.0.1/x"], "reads files and directories"),
        (["a.mp4", "--window", "2.5"], "window is a whole number"),
        (["a.mp4", "--window", 2000, "--method", "exact"], "at most 1000 frames"),
        (["a.mp4", "--compare", "--stride", 4], "whole clip"),
    ],
)
def test_usage_error_prints_one_line_and_writes_nothing(tmp_path, arguments, text):
    result = run_flowprofile("summarize", *arguments, "-o", "out", cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert text in line
    assert "secret" not in line
    assert not any(tmp_path.iterdir())
