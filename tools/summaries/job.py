"""The job for one clip, on this machine or on a cluster. Its arguments and result are picklable."""

import errno
import os
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from flowprofile.nodes.core.errors import ClusterError
from flowprofile.stream import Summary
from flowprofile.stream.compute import DeviceName
from flowprofile.stream.errors import FlowprofileError
from flowprofile.stream.offline import (
    ExecutionOptions,
    OpticalFlowCache,
    SummaryOptions,
    generate_summaries,
)
from flowprofile.stream.video.source import Source

from .images import check_replaceable, delete_window_images, save_summary
from .manifest import Clip, ClipFailure, CompletedClip, ImageRecord

FATAL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # every other clip would fail too

_get_flow_cache = cache(OpticalFlowCache)  # a Ray worker process runs one job at a time


def summarize_clip(
    clip: Clip, execution: ExecutionOptions, *, output_directory: Path, options: SummaryOptions
) -> CompletedClip | ClipFailure:
    """Save the images of `clip`, or none if it fails. The job is idempotent."""
    source = Path(clip.source)
    window_directory = output_directory / clip.name
    records = []
    try:
        if options.window:
            delete_window_images(window_directory, options)
        else:
            check_replaceable(output_directory / f"{clip.name}.png", options)
        for image, summary in generate_images(source, options, execution):
            path = f"{clip.name}/{summary.last:06d}.png" if options.window else f"{clip.name}.png"
            check_replaceable(output_directory / path, options)
            save_summary(output_directory / path, image, options)
            records.append(
                ImageRecord(
                    path, summary.first, summary.last, summary.time_s, summary.top, summary.still
                )
            )
    except OSError as error:
        if error.errno in FATAL_ERRNOS:
            raise
        reason = f"{error.filename}: {error.strerror}"
    except FlowprofileError as error:
        reason = str(error)
    except CancelledError:
        raise
    except Exception as error:  # one bad file must not abort a long run
        reason = repr(error)
    else:
        return CompletedClip(**asdict(clip), images=records)
    if records:
        delete_window_images(window_directory, options)
        with suppress(OSError):  # it holds other files too
            window_directory.rmdir()
    label = str(Source(source))
    return ClipFailure(clip.source, reason if reason.startswith(label) else f"{label}: {reason}")


def summarize_clip_on_worker(
    index: int, clip: Clip, *, sentinel_path: Path, options: SummaryOptions, device: DeviceName
) -> CompletedClip | ClipFailure:
    """`summarize_clip` on a Ray worker, after checking that it shares both paths.

    Args:
        sentinel_path: a file in the output directory. A worker may have a directory of the same
            name on its own disk, but that does not contain this file.
    """
    from flowprofile.nodes.workers.ray_launcher import get_node_address

    source, output_directory = Path(clip.source), sentinel_path.parent
    for path, is_shared in (
        (source, os.path.lexists(source)),
        (output_directory, sentinel_path.exists()),
    ):
        if not is_shared:
            raise ClusterError(
                f"worker {get_node_address()} cannot see {Source(path)}: "
                "mount it there on every worker"
            )
    execution = ExecutionOptions(device, flow_cache=_get_flow_cache())
    return summarize_clip(clip, execution, output_directory=output_directory, options=options)


def generate_images(
    source: Path, options: SummaryOptions, execution: ExecutionOptions
) -> Iterator[tuple[NDArray[np.uint8], Summary]]:
    """Yield each (H, W, 3) uint8 image to save, and the summary that gives its frame range."""
    if options.compare:
        from .compare import compare_methods

        yield compare_methods(source, options, execution)
    else:
        for summary in generate_summaries(source, options, execution):
            yield summary.image, summary
