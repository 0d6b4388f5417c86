"""Counting on generated clips: what must be counted, and what must not."""

import cv2
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d

from flowprofile.stream import Frame, OnlineMKR
from flowprofile.stream.rhythm.reason import Reason
from flowprofile.tools.synthetic import scenes
from flowprofile.tools.synthetic.scenes import MACHINE_KINDS, SyntheticScene, render_machine
from flowprofile.tools.synthetic.writer import create_timed_frames, round_trip_h264
from flowprofile.tools.validation.check_rhythm import track_rhythm
from support.periodic_clips import render_shape, render_two_blobs


def collect_states(frames):
    """Run without flow. Asserts a monotonic count, and a period only at a confidence of 0.4."""
    mkr = OnlineMKR(32, device="cpu")
    states = [state for frame in frames if (state := mkr.push(frame))]
    assert np.diff([state.cycles for state in states]).min() >= 0
    for state in states:
        assert (state.period_s is None) == (state.confidence < 0.4) == (state.reason is not None)
    return states


def assert_cycle_count(frames, cycles, tolerance=0.5):
    states = collect_states(frames)
    assert states[-1].cycles == pytest.approx(cycles[-1] - cycles[0], abs=tolerance)
    return states


@pytest.mark.parametrize("kind", MACHINE_KINDS)
@pytest.mark.parametrize(
    "period", [6, 6.5, 8.3, 11.5, 47, pytest.param(400, marks=pytest.mark.slow)]
)
def test_constant_period_is_measured_and_counted(kind, period):
    cycles = np.arange(int(max(150, 3.5 * period))) / period
    states = assert_cycle_count(
        create_timed_frames(render_machine(SyntheticScene(1), kind, cycles)), cycles, 0.2
    )
    periods = [state.period_frames for state in states if state.period_s]
    assert periods == pytest.approx([period] * len(periods), rel=0.05)


@pytest.mark.parametrize(("shape", "period"), [("swing", 6.5), ("swing", 7.5), ("press", 7.5)])
def test_half_integer_period_of_sharp_shape_is_not_doubled(shape, period):
    cycles = np.arange(300) / period
    states = assert_cycle_count(create_timed_frames(render_shape(shape, cycles)), cycles)
    assert max(state.period_frames or 0 for state in states) < 1.2 * period


@pytest.mark.parametrize(
    ("shape", "period", "start"), [("swing", 50, 0), ("swing", 27, 0.27), ("bar", 25, 0.32)]
)
def test_reciprocating_period_is_not_halved(shape, period, start):
    cycles = start + np.arange(6 * period) / period
    states = assert_cycle_count(create_timed_frames(render_shape(shape, cycles)), cycles)
    assert min(state.period_frames or period for state in states) > 0.9 * period


@pytest.mark.parametrize("period", [13, 17, 25, 40, 72])
def test_slightly_different_halves_count_as_one_cycle(period):
    cycles = np.arange(14 * period) / period
    states = assert_cycle_count(create_timed_frames(render_two_blobs(cycles, 0.8)), cycles)
    periods = [state.period_frames for state in states if state.last > 4 * period]
    assert periods == pytest.approx([period] * len(periods), rel=0.05)


@pytest.mark.parametrize("period", [13, 15, 25, 41])
def test_identical_halves_count_as_two_cycles_at_odd_period(period):
    cycles = np.arange(300) / period
    assert_cycle_count(create_timed_frames(render_two_blobs(cycles, 1)), 2 * cycles)


@pytest.mark.parametrize(("period", "start"), [(6.5, 0), (6.5, 0.12), (7.5, 0.16), (7.5, 0.6)])
def test_three_frame_strokes_are_not_merged(period, start):
    states = collect_states(
        create_timed_frames(render_shape("press", start + np.arange(250) / period))
    )
    assert max(state.period_frames or 0 for state in states) < 1.3 * period
    assert states[-1].period_frames or states[-1].reason == Reason.TOO_FAST


@pytest.mark.parametrize("period", [2.5, 3, 3.5])
def test_period_under_four_frames_is_reported_as_too_fast(period):
    last = collect_states(
        create_timed_frames(render_machine(SyntheticScene(2), "orbit", np.arange(200) / period))
    )[-1]
    assert (last.cycles, last.reason) == (0, Reason.TOO_FAST)


@pytest.mark.parametrize("kind", MACHINE_KINDS)
def test_period_includes_irregular_idle_intervals(kind):
    scene = SyntheticScene(3)
    cycles = scenes.generate_stroke_phases(12, scene.rng.integers(30, 90, 12))
    states = assert_cycle_count(create_timed_frames(render_machine(scene, kind, cycles)), cycles)
    assert all(42 <= state.period_frames <= 102 for state in states[len(states) // 2 :])


@pytest.mark.slow
@pytest.mark.parametrize("kind", MACHINE_KINDS)
def test_codec_flicker_in_idle_intervals_is_ignored(kind):
    scene = SyntheticScene(19, size=(120, 160), noise=6)
    cycles = scenes.generate_stroke_phases(12, scene.rng.integers(5, 200, 9))
    assert_cycle_count(round_trip_h264(render_machine(scene, kind, cycles)), cycles)


def test_blinking_lamp_is_counted():
    scene, cycles = SyntheticScene(4), np.arange(400) / 40
    images = (
        cv2.circle(scene.background.copy(), (40, 40), 5, 255 * int(t % 1 < 0.3), -1) for t in cycles
    )
    states = assert_cycle_count(create_timed_frames(map(scene.add_noise, images)), cycles, 1)
    assert states[-1].period_frames == pytest.approx(40, rel=0.02)


def test_stop_is_reported_and_later_single_strokes_are_counted():
    cycles = np.r_[
        np.arange(200) / 20, 10 + scenes.generate_stroke_phases(20, [400, 400]), np.full(50, 12)
    ]
    states = assert_cycle_count(
        create_timed_frames(render_machine(SyntheticScene(5), "piston", cycles)), cycles, 0.2
    )
    assert {state.reason for state in states if 220 <= state.last < 600} == {Reason.STOPPED}


@pytest.mark.parametrize("kind", MACHINE_KINDS)
@pytest.mark.parametrize("frame_fields", ["index and time", "time", "index"])
def test_count_continues_through_lost_frames(kind, frame_fields):
    received = np.random.default_rng(6).random(700) > 0.2
    received[300:370] = received[500:517] = False
    indices = np.flatnonzero(received)
    mkr = OnlineMKR(32, device="cpu")
    for index, image in zip(
        indices, render_machine(SyntheticScene(6), kind, indices / 16), strict=True
    ):
        time_s = index / 25 if "time" in frame_fields else None
        last = mkr.push(Frame(image, time_s, index=index if "index" in frame_fields else None))
    assert last.cycles == pytest.approx(np.ptp(indices) / 16, abs=0.3)


@pytest.mark.parametrize("loss_interval", [20, 50])
def test_regular_bursts_of_lost_frames_do_not_alias_the_period(loss_interval):
    indices = np.flatnonzero(np.arange(400) % loss_interval < 0.6 * loss_interval)
    cycles = indices / 16.2
    states = assert_cycle_count(
        create_timed_frames(render_machine(SyntheticScene(3), "wheel", cycles), indices), cycles
    )
    assert states[-1].period_frames == pytest.approx(16.2, rel=0.03)


def test_long_gap_is_not_counted():
    indices = np.r_[0:200, 5000:5200]
    states = collect_states(
        create_timed_frames(render_machine(SyntheticScene(7), "orbit", indices / 20), indices)
    )
    assert states[-1].cycles == pytest.approx(2 * 199 / 20, abs=0.3)


@pytest.mark.parametrize("kind", MACHINE_KINDS)
def test_period_in_seconds_is_stable_across_frame_rate_change(kind):
    indices = np.r_[0:300, 300:1000:5, 1000:1300]
    images = render_machine(SyntheticScene(8), kind, indices / 43)
    frames = (Frame(image, index / 25) for image, index in zip(images, indices, strict=True))
    states = assert_cycle_count(frames, indices / 43, 0.2)[150:]
    assert [state.period_s for state in states] == pytest.approx([43 / 25] * len(states), rel=0.05)


@pytest.mark.parametrize("fault", ["jitter", "repeated", "backwards", "missing"])
def test_bad_timestamps_do_not_change_the_count(fault):
    rng, cycles, times = np.random.default_rng(9), np.arange(500) / 17, np.arange(500) / 25
    times = {
        "jitter": np.maximum.accumulate(times + rng.exponential(0.02, 500)),
        "repeated": np.where(np.arange(500) % 50 == 9, times - 0.04, times),
        "backwards": times - 100 * (times > 9),
        "missing": np.where(rng.random(500) < 0.1, np.nan, times),
    }[fault]
    assert_cycle_count(
        map(Frame, render_machine(SyntheticScene(9), "pendulum", cycles), times, strict=True),
        cycles,
    )


def test_count_is_robust_to_illumination_changes():
    scene, cycles = SyntheticScene(10), np.arange(500) / 19
    gains = (0.8 + 0.2 * np.sin(np.arange(500) / 40)) * np.where(cycles > 15, 0.7, 1)
    images = render_machine(scene, "piston", cycles, amplitude=0.1)
    assert_cycle_count(
        create_timed_frames(image * gain / 255 for image, gain in zip(images, gains, strict=True)),
        cycles,
    )


@pytest.mark.parametrize("kind", MACHINE_KINDS)
def test_count_is_robust_to_occlusion(kind):
    scene, cycles = SyntheticScene(11), np.arange(600) / 21
    positions = np.column_stack([(np.arange(600) + 90) % 270 / 60 - 0.1, np.full(600, 0.5)])
    images = scenes.overlay_moving_disc(
        scene, render_machine(scene, kind, cycles, amplitude=0.15), positions
    )
    assert_cycle_count(create_timed_frames(images), cycles, 1)


def test_unflagged_cut_ends_previous_rhythm():
    cycles = np.arange(300) / 20
    images = [
        *render_machine(SyntheticScene(12), "wheel", cycles),
        *render_machine(SyntheticScene(13), "orbit", cycles * 20 / 33),
    ]
    states = assert_cycle_count(create_timed_frames(images), [0, 299 / 20 + 299 / 33], 1)
    periods = [state.period_frames for state in states if state.last > 330 and state.period_s]
    assert periods == pytest.approx([33] * len(periods), rel=0.05)


@pytest.mark.slow
def test_steps_of_walker_crossing_the_image_are_counted():
    cycles = np.arange(120) / 14
    images = scenes.render_walker(SyntheticScene(14, size=(360, 640)), cycles, height_fraction=0.35)
    *_, last = track_rhythm(round_trip_h264(images))
    assert last.cycles == pytest.approx(cycles[-1], abs=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("count", [90, 300])
def test_translating_rigid_figure_has_no_rhythm(count):
    images = scenes.render_walker(
        SyntheticScene(15, size=(360, 640)), np.full(count, 0.3), height_fraction=0.3
    )
    assert collect_states(create_timed_frames(images))[-1].cycles == 0


@pytest.mark.slow
@pytest.mark.parametrize("smoothness", [3, 15])
def test_random_2d_motion_has_no_rhythm(smoothness):
    scene = SyntheticScene(16)
    empty = (scene.add_noise(scene.background) for _ in range(1500))
    images = scenes.overlay_moving_disc(
        scene, empty, 0.5 + 0.15 * scene.generate_smooth_path(1500, smoothness)
    )
    assert collect_states(create_timed_frames(images))[-1].cycles == 0


@pytest.mark.parametrize(("seed", "count", "smoothness"), [(1, 900, 5), (158, 800, 8)])
def test_random_1d_motion_has_no_rhythm(seed, count, smoothness):
    path = gaussian_filter1d(np.random.default_rng(seed).normal(size=count), smoothness)
    cycles = np.arcsin(np.tanh(path / path.std() / 2)) / 2 / np.pi
    assert collect_states(create_timed_frames(render_shape("swing", cycles)))[-1].cycles == 0


@pytest.mark.parametrize("repeat_count", [2, 6])
def test_pan_with_duplicated_frames_has_no_rhythm(repeat_count):
    panorama = SyntheticScene(17).create_texture((72, 900), 110, 40)
    images = (panorama[:, x : x + 128] for x in np.arange(600) // repeat_count * repeat_count)
    assert collect_states(create_timed_frames(images))[-1].cycles == 0


@pytest.mark.slow
@pytest.mark.parametrize("quality", [23, 38])
def test_keyframes_are_not_counted(quality):
    scene = SyntheticScene(18, size=(180, 320), noise=8)
    images = (scene.add_noise(scene.background) for _ in range(400))
    assert collect_states(round_trip_h264(images, crf=quality))[-1].cycles == 0
