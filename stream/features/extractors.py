"""Feature extractors: map thumbnails to short vectors that vary smoothly with the pose.

Both extractors keep the low spatial frequencies of the moving region, so that poses a fraction of
a frame apart have similar features. `TemporalVarianceMap` finds that region.
"""

import copy
from functools import cached_property, lru_cache
from typing import Protocol, Self

import numpy as np

from flowprofile.stream.compute.cpu import compiled

DCT_SIZE = 10  # coefficients per axis
DCT_ROLLOFF_FREQUENCY = 2.5  # coefficient index from which the gain falls
FOREGROUND_THRESHOLD = 6  # gray levels from the background
MAX_FOURIER_INDEX = 4  # per axis
MIN_SUBJECT_DISPLACEMENT = 2.0  # standard deviations of the subject's silhouette
MAX_CANDIDATE_CELL_COUNT = 384  # cells whose autocorrelation is computed
CODEC_NOISE_AMPLITUDE = 2.0  # gray levels by which static cells pulse with a codec's keyframes


class FeatureExtractor(Protocol):
    """A mapping from thumbnails to features.

    Attributes:
        noise_floor: squared feature distances up to this are quantization noise.
        evidence_weight: scales the evidence for a period; it is lower where chance recurrences
            are more frequent.
        tracks_subject: the features are centered on a subject that crosses the image.
    """

    noise_floor: float
    evidence_weight: float
    tracks_subject: bool

    def __call__(self, thumbnails: np.ndarray) -> np.ndarray:
        """Return the (n, d) float32 features of (n, h, w) `thumbnails` with values in [0, 255]."""


class DctFeatureExtractor:
    """The low-frequency 2-D DCT of the weighted cells in the bounding box of the motion.

    Args:
        weights: (h, w) float32, each cell's weight in a squared distance.
        power: (h, w) float32, each cell's mean squared temporal difference.
        evidence_weight: see `FeatureExtractor`.

    Attributes:
        region: the row and column slices of the cells that the features depend on.
    """

    noise_floor = 0.5
    tracks_subject = False

    def __init__(self, weights: np.ndarray, power: np.ndarray, evidence_weight: float) -> None:
        self.evidence_weight = evidence_weight
        power = weights * power
        active = power >= 0.05 * power.max()
        rows, columns = _get_padded_slice(active.any(axis=1)), _get_padded_slice(active.any(axis=0))
        self.region = rows, columns
        self._top, self._left = rows.start, columns.start
        self._weights = np.sqrt(weights[rows, columns])
        height, width = self._weights.shape
        self._y_basis, self._x_basis = _get_dct_basis(height), _get_dct_basis(width)
        self._gains, self._blurred_gains = _get_gains(min(height, DCT_SIZE), min(width, DCT_SIZE))

    def __call__(self, thumbnails: np.ndarray) -> np.ndarray:
        features = np.empty((len(thumbnails), len(self._gains)), np.float32)
        top, left, y_basis, x_basis = self._top, self._left, self._y_basis, self._x_basis
        _compute_dct(thumbnails, top, left, self._weights, y_basis, x_basis, self._gains, features)
        return features

    def create_blurred(self, features: np.ndarray) -> tuple[Self, np.ndarray]:
        """Return a Gaussian-blurred extractor, and this one's (n, d) `features` converted to it.

        The blurred features contain little more than the center of mass.
        """
        blurred = copy.copy(self)
        blurred._gains, blurred.evidence_weight = self._blurred_gains, 0.7 * self.evidence_weight
        return blurred, features * (blurred._gains / self._gains)


class CenteredFourierFeatureExtractor:
    """Translation-invariant Fourier coefficients of the foreground, about its centroid.

    The background is the pseudo-median of nine of the (n, h, w) `thumbnails`, and the frequencies
    are scaled to the size of the subject in them.

    Attributes:
        has_crossing_subject: in `thumbnails`, one subject moves steadily in one direction.
    """

    noise_floor = 0.01
    evidence_weight = 2.0  # a silhouette seldom deforms periodically by chance
    tracks_subject = True

    def __init__(self, thumbnails: np.ndarray) -> None:
        subset = thumbnails[np.arange(9) * (len(thumbnails) - 1) // 8]
        medians = _compute_median_of_three(subset[:3], subset[3:6], subset[6:])
        self._background = _compute_median_of_three(*medians).astype(np.float32)
        foreground = self._extract_foreground(subset[3:])
        row_sums, column_sums = foreground.sum(axis=2), foreground.sum(axis=1)
        (ys, heights), (xs, widths) = _compute_moments(row_sums), _compute_moments(column_sums)
        height, width = (max(sorted(sizes.tolist())[3], 1.5) for sizes in (heights, widths))
        steps, masses = np.diff(ys / height + 1j * xs / width), row_sums.sum(axis=1)
        self.has_crossing_subject = bool(
            abs(steps.sum()) > max(MIN_SUBJECT_DISPLACEMENT, 0.8 * np.abs(steps).sum())
            and masses.min() > 0.25 * masses.max()
        )
        indices = np.arange(-MAX_FOURIER_INDEX, MAX_FOURIER_INDEX + 1, dtype=np.float32)
        frequencies = indices * 2.4 / MAX_FOURIER_INDEX  # radians per standard deviation
        self._y_frequencies = frequencies[MAX_FOURIER_INDEX:] / height
        self._x_frequencies = frequencies / width

    @cached_property
    def _bases(self) -> tuple[np.ndarray, np.ndarray]:
        """The complex64 Fourier bases: (y frequencies, h) and (w, x frequencies)."""
        height, width = self._background.shape
        return (
            _compute_phasors(self._y_frequencies, np.arange(height)),
            _compute_phasors(np.arange(width), self._x_frequencies),
        )

    def __call__(self, thumbnails: np.ndarray) -> np.ndarray:
        foreground = self._extract_foreground(thumbnails)
        count, height, width = foreground.shape
        ys = _compute_moments(foreground.sum(axis=2))[0]
        xs = _compute_moments(foreground.sum(axis=1))[0]
        y_basis, x_basis = self._bases
        row_spectra = (foreground.reshape(-1, width) @ x_basis.view(np.float32)).view(np.complex64)
        spectra = y_basis @ row_spectra.reshape(count, height, -1)
        spectra *= (  # the shift theorem moves the origin to the centroid
            _compute_phasors(-ys, self._y_frequencies)[:, :, None]
            * _compute_phasors(-xs, self._x_frequencies)[:, None, :]
        )
        spectra /= spectra[:, :1, MAX_FOURIER_INDEX, None].real + 1  # the DC term
        return spectra.reshape(count, -1).view(np.float32)

    def _extract_foreground(self, thumbnails: np.ndarray) -> np.ndarray:
        """Return the (n, h, w) soft-thresholded absolute differences from the background."""
        foreground = thumbnails - self._background
        np.abs(foreground, out=foreground)
        foreground -= FOREGROUND_THRESHOLD
        return np.maximum(foreground, 0, out=foreground)


class TemporalVarianceMap:
    """Weights the cells of (n, h, w) `thumbnails` by how persistently they change.

    A cell's power is the lower of its mean squared differences in the two halves of the sequence,
    which rejects an object that passes once. A Wiener-like gain then suppresses noise.
    """

    def __init__(self, thumbnails: np.ndarray) -> None:
        self._cells = thumbnails.reshape(len(thumbnails), -1)
        powers = np.zeros((3, *thumbnails.shape[1:]), np.float32)
        _accumulate_difference_powers(self._cells, powers.reshape(3, -1))
        first_half, second_half, one_step = powers
        self._power = power = np.minimum(first_half, second_half)
        noise = 2 * np.partition(power, power.size // 2, axis=None)[power.size // 2] + 0.1
        self._weights = power**2 / ((power + noise) * (np.maximum(first_half, second_half) + noise))
        # Motion gives larger differences over two frames than over one, and noise does not.
        moving_count = np.count_nonzero(first_half + second_half > 2.3 * one_step + 0.5)
        is_uniform = power.sum() ** 2 > 0.1 * power.size * np.vdot(power, power)
        # Global motion may be camera shake, which has few degrees of freedom and recurs by chance.
        self._evidence_weight = 0.5 if is_uniform and moving_count > 0.75 * one_step.size else 1.0

    def create_extractor(self) -> DctFeatureExtractor:
        """Return an extractor for all cells that change persistently."""
        return DctFeatureExtractor(self._weights, self._power, self._evidence_weight)

    def create_periodic_extractor(self, high_pass: np.ndarray) -> DctFeatureExtractor | None:
        """Return an extractor for the cells whose autocorrelations peak at one lag, if any do.

        This isolates a machine from other motion. `high_pass` is an (n, n) temporal filter.
        """
        scores = (self._weights * np.minimum(self._power, 10 * CODEC_NOISE_AMPLITUDE**2)).ravel()
        count = min(MAX_CANDIDATE_CELL_COUNT, len(scores))
        candidates = np.argpartition(scores, -count)[-count:]
        series = high_pass @ self._cells.take(candidates, axis=1).astype(np.float32)
        autocorrelations = np.zeros((len(series) // 2, len(candidates)), np.float32)
        _compute_autocorrelations(series, autocorrelations)
        votes = np.square(np.square(np.clip(2 * autocorrelations - 1, 0, 1)))
        votes = votes[votes.sum(axis=1).argmax()]  # at the lag with the most votes
        if votes.max() < 0.08:
            return None
        weights = np.zeros_like(self._weights)
        weights.flat[candidates] = votes / votes.max()
        return DctFeatureExtractor(weights, self._power, self._evidence_weight)


@compiled
def _accumulate_difference_powers(cells: np.ndarray, powers: np.ndarray) -> None:
    """Add each cell's mean squared temporal difference to `powers`.

    Args:
        cells: (n, m) uint8 or float32.
        powers: (3, m) float32, zeroed. Rows 0 and 1 are at lag 2, over the first and the second
            half of the sequence. Row 2 is at lag 1.
    """
    step_count = len(cells) - 2
    weight = np.float32(1 / step_count)
    for t in range(step_count):
        first, second, third = cells[t], cells[t + 1], cells[t + 2]
        lag_2_power, lag_1_power = powers[2 * t // step_count], powers[2]
        for i in range(len(first)):
            start = np.float32(first[i])
            lag_1_step, lag_2_step = np.float32(second[i]) - start, np.float32(third[i]) - start
            lag_2_power[i] += (weight + weight) * lag_2_step * lag_2_step
            lag_1_power[i] += weight * lag_1_step * lag_1_step


@compiled
def _compute_autocorrelations(series: np.ndarray, autocorrelations: np.ndarray) -> None:
    """Compute each column's normalized autocorrelation, set to 0 before its first zero crossing.

    Args:
        series: (n, m) float32, with zero mean.
        autocorrelations: (lags, m) float32, zeroed; the output.
    """
    n, column_count = series.shape
    for lag in range(len(autocorrelations)):
        sums = autocorrelations[lag]
        for t in range(n - lag):
            earlier, later = series[t], series[t + lag]
            for i in range(column_count):
                sums[i] += earlier[i] * later[i]
    for i in range(column_count):
        power = autocorrelations[0, i] / n + CODEC_NOISE_AMPLITUDE * CODEC_NOISE_AMPLITUDE
        has_crossed_zero = False
        for lag in range(len(autocorrelations)):
            has_crossed_zero |= autocorrelations[lag, i] < 0
            autocorrelations[lag, i] *= has_crossed_zero / ((n - lag) * power)


@compiled
def _compute_dct(
    thumbnails: np.ndarray,
    top: int,
    left: int,
    weights: np.ndarray,
    y_basis: np.ndarray,
    x_basis: np.ndarray,
    gains: np.ndarray,
    features: np.ndarray,
) -> None:
    """Compute the separable DCT of one weighted region of each thumbnail.

    Args:
        thumbnails: (n, h, w) uint8 or float32.
        top, left: the origin of the region, in cells.
        weights: (height, width) float32, over the region.
        y_basis, x_basis: (p, height) and (q, width) float32.
        gains: (p × q,) float32, one for each coefficient.
        features: (n, p × q) float32; the output.
    """
    height, width = weights.shape
    cells, column_spectra = np.empty_like(weights), np.empty((len(y_basis), width), np.float32)
    spectrum = np.empty((len(y_basis), len(x_basis)), np.float32)
    coefficients = spectrum.reshape(-1)
    for t in range(len(thumbnails)):
        for y in range(height):
            for x in range(width):
                cells[y, x] = thumbnails[t, top + y, np.uintp(left + x)] * weights[y, x]
        np.dot(np.dot(y_basis, cells, column_spectra), x_basis.T, spectrum)
        for i in range(len(gains)):
            features[t, i] = coefficients[i] * gains[i]


def _get_padded_slice(mask: np.ndarray) -> slice:
    """Return the slice that spans the true elements of the 1-D `mask`, and one more each side."""
    indices = np.flatnonzero(mask)
    return slice(max(int(indices[0]) - 1, 0), int(indices[-1]) + 2)


@lru_cache(256)
def _get_dct_basis(length: int) -> np.ndarray:
    """Return up to `DCT_SIZE` rows of the orthonormal float32 DCT-II matrix for `length`."""
    angles = np.outer(np.arange(min(DCT_SIZE, length)), np.arange(length) + 0.5) * np.pi / length
    return (np.cos(angles) / np.linalg.norm(np.cos(angles), axis=1)[:, None]).astype(np.float32)


@lru_cache(DCT_SIZE**2)
def _get_gains(row_count: int, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat float32 gains of the DCT coefficients: the default and the blurred ones."""
    frequencies = np.hypot(*np.ogrid[:row_count, :column_count]).ravel().astype(np.float32)
    blurred = np.exp(-((frequencies / 2) ** 2))
    return 1 / np.hypot(1, frequencies / DCT_ROLLOFF_FREQUENCY), blurred * (blurred > 1e-3)


def _compute_median_of_three(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


def _compute_moments(profiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n,) centroids and standard deviations of (n, m) mass `profiles`, in cells."""
    positions = np.arange(profiles.shape[1], dtype=np.float32)
    densities = profiles / (profiles.sum(axis=1, keepdims=True) + 1e-6)
    centroids = densities @ positions
    return centroids, np.sqrt(np.maximum(densities @ positions**2 - centroids**2, 0))


def _compute_phasors(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the complex64 matrix exp(i a_j b_k)."""
    return np.exp(1j * np.outer(a, b)).astype(np.complex64)
