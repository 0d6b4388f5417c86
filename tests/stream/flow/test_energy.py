"""The energy counts real motion, and nothing else."""

from functools import cache

import cv2
import numpy as np
import pytest

from flowprofile.stream import Frame, OpticalFlow, SlidingPool, read_frames
from flowprofile.stream.compute import kernel
from support.clips import write_clip
from support.scenes import generate_panning_clip, generate_texture, round_to_uint8

KEYFRAMES = slice(25, None, 25)


def render_scene(kind, index):
    image = get_background().copy()
    if kind == "dimmed":
        image *= np.clip(1.3 - 0.01 * index, 0.4, 1)
    elif kind == "switched off":
        image *= 1 if index < 40 else np.linspace(0.3, 0.6, 640, dtype=np.float32)
    elif kind == "object":
        image[170:186, 100 + 2 * index : 116 + 2 * index] = 215
    return image


@cache
def get_background():
    return generate_texture(360, 640, contrast=25) - 20


@pytest.fixture(scope="module", params=[(3, 23), (8, 30)], ids=["good", "noisy"])
def record_scene(request, tmp_path_factory):
    """A function that returns a scene's frames after sensor noise and H.264 compression."""
    noise_sigma, crf = request.param
    noise_image = np.random.default_rng(1).normal(0, noise_sigma, (460, 740)).astype(np.float32)
    offsets = np.random.default_rng(2).integers(0, 100, (104, 2))

    @cache
    def encode_and_decode(kind):
        images = (
            round_to_uint8(render_scene(kind, index) + noise_image[y : y + 360, x : x + 640])
            for index, (y, x) in enumerate(offsets)
        )
        path = tmp_path_factory.mktemp("scene") / "clip.mp4"
        options = {"crf": str(crf), "sc_threshold": "0"}
        return list(read_frames(write_clip(path, images, keyframe_every=25, options=options)))

    return encode_and_decode


def get_still_flags(frames, motions, device):
    pool = SlidingPool(window=8, stride=8, device=device)
    return [summary.still for summary in pool.push_batch(frames, motions) if summary]


@pytest.mark.parametrize("kind", ["quiet", "dimmed", "switched off"])
@pytest.mark.slow
def test_noise_keyframes_and_illumination_have_zero_energy(device, record_scene, kind):
    frames = record_scene(kind)
    motions = OpticalFlow(device=device).push_batch(frames)
    assert {(motion.energy, motion.moving, motion.box, motion.restart) for motion in motions} == {
        (0, 0, None, False)
    }
    assert get_still_flags(frames, motions, device) == [True] * 13


@pytest.mark.parametrize("preset", ["fast", "balanced", "fine"])
@pytest.mark.slow
def test_a_small_object_is_never_still_and_keyframes_raise_no_peak(device, record_scene, preset):
    frames = record_scene("object")
    motions = OpticalFlow(preset, device=device).push_batch(frames)
    assert get_still_flags(frames, motions, device) == [False] * 13
    energies = np.array([motion.energy for motion in motions])
    inter_energies = np.delete(energies, KEYFRAMES)[1:]
    assert energies[KEYFRAMES].max() <= inter_energies.max()
    assert energies[KEYFRAMES].mean() < 1.4 * inter_energies.mean()
    assert 1 / 3 < np.median(inter_energies) / (16 * 16 * 2**2) < 3  # it is counted in whole cells
    for index, motion in enumerate(motions[1:], 1):
        left, top, right, bottom = motion.box
        assert 84 + 2 * index <= left < right <= 132 + 2 * index
        assert 154 <= top < bottom <= 202


@pytest.mark.parametrize("preset", ["fast", "balanced", "fine"])
def test_energy_of_a_global_shift_is_the_sum_of_squares(device, preset):
    frames = [Frame(image) for image in generate_panning_clip(4, size=(240, 320), speed=5)]
    first, *remaining = OpticalFlow(preset, device=device).push_batch(frames)
    assert (first.energy, first.restart) == (0, False)
    for motion in remaining:
        assert motion.energy == pytest.approx(240 * 320 * 5**2, rel=0.1)
        assert motion.moving > 0.85


@pytest.mark.parametrize("speed", [1.0, 1.5])
def test_a_slow_pan_is_motion(device, speed):
    shifts = (np.float32([[1, 0, speed * index], [0, 1, 0]]) for index in range(8))
    frames = [
        Frame(round_to_uint8(cv2.warpAffine(get_background(), shift, (640, 360))[:, 16:]))
        for shift in shifts
    ]
    for motion in OpticalFlow(device=device).push_batch(frames)[1:]:
        assert 0.5 < motion.energy / (360 * 624 * speed**2) < 1.5


def test_masked_pixels_add_no_energy(device):
    frames = [Frame(round_to_uint8(render_scene("object", index))) for index in range(6)]
    flow = OpticalFlow(device=device)
    flow.ignore([[True, False]])
    assert [motion.energy for motion in flow.push_batch(frames[:3])] == [0, 0, 0]
    flow.ignore([[False, True]])
    assert all(motion.energy > 0 for motion in flow.push_batch(frames[3:]))


@kernel
def mark_all_rows_active(b: int, y: int, x: int, active_rows, change_mask, level_shift: int):
    active_rows[b, y] = 1.0


@pytest.mark.parametrize("preset", ["fast", "balanced", "fine"])
def test_skipping_inactive_rows_does_not_affect_the_result(device, preset, monkeypatch):
    frames = []
    for index in range(40):  # from the top edge to the bottom one
        image = get_background()[:124, :150].copy()
        image[3 * index : 3 * index + 12, 20 + 2 * index : 36 + 2 * index] = 215
        frames.append(Frame(round_to_uint8(image)))
    actual = OpticalFlow(preset, device=device).push_batch(frames)[1:]
    monkeypatch.setattr("flowprofile.stream.flow.energy.mark_active_rows", mark_all_rows_active)
    expected = OpticalFlow(preset, device=device).push_batch(frames)[1:]
    for motion, expected_motion in zip(actual, expected, strict=True):
        assert motion.energy == expected_motion.energy > 0
        assert np.array_equal(motion.coarse, expected_motion.coarse)
