"""Which frames a sliding window holds, and that batching changes nothing."""

import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowprofile.stream import Frame, Motion, SlidingPool
from flowprofile.stream.batching import get_rgb_batch
from flowprofile.stream.compute.cpu import CpuDevice
from flowprofile.stream.errors import InputError
from flowprofile.stream.pooling.recipe import check_pooling
from support.pooling import (
    METHODS,
    assert_equals_rounded,
    collect_summaries,
    compute_reference_image,
    generate_noise_clip,
)


def generate_mixed_stream(seed, frame_count=260):
    """Interleave three cameras at random, with gaps, restarts, zero energies and size changes."""
    rng = np.random.default_rng(seed)
    sizes, times_s = dict.fromkeys("abc", (5, 4)), dict.fromkeys("abc", 0.0)
    frames, motions = [], []
    for index, camera in enumerate(rng.choice(list("aaabbc"), frame_count).tolist()):
        if rng.random() < 0.01:
            sizes[camera] = (int(rng.integers(4, 7)), 4)
        times_s[camera] += rng.choice([0.04, 0.3, 3], p=[0.9, 0.08, 0.02])
        pixels = rng.integers(0, 256, (*sizes[camera], 3), np.uint8)
        restart = rng.random() < 0.01
        frames.append(Frame(pixels, times_s[camera], index=index, camera=camera, restart=restart))
        energy = 0 if index // 50 == 2 else rng.integers(0, 4)
        motions.append(Motion(energy, restart=rng.random() < 0.01))
    return frames, motions


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("durations", [(9, 3), ("0.6s", "0.2s"), ("0.5s", 4), (10, "0.15s")])
@pytest.mark.parametrize("stacked", [True, False])
def test_any_batching_of_many_cameras_gives_the_formula(
    device, method, durations, stacked, monkeypatch
):
    if not stacked:  # as large frames are
        monkeypatch.setattr(device, "batch_pixels", 1)
    frames, motions = generate_mixed_stream(seed=len(method))
    r = 1 + (durations[0] == 9)
    single, batched = (SlidingPool(*durations, method=method, r=r, device=device) for _ in range(2))
    expected = [single.push(*pair) for pair in zip(frames, motions, strict=True)]
    actual = batched.push_batch(frames[:7], motions[:7]) + batched.push_batch(
        frames[7:], motions[7:]
    )
    assert [summary and summary.indices.tolist() for summary in actual] == [
        summary and summary.indices.tolist() for summary in expected
    ]
    assert sum(map(bool, actual)) > 40
    for summary, expected_summary in zip(filter(None, actual), filter(None, expected), strict=True):
        assert len({frames[index].camera for index in summary.indices}) == 1
        assert not any(
            frames[index].restart or motions[index].restart for index in summary.indices[1:]
        )
        assert summary.time_s == frames[summary.last].time_s
        arrays, energies = (
            [frames[index].rgb for index in summary.indices],
            [motions[index].energy for index in summary.indices],
        )
        assert_equals_rounded(summary.image, compute_reference_image(arrays, energies, method, r))
        assert_equals_rounded(
            expected_summary.image, compute_reference_image(arrays, energies, method, r)
        )


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=60),
    st.integers(1, 20),
    st.integers(1, 6),
    st.integers(1, 6),
)
def test_no_possible_top_frame_is_dropped(steps, window, stride, r):
    arrays, _ = generate_noise_clip(len(steps), size=(2, 2))
    energies = np.array([energy for energy, _ in steps])
    pool = SlidingPool(window, stride, r=r, device="cpu")
    for array, (energy, flush) in zip(arrays, steps, strict=True):
        if summary := pool.push(Frame(array), Motion(energy)) or (flush and pool.flush()):
            assert (
                summary.top
                == summary.indices[
                    np.argsort(-energies[summary.indices], kind="stable")[:r]
                ].tolist()
            )
            assert_equals_rounded(
                summary.image,
                compute_reference_image(arrays[summary.indices], energies[summary.indices], r=r),
            )


@pytest.mark.parametrize("stride", ["0.4s", 2])
def test_window_in_seconds_keeps_its_duration_when_the_frame_rate_changes(stride):
    times_s = np.cumsum([0] + [0.04] * 250 + [0.2] * 50 + [0.04] * 249)
    arrays, energies = generate_noise_clip(len(times_s), size=(2, 2))
    summaries = collect_summaries(SlidingPool("2s", stride), arrays, energies, times_s)
    for summary in summaries:
        if summary.time_s > 2:
            assert 1.79 < summary.time_s - times_s[summary.first] < 2.21
    assert {len(summary.profile) for summary in summaries if 4 < summary.time_s < 9} == {50}
    assert {len(summary.profile) for summary in summaries if 14 < summary.time_s < 19} == {10}
    assert len(summaries) == (75 if stride == "0.4s" else 275)


def test_dropped_frames_lose_no_stride_and_leave_no_stale_frame():
    times_s = [index / 10 for index in [*range(15), *range(600, 620)]]
    arrays, energies = generate_noise_clip(len(times_s), size=(2, 2))
    summaries = collect_summaries(SlidingPool("2s", "1s"), arrays, energies, times_s)
    assert [(summary.first, summary.last) for summary in summaries] == [
        (0, 9),
        (0, 14),
        (15, 24),
        (15, 34),
    ]


def test_strides_count_pushed_frames_and_summaries_keep_their_indices():
    pool, pixels = SlidingPool(4, 2), np.zeros((2, 2), np.uint8)
    actual = [
        pool.push(Frame(pixels, index=index), Motion(index == 9))
        for index in (0, 5, 9, 10, None, 30)
    ]
    assert [bool(summary) for summary in actual] == [False, True] * 3
    assert (actual[-1].indices.tolist(), actual[-1].top) == ([9, 10, 11, 30], [9])


def test_restart_resets_the_window_but_not_the_frame_index():
    pool, frame = SlidingPool(8, 2), Frame(np.zeros((2, 2), np.uint8))
    actual = [pool.push(frame, Motion(restart=index == 3)) for index in range(6)]
    assert [(summary.first, summary.last) for summary in actual if summary] == [(0, 1), (3, 4)]
    assert pool.flush().last == 5
    assert pool.flush() is None
    assert pool.flush("never seen") is None


def test_pool_retains_no_frame_or_batch(device):
    pool = SlidingPool(8, 4, r=8, device=device)
    frames = [
        Frame(array, camera=str(index)) for index, array in enumerate(generate_noise_clip(3)[0])
    ]
    batch = weakref.ref(get_rgb_batch(frames, device))
    pool.push_batch(frames, [Motion(1)] * 3)
    del frames
    assert batch() is None


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_memory_is_constant_while_cameras_are_added_and_removed(method):
    pool, rng = SlidingPool(8, 4, method=method, r=2, device="cpu"), np.random.default_rng(0)

    def cycle_cameras(start):
        for camera_number in range(start, start + 30):
            frame = Frame(
                np.zeros((40 + camera_number % 3 // 2 * camera_number, 40), np.uint8),
                camera=str(camera_number),
            )
            persistent_frame = Frame(np.zeros((40, 40), np.uint8), camera="steady")
            motions = [
                Motion(rng.random() * (camera_number % 4), restart=index == 21)
                for index in range(30)
            ]
            pool.push_batch([frame, persistent_frame] * 15, motions)
            pool.forget(frame.camera)
        gc.collect()
        sys._clear_internal_caches()  # they hold thousands of attribute names that NumPy makes
        return tracemalloc.get_traced_memory()[0]

    cycle_cameras(0)
    tracemalloc.start()
    try:
        before, after = cycle_cameras(30), cycle_cameras(60)
    finally:
        tracemalloc.stop()
    assert before < 100_000
    assert after - before < 10_000


@pytest.mark.slow
def test_a_long_window_keeps_one_sum_and_one_frame_a_stride():
    frame, pool = Frame(np.zeros((36, 64), np.uint8)), SlidingPool(15_000, 250, device="cpu")
    warmup_pool = SlidingPool(15_000, 250, device="cpu")
    warmup_pool.push_batch([frame] * 500, [Motion(1)] * 500)
    tracemalloc.start()
    try:
        for index in range(16_000):
            pool.push(frame, Motion(1e6 - index))  # each stride's best frame stays a candidate
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 61 * 3 * frame.rgb.nbytes + 700_000


class LaunchCountingDevice(CpuDevice):
    max_batch, launch_count = 128, 0

    def launch(self, *arguments):
        self.launch_count += 1
        super().launch(*arguments)


@pytest.mark.parametrize(("energy", "launch_count"), [(1, 8 + 1 + 3), (0, 8)])
def test_cameras_share_launches_and_still_windows_need_none(energy, launch_count):
    device = LaunchCountingDevice()
    pool = SlidingPool(device=device)
    frames = [Frame(np.zeros((2, 2), np.uint8), camera=str(index)) for index in range(64)]
    for _ in range(8):
        summaries = pool.push_batch(frames, [Motion(energy)] * 64)
    assert all(summaries)
    assert device.launch_count == launch_count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 1001, "method": "exact"}, "at most 1000 frames"),
        ({"window": 10**9}, "1,000,000 frames"),
        ({"method": "median"}, "one of fpi, weighted"),
        ({"r": 0}, "r must be a whole number"),
        ({"r": 1.5}, "r must be a whole number"),
        ({"ridge": -1}, "ridge"),
        ({"window": "2.5"}, "window is"),
    ],
)
def test_constructor_rejects_invalid_settings(options, message):
    with pytest.raises(InputError, match=message):
        SlidingPool(**options)


def test_memory_limit_applies_in_check_pooling_and_at_the_first_frame():
    check_pooling(15_000, 250, size=(360, 640))
    with pytest.raises(InputError, match=r"3\.89 GB or more .* 640x360, over the limit of 2 GB"):
        check_pooling(15_000, 8, size=(360, 640))
    with pytest.raises(InputError, match="limit of 2 GB"):
        SlidingPool(15_000, 8).push(Frame(np.zeros((360, 640), np.uint8)), Motion())


def test_window_in_seconds_is_rejected_once_the_frame_rate_is_known():
    pool, pixels = SlidingPool("60s", "1s", method="exact"), np.zeros((2, 2), np.uint8)
    for index in range(26):
        pool.push(Frame(pixels, index / 25), Motion())
    with pytest.raises(InputError, match="at most 1000 frames"):
        pool.push(Frame(pixels, 26 / 25), Motion())
    slow_frames = [Frame(pixels, index / 5, camera="slow") for index in range(400)]
    assert len(pool.push_batch(slow_frames, [Motion()] * 400)[-1].profile) == 300


def test_invalid_frame_does_not_affect_other_cameras():
    (arrays, energies), pool = generate_noise_clip(3), SlidingPool("1s", 3, method="mean")
    with pytest.raises(InputError, match="time_s"):
        pool.push_batch([Frame(arrays[0], 0), Frame(arrays[1], camera="bad")], [Motion()] * 2)
    (summary,) = collect_summaries(pool, arrays[1:], energies[1:], [0.1, 0.2])
    assert_equals_rounded(summary.image, arrays.mean(axis=0))
