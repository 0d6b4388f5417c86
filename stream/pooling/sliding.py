"""Sliding-window pooling of live video, batched across cameras."""

from collections.abc import Sequence

from flowprofile.stream.batching import get_rgb_rows, split_into_batches
from flowprofile.stream.compute import Device, DeviceName, get_device
from flowprofile.stream.errors import InputError
from flowprofile.stream.frame import Frame
from flowprofile.stream.motion import Motion
from flowprofile.stream.timing import DurationLike, parse_duration

from .recipe import PoolingConfig
from .sum_methods import FpiPooler, MaxPooler, MeanPooler, Pooler
from .summary import Method, Summary
from .weighted_methods import (
    ENERGY_BASIS,
    FrameBufferPooler,
    MomentPooler,
    create_dynamic_basis,
    create_eigen_basis,
)
from .window import Window


class SlidingPool:
    """Returns a `Summary` of the latest `window` after every `stride`, for each camera.

    While the window fills, a summary covers the frames so far. The window is reset at a frame or
    motion marked `restart`, and when the frame size changes.

    Args:
        window: frames, or seconds such as "2.5s". It is rounded up to whole strides.
        stride: frames or seconds. Seconds follow the frames' `time_s`.
        method: the pooling method.
        r: the number of frames of highest energy that `fpi` shows and `Summary.top` lists.
        ridge: λ of the method `exact`, in squared gray levels.
        device: "auto", "cpu" or "cuda".
    """

    def __init__(
        self,
        window: DurationLike = 64,
        stride: DurationLike = 8,
        *,
        method: Method = "fpi",
        r: int = 1,
        ridge: float = 0.0,
        device: DeviceName = "auto",
    ) -> None:
        durations = parse_duration(window, "window"), parse_duration(stride, "stride")
        config = PoolingConfig(*durations, method, r, ridge)
        self._engine = PoolingEngine(config, get_device(device))

    def push(self, frame: Frame, motion: Motion) -> Summary | None:
        """Add a frame and its motion, and return a summary if one is due."""
        return self._engine.push_batch((frame,), (motion,))[0]

    def push_batch(
        self, frames: Sequence[Frame], motions: Sequence[Motion]
    ) -> list[Summary | None]:
        """Like `push` for each frame, in fewer launches. Cameras and sizes may be mixed."""
        return self._engine.push_batch(frames, motions)

    def flush(self, camera: str = "") -> Summary | None:
        """Return a summary if a stride is incomplete. Call at the end, or before a restart."""
        return self._engine.flush_camera(camera)

    def forget(self, camera: str = "") -> None:
        """Release all state of `camera`."""
        self._engine.remove_camera(camera)


class PoolingEngine:
    """Holds a `Window` per camera and a `Pooler` per frame size, for `SlidingPool` and `ClipPool`.

    Args:
        clip_frame_count: the length of a whole clip, if it is known.
    """

    def __init__(
        self, config: PoolingConfig, device: Device, *, clip_frame_count: int | None = None
    ) -> None:
        config.check_limits((1, 1), *config.estimate_window_length())
        self._config = config
        self._device = device
        self._clip_frame_count = clip_frame_count
        self._windows: dict[str, Window] = {}
        self._poolers: dict[tuple[int, int], Pooler] = {}

    def push_batch(
        self, frames: Sequence[Frame], motions: Sequence[Motion]
    ) -> list[Summary | None]:
        """Add `frames`, and return for each the summary that it makes due, or None."""
        if len(frames) != len(motions):
            raise InputError(f"there are {len(frames)} frames but {len(motions)} motions")
        summaries = []
        for batch in split_into_batches(frames, self._device, allow_unstacked=True):
            summaries += self._process_batch(frames[batch], motions[batch])
        return summaries

    def flush_camera(self, camera: str) -> Summary | None:
        window = self._windows.get(camera)
        if window is None or window.open_block is None:
            return None
        return self._summarize_windows(self._poolers[window.size], [window])[0]

    def remove_camera(self, camera: str) -> None:
        if (window := self._windows.pop(camera, None)) is not None:
            self._release_window(window)

    def _process_batch(
        self, frames: Sequence[Frame], motions: Sequence[Motion]
    ) -> list[Summary | None]:
        """Process frames of one size. Each iteration takes every camera to its next summary."""
        size = frames[0].size
        if (pooler := self._poolers.get(size)) is None:
            pooler = self._poolers[size] = self._create_pooler(size)
        rgb_rows = get_rgb_rows(frames, self._device)
        summaries: list[Summary | None] = [None] * len(frames)
        deferred_indices = list(range(len(frames)))
        while deferred_indices:
            indices, deferred_indices = deferred_indices, []
            due_indices: dict[str, int] = {}  # by camera, the frame that makes a summary due
            try:
                for index in indices:
                    frame, motion = frames[index], motions[index]
                    if frame.camera in due_indices:
                        deferred_indices.append(index)
                        continue
                    window = self._get_window(frame, motion)
                    if summaries[index] is None and window.advance_clock(frame.time_s):
                        due_indices[frame.camera] = index
                        if window.stride_counter.is_overdue:  # append it after that summary
                            deferred_indices.append(index)
                            continue
                    pooler.stage_frame(window, window.append_frame(frame, motion.energy), index)
            finally:  # one camera's invalid frame must not lose the others' staged frames
                pooler.accumulate_batch(rgb_rows)
            if due_indices:
                windows = [self._windows[camera] for camera in due_indices]
                due_summaries = self._summarize_windows(pooler, windows)
                for index, summary in zip(due_indices.values(), due_summaries, strict=True):
                    summaries[index] = summary
        return summaries

    def _get_window(self, frame: Frame, motion: Motion) -> Window:
        """Return the camera's window, or a new one at a restart or a change of size."""
        previous = self._windows.get(frame.camera)
        is_restart = (frame.restart or motion.restart) and not self._config.is_whole_clip
        if previous is not None and previous.size == frame.size and not is_restart:
            return previous
        next_index = 0 if previous is None else previous.next_index
        window = self._windows[frame.camera] = Window(self._config, frame.size, next_index)
        if previous is not None:
            self._release_window(previous)
        return window

    def _release_window(self, window: Window) -> None:
        self._poolers[window.size].release_window(window)
        if all(remaining.size != window.size for remaining in self._windows.values()):
            del self._poolers[window.size]

    def _summarize_windows(self, pooler: Pooler, windows: Sequence[Window]) -> list[Summary]:
        for window in windows:
            pooler.slide_window(window, window.slide())
        rendered = [window for window in windows if not (pooler.is_normalized and window.is_still)]
        images = {}
        if rendered:
            batch = self._device.download(pooler.render_images(rendered))
            batch = batch.reshape(len(rendered), *windows[0].size, 3)
            images = dict(zip(rendered, batch, strict=True))
        return [window.create_summary(images.get(window, pooler.still_image)) for window in windows]

    def _create_pooler(self, size: tuple[int, int]) -> Pooler:
        config = self._config
        config.check_limits(size, *config.estimate_window_length())
        arguments = (config, size, self._device)
        match config.method:
            case "fpi":
                return FpiPooler(*arguments)
            case "mean":
                return MeanPooler(*arguments)
            case "max":
                return MaxPooler(*arguments)
            case "weighted":
                return MomentPooler(*arguments, ENERGY_BASIS)
            case "dynamic" if config.is_whole_clip:
                return MomentPooler(*arguments, create_dynamic_basis())
            case "eigen" if config.is_whole_clip:
                return MomentPooler(*arguments, create_eigen_basis(self._clip_frame_count))
            case _:
                return FrameBufferPooler(*arguments)
