"""Thumbnails and their distance rows, against reference formulas."""

import numpy as np
import pytest

from flowprofile.stream import Frame
from flowprofile.stream.features.ring_buffer import ThumbnailRingBuffer
from flowprofile.stream.features.thumbnails import MAX_CELL_COUNT, create_thumbnail_grid


def compute_thumbnail(image, device, mask=None):
    buffer = ThumbnailRingBuffer(32, device)
    return buffer.push_batch(
        [Frame(image)], [buffer.acquire_slot(create_thumbnail_grid(image.shape, mask))]
    )[0][0]


def test_cell_is_the_mean_of_its_pixels(device):
    image = np.random.default_rng(0).integers(0, 256, (360, 640), np.uint8)
    means = image.reshape(36, 10, 64, 10).mean(axis=(1, 3))
    assert np.abs(compute_thumbnail(image, device) - means).max() < 1


def test_small_frame_is_not_resampled(device):
    image = np.random.default_rng(0).integers(0, 256, (31, 47), np.uint8)
    assert np.array_equal(compute_thumbnail(image, device), image)


@pytest.mark.parametrize(
    "size", [(1, 1), (1, 9000), (9000, 5), (2, 40000), (481, 639), (2160, 3840)]
)
def test_thumbnail_size_is_bounded_for_any_frame_size(size, device):
    thumbnail = compute_thumbnail(np.full(size, 77, np.uint8), device)
    assert 0 < thumbnail.size <= MAX_CELL_COUNT
    assert (thumbnail == 77).all()


def test_mask_excludes_pixels_outside_it(device):
    y, x = np.mgrid[:360, :640]
    mask = np.hypot(y - 100, x - 500) < 60
    thumbnail = compute_thumbnail(np.where(mask, 100, 255).astype(np.uint8), device, mask)
    assert thumbnail.shape == (48, 48)  # all cells are inside the bounding box
    assert np.mean(thumbnail == 100) > 0.65
    assert thumbnail.max() == 100


def test_rows_are_squared_distances_by_age_after_wraparound(device):
    images = np.random.default_rng(1).integers(0, 256, (2, 400, 12, 20), np.uint8)
    buffer, rows = ThumbnailRingBuffer(32, device), []
    slots = [buffer.acquire_slot(create_thumbnail_grid((12, 20))) for _ in images]
    for start in range(0, 400, 8):
        frames = [Frame(image) for image in images[:, start : start + 8].reshape(-1, 12, 20)]
        rows += [row for _, row in buffer.push_batch(frames, [slots[0]] * 8 + [slots[1]] * 8)[8:]]
    for t in range(31, 400, 9):
        steps = (images[1, t] / 255 - images[1, t - 31 : t + 1] / 255)[::-1]
        np.testing.assert_allclose(rows[t], np.square(steps).sum(axis=(1, 2)), rtol=1e-5)
