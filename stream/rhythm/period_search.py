"""Searches one level of the temporal pyramid for motion that is periodic up to the last sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from flowprofile.stream.compute.cpu import compiled
from flowprofile.stream.features.distances import compute_squared_distances, compute_total_variance
from flowprofile.stream.features.extractors import (
    CenteredFourierFeatureExtractor,
    DctFeatureExtractor,
    FeatureExtractor,
    TemporalVarianceMap,
)

from .change_gate import find_active_samples
from .harmonics import HarmonicBounds, count_strokes, select_fundamental_period
from .history import LEVEL_LENGTH, Sample, impute_lost_samples
from .nuisance import remove_crossing_objects, remove_exposure_response
from .recurrence import (
    CHANCE_MISMATCH,
    DENSE_SAMPLES_PER_CYCLE,
    compute_log_odds,
    find_recurrence_paths,
)

HIGH_PASS_TIME_CONSTANT = 4.0  # samples; slower changes are illumination or drift
SELECTION_BIAS_EVIDENCE = 6.0  # what chance gains from selecting the best of many cells
MIN_PATH_CYCLES = 0.5  # recurring cycles, even for an uncertain estimate
MIN_HARMONIC_TEST_EVIDENCE = 0.5  # from which a period is compared with its multiples
GOOD_MISMATCH = 0.12  # a lower mismatch is not worth improving
MAX_BLURRED_MISMATCH = 0.25  # for a period that only the blurred features show
COARSE_STEP_RATIO = 0.25  # from which blurred features are tried; see `_compute_step_ratio`
ALIASED_STEP_RATIO = 1.15  # a higher ratio means under four samples per cycle
MIN_PERSISTENT_FRACTION = 0.5  # of a rhythm's variance, after exposure or traffic is removed
# Of a tracked subject's high-passed features. A gait gives 0.12 or more. A rigid object gives up
# to 0.03, which repeats with each thumbnail cell or codec block that it crosses.
MIN_DEFORMATION_VARIANCE = 0.04


@dataclass(frozen=True)
class PeriodCandidate:
    """A run of m samples, up to the newest, in which each matches the pose one cycle earlier."""

    extractor: FeatureExtractor
    active_indices: np.ndarray  # (n,) the samples that are not idle
    features: np.ndarray  # (n, d) float32, of those samples
    lags: np.ndarray  # (m,) in active samples, for the last m of them
    mismatch: float  # the mean cost of those recurrences
    sampling_error: float  # the part of `mismatch` that fractional lags may explain
    evidence: float
    harmonics: HarmonicBounds
    is_aliased: bool = False  # the true period is too short for this sample rate

    @property
    def period(self) -> float:
        """The newest lag, in active samples."""
        return float(self.lags[-1])

    @property
    def period_with_idle(self) -> float:
        """The newest lag in samples, including the idle ones."""
        active, rows = self.active_indices, np.arange(len(self.active_indices))
        return float(active[-1] - np.interp(rows[-1] - self.period, rows, active))


def prefers_shorter_period(shorter_mismatch: float, longer_mismatch: float) -> bool:
    """Whether a period is preferred to a multiple of it, which always recurs too."""
    return shorter_mismatch <= longer_mismatch + min(2 * longer_mismatch + 0.02, 0.2)


def find_period(
    samples: Sequence[Sample], min_evidence: float, *, count_crossings: bool = True
) -> PeriodCandidate | None:
    """Return the best candidate in `samples`, or None.

    Args:
        min_evidence: further feature extractors are tried below it. The result may have less.
        count_crossings: whether objects that cross the image at intervals are a rhythm.
    """
    thumbnails = np.array([sample.thumbnail for sample in samples])
    best = None
    # Imputation comes first: gaps at a regular interval make the crossfaded samples periodic.
    if imputation := impute_lost_samples(samples):
        imputed, observed_fraction = imputation
        if best := _search_thumbnails(imputed, min_evidence):
            best, thumbnails = replace(best, evidence=best.evidence * observed_fraction), imputed
    best = best or _search_thumbnails(thumbnails, min_evidence)
    if best and best.evidence:
        corrected = remove_exposure_response(thumbnails, [sample.gain for sample in samples])
        if corrected is not None:
            best, thumbnails = _search_without_nuisance(best, corrected, min_evidence), corrected
    if (
        best
        and best.evidence >= min_evidence
        and not (count_crossings or best.extractor.tracks_subject)
    ):
        corrected = remove_crossing_objects(thumbnails)
        if corrected is not None:
            best = _search_without_nuisance(best, corrected, min_evidence)
    return best


def _search_without_nuisance(
    candidate: PeriodCandidate, corrected: np.ndarray, min_evidence: float
) -> PeriodCandidate | None:
    """Return `candidate` if it persists in (n, h, w) `corrected`, and otherwise search again."""
    high_pass = _get_high_pass_matrix(len(candidate.active_indices))
    corrected_features = candidate.extractor(corrected)[candidate.active_indices]
    variance = compute_total_variance(high_pass @ candidate.features)
    if compute_total_variance(high_pass @ corrected_features) >= MIN_PERSISTENT_FRACTION * variance:
        return candidate
    result = _search_thumbnails(corrected, min_evidence)
    return None if result is None or _is_correction_residual(result, candidate) else result


def _is_correction_residual(candidate: PeriodCandidate, nuisance: PeriodCandidate) -> bool:
    """Whether `candidate` is weaker than `nuisance`, with a multiple of half its period."""
    variance = compute_total_variance(candidate.features)
    is_weaker = variance < compute_total_variance(nuisance.features)
    half_periods = 2 * candidate.period_with_idle / nuisance.period_with_idle
    return is_weaker and abs(half_periods - max(round(half_periods), 1)) < 0.05 * half_periods


def _search_thumbnails(thumbnails: np.ndarray, min_evidence: float) -> PeriodCandidate | None:
    """Search (n, h, w) `thumbnails`: all moving cells, then periodic cells, then a subject."""
    variance_map = TemporalVarianceMap(thumbnails)
    best = _search_fixed_region(variance_map.create_extractor(), thumbnails)
    # Selected cells may count one cycle as two, as the middle of a swing does. So they cannot
    # override a good match of all moving cells, however short, and they need over four cycles.
    if len(thumbnails) >= 48 and not (best and best.mismatch < GOOD_MISMATCH):
        extractor = variance_map.create_periodic_extractor(_get_high_pass_matrix(len(thumbnails)))
        candidate = extractor and _search_fixed_region(extractor, thumbnails)
        if candidate and candidate.period < len(candidate.active_indices) / 4:
            evidence = candidate.evidence - SELECTION_BIAS_EVIDENCE
            if evidence >= min_evidence:
                best = replace(candidate, evidence=evidence)
    if not (best and best.evidence >= min_evidence):
        centered = CenteredFourierFeatureExtractor(thumbnails)
        if centered.has_crossing_subject:
            candidate = _search_features(centered, centered(thumbnails))
            if candidate and (not best or candidate.evidence > best.evidence):
                best = candidate
    return replace(best, is_aliased=True) if best and _has_aliased_strokes(best) else best


def _has_aliased_strokes(candidate: PeriodCandidate) -> bool:
    """Whether each cycle contains several strokes, too brief to be sampled at the same poses."""
    lags = candidate.lags
    if not 8 < lags.mean() < 2 * DENSE_SAMPLES_PER_CYCLE or candidate.harmonics.rejected_fraction:
        return False
    features = candidate.features[-len(lags) :]
    return (
        _compute_step_ratio(features) > 0.6
        and count_strokes(features) > 1.6 * np.sum(1 / lags) + 0.5
    )


def _search_fixed_region(
    extractor: DctFeatureExtractor, thumbnails: np.ndarray
) -> PeriodCandidate | None:
    """Search the features of `extractor` and, if they are coarsely sampled, blurred ones too.

    With 6½ samples per cycle, sharp features recur closely only at a lag of 13.
    """
    features = extractor(thumbnails)
    sharp = _search_features(extractor, features)
    if _compute_step_ratio(features) < COARSE_STEP_RATIO:
        return sharp
    blurred_extractor, blurred_features = extractor.create_blurred(features)
    if _compute_step_ratio(blurred_features) > ALIASED_STEP_RATIO:
        return sharp and replace(sharp, is_aliased=True)
    blurred = _search_features(blurred_extractor, blurred_features)
    if not blurred:
        return sharp
    harmonic_lag = blurred.harmonics.rejected_fraction * blurred.period
    if harmonic_lag and not _rejects_lag(sharp, harmonic_lag):
        return blurred
    if (
        blurred.period >= DENSE_SAMPLES_PER_CYCLE
        or blurred.mismatch > MAX_BLURRED_MISMATCH
        or _rejects_lag(sharp, blurred.period)
    ):
        return sharp
    # Blur can also erase the difference between two halves of a cycle.
    recent = features[-2 * DENSE_SAMPLES_PER_CYCLE :]
    lag = int(blurred.lags[-DENSE_SAMPLES_PER_CYCLE:].mean())
    ratio = min(_compute_step_ratio(recent, min(lag + i, len(recent) - 1)) for i in (0, 1))
    if ratio > 1.1 * _compute_step_ratio(recent):
        return sharp
    if sharp and blurred.period > 0.75 * sharp.period and sharp.mismatch < GOOD_MISMATCH:
        return sharp
    return blurred


def _rejects_lag(candidate: PeriodCandidate | None, lag: float) -> bool:
    """Whether the harmonic test of `candidate` showed that `lag` is shorter than the period."""
    if candidate is None:
        return False
    return candidate.harmonics.rejected_fraction * candidate.period > 0.75 * lag


def _compute_step_ratio(features: np.ndarray, lag: int = 1) -> float:
    """Return the mean squared distance of (n, d) `features` at `lag`, over that of any two."""
    steps = features[lag:] - features[:-lag]
    return float(np.vdot(steps, steps)) / len(steps) / (2 * compute_total_variance(features) + 1e-6)


def _search_features(extractor: FeatureExtractor, features: np.ndarray) -> PeriodCandidate | None:
    """Return the shortest period that recurs well in the (n, d) `features` of `extractor`."""
    active_indices = find_active_samples(features)
    features = features[active_indices]
    filtered = _get_high_pass_matrix(len(features)) @ (features - features[0])
    if extractor.tracks_subject and compute_total_variance(filtered) < MIN_DEFORMATION_VARIANCE:
        return None
    paths = [
        path
        for path in find_recurrence_paths(
            compute_squared_distances(filtered), extractor.noise_floor
        )
        if path.mismatch < CHANCE_MISMATCH
        and len(path.lags) >= max(MIN_PATH_CYCLES * path.lags[-1], 2)
    ]
    if not paths:
        return None
    min_mismatch, step_ratio = min(path.mismatch for path in paths), _compute_step_ratio(filtered)
    index = next(
        index
        for index, (lags, mismatch) in enumerate(paths)
        if prefers_shorter_period(
            mismatch - _estimate_sampling_error(lags, step_ratio), min_mismatch
        )
    )
    evidence, harmonics = compute_log_odds(features, paths[index]), HarmonicBounds()
    # A walking subject's cycle is a step, even if the two legs look different.
    if evidence > MIN_HARMONIC_TEST_EVIDENCE and not extractor.tracks_subject:
        index, harmonics = select_fundamental_period(features, paths, index, step_ratio)
    path = paths[index]
    if harmonics.rejected_fraction:  # evidence for a harmonic also supports its fundamental
        evidence = max(evidence, compute_log_odds(features, path))
    return PeriodCandidate(
        extractor,
        active_indices,
        features,
        path.lags,
        path.mismatch,
        _estimate_sampling_error(path.lags, step_ratio),
        extractor.evidence_weight * evidence,
        harmonics,
    )


@compiled
def _estimate_sampling_error(lags: np.ndarray, step_ratio: float) -> float:
    """Return the mismatch that linear interpolation causes at the fractional (m,) `lags`."""
    mean_lag, mean_offset = 0.0, 0.0
    for lag in lags:
        mean_lag += lag / len(lags)
        mean_offset += abs(lag - round(lag)) / len(lags)
    return 1.2 * max(mean_offset, abs(mean_lag - round(mean_lag))) * min(step_ratio, 1.0) ** 3


@lru_cache(LEVEL_LENGTH)
def _get_high_pass_matrix(n: int) -> np.ndarray:
    """Return the (n, n) float32 matrix that subtracts a two-sided exponential moving average."""
    offsets = np.abs(np.subtract.outer(np.arange(n), np.arange(n)))
    weights = np.exp(-offsets / HIGH_PASS_TIME_CONSTANT)
    return (np.eye(n) - weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
