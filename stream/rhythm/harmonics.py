"""Distinguishes the fundamental period from a harmonic, such as half a turn of a symmetric part.

Noise and interpolation errors are uncorrelated between consecutive samples. A real difference
between two parts of a cycle is correlated, and vanishes at the fundamental period.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from flowprofile.stream.features.distances import compute_total_variance, interpolate_rows

from .recurrence import RecurrencePath

MAX_HARMONIC_NUMBER = 6
MIN_HARMONIC_LAG = 5  # samples
MIN_RECURRING_CYCLES = 1.4  # with fewer, a passing object can make one part of the cycle differ
MIN_SYSTEMATIC_ERROR = 0.003  # fraction of the variance of the motion
EXACT_MISMATCH = 0.015  # a lower mismatch cannot contain such an error
MAX_HARMONIC_MISMATCH = 0.3  # with a higher mismatch, a harmonic cannot be mistaken for the period
DECISIVE_ERROR_RATIO = 8.0  # systematic error at a lag over that at its multiple
AMBIGUOUS_ERROR_RATIO = 2.0


class HarmonicBounds(NamedTuple):
    """Which fractions and multiples of a period were ruled out, in periods."""

    rejected_fraction: float = 0.0  # this fraction recurs clearly worse; 0 if none is known to
    max_rejected_multiple: float = 1.0  # multiples up to this one recur no better


def select_fundamental_period(
    features: np.ndarray, paths: Sequence[RecurrencePath], index: int, step_ratio: float
) -> tuple[int, HarmonicBounds]:
    """Return `index`, or that of a path at a multiple of its lag that recurs clearly better.

    Args:
        features: (n, d) float32.
        paths: the recurrence paths in `features`, shortest lag first.
        index: the provisional choice among `paths`.
        step_ratio: the mean squared distance of adjacent samples over that of any two.
    """
    lags, mismatches = zip(*paths, strict=True)

    @cache
    def get_errors(path_index: int) -> np.ndarray:
        return _compute_systematic_errors(features, lags[path_index])

    def compute_error_ratio(shorter: int, longer: int, min_error: float) -> float:
        """Return the error of path `shorter` over that of `longer`, or 0 below `min_error`."""
        if mismatches[shorter] < max(EXACT_MISMATCH, 1.1 * mismatches[longer]):
            return 0.0
        count = min(len(lags[shorter]), len(lags[longer])) - 1
        error = float(np.median(get_errors(shorter)[-count:]))
        if error < min_error:
            return 0.0
        return error / max(float(get_errors(longer)[-count:].mean()), 1e-9)

    def is_harmonic(shorter: int, longer: int, number: int) -> bool:
        # With few samples per cycle or a fractional lag, aliased detail mimics a systematic error.
        lag = float(lags[longer].mean()) / number
        aliasing = 0.4 * min(step_ratio, 1) ** 5 + 0.15 * step_ratio * (lag - round(lag)) ** 2
        ratio = compute_error_ratio(shorter, longer, MIN_SYSTEMATIC_ERROR + aliasing)
        return ratio > DECISIVE_ERROR_RATIO

    rejected_fraction, max_rejected_multiple, is_ambiguous = 0.0, 1.0, False
    for longer in range(index + 1, len(paths)):
        if not (number := _get_harmonic_number(lags[index], lags[longer])):
            continue
        if is_harmonic(index, longer, number):
            index, rejected_fraction = longer, 1 / number
            max_rejected_multiple, is_ambiguous = 1.0, False
        elif not is_ambiguous:
            ratio = compute_error_ratio(index, longer, MIN_SYSTEMATIC_ERROR)
            is_ambiguous = ratio > AMBIGUOUS_ERROR_RATIO
            if not is_ambiguous:
                max_rejected_multiple = number
    for shorter in reversed(range(0 if rejected_fraction else index)):
        number = _get_harmonic_number(lags[shorter], lags[index])
        is_similar = mismatches[shorter] < MAX_HARMONIC_MISMATCH
        if number and is_similar and is_harmonic(shorter, index, number):
            return index, HarmonicBounds(1 / number, max_rejected_multiple)
    return index, HarmonicBounds(rejected_fraction, max_rejected_multiple)


def count_strokes(features: np.ndarray) -> int:
    """Count the excursions of (n, d) `features` from their idle pose.

    Returns 0 unless the excursions are brief and all in a similar direction.
    """
    offsets = features - features[np.square(np.diff(features, axis=0)).sum(axis=1).argmin()]
    norms = np.linalg.norm(offsets, axis=1)
    is_displaced = norms > norms.max() / 3
    cosines = offsets[is_displaced] @ offsets[norms.argmax()] / (norms[is_displaced] * norms.max())
    if is_displaced.mean() > 2 / 3 or np.any(cosines < 0.4):
        return 0
    return int(np.count_nonzero(is_displaced[1:] > is_displaced[:-1]))


def _get_harmonic_number(shorter_lags: np.ndarray, longer_lags: np.ndarray) -> int:
    """Return the integer ratio of two paths' lags, or 0 if there is none or they overlap little."""
    overlap = min(len(shorter_lags), len(longer_lags))
    if overlap < MIN_RECURRING_CYCLES * longer_lags[-1] or shorter_lags[-1] < MIN_HARMONIC_LAG:
        return 0
    ratio = float(longer_lags[-overlap:].sum() / shorter_lags[-overlap:].sum())
    number = round(ratio)
    return number if 2 <= number <= MAX_HARMONIC_NUMBER and abs(ratio - number) < 0.2 else 0


def _compute_systematic_errors(features: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """Return the (m − 1,) dot products of consecutive recurrence errors, over the variance.

    Errors of gain and of timing are projected out. `lags` is (m,), for the last m `features`.
    """
    indices = np.arange(len(features) - len(lags), len(features))
    # Both ends get symmetric interpolation weights, so that they are blurred equally.
    shifts = np.ceil(lags) - lags
    positions = indices - shifts / 2
    current = interpolate_rows(features, positions)
    past = interpolate_rows(features, np.maximum(positions - lags, 0))
    errors, gain_directions = current - past, current + past
    tangents = _project_out(np.gradient(gain_directions, axis=0), gain_directions)
    errors = _project_out(_project_out(errors, gain_directions), tangents)
    return np.einsum("ij,ij->i", errors[1:], errors[:-1]) / compute_total_variance(features)


def _project_out(rows: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return each of (m, d) `rows` less its component along the same row of `directions`."""
    products = np.einsum("ij,ij->i", rows, directions)
    squared_norms = np.einsum("ij,ij->i", directions, directions)
    return rows - (products / (squared_norms + 1e-6))[:, None] * directions
