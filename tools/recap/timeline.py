"""The geometry of a camera's timeline, for the page and the sheet. Coordinates run from 0 to 1."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .intervals import IntervalSet
from .report import CameraReport, RecapQuery
from .times import compute_ticks

MIN_BAR_HEIGHT = 0.04  # so that a brief event is visible in a long range
MIN_BAND_WIDTH = 0.001
MIN_MARKER_GAP = 0.022


class Lane(NamedTuple):
    """One bar chart.

    Attributes:
        bars, background_bars: (BIN_COUNT,) float64 heights. The latter are drawn paler.
        stops: (n, 2) float64, the start and end of each band.
    """

    kind: str  # "activity" or "rate"
    title: str
    bars: NDArray[np.float64]
    background_bars: NDArray[np.float64]
    stops: NDArray[np.float64]


class Timeline(NamedTuple):
    """The lanes and their shared annotations.

    Attributes:
        unobserved: (n, 2) float64, the start and end of each band.
        ticks: the position and label of each axis tick.
        markers: for each moment, its position and that of its number.
    """

    lanes: list[Lane]
    unobserved: NDArray[np.float64]
    ticks: list[tuple[float, str]]
    markers: list[tuple[float, float]]


def build_timeline(query: RecapQuery, report: CameraReport) -> Timeline:
    def normalize_times(times_s: ArrayLike) -> NDArray[np.float64]:
        fractions = (np.asarray(times_s) - query.since_s) / (query.until_s - query.since_s)
        return fractions.clip(0, 1)

    def build_bands(pairs_s: ArrayLike) -> NDArray[np.float64]:
        starts, ends = normalize_times(pairs_s).reshape(-1, 2).T
        return IntervalSet(np.c_[starts, np.maximum(ends, starts + MIN_BAND_WIDTH)], 0, 1).pairs

    lanes, zeros = [], np.zeros_like(report.cycles_per_minute)
    if report.is_machine:
        max_rate = report.cycles_per_minute.max()
        stops = build_bands([stop[:2] for stop in report.stops])
        title = "Cycles a minute" + (
            f", up to {max_rate:,.{0 if max_rate >= 10 else 1}f}" if max_rate else ""
        )
        lanes.append(Lane("rate", title, _normalize_bars(report.cycles_per_minute), zeros, stops))
    if report.event_count or not lanes:
        title, bars, background_bars = "Time in events", _normalize_bars(report.activity), zeros
        if report.motion.any():
            title = "Motion; pale: time in events"
            bars, background_bars = _normalize_bars(report.motion), bars
        lanes.append(Lane("activity", title, bars, background_bars, build_bands([])))
    ticks = compute_ticks(query.since_s, query.until_s, is_video=query.is_video)
    positions = normalize_times(
        [(event.start_s, event.end_s or event.start_s) for event in report.moments]
    )
    centers = positions.reshape(-1, 2).mean(axis=1)
    order = np.argsort(centers, kind="stable")
    label_positions = _spread_labels(centers[order])[np.argsort(order)]
    return Timeline(
        lanes,
        build_bands(report.unobserved.pairs),
        [(float(normalize_times(time_s)), text) for time_s, text in ticks],
        list(zip(centers.tolist(), label_positions.tolist(), strict=True)),
    )


def _normalize_bars(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.where(values > 1e-9, np.maximum(values / (values.max() or 1), MIN_BAR_HEIGHT), 0)


def _spread_labels(positions: NDArray[np.float64]) -> NDArray[np.float64]:
    """Move sorted `positions` apart until their labels do not overlap.

    It is an isotonic regression in the maximum norm, after the minimum gaps are subtracted.
    """
    gap = min(MIN_MARKER_GAP, 1 / max(len(positions), 1))
    offsets = gap * np.arange(len(positions))
    shifted = positions - offsets
    monotone = (np.maximum.accumulate(shifted) + np.minimum.accumulate(shifted[::-1])[::-1]) / 2
    return monotone.clip(gap / 2, 1 - gap * (len(positions) - 0.5)) + offsets
