"""Benchmarks of whole processes: start-up, and each command and output from start to exit."""

import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp

from flowprofile.nodes.web.live import PROTOCOL
from flowprofile.tools.console.process import CLI_COMMAND
from flowprofile.tools.synthetic.rtsp import find_free_port

from .baselines import decode_video
from .bench_harness import (
    REPEAT_COUNT,
    BenchmarkInputs,
    BenchmarkRow,
    VideoFormat,
    format_seconds,
    get_cpu_time_s,
)

Command = list[str | Path]

TINY_FORMAT = VideoFormat(160, 120, 100_000)
UHD_FORMAT = VideoFormat(3840, 2160, 16_000_000)
RECONNECT_DELAY_S = 0.02  # of the simulated dashboard viewer

PYTHON_LOOP = """
import sys
from flowprofile.stream import OnlineMKR, OpticalFlow, SlidingPool, read_frames
flow, pool, mkr = (cls(device="cpu") for cls in (OpticalFlow, SlidingPool, OnlineMKR))
for frame in read_frames(sys.argv[1], width=640):
    motion = flow.push(frame)
    pool.push(frame, motion), mkr.push(frame, motion)
"""


class Scenario(NamedTuple):
    commands: list[Command]  # run concurrently
    web_address: str | None = None  # of a dashboard to view meanwhile


def bench_startup(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    run_arguments = ["run", str(inputs.get_camera_clip("360p").path), "--jsonl", "--device", "cpu"]
    for name, marker, arguments in (
        ("start to first summary, wall", b'"profile"', run_arguments),
        ("--help, wall", b"Usage", ["--help"]),
    ):
        wall_s = min(_measure_time_to_output(marker, arguments) for _ in range(REPEAT_COUNT))
        yield BenchmarkRow(name, format_seconds(wall_s))


def bench_interfaces(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Time each scenario once. Run it twice if the kernels are not yet compiled."""
    for video_format, frame_count in (
        (TINY_FORMAT, 30),
        (TINY_FORMAT, 30_000),
        (UHD_FORMAT, 30),
        (UHD_FORMAT, 300),
    ):
        yield from _time_scenarios(inputs, video_format, frame_count, combine_outputs=False)


def bench_long_clip(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Time 20 minutes of 4K. Decoding takes minutes, so one `run` has all the outputs."""
    return _time_scenarios(inputs, UHD_FORMAT, 30_000, combine_outputs=True)


def create_scenarios(
    clip: Path, directory: Path, *, combine_outputs: bool
) -> Iterator[tuple[str, Scenario]]:
    """Yield (name, scenario). The outputs go to a new subdirectory of `directory`."""
    output_directory = Path(tempfile.mkdtemp(dir=directory))
    publish_address = f"tcp://127.0.0.1:{find_free_port()}"
    web_address = f"127.0.0.1:{find_free_port()}"
    flags_by_name: dict[str, Command] = {
        "run": [],
        "run --jsonl": ["--jsonl"],
        "run --out": ["--out", output_directory / "run"],
        "run --publish, and watch": ["--publish", publish_address],
        "run --store": ["--store", output_directory / "store"],
        "run --web, and a viewer": ["--web", web_address],
    }
    if combine_outputs:
        all_flags = [flag for flags in flags_by_name.values() for flag in flags]
        flags_by_name = {"run, with every output": all_flags}
    else:
        flags_by_name["run --processes"] = ["--processes"]
    yield "Python loop", Scenario([[sys.executable, "-c", PYTHON_LOOP, clip]])
    for name, flags in flags_by_name.items():
        commands: list[Command] = [[*CLI_COMMAND, "run", clip, "--device", "cpu", *flags]]
        if publish_address in flags:
            commands.append([*CLI_COMMAND, "watch", publish_address])
        yield name, Scenario(commands, web_address if web_address in flags else None)
    for name, output_name, device_flags in (
        ("summarize", "all", ["--device", "cpu"]),
        ("embed", "embedding", []),
        ("recap", "recap.html", []),
    ):
        output_path = output_directory / output_name
        command: Command = [*CLI_COMMAND, name, clip, "-o", output_path, *device_flags]
        yield name, Scenario([command])


def run_scenario(scenario: Scenario, *, camera: str) -> None:
    """Run the commands until they exit. A failure raises `RuntimeError` with its stderr."""
    children = [
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        for command in scenario.commands
    ]
    try:
        if scenario.web_address:
            asyncio.run(_view_dashboard(scenario.web_address, camera, children[0]))
        for child in children:
            stderr = child.communicate()[1]
            if child.returncode:
                raise RuntimeError(stderr)
    finally:
        for child in children:
            child.kill()


def _measure_time_to_output(marker: bytes, arguments: list[str]) -> float:
    """Return the wall seconds from starting a command to a line of stdout with `marker`."""
    start_s, command = time.perf_counter(), [*CLI_COMMAND, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        next(line for line in child.stdout or () if marker in line)
        elapsed_s = time.perf_counter() - start_s
        child.kill()
    return elapsed_s


def _time_scenarios(
    inputs: BenchmarkInputs, video_format: VideoFormat, frame_count: int, *, combine_outputs: bool
) -> Iterator[BenchmarkRow]:
    clip = inputs.create_looped_clip(video_format, frame_count)
    start_cpu_s = get_cpu_time_s()
    decode_video(clip)
    decoding_s = get_cpu_time_s() - start_cpu_s
    name = f"{video_format.width}×{video_format.height}, {frame_count:,} frames"
    yield BenchmarkRow(name, "", f"decoding: {format_seconds(decoding_s)}")
    for name, scenario in create_scenarios(clip, inputs.directory, combine_outputs=combine_outputs):
        start_wall_s, start_cpu_s = time.perf_counter(), get_cpu_time_s()
        run_scenario(scenario, camera=clip.stem)
        wall_s, cpu_s = time.perf_counter() - start_wall_s, get_cpu_time_s() - start_cpu_s
        yield BenchmarkRow(
            f"  {name}",
            f"{format_seconds(wall_s)} wall",
            f"CPU in all: {format_seconds(cpu_s)}",
            f"{cpu_s / decoding_s:.2f}× decoding",
        )


async def _view_dashboard(address: str, camera: str, process: subprocess.Popen[str]) -> None:
    """Request the live images of `camera` as the dashboard does, until `process` exits."""
    async with aiohttp.ClientSession() as session:
        while process.poll() is None:
            with suppress(aiohttp.ClientError, ConnectionError):
                url = f"ws://{address}/api/live"
                async with session.ws_connect(url, protocols=[PROTOCOL]) as websocket:
                    await websocket.send_json([camera])
                    async for _ in websocket:
                        await websocket.send_json([camera])
            await asyncio.sleep(RECONNECT_DELAY_S)
