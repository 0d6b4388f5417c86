"""`embed_jointly`, on clips that share a motion and no pixel."""

import numpy as np
import pytest

from flowprofile.stream import embed_jointly
from flowprofile.stream.errors import InputError
from flowprofile.stream.features.distances import compute_squared_distances
from flowprofile.stream.mkr.joint import align_phases
from flowprofile.tools.validation.metrics import compute_pose_error, is_helix
from support.periodic_clips import create_linear_phase, render_blob, render_shuffled_blob


def compute_angle_errors_degrees(first, second):
    return np.degrees(np.abs(np.angle(np.exp(1j * (first - second)))))


def create_shuffled_clips(*lengths_and_periods):
    phases = [
        create_linear_phase(count, period, 2 * i)
        for i, (count, period) in enumerate(lengths_and_periods)
    ]
    return [
        render_shuffled_blob(phase, seed=i, side=20 + 4 * i) for i, phase in enumerate(phases)
    ], phases


@pytest.mark.parametrize(
    "lengths_and_periods",
    [
        [(120, 25.3), (150, 31), (90, 22.6)],
        [(120, 25.3), (240, 50.6)],  # half the speed, and not a stride against a step
        pytest.param([(120, 25.3), (4000, 31)], marks=pytest.mark.slow),
    ],
)
def test_poses_are_aligned_across_clips(lengths_and_periods):
    clips, phases = create_shuffled_clips(*lengths_and_periods)
    joint = embed_jointly(clips)
    assert [len(points) for points in joint.embeddings] == [len(clip) for clip in clips]
    assert all(map(is_helix, joint.embeddings, phases, strict=True))
    assert compute_pose_error(joint.embeddings, phases) < 15
    assert joint.match > 0.7
    assert joint.margins.min() > 0.1
    pose_phases = np.array(
        [phase[frames] for phase, frames in zip(phases, joint.poses(6), strict=True)]
    )
    assert compute_angle_errors_degrees(pose_phases, pose_phases[0]).max() < 25
    assert np.sin(np.diff(pose_phases)).min() > 0.3  # each column is a later pose


def test_single_cycle_clips_are_aligned():
    clips, phases = create_shuffled_clips((60, 60), (75, 75))
    first, second = (
        phase[indices] for phase, indices in zip(phases, embed_jointly(clips).poses(), strict=True)
    )
    assert compute_angle_errors_degrees(first, second).max() < 15


def test_stride_phase_is_doubled_to_match_steps():
    clips, phases = create_shuffled_clips((120, 25.3), (150, 27), (150, 24))
    measured_phases = [phases[0], phases[1] - 2, phases[2] / 2]
    alignment = align_phases(
        [compute_squared_distances(clip) for clip in clips], measured_phases, [25.3, 27, 48]
    )
    assert alignment.factors.tolist() == [1, 1, 2]
    assert compute_angle_errors_degrees(alignment.shifts, np.array([0, 2, 0])).max() < 8


def test_unrelated_clip_has_low_match():
    clips, _ = create_shuffled_clips((120, 25.3), (150, 31), (90, 22.6))
    phase = create_linear_phase(150, 30)
    joint = embed_jointly([*clips, render_blob(phase + 0.25 * np.sin(3 * phase))])
    assert joint.matches[3] < 0.5 < 0.7 < joint.matches[:3].min()


def test_symmetric_motion_has_low_margin():
    clips = [
        render_blob(create_linear_phase(150, period), reciprocating=True) for period in (24.5, 31)
    ]
    assert embed_jointly(clips).margins.max() < 0.1


@pytest.mark.parametrize("xi_t", [None, 0, 1])
def test_still_clips_give_finite_results(xi_t):
    still = np.zeros((20, 8, 8), np.uint8)
    for second_clip in (still, render_blob(create_linear_phase(90, 20))):
        joint = embed_jointly([still, second_clip], xi_t=xi_t)
        assert np.isfinite(np.concatenate(joint.embeddings)).all()
        assert joint.match == pytest.approx(0, abs=1e-6)


def test_invalid_clips_are_rejected():
    clip = np.zeros((20, 8, 8))
    with pytest.raises(InputError, match="2 to 64 clips, not 1"):
        embed_jointly([clip])
    with pytest.raises(InputError, match=r"clip 1: .* 16 frames, not 5"):
        embed_jointly([clip, clip[:5]])
