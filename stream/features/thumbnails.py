"""Thumbnails: the small gray images that MKR and cycle counting use in place of frames.

A thumbnail's pixels are called cells, to distinguish them from those of the frame. This module
defines their layout and converts whole clips; `ring_buffer` converts live frames on the device.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from flowprofile.stream.errors import InputError
from flowprofile.stream.frame import Frame

MAX_CELL_COUNT = 64 * 36
MAX_SIDE_CELLS = 128
TAP_COUNT = 5  # a cell averages 5×5 evenly spaced pixels, so its cost is independent of frame size
MAX_FRAME_COUNT = 100_000  # of a clip

type ClipFrames = Iterable[Frame | ArrayLike]


class ThumbnailGrid(NamedTuple):
    """The pixels that each cell samples, in a luma image that may be at half resolution."""

    row_taps: np.ndarray  # (rows, TAP_COUNT) int, row indices of the image
    column_taps: np.ndarray  # (columns, TAP_COUNT) int, column indices of the image
    cell_mask: np.ndarray  # (rows, columns) bool, false for cells that stay black


def uses_half_resolution(size: tuple[int, int]) -> bool:
    """Whether thumbnails of a (height, width) frame sample its half-resolution luma.

    Optical flow has already computed that image, and it suffices if the frame is large enough.
    """
    return min(size) >= 2 and size[0] * size[1] >= 16 * MAX_CELL_COUNT


def create_thumbnail_grid(size: tuple[int, int], mask: np.ndarray | None = None) -> ThumbnailGrid:
    """Lay out square cells over a (height, width) frame, or over the bounding box of `mask`.

    `mask` is a 2-D bool array of any size, which is stretched over the frame.
    """
    height, width = (side >> uses_half_resolution(size) for side in size)
    if mask is None:
        mask = np.ones((1, 1), bool)
    ys, xs = _get_bounding_rows(mask, height), _get_bounding_rows(mask.T, width)
    cell_size = max(1.0, math.sqrt(len(ys) * len(xs) / MAX_CELL_COUNT))
    row_count, column_count = (
        min(max(int(len(pixels) / cell_size + 1e-6), 1), MAX_SIDE_CELLS) for pixels in (ys, xs)
    )
    row_taps, column_taps = _select_taps(ys, row_count), _select_taps(xs, column_count)
    mask_rows = _get_mask_indices(row_taps, height, mask.shape[0])
    mask_columns = _get_mask_indices(column_taps, width, mask.shape[1])
    tap_mask = mask[np.ix_(mask_rows, mask_columns)]
    tap_mask = tap_mask.reshape(row_count, 2 * TAP_COUNT, column_count, 2 * TAP_COUNT)
    fully_inside = tap_mask.all(axis=(1, 3))
    cell_mask = fully_inside if fully_inside.any() else tap_mask.any(axis=(1, 3))
    return ThumbnailGrid(row_taps, column_taps, cell_mask)


def _get_bounding_rows(mask: np.ndarray, height: int) -> np.ndarray:
    """Return the rows of an image of `height` that span the true rows of the stretched `mask`."""
    first, last = np.flatnonzero(mask.any(axis=1))[[0, -1]]
    return np.arange(first * height // len(mask), -(-(last + 1) * height // len(mask)))


def _select_taps(pixels: np.ndarray, cell_count: int) -> np.ndarray:
    """Return (cell_count, TAP_COUNT) evenly spaced elements of the 1-D `pixels`."""
    count = cell_count * TAP_COUNT
    return pixels[_rescale_indices(np.arange(count), count, len(pixels))].reshape(-1, TAP_COUNT)


def _get_mask_indices(taps: np.ndarray, image_length: int, mask_length: int) -> np.ndarray:
    """Return two mask indices for each tap, since a half-resolution pixel covers two pixels."""
    return _rescale_indices(2 * taps[..., None] + [0, 1], 2 * image_length, mask_length)


def _rescale_indices(indices: np.ndarray, length: int, new_length: int) -> np.ndarray:
    """Map pixel centers on an axis of `length` to flat indices on an axis of `new_length`."""
    return (2 * indices.ravel() + 1) * new_length // (2 * length)


def read_thumbnails(frames: ClipFrames) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a clip's (n, h, w) uint8 thumbnails, and its (n,) timestamps if no frame lacks one.

    Frames that are not uint8 may have any range, which is normalized over the whole clip.
    """
    import cv2

    if isinstance(frames, str | bytes) or not isinstance(frames, Iterable):
        raise InputError(
            f"a clip must be an iterable of frames, as from read_frames(), not {frames!r}"
        )
    thumbnails: list[np.ndarray] = []
    times_s: list[float | None] = []
    for index, frame in enumerate(frames):
        if index == MAX_FRAME_COUNT:
            raise InputError(f"an embedding takes at most {MAX_FRAME_COUNT:,} frames")
        gray = frame.gray if isinstance(frame, Frame) else _convert_to_gray(frame, index)
        if index == 0:
            row_count, column_count = create_thumbnail_grid(gray.shape).cell_mask.shape
        thumbnails.append(cv2.resize(gray, (column_count, row_count), interpolation=cv2.INTER_AREA))
        times_s.append(frame.time_s if isinstance(frame, Frame) else None)
    return _normalize_to_uint8(np.array(thumbnails)), None if None in times_s else np.array(times_s)


def _convert_to_gray(image: ArrayLike, index: int) -> np.ndarray:
    """Return the (H, W) luma of frame number `index`: uint8 for uint8 input, otherwise float32."""
    pixels = np.asarray(image)
    if pixels.dtype == np.uint8 and pixels.ndim == 3:
        return Frame(pixels).gray
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,)) or pixels.size == 0:
        raise InputError(f"frame {index} has the shape {pixels.shape}, not (H, W) or (H, W, 3)")
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "biuf" or not np.isfinite(pixels).all():
        raise InputError(f"frame {index} contains values that are not finite numbers")
    gray = pixels @ (0.299, 0.587, 0.114) if pixels.shape[2:] == (3,) else pixels
    return gray.astype(np.float32).reshape(pixels.shape[:2])


def _normalize_to_uint8(thumbnails: np.ndarray) -> np.ndarray:
    """Scale float `thumbnails`, overwriting them, so that their maximum is 255."""
    if thumbnails.dtype == np.uint8 or thumbnails.size == 0:
        return thumbnails
    minimum, maximum = thumbnails.min(), thumbnails.max()
    # Where the range allows it, zero stays zero, so that illumination stays multiplicative.
    if not 0 <= minimum <= maximum / 2:
        thumbnails -= minimum
    thumbnails *= 255 / (thumbnails.max() or 1)
    return np.rint(thumbnails, out=thumbnails).astype(np.uint8)
