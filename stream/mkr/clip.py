"""A whole clip as the input of an embedding: its thumbnails, its rhythm and its features."""

from functools import cached_property

import numpy as np

from flowprofile.stream.features.extractors import (
    CenteredFourierFeatureExtractor,
    TemporalVarianceMap,
)
from flowprofile.stream.features.thumbnails import ClipFrames, read_thumbnails
from flowprofile.stream.rhythm.clip import measure_rhythm

from .solver import check_frame_count

CONVERSION_BLOCK_FRAMES = 512  # thumbnails that are converted to float32 at once
PERIOD_VERIFICATION_FRAMES = 2048  # at the end of the clip


class Clip:
    """The thumbnails of a clip, with its cycles counted at the full frame rate.

    Attributes:
        thumbnails: (n, h, w) uint8.
        times_s: (n,) timestamps, or None if a frame has none.
        rhythm: the cycle count, period, confidence and phase.
    """

    def __init__(self, frames: ClipFrames) -> None:
        self.thumbnails, self.times_s = read_thumbnails(frames)
        check_frame_count(len(self))
        interval_s = None if self.times_s is None else float(np.ptp(self.times_s)) / (len(self) - 1)
        self.rhythm = measure_rhythm(self.thumbnails, interval_s)

    def __len__(self) -> int:
        return len(self.thumbnails)

    @cached_property
    def brightness(self) -> np.ndarray:
        """(n, 1) float64, the mean gray level of each frame."""
        return self.thumbnails.mean(axis=(1, 2))[:, None]

    @property
    def period_s(self) -> float | None:
        """The period in seconds, or None without a rhythm or without timestamps."""
        period, times_s = self.rhythm.period_frames, self.times_s
        if period is None or times_s is None:
            return None
        lag = min(round(period), len(self) - 1)
        return float(np.median(times_s[lag:] - times_s[:-lag])) * period / lag or None

    @cached_property
    def likely_period_frames(self) -> float | None:
        """The measured period or, in a clip with too few cycles, a verified estimate of it.

        An estimate is verified if frames one period apart are clearly more similar than frames
        half a period apart.
        """
        period, phase = self.rhythm.period_frames, self.rhythm.phase
        if period or phase is None or phase[-1] - phase[0] < 3 * np.pi:
            return period
        period = float(2 * np.pi * (len(self) - 1) / (phase[-1] - phase[0]))
        indices = np.arange(len(self))[-PERIOD_VERIFICATION_FRAMES:]  # the estimate's source
        tracks_subject = self.rhythm.tracks_subject
        features = self._extract_features(indices) if tracks_subject else self.thumbnails
        poses = features[indices].astype(np.float32)
        lags = (int(np.clip(round(cycles * period), 1, len(indices) - 1)) for cycles in (0.5, 1))
        half_cycle_variance, full_cycle_variance = (
            np.var(poses[lag:] - poses[:-lag], axis=0).sum() for lag in lags
        )
        return period if full_cycle_variance < 0.75 * half_cycle_variance else None

    @property
    def cycle_counts(self) -> np.ndarray:
        """(n,) fractional cycle count at each frame. An aperiodic clip counts as one cycle."""
        if self.likely_period_frames is None or self.rhythm.phase is None:
            return np.arange(len(self)) / len(self)
        return self.rhythm.phase / (2 * np.pi)

    def extract_pose_features(
        self, period_frames: float, *, fit_indices: np.ndarray, periodic_only: bool = False
    ) -> np.ndarray:
        """Return (n, d) float32 features of the moving region, without illumination and drift.

        Args:
            period_frames: the length of the moving average that is subtracted.
            fit_indices: the frames to which the feature extractor is fitted.
            periodic_only: use only the cells that recur after one cycle.
        """
        weights = self._compute_periodicity_weights(fit_indices) if periodic_only else 1.0
        features = self._extract_features(fit_indices, weights)
        if not self.rhythm.tracks_subject:  # centered features are already normalized
            features /= np.maximum(compute_cycle_means(self.brightness, period_frames), 1)
        return features - compute_cycle_means(features, period_frames)

    def _compute_periodicity_weights(self, indices: np.ndarray) -> np.ndarray:
        """Return (h, w) weights: near 1 for periodic cells, 0 for lighting and passing objects."""
        counts, differences = self.cycle_counts, []
        indices = indices[counts[indices] >= min(counts[0] + 1, counts[indices[-1]])]
        for lag_cycles in (1, 1 / 3):
            earlier = np.searchsorted(counts, counts[indices] - lag_cycles)
            difference = self.thumbnails[indices].astype(np.int16) - self.thumbnails[earlier]
            differences.append(np.abs(difference).mean(axis=0, dtype=np.float32))
        full_cycle, partial_cycle = differences
        contrast = np.maximum(partial_cycle - full_cycle, 0) / (partial_cycle + 1)
        return np.maximum(2 * contrast / (contrast.max() or 1) - 1, 0)

    def _extract_features(
        self, fit_indices: np.ndarray, weights: np.ndarray | float = 1.0
    ) -> np.ndarray:
        """Return (n, d) features of the kind that the cycle counter used, with cell `weights`."""
        fit_thumbnails = self.thumbnails[fit_indices].astype(np.float32) * weights
        extractor = (
            CenteredFourierFeatureExtractor(fit_thumbnails)
            if self.rhythm.tracks_subject
            else TemporalVarianceMap(fit_thumbnails).create_extractor()
        )
        starts = range(CONVERSION_BLOCK_FRAMES, len(self), CONVERSION_BLOCK_FRAMES)
        blocks = np.split(self.thumbnails, starts)
        return np.concatenate([extractor(block.astype(np.float32) * weights) for block in blocks])


def compute_cycle_means(features: np.ndarray, period_frames: float) -> np.ndarray:
    """Return the (n, d) float32 centered moving average of (n, d) `features` over one period.

    It retains illumination and drift, and cancels the periodic motion.
    """
    length = min(round(period_frames), len(features))
    sums = np.pad(np.cumsum(features, axis=0, dtype=np.float64), ((1, 0), (0, 0)))
    means = (sums[length:] - sums[:-length]) / length
    padding = ((length // 2, (length - 1) // 2), (0, 0))
    padded = np.pad(means, padding, "reflect", reflect_type="odd")  # preserves the slope
    return padded.astype(np.float32)
