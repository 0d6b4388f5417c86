"""Gaps, changes of frame rate, cuts and restarts."""

import numpy as np
import pytest

from flowprofile.stream import Frame, OpticalFlow
from support.scenes import generate_panning_clip

IMAGES = generate_panning_clip(140, speed=3)


def compute_energies(frames, device):
    return np.array([motion.energy for motion in OpticalFlow(device=device).push_batch(frames)[1:]])


@pytest.mark.parametrize("clock", ["time", "index"])
def test_gap_causes_no_energy_peak(device, clock):
    indices = [*range(12), *range(15, 24)]
    get_position = (lambda t: {"time_s": t / 25}) if clock == "time" else (lambda t: {"index": t})
    profile = compute_energies([Frame(IMAGES[t], **get_position(t)) for t in indices], device)
    assert profile[11] == pytest.approx(np.median(profile), rel=0.5)


def test_lower_frame_rate_causes_no_energy_peak(device):
    indices = [*range(20), *range(20, 120, 4), *range(120, 140)]
    profile = compute_energies([Frame(IMAGES[t], t / 25) for t in indices], device)
    assert profile.max() < 1.6 * profile[:19].mean()
    assert profile.min() > 0.6 * profile[:19].mean()


def test_missing_or_backward_timestamps_count_as_one_interval(device):
    times = [0.0, 0.04, 0.08, 0.08, None, 0.2, 0.1, float("nan"), 0.3]
    actual = compute_energies(
        [Frame(image, t) for image, t in zip(IMAGES, times, strict=False)], device
    )
    assert (
        actual.tolist() == compute_energies([Frame(image) for image in IMAGES[:9]], device).tolist()
    )


@pytest.mark.parametrize("cause", ["cut", "size", "reconnect"])
def test_no_flow_crosses_a_restart(device, cause):
    later_frames = {
        "cut": [Frame(image) for image in generate_panning_clip(3, seed=5)],
        "size": [Frame(image) for image in generate_panning_clip(3, size=(96, 128))],
        "reconnect": [Frame(image, restart=t == 0) for t, image in enumerate(IMAGES[5:8])],
    }[cause]
    motions = OpticalFlow(device=device).push_batch([*map(Frame, IMAGES[:4]), *later_frames])
    assert [motion.restart for motion in motions] == [False] * 4 + [True, False, False]
    assert [motion.energy > 0 for motion in motions] == [False, True, True, True, False, True, True]
    assert not motions[4].field.any()


def test_fast_motion_is_not_a_cut(device):
    motions = OpticalFlow(device=device).push_batch([Frame(image) for image in IMAGES[::6]])
    assert not any(motion.restart for motion in motions)
