"""MKR from a distance matrix: Laplacian Eigenmaps on a mixture of a spatial and a temporal graph.

The mixture is ξs Ws + ξt Wt with ξs = 1 − ξt, and the L-curve criterion selects ξt.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from flowprofile.stream.errors import InputError
from flowprofile.stream.features.distances import (
    Matrix,
    compute_delay_average,
    estimate_delay_length,
)

from .graphs import (
    Graph,
    compute_leading_eigenvectors,
    compute_spatial_weights,
    get_temporal_graph,
)

MIN_FRAME_COUNT = 16
MAX_STILL_DISTANCE = 1e-10  # frames with no larger squared distance count as identical
GOOD_PHASE_SCORE = 0.93  # R² of the phase on an embedding from which no other features are tried
L_CURVE_POINT_COUNT = 101
L_CURVE_ANCHORS = (0, 0.5, 0.8, 0.95, 1)  # the ξt that are solved in full
L_CURVE_BASIS_SIZE = 10  # eigenvectors per anchor


class Solution(NamedTuple):
    """The result of `solve_mkr`. If `is_still`, `embedding` and `eigenvectors` are all zero."""

    embedding: np.ndarray  # (n, 3) float64: two loop axes and the time axis, of unit variance
    eigenvectors: np.ndarray  # (n, count) float64, at the same scale but not rotated
    delay_distances: Matrix  # DL, (n, n)
    delay_length: int  # L, frames
    xi_t: float
    is_still: bool


class LCurve(NamedTuple):
    """The spatial and temporal errors of the embedding as functions of ξt."""

    xi_t: np.ndarray  # (m,) ascending from 0 to 1; includes the corner and the value in use
    spatial_error: np.ndarray  # (m,)
    temporal_error: np.ndarray  # (m,)
    corner: float


def check_xi(xi_t: float | None) -> None:
    """Raise `InputError` unless `xi_t` is None or in [0, 1]."""
    if xi_t is not None and not 0 <= xi_t <= 1:
        raise InputError(f"xi_t must be from 0 to 1, not {xi_t}")


def check_frame_count(count: int) -> None:
    """Raise `InputError` if `count` frames are too few to embed."""
    if count < MIN_FRAME_COUNT:
        raise InputError(f"an embedding needs at least {MIN_FRAME_COUNT} frames, not {count}")


def solve_mkr(distances: Matrix, *, xi_t: float | None = None, count: int = 3) -> Solution:
    """Embed n ≥ 16 frames.

    Args:
        distances: (n, n) float32 squared distances, in temporal order.
        xi_t: the weight of the temporal graph. The default is the corner of the L-curve, which
            costs a second eigendecomposition.
        count: the number of eigenvectors, at least 3.
    """
    n = len(distances)
    check_frame_count(n)
    if distances.max() <= MAX_STILL_DISTANCE:
        xi_t = 0.5 if xi_t is None else xi_t
        return Solution(np.zeros((n, 3)), np.zeros((n, count)), distances, 1, xi_t, is_still=True)
    delay_length = estimate_delay_length(distances)
    delay_distances = compute_delay_average(distances, delay_length)
    spatial, temporal = Graph(compute_spatial_weights(delay_distances)), get_temporal_graph(n)
    if xi_t is None:
        xi_t = find_l_curve_corner(spatial, temporal)
    vectors = solve_mixture(spatial, temporal, xi_t, count).astype(np.float64) * np.sqrt(n)
    embedding = orient_axes(vectors[:, :3])
    return Solution(embedding, vectors, delay_distances, delay_length, xi_t, is_still=False)


def solve_mixture(spatial: Graph, temporal: Graph, xi_t: float, count: int = 3) -> np.ndarray:
    """Return the (n, count) leading non-constant unit eigenvectors of (1 − ξt) Ws + ξt Wt."""
    weights = temporal.weights - spatial.weights
    weights *= np.float32(xi_t)
    weights += spatial.weights
    return compute_leading_eigenvectors(weights, count)


def find_l_curve_corner(spatial: Graph, temporal: Graph) -> float:
    """Return the ξt at which the L-curve is farthest from its chord.

    The curve is convex and its slope at ξt is −ξs / ξt, so its two endpoints determine the corner.
    """
    spatial_range, temporal_range = (
        graph.compute_error(opposite.eigenvectors) - graph.compute_error(graph.eigenvectors)
        for graph, opposite in ((spatial, temporal), (temporal, spatial))
    )
    total = spatial_range + temporal_range
    return min(max(spatial_range / total, 0.0), 1.0) if total > 1e-4 else 0.5


def compute_l_curve(spatial: Graph, temporal: Graph, used_xi_t: float) -> LCurve:
    """Approximate the L-curve by the Rayleigh–Ritz method, in the span of a few full solutions.

    The result is exact at the endpoints, at the corner and at `used_xi_t`.
    """
    corner = find_l_curve_corner(spatial, temporal)
    anchors = sorted({*L_CURVE_ANCHORS, corner, used_xi_t})
    solutions = [solve_mixture(spatial, temporal, xi_t, L_CURVE_BASIS_SIZE) for xi_t in anchors]
    basis, singular_values, _ = np.linalg.svd(np.hstack(solutions), full_matrices=False)
    basis = basis[:, singular_values > 1e-3]
    identity = np.eye(basis.shape[1])
    laplacians = np.stack(
        [2 * (identity - basis.T @ graph.weights @ basis) for graph in (spatial, temporal)]
    )
    grid = np.union1d(np.linspace(0, 1, L_CURVE_POINT_COUNT), [corner, used_xi_t])
    mixtures = np.tensordot(np.stack([1 - grid, grid], axis=1), laplacians, 1)
    vectors = np.linalg.eigh(mixtures)[1][:, :, :3]
    errors = [np.sum(vectors * (laplacian @ vectors), axis=(1, 2)) for laplacian in laplacians]
    return LCurve(grid, errors[0], errors[1], corner)


def orient_axes(vectors: np.ndarray, clip_starts: Sequence[int] = ()) -> np.ndarray:
    """Rotate (n, 3) `vectors` into the canonical orientation, by slow feature analysis.

    The slowest direction becomes the third axis and increases with time. In the first two axes,
    the points start at angle 0 and turn counterclockwise. For concatenated clips, `clip_starts`
    holds the first row of each clip but the first.
    """
    steps = np.diff(vectors, axis=0)
    steps[np.asarray(clip_starts, int) - 1] = 0
    rotation = np.linalg.eigh(steps.T @ steps)[1][:, ::-1]
    points, steps = vectors @ rotation, steps @ rotation
    lengths = (stop - start for start, stop in pairwise([0, *clip_starts, len(points)]))
    progress = [(2 * np.arange(n) - (n - 1)) / max(n - 1, 1) for n in lengths]
    if points[:, 2] @ np.concatenate(progress) < 0:
        points[:, 2] *= -1
    if points[:-1, 0] @ steps[:, 1] < points[:-1, 1] @ steps[:, 0]:
        points[:, 1] *= -1
    loop = points[:, 0] + 1j * points[:, 1]
    loop *= np.exp(-1j * np.angle(loop[0]))
    points[:, 0], points[:, 1] = loop.real, loop.imag
    return points
