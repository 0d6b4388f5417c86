"""Benchmarks of a Ray cluster: its overhead per camera, and the coordinator's throughput.

The printed rows call the coordinator "the hub".
"""

import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice, product
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from flowprofile.nodes import Message, Pipeline, Settings, make_keys
from flowprofile.nodes.core.errors import ClusterError
from flowprofile.stream.imaging.delta_codec import compress_image
from flowprofile.tools.console.process import CLI_COMMAND

from .bench_harness import (
    REPEAT_COUNT,
    BenchmarkInputs,
    BenchmarkRow,
    VideoFormat,
    create_cost_row,
    format_seconds,
)

CAMERA_COUNT = 8
LARGE_CAMERA_COUNT = 64
WARMUP_S = 2
MEASUREMENT_S = 5
LIVE_WARMUP_S = 10
LIVE_MEASUREMENT_S = 90
STARTUP_TIMEOUT_S = 90  # until then, an offline camera's group may just be slow to start


class Workload(NamedTuple):
    settings: Settings
    watch_arguments: list[str]  # of the subscriber, a `flowprofile watch` process


class ClusterUsage(NamedTuple):
    """Counters of a run. CPU time is the coordinator's and the workers', not the subscriber's."""

    frame_count: int  # as reported by the workers, up to 1 s late
    dropped_count: int
    coordinator_frame_count: int  # as known to the coordinator
    coordinator_cpu_s: float
    worker_cpu_s: float
    wall_s: float

    @property
    def cpu_per_frame_s(self) -> float:
        return self.coordinator_cpu_per_frame_s + self.worker_cpu_s / self.frame_count

    @property
    def coordinator_cpu_per_frame_s(self) -> float:
        return self.coordinator_cpu_s / self.coordinator_frame_count

    @property
    def coordinator_cores(self) -> float:
        return self.coordinator_cpu_s / self.wall_s


def bench_cluster(inputs: BenchmarkInputs, address: str) -> Iterator[BenchmarkRow]:
    key_directory = inputs.directory / "keys"
    (key,) = make_keys(key_directory)
    clip = next(inputs.get_pipeline_clips())  # the smallest; the overhead is the same for any

    def create_workload(
        topic: str, camera_count: int, path: Path = clip.path, **settings: Any
    ) -> Workload:
        cameras: dict[str, Any] = {f"camera{index}": path for index in range(camera_count)}
        settings |= {"publish": "tcp://127.0.0.1:*", "keys": key_directory}
        return Workload(
            Settings(cameras=cameras, device="cpu", loop=True, **settings),
            ["--topic", topic, "--key", str(key)],
        )

    saturated = _measure_usage(
        create_workload("fpi/", 2, stride=1, window=8, group_size=1, cluster=address)
    )
    yield BenchmarkRow(
        "summaries through the hub, wall",
        f"{saturated.coordinator_frame_count / saturated.wall_s:.0f} a second",
        f"CPU: {format_seconds(saturated.coordinator_cpu_per_frame_s)} each",
    )

    # A camera sends status and activity once a second, whatever its size and frame rate.
    tiny_clip = inputs.create_looped_clip(VideoFormat(64, 48, 20_000), 1000)
    low_load = {"realtime": True, "max_fps": 2, "camera_cpus": 1 / LARGE_CAMERA_COUNT}
    small, large = (
        _measure_usage(create_workload("event/", count, tiny_clip, cluster=address, **low_load))
        for count in (CAMERA_COUNT, LARGE_CAMERA_COUNT)
    )
    extra_cores = large.coordinator_cores - small.coordinator_cores
    cores_per_camera = extra_cores / (LARGE_CAMERA_COUNT - CAMERA_COUNT)
    yield BenchmarkRow(
        "the hub, for each 100 cameras, event/ taken",
        f"{100 * cores_per_camera:.3f} core",
        f"besides {small.coordinator_cores - CAMERA_COUNT * cores_per_camera:.3f} for any run",
    )

    size_fraction = _measure_compressed_fraction(clip.path)
    yield BenchmarkRow("a summary, on its way to the hub", f"{size_fraction:.0%} of its bytes")

    for is_live, topic in product((True, False), ("event/", "fpi/")):
        workloads = (
            create_workload(topic, CAMERA_COUNT, realtime=is_live, cluster=cluster)
            for cluster in (address, None)
        )
        remote, local = (_measure_concurrently if is_live else _measure_alternately)(*workloads)
        name = f"cluster, {'live' if is_live else 'files'}, {topic} taken"
        yield create_cost_row(name, remote.cpu_per_frame_s, "one machine", local.cpu_per_frame_s)
        coordinator_time = format_seconds(remote.coordinator_cpu_per_frame_s)
        yield BenchmarkRow("", coordinator_time, "of that is the hub's")
        if remote.dropped_count or local.dropped_count:
            counts = f"{remote.dropped_count} and {local.dropped_count}"
            yield BenchmarkRow("", "", f"unreliable: {counts} frames were dropped")


def _measure_alternately(remote: Workload, local: Workload) -> tuple[ClusterUsage, ClusterUsage]:
    """Return the best run of each. Files saturate the CPU, so they run one at a time."""
    runs = [(_measure_usage(remote), _measure_usage(local)) for _ in range(REPEAT_COUNT)]
    remote_usage, local_usage = (
        min(usages, key=lambda usage: usage.cpu_per_frame_s) for usages in zip(*runs, strict=True)
    )
    return remote_usage, local_usage


def _measure_concurrently(remote: Workload, local: Workload) -> tuple[ClusterUsage, ClusterUsage]:
    """A live camera's cost varies by half with the host's load, so both run under the same load."""
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        local_usage = executor.submit(_measure_usage, local, LIVE_WARMUP_S, LIVE_MEASUREMENT_S)
        return _measure_usage(remote, LIVE_WARMUP_S, LIVE_MEASUREMENT_S), local_usage.result()


def _measure_compressed_fraction(clip: Path) -> float:
    """Return the mean ratio of compressed to raw size, over the summaries that have motion."""
    pipeline = Pipeline(Settings(cameras={"camera": clip}, device="cpu"))
    messages = pipeline.subscribe("fpi/")
    with pipeline:
        images = (message.arrays["image"] for message in messages if not message.header["still"])
        return fmean([len(compress_image(image)) / image.size for image in images] or [0])


def _measure_usage(
    workload: Workload, warmup_s: int = WARMUP_S, measurement_s: int = MEASUREMENT_S
) -> ClusterUsage:
    """Run `workload` with a subscriber in another process. Return the usage after the warm-up."""
    pipeline = Pipeline(workload.settings)
    statuses = pipeline.subscribe("status/")
    with pipeline:
        command = [*CLI_COMMAND, "watch", str(pipeline.address), *workload.watch_arguments]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as subscriber:
            try:
                totals = _sample_totals(statuses, workload.settings)
                first = next(islice(totals, warmup_s, None))
                last = next(islice(totals, measurement_s - 1, None))
            except StopIteration:
                pipeline.wait()  # raises the error that ended the run
                raise
            finally:
                subscriber.kill()
                pipeline.stop()
    return ClusterUsage._make(end - start for start, end in zip(first, last, strict=True))


def _sample_totals(statuses: Iterator[Message], settings: Settings) -> Iterator[ClusterUsage]:
    """Yield the cumulative counters once a second, after every camera has delivered frames."""
    cameras, headers = list(settings.cameras), {}
    deadline_s = time.monotonic() + STARTUP_TIMEOUT_S
    for status in statuses:
        if status.header["state"] == "offline" and time.monotonic() > deadline_s:
            raise ClusterError(f"cannot measure: {status.header['reason']}")
        if status.header["frames"]:
            headers[status.camera] = status.header
        if len(headers) == len(cameras):
            frame_count, dropped_count, index_sum = (
                sum(header[key] for header in headers.values())
                for key in ("frames", "dropped", "last")
            )
            # Each camera reports the CPU time of its whole group, so take one from each group.
            group_headers = (headers[camera] for camera in cameras[:: settings.group_size])
            yield ClusterUsage(
                frame_count,
                dropped_count,
                coordinator_frame_count=index_sum - dropped_count,
                coordinator_cpu_s=time.process_time(),
                worker_cpu_s=sum(header.get("worker_cpu_s") or 0 for header in group_headers),
                wall_s=time.monotonic(),
            )
            headers.clear()
