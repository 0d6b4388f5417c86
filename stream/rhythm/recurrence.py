"""Finds recurrences by aligning a feature sequence with its own past, and scores them.

The cost of sample t at a lag is its distance to the pose that many samples earlier, divided by its
mean distance to the samples in between: 0 for an exact recurrence after real motion, and about 1
by chance. A path through (time, lag) gains from low costs and is penalized for each change of lag.
It may start anywhere (Smith–Waterman local alignment), so it also shows when the rhythm began.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flowprofile.stream.compute import f32
from flowprofile.stream.compute.cpu import compiled
from flowprofile.stream.features.distances import compute_squared_distances

MIN_LAG = 2  # samples
MATCH_REWARD = 0.6  # a recurrence with a higher cost lowers the score of its path
LAG_CHANGE_PENALTY = 0.7
MAX_COST = 1.2
CHANCE_MISMATCH = 0.5  # what smooth random motion reaches
CHANCE_MISMATCH_1D = 0.25  # the same for motion along one line, which must revisit its poses
MIN_CHANCE_MISMATCH_1D = 0.08  # a lower mismatch is not explained by such motion
MAX_CHANCE_CYCLES = 5.0  # such motion does not recur for more cycles
TRIVIAL_CYCLES = 0.7  # any single out-and-back motion recurs for this many cycles
DENSE_SAMPLES_PER_CYCLE = 14  # with fewer, no two cycles need sample the same poses


class RecurrencePath(NamedTuple):
    """The recurrences of the last m samples of a sequence."""

    lags: np.ndarray  # (m,) float64, each sample's fractional lag in samples
    mismatch: float  # the mean cost over the path or over its last cycle, whichever is higher


def find_recurrence_paths(distances: np.ndarray, noise_floor: float) -> Iterator[RecurrencePath]:
    """Yield each locally optimal path that ends at the last sample, shortest lag first.

    Args:
        distances: (n, n) float32 squared distances between samples.
        noise_floor: squared distances up to this are noise.
    """
    n = len(distances)
    shape = (n, 2 * n // 3 + 2)
    scores, costs, lags = (np.zeros(shape, np.float32) for _ in range(3))
    backpointers = np.zeros(shape, np.int8)
    _fill_alignment_tables(distances, noise_floor, scores, costs, lags, backpointers)
    final = scores[-1]
    is_peak = (final[:-2] < final[1:-1]) & (final[1:-1] >= final[2:])
    for index in np.flatnonzero(is_peak).tolist():
        path = np.empty(n)
        start, mismatch = _backtrack_path(index + 1, scores, costs, lags, backpointers, path)
        yield RecurrencePath(path[start:], mismatch)


@compiled
def _fill_alignment_tables(
    distances: np.ndarray,
    noise_floor: float,
    scores: np.ndarray,
    costs: np.ndarray,
    lags: np.ndarray,
    backpointers: np.ndarray,
) -> None:
    """Run the Smith–Waterman recursion on (n, n) float32 `distances`.

    The outputs are zeroed (n, lag count) tables indexed by (sample, integer lag).

    Args:
        scores: float32, the score of the best path that ends there.
        costs: float32, the cost of that recurrence.
        lags: float32, its fractional lag.
        backpointers: int8, the path's previous integer lag minus this one: −1, 0 or 1.
    """
    for t in range(MIN_LAG, len(distances)):
        distance_sum = distances[t, t - 1]
        for lag in range(MIN_LAG, min(t + 1, scores.shape[1] - 1)):
            # Project sample t onto the segment from j to its nearer neighbor, up to the midpoint.
            j = t - lag
            distance = distances[t, j]
            side = 1 if j == 0 or distances[t, j + 1] < distances[t, j - 1] else -1
            length = distances[j, j + side]
            projection = distance - distances[t, j + side] + length
            fraction = min(max(projection / (2 * length + 1e-20), 0.0), 0.5)
            nearest = max(distance - fraction * projection + fraction * fraction * length, 0.0)
            distance_sum += distance
            cost = (nearest + noise_floor) * lag / (distance_sum + noise_floor * lag)
            costs[t, lag] = min(cost, MAX_COST)
            lags[t, lag] = lag - side * fraction

            best = scores[t - 1, lag]
            for step in (-1, 1):
                if scores[t - 1, lag + step] - LAG_CHANGE_PENALTY > best:
                    best = scores[t - 1, lag + step] - LAG_CHANGE_PENALTY
                    backpointers[t, lag] = step
            scores[t, lag] = max(best + MATCH_REWARD - costs[t, lag], 0.0)


@compiled
def _backtrack_path(
    final_lag: int,
    scores: np.ndarray,
    costs: np.ndarray,
    lags: np.ndarray,
    backpointers: np.ndarray,
    path: np.ndarray,
) -> tuple[int, float]:
    """Write the lags of the path that ends at `final_lag` to the end of (n,) float64 `path`.

    The tables are those of `_fill_alignment_tables`. Returns the start index and the mismatch.
    """
    t, lag, total, last_cycle_mean = len(path) - 1, final_lag, 0.0, 0.0
    while scores[t, lag] > 0:
        path[t] = lags[t, lag]
        total += costs[t, lag]
        if len(path) - t == final_lag:
            last_cycle_mean = total / final_lag
        t, lag = t - 1, lag + backpointers[t, lag]
    return t + 1, max(total / (len(path) - t - 1), last_cycle_mean)


def compute_log_odds(features: np.ndarray, path: RecurrencePath) -> float:
    """Return the approximate log odds against chance of a `path` in (n, d) float32 `features`.

    They are proportional to the number of recurring cycles. Random motion also appears to recur if
    its speed may vary and its drift is filtered out, so a path is penalized if it needs both.
    """
    lags = path.lags
    cycle_count = float(np.sum(1 / lags)) - TRIVIAL_CYCLES
    if cycle_count <= 0:
        return 0.0
    half_period = max(min(int(lags.mean()), len(lags)) // 2, 1)
    lag_variation = float(np.abs(lags[half_period:] - lags[:-half_period]).mean()) / half_period
    lag_variation = max(lag_variation, 2 * lag_variation - 0.07)  # small values are rounding
    drift = _compute_unfiltered_mismatch(features, lags)
    if drift > 1.5:
        return 0.0  # stepwise translation, as in a pan with duplicated frames
    mismatch = path.mismatch + min(lag_variation, 3 * drift) + 0.02
    may_be_random_1d = (
        cycle_count < MAX_CHANCE_CYCLES
        and lags[-1] >= DENSE_SAMPLES_PER_CYCLE
        and MIN_CHANCE_MISMATCH_1D < mismatch < CHANCE_MISMATCH
        and _is_one_dimensional(features[-round(1.2 * lags[-1]) - 2 :], mismatch)
    )
    chance_mismatch = CHANCE_MISMATCH_1D if may_be_random_1d else CHANCE_MISMATCH
    return cycle_count * max(math.log(chance_mismatch / mismatch), 0.0)


def _is_one_dimensional(features: np.ndarray, mismatch: float) -> bool:
    """Whether one cycle of `features` retraces itself, to within far less than `mismatch`."""
    distances = compute_squared_distances(features)
    lengths, mean_distance = np.diag(distances, 1), distances.mean()
    if lengths.mean() > mean_distance / 2:
        return False  # undersampling then explains the mismatch
    # The (n, n − 1) distances from each sample to each segment between consecutive samples.
    projections = distances[:, :-1] - distances[:, 1:] + lengths
    fractions = np.clip(projections / (2 * lengths + 1e-9), 0, 1)
    segment_distances = distances[:, :-1] - fractions * (projections - fractions * lengths)
    offsets = np.subtract.outer(np.arange(len(features)), np.arange(len(lengths)) + 0.5)
    nearest = segment_distances.min(axis=1, where=np.abs(offsets) > 2, initial=np.inf)
    return bool(np.median(nearest) < 0.1 * mismatch * mean_distance)


@compiled
def _compute_unfiltered_mismatch(features: np.ndarray, lags: np.ndarray) -> float:
    """Return the squared distance at one period over its mean at ⅓ and ⅔ of a period.

    `features` is (n, d) float32 and not high-pass filtered. `lags` is (m,), for its last m rows.
    """
    totals = np.zeros(3)
    for k in range(len(lags)):
        t = len(features) - len(lags) + k
        for third in range(3):
            position = t - lags[k] * (third + 1) / 3
            lower = min(int(position), len(features) - 2)
            fraction, total = f32(position - lower), f32(0)
            for i in range(features.shape[1]):
                past = features[lower, i] + fraction * (features[lower + 1, i] - features[lower, i])
                total += (features[t, i] - past) * (features[t, i] - past)
            totals[third] += total
    return 2 * totals[2] / (totals[0] + totals[1] + 1e-6)
