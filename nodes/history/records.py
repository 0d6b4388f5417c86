"""The record types of the history. Times are Unix seconds unless stated otherwise."""

from typing import NamedTuple

MAX_TIMESTAMP_S = 253_402_000_000.0  # late in the year 9999, the last that `datetime` can format


class StoredEvent(NamedTuple):
    """One row of `events` (see docs/history.md). `end_s` and `reason` are None while open."""

    id: str
    camera: str
    zone: str
    type: str
    start_s: float
    end_s: float | None = None
    reason: str | None = None
    strength: float = 0.0
    cycles: float | None = None
    period_s: float | None = None
    label: str | None = None
    score: float | None = None
    has_image: bool = False


class Span(NamedTuple):
    """An interval of up to about a minute in which a camera was observed continuously.

    Attributes:
        levels: one byte per second up to the last active one: 255 √(fraction in motion).
        rhythm_observed: False if the machine's state was unknown, and None for a camera with
            `rhythm = false`.
        start_offset_s, end_offset_s: Unix time minus monotonic time at each end. A camera's
            monotonic time runs on the stream's clock, so a step of the wall clock does not move it.
        gap_cycles: the part of `cycles` that the count added over the gap before this span.
    """

    camera: str
    start_s: float
    end_s: float
    cycles: float = 0.0
    levels: bytes = b""
    rhythm_observed: bool | None = True
    start_offset_s: float = 0.0
    end_offset_s: float = 0.0
    gap_cycles: float = 0.0


class Outage(NamedTuple):
    """An interval in which a run was trying to connect to a live camera."""

    camera: str
    start_s: float
    end_s: float


class RhythmInterval(NamedTuple):
    """A rhythm event in its camera's monotonic time (see `Span`)."""

    start_s: float
    end_s: float
    reason: str | None
    period_s: float | None


class CameraTotals(NamedTuple):
    """A camera's cycle count over all runs, and the end of its spans on both clocks."""

    cycles: float = 0.0
    seen_s: float = 0.0
    monotonic_end_s: float = 0.0


class Filter(NamedTuple):
    """Selects events. None matches any value, and an event need only overlap the time range."""

    camera: str | None = None
    zone: str | None = None
    type: str | None = None
    since_s: float | None = None
    until_s: float | None = None
