"""Squared Euclidean distances between feature vectors, and related statistics of a sequence."""

import numpy as np
from numpy.typing import NDArray

from flowprofile.stream.compute import f32
from flowprofile.stream.compute.cpu import compiled

type Matrix = NDArray[np.float32]

MAX_DECORRELATION_LAG = 16  # frames
RELATIVE_ROUNDING_ERROR = 2e-6  # of a float32 dot product, relative to the squared norms


def compute_squared_distances(samples: np.ndarray, references: np.ndarray | None = None) -> Matrix:
    """Return the (n, m) float32 distances D_ij = |x_i − y_j|². Equal samples give exactly 0.

    Args:
        samples: (n, ...) of any numeric dtype, the x_i.
        references: (m, ...), the y_j. Defaults to `samples`.
    """
    # Without centering, float32 cancellation would erase small differences.
    center = samples.mean(axis=0, dtype=np.float64).astype(np.float32)
    rows = np.subtract(samples, center, dtype=np.float32).reshape(len(samples), -1)
    columns = rows
    if references is not None:
        columns = np.subtract(references, center, dtype=np.float32).reshape(len(references), -1)
    norms = np.add.outer(np.vecdot(rows, rows), np.vecdot(columns, columns))
    distances = rows @ columns.T
    distances *= -2
    distances += norms
    norms *= RELATIVE_ROUNDING_ERROR
    distances[distances < norms] = 0
    return distances


def estimate_delay_length(distances: Matrix) -> int:
    """Return L, the half-width in frames of the delay embedding for (n, n) `distances`.

    L is half the first lag, up to `MAX_DECORRELATION_LAG`, whose mean distance reaches the mean
    of the whole matrix.
    """
    n, mean_distance = len(distances), distances.mean()
    max_lag = min(MAX_DECORRELATION_LAG, n - 1)
    lags = (lag for lag in range(1, max_lag) if distances.trace(lag) >= mean_distance * (n - lag))
    return (next(lags, max_lag) + 1) // 2


def compute_delay_average(distances: Matrix, delay_length: int) -> Matrix:
    """Return the (n, n) distances of a time-delay embedding, from (n, n) float32 `distances`.

    DL_ij is the mean of D[i + l, j + l] over the |l| ≤ `delay_length` that are in bounds. Unlike
    a single frame, a short sequence distinguishes the two directions of a reciprocating motion.
    """
    averages = np.zeros(distances.shape, np.float32)
    _average_diagonals(distances, delay_length, averages)
    return averages


@compiled
def _average_diagonals(distances: Matrix, delay_length: int, averages: Matrix) -> None:
    """Box-filter (n, n) `distances` along the diagonals into the zeroed (n, n) `averages`."""
    n = len(distances)
    for i in range(n):
        before, after = min(i, delay_length), min(n - 1 - i, delay_length)
        for lag in range(-before, after + 1):
            # Unsigned indices need no wraparound check, so the loop vectorizes.
            target, source = np.uintp(max(-lag, 0)), np.uintp(max(lag, 0))
            for j in range(np.uintp(n - abs(lag))):
                averages[i, target + j] += distances[i + lag, source + j]
        for j in range(n):
            averages[i, j] /= np.float32(np.int32(min(j, before) + min(n - 1 - j, after) + 1))


@compiled
def compute_total_variance(features: np.ndarray) -> float:
    """Return the mean squared distance of (n, d) float32 `features` from their mean."""
    mean, total = np.zeros(features.shape[1], np.float32), 0.0
    for t in range(len(features)):
        for i in range(len(mean)):
            mean[i] += features[t, i]
    mean /= f32(len(features))
    for t in range(len(features)):
        for i in range(len(mean)):
            total += (features[t, i] - mean[i]) * (features[t, i] - mean[i])
    return total / len(features)


def interpolate_rows(rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return (n, d) float `rows` linearly interpolated at the (m,) fractional `positions`."""
    lower = np.minimum(positions.astype(int), len(rows) - 2)
    fraction = (positions - lower).astype(rows.dtype)[:, None]
    return rows[lower] + fraction * (rows[lower + 1] - rows[lower])
