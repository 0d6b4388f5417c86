"""Distinguishes motion from noise and illumination, so that idle intervals can be dropped."""

import numpy as np

from flowprofile.stream.compute import f32, i32
from flowprofile.stream.compute.cpu import compiled
from flowprofile.stream.features.distances import compute_total_variance

MIN_CHANGE_THRESHOLD = 3.5  # gray levels
MAX_CHANGE_THRESHOLD = 32.0  # gray levels
PEAK_TO_NOISE_RATIO = 8.5  # peak noise in a thumbnail is about 7 times the mean of its lowest ¾
HANGOVER_FRAMES = 3  # passed after an abrupt change; a blinking lamp is otherwise always idle
MAX_FLICKER_FRACTION = 0.3  # of the peak difference of the recent motion
MAX_IDLE_VARIANCE_FRACTION = 0.01  # of the variance of the motion
QUANTILE_CELL_STRIDE = 7  # every 7th cell suffices to estimate a quantile
GAIN_DECAY_EXPONENT = 0.998  # pulls the accumulated gain toward 1; it would otherwise random-walk


class ChangeGate:
    """A noise gate for thumbnails, with median-ratio exposure compensation.

    Each thumbnail is compared with a reference, the last one that exceeded the threshold, so that
    slow motion accumulates.

    Attributes:
        idle_frame_count: the number of frames since the last change.
        gain: the exposure compensation that was applied to the newest thumbnail.
        excluded_mask: (h, w) bool or None. These cells are ignored, and hold their last value.
    """

    def __init__(self, first_thumbnail: np.ndarray) -> None:
        self.idle_frame_count = 0
        self.gain = 1.0
        self.excluded_mask: np.ndarray | None = None
        self._reference = first_thumbnail.ravel()
        self._reference_gain = 1.0
        self._reference_age = 0  # frames
        self._last_changed = first_thumbnail  # the last output that counted as a change
        self._last_output = first_thumbnail
        self._motion_peak = 0.0  # decaying maximum of the changes, in gray levels
        self._hangover_frames = 0

    def push(self, thumbnail: np.ndarray) -> np.ndarray | None:
        """Return the (h, w) uint8 `thumbnail` with its exposure compensated, or None if idle."""
        cells, output = thumbnail.ravel(), np.empty(thumbnail.shape, np.uint8)
        operands = cells, self._reference
        if self.excluded_mask is not None:
            included = ~self.excluded_mask.ravel()
            operands = cells * included, self._reference * included
        ratio, peak, noise = _compare_with_reference(
            *operands, self._reference_gain, output.ravel()
        )
        if self.excluded_mask is not None:
            np.copyto(output, self._last_output, where=self.excluded_mask)
        self.gain = min(max(self._reference_gain * ratio, 0.5), 2.0)
        threshold = max(PEAK_TO_NOISE_RATIO * noise + 1.5, MIN_CHANGE_THRESHOLD)
        if self.idle_frame_count > 2 * HANGOVER_FRAMES:
            threshold *= 1.3  # a long idle interval gives noise many chances to exceed it
        threshold = min(threshold, MAX_CHANGE_THRESHOLD)
        self.idle_frame_count += 1
        self._reference_age += 1
        if peak > threshold:
            if self._reference_age <= 2 or not self._is_flicker(output):
                # Without a hangover, fast low-contrast motion would pass only intermittently.
                self._hangover_frames = (
                    HANGOVER_FRAMES if peak > 2 * threshold else int(self.idle_frame_count <= 2)
                )
                self._last_changed, self._motion_peak = output, max(peak, 0.9 * self._motion_peak)
                self.idle_frame_count = 0
            self._reference, self._reference_age = cells, 0
            self._reference_gain = self.gain**GAIN_DECAY_EXPONENT
        if self.idle_frame_count > self._hangover_frames:
            return None
        self._last_output = output
        return output

    def _is_flicker(self, thumbnail: np.ndarray) -> bool:
        """Whether an isolated change, such as a keyframe's, is small relative to recent motion."""
        self._motion_peak *= 0.99
        peak = np.abs(thumbnail.astype(np.int16) - self._last_changed).max()
        return peak < MAX_FLICKER_FRACTION * self._motion_peak


@compiled
def _compare_with_reference(
    cells: np.ndarray, reference: np.ndarray, reference_gain: float, output: np.ndarray
) -> tuple[float, float, float]:
    """Compensate the exposure of `cells`, and measure their remaining difference from `reference`.

    Args:
        cells, reference: (m,) uint8.
        reference_gain: the exposure compensation of `reference`.
        output: (m,) uint8; receives `cells` at the brightness of the compensated reference.

    Returns:
        The median of `reference` / `cells`, the peak absolute difference, and the noise level,
        which is the mean of the lowest ¾ of the absolute differences.
    """

    def bisect_quantile(values: np.ndarray, fraction: float, low: float, high: float) -> float:
        for _ in range(14):
            middle, count = f32((low + high) / 2), i32(0)
            for i in range(len(values)):
                count = i32(count + (values[i] <= middle))
            low, high = (middle, high) if count < fraction * len(values) else (low, middle)
        return high

    subset = np.empty((len(cells) - 1) // QUANTILE_CELL_STRIDE + 1, np.float32)
    for i in range(len(subset)):
        index = i * QUANTILE_CELL_STRIDE
        subset[i] = f32(reference[index] + 1) / f32(cells[index] + 1)
    ratio = f32(bisect_quantile(subset, 0.5, 0.5, 2.5))
    gain, peak = f32(min(max(reference_gain * ratio, 0.5), 2.0)), i32(0)
    for i in range(len(cells)):
        cell = f32(cells[i])
        output[i] = i32(min(cell * gain + f32(0.5), f32(255)))
        peak = max(peak, i32(abs(cell * ratio - f32(reference[i])) + f32(0.5)))
    for i in range(len(subset)):
        index = i * QUANTILE_CELL_STRIDE
        subset[i] = abs(cells[index] * ratio - reference[index])
    quartile, total = bisect_quantile(subset, 0.75, 0.0, 64.0), 0.0
    for i in range(len(subset)):
        total += min(subset[i], quartile)
    return ratio, peak, (total / len(subset) - quartile / 4) / 0.75


def find_active_samples(features: np.ndarray) -> np.ndarray:
    """Return the indices of the (n, d) float32 `features` that are not in an idle interval.

    The threshold is relative to the variance of the whole sequence. So this also drops intervals
    in which codec flicker or small residual motion passed the `ChangeGate`.
    """
    is_active = np.ones(len(features), np.bool_)
    threshold = MAX_IDLE_VARIANCE_FRACTION * compute_total_variance(features)
    _mark_active_samples(features, threshold, is_active)
    return np.flatnonzero(is_active)


@compiled
def _mark_active_samples(features: np.ndarray, threshold: float, is_active: np.ndarray) -> None:
    """Clear (n,) bool `is_active` for idle rows of (n, d) `features`, except the first and last."""
    last = 0  # the last sample whose squared distance from its reference exceeded `threshold`
    for t in range(1, len(features) - 1):
        distance = f32(0)
        for i in range(features.shape[1]):
            distance += (features[t, i] - features[last, i]) * (features[t, i] - features[last, i])
        if distance > threshold:
            last = t
        is_active[t] = t - last <= HANGOVER_FRAMES
