"""The state machine that starts, sustains and ends the activity events of one zone.

`detector.SegmentAnalyzer` drives it with the few frames per second that it samples. Masks, planes
and feature images have the downscaled size (h, w) of `background`. Three terms recur:

    moving object     a blob whose trajectory `tracking.BlobTracker` has confirmed
    occupied pixels   those that an object has covered and that still differ from the empty scene
    residual motion   change in occupied pixels, such as the sway of a person who stands
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from .background import FeatureImage, Mask, Plane, min_over_channels
from .event import EndReason, Event, FramePosition
from .event_image import EventImageAccumulator
from .tracking import Blob, Trajectory

MIN_OVERLAP_FRACTION = 0.25  # of the blob, or of the zone if that is smaller
MIN_RESIDUAL_PIXEL_COUNT = 4  # changed pixels; or √(occupied pixel count) / 3, if that is more
MIN_TRACKED_PIXEL_COUNT = 2  # replaces that limit while a moving object is in the zone
RESIDUAL_THRESHOLD_GAIN = 1.75  # one reference image is noisier than the nearest of many samples
NOISE_PEAK_RATIO = 6.0  # peak noise over median noise
MAX_THRESHOLD_RATIO = 3  # the most that an object's own noise can raise the threshold by
EMPTY_ZONE_TIMEOUT_S = 1.2  # time without motion that ends an event in an unoccupied zone
OCCUPIED_ZONE_TIMEOUT_S = 3.0  # time without motion that ends an event in an occupied zone
MAX_ONSET_LEAD_S = 1.0  # how far the onset of optical flow may backdate a start
MAX_END_CORRECTION_S = 0.8  # how far the last frame with optical flow may backdate an end
MAX_STATIONARY_EVENT_S = 120.0  # the longest that residual motion alone keeps an event open


@dataclass(slots=True)
class SampledFrame:
    """A frame that the detector has analyzed.

    Attributes:
        rgb: (H, W, 3) uint8, or None once it has been released to save memory.
        idle_until: the end of the run of frames without optical flow that follows it, or its own
            position if there is none.
        damaged: its `Frame.damaged`.
    """

    position: FramePosition
    rgb: NDArray[np.uint8] | None
    idle_until: FramePosition
    damaged: bool


class Observation(NamedTuple):
    """The analysis of the latest sampled frame, shared by all zones."""

    position: FramePosition
    last_flow: FramePosition  # the latest frame with nonzero flow energy
    rgb: NDArray[np.uint8]  # (H, W, 3), at the frame's full size
    features: FeatureImage  # (2 h, w), from `compute_feature_image`
    noise_threshold: Plane  # `BackgroundSubtractor.noise_threshold`
    foreground: Mask  # the pixels that differ from the background model
    occupied: Mask  # from `OccupancyMask.update`, for the whole frame
    damaged: bool  # `Frame.damaged`
    has_light_change: bool  # since the previous sampled frame


class Zone:
    """A moving object starts an event, and residual motion in the occupied pixels sustains it.

    Call `start_event`, then `update_event` for that sampled frame and each later one, and
    `end_event` once `update_event` returns True or the segment ends.

    Attributes:
        mask: the zone's pixels, excluding the camera's masks.
        level: the fraction of the zone that is in motion; 0 outside an event.
        event: the open event, if any.
    """

    # Set by `start_event` and its first `update_event`, and valid only while `event` is open.
    _accumulator: EventImageAccumulator
    _peak_level: float
    _last_motion: FramePosition  # the latest sampled frame with residual motion
    _last_object_s: float  # the time of the latest sampled frame with a moving object

    def __init__(self, name: str, mask: Mask) -> None:
        self.name = name
        self.mask = mask
        self.level = 0.0
        self.event: Event | None = None
        self._area = max(int(np.count_nonzero(mask)), 1)
        # The features at the last motion. Comparing with them lets slow motion accumulate.
        self._reference: FeatureImage | None = None
        self._tentative_end: FramePosition | None = None  # cleared by further motion
        self._previous_end_s = -np.inf  # when the previous event was closed
        self._is_occluded = False  # decoder damage may be hiding the event's object
        self._last_occluded_s = -np.inf  # the timeout is measured from here at the earliest

    def contains_blob(self, blob: Blob) -> bool:
        """Return whether `blob` overlaps the zone by `MIN_OVERLAP_FRACTION` or more."""
        return blob.count_overlap(self.mask) >= MIN_OVERLAP_FRACTION * min(blob.area, self._area)

    def start_event(
        self,
        trajectories: Sequence[Trajectory],
        history: Sequence[SampledFrame],
        flow_onset: FramePosition,
    ) -> Event:
        """Open an event, backdated to just before the first of `trajectories` entered the zone.

        Args:
            trajectories: those of the moving objects that are in the zone now; at least one.
            history: the recent sampled frames, oldest first. `update_event` adds the last one to
                the event's image, so this method adds only the others.
            flow_onset: where the current run of optical flow began. An object that starts from
                rest becomes foreground only after a delay, so this can be the better start.
        """
        entry_s = min(
            time_s
            for trajectory in trajectories
            for time_s, blob in trajectory
            if self.contains_blob(blob)
        )
        frames = [frame for frame in history if frame.position.time_s >= self._previous_end_s]
        count_before_entry = sum(frame.position.time_s < entry_s for frame in frames)
        frames = frames[max(count_before_entry - 1, 0) :]
        start = frames[0].idle_until
        began_inside = any(self.contains_blob(trajectory[0].blob) for trajectory in trajectories)
        min_start_s = max(self._previous_end_s, start.time_s - MAX_ONSET_LEAD_S)
        if began_inside and min_start_s <= flow_onset.time_s < start.time_s:
            start = flow_onset
        self.event = Event("activity", self.name, start)
        self._accumulator, self._peak_level = EventImageAccumulator(), 0.0
        for frame in frames[:-1]:
            if frame.rgb is not None:
                priority = _compute_frame_priority(None, 0.0, damaged=frame.damaged)
                self._accumulator.add_frame(frame.rgb, frame.position.index, priority)
        return self.event

    def handle_discontinuity(self, after: FeatureImage, *, damaged: bool) -> None:
        """Continue across a discontinuity that ends with `after`, without counting it as motion.

        If `after` is `damaged` it may hide the object. The event then cannot time out until the
        object is detected again or the damage is over.
        """
        if self._reference is not None:
            self._reference = after
            self._is_occluded = damaged

    def update_event(self, observation: Observation, object_energy: float | None) -> bool:
        """Add a sampled frame to the open event, and return whether the event has timed out.

        Args:
            object_energy: the flow energy of the moving objects in the zone; None without any.
        """
        now, occupied = observation.position, observation.occupied & self.mask
        has_object = object_energy is not None
        self.level = int(np.count_nonzero(observation.foreground & occupied)) / self._area
        self._peak_level = max(self._peak_level, self.level)
        priority = _compute_frame_priority(object_energy, self.level, damaged=observation.damaged)
        self._accumulator.add_frame(observation.rgb, now.index, priority)
        self._is_occluded = self._is_occluded and observation.damaged and not object_energy
        if self._is_occluded:
            self._last_occluded_s = now.time_s
        if observation.has_light_change and not has_object and self._reference is not None:
            self._reference = observation.features
        if self._reference is None or _has_residual_motion(
            observation, self._reference, occupied, has_object=has_object
        ):
            self._reference, self._last_motion = observation.features, now
            self._tentative_end = None
        elif self._tentative_end is None:
            end = self._last_motion.interpolate_to(now, 0.5)
            if 0 < end.time_s - observation.last_flow.time_s < MAX_END_CORRECTION_S:
                end = observation.last_flow
            self._tentative_end = end
        if has_object:
            self._last_object_s = now.time_s
            return False
        timeout_s = OCCUPIED_ZONE_TIMEOUT_S if occupied.any() else EMPTY_ZONE_TIMEOUT_S
        idle_s = now.time_s - max(self._last_motion.time_s, self._last_occluded_s)
        return idle_s >= timeout_s or now.time_s - self._last_object_s > MAX_STATIONARY_EVENT_S

    def end_event(self, reason: EndReason, now: FramePosition) -> Event:
        """Close the open event, and return it."""
        assert self.event
        image = self._accumulator.compute_image()
        event = self.event.with_end(
            self._tentative_end or now, reason, image, strength=self._peak_level
        )
        self.event = self._reference = None
        self.level, self._previous_end_s, self._is_occluded = 0.0, now.time_s, False
        del self._accumulator
        return event


def _compute_frame_priority(
    object_energy: float | None, level: float, *, damaged: bool
) -> tuple[bool, float, bool, float]:
    """Return the sort key whose maximum selects the frame that an event's image shows.

    In order, it prefers: an intact frame with a moving object, a higher `object_energy`, an intact
    frame, and a higher `level`.
    """
    return not damaged and object_energy is not None, object_energy or 0, not damaged, level


def _has_residual_motion(
    observation: Observation, reference: FeatureImage, occupied: Mask, *, has_object: bool
) -> bool:
    """Return whether enough `occupied` pixels differ from `reference`.

    With a moving object in the zone (`has_object`), the difference threshold and the required
    pixel count are both lower.
    """
    differences = min_over_channels(cv2.absdiff(observation.features, reference))[occupied]
    if not (count := len(differences)):
        return False
    if has_object:
        gain, min_count = 1.0, float(MIN_TRACKED_PIXEL_COUNT)
    else:
        gain, min_count = RESIDUAL_THRESHOLD_GAIN, max(MIN_RESIDUAL_PIXEL_COUNT, count**0.5 / 3)
    min_threshold = gain * observation.noise_threshold[occupied]
    # A dark object is noisier than the background that it hides. Most of it is static, so the
    # median difference measures its noise.
    peak_noise = NOISE_PEAK_RATIO * float(np.partition(differences, count // 2)[count // 2])
    threshold = np.clip(peak_noise, min_threshold, MAX_THRESHOLD_RATIO * min_threshold)
    return bool(np.count_nonzero(differences > threshold) >= min_count)
