"""Converts a summary image to a network's input, identically for training and inference."""

from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from flowprofile.stream.errors import InputError

Image = NDArray[np.uint8]
FitMode = Literal["motion", "whole", "centre"]
SideLength = Annotated[int, Meta(ge=1, le=2048)]
ChannelValues = tuple[float, float, float]

SALIENCY_MAP_SIZE = 64  # pixels on the longer side of the map in which motion is located
NOISE_FLOOR_RATIO = 4  # saliency up to this many times the median is background
TAIL_FRACTION = 0.03  # of the total saliency, may lie beyond each side of the motion's box
MARGIN_FRACTION = 0.15  # of that box, is added on each side
MIN_CROP_FRACTION = 0.33  # of the image's shorter side; limits the magnification


class Preprocessing(msgspec.Struct, frozen=True):
    """The crop, resize and normalization of a network's input. Stored in the model's metadata.

    Attributes:
        fit: the region that is scaled to `height` and `width`: a square around the "motion", the
            "whole" image, or the largest "centre" crop with that aspect ratio.
        mean, std: for red, green and blue, on a scale of 0 to 1.
    """

    height: SideLength
    width: SideLength
    fit: FitMode = "whole"
    mean: ChannelValues = (0.485, 0.456, 0.406)
    std: ChannelValues = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        if not (np.isfinite([self.mean, self.std]).all() and min(self.std) > 0):
            raise ValueError(
                f"mean and std must be finite and std positive, got {self.mean} and {self.std}"
            )

    @classmethod
    def create_validated(cls, height: int, width: int, **options: object) -> Preprocessing:
        """Create an instance from untrusted values. Raises `InputError` if one is invalid."""
        try:
            return msgspec.convert({"height": height, "width": width} | options, cls)
        except msgspec.ValidationError as error:
            raise InputError(f"invalid image preprocessing: {error}") from None

    def resize(self, image: Image) -> Image:
        """Crop and scale (H, W, 3) uint8 to (height, width, 3) uint8."""
        if self.fit == "motion":
            image = image[find_motion_crop(image)]
        elif self.fit == "centre":
            size = np.array(image.shape[:2])
            output_size = np.array([self.height, self.width])
            image = image[_compute_crop(size / 2, output_size * (size / output_size).min(), size)]
        return _scale_image(image, self.height, self.width)

    def normalize(self, images: Image) -> NDArray[np.float32]:
        """Standardize (n, height, width, 3) uint8 to (n, 3, height, width) float32."""
        mean, std = np.array([self.mean, self.std], np.float32)[:, :, None, None]
        planes = images.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        planes -= 255 * mean
        planes /= 255 * std
        return planes


def find_motion_crop(image: Image) -> tuple[slice, ...]:
    """Return the rows and columns of a square around the motion in a (H, W, 3) uint8 summary.

    Static content cancels to one flat color in a summary, so saliency is the squared distance from
    the median color. The square is clipped to the image.
    """
    size = np.array(image.shape[:2])
    height, width = np.maximum(1, np.rint(size * SALIENCY_MAP_SIZE / size.max())).astype(int)
    thumbnail = _scale_image(image, height, width).astype(np.float64)
    saliency = ((thumbnail - np.median(thumbnail, axis=(0, 1))) ** 2).sum(axis=2)
    saliency = np.maximum(saliency - NOISE_FLOOR_RATIO * np.median(saliency), 0) + 1e-6
    intervals = np.array([_find_central_interval(saliency.sum(axis=axis)) for axis in (1, 0)])
    intervals = intervals * size[:, None]
    side = max(
        np.ptp(intervals, axis=1).max() * (1 + 2 * MARGIN_FRACTION), MIN_CROP_FRACTION * size.min()
    )
    return _compute_crop(intervals.mean(axis=1), np.full(2, side), size)


def _find_central_interval(weights: np.ndarray) -> np.ndarray:
    """Return the two `TAIL_FRACTION` quantiles of the histogram `weights`, from 0 to 1."""
    cumulative = np.concatenate([[0], weights.cumsum()]) / weights.sum()
    positions = np.linspace(0, 1, len(cumulative))
    return np.interp([TAIL_FRACTION, 1 - TAIL_FRACTION], cumulative, positions)


def _compute_crop(center: np.ndarray, sides: np.ndarray, size: np.ndarray) -> tuple[slice, ...]:
    """Return a box of `sides` around `center`, shifted to lie within `size`. All are (y, x)."""
    sides = np.rint(sides).clip(1, size).astype(int)
    starts = np.rint(center - sides / 2).clip(0, size - sides).astype(int)
    return tuple(map(slice, starts, starts + sides, strict=True))


def _scale_image(image: Image, height: int, width: int) -> Image:
    import cv2

    is_downscale = image.shape[0] * image.shape[1] > height * width
    interpolation = cv2.INTER_AREA if is_downscale else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(image, (width, height), interpolation=interpolation), np.uint8)
