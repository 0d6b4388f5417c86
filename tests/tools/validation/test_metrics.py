"""The scores of `flowprofile check` distinguish good embeddings from bad ones."""

import numpy as np
import pytest

from flowprofile.tools.validation.metrics import (
    compute_helix_scores,
    compute_pose_error,
    compute_subspace_agreement,
    estimate_signal_phase,
)
from support.periodic_clips import create_linear_phase

PHASE = create_linear_phase(360, 72)
HELIX = np.column_stack([np.cos(PHASE), np.sin(PHASE), PHASE])


def test_helix_scores_distinguish_helix_from_ring_and_line():
    ring = np.column_stack([HELIX[:, :2], np.cos(2 * PHASE)])
    line = np.cos(np.outer(np.linspace(0, np.pi, 360), [1, 2, 3]))
    assert compute_helix_scores(HELIX, PHASE) == pytest.approx((1, 1))
    assert compute_helix_scores(ring, PHASE) == pytest.approx((1, 0), abs=0.05)
    assert compute_helix_scores(line, PHASE)[0] < 0.1


def test_subspace_agreement_is_fraction_of_shared_dimensions():
    waves = np.cos(np.outer(PHASE, [1, 2, 3, 4]))
    assert compute_subspace_agreement(waves[:, :3], 5 + waves[:, 2::-1]) == pytest.approx(1)
    assert compute_subspace_agreement(waves[:, :3], waves[:, 1:]) == pytest.approx(2 / 3)


def test_pose_error_equals_phase_offset():
    phases = [PHASE, PHASE + np.radians(40)]
    assert compute_pose_error([HELIX, HELIX], phases) == pytest.approx(40)


def test_estimates_phase_of_signal_with_drifting_frequency():
    expected = PHASE + 0.8 * np.sin(PHASE / 5)
    assert np.abs(estimate_signal_phase(3 + np.cos(expected)) - expected).mean() < 0.2
