"""Summaries of a recorded clip, computed by the same objects as in a live pipeline."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from .compute import DeviceName, get_device
from .flow.optical_flow import OpticalFlow
from .flow.pyramid import PresetName
from .frame import Frame
from .pooling.clip import ClipPool, MotionBatch, collect_batches
from .pooling.recipe import MAX_EXACT_FRAMES
from .pooling.sliding import SlidingPool
from .pooling.summary import Method, Summary
from .video.reader import read_frames

COUNTING_WIDTH = 16  # pixels; frames that are only counted are decoded to this width
FLOW_CACHE_SIZE = 4  # entries


class SummaryOptions(msgspec.Struct, frozen=True):
    """Every setting that an image depends on. With no `window`, an image covers a whole clip.

    Manifests, PNG titles and model metadata store these fields by name.
    """

    method: Method
    r: int
    width: int
    flow: PresetName
    window: str | None = None
    stride: str | None = None
    compare: bool = False


class OpticalFlowCache:
    """An LRU cache of `OpticalFlow` objects, since creating one costs as much as 20 frames.

    It is not thread-safe, and serves one clip at a time.
    """

    def __init__(self) -> None:
        self._flows: dict[tuple[object, ...], OpticalFlow] = {}

    def get_flow(self, first_frame: Frame, preset: PresetName, device: DeviceName) -> OpticalFlow:
        """Return a flow for the size of `first_frame`, with no state for its camera."""
        key = (first_frame.size, preset, device)
        if (flow := self._flows.pop(key, None)) is None:
            flow = OpticalFlow(preset, device=device)
            # A flow frees the arrays of a size when its last camera of that size is removed.
            flow.push(first_frame.replace(camera="placeholder", resident={}))
        self._flows[key] = flow
        if len(self._flows) > FLOW_CACHE_SIZE:
            del self._flows[next(iter(self._flows))]
        flow.forget(first_frame.camera)
        return flow


class ExecutionOptions(NamedTuple):
    """Options that affect how a clip is processed, but not its images.

    Attributes:
        read_ahead: wraps the iterator of decoded frames, to prefetch them on another core.
        on_progress: called with the time reached in the clip, in seconds. It can raise to cancel.
        flow_cache: reuses the flow's arrays, for a caller that processes one clip at a time.
    """

    device: DeviceName = "auto"
    read_ahead: Callable[[Iterator[Frame]], Iterator[Frame]] | None = None
    on_progress: Callable[[float], None] | None = None
    flow_cache: OpticalFlowCache | None = None


def generate_summaries(
    source: Path, options: SummaryOptions, execution: ExecutionOptions
) -> Iterator[Summary]:
    """Yield one summary of the whole clip or, if `options` has a window, one per stride."""
    device, method, r = execution.device, options.method, options.r
    batches = read_motion_batches(source, options, execution)
    if options.window is None or options.stride is None:
        frame_count = None
        if method in ("eigen", "exact"):
            max_count = MAX_EXACT_FRAMES + 1 if method == "exact" else None
            frame_count = count_frames(source, execution, max_count=max_count)
        clip_pool = ClipPool(method=method, r=r, frame_count=frame_count, device=device)
        for frames, motions in batches:
            clip_pool.push_batch(frames, motions)
        yield clip_pool.create_summary()
        return
    pool = SlidingPool(options.window, options.stride, method=method, r=r, device=device)
    for frames, motions in batches:
        start = 0
        for stop, motion in enumerate(motions):
            if motion.restart:  # flush the incomplete stride before the window is reset
                yield from filter(None, pool.push_batch(frames[start:stop], motions[start:stop]))
                yield from filter(None, [pool.flush()])
                start = stop
        yield from filter(None, pool.push_batch(frames[start:], motions[start:]))
    yield from filter(None, [pool.flush()])


def read_motion_batches(
    source: Path, options: SummaryOptions, execution: ExecutionOptions
) -> Iterator[MotionBatch]:
    """Decode `source`, and yield batches of its frames with their motions."""
    device = get_device(execution.device)
    frames = read_frames(source, width=options.width, device=device)
    if execution.read_ahead:
        frames = execution.read_ahead(frames)
    if not options.window:
        frames = _resize_to_first_frame(frames, device)
    flow = None
    for batch in collect_batches(frames, device):
        if flow is None and execution.flow_cache:
            flow = execution.flow_cache.get_flow(batch[0], options.flow, device)
        flow = flow or OpticalFlow(options.flow, device=device)
        if execution.on_progress:
            execution.on_progress(batch[-1].time_s or 0)
        yield batch, flow.push_batch(batch)


def count_frames(
    source: Path, execution: ExecutionOptions, *, max_count: int | None = None
) -> int | None:
    """Count up to `max_count` frames by decoding, since container metadata is often wrong.

    Returns None for a pipe, which can be read only once.
    """
    if not (source.is_file() or source.is_dir()):
        return None
    frame_count = 0
    for _ in islice(read_frames(source, width=COUNTING_WIDTH), max_count):
        frame_count += 1
        if execution.on_progress:
            execution.on_progress(0)
    return frame_count


def _resize_to_first_frame(frames: Iterator[Frame], device: DeviceName) -> Iterator[Frame]:
    """Resize all frames to the size of the first, and mark each change of size as a restart."""
    first_size = previous_size = None
    for frame in frames:
        size = frame.size
        first_size = first_size or size
        is_restart = frame.restart or size != (previous_size or size)
        previous_size = size
        if size != first_size:
            import cv2

            rgb = cv2.resize(frame.rgb, first_size[::-1], interpolation=cv2.INTER_AREA)
            frame = Frame(
                rgb, frame.time_s, index=frame.index, damaged=frame.damaged, device=device
            )
        frame.restart = is_restart
        yield frame
