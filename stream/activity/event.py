"""`Event`, and the per-frame values from which the detectors build one."""

import secrets
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from flowprofile.stream.frame import Frame
from flowprofile.stream.motion import Motion
from flowprofile.stream.timing import StreamClock

EndReason = Literal["stopped", "offline", "cut", "shutdown", "unobserved"]


class FramePosition(NamedTuple):
    """A frame's index, stream time and Unix time."""

    index: int  # type: ignore[assignment]
    time_s: float
    wall_s: float | None

    def interpolate_to(self, later: FramePosition, fraction: float) -> FramePosition:
        """Interpolate linearly between this position (`fraction` 0) and `later` (`fraction` 1)."""

        def lerp(start: float, end: float) -> float:
            return start + fraction * (end - start)

        return FramePosition(
            round(lerp(self.index, later.index)),
            lerp(self.time_s, later.time_s),
            self.wall_s and later.wall_s and lerp(self.wall_s, later.wall_s),
        )


class FramePositionTracker:
    """Assigns monotonic positions to one camera's frames. Untimed frames count as 25 fps.

    Attributes:
        position: of the latest frame. Its index is -1 before the first.
    """

    def __init__(self) -> None:
        self.position = FramePosition(-1, 0.0, None)
        self._clock = StreamClock(require_timestamp=False)
        self._frame_size: tuple[int, int] | None = None

    def advance(self, frame: Frame, motion: Motion) -> tuple[FramePosition, bool]:
        """Return the position of `frame`, and whether it is the first of a segment."""
        is_cut = frame.restart or motion.restart or frame.size != self._frame_size
        index = self.position.index + 1 if frame.index is None else frame.index
        self._clock.advance(frame.time_s)
        self.position = FramePosition(index, self._clock.time_s, frame.wall_s)
        self._frame_size = frame.size
        return self.position, is_cut


class CycleState(NamedTuple):
    """The cycle counter's output for one frame: the fields of an `MKRState` that events need.

    Attributes:
        cycles: the running total.
        period_frames: None unless the counter is locked. `reason` then says why.
        changed: whether the region that the counter analyzes changed in this frame.
    """

    cycles: float
    period_frames: float | None = None
    period_s: float | None = None
    reason: str | None = None
    changed: bool = True


class EventImage(NamedTuple):
    """An event's (H, W, 3) uint8 image, and the index of the frame that it shows."""

    image: NDArray[np.uint8]
    frame_index: int


@dataclass(frozen=True)
class Event:
    """The start of an event or, with the same `id` and an `end`, the completed event.

    Attributes:
        start, end: backdated to when it began and stopped, so earlier than their detection.
        strength: the peak fraction of the zone that was in motion, from 0 to 1.
        image: (H, W, 3) uint8, the event's flow profile image (FPI). For a stall, a plain frame.
        top: the index of the frame that `image` shows.
        cycles, period_s: of a rhythm event. At its end, `period_s` is the mean over the event.
    """

    type: Literal["activity", "rhythm", "stall"]
    zone: str
    start: FramePosition
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    end: FramePosition | None = None
    reason: EndReason | None = None
    strength: float = 0.0
    image: NDArray[np.uint8] | None = field(default=None, repr=False, compare=False)
    top: tuple[int, ...] = ()
    cycles: float | None = None
    period_s: float | None = None

    @property
    def state(self) -> Literal["start", "end"]:
        return "end" if self.end else "start"

    def with_end(
        self, end: FramePosition, reason: EndReason, image: EventImage, **fields: Any
    ) -> Self:
        """Return the completed event. `fields` replace further attributes."""
        return replace(
            self, end=end, reason=reason, image=image.image, top=(image.frame_index,), **fields
        )
