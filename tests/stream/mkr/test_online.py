"""`OnlineMKR` through its public interface: states, batches, restarts, masks and the embedding."""

import dataclasses
import math
from itertools import pairwise

import numpy as np
import pytest

from flowprofile.stream import Frame, Motion, OnlineMKR
from flowprofile.stream.errors import InputError
from flowprofile.stream.mkr import sliding_window
from flowprofile.stream.rhythm.reason import Reason
from flowprofile.tools.synthetic.scenes import SyntheticScene, render_machine, render_walker
from flowprofile.tools.synthetic.writer import create_timed_frames
from flowprofile.tools.validation.metrics import compute_helix_scores, is_helix


def render_cycles(count, period=20.0, *, seed=0, kind="orbit", **scene_options):
    return list(
        render_machine(SyntheticScene(seed, **scene_options), kind, np.arange(count) / period)
    )


def push_frames(frames, mkr=None):
    mkr = mkr or OnlineMKR(device="cpu")
    return [mkr.push(frame) for frame in frames]


def snapshot_state(state):
    return state and (dataclasses.replace(state), state.embedding.tobytes())


@pytest.mark.parametrize("window", [31, 2049, 0, -1, 64.0, "256", None])
def test_invalid_window_is_rejected(window):
    with pytest.raises(InputError, match="from 32 to 2048 frames"):
        OnlineMKR(window)


@pytest.mark.parametrize("window", [32, 100, 256])
def test_states_start_at_the_32nd_frame_and_cover_the_window(window):
    states = push_frames(
        (Frame(image) for image in render_cycles(300)), OnlineMKR(window, device="cpu")
    )
    assert states[:31] == [None] * 31
    for index, state in enumerate(states[31:], 31):
        assert (state.first, state.last) == (max(index + 1 - window, 0), index)
        assert state.embedding.shape == (min(index + 1, window), 3)
        assert np.isfinite(state.embedding).all()
    assert states[-1].cycles == pytest.approx(299 / 20, abs=0.1)


def test_periodic_motion_gives_helix_and_rhythm(device):
    states = push_frames(create_timed_frames(render_cycles(400, 23.4)), OnlineMKR(device=device))
    phase = math.tau * np.arange(400) / 23.4
    for state in states[255::9]:
        assert is_helix(state.embedding, phase[state.first : state.last + 1])
        assert 0.5 < state.xi_t < 1
        assert state.period_s == pytest.approx(23.4 / 25, rel=0.02)
        assert state.cycles == pytest.approx(state.last / 23.4, abs=0.1)
        assert (state.reason, state.confidence > 0.9) == (None, True)
    offsets = np.exp(1j * ([state.phase for state in states[100:]] - phase[100:]))
    assert abs(offsets.mean()) > 0.99


def test_walker_crossing_the_image_gives_helix():
    cycles = np.arange(150) / 15
    for state in push_frames(
        create_timed_frames(render_walker(SyntheticScene(0, size=(180, 320)), cycles))
    )[100::7]:
        assert min(compute_helix_scores(state.embedding, math.tau * cycles[: state.last + 1])) > 0.8


def test_axes_are_stable_between_solves():
    states = push_frames(create_timed_frames(render_cycles(500, 61)))[256:]
    for previous, current in pairwise(states):
        assert np.median(np.abs(current.embedding[:-1] - previous.embedding[1:])) < 0.25


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (48, 64), (360, 640)])
@pytest.mark.parametrize("gray_level", [0, 255])
def test_identical_frames_give_finite_values(size, gray_level, device):
    last = push_frames(
        create_timed_frames([np.full(size, gray_level, np.uint8)] * 70), OnlineMKR(device=device)
    )[-1]
    assert not last.embedding.any()
    assert (last.xi_t, last.cycles, last.confidence) == (0.5, 0, 0)
    assert (last.period_s, last.phase, last.novelty, last.reason) == (
        None,
        None,
        None,
        Reason.STILL,
    )


@pytest.mark.parametrize("size", [(1, 1), (1, 7), (3, 2), (20, 30)])
def test_random_frames_give_finite_values_and_no_cycles(size):
    images = np.random.default_rng(0).integers(0, 256, (500, *size), np.uint8)
    for state in push_frames(create_timed_frames(images))[31:]:
        assert np.isfinite([*state.embedding.ravel(), state.xi_t, state.confidence]).all()
        assert (state.cycles, state.period_s) == (0, None)


def test_results_do_not_depend_on_batching(device):
    clips = {
        "a": render_cycles(150, 13),
        "b": render_cycles(150, 21, seed=1),
        "c": render_cycles(150, size=(40, 40)),
    }
    clips["b"][90:] = render_cycles(60, 9, size=(40, 40))
    frames = [
        Frame(clip[i], i / 25, camera=name, restart=(name, i) == ("a", 70))
        for start in range(0, 150, 10)
        for name, clip in clips.items()
        for i in range(start, start + 10)
    ]
    expected = push_frames(frames, OnlineMKR(64, device="cpu"))
    actual = OnlineMKR(64, device=device).push_batch(frames)
    assert [*map(snapshot_state, actual)] == [*map(snapshot_state, expected)]


def test_lazy_embedding_is_independent_of_access_time():
    frames, mkr = list(create_timed_frames(render_cycles(330))), OnlineMKR(device="cpu")
    expected = [snapshot_state(mkr.push(frame)) for frame in frames]
    assert [*map(snapshot_state, reversed(push_frames(frames)))] == expected[::-1]


def test_solves_are_staggered_across_cameras(monkeypatch):
    mkr, solves, solve = OnlineMKR(device="cpu"), [], sliding_window.solve_mkr
    monkeypatch.setattr(
        sliding_window, "solve_mkr", lambda *a, **k: solves.append(index) or solve(*a, **k)
    )
    for index, image in enumerate(render_cycles(300, 70)):  # noqa: B007 - the lambda reads it
        mkr.push_batch([Frame(image, camera=f"cam{number}") for number in range(8)])
    assert np.bincount([index for index in solves if index > 200]).max() <= 2


@pytest.mark.parametrize("cause", ["frame", "motion", "size"])
def test_restart_clears_window_and_retains_count(cause):
    mkr, size = OnlineMKR(device="cpu"), (60, 60) if cause == "size" else (72, 128)
    push_frames(create_timed_frames(render_cycles(200)), mkr)
    states = []
    for i, image in enumerate(render_cycles(200, 31, seed=1, size=size)):
        frame = Frame(image, 8 + i / 25, restart=cause == "frame" and i == 0)
        states.append(mkr.push(frame, Motion(1, restart=cause == "motion" and i == 0)))
    assert states[:31] == [None] * 31
    assert (states[31].first, states[31].period_s) == (200, None)
    assert states[31].cycles == pytest.approx(199 / 20, abs=0.1)
    assert states[-1].cycles == pytest.approx(199 / 20 + 199 / 31, abs=0.2)


def test_forget_resets_camera_state():
    mkr, frames = (
        OnlineMKR(device="cpu"),
        [Frame(image, camera="a") for image in render_cycles(100)],
    )
    first = push_frames(frames, mkr)
    mkr.forget("a")
    mkr.forget("unknown camera")
    assert [*map(snapshot_state, push_frames(frames, mkr))] == [*map(snapshot_state, first)]


def test_period_is_only_in_frames_without_timestamps():
    last = push_frames(Frame(image) for image in render_cycles(150))[-1]
    assert (last.period_s, last.reason) == (None, Reason.UNTIMED)
    assert last.period_frames == pytest.approx(20, rel=0.02)


@pytest.mark.parametrize(("mask", "period"), [([[1, 0]], 14), ([[0, 1]], 37)])
def test_confine_selects_one_of_two_machines(mask, period, device):
    images = np.concatenate(
        [render_cycles(250, 14), render_cycles(250, 37, seed=1, kind="piston")], axis=2
    )
    mkr = OnlineMKR(device=device)
    states = []
    for frame in create_timed_frames(images):
        mkr.confine("", mask)  # an unchanged mask does not restart the window
        states.append(mkr.push(frame))
    assert states[-1].period_frames == pytest.approx(period, rel=0.02)
    mkr.confine("", None)
    assert mkr.push(Frame(images[0])) is None


@pytest.mark.parametrize(
    "mask", [np.zeros((4, 4)), np.ones(4), np.ones((4, 4, 3)), np.ones((0, 4))]
)
def test_empty_or_non_2d_mask_is_rejected(mask):
    with pytest.raises(InputError, match="mask"):
        OnlineMKR(device="cpu").confine("a", mask)


def test_mismatched_motion_count_is_rejected():
    with pytest.raises(InputError, match="as many motions"):
        OnlineMKR(device="cpu").push_batch([Frame(np.zeros((4, 4)))], [])


@pytest.mark.parametrize("period", [18.3, 300])
def test_novelty_is_high_only_for_anomalous_frames(period):
    start = int(max(300, 4 * period))
    images = render_cycles(start + 60, period, kind="wheel")
    for image in images[start : start + 6]:
        image[20:52, 10:118] = 255
    novelty = [state.novelty for state in push_frames(create_timed_frames(images))[start - 60 :]]
    assert max(novelty[:60] + novelty[80:]) < 1.5
    assert min(novelty[60:66]) > 3
