"""What all benchmarks share: their input clips, the timers and the result rows."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from flowprofile.stream import read_frames
from flowprofile.stream.video.reader import probe
from flowprofile.tools.synthetic.demo_scene import FRAME_COUNT, render_noisy_demo
from flowprofile.tools.synthetic.writer import FPS, loop_video, write_video

REPEAT_COUNT = 3


class VideoFormat(NamedTuple):
    width: int
    height: int
    bit_rate: int  # bits per second


# The usual settings of an IP camera's sub-stream and main stream.
CAMERA_FORMATS = {
    "360p": VideoFormat(640, 360, 800_000),
    "1080p": VideoFormat(1920, 1080, 4_000_000),
}
DATASET_FORMAT = VideoFormat(320, 240, 300_000)  # usual for action recognition


class Clip(NamedTuple):
    name: str
    path: Path
    frame_count: int
    fps: float


class BenchmarkInputs:
    """Creates clips on demand, from the user's clip or else from the demo scene with noise.

    Attributes:
        directory: a temporary directory, for the clips and for any outputs.
        frame_count: the length of the clips of `get_camera_clip`.
    """

    def __init__(
        self,
        directory: Path,
        user_clip: Path | None,
        *,
        frame_count: int,
        middlebury_directory: Path | None = None,
    ) -> None:
        self.directory = directory
        self.frame_count = frame_count
        self.middlebury_directory = middlebury_directory
        self._user_clip = user_clip
        self._camera_clips: dict[str, Clip] = {}

    @cached_property
    def images(self) -> list[np.ndarray]:
        """Up to `FRAME_COUNT` decoded (360, 640, 3) RGB images."""
        frames = read_frames(self.get_camera_clip("360p").path)
        return [frame.rgb for frame in islice(frames, FRAME_COUNT)]

    def get_pipeline_clips(self) -> Iterator[Clip]:
        """Yield the user's clip unchanged or, without one, a clip in each camera format."""
        if path := self._user_clip:
            frame_count = sum(1 for _ in read_frames(path, width=16))
            yield Clip(path.name, path, frame_count, probe(path).fps or FPS)
        else:
            yield from map(self.get_camera_clip, CAMERA_FORMATS)

    def get_camera_clip(self, format_name: str) -> Clip:
        """Return the clip for a key of `CAMERA_FORMATS`. It is encoded on first use."""
        if format_name not in self._camera_clips:
            path = self.directory / f"{format_name}.mp4"
            self._write_clip(path, CAMERA_FORMATS[format_name], self.frame_count)
            clip = Clip(f"{format_name} H.264", path, self.frame_count, FPS)
            self._camera_clips[format_name] = clip
        return self._camera_clips[format_name]

    def create_dataset(self, *, clip_count: int, frame_count: int) -> Path:
        """Write short clips in `DATASET_FORMAT`, and return their directory."""
        (directory := self.directory / "tree").mkdir()
        width, height, bit_rate = DATASET_FORMAT
        images = (
            cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
            for image in cycle(self.images)
        )
        for index in range(clip_count):
            _write_camera_video(directory / f"{index}.mp4", islice(images, frame_count), bit_rate)
        return directory

    def create_looped_clip(self, video_format: VideoFormat, frame_count: int) -> Path:
        """Write a clip of any length quickly, by repeating the packets of a short one."""
        short_path = self.directory / "short.mp4"
        path = self.directory / f"{video_format.width}x{video_format.height}-{frame_count}.mp4"
        self._write_clip(short_path, video_format, min(frame_count, FRAME_COUNT))
        loop_video(short_path, path, frame_count)
        return path

    def _write_clip(self, path: Path, video_format: VideoFormat, frame_count: int) -> None:
        images = self._generate_images(video_format.width, video_format.height)
        _write_camera_video(path, islice(images, frame_count), video_format.bit_rate)

    def _generate_images(self, width: int, height: int) -> Iterator[np.ndarray]:
        """Yield (height, width, 3) RGB images endlessly."""
        while self._user_clip:
            for frame in read_frames(self._user_clip, width=width):
                yield cv2.resize(frame.rgb, (width, height))
        yield from render_noisy_demo(width, height)


def _write_camera_video(path: Path, images: Iterable[np.ndarray], bit_rate: int) -> None:
    """Encode as a camera does: no B-frames, a keyframe every 2 s, and one slice per frame."""
    write_video(
        path,
        images,
        {"preset": "superfast", "b": bit_rate, "bf": 0, "g": 2 * FPS, "thread_type": "frame"},
    )


def get_cpu_time_s() -> float:
    """Return the CPU time of all threads, and of the child processes that have exited."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


@contextmanager
def limit_cpu_affinity(core_count: int) -> Iterator[None]:
    """Pin this thread, and those that it starts, to `core_count` cores. A no-op outside Linux."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    original_cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, original_cores[:core_count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, original_cores)


def measure_min_times(
    *jobs: Callable[[], object],
    clock: Callable[[], float] = get_cpu_time_s,
    repeat_count: int = REPEAT_COUNT,
) -> list[float]:
    """Return each job's minimum time in seconds, over `repeat_count` runs.

    The jobs are interleaved, so that background load affects them equally. The first run also
    loads and compiles, so the minimum always comes from a warm one.
    """
    min_times_s = [float("inf")] * len(jobs)
    for _ in range(repeat_count):
        for index, job in enumerate(jobs):
            start_s = clock()
            job()
            min_times_s[index] = min(min_times_s[index], clock() - start_s)
    return min_times_s


class BenchmarkRow(NamedTuple):
    """One line that `flowprofile bench` prints. An empty `name` continues the line above."""

    name: str
    result: str
    baseline: str = ""
    ratio: str = ""

    def __str__(self) -> str:
        return f"{self.name:44} {self.result:18} {self.baseline:30} {self.ratio}".rstrip()


def format_seconds(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


def create_speedup_row(name: str, time_s: float, baseline: str, baseline_s: float) -> BenchmarkRow:
    baseline, ratio = f"{baseline}: {format_seconds(baseline_s)}", baseline_s / time_s
    return BenchmarkRow(name, format_seconds(time_s), baseline, f"{ratio:.2f}× faster")


def create_cost_row(name: str, time_s: float, baseline: str, baseline_s: float) -> BenchmarkRow:
    baseline, ratio = f"{baseline}: {format_seconds(baseline_s)}", time_s / baseline_s
    return BenchmarkRow(name, format_seconds(time_s), baseline, f"{ratio:.2f}× its cost")
