"""Repeated frames, day/night switches and decoder damage change no event."""

import numpy as np
import pytest

from flowprofile.stream import ActivityDetector, Frame, OpticalFlow, SlidingPool, read_frames
from flowprofile.stream.flow.transitions import is_same_scene
from flowprofile.tools.synthetic.camera import SyntheticCamera
from support.clips import write_clip
from support.events import assert_intervals, create_frames
from support.scenes import generate_panning_clip

CAMERA = SyntheticCamera((180, 320), 10)


def create_camera_frames(images):
    return create_frames(images, CAMERA.fps)


def analyze_frames(frames):
    """Return each frame's motion, and the completed events."""
    motions, detector = OpticalFlow(device="cpu").push_batch(frames), ActivityDetector()
    events = [event for pair in zip(frames, motions, strict=True) for event in detector.push(*pair)]
    return motions, [event for event in events + detector.finish() if event.end]


@pytest.mark.parametrize(("sensor_fps", "fps"), [(1, 15), (2, 20), (3, 25), (5, 12), (10, 30)])
def test_repeated_frames_give_the_events_of_the_unrepeated_clip(tmp_path, sensor_fps, fps):
    camera = SyntheticCamera((180, 320), sensor_fps)
    images = list(camera.render(13, camera.create_walker(3, 9, speed=80)))
    _, (expected,) = analyze_frames(create_frames(images, sensor_fps))
    repeated = (images[index * sensor_fps // fps] for index in range(13 * fps))
    path = write_clip(tmp_path / "clip.mp4", repeated, fps=fps, options={"crf": "27"})
    _, events = analyze_frames(list(read_frames(path)))
    interval = expected.start.time_s, expected.end.time_s
    assert_intervals(events, [interval], tolerance_s=max(1 / sensor_fps, 0.5))


def test_repeated_frames_add_no_cut_to_a_pan_too_fast_for_the_flow():
    images = generate_panning_clip(8, speed=70)
    expected, _ = analyze_frames(create_frames(images, 2))
    actual, _ = analyze_frames(create_frames(np.repeat(images, 10, axis=0), 20))
    assert [motion.restart for motion in actual[::10]] == [motion.restart for motion in expected]


def create_mode_switches(interval_s):
    """Return an effect that alternates between dim daylight and infrared gray levels."""
    infrared = CAMERA.create_infrared_switch(-10)
    return lambda image, time_s: infrared(image, 0) if time_s // interval_s % 2 else 0.4 * image


@pytest.mark.parametrize("interval_s", [1.1, 3, 5])
def test_a_walker_is_one_event_across_day_night_switches(interval_s):
    images = CAMERA.render(
        14, CAMERA.create_walker(4, 10, speed=80, intensity=10), create_mode_switches(interval_s)
    )
    motions, events = analyze_frames(create_camera_frames(images))
    assert not any(motion.restart for motion in motions)
    assert_intervals(events, [(4, 10)])
    assert events[0].reason == "stopped"


@pytest.mark.parametrize("level", [0, 255])
def test_blank_frames_at_a_switch_split_no_event(level):
    images = list(
        CAMERA.render(
            14, CAMERA.create_walker(4, 10, speed=80, intensity=10), create_mode_switches(3)
        )
    )
    for index in (30, 31, 60, 61, 62, 90):
        images[index] = np.full_like(images[index], level)
    motions, events = analyze_frames(create_camera_frames(images))
    assert not any(motion.restart for motion in motions)
    assert_intervals(events, [(4, 10)])


@pytest.mark.parametrize(("blank_count", "expected_index"), [(3, 13), (20, 16)])
def test_a_cut_through_blank_frames_is_a_cut(blank_count, expected_index):
    blank = blank_count * [np.full(CAMERA.size, 255, np.uint8)]
    images = [*CAMERA.render(1), *blank, *SyntheticCamera(CAMERA.size, 10, seed=1).render(1)]
    motions, _ = analyze_frames(create_camera_frames(images[:20]))
    (index,) = (index for index, motion in enumerate(motions) if motion.restart)
    assert index == pytest.approx(expected_index, abs=1)


def test_each_cut_between_still_shots_is_a_cut():
    images = [
        image
        for seed in range(4)
        for image in SyntheticCamera(CAMERA.size, 10, seed=seed).render(1.5)
    ]
    motions, _ = analyze_frames(create_camera_frames(images))
    assert [index for index, motion in enumerate(motions) if motion.restart] == [15, 30, 45]


def test_day_night_switches_in_an_empty_scene_are_still():
    motions, events = analyze_frames(
        create_camera_frames(CAMERA.render(10, create_mode_switches(3)))
    )
    assert [index for index, motion in enumerate(motions) if motion.discontinuity] == [30, 60, 90]
    assert not events and not any(motion.energy for motion in motions)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_cut_between_scenes_with_the_same_caption_is_a_cut(seed):
    images = [
        *CAMERA.render(1, CAMERA.create_clock_overlay()),
        *SyntheticCamera(CAMERA.size, 10, seed=seed).render(1, CAMERA.create_clock_overlay()),
    ]
    motions, _ = analyze_frames(create_camera_frames(images))
    assert [index for index, motion in enumerate(motions) if motion.restart] == [10]
    letterboxed = create_camera_frames(np.pad(images[9:11], ((0, 0), (12, 12), (0, 0))))
    assert not is_same_scene(*(frame.rgb for frame in letterboxed))


def damage_frames(frames, start_s, end_s, corrupt):
    """Yield `frames`, with those from `start_s` to `end_s` flagged and modified by `corrupt`."""
    for frame in frames:
        if start_s <= frame.time_s < end_s:
            rgb = frame.rgb.copy()
            corrupt(rgb)
            frame = Frame(rgb, frame.time_s, index=frame.index, damaged=True)
        yield frame


def cover_with_magenta(rgb):
    rgb[50:] = 255, 0, 255


def shift_blocks(rgb):
    rgb[16:48, 64:160] = rgb[:32, 80:176]


@pytest.mark.parametrize("corrupt", [cover_with_magenta, shift_blocks])
@pytest.mark.parametrize("damage_interval", [(1, 3), (5, 8.5), (2, 5)])
def test_damage_splits_no_event_and_is_no_top_frame(corrupt, damage_interval):
    frames = create_camera_frames(CAMERA.render(14, CAMERA.create_walker(4, 10, speed=80)))
    frames = list(damage_frames(frames, *damage_interval, corrupt))
    motions, events = analyze_frames(frames)
    is_entry_hidden = corrupt is cover_with_magenta and damage_interval == (2, 5)
    assert_intervals(events, [(5 if is_entry_hidden else 4, 10)])
    assert not any(motion.restart for motion in motions)
    assert not frames[events[0].top[0]].damaged
    assert not frames[np.argmax([motion.energy for motion in motions])].damaged
    for summary in filter(None, SlidingPool(40, 4, device="cpu").push_batch(frames, motions)):
        assert not frames[summary.top[0]].damaged


def test_a_walker_seen_only_in_damaged_frames_is_one_event_and_not_still():
    frames = create_camera_frames(CAMERA.render(14, CAMERA.create_walker(4, 10, speed=80)))
    frames = list(damage_frames(frames, 2, 13, shift_blocks))
    motions, events = analyze_frames(frames)
    assert_intervals(events, [(4, 10)])
    assert 40 <= events[0].top[0] <= 100
    summaries = SlidingPool(10, 10, device="cpu").push_batch(frames, motions)
    assert [summary.still for summary in summaries if summary][:10] == 4 * [True] + 6 * [False]


def test_artifacts_that_change_in_every_frame_start_no_event():
    rng = np.random.default_rng(0)

    def scramble_blocks(rgb):
        rgb[64:128, 96:224] = np.kron(rng.integers(0, 256, (4, 8, 1)), np.ones((16, 16, 1)))

    frames = damage_frames(create_camera_frames(CAMERA.render(10)), 3, 7, scramble_blocks)
    assert analyze_frames(list(frames))[1] == []


def test_a_cut_during_damage_shows_at_the_next_undamaged_frame():
    frames = create_camera_frames(
        [*CAMERA.render(2), *SyntheticCamera(CAMERA.size, 10, seed=1).render(2)]
    )
    motions, _ = analyze_frames(list(damage_frames(frames, 1, 3, cover_with_magenta)))
    assert [index for index, motion in enumerate(motions) if motion.restart] == [30]
