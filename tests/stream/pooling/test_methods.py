"""Each method against its reference implementation, sliding and over a whole clip."""

import numpy as np
import pytest

from flowprofile.stream import Frame, Motion, SlidingPool, summarize
from support.pooling import (
    METHODS,
    assert_equals_rounded,
    collect_summaries,
    compute_reference_image,
    generate_noise_clip,
)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("window", "stride"), [(12, 4), (10, 3), (5, 1), (3, 7)])
def test_sliding_images_follow_the_formula(device, method, window, stride):
    arrays, energies = generate_noise_clip(58)
    energies[20:37] = 0
    summaries = collect_summaries(
        SlidingPool(window, stride, method=method, device=device), arrays, energies
    )
    assert [summary.last for summary in summaries] == sorted({*range(stride - 1, 58, stride), 57})
    for summary in summaries:
        frame_range = slice(summary.first, summary.last + 1)
        assert summary.first == max(0, (summary.last // stride + 1 - -(-window // stride)) * stride)
        assert_equals_rounded(
            summary.image,
            compute_reference_image(arrays[frame_range], energies[frame_range], method),
        )
        assert summary.top == [summary.first + np.argmax(energies[frame_range])]
        assert summary.still == (not energies[frame_range].any())
        assert summary.method == method
        assert summary.profile.dtype == np.float32
        np.testing.assert_array_equal(summary.profile, energies[frame_range].astype(np.float32))
        np.testing.assert_array_equal(summary.indices, np.arange(summary.first, summary.last + 1))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("frame_count", [1, 2, 3, 40, 300])
@pytest.mark.parametrize("container", [list, iter])
def test_whole_clip_images_follow_the_formula(device, method, frame_count, container):
    arrays, energies = generate_noise_clip(frame_count)
    image = summarize(container(arrays), container(energies), method=method, device=device)
    assert_equals_rounded(image, compute_reference_image(arrays, energies, method))


@pytest.mark.parametrize("r", [2, 3, 5, 11, 12, 10**9])
def test_fpi_follows_the_formula_for_any_r(device, r):
    arrays, energies = generate_noise_clip(90, seed=r)
    energies[30:50] = 0
    for summary in collect_summaries(SlidingPool(12, 3, r=r, device=device), arrays, energies):
        frame_range = slice(summary.first, summary.last + 1)
        assert_equals_rounded(
            summary.image, compute_reference_image(arrays[frame_range], energies[frame_range], r=r)
        )
        assert (
            summary.top
            == (summary.first + np.argsort(-energies[frame_range], kind="stable")[:r]).tolist()
        )
    assert_equals_rounded(
        summarize(arrays, energies, r=r, device=device),
        compute_reference_image(arrays, energies, r=r),
    )


def test_exact_applies_the_ridge(device):
    arrays, energies = generate_noise_clip(20)
    expected = compute_reference_image(arrays, energies, "exact", ridge=3e6)
    assert np.abs(expected - compute_reference_image(arrays, energies, "exact")).max() > 5
    assert_equals_rounded(
        summarize(arrays, energies, method="exact", ridge=3e6, device=device), expected
    )


def test_exact_handles_repeated_frames_and_long_bright_rows(device):
    arrays, energies = generate_noise_clip(12, size=(2, 12_000))
    arrays |= 0xF0
    arrays[5] = arrays[4] = arrays[9]
    image = summarize(arrays, energies, method="exact", device=device)
    assert_equals_rounded(image, compute_reference_image(arrays, energies, "exact"))


@pytest.mark.parametrize("method", ["fpi", "weighted", "exact", "dynamic", "eigen"])
@pytest.mark.parametrize("container", [list, iter])
def test_rounding_error_is_not_amplified_into_contrast(device, method, container):
    arrays, energies = generate_noise_clip(37)
    identical = np.repeat(arrays[:1], 37, axis=0)
    images = [summarize(container(identical), energies + 0.1, method=method, device=device)]
    images += [
        summary.image
        for summary in collect_summaries(
            SlidingPool(9, 3, method=method, device=device), identical, energies
        )
    ]
    if method in ("weighted", "exact"):
        images.append(summarize(container(arrays), [0.1] * 37, method=method, device=device))
    assert all((image == 128).all() for image in images)


@pytest.mark.parametrize("method", ["fpi", "weighted", "exact"])
def test_energies_can_have_any_magnitude(device, method):
    arrays, energies = generate_noise_clip(40)
    energies = (energies + 1) * 1e-30
    energies[3] = 1e30
    last = collect_summaries(SlidingPool(8, 4, method=method, device=device), arrays, energies)[-1]
    assert_equals_rounded(
        last.image, compute_reference_image(arrays[32:], energies[32:] * 1e30, method)
    )


@pytest.mark.parametrize("method", ["fpi", "mean"])
@pytest.mark.parametrize(("window", "stride"), [(257, 257), (258, 258), (258, 129), ("4s", "2s")])
def test_bright_frames_do_not_overflow_uint16_sums(device, method, window, stride):
    arrays, energies = generate_noise_clip(1300, size=(2, 3))
    arrays[:, 0] = 255
    pool = SlidingPool(window, stride, method=method, device=device)
    for summary in collect_summaries(pool, arrays, energies, np.arange(1300) / 240):
        frame_range = slice(summary.first, summary.last + 1)
        assert_equals_rounded(
            summary.image,
            compute_reference_image(arrays[frame_range], energies[frame_range], method),
        )


@pytest.mark.slow
def test_fpi_has_not_drifted_after_100_000_frames(device):
    arrays, _ = generate_noise_clip(1009, size=(2, 3))
    frames, energies = [Frame(array) for array in arrays], np.random.default_rng(0).random(100_000)
    pool = SlidingPool(512, 128, r=3, device=device)
    results = pool.push_batch(
        [frames[index % 1009] for index in range(100_000)], [*map(Motion, energies)]
    )
    for summary in [*filter(None, results[-400:]), pool.flush()]:
        assert_equals_rounded(
            summary.image,
            compute_reference_image(arrays[summary.indices % 1009], energies[summary.indices], r=3),
        )


@pytest.mark.parametrize(("method", "r"), [("fpi", 500), ("mean", 1)])
@pytest.mark.slow
def test_an_hour_long_clip_does_not_overflow(device, method, r):
    arrays, _ = generate_noise_clip(90_000, size=(1, 2))
    energies = np.random.default_rng(0).random(90_000)
    arrays[:, 0, 0, 0] = 255 * (energies > 0.99)
    arrays[:, 0, 0, 1] = 255 * (energies < 0.99)
    image = summarize(arrays, energies, method=method, r=r, device=device)
    assert_equals_rounded(image, compute_reference_image(arrays, energies, method, r))


@pytest.mark.parametrize(("method", "r"), [("fpi", 1), ("fpi", 4), ("mean", 1), ("max", 1)])
def test_integer_methods_are_bit_identical_across_devices_and_interfaces(device, method, r):
    arrays, energies = generate_noise_clip(45, size=(90, 160))
    for summary in collect_summaries(
        SlidingPool(18, 6, method=method, r=r, device=device), arrays, energies
    ):
        frame_range = slice(summary.first, summary.last + 1)
        expected = summarize(
            arrays[frame_range], energies[frame_range], method=method, r=r, device="cpu"
        )
        np.testing.assert_array_equal(summary.image, expected)
