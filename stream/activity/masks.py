"""Masks that the activity detector learns: occupied pixels, traffic lanes and machine parts."""

import math

import cv2
import numpy as np

from .background import FeatureImage, Mask, Plane, apply_appearance_change, min_over_channels
from .tracking import MIN_CHANGED_FRACTION, Blob, Trajectory

MIN_TRAFFIC_SPEED = 0.1  # frame diagonals per second
MIN_TRAFFIC_OBJECT_COUNT = 2  # a single object hides no other
LANE_EXPIRY_S = 4.0  # after the last fast object; about the time that the background samples span

IDLE_TIME_CONSTANT_S = 8.0  # decay of a pixel's motion score without a rhythm
RUNNING_TIME_CONSTANT_S = 60.0  # decay of that score during a rhythm
CALIBRATION_S = 2.0  # of dense sampling after a rhythm is found, for the parts missed so far
ENTRY_DUTY_CYCLE = 0.25  # fraction of the time that a pixel must change to become a machine part
EXIT_DUTY_CYCLE = 0.05  # fraction of the time that it must change to remain one
MIN_PART_SCORE = math.exp(-1)  # a score of 1 decays to this in one time constant

_EROSION_KERNEL = np.ones((2, 2), np.uint8)
_OPENING_KERNEL = np.ones((3, 3), np.uint8)
_DILATION_KERNEL = np.ones((7, 7), np.uint8)


class OccupancyMask:
    """The pixels that objects have covered, for as long as they differ from `empty_scene`.

    It keeps track of an object that has stopped, which the background model soon absorbs.

    Attributes:
        mask: those pixels, dilated.
    """

    def __init__(self, empty_scene: FeatureImage) -> None:
        self._empty_scene = empty_scene
        self.mask = np.zeros((len(empty_scene) // 2, empty_scene.shape[1]), bool)

    def transfer_appearance(self, before: FeatureImage, after: FeatureImage) -> None:
        """Convert the empty scene across a discontinuity between `before` and `after`."""
        self._empty_scene = apply_appearance_change(self._empty_scene, before, after)

    def update(
        self, features: FeatureImage, threshold: Plane, object_mask: Mask, machine_mask: Mask | None
    ) -> Mask:
        """Update `mask`, and return the union of its previous value and `object_mask`.

        Args:
            threshold: the difference from the empty scene above which a pixel is occupied.
            machine_mask: the parts of a running machine. They never stop, so they are excluded.
        """
        differs = min_over_channels(cv2.absdiff(features, self._empty_scene)) > threshold
        candidates = self.mask | object_mask
        if machine_mask is not None:
            candidates &= ~machine_mask
        occupied = cv2.morphologyEx(
            (candidates & differs).view(np.uint8), cv2.MORPH_OPEN, _OPENING_KERNEL
        )
        self.mask = cv2.dilate(occupied | object_mask, _DILATION_KERNEL).view(np.bool_)
        return candidates


class LaneMask:
    """The pixels that fast objects have recently covered, in a frame of `size` (h, w).

    It keeps dense traffic out of the background model, where each car would hide the next.
    """

    def __init__(self, size: tuple[int, ...]) -> None:
        self._expiry_s = np.full(size, -math.inf)
        self._min_speed = MIN_TRAFFIC_SPEED * math.hypot(*size)

    def update(self, trajectories: list[Trajectory]) -> None:
        """Add the boxes of each trajectory whose last step was at `MIN_TRAFFIC_SPEED` or more."""
        for trajectory in trajectories:
            (previous_time_s, previous_blob), (time_s, newest_blob) = trajectory[-2:]
            displacement = newest_blob.measure_displacement(previous_blob)
            if displacement >= self._min_speed * (time_s - previous_time_s):
                for _, blob in trajectory:
                    self._expiry_s[blob.window] = time_s + LANE_EXPIRY_S

    def select_traffic(self, blobs: list[Blob], changed: Mask, time_s: float) -> Mask:
        """Return the boxes of the `blobs` that move in a lane, whether confirmed or not.

        `changed` is relative to the previous sampled frame. A parked object is excluded.
        """
        windows = [
            blob.window
            for blob in blobs
            if self._expiry_s[blob.window].max() > time_s
            and blob.count_overlap(changed) > MIN_CHANGED_FRACTION * blob.area
        ]
        mask = np.zeros(self._expiry_s.shape, bool)
        if len(windows) >= MIN_TRAFFIC_OBJECT_COUNT:
            for window in windows:
                mask[window] = True
        return mask


class PeriodicMotionMask:
    """The moving parts of a machine, in a frame of `size` (h, w), from a motion history image.

    Pixels that were changing when a rhythm was found belong to the machine. After that, a leaky
    integrator with hysteresis admits only pixels that change often, so a passing object is no part.
    """

    def __init__(self, size: tuple[int, int], time_s: float) -> None:
        self._time_s = self._last_idle_time_s = time_s
        self._scores = np.zeros(size, np.float32)

    @property
    def mask(self) -> Mask:
        return self._scores > MIN_PART_SCORE

    @property
    def is_calibrating(self) -> bool:
        """Whether a rhythm was found within the last `CALIBRATION_S`."""
        return 0 < self._time_s - self._last_idle_time_s <= CALIBRATION_S

    def update(self, changed: Mask, time_s: float, *, is_running: bool) -> None:
        """Add the pixels that `changed` since the previous sampled frame."""
        elapsed_s, self._time_s = time_s - self._time_s, time_s
        if not is_running:
            self._last_idle_time_s = time_s
        time_constant_s = RUNNING_TIME_CONSTANT_S if is_running else IDLE_TIME_CONSTANT_S
        self._scores *= math.exp(-elapsed_s / time_constant_s)
        denoised = cv2.erode(changed.view(np.uint8), _EROSION_KERNEL)
        moving = cv2.dilate(denoised, _DILATION_KERNEL).view(np.bool_)
        if time_s - self._last_idle_time_s > CALIBRATION_S:
            scores = self._scores[moving]
            duty_cycles = np.where(scores > MIN_PART_SCORE, EXIT_DUTY_CYCLE, ENTRY_DUTY_CYCLE)
            gains = MIN_PART_SCORE * elapsed_s / RUNNING_TIME_CONSTANT_S / duty_cycles
            self._scores[moving] = np.minimum(scores + gains, 1)
        else:
            self._scores[moving] = 1
