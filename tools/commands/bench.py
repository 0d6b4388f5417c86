"""`flowprofile bench`."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from flowprofile.stream.errors import InputError, require_extra

from .summarize import summarize

if TYPE_CHECKING:
    from flowprofile.tools.validation.bench_harness import BenchmarkInputs, BenchmarkRow

type Benchmark = Callable[[BenchmarkInputs], Iterator[BenchmarkRow]]

DEFAULT_PARTS = ("pipeline", "flow", "pool", "mkr", "tree", "cameras", "live", "start", "gpu")
PARTS = (*DEFAULT_PARTS, "interfaces", "long")


def bench(
    clip: Annotated[
        Path | None,
        Argument(exists=True, dir_okay=False, help="Your own video, instead of a synthetic one."),
    ] = None,
    only: Annotated[
        list[str] | None, Option(metavar="PART", help=f"Any of: {', '.join(PARTS)}.")
    ] = None,
    frames: Annotated[
        int, Option(min=64, max=100_000, help="Length of the generated clips.")
    ] = 1000,
    middlebury: Annotated[
        Path | None,
        Option(metavar="DIR", exists=True, help="Also measure flow error on these pairs."),
    ] = None,
    cluster: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Measure only this Ray cluster. It must share TMPDIR."),
    ] = None,
) -> None:
    """Time each part against the best alternative. Times are CPU per frame unless marked."""
    if unknown_parts := set(only or ()) - set(PARTS):
        raise InputError(f"--only takes {', '.join(PARTS)}, not {min(unknown_parts)!r}")
    require_extra("bench", "bench", "sklearn", load=False)
    from flowprofile.nodes.core.process import limit_library_threads
    from flowprofile.tools.validation.bench_harness import BenchmarkInputs

    if cluster:
        from flowprofile.tools.validation.bench_cluster import bench_cluster

        benchmarks: list[Benchmark] = [partial(bench_cluster, address=cluster)]
    else:
        benchmarks = [_load_benchmarks()[part] for part in only or DEFAULT_PARTS]
    logging.getLogger("flowprofile").setLevel(logging.WARNING)  # progress would break the table
    # The baselines, too, use the least CPU time on one thread.
    with tempfile.TemporaryDirectory() as directory, limit_library_threads():
        inputs = BenchmarkInputs(
            Path(directory), clip, frame_count=frames, middlebury_directory=middlebury
        )
        for benchmark in benchmarks:
            for row in benchmark(inputs):
                print(row, flush=True)


def _load_benchmarks() -> dict[str, Benchmark]:
    from flowprofile.tools.validation import bench_algorithms, bench_commands, bench_pipeline

    def summarize_directory(input_directory: Path, output_directory: Path) -> None:
        summarize([str(input_directory)], output_directory, device="cpu")

    return {
        "pipeline": bench_pipeline.bench_pipeline,
        "flow": bench_algorithms.bench_flow,
        "pool": bench_algorithms.bench_pooling,
        "mkr": bench_algorithms.bench_mkr,
        "tree": partial(bench_pipeline.bench_summarize, summarize_directory=summarize_directory),
        "cameras": bench_pipeline.bench_cameras,
        "live": bench_pipeline.bench_live_cameras,
        "start": bench_commands.bench_startup,
        "gpu": bench_pipeline.bench_gpu,
        "interfaces": bench_commands.bench_interfaces,
        "long": bench_commands.bench_long_clip,
    }
