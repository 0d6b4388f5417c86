"""Summarizes many clips into a directory, locally or on a cluster, or one clip into a file."""

import logging
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path

from flowprofile.nodes.core.filesystem import check_writable_directory
from flowprofile.nodes.workers import ray_launcher
from flowprofile.stream.compute import DeviceName, get_device
from flowprofile.stream.errors import FlowprofileError, InputError
from flowprofile.stream.offline import ExecutionOptions, SummaryOptions
from flowprofile.stream.video.image_directory import IMAGE_SUFFIXES
from flowprofile.stream.video.reader import probe
from flowprofile.stream.video.source import Source
from flowprofile.tools.console.formatting import pluralize
from flowprofile.tools.console.progress import create_progress_bar
from flowprofile.tools.jobs import (
    PENDING_JOBS_PER_CORE,
    JobPool,
    open_local_pool,
    prefetch_frames,
    run_jobs,
)

from .images import check_replaceable, save_summary
from .inputs import InputScan, assign_unique_names
from .job import generate_images, summarize_clip, summarize_clip_on_worker
from .manifest import Clip, ClipFailure, CompletedClip, Manifest

log = logging.getLogger(__name__)

# Threads start immediately, and decoding and kernels release the GIL. The Python code around them
# does not, so processes are faster given more cores and more input than these two limits.
MAX_THREAD_COUNT = 4
MIN_PROCESS_POOL_BYTES = 5_000_000
MIN_PROBED_BYTES = 2_000_000  # a smaller clip completes too quickly to need its own progress
GPUS_PER_JOB = 0.125  # on a cluster; decoding dominates a job, so several share a GPU
MIN_PENDING_CLUSTER_JOBS = 256  # so that workers that join later find queued jobs
TEMPORARY_FILE_GLOB = f".{'[0-9a-f]' * 16}.part"  # left by a worker that dies during a write

type SummaryPool = JobPool[Clip, CompletedClip | ClipFailure]
type PoolFactory = Callable[
    [Sequence[Clip], Path, SummaryOptions], AbstractContextManager[SummaryPool]
]


def summarize_all(
    locations: Sequence[str],
    output_path: Path,
    options: SummaryOptions,
    *,
    device: DeviceName,
    cores: int,
    cluster: str | None = None,
) -> list[ClipFailure]:
    """Summarize the clips that `output_path` does not hold yet, and return the failed inputs.

    Args:
        output_path: a directory, or a .png file if the result is a single image.
        cluster: the HOST:PORT of a Ray head, whose workers then replace the local `cores`.
    """
    open_pool: PoolFactory
    # A missing extra or GPU is one error, not one for each clip.
    if cluster:
        ray_launcher.import_ray()
        open_pool = partial(_open_cluster_pool, device=device, address=cluster)
    else:
        get_device(device)
        open_pool = partial(_open_local_pool, device=device, cores=cores)
    inputs = InputScan(locations)
    if inputs.skipped_suffixes:
        suffix_counts = inputs.skipped_suffixes.most_common(8)
        counts = (f"{count} {Source(suffix)}" for suffix, count in suffix_counts)
        log.info("Skipped, as not video: %s", ", ".join(counts))
    if not inputs.clips:
        if inputs.failures:
            return inputs.failures
        raise InputError(f"{', '.join(locations)}: no videos or numbered frames here")
    suffix = output_path.suffix.lower()
    is_file = suffix in IMAGE_SUFFIXES and not output_path.is_dir()
    if is_file and suffix != ".png":
        raise InputError(
            f"{output_path}: a summary is saved as PNG, so name it {output_path.stem}.png"
        )
    directory = output_path.parent if is_file else output_path
    if directory.is_dir() and any(directory.samefile(clip.source) for clip in inputs.clips):
        raise InputError(
            f"{output_path} would put a summary among its own frames: choose another -o"
        )
    if not is_file:
        failures = _summarize_to_directory(inputs.clips, directory, options, open_pool)
        return sorted(inputs.failures + failures, key=lambda failure: failure.source)
    if cluster:
        raise InputError(
            f"--cluster distributes many clips, so -o takes a directory, not {output_path}"
        )
    if len(inputs.clips) + len(inputs.failures) > 1 or options.window:
        raise InputError(f"this makes several images, so -o takes a directory, not {output_path}")
    _summarize_to_file(inputs.clips[0], output_path, options, device=device, cores=cores)
    return []


def _summarize_to_file(
    clip: Clip, path: Path, options: SummaryOptions, *, device: DeviceName, cores: int
) -> None:
    check_writable_directory(path.parent)
    check_replaceable(path, None)
    with create_progress_bar() as bar:
        task_id = bar.add_task(path.name, total=_probe_duration_s(clip))
        execution = ExecutionOptions(
            device,
            prefetch_frames if cores > 1 else None,
            lambda time_s: bar.update(task_id, completed=time_s),
        )
        for image, _ in generate_images(Path(clip.source), options, execution):
            save_summary(path, image, options)
    log.info("Saved %s", path)


def _summarize_to_directory(
    clips: Sequence[Clip], directory: Path, options: SummaryOptions, open_pool: PoolFactory
) -> list[ClipFailure]:
    failures, image_count = [], 0
    with Manifest(directory, options) as manifest:
        clips = assign_unique_names(clips, manifest.clips.values())
        pending = [clip for clip in clips if not manifest.revalidate_clip(clip)]
        with open_pool(pending, directory.absolute(), options) as pool:
            for _, result in run_jobs(pool, pending, [clip.size_bytes + 1 for clip in pending]):
                if isinstance(result, CompletedClip):
                    manifest.add_clip(result)
                    image_count += len(result.images)
                else:
                    failures.append(result)
    resumed_count = len(clips) - len(pending)
    log.info(
        "Saved %s of %s in %s%s",
        pluralize(image_count, "image"),
        pluralize(len(pending) - len(failures), "clip"),
        directory,
        f"; {pluralize(resumed_count, 'clip')} done before" if resumed_count else "",
    )
    return failures


def _open_local_pool(
    clips: Sequence[Clip],
    directory: Path,
    options: SummaryOptions,
    *,
    device: DeviceName,
    cores: int,
) -> AbstractContextManager[SummaryPool]:
    use_processes = (
        min(cores, len(clips)) > MAX_THREAD_COUNT
        and sum(clip.size_bytes for clip in clips) > MIN_PROCESS_POOL_BYTES
        and get_device(device).name == "cpu"
    )
    return open_local_pool(
        partial(summarize_clip, output_directory=directory, options=options),
        len(clips),
        device="cpu" if use_processes else device,
        cores=cores,
        use_processes=use_processes,
        get_duration_s=_probe_duration_s,
    )


@contextmanager
def _open_cluster_pool(
    clips: Sequence[Clip],
    directory: Path,
    options: SummaryOptions,
    *,
    device: DeviceName,
    address: str,
) -> Iterator[SummaryPool]:
    """On exit, every job is stopped and the temporary files of killed workers are deleted."""
    use_gpu = device == "cuda"
    sentinel_path = directory / f".{secrets.token_hex(8)}.part"
    sentinel_path.touch()
    try:
        # Ray prints its warnings to stdout.
        with redirect_stdout(sys.stderr), ray_launcher.connect_to_cluster(address):
            executor = ray_launcher.RayExecutor(gpus=GPUS_PER_JOB if use_gpu else 0)
            if not executor.slot_count:
                log.warning("Waiting for a worker with a %s", "GPU" if use_gpu else "CPU")
            job = partial(
                summarize_clip_on_worker,
                sentinel_path=sentinel_path,
                options=options,
                device="cuda" if use_gpu else "cpu",
            )
            pending_count = max(
                MIN_PENDING_CLUSTER_JOBS, PENDING_JOBS_PER_CORE * executor.slot_count
            )
            yield JobPool(executor, job, [0.0] * len(clips), pending_count)
    finally:
        clip_paths = (directory / clip.name for clip in clips)
        image_directories = {path if options.window else path.parent for path in clip_paths}
        for image_directory in {directory, *image_directories}:
            for path in image_directory.glob(TEMPORARY_FILE_GLOB):
                path.unlink(missing_ok=True)


def _probe_duration_s(clip: Clip) -> float | None:
    """For progress only. None for a small clip, and for an unreadable one, whose job reports it."""
    if clip.size_bytes > MIN_PROBED_BYTES:
        with suppress(FlowprofileError):
            return probe(Path(clip.source)).duration_s
    return None
