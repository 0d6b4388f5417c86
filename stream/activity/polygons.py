"""Zones and masks as polygons in relative image coordinates, and their rasterization."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

Polygon = Sequence[Sequence[float]]  # points (x, y) from 0 to 1, with (0, 0) at the top left

DEFAULT_ZONE_NAME = "all"  # the zone of a camera that has no zones configured
FULL_FRAME_POLYGON: Polygon = ((0, 0), (1, 0), (1, 1), (0, 1))
SUBPIXEL_BITS = 4  # fractional bits of the fixed-point coordinates passed to OpenCV


def rasterize_polygons(
    polygons: Iterable[Polygon], size: tuple[int, int] = (512, 512)
) -> NDArray[np.bool_]:
    """Return the union of `polygons` as a bool mask of `size` (height, width).

    Every polygon covers at least one pixel.
    """
    mask, size_xy = np.zeros(size, np.uint8), np.array(size[::-1])
    for polygon in polygons:  # one call each, since fillPoly's even-odd rule cancels overlaps
        points = np.clip(np.array(polygon) * size_xy - 0.5, 0, size_xy - 1) * (1 << SUBPIXEL_BITS)
        cv2.fillPoly(mask, [np.rint(points).astype(np.int32)], (1,), shift=SUBPIXEL_BITS)
    return mask.view(np.bool_)
