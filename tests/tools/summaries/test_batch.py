"""The output directory of `summarize`: names, resuming, and what it must never overwrite."""

import os
import pickle
import shutil
from collections import namedtuple
from functools import partial

import cv2
import numpy as np
import pytest

from flowprofile.stream import read_frames, summarize
from flowprofile.stream.errors import InputError
from flowprofile.stream.offline import ExecutionOptions, SummaryOptions
from flowprofile.tools import jobs
from flowprofile.tools.summaries import batch
from flowprofile.tools.summaries.batch import summarize_all
from flowprofile.tools.summaries.inputs import InputScan
from flowprofile.tools.summaries.job import summarize_clip
from flowprofile.tools.summaries.manifest import Manifest, read_manifest
from support.clips import generate_moving_square, write_clip
from support.pooling import METHODS
from support.summaries import hash_files, read_png

WHOLE_CLIP = SummaryOptions("fpi", 1, 640, "fast")
SLIDING = SummaryOptions("fpi", 1, 640, "fast", "8", "4")


@pytest.fixture
def write_videos(tmp_path, monkeypatch):
    """Writes short videos, each of a different length, in the working directory."""
    monkeypatch.chdir(tmp_path)

    def write(*names, first_count=8):
        for count, name in enumerate(names, first_count):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            write_clip(tmp_path / "new.mp4", generate_moving_square(count)).rename(name)

    return write


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def run_summarize(output_directory, *locations, options=WHOLE_CLIP, cores=2):
    return summarize_all(locations, output_directory, options, device="cpu", cores=cores)


def get_frame_counts(output_directory):
    clips = read_manifest(output_directory / "manifest.jsonl")[1]
    return {name: clip.images[-1].last + 1 for name, clip in clips.items()}


def get_inodes(output_directory):
    return {path.name: path.stat().st_ino for path in output_directory.rglob("*.png")}


def write_frames(directory, arrays):
    directory.mkdir(parents=True)
    for i, array in enumerate(arrays):
        cv2.imwrite(str(directory / f"{i}.png"), array)


@pytest.mark.parametrize("method", METHODS)
def test_job_is_picklable_and_matches_library(write_videos, output_directory, method, device):
    write_videos("a.mp4")
    options = SummaryOptions(method, 1, 80, "fast")
    job = partial(summarize_clip, output_directory=output_directory, options=options)
    call = job, InputScan(["a.mp4"]).clips[0], ExecutionOptions(device.name)
    function, *arguments = pickle.loads(pickle.dumps(call))
    (image,) = pickle.loads(pickle.dumps(function(*arguments))).images
    expected = summarize([*read_frames("a.mp4", width=80)], method=method, device=device)
    np.testing.assert_array_equal(read_png(output_directory / image.path), expected)


def test_clip_is_independent_of_previous_clip(tmp_path, output_directory):
    noisy = np.random.default_rng(0).integers(60, 180, (30, 120, 160), np.uint8)
    clips = [
        write_clip(tmp_path / "a.mp4", noisy),
        write_clip(tmp_path / "b.mp4", generate_moving_square(9)),
    ]
    options = SummaryOptions("weighted", 1, 640, "fast")
    run_summarize(output_directory / "after", *map(str, clips), options=options, cores=1)
    expected = summarize(read_frames(clips[1]), method="weighted", device="cpu")
    np.testing.assert_array_equal(read_png(output_directory / "after/b.png"), expected)


def test_colliding_names_get_unique_outputs(write_videos, output_directory):
    write_videos("t/a.mp4", "t/a.mov", "t/A.MP4", "t/b.mp4", "t/c.1.mp4", "t/c.2.mp4")
    write_frames(output_directory.parent / "t" / "b", generate_moving_square(3))
    assert not run_summarize(output_directory, "t", "t/")
    expected = {"a.mp4-2": 8, "a.mov": 9, "A.MP4": 10, "b.mp4": 11, "c.1": 12, "c.2": 13, "b": 3}
    assert get_frame_counts(output_directory) == expected


def test_later_clip_of_same_name_keeps_earlier_image(write_videos, output_directory):
    write_videos("monday/a.mp4", "tuesday/a.mp4")
    run_summarize(output_directory, "monday/a.mp4")
    shutil.rmtree("monday")
    run_summarize(output_directory, "tuesday/a.mp4")
    run_summarize(output_directory, "tuesday/a.mp4")
    assert get_frame_counts(output_directory) == {"a": 8, "a.mp4": 9}


@pytest.mark.parametrize("locations", [("t/x", "t/y"), ("t/x/a.mp4", "t/y/a.mp4"), ("t",)])
def test_class_directories_are_preserved(write_videos, output_directory, locations):
    write_videos("t/x/a.mp4", "t/y/a.mp4")
    (output_directory.parent / "t/x/loop").symlink_to(".")
    run_summarize(output_directory, *locations)
    assert get_frame_counts(output_directory) == {"x/a": 8, "y/a": 9}


def test_accepts_non_unicode_file_name(write_videos, output_directory):
    name = os.fsdecode(b"caf\xe9")
    write_videos(f"t/{name}.mp4")
    assert not run_summarize(output_directory, "t") + run_summarize(output_directory, "t")
    assert get_frame_counts(output_directory) == {name: 8}


def test_resume_redoes_only_changed_or_missing_clips(write_videos, output_directory):
    write_videos("t/kept.mp4", "t/changed.mp4", "t/deleted.mp4", "t/cut.mp4", "t/unlisted.mp4")
    run_summarize(output_directory, "t")
    before = get_inodes(output_directory)
    os.link(output_directory / "changed.png", "so that its inode is not reused")
    write_videos("t/changed.mp4", first_count=20)
    (output_directory / "deleted.png").unlink()
    (output_directory / "cut.png").write_bytes(b"")
    (output_directory / "manifest.jsonl").write_bytes(
        (output_directory / "manifest.jsonl").read_bytes()[:-30]
    )

    assert not run_summarize(output_directory, "t")

    assert get_inodes(output_directory)["kept.png"] == before["kept.png"]
    assert get_inodes(output_directory)["changed.png"] != before["changed.png"]
    assert get_frame_counts(output_directory) == {
        "kept": 8,
        "changed": 20,
        "deleted": 10,
        "cut": 11,
        "unlisted": 12,
    }
    assert all(read_png(path).any() for path in output_directory.glob("*.png"))


def test_moved_data_set_is_not_redone(write_videos, output_directory):
    write_videos("t/a.mp4")
    run_summarize(output_directory, "t")
    before = get_inodes(output_directory)
    shutil.move("t", "moved")
    run_summarize(output_directory, "moved")
    assert get_inodes(output_directory) == before
    assert read_manifest(output_directory / "manifest.jsonl")[1]["a"].source == str(
        output_directory.parent / "moved/a.mp4"
    )


def test_shortened_clip_leaves_no_stale_windows(write_videos, output_directory):
    for count in (20, 6):
        write_videos("a.mp4", first_count=count)
        run_summarize(output_directory, "a.mp4", options=SLIDING)
    assert set(hash_files(output_directory)) == {"manifest.jsonl", "a/000003.png", "a/000005.png"}


def test_refuses_to_mix_options_in_one_directory(write_videos, output_directory):
    write_videos("a.mp4")
    run_summarize(output_directory, "a.mp4")
    before, other_options = hash_files(output_directory), SummaryOptions("mean", 1, 640, "fast")
    with pytest.raises(InputError, match="made with method fpi, not mean"):
        run_summarize(output_directory, "a.mp4", options=other_options)
    assert hash_files(output_directory) == before
    (output_directory / "manifest.jsonl").unlink()
    assert (
        "other settings"
        in run_summarize(output_directory, "a.mp4", options=other_options)[0].reason
    )
    (output_directory / "a.png").unlink()
    assert not run_summarize(output_directory, "a.mp4", options=SLIDING)
    (output_directory / "manifest.jsonl").unlink()
    (failure,) = run_summarize(
        output_directory, "a.mp4", options=SummaryOptions("fpi", 1, 640, "fast", "10", "5")
    )
    assert "other settings" in failure.reason


def test_never_replaces_foreign_files(write_videos, output_directory):
    write_videos("t/a.mp4", "t/b.mp4")
    output_directory.mkdir()
    (output_directory / "a.png").write_text("mine")
    (failure,) = run_summarize(output_directory, "t")
    assert "a.png already exists" in failure.reason
    assert get_frame_counts(output_directory) == {"b": 9}
    with pytest.raises(InputError, match="already exists"):
        run_summarize(output_directory / "a.png", "t/a.mp4")
    (output_directory / "manifest.jsonl").write_text('{"audio": "mine.wav"}\n')
    with pytest.raises(InputError, match="not a manifest"):
        run_summarize(output_directory, "t")
    assert (output_directory / "a.png").read_text() == "mine"
    assert "mine" in (output_directory / "manifest.jsonl").read_text()


def test_output_inside_input_tree_is_not_read_as_frames(write_videos, tmp_path):
    write_videos("t/a.mp4")
    for _ in range(2):
        run_summarize(tmp_path / "t", "t", options=SLIDING)
    assert get_frame_counts(tmp_path / "t") == {"a": 8}
    write_frames(tmp_path / "frames", generate_moving_square(3))
    with pytest.raises(InputError, match="among its own frames"):
        run_summarize(tmp_path / "frames", "frames")


def test_locked_directory_refuses_second_run(write_videos, output_directory):
    write_videos("a.mp4")
    with (
        Manifest(output_directory, WHOLE_CLIP),
        pytest.raises(InputError, match="another summarize"),
    ):
        run_summarize(output_directory, "a.mp4")


def test_unexpected_error_fails_one_clip_and_deletes_its_images(write_videos, output_directory):
    def fail_late(time_s):
        if time_s > 0.9:
            raise MemoryError

    write_videos("a.mp4", first_count=30)
    failure = summarize_clip(
        InputScan(["a.mp4"]).clips[0],
        ExecutionOptions("cpu", None, fail_late),
        output_directory=output_directory,
        options=SLIDING,
    )
    assert failure.reason.endswith("a.mp4: MemoryError()")
    assert not any(output_directory.iterdir())


def test_invalid_device_raises_before_any_output(write_videos, output_directory):
    write_videos("a.mp4")
    with pytest.raises(InputError, match="device"):
        summarize_all(["a.mp4"], output_directory, WHOLE_CLIP, device="tpu", cores=1)
    assert not output_directory.exists()


def test_full_disk_stops_run(write_videos, output_directory, monkeypatch):
    write_videos("t/a.mp4", "t/b.mp4")
    DiskUsage = namedtuple("DiskUsage", "total free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: DiskUsage(1e9, 5e7 + 300))
    with pytest.raises(OSError, match="disk is full"):
        run_summarize(output_directory, "t")
    assert set(hash_files(output_directory)) == {"manifest.jsonl"}


def test_size_change_gives_one_image(tmp_path, output_directory):
    write_frames(
        tmp_path / "f",
        [*generate_moving_square(5), *generate_moving_square(5, width=80, height=60)],
    )
    assert not run_summarize(output_directory, str(tmp_path / "f"))
    assert read_png(output_directory / "f.png").shape == (120, 160, 3)
    assert get_frame_counts(output_directory) == {"f": 10}


@pytest.mark.slow
def test_exact_method_names_clip_over_its_limit(tmp_path, output_directory):
    clip = write_clip(tmp_path / "long.mp4", np.zeros((1001, 16, 16), np.uint8))
    (failure,) = run_summarize(
        output_directory, str(clip), options=SummaryOptions("exact", 1, 640, "fast")
    )
    assert "long.mp4: method 'exact' takes at most 1000 frames" in failure.reason


@pytest.mark.slow
def test_process_pool_output_equals_thread_pool_output(write_videos, output_directory, monkeypatch):
    write_videos("t/a.mp4", "t/b.mp4")
    run_summarize(output_directory / "threads", "t", options=SLIDING, cores=8)
    monkeypatch.setattr(batch, "MAX_THREAD_COUNT", 1)
    monkeypatch.setattr(batch, "MIN_PROCESS_POOL_BYTES", 1)
    monkeypatch.setattr(jobs, "ThreadPoolExecutor", None)
    run_summarize(output_directory / "processes", "t", options=SLIDING)
    assert hash_files(output_directory / "processes") == hash_files(output_directory / "threads")
