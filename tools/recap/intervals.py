"""Interval arithmetic on time: sets of intervals, and their mapping between two clocks."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flowprofile.nodes.history.records import Span

EPSILON_S = 1e-5  # a time after the last span maps past its end, so an empty span's cycles count


class IntervalSet:
    """The union of (start, end) `pairs`, clipped to the range from `since_s` to `until_s`.

    Attributes:
        pairs: (n, 2) float64, sorted intervals that neither overlap nor touch.
    """

    def __init__(self, pairs: ArrayLike, since_s: float, until_s: float) -> None:
        self._limits = since_s, until_s
        pairs = np.asarray(pairs, np.float64).reshape(-1, 2).clip(since_s, until_s)
        pairs = pairs[pairs[:, 1] > pairs[:, 0]]
        starts, ends = pairs[np.argsort(pairs[:, 0])].T
        max_ends = np.maximum.accumulate(ends)
        is_first = starts > np.r_[-np.inf, max_ends][:-1]
        self.pairs = np.c_[starts[is_first], max_ends[np.roll(is_first, -1)]]

    @property
    def total_s(self) -> float:
        return float(np.diff(self.pairs).sum())

    def complement(self) -> Self:
        since_s, until_s = self._limits
        return type(self)(np.r_[since_s, self.pairs.ravel(), until_s], since_s, until_s)

    def intersect(self, other: Self) -> Self:
        """Return the intersection, by De Morgan's law."""
        return type(self)(
            np.r_[self.complement().pairs, other.complement().pairs], *self._limits
        ).complement()

    def measure_before(self, times_s: ArrayLike) -> NDArray[np.float64]:
        """Return the set's total length before each of `times_s`: float64, in the same shape."""
        totals = np.r_[0, np.cumsum(np.diff(self.pairs))].repeat(2)[:-1]
        edges_s = np.r_[self._limits[0] - 1, self.pairs.ravel()]
        return np.interp(np.asarray(times_s, np.float64), edges_s, totals)


class ClockMap:
    """Piecewise-linear interpolation between the two clocks, with a knot at each span's ends.

    After a backward step of the wall clock a Unix time occurs twice. So the spans are divided into
    epochs, within each of which both clocks ascend.

    Attributes:
        spans: in monotonic order.
        unix_s, monotonic_s: (span_count, 2) float64, the start and end of each span.
    """

    def __init__(self, spans: list[Span]) -> None:
        self.spans = sorted(spans, key=lambda span: span.start_s - span.start_offset_s)
        rows = [
            (span.start_s, span.end_s, span.start_offset_s, span.end_offset_s)
            for span in self.spans
        ]
        self.unix_s, offsets_s = np.hsplit(np.array(rows, np.float64).reshape(-1, 4), 2)
        self.monotonic_s = self.unix_s - offsets_s
        is_step = (self.unix_s[1:, 0] < self.unix_s[:-1, 1]) & (
            offsets_s[1:, 0] < offsets_s[:-1, 1]
        )
        epochs = np.split(np.arange(len(spans)), np.flatnonzero(is_step) + 1) if spans else []
        self._epoch_knots = [
            np.maximum.accumulate([self.unix_s[epoch].ravel(), self.monotonic_s[epoch].ravel()], 1)
            for epoch in epochs
        ]

    def convert_to_monotonic(self, unix_s: NDArray[np.float64]) -> NDArray[np.float64]:
        """(epoch_count, len(unix_s)) float64: the times in each epoch, clipped to that epoch."""
        rows = [
            np.interp(unix_s, unix_knots, knots, right=knots[-1] + EPSILON_S)
            for unix_knots, knots in self._epoch_knots
        ]
        return np.array(rows).reshape(-1, len(unix_s))

    def convert_to_unix(self, intervals_s: ArrayLike) -> NDArray[np.float64]:
        """(n, 2) float64: the Unix times of monotonic intervals whose ends lie in spans."""
        intervals_s = np.asarray(intervals_s, np.float64).reshape(-1, 2)
        # On the boundary of two spans, a start is in the later one and an end in the earlier one.
        inner_s = intervals_s + np.array([EPSILON_S, -EPSILON_S])
        indices = np.maximum(np.searchsorted(self.monotonic_s[:, 0], inner_s) - 1, 0)
        slopes = np.diff(self.unix_s)[:, 0] / np.maximum(np.diff(self.monotonic_s)[:, 0], EPSILON_S)
        elapsed_s = intervals_s - self.monotonic_s[indices, 0]
        return self.unix_s[indices, 0] + slopes[indices] * elapsed_s
