"""A machine's running time, stops and cycles, computed in its camera's monotonic time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowprofile.nodes.history.reader import History
from flowprofile.nodes.history.records import RhythmInterval

from .intervals import ClockMap, IntervalSet

# A shorter idle interval can be the cycle counter reacquiring the rhythm after lost frames.
MIN_STOP_S = 10.0
MIN_STOP_CYCLE_COUNT = 5
TIME_DECIMALS = 4  # rounding closes the gaps that float64 error leaves between adjacent intervals


class Stop(NamedTuple):
    """An interval, in Unix time, in which the machine was not running."""

    start_s: float
    end_s: float
    observed_s: float  # less than the duration if part of it was unobserved


class MachineReport(NamedTuple):
    """The result of `analyze_machine`. Timestamps are Unix times.

    Attributes:
        observed_s: (bin_count,) float64, the time in which the machine's state was known.
        observed_cycles: (bin_count,) float64, the cycles in that time.
        unknown_s: (n, 2) float64, the intervals with frames but with an unknown state.
    """

    cycle_count: float
    running_s: float
    stops: list[Stop]
    observed_s: NDArray[np.float64]
    observed_cycles: NDArray[np.float64]
    unknown_s: NDArray[np.float64]


def analyze_machine(
    history: History,
    camera: str,
    zone: str | None,
    clock_map: ClockMap,
    edges_s: NDArray[np.float64],
) -> MachineReport:
    """Report on the bins between `edges_s`, which are Unix times."""
    if not clock_map.spans:
        zeros = np.zeros(len(edges_s) - 1)
        return MachineReport(0.0, 0.0, [], zeros, zeros, np.zeros((0, 2)))
    epoch_edges_s = clock_map.convert_to_monotonic(edges_s)
    spans_s = clock_map.monotonic_s.round(TIME_DECIMALS)
    limits_s = spans_s.min(), spans_s.max()
    rhythms = history.get_rhythm_intervals(camera, zone, limits_s[0], limits_s[1] + 1)
    in_rhythm = IntervalSet(np.round([rhythm[:2] for rhythm in rhythms], TIME_DECIMALS), *limits_s)
    requested = IntervalSet(epoch_edges_s[:, [0, -1]].round(TIME_DECIMALS), *limits_s)
    running = in_rhythm.intersect(IntervalSet(spans_s, *limits_s))
    idle = in_rhythm.complement().intersect(requested)

    states = np.array([span.rhythm_observed for span in clock_map.spans], np.float64)  # None is NaN
    known = IntervalSet(np.r_[spans_s[states == 1], running.pairs], *limits_s)
    unknown = IntervalSet(spans_s[states == 0], *limits_s).intersect(idle)
    cycles = np.array([span.cycles - span.gap_cycles for span in clock_map.spans])
    is_known = (states == 1) | (np.diff(running.measure_before(spans_s))[:, 0] > 0)
    all_cycles, observed_cycles = (
        np.diff(integrate_cycles(np.c_[spans_s, counts], running, epoch_edges_s)).sum(axis=0)
        for counts in (cycles, cycles * is_known)
    )
    return MachineReport(
        cycle_count=float(all_cycles.sum()),
        running_s=running.intersect(requested).total_s,
        stops=_find_stops(rhythms, idle, known, clock_map),
        observed_s=np.diff(known.measure_before(epoch_edges_s)).sum(axis=0),
        observed_cycles=observed_cycles,
        unknown_s=clock_map.convert_to_unix(unknown.pairs).clip(edges_s[0], edges_s[-1]),
    )


def _find_stops(
    rhythms: list[RhythmInterval], idle: IntervalSet, known: IntervalSet, clock_map: ClockMap
) -> list[Stop]:
    """The intervals of `idle`, except those that only a lack of observation explains."""
    stop_times_s = {
        np.round(rhythm.end_s, TIME_DECIMALS) for rhythm in rhythms if rhythm.reason == "stopped"
    }
    period_s = float(np.median([rhythm.period_s for rhythm in rhythms if rhythm.period_s] or [0]))
    observed_idle_s = idle.intersect(known).pairs
    stops = []
    for start_s, end_s in idle.pairs.tolist():
        parts = observed_idle_s[slice(*np.searchsorted(observed_idle_s[:, 0], (start_s, end_s)))]
        lengths_s = np.diff(parts)
        min_length_s = (
            0 if start_s in stop_times_s else max(MIN_STOP_S, MIN_STOP_CYCLE_COUNT * period_s)
        )
        if lengths_s.max(initial=0) > min_length_s:
            stops.append((parts[0, 0], parts[-1, 1], lengths_s.sum()))
    table = np.array(stops).reshape(-1, 3)
    return [*map(Stop._make, np.c_[clock_map.convert_to_unix(table[:, :2]), table[:, 2]].tolist())]


def integrate_cycles(
    spans: NDArray[np.float64], running: IntervalSet, edges_s: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the cumulative cycle count at each of `edges_s`: float64, in the same shape.

    A span's cycles are spread uniformly over its time in `running`, or over the whole span if it
    has none.

    Args:
        spans: (span_count, 3) float64, the start, end and cycles of each span, in order.
    """
    if not len(spans):
        return np.zeros_like(edges_s)
    starts_s, ends_s, cycles = spans.T
    # A rhythm is back-dated, and the cycles that revealed it are reported at once. So a span that
    # is in rhythm but has no cycles is merged with the next one.
    is_pending = (cycles == 0) & (running.measure_before(ends_s) > running.measure_before(starts_s))
    is_pending &= np.r_[starts_s[1:] - ends_s[:-1] < 1e-3, False]
    starts_s = starts_s[np.r_[True, ~is_pending[:-1]]]
    ends_s, cycles = ends_s[~is_pending], cycles[~is_pending]
    span_indices = np.maximum(np.searchsorted(starts_s, edges_s) - 1, 0)
    times_s = np.array([starts_s[span_indices], edges_s, ends_s[span_indices]])
    start, edge, end = running.measure_before(times_s) + 1e-3 * (times_s - starts_s[0])
    fraction = np.clip((edge - start) / np.maximum(end - start, 1e-9), 0, 1)
    return np.r_[0, np.cumsum(cycles)][span_indices] + fraction * cycles[span_indices]
