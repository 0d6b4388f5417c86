"""The recent thumbnails as a temporal pyramid, and the imputation of lost frames in it."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flowprofile.stream.compute.cpu import compiled
from flowprofile.stream.features.distances import compute_squared_distances
from flowprofile.stream.features.extractors import TemporalVarianceMap

LEVEL_LENGTH = 128  # samples
LEVEL_COUNT = 6  # the last level spans 31,000 frames
DECIMATION_FACTOR = 3
MAX_CROSSFADE_FRAMES = 256
MIN_LOST_FRACTION = 0.15  # with less, the crossfaded samples do no harm
MIN_PAIR_COUNT = 6  # pairs of received samples from which a lag's distance is estimated
MIN_YIN_LAG = 5  # samples
YIN_THRESHOLD = 0.2  # distance at the period, relative to the mean over all shorter lags


class Sample(NamedTuple):
    """One frame, or the mean of consecutive frames."""

    thumbnail: np.ndarray  # (h, w) uint8
    time_s: float
    active_time_s: float  # the time without idle intervals
    gain: float = 1.0  # the exposure compensation that was applied to `thumbnail`
    is_lost: bool = False  # `thumbnail` is mostly a crossfade over lost frames


class TemporalPyramid:
    """Level 0 holds frames. Each sample of the next level is the mean of three of this level's.

    Attributes:
        levels: the last `LEVEL_LENGTH` samples of each level.
        sample_counts: the number of samples that were ever added to each level.
    """

    def __init__(self) -> None:
        self.levels: list[deque[Sample]] = [deque(maxlen=LEVEL_LENGTH) for _ in range(LEVEL_COUNT)]
        self.sample_counts = [0] * LEVEL_COUNT

    def add_frame(self, sample: Sample, *, frame_step: int = 1) -> None:
        """Add the frame that is `frame_step` frames after the last, and crossfade over the gap."""
        if frame_step > 1 and self.levels[0]:
            last, frame_step = self.levels[0][-1], min(frame_step, MAX_CROSSFADE_FRAMES)
            change = sample.thumbnail.astype(np.float32) - last.thumbnail
            for fraction in np.arange(1, frame_step) / frame_step:
                thumbnail = np.rint(last.thumbnail + np.float32(fraction) * change).astype(np.uint8)
                pairs = zip(last[1:4], sample[1:4], strict=True)
                time_s, active_time_s, gain = (old + fraction * (new - old) for old, new in pairs)
                self._append(Sample(thumbnail, time_s, active_time_s, gain, is_lost=frame_step > 2))
        self._append(sample)

    def freeze_cells(self, mask: np.ndarray) -> None:
        """Set the cells of the (h, w) bool `mask` to their newest value in all samples."""
        for samples in self.levels:
            for sample in samples:
                np.copyto(sample.thumbnail, self.levels[0][-1].thumbnail, where=mask)

    def _append(self, sample: Sample) -> None:
        for level, samples in enumerate(self.levels):
            samples.append(sample)
            self.sample_counts[level] += 1
            if self.sample_counts[level] % DECIMATION_FACTOR:
                return
            first, middle, last = samples[-3], samples[-2], sample
            mean = np.empty_like(last.thumbnail)
            _compute_mean_of_three(
                first.thumbnail.ravel(),
                middle.thumbnail.ravel(),
                last.thumbnail.ravel(),
                mean.ravel(),
            )
            gain = (first.gain + middle.gain + last.gain) / 3
            is_lost = first.is_lost + middle.is_lost + last.is_lost > 1
            sample = Sample(mean, middle.time_s, middle.active_time_s, gain, is_lost)


@compiled
def _compute_mean_of_three(a: np.ndarray, b: np.ndarray, c: np.ndarray, mean: np.ndarray) -> None:
    """Write the rounded mean of `a`, `b` and `c` to `mean`. All are (m,) uint8."""
    for i in range(len(mean)):
        mean[i] = np.uint16(a[i] + b[i] + c[i] + 1) // np.uint16(3)


def impute_lost_samples(samples: Sequence[Sample]) -> tuple[np.ndarray, float] | None:
    """Replace lost samples by those a whole number of periods away.

    This recovers a cycle where bursts of lost frames leave no complete one.

    Returns:
        The (n, h, w) uint8 thumbnails, and the fraction of recurrences that were observed and not
        imputed. None if too few or too many samples are lost, or if there is no period.
    """
    received = np.array([not sample.is_lost for sample in samples])
    if not MIN_LOST_FRACTION < 1 - received.mean() < 1 - 2 * MIN_PAIR_COUNT / len(samples):
        return None
    thumbnails = np.array([sample.thumbnail for sample in samples])
    indices = np.flatnonzero(received)
    features = TemporalVarianceMap(thumbnails[indices]).create_extractor()(thumbnails[indices])
    estimate = _estimate_period(compute_squared_distances(features), indices)
    if estimate is None:
        return None
    period, pair_count = estimate
    multiples = np.arange(1, len(samples) / period)
    offsets = period * np.column_stack([-multiples, multiples]).ravel()
    for index in np.flatnonzero(~received):
        for position in index + offsets:
            lower, weight = int(position // 1), position % 1
            if 0 <= lower < len(samples) - 1 and received[lower : lower + 2].all():
                thumbnails[index] = np.rint(
                    (1 - weight) * thumbnails[lower] + weight * thumbnails[lower + 1]
                )
                break
    return thumbnails, pair_count / (len(samples) - period)


def _estimate_period(distances: np.ndarray, indices: np.ndarray) -> tuple[float, int] | None:
    """Return the period in samples by the YIN method, and the number of pairs at that lag.

    `distances` is (m, m), between the received samples at the (m,) `indices`.
    """
    lags = np.subtract.outer(indices, indices)
    pair_counts = np.bincount(lags[lags > 0])
    means = np.bincount(lags[lags > 0], distances[lags > 0]) / np.maximum(pair_counts, 1)
    valid = pair_counts >= MIN_PAIR_COUNT
    cumulative_means = np.cumsum(means * valid) / np.maximum(np.cumsum(valid), 1)
    # Every multiple of the period is a minimum too, so the first one under the threshold is used.
    for lag in range(MIN_YIN_LAG, len(means) - 1):
        left, center, right = means[lag - 1 : lag + 2]
        if valid[lag - 1 : lag + 2].all() and left > center <= right:
            shift = (left - right) / (2 * (left - 2 * center + right))  # parabolic interpolation
            if max(center - (left - right) * shift / 4, 0) / cumulative_means[lag] < YIN_THRESHOLD:
                return lag + shift, int(pair_counts[lag])
    return None
