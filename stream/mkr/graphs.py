"""The spatial and temporal affinity graphs of MKR, and their leading eigenvectors.

Every graph is a symmetric, doubly stochastic (n, n) float32 matrix with one node for each frame.
"""

from functools import cached_property, lru_cache

import numpy as np

from flowprofile.stream.compute.cpu import compiled
from flowprofile.stream.features.distances import Matrix

NEIGHBOR_COUNT = 8
SINKHORN_ITERATION_COUNT = 14
MAX_CACHED_GRAPH_SIZE = 512  # nodes of a temporal graph
FLOAT32_MAX = np.finfo(np.float32).max
# LAPACK derives its block size from the workspace size. For a matrix that fits the CPU cache,
# blocks of 8 take a quarter less time than its default.
LAPACK_BLOCK_SIZE = 8
SSTEBZ_RANGE_BY_INDEX = 2


class Graph:
    """An affinity matrix W, with the embedding (Laplacian Eigenmaps) that it gives alone."""

    def __init__(self, weights: Matrix) -> None:
        self.weights = weights

    @cached_property
    def eigenvectors(self) -> np.ndarray:
        """The (n, 3) leading non-constant eigenvectors."""
        return compute_leading_eigenvectors(self.weights)

    def compute_error(self, points: np.ndarray) -> float:
        """Return the Dirichlet energy ε(Y, W) = Σ |y_i − y_j|² W_ij of (n, k) `points` Y."""
        return 2 * float(np.sum(points * (points - self.weights @ points), dtype=np.float64))


def compute_spatial_weights(delay_distances: Matrix) -> Matrix:
    """Return Ws, the k-nearest-neighbor graph of (n, n) `delay_distances`, with local scaling.

    A frame's radius is the largest of its distances to its `NEIGHBOR_COUNT` nearest neighbors and
    to the two temporally adjacent frames.
    """
    weights = np.zeros(delay_distances.shape, np.float32)
    _connect_neighbors(delay_distances, 1e-6 * float(delay_distances.mean()) + 1e-20, weights)
    return sinkhorn_normalize(weights)


@compiled
def _connect_neighbors(distances: Matrix, min_radius: float, weights: Matrix) -> None:
    """Set the zeroed (n, n) `weights` to exp(−D_ij / √(r_i r_j)) where D_ij ≤ max(r_i, r_j)."""
    n = len(distances)
    radii, nearest = np.empty(n, np.float32), np.empty(NEIGHBOR_COUNT + 1, np.float32)
    for i in range(n):
        nearest[:] = FLOAT32_MAX
        for j in range(n):
            if distances[i, j] < nearest[NEIGHBOR_COUNT]:
                carry = distances[i, j]
                for k in range(NEIGHBOR_COUNT + 1):  # insertion into a sorted array
                    nearest[k], carry = min(nearest[k], carry), max(nearest[k], carry)
        adjacent = max(distances[i, max(i - 1, 0)], distances[i, min(i + 1, n - 1)])
        radii[i] = max(nearest[NEIGHBOR_COUNT], adjacent, min_radius)
    for i in range(n):
        limit = radii[i] * np.float32(1 + 1e-5)
        for j in range(n):
            if distances[i, j] <= limit:
                scale = np.sqrt(radii[i]) * np.sqrt(radii[j])
                weight = np.exp(-min(distances[i, j] / scale, np.float32(30)))
                weights[i, j] = weights[j, i] = weight


def get_temporal_graph(n: int) -> Graph:
    """Return the temporal graph of `n` frames. It may be cached, so do not modify it."""
    if n <= MAX_CACHED_GRAPH_SIZE:
        return _get_cached_temporal_graph(n)
    return Graph(compute_temporal_weights(n))


@lru_cache(16)
def _get_cached_temporal_graph(n: int) -> Graph:
    return Graph(compute_temporal_weights(n))


def compute_temporal_weights(n: int) -> Matrix:
    """Return Wt: the mean of a path graph and of the long-range edges that separate the cycles."""
    weights = compute_progress_weights(np.arange(n) / n)
    weights /= 2
    i = np.arange(n - 1)
    weights[i, i + 1] += 0.25
    weights[i + 1, i] += 0.25
    weights[[0, -1], [0, -1]] += 0.25
    return weights


def compute_progress_weights(progress: np.ndarray) -> Matrix:
    """Return the normalized 1 − |u_i − u_j|, for (n,) positions u in [0, 1] within a clip."""
    positions = progress.astype(np.float32)
    weights = np.subtract.outer(positions, positions)
    return sinkhorn_normalize(np.subtract(1, np.abs(weights, out=weights), out=weights))


@compiled
def sinkhorn_normalize(weights: Matrix) -> Matrix:
    """Scale symmetric (n, n) `weights` in place to be doubly stochastic (Sinkhorn–Knopp).

    The residual error of each row sum is moved to the diagonal.
    """
    scale = np.ones(len(weights), np.float32)
    for _ in range(SINKHORN_ITERATION_COUNT):
        scale = np.sqrt(scale / np.dot(weights, scale))
    for i in range(len(weights)):
        row, total = weights[i], np.float32(0)
        for j in range(len(row)):
            row[j] *= scale[i] * scale[j]
            total += row[j]
        row[i] += np.float32(1) - total
    return weights


def compute_leading_eigenvectors(weights: Matrix, count: int = 3) -> np.ndarray:
    """Return the (n, count) leading non-constant unit eigenvectors of a graph's (n, n) `weights`.

    Each vector's largest component is positive. The spectral gaps are small, so iterative solvers
    are no faster than this dense one at the size of a window.
    """
    shift = np.float32(2 / len(weights))  # moves the constant vector's eigenvalue from 1 to −1
    deflated = np.subtract(weights, shift, out=_allocate_aligned_matrix(len(weights)))
    vectors = _solve_by_tridiagonalization(deflated, count)
    if vectors is None:
        vectors = np.linalg.eigh(weights - shift)[1][:, -count:]
    vectors = vectors[:, ::-1]
    return vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(count)])


def _allocate_aligned_matrix(n: int) -> Matrix:
    """Return an uninitialized (n, n) matrix aligned to 64 bytes, which saves LAPACK a tenth."""
    buffer = np.empty(n * n + 15, np.float32)
    return buffer[-buffer.ctypes.data % 64 // 4 :][: n * n].reshape(n, n)


def _solve_by_tridiagonalization(matrix: Matrix, count: int) -> np.ndarray | None:
    """Return the (n, count) eigenvectors of the largest eigenvalues, ascending. Destroys `matrix`.

    Runs Householder tridiagonalization, bisection and inverse iteration: the steps of LAPACK's
    `ssyevx`, which itself takes a quarter longer. Returns None for a cluster of equal eigenvalues
    that these cannot separate.
    """
    from scipy.linalg.lapack import sstebz, sstein, ssytrd

    n = len(matrix)
    reflectors, diagonal, off_diagonal, scales, _ = ssytrd(
        matrix.T, lwork=LAPACK_BLOCK_SIZE * n, overwrite_a=1
    )
    eigenvalue_count, eigenvalues, *blocks, error_code = sstebz(
        diagonal, off_diagonal, SSTEBZ_RANGE_BY_INDEX, 0, 0, n - count + 1, n, 0, "B"
    )
    if error_code or eigenvalue_count != count:
        return None
    vectors, error_code = sstein(diagonal, off_diagonal, eigenvalues[:count], *blocks)
    if error_code:
        return None
    rows = vectors.T[eigenvalues[:count].argsort()]
    _apply_householder(reflectors.T, scales, rows)
    return rows.T


@compiled
def _apply_householder(reflectors: Matrix, scales: np.ndarray, rows: np.ndarray) -> None:
    """Transform eigenvectors of the tridiagonal form into those of the original matrix.

    Args:
        reflectors: (n, n) float32, the Householder vectors from `ssytrd` as rows; overwritten.
        scales: (n − 1,) float32, their factors τ.
        rows: (count, n) float32 eigenvectors, transformed in place.
    """
    n = len(reflectors)
    for i in range(n - 1):
        reflector, scale = reflectors[i + 1], scales[i]
        for j in range(n):  # zero-padding to a fixed length avoids scalar remainder loops
            reflector[j] = reflector[j] if j < i else np.float32(j == i)
        for row in range(len(rows)):
            projection = np.float32(0)
            for j in range(n):
                projection += reflector[j] * rows[row, j]
            for j in range(n):
                rows[row, j] -= scale * projection * reflector[j]
