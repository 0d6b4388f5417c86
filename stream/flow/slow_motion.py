"""Detection of motion that is too slow to exceed the threshold between adjacent frames."""

import math
from collections import deque
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from flowprofile.stream.frame import Frame
from flowprofile.stream.motion import FlowField

from .grayscale import GrayImage, count_halvings, downscale_to_gray, estimate_quantile
from .pyramid import PyramidConfig

SAMPLE_INTERVAL_S = 0.19  # between comparisons with the reference image
REFERENCE_INTERVAL_S = 2.5  # the baseline grows to twice this
MAX_SAMPLE_GAP_S = 1.0  # fast motion that lasts longer discards the references
MAX_HOLD_S = 2.0  # the maximum time for which later frames reuse a measurement

ILLUMINATION_WINDOW = (15, 15)  # pixels that share one gain and one offset
EDGE_MARGIN = 0.25  # fraction of the 3×3 contrast; covers codec errors and sub-pixel camera shake
NOISE_QUANTILE = 0.9  # high, since a codec refreshes the noise of some blocks and skips the rest
NOISE_MARGIN = 2.0  # multiple of that quantile that is added to the threshold
EXCESS_WINDOW = (5, 5)  # pixels
MIN_WINDOW_EXCESS = 3.0  # thresholds, summed over `EXCESS_WINDOW`
CLIPPED_LEVEL = 235.0  # gray levels; brighter pixels do not follow a change of gain
MAX_STEADY_GAIN = 0.02  # a relative change of gain that cannot clip a visible amount

_NEIGHBORHOOD = np.ones((3, 3), np.uint8)


class SlowMotion(NamedTuple):
    """The attributes of `Motion` with the same names, for one frame interval."""

    energy: float
    moving: float
    box: tuple[int, int, int, int]
    coarse: FlowField


class ReferenceImage(NamedTuple):
    image: GrayImage
    time_s: float
    frame_count: int


class SlowMotionDetector:
    """Long-baseline change detection for one camera, with a local affine illumination model.

    Frames without adjacent-frame change are sampled and compared with a reference image, which is
    kept until the comparison shows motion or it is 2 × `REFERENCE_INTERVAL_S` old. A measurement
    is repeated for the following frames until it expires.
    """

    def __init__(self, config: PyramidConfig) -> None:
        self._config = config
        self._halvings = count_halvings(config.frame_size)
        self._shape = config.get_image_shape(self._halvings)
        # `threshold` applies to the change level, whose pixels may be larger and less noisy.
        self._noise_scale = 1 << max(config.change_level - self._halvings, 0)
        self._references: deque[ReferenceImage] = deque(maxlen=2)
        self._fast_mask = np.zeros(self._shape, bool)  # adjacent-frame change since the last sample
        self._region_mask = np.ones(self._shape, np.float32)
        self._frame_count = 0
        self._sample_time_s = -math.inf
        self._measurement: SlowMotion | None = None
        self._expiry_s = -math.inf

    def set_mask(self, mask: NDArray[np.bool_] | None) -> None:
        """Resize `mask` to the image, and ignore its true region, dilated by two pixels."""
        self._region_mask[:] = 1
        if mask is not None:
            resized = cv2.resize(mask.astype(np.float32), self._shape[::-1])
            self._region_mask[cv2.dilate(resized, _NEIGHBORHOOD, iterations=2) > 0] = 0
        self._measurement = None

    def reset(self) -> None:
        """Discard all earlier frames. Call when the next frame cannot be compared with them."""
        self._references.clear()
        self._measurement, self._sample_time_s = None, -math.inf

    def exclude_box(self, box: tuple[int, int, int, int]) -> None:
        """Call for a frame with adjacent-frame change in `box`, so that it is not counted twice."""
        self._frame_count += 1
        margin, shift = self._config.change_cell_side, self._halvings
        left, top = (max(edge - margin, 0) >> shift for edge in box[:2])
        right, bottom = (edge + margin >> shift for edge in box[2:])
        self._fast_mask[top:bottom, left:right] = True

    def measure_motion(self, frame: Frame, time_s: float, threshold: float) -> SlowMotion | None:
        """Call for a frame without adjacent-frame change. `threshold` is in gray levels."""
        self._frame_count += 1
        if time_s - self._sample_time_s >= SAMPLE_INTERVAL_S:
            self._sample_frame(
                ReferenceImage(downscale_to_gray(frame), time_s, self._frame_count), threshold
            )
        return self._measurement if time_s <= self._expiry_s else None

    def _sample_frame(self, current: ReferenceImage, threshold: float) -> None:
        references, (image, time_s, frame_count) = self._references, current
        if self._fast_mask.any():
            if time_s - self._sample_time_s > MAX_SAMPLE_GAP_S:
                references.clear()
            for reference in references:
                gain = _estimate_gain(reference.image, image)
                np.copyto(reference.image, image / gain, where=self._fast_mask)
            self._fast_mask[:] = False
        self._sample_time_s = time_s
        if references:
            oldest = references[0]
            changed = _find_changed_pixels(
                oldest.image, image, threshold, threshold * self._noise_scale, self._region_mask
            )
            if changed is not None:
                baseline = frame_count - oldest.frame_count
                self._measurement = self._measure_flow(oldest.image, image, changed, baseline)
                hold_s = 2 * (time_s - oldest.time_s) + SAMPLE_INTERVAL_S
                self._expiry_s = time_s + min(hold_s, MAX_HOLD_S)
                references.clear()
        if not references or time_s - references[-1].time_s >= REFERENCE_INTERVAL_S:
            references.append(current)

    def _measure_flow(
        self, old: GrayImage, new: GrayImage, changed: NDArray[np.bool_], baseline: int
    ) -> SlowMotion:
        """Compute the normal flow of the `changed` pixels, over `baseline` frame intervals."""
        old = old * _estimate_gain(old, new)
        mean, difference = (
            cv2.GaussianBlur(image, (5, 5), 0) for image in ((old + new) / 2, old - new)
        )
        side = self._config.change_cell_side
        dx, dy = (cv2.Sobel(mean, -1, *order, scale=1 / 8)[changed] for order in ((1, 0), (0, 1)))
        step = difference[changed] / (dx * dx + dy * dy + 1) * (1 << self._halvings) / baseline
        rows, columns = shape = self._config.change_grid_shape
        ys, xs = ((indices << self._halvings) // side for indices in np.nonzero(changed))
        ys, xs = np.minimum(ys, rows - 1), np.minimum(xs, columns - 1)
        counts, u, v = (
            np.bincount(ys * columns + xs, weights, rows * columns).reshape(shape)
            for weights in (None, step * dx, step * dy)
        )
        coarse = (np.dstack([u, v]) / np.maximum(counts, 1)[..., None]).astype(np.float32)
        left, top, right, bottom = (
            int(edge) * side for edge in (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)
        )
        energy = float(np.square(coarse).sum()) * side * side
        moving = int(np.count_nonzero(counts)) / counts.size
        return SlowMotion(energy, moving, (left, top, right, bottom), coarse)


def _estimate_gain(old: GrayImage, new: GrayImage) -> float:
    return estimate_quantile((new + 1) / (old + 1), 0.5)


def _find_changed_pixels(
    old: GrayImage, new: GrayImage, threshold: float, max_noise: float, region_mask: np.ndarray
) -> NDArray[np.bool_] | None:
    """Return the (h, w) mask of change that noise and illumination do not explain, or None.

    `max_noise` limits the noise estimate, which a large moving object would otherwise raise.
    """

    def select_pixels(change: np.ndarray, limit: float | np.ndarray) -> NDArray[np.bool_] | None:
        excess = np.maximum(change - limit, 0) * region_mask
        window_excess = cv2.boxFilter(excess, -1, EXCESS_WINDOW, normalize=False)
        changed = (window_excess > MIN_WINDOW_EXCESS * threshold) & (excess > 0)
        return changed if changed.any() else None

    change = cv2.absdiff(old, new)
    if change.max() <= threshold or select_pixels(change, threshold) is None:
        return None
    change = np.minimum(change, _compute_affine_residual(old, new))
    brightest = np.maximum(old, new)
    if abs(_estimate_gain(old, new) - 1) > MAX_STEADY_GAIN:
        change[cv2.dilate(brightest, _NEIGHBORHOOD) > CLIPPED_LEVEL] = 0
    contrast = cv2.morphologyEx(brightest, cv2.MORPH_GRADIENT, _NEIGHBORHOOD)
    noise = min(NOISE_MARGIN * estimate_quantile(change, NOISE_QUANTILE), max_noise)
    return select_pixels(change, threshold + noise + EDGE_MARGIN * contrast)


def _compute_affine_residual(old: GrayImage, new: GrayImage) -> np.ndarray:
    """Return the absolute residual of a local least-squares fit of gain and offset."""
    old_detail, new_detail = (image - cv2.blur(image, ILLUMINATION_WINDOW) for image in (old, new))
    covariance = cv2.blur(old_detail * new_detail, ILLUMINATION_WINDOW)
    gain = (covariance + 1) / (cv2.blur(old_detail * old_detail, ILLUMINATION_WINDOW) + 1)
    return np.abs(new_detail - gain * old_detail)
