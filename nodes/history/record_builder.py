"""Converts `event`, `activity` and `status` messages to history records."""

import math
import time
from typing import Any, Literal

from .records import MAX_TIMESTAMP_S, Outage, Span, StoredEvent

Header = dict[str, Any]
Timing = Literal["live", "file", "pushed"]

SPAN_DURATION_S = 60
MAX_REPORT_GAP_S = 3.0  # reports come each second, so a longer gap is unobserved time
MAX_SEGMENT_GAP_S = 1.5  # the same, across a reconnect or a cut
MAX_FRAME_INTERVAL_S = 120.0  # of a slow camera that still counts as observed
MIN_CLOCK_STEP_S = 10.0  # a larger jump of the wall clock against the stream is a clock step

MAX_STATUS_INTERVAL_S = 60.0  # statuses come each second, so a longer interval is a clock step


class RecordBuilder:
    """Builds one camera's events and spans, and converts their stream times to Unix times.

    The Unix time of a record depends on `timing`:
    - live: the arrival time of its frames;
    - file: as if playback had begun at the first frame, or at `stored_until_s` if later;
    - pushed: as for a file, but never before the frame's `wall_s`.

    A live camera's records also carry their offset from a monotonic time, which advances with the
    stream's clock. It relates an event to its spans when the wall clock has stepped or drifted.

    Args:
        stored_until_s: the Unix time at which the camera's stored spans end.
        cycles: the camera's running total so far.
        monotonic_end_s: the monotonic time at which the camera's stored spans end.

    Attributes:
        rhythm_enabled: the camera's `rhythm` setting.
    """

    def __init__(
        self,
        camera: str,
        timing: Timing,
        *,
        stored_until_s: float,
        cycles: float,
        monotonic_end_s: float,
    ) -> None:
        self.rhythm_enabled = True
        self.timing = timing
        self.cycles = cycles
        self._camera = camera
        self._stored_until_s = stored_until_s
        self._offset_s: float | None = None  # from the stream's time to Unix time
        self._monotonic_end_s = monotonic_end_s
        self._monotonic_origin_s = 0.0  # from the stream's time to monotonic time
        self._event_origins_s: dict[str, float] = {}  # the same, as of each open event's start
        self._span: Span | None = None
        self._last_header: Header | None = None
        self._interval_s = math.inf

    def build_event(self, header: Header) -> tuple[StoredEvent, float]:
        """Return the event's current state, and its Unix time minus its monotonic time."""
        self._update_clock(header)
        event_id, end_s = header["id"], header["end_s"]
        identity = (
            event_id,
            self._camera,
            header["zone"],
            header["type"],
            self._convert_to_unix(header["start_s"]),
        )
        event = StoredEvent(*identity, period_s=header.get("period_s"))
        origin_s = self._event_origins_s.setdefault(event_id, self._monotonic_origin_s)
        offset_s = self._compute_offset(event.start_s, header["start_s"] + origin_s)
        if end_s is None:
            return event, offset_s
        del self._event_origins_s[event_id]
        results = {name: header[name] for name in ("reason", "strength", "cycles")}
        results |= {name: header.get(name) for name in ("label", "score")}
        return event._replace(end_s=self._convert_to_unix(end_s), **results), offset_s

    def build_span(self, header: Header) -> tuple[Span, float]:
        """Apply an `activity` header. Return the updated span and the cycles that it adds."""
        self._update_clock(header)
        now_s, total_cycles = self._convert_to_unix(header["time_s"]), header["cycles"]
        cycles, self.cycles = (
            total_cycles - self.cycles if total_cycles >= self.cycles else total_cycles,
            total_cycles,
        )
        rhythm_observed = header.get("rhythm_observed", True) if self.rhythm_enabled else None
        span = self._select_span(header, now_s, rhythm_observed, cycles)
        end_s, levels = max(span.end_s, now_s), span.levels
        if level := max(zone["level"] for zone in header["zones"].values()):
            levels = _raise_levels(levels, span.end_s - span.start_s, end_s - span.start_s, level)
        self._last_header = header
        self._monotonic_end_s = header["time_s"] + self._monotonic_origin_s
        self._span = span._replace(
            end_s=end_s,
            cycles=span.cycles + cycles,
            levels=levels,
            rhythm_observed=rhythm_observed,
            end_offset_s=self._compute_offset(end_s, self._monotonic_end_s),
        )
        return self._span, cycles

    def _select_span(
        self, header: Header, now_s: float, rhythm_observed: bool | None, new_cycles: float
    ) -> Span:
        """The span that the report `header` extends: the current one, or a new empty one."""
        span, time_s = self._span, header["time_s"]
        if not (span and self._last_header):
            return self._create_span(now_s, time_s + self._monotonic_origin_s)
        elapsed_s, interval_s = now_s - span.end_s, time_s - self._last_header["time_s"]
        previous_interval_s, self._interval_s = self._interval_s, interval_s or self._interval_s
        if header["segment"] != self._last_header["segment"]:  # the stream's clock may have jumped
            self._monotonic_origin_s = self._monotonic_end_s + max(elapsed_s, 0) - time_s
            is_continuous = abs(elapsed_s) <= MAX_SEGMENT_GAP_S
        else:
            is_continuous = interval_s <= min(
                max(MAX_REPORT_GAP_S, 2 * previous_interval_s), MAX_FRAME_INTERVAL_S
            )
        if not is_continuous:
            span = self._create_span(now_s, time_s + self._monotonic_origin_s)
            return span._replace(gap_cycles=new_cycles)
        if (
            header["segment"] == self._last_header["segment"]
            and abs(elapsed_s - interval_s) > MIN_CLOCK_STEP_S
        ):
            return self._create_span(now_s, self._monotonic_end_s)
        has_changed = rhythm_observed != span.rhythm_observed and span.end_s > span.start_s
        if has_changed or span.end_s // SPAN_DURATION_S > span.start_s // SPAN_DURATION_S:
            return self._create_span(span.end_s, self._monotonic_end_s)
        return span

    def _create_span(self, start_s: float, monotonic_s: float) -> Span:
        offset_s = self._compute_offset(start_s, monotonic_s)
        return Span(self._camera, start_s, start_s, start_offset_s=offset_s)

    def _compute_offset(self, unix_s: float, monotonic_s: float) -> float:
        """Unix minus monotonic time. It is 0 unless live: other sources use the stream's clock."""
        return unix_s - monotonic_s if self.timing == "live" else 0.0

    def _update_clock(self, header: Header) -> None:
        wall_s, time_s = header["wall_s"], header["time_s"]
        if self._offset_s is None:
            self._monotonic_origin_s = max(wall_s, self._monotonic_end_s) - time_s
        if self.timing == "live":
            self._offset_s = wall_s - time_s
        elif self._offset_s is None:
            has_explicit_date = abs(wall_s - time.time()) > SPAN_DURATION_S  # set by the caller
            self._offset_s = (
                wall_s if has_explicit_date else max(wall_s, self._stored_until_s)
            ) - time_s
        elif self.timing == "pushed":
            self._offset_s = max(self._offset_s, wall_s - time_s)

    def _convert_to_unix(self, time_s: float) -> float:
        assert self._offset_s is not None
        return min(max(time_s + self._offset_s, 0.0), MAX_TIMESTAMP_S)


def _raise_levels(levels: bytes, from_s: float, to_s: float, level: float) -> bytes:
    """Return `levels` with each second from `from_s` to `to_s` raised to at least `level`."""
    first_index = round(from_s)
    padded = levels.ljust(max(round(to_s), first_index + 1), b"\0")
    value = math.ceil(255 * math.sqrt(min(level, 1)))
    return padded[:first_index] + bytes(
        max(stored_level, value) for stored_level in padded[first_index:]
    )


class OutageTracker:
    """Tracks each camera's current outage.

    The time that a successful connection takes is no outage: its record is reset to zero length.
    """

    def __init__(self) -> None:
        self._outages: dict[str, Outage] = {}
        self._failed_cameras: set[str] = set()  # those that were `offline` in their current outage

    def update_state(
        self, camera: str, state: str, frame_count: int, now_s: float
    ) -> Outage | None:
        """Return the record to store, if the status changes one."""
        outage = self._outages.pop(camera, None)
        if state == "online" or (state == "ended" and frame_count and not outage):
            has_failed = camera in self._failed_cameras
            self._failed_cameras.discard(camera)
            return None if has_failed or not outage else outage._replace(end_s=outage.start_s)
        if not outage or not 0 <= now_s - outage.end_s <= MAX_STATUS_INTERVAL_S:
            outage = Outage(camera, now_s, now_s)
        outage = outage._replace(end_s=now_s)
        if state == "offline":
            self._failed_cameras.add(camera)
        if state != "ended":
            self._outages[camera] = outage
        return outage
