"""Motion that shows only over a long baseline counts; noise, keyframes and gain do not."""

from itertools import pairwise

import numpy as np
import pytest

from flowprofile.stream import Frame, OpticalFlow, SlidingPool, read_frames, summarize
from flowprofile.tools.synthetic.camera import SyntheticCamera

YARD = SyntheticCamera((180, 320), 25)


def draw_figure(speed, *, contrast=40, frame_count=100):
    """Yield frames of a 24×60 figure on a flat background, at `speed` pixels per frame."""
    columns = np.arange(320)
    for index in range(frame_count):
        left = 20 + speed * index
        coverage = np.clip(np.minimum(columns + 1 - left, left + 24 - columns), 0, 1)
        image = np.full((180, 320), 110, np.uint8)
        image[60:120] = np.rint(110 - contrast * coverage)
        yield Frame(image, index / 25)


def encode_scene(directory, yard, duration_s, *effects):
    path = directory / "clip.mp4"
    path.write_bytes(yard.encode(duration_s, *effects))
    return list(read_frames(path))


def get_still_flags(frames, device="cpu"):
    """Return `Summary.still` for each window of 8 frames."""
    motions = OpticalFlow(device=device).push_batch(frames)
    summaries = SlidingPool(8, 8, device=device).push_batch(frames, motions)
    return [summary.still for summary in summaries if summary]


@pytest.mark.parametrize(
    ("speed", "contrast", "first_window"), [(0.4, 40, 0), (0.1, 40, 2), (0.2, 15, 2)]
)
def test_no_window_of_a_slow_figure_is_still(device, speed, contrast, first_window):
    flags = get_still_flags(list(draw_figure(speed, contrast=contrast)), device)
    assert len(flags) == 12 and not any(flags[first_window:])


def test_motion_has_the_position_and_velocity_of_the_figure():
    motion = OpticalFlow(device="cpu").push_batch(list(draw_figure(0.2)))[-1]
    left, top, right, bottom = motion.box
    assert 32 <= left < right <= 72 and 56 <= top < bottom <= 120
    assert np.median(motion.coarse[motion.coarse.any(axis=2)], axis=0) == pytest.approx(
        (0.2, 0), abs=0.1
    )


def test_summarize_shows_a_slow_figure():
    image = summarize([frame.rgb for frame in draw_figure(0.2)], device="cpu")
    assert (image.min(), image.max()) == (0, 255)


@pytest.mark.slow
def test_a_small_slow_walker_in_noise_is_never_still(tmp_path):
    yard = SyntheticCamera((360, 640), 25, noise=6)
    frames = encode_scene(tmp_path, yard, 4, yard.create_walker(0, 4, speed=3, height=24))
    assert not any(get_still_flags(frames)[2:])


def test_windows_are_still_again_after_the_figure_stops():
    frames = list(draw_figure(0.4, frame_count=48))
    frames += [frames[-1].replace(time_s=index / 25) for index in range(48, 96)]
    flags = get_still_flags(frames)
    assert not any(flags[:6]) and all(flags[9:])


def test_a_fast_object_leaves_no_slow_motion_behind():
    images = YARD.render(5, YARD.create_walker(1, 1.6, speed=300))
    frames = [Frame(image, index / 25) for index, image in enumerate(images)]
    energies = [motion.energy for motion in OpticalFlow(device="cpu").push_batch(frames)]
    assert np.flatnonzero(energies).tolist() == list(range(25, 41))


def test_a_mask_hides_a_slow_figure():
    flow = OpticalFlow(device="cpu")
    flow.ignore([[True, False]])
    assert not any(motion.energy for motion in flow.push_batch(list(draw_figure(0.4))))


@pytest.mark.parametrize(
    "effects",
    [
        [],
        [YARD.create_light_change(1, 0.5, ramp_s=5)],
        [YARD.create_light_change(1, 1.8, ramp_s=5)],
        [YARD.create_light_change(1, 2, ramp_s=4, uniform=False)],
    ],
    ids=["noise and keyframes", "dusk", "highlights that clip", "a lamp that warms up"],
)
@pytest.mark.slow
def test_a_scene_without_motion_is_still(tmp_path, effects):
    assert all(get_still_flags(encode_scene(tmp_path, YARD, 7, *effects)))


@pytest.mark.parametrize("seed", range(3))
def test_slow_motion_and_discontinuities_do_not_depend_on_batch_sizes(seed):
    effects = (
        YARD.create_walker(0, 3, speed=4),
        YARD.create_walker(0.6, 1, speed=300),
        YARD.create_infrared_switch(1.6),
    )
    frames = [
        Frame(image, index / 25, camera=camera, damaged=camera == "b" and 55 <= index < 60)
        for index, image in enumerate(YARD.render(3, *effects))
        for camera in "ab"
    ]

    def measure_batches(boundaries):
        flow, batches = OpticalFlow(device="cpu"), pairwise([0, *boundaries, len(frames)])
        motions = [motion for batch in batches for motion in flow.push_batch(frames[slice(*batch)])]
        return [(motion.energy, motion.box, motion.discontinuity) for motion in motions]

    boundaries = np.unique(np.random.default_rng(seed).integers(1, len(frames), 25))
    actual, expected = measure_batches(boundaries), measure_batches(range(1, len(frames)))
    assert actual == expected and any(discontinuity for *_, discontinuity in expected)
