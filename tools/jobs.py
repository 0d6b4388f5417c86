"""The clip-parallel executor: one job for each clip, with progress and cancellation."""

import multiprocessing
import sys
import threading
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from flowprofile.nodes.core.process import limit_library_threads
from flowprofile.nodes.transport.watchdog import start_parent_watchdog
from flowprofile.stream.compute import DeviceName
from flowprofile.stream.errors import FlowprofileError
from flowprofile.stream.frame import Frame
from flowprofile.stream.offline import ExecutionOptions, OpticalFlowCache

from .console.process import configure_logging, ignore_sigint
from .console.progress import create_progress_bar

PENDING_JOBS_PER_CORE = 4
PREFETCH_FRAME_COUNT = 8
REFRESH_INTERVAL_S = 0.2  # of the progress bar
_CANCEL_FLAG_INDEX = -1  # the last element of a progress array is nonzero once it is cancelled

_worker_state = threading.local()


@dataclass(frozen=True)
class JobPool[Item, Result]:
    """An executor, bound to one job function.

    Attributes:
        job: is called with an item's index and the item.
        progress: by index, the completed fraction of each job, from 0 to 1. It stays 0 if unknown.
        max_pending_count: how many jobs may be submitted and unfinished at a time.
    """

    executor: Executor
    job: Callable[[int, Item], Result]
    progress: Sequence[float]
    max_pending_count: int


@contextmanager
def open_local_pool[Item, Result](
    job: Callable[[Item, ExecutionOptions], Result],
    item_count: int,
    *,
    device: DeviceName,
    cores: int,
    use_processes: bool = False,
    get_duration_s: Callable[[Item], float | None] | None = None,
    initializer: Callable[[], None] | None = None,
) -> Iterator[JobPool[Item, Result]]:
    """Open a pool on this machine. Its exit cancels each job at its next frame, and waits for it.

    Args:
        use_processes: spawn processes instead of threads. All callables, items and results must
            then be picklable.
        get_duration_s: the duration of an item's clip, for progress within its job.
        initializer: runs once on each worker.
    """
    worker_count = max(1, min(cores, item_count))
    executor: Executor
    progress: Any = [0.0] * (item_count + 1)
    if use_processes:
        context = multiprocessing.get_context("spawn")
        progress = context.RawArray("d", progress)
        executor = ProcessPoolExecutor(
            worker_count, context, _initialize_process, (progress, initializer)
        )
    else:
        executor = ThreadPoolExecutor(
            worker_count, "clip job", _initialize_worker, (progress, initializer)
        )
    execution = ExecutionOptions(device, prefetch_frames if worker_count < cores else None)
    bound_job = partial(_run_job, job, execution, get_duration_s)
    try:
        yield JobPool(executor, bound_job, progress, PENDING_JOBS_PER_CORE * cores)
    finally:
        progress[_CANCEL_FLAG_INDEX] = 1
        executor.shutdown(cancel_futures=True)


def run_jobs[Item, Result](
    pool: JobPool[Item, Result], items: Sequence[Item], costs: Sequence[float]
) -> Iterator[tuple[int, Result]]:
    """Yield (index, result) in order of completion, under a progress bar.

    Longest-processing-time-first scheduling: the items with the highest `costs` start first, so
    that no core idles at the end. A job's exception propagates.
    """
    indices = iter(sorted(range(len(items)), key=lambda index: -costs[index]))
    pending: dict[Future[Result], int] = {}
    done_count, done_cost = 0, 0.0
    with create_progress_bar() as bar:
        task_id = bar.add_task("", total=sum(costs))
        while done_count < len(items):
            partial_cost = sum(costs[index] * pool.progress[index] for index in pending.values())
            description = f"{done_count} of {len(items)} clips"
            bar.update(task_id, completed=done_cost + partial_cost, description=description)
            try:
                for index in islice(indices, pool.max_pending_count - len(pending)):
                    pending[pool.executor.submit(pool.job, index, items[index])] = index
                for future in wait(pending, REFRESH_INTERVAL_S, FIRST_COMPLETED).done:
                    index = pending.pop(future)
                    done_count += 1
                    done_cost += costs[index]
                    yield index, future.result()
            except BrokenExecutor as error:
                raise FlowprofileError(
                    "a worker was killed, possibly because memory ran out: "
                    "run this again to resume, with fewer --jobs"
                ) from error


def map_clips[Result](
    job: Callable[[int, ExecutionOptions], Result], count: int, *, device: DeviceName, cores: int
) -> list[Result]:
    """Return `job(index, execution)` for each index below `count`, computed on `cores` threads.

    The first failure cancels the other jobs. BLAS and OpenCV run single-threaded meanwhile, and
    PyTorch, if it is loaded, gets each job's fraction of the cores.
    """

    def limit_torch_threads() -> None:
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(max(1, cores // count))

    with (
        limit_library_threads(),
        open_local_pool(
            job, count, device=device, cores=cores, initializer=limit_torch_threads
        ) as pool,
    ):
        results = dict(run_jobs(pool, range(count), [1] * count))
    return [results[index] for index in range(count)]


def prefetch_frames(frames: Iterator[Frame]) -> Iterator[Frame]:
    """Decode `frames` on a second thread. This is faster only if a core is idle."""
    with ThreadPoolExecutor(1, "prefetch") as reader:
        next_batch = reader.submit(list, islice(frames, PREFETCH_FRAME_COUNT))
        while batch := next_batch.result():
            next_batch = reader.submit(list, islice(frames, PREFETCH_FRAME_COUNT))
            yield from batch


def _initialize_worker(
    progress: MutableSequence[float], initializer: Callable[[], None] | None
) -> None:
    _worker_state.progress = progress
    _worker_state.flow_cache = OpticalFlowCache()
    if initializer:
        initializer()


def _initialize_process(
    progress: MutableSequence[float], initializer: Callable[[], None] | None
) -> None:
    ignore_sigint()  # the parent cancels the jobs
    if parent := multiprocessing.parent_process():
        start_parent_watchdog(parent.sentinel)
    configure_logging()
    _initialize_worker(progress, initializer)


def _run_job[Item, Result](
    job: Callable[[Item, ExecutionOptions], Result],
    execution: ExecutionOptions,
    get_duration_s: Callable[[Item], float | None] | None,
    index: int,
    item: Item,
) -> Result:
    progress = _worker_state.progress
    duration_s = get_duration_s(item) if get_duration_s else None

    def update_progress(time_s: float) -> None:
        if progress[_CANCEL_FLAG_INDEX]:
            raise CancelledError
        if duration_s:
            progress[index] = min(time_s / duration_s, 1)

    return job(
        item,
        ExecutionOptions(
            execution.device, execution.read_ahead, update_progress, _worker_state.flow_cache
        ),
    )
