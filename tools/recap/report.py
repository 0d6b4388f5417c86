"""The query of a recap, and the totals and histograms that it yields for each camera."""

import time
from itertools import batched
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowprofile.nodes.history.reader import History
from flowprofile.nodes.history.records import Filter, Span, StoredEvent
from flowprofile.stream.activity.polygons import DEFAULT_ZONE_NAME

from .intervals import ClockMap, IntervalSet
from .machine import Stop, analyze_machine

BIN_COUNT = 200
SPANS_PER_BATCH = 10_000  # bounds the memory of `integrate_motion`
SPAN_MARGIN_S = 600  # a rhythm's first cycles are stored in a later span than they occurred in
MIN_MACHINE_FRACTION = 0.1  # of the observed time in rhythm, above which a camera shows a machine
MIN_MACHINE_RHYTHM_S = 1800  # the same, as the total rhythm since `MACHINE_LOOKBACK_S` earlier
MACHINE_LOOKBACK_S = 7 * 86_400
CANDIDATES_PER_MOMENT = 8  # one moving object causes an event in each zone that it crosses


class CameraReport(NamedTuple):
    """One camera's results. Each array is (BIN_COUNT,) float64, over equal parts of the range.

    Attributes:
        activity: the fraction of the observed time that is in events.
        motion: the mean fraction in motion, of the most active zone. It is 0 with a zone filter.
        unobserved: for a machine, also the time in which its rhythm was unknown.
        cycles_per_minute: relative to the time in which the rhythm was observed.
        moments: the strongest events, in order of time.
    """

    camera: str
    event_count: int  # of type "activity"
    active_s: float
    activity: NDArray[np.float64]
    motion: NDArray[np.float64]
    unobserved: IntervalSet
    is_machine: bool
    cycles: float
    running_s: float
    cycles_per_minute: NDArray[np.float64]
    stops: list[Stop]
    moments: list[StoredEvent]


def build_camera_report(history: History, filter: Filter, moment_count: int) -> CameraReport:
    """Build the report of `filter.camera`. `filter` must also have both times."""
    camera, since_s, until_s = filter.camera, filter.since_s, filter.until_s
    assert camera is not None and since_s is not None and until_s is not None
    clock_map = ClockMap(history.spans(camera, since_s - SPAN_MARGIN_S, until_s + SPAN_MARGIN_S))
    spans = [span for span in clock_map.spans if span.end_s >= since_s and span.start_s <= until_s]
    spans.sort(key=lambda span: span.start_s)
    observed = IntervalSet(clock_map.unix_s, since_s, until_s)
    activities = history.get_intervals(filter._replace(type="activity"))
    active = IntervalSet(activities, since_s, until_s)
    edges_s = np.linspace(since_s, until_s, BIN_COUNT + 1)
    # The lower bound keeps a barely observed bin from dominating the histogram.
    min_observed_s = (until_s - since_s) / BIN_COUNT / 2
    observed_s = np.maximum(np.diff(observed.measure_before(edges_s)), min_observed_s)
    # A file's records can lie in the future, which is not unobserved time for other cameras.
    latest_s = max(time.time(), clock_map.unix_s.max(initial=since_s))

    machine = analyze_machine(history, camera, filter.zone, clock_map, edges_s)
    is_disabled = bool(spans) and all(span.rhythm_observed is None for span in spans)
    is_machine = not is_disabled and _is_machine(
        history, filter, machine.running_s, machine.observed_s.sum()
    )
    unobserved_s = observed.complement().pairs
    if is_machine:
        unobserved_s = np.r_[unobserved_s, machine.unknown_s]
    rhythm_observed_s = np.maximum(machine.observed_s, min_observed_s)
    return CameraReport(
        camera,
        event_count=len(activities),
        active_s=active.total_s,
        activity=np.minimum(np.diff(active.measure_before(edges_s)) / observed_s, 1),
        motion=np.diff(integrate_motion([] if filter.zone else spans, edges_s)) / observed_s,
        unobserved=IntervalSet(unobserved_s, since_s, latest_s),
        is_machine=is_machine,
        cycles=machine.cycle_count,
        running_s=machine.running_s,
        cycles_per_minute=60 * machine.observed_cycles / rhythm_observed_s,
        stops=machine.stops if is_machine else [],
        moments=_select_moments(history, filter, moment_count),
    )


def _is_machine(history: History, filter: Filter, running_s: float, observed_s: float) -> bool:
    """Whether idle time counts as stops. One brief rhythm, such as a wave, is not enough."""
    assert filter.since_s is not None and filter.until_s is not None
    if history.events(filter._replace(type="stall"), limit=1):
        return True
    if running_s > MIN_MACHINE_FRACTION * observed_s:
        return True
    # A machine that barely ran in this range is recognized by its zone or its earlier rhythms.
    lookback_filter = filter._replace(type="rhythm", since_s=filter.since_s - MACHINE_LOOKBACK_S)
    rhythms = history.events(lookback_filter, limit=1000)
    total_s = sum((rhythm.end_s or rhythm.start_s) - rhythm.start_s for rhythm in rhythms)
    return total_s > MIN_MACHINE_RHYTHM_S or any(
        rhythm.zone != DEFAULT_ZONE_NAME for rhythm in rhythms
    )


def _select_moments(history: History, filter: Filter, count: int) -> list[StoredEvent]:
    """Select `count` events, in order of time. Rhythms look alike, so they get about a quarter."""
    rhythms = _select_distinct_events(history, filter._replace(type="rhythm"), (count + 2) // 4)
    activities = _select_distinct_events(
        history, filter._replace(type="activity"), count - len(rhythms)
    )
    return sorted([*activities, *rhythms], key=lambda event: event.start_s)


def _select_distinct_events(history: History, filter: Filter, count: int) -> list[StoredEvent]:
    """Select the strongest events with an image, by temporal non-maximum suppression."""
    selected: list[StoredEvent] = []
    for event in history.strongest(filter, limit=CANDIDATES_PER_MOMENT * count):
        if event.has_image and not any(
            _compute_overlap(event, stronger) > 0.5 for stronger in selected
        ):
            selected.append(event)
    return selected[:count]


def _compute_overlap(first: StoredEvent, second: StoredEvent) -> float:
    """Return the duration of the intersection, divided by that of the longer event."""
    assert first.end_s is not None and second.end_s is not None
    overlap_s = min(first.end_s, second.end_s) - max(first.start_s, second.start_s)
    return overlap_s / max(first.end_s - first.start_s, second.end_s - second.start_s, 1e-3)


class RecapQuery(NamedTuple):
    """An open history, with the user's `filter` and the time range that is displayed."""

    title: str
    history: History
    filter: Filter
    cameras: list[str]
    since_s: float
    until_s: float
    is_video: bool = False

    def build_reports(self, moment_count: int) -> list[CameraReport]:
        """Build each camera's report."""
        range_filter = self.filter._replace(since_s=self.since_s, until_s=self.until_s)
        return [
            build_camera_report(self.history, range_filter._replace(camera=camera), moment_count)
            for camera in self.cameras
        ]


def integrate_motion(spans: list[Span], edges_s: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return (len(edges_s),) float64: the fraction in motion, integrated up to each edge."""
    active_spans, sums = [span for span in spans if span.levels], np.zeros_like(edges_s)
    for batch in batched(active_spans, SPANS_PER_BATCH, strict=False):
        levels = (np.frombuffer(b"".join(span.levels for span in batch), np.uint8) / 255) ** 2
        lengths = [len(span.levels) for span in batch]
        first_indices = np.cumsum(lengths) - lengths
        offsets_s = np.repeat([span.start_s for span in batch] - first_indices, lengths)
        starts_s = np.maximum.accumulate(offsets_s + np.arange(len(levels)))
        indices = np.maximum(np.searchsorted(starts_s, edges_s) - 1, 0)
        sums += np.cumsum(levels)[indices] - levels[indices] * (
            1 - (edges_s - starts_s[indices]).clip(0, 1)
        )
    return sums
