"""Downscaled grayscale images, for comparisons of non-adjacent frames on the host."""

import cv2
import numpy as np
from numpy.typing import NDArray

from flowprofile.stream.batching import get_luma_batch
from flowprofile.stream.compute import get_device
from flowprofile.stream.frame import Frame

MIN_PIXEL_COUNT = 96 * 96  # a frame is halved, at most twice, while it keeps this many pixels

GrayImage = NDArray[np.float32]  # (h, w), in gray levels from 0 to 255


def count_halvings(size: tuple[int, int]) -> int:
    """Return how many times a frame of `size` (height, width) is halved: 0, 1 or 2."""
    return sum((size[0] >> level) * (size[1] >> level) >= MIN_PIXEL_COUNT for level in (1, 2))


def downscale_luma(frame: Frame) -> NDArray[np.uint8]:
    """Return the read-only (h, w) uint8 luma, halved `count_halvings` times by a box filter."""
    halvings = count_halvings(frame.size)
    image = get_luma_batch([frame], get_device("cpu"), halved=halvings > 0)[0]
    if halvings == 2:
        height, width = frame.size[0] >> 2, frame.size[1] >> 2
        cropped = image[: 2 * height, : 2 * width]
        image = cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA)
    return np.asarray(image)


def downscale_to_gray(frame: Frame) -> GrayImage:
    """Return `downscale_luma` as a new float32 image."""
    return downscale_luma(frame).astype(np.float32)


def estimate_quantile(image: np.ndarray, fraction: float) -> float:
    """Estimate the `fraction` quantile of a 2-D `image`, from every fourth row and column."""
    sample = image[::4, ::4].flatten()
    sample.partition(index := int(fraction * len(sample)))
    return float(sample[index])
