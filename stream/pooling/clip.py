"""Pooling of a whole clip into one image."""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flowprofile.stream.compute import Device, DeviceName, get_device
from flowprofile.stream.errors import InputError
from flowprofile.stream.frame import Frame
from flowprofile.stream.motion import Motion

from .recipe import WHOLE_CLIP, PoolingConfig
from .sliding import PoolingEngine
from .summary import Method, Summary

MAX_BUFFERED_PIXELS = 1 << 22  # of a batch of frames that are too large to stack

MotionBatch = tuple[list[Frame], list[Motion]]


def summarize(
    arrays: Iterable[ArrayLike | Frame],
    energies: Iterable[float] | None = None,
    *,
    method: Method = "fpi",
    r: int = 1,
    ridge: float = 0.0,
    device: DeviceName = "auto",
) -> NDArray[np.uint8]:
    """Pool a clip into one (H, W, 3) uint8 RGB image.

    Args:
        arrays: the frames, all of one size: (H, W) gray or (H, W, 3) RGB arrays, or `Frame`s.
            They are iterated once, and only `exact` stores them.
        energies: one per frame. Without them, `fpi`, `weighted` and `exact` compute the flow.
        method: the pooling method.
        r: the number of frames of highest energy that `fpi` shows.
        ridge: λ of the method `exact`, in squared gray levels.
        device: "auto", "cpu" or "cuda".
    """
    if isinstance(arrays, str | bytes) or not isinstance(arrays, Iterable):
        raise InputError("arrays must be an iterable of frames: for a file, pass read_frames(path)")
    if isinstance(energies, str) or not isinstance(energies, Iterable | None):
        raise InputError(f"energies must be one number for each frame, not {energies!r}")
    device = get_device(device)
    frame_count = len(arrays) if isinstance(arrays, Sized) else None
    pool = ClipPool(method=method, r=r, ridge=ridge, frame_count=frame_count, device=device)
    batches = collect_batches((_convert_to_frame(array, device) for array in arrays), device)
    if energies is not None:
        motion_batches = _attach_energies(batches, iter(energies))
    elif method in ("fpi", "weighted", "exact"):
        from flowprofile.stream.flow.optical_flow import OpticalFlow  # imports OpenCV

        flow = OpticalFlow(device=device)
        motion_batches = ((frames, flow.push_batch(frames)) for frames in batches)
    else:
        motion_batches = ((frames, [Motion(1.0)] * len(frames)) for frames in batches)
    for frames, motions in motion_batches:
        pool.push_batch(frames, motions)
    return np.require(pool.create_summary().image, requirements="W")


class ClipPool:
    """A pool whose window never slides and is not reset at cuts. See `summarize` for the options.

    Args:
        frame_count: the clip's length, if known. `eigen` is then faster, and a clip that
            exceeds a limit is rejected at its first frame.
    """

    def __init__(
        self,
        *,
        method: Method = "fpi",
        r: int = 1,
        ridge: float = 0.0,
        frame_count: int | None = None,
        device: DeviceName = "auto",
    ) -> None:
        self._config = PoolingConfig(WHOLE_CLIP, WHOLE_CLIP, method, r, ridge)
        self._engine = PoolingEngine(self._config, get_device(device), clip_frame_count=frame_count)
        self._expected_count = frame_count
        self._pushed_count = 0
        self._size: tuple[int, int] | None = None
        self._camera = ""

    def push_batch(self, frames: list[Frame], motions: list[Motion]) -> None:
        """Add the next `frames`, which must have one camera and the size of the first frame."""
        for frame in frames:
            if self._size is None:
                self._size, self._camera = frame.size, frame.camera
            if frame.size != self._size:
                (height, width), (first_height, first_width) = frame.size, self._size
                raise InputError(
                    f"frame {self._pushed_count} is {width}x{height}, but the clip began at "
                    f"{first_width}x{first_height}"
                )
            self._pushed_count += 1
            if self._expected_count is not None and self._pushed_count > self._expected_count:
                raise InputError(
                    f"the clip has more than the {self._expected_count} frames that were counted"
                )
            self._config.check_limits(self._size, self._expected_count or self._pushed_count, 1)
        self._engine.push_batch(frames, motions)

    def create_summary(self) -> Summary:
        """Return the summary of all frames. Raises `InputError` if there were none."""
        summary = self._engine.flush_camera(self._camera)
        if summary is None:
            raise InputError("there are no frames to summarize")
        return summary


def collect_batches(frames: Iterable[Frame], device: Device) -> Iterator[list[Frame]]:
    """Yield lists of consecutive frames that fill a launch, or that are summed in one pass."""
    iterator = iter(frames)
    for first in iterator:
        pixel_count = first.size[0] * first.size[1]
        unstacked_size = min(device.max_batch, MAX_BUFFERED_PIXELS // pixel_count)
        batch_size = max(device.get_batch_size(pixel_count), unstacked_size)
        yield [first, *islice(iterator, batch_size - 1)]


def _convert_to_frame(array: ArrayLike | Frame, device: Device) -> Frame:
    if isinstance(array, Frame):  # a new cache, so that the caller's frame retains no batch
        return array.replace(camera="", resident={})
    return Frame(array, device=device)


def _attach_energies(
    batches: Iterable[list[Frame]], energies: Iterator[float]
) -> Iterator[MotionBatch]:
    """Pair each frame with a `Motion`. Raises `InputError` if the two lengths differ."""
    pair_count = 0
    for frames in batches:
        motions = [Motion(energy) for energy in islice(energies, len(frames))]
        pair_count += len(motions)
        if len(motions) < len(frames):
            raise InputError(f"there are more frames than the {pair_count} energies")
        yield frames, motions
    if next(energies, None) is not None:
        raise InputError(f"there are more energies than the {pair_count} frames")
