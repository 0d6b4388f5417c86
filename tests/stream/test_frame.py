import numpy as np
import pytest

from flowprofile.stream import FlowprofileError, Frame, Motion
from flowprofile.stream.batching import get_luma_batch, get_rgb_batch

LEVELS = np.array([[0, 51], [204, 255]])


@pytest.mark.parametrize(
    "pixels",
    [
        LEVELS,
        LEVELS.tolist(),
        LEVELS / 255,
        (LEVELS * 257).astype(np.uint16),
        LEVELS.astype(np.uint8)[..., None],
        np.asfortranarray(np.dstack([LEVELS.astype(np.uint8)] * 3)),
    ],
)
def test_supported_array_types_give_the_same_pixels(pixels):
    frame = Frame(pixels)
    assert frame.rgb.flags.c_contiguous
    assert frame.rgb.tolist() == np.dstack([LEVELS] * 3).tolist()
    assert frame.gray.tolist() == LEVELS.tolist()


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (np.zeros(5), r"\(5,\)"),
        (np.zeros((0, 4)), r"\(0, 4\)"),
        (np.zeros((3, 8, 8)), r"\(3, 8, 8\)"),
        (LEVELS * 1.0, "from 0 to 1,"),
        (LEVELS - 1, "from -1"),
        (np.full((2, 2), np.nan), "nan"),
        (np.broadcast_to(np.uint8(0), (9000, 9000)), "limit"),
    ],
)
def test_invalid_array_is_rejected_with_its_cause(pixels, cause):
    with pytest.raises(FlowprofileError, match=cause):
        Frame(pixels)


@pytest.mark.parametrize("energy", [-1, np.nan, np.inf])
def test_motion_energy_must_be_finite_and_non_negative(energy):
    with pytest.raises(FlowprofileError, match="energy"):
        Motion(energy=energy)


def test_batches_match_frames_in_any_grouping(device):
    images = np.random.default_rng(0).integers(0, 256, (5, 7, 9, 3), np.uint8)
    frames = [Frame(image, device=device) for image in images]
    luma = images @ [0.299, 0.587, 0.114]
    halved = luma[:, :6, :8].reshape(5, 3, 2, 4, 2).mean(axis=(2, 4))
    for rows in ([0, 1, 2], [1, 2], [2, 3, 4], [4, 0]):
        batch = [frames[row] for row in rows]
        assert np.array_equal(device.download(get_rgb_batch(batch, device)), images[rows])
        assert (
            np.abs(device.download(get_luma_batch(batch, device, halved=False)) - luma[rows]).max()
            < 2.3
        )
        assert (
            np.abs(device.download(get_luma_batch(batch, device, halved=True)) - halved[rows]).max()
            < 2.3
        )


def test_damaged_defaults_to_false_and_is_preserved_by_replace():
    pixels = np.zeros((4, 4), np.uint8)
    assert Frame(pixels).damaged is False
    assert Frame(pixels, damaged=True).replace(index=3).damaged is True


@pytest.mark.parametrize(
    ("restart", "previous_segment", "expected"),
    [(False, "a", False), (False, "b", True), (False, None, True), (True, "a", True)],
)
def test_segment_change_marks_restart(restart, previous_segment, expected):
    frame = Frame(LEVELS, restart=restart, segment="a")
    actual = frame.mark_restart(previous_segment)
    assert (actual.restart, actual.segment) == (expected, "a")
    assert frame.restart == restart
