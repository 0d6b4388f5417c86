"""Stream time: durations, frame intervals, timestamp repair, rate limiting and strides.

Three classes turn unreliable timestamps into monotonic time, for different inputs:

- `TimestampNormalizer`: a container's timestamps, at the source. It also detects discontinuities.
- `StreamClock`: `Frame.time_s`, which a caller may leave missing or unordered.
- `FrameStepClock`: the same, for a consumer that also needs the number of frames in each step.
"""

import math
import operator
import re
from collections import deque
from collections.abc import Collection
from decimal import Decimal
from typing import Literal, NamedTuple

from .errors import InputError

DEFAULT_INTERVAL_S = 0.04  # assumed frame interval, until two timestamps give the real one
GAP_RATIO = 1.6  # an interval this many times the nominal one contains lost frames
EPSILON_S = 1e-6  # times closer than this differ only by rounding
MAX_REORDER_S = 1.0  # a timestamp further back than this is a discontinuity, not reordering
MIN_PAUSE_S = 5.0  # a forward jump is a pause if it exceeds both this and MIN_PAUSE_INTERVALS
MIN_PAUSE_INTERVALS = 10
MAX_FRAME_COUNT_DIGITS = 12
SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}

_DURATION_PATTERN = re.compile(r"([0-9]{0,12}\.?[0-9]{1,20}) ?([a-z]*)")


class Duration(NamedTuple):
    """The length of a window or stride: an integer frame count or, if `timed`, seconds."""

    amount: float
    timed: bool = False

    def __str__(self) -> str:
        return f"{Decimal(repr(self.amount)).normalize():f}s" if self.timed else str(self.amount)


DurationLike = int | str | Duration


def parse_seconds(text: str, units: Collection[str]) -> float | None:
    """Parse a non-negative number and a unit, such as "1.5min". Returns None if `text` is invalid.

    Args:
        units: the accepted keys of `SECONDS_PER_UNIT`. With "", a bare number is in seconds.
    """
    match = _DURATION_PATTERN.fullmatch(text.strip().lower())
    return float(match[1]) * SECONDS_PER_UNIT[match[2]] if match and match[2] in units else None


def parse_duration(value: DurationLike, name: str = "duration") -> Duration:
    """Parse 64 or "64" as frames, and "2.5s" as seconds.

    Raises:
        InputError: `value` is malformed or not positive. The message calls it `name`.
    """
    duration = Duration(0)
    if isinstance(value, Duration):
        duration = value
    elif isinstance(value, str):
        text = value.strip()
        if text.isascii() and text.isdigit() and len(text) <= MAX_FRAME_COUNT_DIGITS:
            duration = Duration(int(text))
        elif seconds := parse_seconds(text, ("s",)):
            duration = Duration(seconds, True)
    elif hasattr(value, "__index__") and not isinstance(value, bool):
        duration = Duration(operator.index(value))
    if duration.amount <= 0:
        raise InputError(
            f"{name} is a whole number of frames, such as 64, or seconds, such as '2.5s', "
            f"and above 0, not {value!r}"
        )
    return duration


class IntervalEstimator:
    """Estimates the nominal frame interval with a sliding-window rank filter.

    Args:
        window_size: the number of recent intervals that are ranked.
        default_s: the estimate before the first `update`.
        statistic: the lower median, or the lower quartile, which stays correct when most
            intervals contain lost frames.

    Attributes:
        interval_s: the current estimate.
    """

    __slots__ = ("_intervals_s", "_uses_median", "interval_s")

    def __init__(
        self,
        window_size: int,
        *,
        default_s: float = 0.0,
        statistic: Literal["median", "lower_quartile"] = "median",
    ) -> None:
        self.interval_s = default_s
        self._intervals_s: deque[float] = deque(maxlen=window_size)
        self._uses_median = statistic == "median"

    @property
    def sample_count(self) -> int:
        """The number of intervals in the window."""
        return len(self._intervals_s)

    def update(self, interval_s: float) -> float:
        """Add a measured interval, and return the new estimate."""
        self._intervals_s.append(interval_s)
        count = len(self._intervals_s)
        rank = (count - 1) // 2 if self._uses_median else count // 4
        self.interval_s = sorted(self._intervals_s)[rank]
        return self.interval_s


class TimestampNormalizer:
    """Maps a source's timestamps to strictly increasing times from 0, across reconnects and loops.

    Missing, repeated and reordered timestamps are extrapolated at the nominal interval.

    Attributes:
        time_s: the time of the latest frame, or None before the first.
    """

    def __init__(self) -> None:
        self.time_s: float | None = None
        self.start_sequence(interval_s=0.0, keep_pauses=True)

    def start_sequence(
        self, *, interval_s: float, keep_pauses: bool, downtime_s: float = 0.0
    ) -> None:
        """Start a sequence of timestamps that is unrelated to the previous one.

        Args:
            interval_s: the expected frame interval.
            keep_pauses: a long forward jump keeps its length. Otherwise it is a splice, and
                lasts one interval.
            downtime_s: the time between the previous sequence and this one.
        """
        self._estimator = IntervalEstimator(5)
        self._estimator.update(interval_s)
        self._keep_pauses = keep_pauses
        self._downtime_s: float | None = downtime_s  # None after the sequence's first frame
        self._max_timestamp_s: float | None = None
        self._frames_since_max = 0
        self._offset_s = 0.0  # time minus timestamp

    @property
    def interval_s(self) -> float:
        """The nominal frame interval."""
        return self._estimator.interval_s

    def normalize_timestamp(
        self, timestamp_s: float | None, *, arrival_interval_s: float = 0.0
    ) -> tuple[float, bool]:
        """Return the next frame's time, and whether a discontinuity precedes it.

        Args:
            arrival_interval_s: for a live source, the real time since the previous frame arrived.
        """
        self._frames_since_max += 1
        previous_s, is_discontinuous = self.time_s, self._downtime_s is not None
        if timestamp_s is not None and self._max_timestamp_s is not None:
            gap_s = timestamp_s - self._max_timestamp_s
            is_pause = (
                gap_s > MIN_PAUSE_S
                and gap_s > MIN_PAUSE_INTERVALS * self.interval_s * self._frames_since_max
            )
            if self._estimator.sample_count < 3 and arrival_interval_s > gap_s / 2:
                is_pause = False  # the interval of a slow camera, not yet measured
            if gap_s > 0:
                self._estimator.update(gap_s / self._frames_since_max)
                self._max_timestamp_s, self._frames_since_max = timestamp_s, 0
            if gap_s < -MAX_REORDER_S or (is_pause and not self._keep_pauses):
                self._max_timestamp_s = None
            is_discontinuous = is_pause or self._max_timestamp_s is None
        if previous_s is not None and self._max_timestamp_s is not None:
            extrapolated_s = self._frames_since_max * self.interval_s
            time_s = self._offset_s + self._max_timestamp_s + extrapolated_s
            if time_s < previous_s + EPSILON_S:  # extrapolation overshot: run at half speed
                time_s = previous_s + self.interval_s / 2
        else:
            has_gap = is_discontinuous or arrival_interval_s > 1
            gap_s = max(self._downtime_s or 0.0, arrival_interval_s) if has_gap else 0.0
            time_s = 0.0 if previous_s is None else previous_s + max(self.interval_s, gap_s)
            if timestamp_s is not None:
                self._max_timestamp_s, self._frames_since_max = timestamp_s, 0
                self._offset_s = time_s - timestamp_s
        self.time_s, self._downtime_s = time_s, None
        return time_s, is_discontinuous and previous_s is not None


class StreamClock:
    """Monotonic time since a stream's first frame, from the frames' timestamps.

    A timestamp that is missing, repeated or earlier than the previous one advances the clock by
    the nominal interval.

    Args:
        require_timestamp: raise `InputError` if the first frame has no timestamp. Otherwise it
            counts as 0.

    Attributes:
        elapsed_s: the time from the first frame to the latest.
        interval_s: the nominal frame interval, or 0 while it is unknown.
    """

    __slots__ = (
        "_estimator",
        "_origin_s",
        "_previous_timestamp_s",
        "_require_timestamp",
        "_start_s",
        "elapsed_s",
        "interval_s",
    )

    def __init__(self, *, require_timestamp: bool = True) -> None:
        self.elapsed_s = 0.0
        self.interval_s = 0.0
        self._require_timestamp = require_timestamp
        self._start_s = 0.0  # the first timestamp
        self._origin_s = 0.0  # the timestamp at which elapsed_s is 0; moves at a backward jump
        self._previous_timestamp_s: float | None = None
        self._estimator = IntervalEstimator(3)

    @property
    def time_s(self) -> float:
        """The latest frame's repaired timestamp: the first timestamp plus `elapsed_s`."""
        return self._start_s + self.elapsed_s

    @property
    def tolerance_s(self) -> float:
        """The tolerance for comparing a time with a boundary, since timestamps are rounded."""
        return self.interval_s / 10

    def advance(self, time_s: float | None) -> float:
        """Advance to the next frame's timestamp, and return `elapsed_s`."""
        previous_s = self._previous_timestamp_s
        if previous_s is None:
            if time_s is None and self._require_timestamp:
                raise InputError("a window or stride in seconds needs frames that have a time_s")
            time_s = self._start_s = self._origin_s = time_s or 0.0
        elif time_s is not None and time_s > previous_s:
            self.interval_s = self._estimator.update(time_s - previous_s)
            self.elapsed_s = max(self.elapsed_s, time_s - self._origin_s)
        else:
            self.elapsed_s += self.interval_s or DEFAULT_INTERVAL_S
            if time_s is not None and time_s < previous_s:
                self._origin_s = time_s - self.elapsed_s
        if time_s is not None:
            self._previous_timestamp_s = time_s
        return self.elapsed_s


class FrameStepClock:
    """Monotonic time that also measures each step in frames, to account for lost frames.

    Without an increasing timestamp, a step lasts its index difference times the nominal interval.

    Args:
        time_s: the first frame's timestamp.

    Attributes:
        elapsed_s: the time from the first frame to the latest.
        interval_s: the nominal frame interval. Without `has_timestamps` it is an arbitrary unit.
    """

    def __init__(self, time_s: float | None) -> None:
        self.elapsed_s = 0.0
        self.interval_s = DEFAULT_INTERVAL_S
        self._estimator = IntervalEstimator(9)
        self._previous_timestamp_s = time_s

    @property
    def has_timestamps(self) -> bool:
        """Whether an interval has been measured, so that times are in real seconds."""
        return self._estimator.sample_count > 0

    def advance(self, index_step: int, time_s: float | None) -> tuple[float, int]:
        """Advance by `index_step` frame indices. Returns the step in seconds and in frames."""
        previous_s, self._previous_timestamp_s = self._previous_timestamp_s, time_s
        step_s, frame_count = index_step * self.interval_s, index_step
        if previous_s is not None and time_s is not None and time_s > previous_s:
            # A stream decimated to a constant lower rate has lost nothing, though its indices skip.
            step_s = time_s - previous_s
            self.interval_s = self._estimator.update(step_s)
            is_gap = step_s > GAP_RATIO * self.interval_s
            frame_count = round(step_s / self.interval_s) if is_gap else 1
        self.elapsed_s += step_s
        return step_s, frame_count


class RateLimiter:
    """Decimates a stream to `max_fps` by virtual scheduling (generic cell rate algorithm).

    Deadlines are `1 / max_fps` apart, and the frame nearest to each is accepted. A frame may be
    early by less than half a frame interval and a quarter of a period, so a jittery source at
    exactly `max_fps` loses nothing. With `max_fps=None`, every frame is accepted.
    """

    def __init__(self, max_fps: float | None) -> None:
        self.max_fps = max_fps
        self._period_s = 1 / max_fps if max_fps else 0.0
        self._deadline_s = -math.inf
        self._previous_s = -math.inf
        self._estimator = IntervalEstimator(5)

    def accept_frame(self, time_s: float, *, restart: bool = False) -> bool:
        """Return whether to keep the frame at `time_s`. Call for every frame.

        A `restart` frame or a backward jump in time is accepted, and resets the schedule.
        """
        if not self._period_s:
            return True
        interval_s, self._previous_s = time_s - self._previous_s, time_s
        restart = restart or interval_s < -self._period_s / 4
        if not restart and 0 < interval_s < math.inf:
            self._estimator.update(interval_s)
        early_s = self._deadline_s - time_s
        tolerance_s = min(self._period_s / 4, self._estimator.interval_s / 2)
        # A deadline midway between two frames selects the later one, whatever the rounding.
        if not restart and early_s > max(tolerance_s - EPSILON_S, 0.0):
            return False
        is_on_schedule = not restart and -early_s < self._period_s
        self._deadline_s = (self._deadline_s if is_on_schedule else time_s) + self._period_s
        return True


class StrideCounter:
    """Divides one segment of a stream into strides. Create a new one at each restart.

    Args:
        stride: a number of frames, which are counted, or seconds, which follow the timestamps.
        timed: advance `clock` even if `stride` is in frames.

    Attributes:
        stride_index: the index of the latest frame's stride. Strides without frames are skipped.
        is_incomplete: the latest frame did not end its stride.
        is_overdue: the previous stride ended in a gap, so no frame has reported its end.
    """

    __slots__ = (
        "_frame_count",
        "clock",
        "is_incomplete",
        "is_overdue",
        "stride",
        "stride_index",
        "timed",
    )

    def __init__(self, stride: DurationLike, *, timed: bool = False) -> None:
        self.stride = parse_duration(stride, "stride")
        self.timed = timed or self.stride.timed
        self.clock = StreamClock()
        self.stride_index = -1
        self.is_incomplete = False
        self.is_overdue = False
        self._frame_count = 0

    def count_frame(self, time_s: float | None = None) -> bool:
        """Count the next frame. Returns True if it ends a stride, or sets `is_overdue`."""
        length, in_seconds = self.stride
        if self.timed:
            self.clock.advance(time_s)
        if not in_seconds:
            self.stride_index = self._frame_count // int(length)
            self._frame_count += 1
            self.is_incomplete = self._frame_count % length != 0
            return not self.is_incomplete
        now_s = self.clock.elapsed_s + self.clock.tolerance_s
        stride_index = max(int(now_s / length), self.stride_index + (not self.is_incomplete))
        ends_stride = int((now_s + self.clock.interval_s) / length) > stride_index
        self.is_overdue = (
            self.is_incomplete and stride_index > self.stride_index and not ends_stride
        )
        self.stride_index, self.is_incomplete = stride_index, not ends_stride
        return ends_stride or self.is_overdue
