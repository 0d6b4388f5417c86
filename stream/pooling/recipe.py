"""The validated configuration of a pool, and the limits on its frame count and memory."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import get_args

from flowprofile.stream.errors import InputError
from flowprofile.stream.timing import Duration, DurationLike, parse_duration

from .summary import Method

METHODS: tuple[Method, ...] = get_args(Method)
MAX_WINDOW_BYTES = 2_000_000_000  # per camera
MAX_WINDOW_FRAMES = 1_000_000
MAX_EXACT_FRAMES = 1000
MAX_UINT16_SUM_FRAMES = 0xFFFF // 255  # the sum of this many uint8 frames fits uint16
MAX_UINT16_STRIDE_S = 2  # holds at most that many frames, up to 128 frames per second
WHOLE_CLIP = Duration(1 << 62)  # the window and the stride of a pool that never slides


@dataclass(frozen=True)
class PoolingConfig:
    """The arguments of `SlidingPool`, parsed and validated."""

    window: Duration
    stride: Duration
    method: Method
    r: int
    ridge: float = 0.0

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(f"method must be one of {', '.join(METHODS)}, not {self.method!r}")
        if not isinstance(self.r, Integral) or self.r < 1:
            raise InputError(f"r must be a whole number of frames, 1 or more, not {self.r!r}")
        if not 0 <= self.ridge < math.inf:
            raise InputError(f"ridge must be a finite number, 0 or more, not {self.ridge!r}")

    @property
    def is_whole_clip(self) -> bool:
        return self.window == WHOLE_CLIP

    @property
    def uses_timestamps(self) -> bool:
        return self.window.timed or self.stride.timed

    @property
    def stride_count(self) -> int | None:
        """The number of strides in a window, or None if that depends on the frame rate."""
        if self.window.timed != self.stride.timed:
            return None
        return max(1, math.ceil(self.window.amount / self.stride.amount - 1e-9))

    @property
    def has_uint16_sums(self) -> bool:
        """Whether a stride is short enough to be summed in uint16, at common frame rates."""
        limit = MAX_UINT16_STRIDE_S if self.stride.timed else MAX_UINT16_SUM_FRAMES
        return self.stride.amount <= limit

    def estimate_window_length(self, fps: float | None = None) -> tuple[int, int]:
        """Return a full window's (frame count, stride count). Without `fps`, a lower bound."""
        if self.is_whole_clip:
            return 1, 1
        durations = self.window, self.stride
        if self.stride_count is None and fps is None:
            return max(int(duration.amount) for duration in durations if not duration.timed), 1
        window_frames, stride_frames = (
            duration.amount * (fps or 1) if duration.timed else duration.amount
            for duration in durations
        )
        stride_count = self.stride_count or math.ceil(window_frames / stride_frames)
        frame_count = max(1, round(stride_count * stride_frames))
        return frame_count, min(stride_count, frame_count)

    def check_limits(self, size: tuple[int, int], frame_count: int, stride_count: int) -> None:
        """Raise `InputError` if a window of this length and (height, width) exceeds a limit."""
        subject = (
            "this clip" if self.is_whole_clip else f"window {self.window} at stride {self.stride}"
        )
        if self.method == "exact" and frame_count > MAX_EXACT_FRAMES:
            raise InputError(
                f"method 'exact' takes at most {MAX_EXACT_FRAMES} frames, and {subject} has more: "
                "use a shorter window or another method"
            )
        if frame_count > MAX_WINDOW_FRAMES and not self.is_whole_clip:
            raise InputError(f"{subject} is over the limit of {MAX_WINDOW_FRAMES:,} frames")
        size_bytes = size[0] * size[1] * 3 * self._count_bytes_per_sample(frame_count, stride_count)
        if size_bytes > MAX_WINDOW_BYTES:
            raise InputError(
                f"{subject} needs {size_bytes / 1e9:.2f} GB or more for '{self.method}' at "
                f"{size[1]}x{size[0]}, over the limit of {MAX_WINDOW_BYTES / 1e9:g} GB: "
                "use a shorter window, a longer stride or a smaller width"
            )

    def _count_bytes_per_sample(self, frame_count: int, stride_count: int) -> int:
        """Return the peak memory for one channel of one pixel."""
        if not self.is_whole_clip:  # a new stride is filled before the oldest is evicted
            frame_count += frame_count // stride_count
            stride_count += 1
        sum_bytes = stride_count * (2 if self.has_uint16_sums else 4)
        match self.method:
            case "fpi":
                return sum_bytes + min(frame_count, stride_count * self.r)
            case "mean":
                return sum_bytes
            case "max":
                return stride_count
            case "weighted":
                return sum_bytes + 8 * stride_count
            case "dynamic" | "eigen" if self.is_whole_clip:  # one float64 per basis function
                return sum_bytes + 8 * (2 if self.method == "dynamic" else 7)
            case _:
                return frame_count


def check_pooling(
    window: DurationLike,
    stride: DurationLike,
    *,
    method: Method = "fpi",
    r: int = 1,
    size: tuple[int, int] = (1, 1),
    fps: float | None = None,
) -> None:
    """Raise the `InputError` that a `SlidingPool` would raise, without pushing a frame.

    `size` is (height, width). The defaults of `size` and `fps` reject only what would fail for a
    single pixel, or at one frame per second.
    """
    durations = parse_duration(window, "window"), parse_duration(stride, "stride")
    config = PoolingConfig(*durations, method, r)
    config.check_limits(size, *config.estimate_window_length(fps))
