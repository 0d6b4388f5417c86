"""The pure steps of MKR, each against a reference formula."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from flowprofile.stream.errors import InputError
from flowprofile.stream.features.distances import (
    compute_delay_average,
    compute_squared_distances,
)
from flowprofile.stream.mkr.graphs import (
    Graph,
    compute_leading_eigenvectors,
    compute_spatial_weights,
    compute_temporal_weights,
)
from flowprofile.stream.mkr.solver import (
    compute_l_curve,
    find_l_curve_corner,
    orient_axes,
    solve_mixture,
    solve_mkr,
)
from flowprofile.tools.validation.metrics import (
    compute_helix_scores,
    compute_subspace_agreement,
    is_helix,
)
from support.periodic_clips import create_linear_phase, render_blob

PHASE = create_linear_phase(120, 23.4)


@pytest.fixture(scope="module")
def distances():
    return compute_squared_distances(render_blob(PHASE, reciprocating=True))


@pytest.fixture(scope="module")
def graphs(distances):
    return Graph(compute_spatial_weights(compute_delay_average(distances, 3))), Graph(
        compute_temporal_weights(len(distances))
    )


def normalize_by_iteration(weights):
    for _ in range(2000):
        weights = weights / weights.sum(axis=0)
        weights = weights / weights.sum(axis=1, keepdims=True)
    return weights


def test_spatial_weights_match_reference(distances):
    matrix = compute_delay_average(distances, 3).astype(float)
    radii = np.array(
        [max(np.sort(row)[8], *row[max(i - 1, 0) : i + 2]) for i, row in enumerate(matrix)]
    )
    connected = matrix <= np.maximum.outer(radii, radii)
    expected = normalize_by_iteration(connected * np.exp(-matrix / np.sqrt(np.outer(radii, radii))))
    np.testing.assert_allclose(
        compute_spatial_weights(matrix.astype(np.float32)), expected, atol=1e-4
    )


def test_temporal_weights_match_reference():
    lags = np.abs(np.subtract.outer(range(30), range(30)))
    chain = (lags == 1) / 2
    chain += np.diag(1 - chain.sum(axis=1))
    expected = (chain + normalize_by_iteration(1 - lags / 30)) / 2
    np.testing.assert_allclose(compute_temporal_weights(30), expected, atol=1e-5)


@pytest.mark.parametrize("xi_t", [0.3, 0.8, 1])
def test_eigensolver_matches_full_float64_decomposition(graphs, xi_t):
    spatial, temporal = graphs
    weights = (1 - xi_t) * spatial.weights.astype(float) + xi_t * temporal.weights
    values, expected = np.linalg.eigh(np.diag(weights.sum(axis=1)) - weights)
    vectors = solve_mixture(spatial, temporal, xi_t)
    assert compute_subspace_agreement(vectors, expected[:, 1:4]) > 0.9999
    np.testing.assert_allclose(weights @ vectors, vectors * (1 - values[1:4]), atol=1e-5)


@pytest.mark.parametrize("count", [3, 10])
@pytest.mark.parametrize("groups", [1, 2, 5])
def test_degenerate_eigenvalues_give_orthonormal_eigenvectors(groups, count):
    for n in range(16, 80):
        group = np.arange(n) % groups
        weights = compute_spatial_weights((group[:, None] != group).astype(np.float32))
        vectors = compute_leading_eigenvectors(weights, count)
        values = np.linalg.eigvalsh(weights.astype(float))[-2 : -2 - count : -1]
        np.testing.assert_allclose(vectors.T @ vectors, np.eye(count), atol=1e-3)
        np.testing.assert_allclose(weights @ vectors, vectors * values, atol=1e-3)


def test_eigenvector_signs_are_permutation_invariant(graphs):
    weights = graphs[0].weights
    order = np.random.default_rng(0).permutation(len(weights))
    shuffled = compute_leading_eigenvectors(weights[np.ix_(order, order)])
    np.testing.assert_allclose(shuffled, compute_leading_eigenvectors(weights)[order], atol=1e-3)


def test_graph_error_is_weighted_sum_of_squared_distances(graphs):
    points = np.random.default_rng(0).normal(size=(len(PHASE), 3))
    expected = np.sum(cdist(points, points, "sqeuclidean") * graphs[0].weights)
    assert graphs[0].compute_error(points) == pytest.approx(expected, rel=1e-5)


def test_l_curve_and_corner_match_grid_search(graphs):
    curve = compute_l_curve(*graphs, used_xi_t=0.25)
    errors = np.array(
        [
            [graph.compute_error(solve_mixture(*graphs, xi_t)) for graph in graphs]
            for xi_t in curve.xi_t
        ]
    )
    low, span = errors.min(axis=0), np.ptp(errors, axis=0)
    farthest = curve.xi_t[((errors - low) / span).sum(axis=1).argmin()]
    assert curve.corner == find_l_curve_corner(*graphs) == pytest.approx(farthest, abs=0.01)
    actual = np.column_stack([curve.spatial_error, curve.temporal_error])
    assert np.abs((actual - errors) / span).max() < 0.02


def test_orientation_is_invariant_to_rotation_and_reflection(distances):
    points = solve_mkr(distances).embedding
    for seed in range(6):
        rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=(3, 3)))[0] * (-1) ** seed
        np.testing.assert_allclose(orient_axes(points @ rotation), points, atol=1e-6)


@pytest.mark.parametrize("reciprocating", [False, True])
@pytest.mark.parametrize("period", [6.3, 14, 50])
def test_periodic_motion_gives_counterclockwise_rising_helix(period, reciprocating):
    phase = create_linear_phase(256, period)
    distances = compute_squared_distances(render_blob(phase, reciprocating=reciprocating))
    original = distances.copy()
    points = solve_mkr(distances).embedding
    assert is_helix(points, phase)
    angle = np.unwrap(np.arctan2(points[:, 1], points[:, 0]))
    assert angle[-1] == pytest.approx(phase[-1], abs=1)
    assert np.corrcoef(points[:, 2], phase)[0, 1] > 0.95
    np.testing.assert_allclose(points.std(axis=0), 1, atol=1e-3)
    np.testing.assert_array_equal(distances, original)


def test_cycles_coincide_without_temporal_graph(distances):
    phase_score, cycle_score = compute_helix_scores(solve_mkr(distances, xi_t=0).embedding, PHASE)
    assert phase_score > 0.8
    assert cycle_score < 0.5


@pytest.mark.parametrize("xi_t", [None, 0, 1])
@pytest.mark.parametrize(
    "image_indices", [[0] * 40, [0] * 20 + [1] * 20, [0] * 39 + [1], [0, 1] * 20]
)
def test_repeated_frames_give_finite_points(image_indices, xi_t):
    frames = np.random.default_rng(0).random((2, 50))[image_indices]
    solution = solve_mkr(compute_squared_distances(frames), xi_t=xi_t)
    assert np.isfinite(solution.embedding).all()
    assert 0 <= solution.xi_t <= 1
    assert solution.is_still == (not any(image_indices))


def test_too_few_frames_are_rejected(distances):
    with pytest.raises(InputError, match="at least 16 frames, not 15"):
        solve_mkr(distances[:15, :15])
