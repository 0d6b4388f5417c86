"""Distances and their delay average, against a reference formula."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from flowprofile.stream.features.distances import (
    compute_delay_average,
    compute_squared_distances,
    estimate_delay_length,
)
from support.periodic_clips import create_linear_phase, render_blob

PHASE = create_linear_phase(120, 23.4)


@pytest.fixture(scope="module")
def distances():
    return compute_squared_distances(render_blob(PHASE, reciprocating=True))


def test_distances_resolve_small_differences_at_large_offset():
    frames = (0.9 + 1e-3 * render_blob(PHASE)).reshape(len(PHASE), -1).astype(np.float32)
    expected = cdist(frames, frames, "sqeuclidean")
    tolerance = 1e-5 * expected.max()
    np.testing.assert_allclose(compute_squared_distances(frames), expected, atol=tolerance)
    cross_distances = compute_squared_distances(frames[:9], frames[5:])
    np.testing.assert_allclose(cross_distances, expected[:9, 5:], atol=tolerance)


def test_equal_frames_have_exactly_zero_distance():
    frames = np.tile(np.random.default_rng(0).random((10, 2304)), (3, 1))
    distances = compute_squared_distances(frames)
    assert not distances.diagonal().any()
    assert not distances.diagonal(10).any()


@pytest.mark.parametrize(("n", "length"), [(16, 1), (16, 8), (17, 8), (40, 3)])
def test_delay_average_matches_reference(distances, n, length):
    matrix = distances[:n, :n]
    lags = range(-length, length + 1)
    expected = [
        [np.mean([matrix[i + k, j + k] for k in lags if 0 <= min(i, j) + k <= max(i, j) + k < n])]
        for i, j in np.ndindex(n, n)
    ]
    np.testing.assert_allclose(
        compute_delay_average(matrix, length), np.reshape(expected, (n, n)), rtol=1e-5
    )


@pytest.mark.parametrize(("period", "length"), [(6, 1), (22, 3), (200, 8)])
def test_delay_length_is_an_eighth_of_the_period(period, length):
    phase = create_linear_phase(600, period)
    circle = np.column_stack([np.cos(phase), np.sin(phase)])
    assert estimate_delay_length(compute_squared_distances(circle)) == length
