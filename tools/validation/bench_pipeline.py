"""Benchmarks of complete pipelines in this process: files, live cameras, `summarize`, the GPU."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from flowprofile.nodes import Pipeline, Settings
from flowprofile.stream import Frame, OpticalFlow, SlidingPool
from flowprofile.stream.compute import get_device
from flowprofile.stream.compute.cpu import count_usable_cores

from .baselines import decode_video, run_opencv_pipeline, summarize_with_farneback
from .bench_harness import (
    BenchmarkInputs,
    BenchmarkRow,
    Clip,
    create_cost_row,
    create_speedup_row,
    get_cpu_time_s,
    limit_cpu_affinity,
    measure_min_times,
)

CAMERA_COUNT = 16
PIPELINE_REPEAT_COUNT = 5  # the first two or three runs also pay for growing the heap
TOPICS = ("fpi/", "mkr/", "event/")
LIVE_FRAME_COUNT = 256  # per camera: first for the warm-up, and then for the measurement
GPU_BATCH_COUNT = 128


def bench_pipeline(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Compare one file on one core with the OpenCV baseline and with decoding alone."""
    for clip in inputs.get_pipeline_clips():
        with limit_cpu_affinity(1):  # the baselines are single-threaded
            times_s = measure_min_times(
                partial(_run_pipeline, clip),
                partial(decode_video, clip.path),
                partial(run_opencv_pipeline, clip.path),
                repeat_count=PIPELINE_REPEAT_COUNT,
            )
        frame_s, decoding_s, baseline_s = (time_s / clip.frame_count for time_s in times_s)
        yield create_speedup_row(f"pipeline, {clip.name}", frame_s, "expert's script", baseline_s)
        yield create_cost_row("", frame_s, "decoding alone", decoding_s)
        core_count = count_usable_cores()
        yield BenchmarkRow(
            "",
            f"{int(core_count / (frame_s * clip.fps))} such cameras",
            f"at {clip.fps:.3g} fps, filling {core_count} cores",
        )


def bench_cameras(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Compare `CAMERA_COUNT` files in one pipeline with the same files in successive pipelines."""
    clip = inputs.get_camera_clip("360p")

    def run_sequentially() -> None:
        # Both jobs get the same frame count: a minimum over shorter runs would be biased low.
        for _ in range(CAMERA_COUNT):
            _run_pipeline(clip)

    times_s = measure_min_times(partial(_run_pipeline, clip, CAMERA_COUNT), run_sequentially)
    batched_s, single_s = (time_s / CAMERA_COUNT / clip.frame_count for time_s in times_s)
    yield create_cost_row(f"{CAMERA_COUNT} cameras, {clip.name}", batched_s, "one camera", single_s)


def bench_live_cameras(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Time cameras that send frames in real time, once their windows are full."""
    clip = inputs.get_camera_clip("360p")

    def measure_frame_time_s(camera_count: int) -> float:
        pipeline = _create_pipeline(clip, camera_count, device="cpu", realtime=True, loop=True)
        messages = pipeline.subscribe(TOPICS)
        samples: list[tuple[float, int]] = []
        with pipeline:
            for message in messages:
                if message.header["last"] >= LIVE_FRAME_COUNT * (len(samples) + 1):
                    samples.append((get_cpu_time_s(), pipeline.counts()["flow"].received))
                if len(samples) == 2:
                    break
            pipeline.stop()
        (start_s, start_count), (end_s, end_count) = samples
        return (end_s - start_s) / (end_count - start_count)

    yield create_cost_row(
        f"{CAMERA_COUNT} live cameras, {clip.name}",
        measure_frame_time_s(CAMERA_COUNT),
        "one live camera",
        measure_frame_time_s(1),
    )


def bench_summarize(
    inputs: BenchmarkInputs, summarize_directory: Callable[[Path, Path], object]
) -> Iterator[BenchmarkRow]:
    """Compare `summarize_directory(input_directory, output_directory)` with the paper's method."""
    clip_count, frame_count = 24, min(inputs.frame_count // 4, 60)
    directory = inputs.create_dataset(clip_count=clip_count, frame_count=frame_count)

    def create_output_directory() -> Path:
        return Path(tempfile.mkdtemp(dir=inputs.directory))

    times_s = measure_min_times(
        lambda: summarize_directory(directory, create_output_directory()),
        lambda: summarize_with_farneback(directory, create_output_directory()),
    )
    frame_s, baseline_s = (time_s / (clip_count * frame_count) for time_s in times_s)
    yield create_speedup_row("summarize, short clips", frame_s, "Farnebäck and NumPy", baseline_s)


def bench_gpu(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Measure the throughput of batched flow and pooling, and the CPU time of a GPU pipeline."""
    device = get_device("auto")
    if device.name == "cpu":
        yield BenchmarkRow("GPU", "none in use")
        return
    # The decoder leaves its frames in pinned memory. Each one is uploaded again for every use.
    pinned_frames = [Frame(image, device=device) for image in inputs.images]

    def run_batches(
        camera_count: int, frames_per_camera: int, flow: OpticalFlow, pool: SlidingPool
    ) -> None:
        for start in range(0, GPU_BATCH_COUNT * frames_per_camera, frames_per_camera):
            frames = [
                pinned_frames[(index + 5 * camera_index) % len(pinned_frames)].replace(
                    camera=str(camera_index), resident={}
                )
                for index in range(start, start + frames_per_camera)
                for camera_index in range(camera_count)
            ]
            pool.push_batch(frames, flow.push_batch(frames))

    for camera_count, frames_per_camera in ((1, 1), (1, 64), (16, 1), (128, 1), (512, 1)):
        flow, pool = OpticalFlow(device=device), SlidingPool(device=device)
        job = partial(run_batches, camera_count, frames_per_camera, flow, pool)
        (wall_s,) = measure_min_times(job, clock=time.perf_counter)
        yield BenchmarkRow(
            f"GPU flow and FPI, {camera_count} cameras × {frames_per_camera} frames",
            f"{GPU_BATCH_COUNT * camera_count * frames_per_camera / wall_s:,.0f} frames/s",
            "upload included",
        )

    clip = inputs.get_camera_clip("360p")
    jobs = (partial(_run_pipeline, clip, CAMERA_COUNT, device=name) for name in ("cuda", "cpu"))
    gpu_s, cpu_s = (time_s / CAMERA_COUNT / clip.frame_count for time_s in measure_min_times(*jobs))
    name = f"GPU pipeline, {CAMERA_COUNT} cameras, {clip.name}"
    yield create_speedup_row(name, gpu_s, "CPU alone", cpu_s)


def _create_pipeline(clip: Clip, camera_count: int, **settings: Any) -> Pipeline:
    cameras: dict[str, Any] = {f"camera{index}": clip.path for index in range(camera_count)}
    return Pipeline(Settings(cameras=cameras, **settings))


def _run_pipeline(clip: Clip, camera_count: int = 1, *, device: str = "cpu") -> None:
    """Run all default nodes, with a consumer of every summary, embedding and event."""
    pipeline = _create_pipeline(clip, camera_count, device=device)
    messages = pipeline.subscribe(TOPICS)
    with pipeline:
        for _ in messages:
            pass
