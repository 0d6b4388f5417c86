import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowprofile.stream.errors import InputError
from flowprofile.stream.timing import (
    Duration,
    FrameStepClock,
    IntervalEstimator,
    RateLimiter,
    StreamClock,
    StrideCounter,
    TimestampNormalizer,
    parse_duration,
    parse_seconds,
)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (64, Duration(64)),
        (np.int64(8), Duration(8)),
        (" 64 ", Duration(64)),
        ("2.5s", Duration(2.5, timed=True)),
        (".5 S", Duration(0.5, timed=True)),
        ("0.00001s", Duration(1e-5, timed=True)),
        ("3600s", Duration(3600, timed=True)),
    ],
)
def test_duration_round_trips_through_text(value, expected):
    assert parse_duration(value) == expected
    assert parse_duration(str(expected)) == expected


@pytest.mark.parametrize(
    "value", [0, -8, "0s", "-1s", 2.5, "2.5", "2,5s", "5m", "infs", True, None]
)
def test_error_names_invalid_duration(value):
    with pytest.raises(InputError, match=r"stride is a whole number of frames.*'2\.5s'"):
        parse_duration(value, "stride")


def find_stride_ends(stride, times):
    counter = StrideCounter(stride)
    return [i for i, time_s in enumerate(times) if counter.count_frame(time_s)]


def test_stride_in_frames_needs_no_timestamps():
    assert find_stride_ends(3, [None] * 10) == [2, 5, 8]


@pytest.mark.parametrize("start_s", [0, -3.3, 1.8e9])
def test_stride_in_seconds_matches_equal_stride_in_frames(start_s):
    rounded = start_s + np.round(np.arange(3000) / 30, 3)
    assert find_stride_ends("0.5s", rounded) == find_stride_ends(15, rounded)


def test_strides_do_not_drift_or_double_under_jitter():
    times = np.arange(25_000) / 25 + np.random.default_rng(0).uniform(-0.015, 0.015, 25_000)
    ends = times[find_stride_ends("0.3s", times)] - times[0]
    assert len(ends) == 3333
    assert np.abs(ends - 0.3 * np.arange(1, 3334)).max() < 0.1


def test_every_frame_ends_a_stride_shorter_than_the_interval():
    assert find_stride_ends("0.1s", range(5)) == [1, 2, 3, 4]


def test_gap_gives_one_overdue_result():
    counter = StrideCounter("1s")
    assert not any(counter.count_frame(i / 10) for i in range(5))
    assert counter.count_frame(60.0)
    assert (counter.is_overdue, counter.stride_index, counter.is_incomplete) == (True, 60, True)
    assert not counter.count_frame(60.1)
    assert not counter.is_overdue


@pytest.mark.parametrize(
    "times",
    [
        [5, 6, 7, None, None, 10, 11],
        [5, 6, 7, 7, 9, 10, 11],
        [5, 6, 7, -100, -99, -98, -97],
        [5, 6, 7, 7, 7, 7, 7],
    ],
)
def test_invalid_timestamp_advances_clock_by_nominal_interval(times):
    clock = StreamClock()
    assert [clock.advance(time_s) for time_s in times] == list(range(7))


def test_stride_in_seconds_requires_timestamps():
    with pytest.raises(InputError, match="time_s"):
        StrideCounter("1s").count_frame(None)


def normalize_timestamps(timestamps, *, keep_pauses=True):
    normalizer = TimestampNormalizer()
    normalizer.start_sequence(interval_s=0.1, keep_pauses=keep_pauses)
    results = [normalizer.normalize_timestamp(timestamp) for timestamp in timestamps]
    return [time_s for time_s, _ in results], [
        i for i, (_, restart) in enumerate(results) if restart
    ]


@pytest.mark.parametrize(
    ("timestamps", "times", "restart_indices"),
    [
        ([10, 10.1, 10.5], [0, 0.1, 0.5], []),
        ([-0.2, -0.1, 0, 0.1], [0, 0.1, 0.2, 0.3], []),
        ([None, None, None], [0, 0.1, 0.2], []),
        ([None, 5, None, 5.2], [0, 0.1, 0.2, 0.3], []),
        ([0, 0, 0], [0, 0.1, 0.2], []),
        ([0, 0.1, 0.1, 0.3], [0, 0.1, 0.2, 0.3], []),
        ([0, 0.1, 0.05, 0.3], [0, 0.1, 0.2, 0.3], []),
        ([50, 50.1, 0, 0.1], [0, 0.1, 0.2, 0.3], [2]),
        ([0, 0.1, 600, 600.1], [0, 0.1, 600, 600.1], [2]),
    ],
)
def test_timestamps_are_normalized(timestamps, times, restart_indices):
    assert normalize_timestamps(timestamps) == (pytest.approx(times), restart_indices)


def test_splice_lasts_one_interval():
    assert normalize_timestamps([0, 0.1, 600, 600.1], keep_pauses=False) == (
        pytest.approx([0, 0.1, 0.2, 0.3]),
        [2],
    )


def test_coarse_timestamps_do_not_drift():
    times, restart_indices = normalize_timestamps([index // 25 for index in range(2500)])
    assert times[-1] == pytest.approx(100, abs=0.1) and not restart_indices


@pytest.mark.parametrize("keep_pauses", [True, False])
def test_time_lapse_has_few_restarts(keep_pauses):
    times, restart_indices = normalize_timestamps(range(0, 600, 10), keep_pauses=keep_pauses)
    assert np.diff(times)[5:] == pytest.approx(10) and len(restart_indices) <= 3


@settings(derandomize=True, deadline=None)
@given(st.lists(st.none() | st.integers(-9000, 9000).map(lambda n: n / 100), min_size=2))
def test_normalized_time_strictly_increases(timestamps):
    times, _ = normalize_timestamps(timestamps)
    assert times[0] == 0 and (np.diff(times) > 0).all()


@pytest.mark.parametrize("interval_s", [5.01, 12])
@pytest.mark.parametrize("first_timestamp_s", [0.0, None])
def test_slow_live_source_starts_without_restart(interval_s, first_timestamp_s):
    normalizer = TimestampNormalizer()
    normalizer.start_sequence(interval_s=0.04, keep_pauses=False)
    actual = [normalizer.normalize_timestamp(first_timestamp_s)]
    actual += [
        normalizer.normalize_timestamp(index * interval_s, arrival_interval_s=interval_s)
        for index in range(1, 6)
    ]
    assert actual == [(pytest.approx(index * interval_s), False) for index in range(6)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("90", 90), (" 1.5 MIN", 90), ("2h", 7200), ("0s", 0), ("1d", None), ("-1", None), ("", None)],
)
def test_parse_seconds_accepts_only_listed_units(text, expected):
    assert parse_seconds(text, ("", "s", "min", "h")) == expected


@pytest.mark.parametrize(
    ("statistic", "expected"),
    [("median", [5, 1, 4, 3, 3, 3]), ("lower_quartile", [5, 1, 1, 3, 2, 2])],
)
def test_interval_estimator_ranks_its_window(statistic, expected):
    estimator = IntervalEstimator(5, default_s=7, statistic=statistic)
    assert estimator.interval_s == 7
    assert list(map(estimator.update, [5, 1, 4, 3, 2, 9])) == expected


@pytest.mark.parametrize(
    ("timestamps", "expected"), [([None, None], [0, 0.04]), ([5, 6, 0, 1], [5, 6, 7, 8])]
)
def test_clock_time_starts_at_first_timestamp_or_zero(timestamps, expected):
    clock, actual = StreamClock(require_timestamp=False), []
    for timestamp in timestamps:
        clock.advance(timestamp)
        actual.append(clock.time_s)
    assert actual == expected


def test_frame_step_clock_counts_gaps_and_not_decimation():
    clock = FrameStepClock(0)
    assert not clock.has_timestamps
    actual = [clock.advance(5, time_s) for time_s in (1, 2, 5, None)]
    assert actual == [(1, 1), (1, 1), (3, 3), (5, 5)]
    assert clock.elapsed_s == 10 and clock.has_timestamps


def find_accepted_indices(max_fps, times_s):
    limiter = RateLimiter(max_fps)
    return [index for index, time_s in enumerate(times_s) if limiter.accept_frame(time_s)]


@pytest.mark.parametrize("start_s", [0, 0.1, 86_400.3, 1.8e9])
def test_rate_limiter_does_not_depend_on_rounding(start_s):
    expected = [(25 * period + 1) // 2 for period in range(80)]  # 0, 13, 25, 38, ...
    assert find_accepted_indices(2, start_s + np.arange(1000) / 25) == expected


def test_rate_limiter_keeps_every_jittery_frame_at_the_limit():
    times_s = np.arange(1000) / 25 + np.random.default_rng(0).uniform(-0.004, 0.004, 1000)
    assert len(find_accepted_indices(25, times_s)) == 1000


def test_rate_limiter_resets_at_restart_and_backward_jump():
    assert find_accepted_indices(1, [10, 10.5, 11, 0, 0.5, 1]) == [0, 2, 3, 5]
    limiter = RateLimiter(1)
    assert limiter.accept_frame(0) and limiter.accept_frame(0.1, restart=True)
    assert not limiter.accept_frame(0.2)
