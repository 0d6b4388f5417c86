"""The soak test: runs a pipeline in a child process, interrupts its cameras and measures it."""

import logging
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from flowprofile.nodes import Subscriber
from flowprofile.stream.errors import FlowprofileError
from flowprofile.tools.console.process import CLI_COMMAND
from flowprofile.tools.synthetic.demo_scene import FRAME_COUNT, DemoScene
from flowprofile.tools.synthetic.rtsp import (
    VIEWER_USER,
    RtspPublisher,
    RtspServer,
    find_free_port,
    find_mediamtx,
)
from flowprofile.tools.synthetic.writer import FPS, write_video

log = logging.getLogger(__name__)

PASSWORD = "soak"
SAMPLE_INTERVAL_S = 0.5
RECOVERY_TIMEOUT_S = 5  # after the planned end, for the last interrupted camera to reconnect
RECEIVE_TIMEOUT_S = 120  # a first run compiles its kernels
MAX_MEMORY_RATIO = 1.05  # of the final resident memory to the baseline
MAX_P99_LATENCY_MS = 30


class ResourceUsage(NamedTuple):
    memory_mb: float
    thread_count: int
    descriptor_count: int

    def __str__(self) -> str:
        return "{:.0f} MB, {} threads, {} descriptors".format(*self)


@dataclass
class SoakMeasurements:
    usage: list[ResourceUsage] = field(default_factory=list)  # one per SAMPLE_INTERVAL_S
    latencies_s: list[float] = field(default_factory=list)  # from frame read to summary received
    statuses: dict[str, dict[str, Any]] = field(default_factory=dict)  # the latest, by camera
    recovery_count: int = 0  # outages after which summaries resumed


def run_soak(camera_count: int, duration_s: float, outage_count: int) -> SoakMeasurements:
    """Run `flowprofile run` on RTSP cameras on loopback, with evenly spaced outages."""
    executable = find_mediamtx()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        clip = directory / "clip.mp4"
        images = map(DemoScene().draw, range(FRAME_COUNT))
        # As a camera encodes: no B-frames, and a keyframe every second.
        write_video(clip, images, {"tune": "zerolatency", "preset": "veryfast", "g": FPS})
        server = stack.enter_context(RtspServer(executable, directory, password=PASSWORD))
        publishers = {
            name: stack.enter_context(RtspPublisher(server, name, clip))
            for name in (f"camera{index}" for index in range(camera_count))
        }
        address = f"tcp://127.0.0.1:{find_free_port()}"
        login = f"{VIEWER_USER}:{PASSWORD}"
        camera_lines = [
            f'cameras.{name} = "{server.get_url(name, login)}"\n' for name in publishers
        ]
        (directory / "run.toml").write_text(f'publish = "{address}"\n' + "".join(camera_lines))
        stderr = stack.enter_context((directory / "run.log").open("w+"))
        child = stack.enter_context(
            subprocess.Popen([*CLI_COMMAND, "run", "run.toml"], cwd=directory, stderr=stderr)
        )
        stack.callback(child.kill)
        subscriber = stack.enter_context(Subscriber(address, timeout_s=RECEIVE_TIMEOUT_S))
        try:
            process = psutil.Process(child.pid)
            return _monitor_run(subscriber, process, publishers, duration_s, outage_count)
        except (TimeoutError, StopIteration, psutil.Error) as error:
            stderr.seek(0)
            last_line = ["no message", *stderr.read().splitlines()][-1]
            raise FlowprofileError(f"the run stopped: {last_line}") from error


def evaluate_thresholds(
    measurements: SoakMeasurements, outage_count: int
) -> list[tuple[str, bool]]:
    """Return (text, passed) for each line of the report.

    Usage is compared between the second tenth of the run and the last. Heap fragmentation grows
    fastest at first, so a later baseline would already contain most of it.
    """
    usage, latencies_s = np.array(measurements.usage), measurements.latencies_s
    _, baseline, *_, final = np.array_split(usage, min(10, len(usage)))
    # The 90th percentile is the level with all cameras connected; a disconnected one uses less.
    memory, threads, descriptors = np.transpose(
        [np.percentile(samples, 90, axis=0, method="nearest") for samples in (baseline, final)]
    )
    latencies_ms = 1000 * np.array(latencies_s[len(latencies_s) // 4 :])  # without the warm-up
    p50, p99, maximum = np.percentile(latencies_ms, [50, 99, 100])
    dropped_count = sum(status["dropped"] for status in measurements.statuses.values())
    recovery_count = measurements.recovery_count
    return [
        (f"reconnects: {recovery_count} of {outage_count}", recovery_count == outage_count),
        (
            "memory: {:.0f} MB, then {:.0f}".format(*memory),
            memory[1] <= MAX_MEMORY_RATIO * memory[0],
        ),
        ("threads: {:.0f}, then {:.0f}".format(*threads), threads[1] <= threads[0]),
        ("descriptors: {:.0f}, then {:.0f}".format(*descriptors), descriptors[1] <= descriptors[0]),
        (
            f"frame read to summary received: median {p50:.1f} ms, p99 {p99:.1f}, worst "
            f"{maximum:.0f} ({len(latencies_ms)} summaries; {dropped_count} frames dropped in all)",
            p99 < MAX_P99_LATENCY_MS,
        ),
    ]


def _monitor_run(
    subscriber: Subscriber,
    process: psutil.Process,
    publishers: dict[str, RtspPublisher],
    duration_s: float,
    outage_count: int,
) -> SoakMeasurements:
    """Interrupt the cameras round-robin and sample `process`, from the first `mkr` message on."""
    measurements, cameras = SoakMeasurements(), list(publishers)
    online: set[str] = set()  # cameras that have produced a summary since their last outage
    segments: dict[str, str] = {}
    while next(subscriber).kind != "mkr":
        pass
    start_s, interrupt_count = time.monotonic(), 0
    while True:
        elapsed_s = time.monotonic() - start_s
        if elapsed_s >= duration_s + (RECOVERY_TIMEOUT_S if len(online) < len(cameras) else 0):
            break
        message = next(subscriber)
        if message.kind == "status":
            measurements.statuses[message.camera] = message.header
        elif message.kind == "fpi":
            measurements.latencies_s.append(time.time() - message.header["wall_s"])
            if segments.get(message.camera) != message.header["segment"]:
                segments[message.camera] = message.header["segment"]
                online.add(message.camera)
        if elapsed_s >= SAMPLE_INTERVAL_S * len(measurements.usage):
            memory_mb = process.memory_info().rss / 1e6
            usage = ResourceUsage(memory_mb, process.num_threads(), process.num_fds())
            measurements.usage.append(usage)
            if len(measurements.usage) % round(60 / SAMPLE_INTERVAL_S) == 0:
                log.info("%.0f min, %d outages: %s", elapsed_s / 60, interrupt_count, usage)
        camera = cameras[interrupt_count % len(cameras)]
        if (
            interrupt_count < outage_count
            and elapsed_s > (interrupt_count + 0.5) * duration_s / outage_count
            and camera in online
        ):
            publishers[camera].interrupt()
            online.remove(camera)
            interrupt_count += 1
    measurements.recovery_count = interrupt_count - (len(cameras) - len(online))
    return measurements
