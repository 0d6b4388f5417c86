"""Background subtraction on downscaled, illumination-tolerant feature images.

In this package, (h, w) is the size of the downscaled frame. A level is one step of the 8-bit log
brightness, about 1% of the brightness.
"""

from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

from flowprofile.stream.flow.grayscale import downscale_luma, estimate_quantile
from flowprofile.stream.frame import Frame

Plane = np.ndarray  # (h, w), numeric
Mask = np.ndarray  # (h, w) bool
FeatureImage = np.ndarray  # (2 h, w) uint8: two channels, log brightness above its high-pass

LOG_OFFSET = 24  # gray levels added before the logarithm, which would amplify noise near black
HIGH_PASS_SIZE = (15, 15)  # pixels over which the illumination is assumed to be uniform

SAMPLE_COUNT = 8
WARMUP_SAMPLE_COUNT = 4  # the model is fully trusted from this many samples
CLEANUP_DEPTH = 3  # moving objects are erased from a sample once it is this far from the end
SAMPLE_INTERVAL_S = 0.55  # also a sample's minimum age for use, so that slow objects differ from it
MAX_BRIGHTNESS_DIFFERENCE = 20  # levels; a dark object would match a sample taken with lights off
MIN_THRESHOLD = 5.0  # levels
NOISE_QUANTILE = 0.7  # of all pixels' differences, estimates the global noise
NOISE_GAIN = 4.0  # threshold per level of noise
CONTRAST_GAIN = 0.25  # threshold per level of local contrast, which jitter turns into a difference
INITIAL_TIME_CONSTANT_S = 5.0  # of the per-pixel noise estimate, at the first frame
MAX_TIME_CONSTANT_S = 20.0  # the limit to which that time constant grows

_GRADIENT_KERNEL = np.ones((3, 3), np.uint8)
_LOG_TABLE = np.rint(
    255 * np.log1p(np.arange(256) / LOG_OFFSET) / np.log1p(255 / LOG_OFFSET)
).astype(np.uint8)


def compute_feature_image(frame: Frame) -> FeatureImage:
    """Return the log brightness of the downscaled `frame`, stacked on its high-pass.

    As in homomorphic filtering, an illumination change adds a smooth term to the logarithm, and so
    leaves the high-pass channel unchanged.
    """
    log_luma = cv2.LUT(downscale_luma(frame), _LOG_TABLE)
    high_pass = cv2.addWeighted(log_luma, 1, cv2.blur(log_luma, HIGH_PASS_SIZE), -1, 128)
    return np.concatenate([log_luma, high_pass])


def apply_appearance_change(
    features: FeatureImage, before: FeatureImage, after: FeatureImage
) -> FeatureImage:
    """Return `features + after - before`, saturated to uint8."""
    return np.clip(features.astype(np.int16) + after - before, 0, 255).astype(np.uint8)


def min_over_channels(difference: FeatureImage) -> Plane:
    """Reduce an absolute difference of feature images to (h, w) uint8.

    A real change shows in both channels. One in brightness alone is illumination, and one in the
    high-pass alone is the halo around an object.
    """
    height = len(difference) // 2
    return cv2.min(difference[:height], difference[height:])


def estimate_median_brightness(features: FeatureImage) -> float:
    """Return the approximate median of the brightness channel, in levels."""
    return estimate_quantile(features[: len(features) // 2], 0.5)


class BackgroundSample(NamedTuple):
    time_s: float
    features: FeatureImage
    median_brightness: float


class BackgroundSubtractor:
    """Sample-based background subtraction with a per-pixel adaptive threshold.

    Stores up to `SAMPLE_COUNT` feature images, at least `SAMPLE_INTERVAL_S` apart. A pixel's score
    is its minimum absolute difference from those samples, divided by `threshold`. Scores above 1
    are foreground. A recurring appearance (a branch, a shaking edge) soon matches a sample, and a
    persistent one (a new digit, a lamp) matches within a second.

    For each sampled frame, call `compute_scores`, `update_noise` and `erase_objects` in that order.

    Args:
        features: of the first frame.
        unmasked: false where the camera's masks exclude the pixel.

    Attributes:
        noise_threshold: (h, w) float32, the largest difference that noise explains. It follows
            the global noise immediately, and each pixel's own over `MAX_TIME_CONSTANT_S`.
        contrast: (h, w) float32, the 3×3 morphological gradient of the oldest sample.
        threshold: (h, w) float32, `noise_threshold` plus a margin at edges.
    """

    def __init__(self, features: FeatureImage, time_s: float, unmasked: Mask) -> None:
        first_sample = BackgroundSample(time_s, features, estimate_median_brightness(features))
        self._samples = deque([first_sample], SAMPLE_COUNT)
        self._object_masks: deque[Mask] = deque(maxlen=CLEANUP_DEPTH)  # of the newest samples
        self._start_time_s = self._noise_update_time_s = time_s
        self._min_threshold: Plane = np.where(unmasked, MIN_THRESHOLD, np.inf).astype(np.float32)
        self._pixel_noise = np.zeros(unmasked.shape, np.float32)
        self._difference = self._pixel_noise
        self.contrast = self._compute_contrast()
        self.noise_threshold = self.threshold = self._min_threshold

    @property
    def warmup_fraction(self) -> float:
        """Confidence in the model, from 0 to 1. With few samples, any change is foreground."""
        return min(len(self._samples) / WARMUP_SAMPLE_COUNT, 1) ** 0.5

    def compute_scores(self, features: FeatureImage, time_s: float) -> Plane:
        """Return (h, w) float32 foreground scores, and store `features` if a sample is due."""
        samples = self._samples
        brightness = estimate_median_brightness(features)
        aged_samples = [
            sample for sample in samples if time_s - sample.time_s >= SAMPLE_INTERVAL_S
        ] or [samples[0]]
        first_sample, *other_samples = [
            sample
            for sample in aged_samples
            if abs(sample.median_brightness - brightness) < MAX_BRIGHTNESS_DIFFERENCE
        ] or aged_samples
        min_difference = cv2.absdiff(features, first_sample.features)
        for sample in other_samples:
            cv2.min(min_difference, cv2.absdiff(features, sample.features), min_difference)
        if time_s - samples[-1].time_s >= SAMPLE_INTERVAL_S:
            samples.append(BackgroundSample(time_s, features, brightness))
            self.contrast = self._compute_contrast()
        difference = min_over_channels(min_difference)
        noise = np.maximum(self._pixel_noise, estimate_quantile(difference, NOISE_QUANTILE))
        self.noise_threshold = cv2.scaleAdd(noise, NOISE_GAIN, self._min_threshold)
        self.threshold = cv2.scaleAdd(self.contrast, CONTRAST_GAIN, self.noise_threshold)
        self._difference = difference.astype(np.float32)
        return self._difference / self.threshold

    def update_noise(self, time_s: float, object_mask: Mask) -> None:
        """Add the latest differences outside `object_mask` to each pixel's moving average."""
        time_constant_s = min(
            time_s - self._start_time_s + INITIAL_TIME_CONSTANT_S, MAX_TIME_CONSTANT_S
        )
        learning_rate = (time_s - self._noise_update_time_s) / time_constant_s
        self._noise_update_time_s = time_s
        observed_noise = cv2.blur(cv2.min(self._difference, self.threshold), (3, 3))
        np.copyto(observed_noise, self._pixel_noise, where=object_mask)
        cv2.accumulateWeighted(observed_noise, self._pixel_noise, min(learning_rate, 1.0))

    def erase_objects(self, time_s: float, object_mask: Mask, traffic_mask: Mask) -> None:
        """Erase moving objects from all but the newest samples, so that they differ on return.

        `traffic_mask` is erased from the newest sample too, or each car would hide the next. Does
        nothing unless the frame at `time_s` was stored as a sample.
        """
        samples = self._samples
        if samples[-1].time_s != time_s:
            return
        if traffic_mask.any() and len(samples) > 1:
            samples[-1] = _replace_pixels(samples[-1], traffic_mask, samples[-2])
        self._object_masks.append(object_mask & ~traffic_mask)
        if len(self._object_masks) == CLEANUP_DEPTH and (old_mask := self._object_masks[0]).any():
            samples[-CLEANUP_DEPTH] = _replace_pixels(
                samples[-CLEANUP_DEPTH], old_mask, samples[-1]
            )

    def transfer_appearance(self, before: FeatureImage, after: FeatureImage) -> None:
        """Convert the samples across a discontinuity between `before` and `after`."""
        for index, sample in enumerate(list(self._samples)):
            features = apply_appearance_change(sample.features, before, after)
            brightness = estimate_median_brightness(features)
            self._samples[index] = BackgroundSample(sample.time_s, features, brightness)
        self.contrast = self._compute_contrast()

    def get_features_before(self, time_s: float) -> FeatureImage:
        """Return the newest sample at or before `time_s`, or else the oldest one."""
        earlier = [sample for sample in self._samples if sample.time_s <= time_s]
        return (earlier[-1] if earlier else self._samples[0]).features

    def get_recent_features(self, count: int) -> list[FeatureImage]:
        """Return up to `count` of the newest samples, oldest first."""
        return [sample.features for sample in self._samples][-count:]

    def _compute_contrast(self) -> Plane:
        log_luma = self._samples[0].features[: len(self._min_threshold)]
        return cv2.morphologyEx(log_luma, cv2.MORPH_GRADIENT, _GRADIENT_KERNEL).astype(np.float32)


def _replace_pixels(
    sample: BackgroundSample, mask: Mask, source: BackgroundSample
) -> BackgroundSample:
    """Return `sample` with the pixels of `source` under `mask`, in both channels."""
    features = np.where(np.tile(mask, (2, 1)), source.features, sample.features)
    return sample._replace(features=features)
