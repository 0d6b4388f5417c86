"""`ActivityDetector`: background subtraction, blob tracking and per-zone events for one camera."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import cycle

import cv2
import numpy as np

from flowprofile.stream.frame import Frame
from flowprofile.stream.motion import Motion

from .background import (
    BackgroundSubtractor,
    Mask,
    apply_appearance_change,
    compute_feature_image,
    estimate_median_brightness,
    min_over_channels,
)
from .event import EndReason, Event, FramePosition, FramePositionTracker
from .masks import LaneMask, OccupancyMask, PeriodicMotionMask
from .polygons import DEFAULT_ZONE_NAME, FULL_FRAME_POLYGON, Polygon, rasterize_polygons
from .tracking import Blob, BlobTracker, EdgeJitterEstimator, Trajectory, find_blobs
from .zones import Observation, SampledFrame, Zone

# Intervals between sampled frames
FAST_INTERVAL_S = 0.07  # after a new blob appears, or when optical flow resumes
TRACKING_INTERVAL_S = 0.23  # while there are blobs
SCAN_INTERVAL_S = 0.31  # while there is optical flow but no blob
IDLE_INTERVAL_S = 0.39  # while there is no optical flow
# While every zone has an event. They vary, so that periodic motion cannot alias to a still image.
STAGGERED_INTERVALS_S = (0.39, 0.31, 0.43, 0.35, 0.47)

RETAINED_IMAGE_COUNT = 10  # sampled frames that keep their pixels, for a backdated event's image
STABLE_DETECTION_COUNT = 4  # detections of similar area that start an event in a damaged frame
MAX_AREA_RATIO = 1.5  # among those detections
MIN_CROSSING_FRACTION = 1 / 3  # of the diagonal; without a rhythm zone, no machine part goes so far
MIN_LIGHT_CHANGE = 10  # levels; only illumination gives a higher median difference between samples

# Repeated frames
MAX_REPEAT_CHANGE_RATIO = 0.25  # a repeat changes less area than this, relative to the last image
REPEAT_INTERVAL_TOLERANCE = 1.25  # times the recent interval between new images
DEFAULT_REPEAT_TIMEOUT_S = 1.1  # used while that interval is unknown
MAX_IMAGE_INTERVAL_S = 2.5  # a longer interval is a still scene, not a slow sensor


class ActivityDetector:
    """Detects objects that travel, or keep changing in one position, in one camera's frames.

    Args:
        zones: each has its own events. Without any, the full frame is the zone "all".
        masks: regions that are ignored.
    """

    def __init__(
        self, zones: Mapping[str, Polygon] | None = None, masks: Mapping[str, Polygon] | None = None
    ) -> None:
        self._zones = dict(zones or {DEFAULT_ZONE_NAME: FULL_FRAME_POLYGON})
        self._masks = list((masks or {}).values())
        self._segment: SegmentAnalyzer | None = None
        self._positions = FramePositionTracker()

    @property
    def levels(self) -> dict[str, float]:
        """The fraction of each zone that is in motion now. It is 0 outside an event."""
        if self._segment is None:
            return dict.fromkeys(self._zones, 0.0)
        return {zone.name: zone.level for zone in self._segment.zones}

    def push(self, frame: Frame, motion: Motion, *, rhythm_zone: str | None = None) -> list[Event]:
        """Process the next frame, and return the event starts and ends detected with it.

        Args:
            rhythm_zone: the zone, or "all", that has an open rhythm event. The moving parts of
                its machine start no activity.
        """
        previous_position = self._positions.position
        now, is_cut = self._positions.advance(frame, motion)
        if self._segment and not is_cut:
            return self._segment.process_frame(frame, motion, now, rhythm_zone)
        events = self._segment.end_events("cut", previous_position) if self._segment else []
        self._segment = SegmentAnalyzer(frame, now, self._zones, self._masks)
        return events

    def finish(self, reason: EndReason = "shutdown") -> list[Event]:
        """End the open events. The next frame starts a new background model."""
        segment, self._segment = self._segment, None
        return segment.end_events(reason, self._positions.position) if segment else []


class SegmentAnalyzer:
    """The detector's state between two cuts, created from the first `frame` after one.

    It samples a few frames per second, at an adaptive rate. Each passes through background
    subtraction, blob extraction, tracking and the zones' state machines.
    """

    def __init__(
        self,
        frame: Frame,
        now: FramePosition,
        zones: Mapping[str, Polygon],
        masks: Iterable[Polygon],
    ) -> None:
        features = compute_feature_image(frame)
        self._size = size = len(features) // 2, features.shape[1]
        unmasked = ~rasterize_polygons(masks, size)
        self.zones = [
            Zone(name, rasterize_polygons([polygon], size) & unmasked)
            for name, polygon in zones.items()
        ]
        self._interval_s = TRACKING_INTERVAL_S
        self._staggered_intervals_s = cycle(STAGGERED_INTERVALS_S)
        self._flow_onset = self._last_flow = now  # the ends of the latest run of frames with flow
        self._features = features  # of the latest sampled frame
        self._background = BackgroundSubtractor(features, now.time_s, unmasked)
        self._tracker = BlobTracker(size)
        self._periodic_motion = PeriodicMotionMask(size, now.time_s)
        self._occupancy: OccupancyMask | None = None  # while any zone has an event
        self._lanes = LaneMask(size)
        self._repeats = RepeatDetector()
        self._previous_frame = frame.replace(resident={})  # which keeps no GPU batch alive
        self._frame_before_jump: Frame | None = None  # set during a run of discontinuities
        # The sampled frames, from the last one before the oldest track.
        self._history = deque([SampledFrame(now, frame.rgb, now, frame.damaged)])

    def process_frame(
        self, frame: Frame, motion: Motion, now: FramePosition, rhythm_zone: str | None
    ) -> list[Event]:
        """Call for every frame. Analyzes it only if the sampling interval has elapsed."""
        previous_frame, self._previous_frame = self._previous_frame, frame.replace(resident={})
        if motion.discontinuity or frame.damaged != previous_frame.damaged:
            self._frame_before_jump = self._frame_before_jump or previous_frame
            return []
        if self._frame_before_jump:
            self._transfer_appearance(self._frame_before_jump, previous_frame)
            self._frame_before_jump = None
        last_sampled = self._history[-1]
        if motion.energy:
            if now.time_s - self._last_flow.time_s > IDLE_INTERVAL_S:
                self._flow_onset = last_sampled.idle_until
            self._last_flow = now
        elif self._last_flow.time_s <= last_sampled.position.time_s:
            last_sampled.idle_until = now
        if self._repeats.is_repeat(motion.moving, now.time_s):
            return []
        interval_s = self._interval_s if motion.energy else IDLE_INTERVAL_S
        if now.time_s - last_sampled.position.time_s < interval_s:
            return []
        return self._analyze_frame(frame, motion, now, rhythm_zone)

    def end_events(self, reason: EndReason, now: FramePosition) -> list[Event]:
        return [zone.end_event(reason, now) for zone in self.zones if zone.event]

    def _transfer_appearance(self, frame_before: Frame, frame_after: Frame) -> None:
        """Apply the change between two frames to all stored features, so that none reports it."""
        before, after = compute_feature_image(frame_before), compute_feature_image(frame_after)
        self._features = apply_appearance_change(self._features, before, after)
        self._background.transfer_appearance(before, after)
        if self._occupancy:
            self._occupancy.transfer_appearance(before, after)
        for zone in self.zones:
            zone.handle_discontinuity(after, damaged=frame_after.damaged)

    def _analyze_frame(
        self, frame: Frame, motion: Motion, now: FramePosition, rhythm_zone: str | None
    ) -> list[Event]:
        background, features = self._background, compute_feature_image(frame)
        scores = background.compute_scores(features, now.time_s)
        difference, self._features = cv2.absdiff(features, self._features), features
        changed = min_over_channels(difference) > background.threshold
        # Decoder artifacts also change in one position, so in a damaged frame objects must travel.
        trusted_changes = np.zeros_like(changed) if frame.damaged else changed
        blobs = find_blobs(scores, trusted_changes, background.warmup_fraction)
        jitter = EdgeJitterEstimator(features, background)
        trajectories = self._tracker.update_tracks(blobs, now.time_s, jitter)
        self._append_history(SampledFrame(now, frame.rgb, now, frame.damaged))
        object_mask = self._update_background(blobs, trajectories, changed, now.time_s)

        self._periodic_motion.update(changed, now.time_s, is_running=bool(rhythm_zone))
        machine_mask = self._get_machine_mask(rhythm_zone) if rhythm_zone else None
        new_blobs = self._tracker.new_blobs
        if machine_mask is not None:
            trajectories = [
                trajectory
                for trajectory in trajectories
                if _is_separate_from_machine(trajectory, machine_mask)
                or (rhythm_zone == DEFAULT_ZONE_NAME and _is_crossing(trajectory, self._size))
            ]
            new_blobs = [blob for blob in new_blobs if not blob.is_mostly_in(machine_mask)]
        self._lanes.update(trajectories)

        trajectories_by_zone = {
            zone: [
                trajectory for trajectory in trajectories if zone.contains_blob(trajectory[-1].blob)
            ]
            for zone in self.zones
        }
        events = [
            zone.start_event(inside, self._history, self._flow_onset)
            for zone, inside in trajectories_by_zone.items()
            if inside
            and not zone.event
            and (not frame.damaged or any(map(_has_stable_area, inside)))
        ]
        self._interval_s = self._select_interval(motion, blobs, new_blobs)
        active_zones = [zone for zone in self.zones if zone.event]
        if not active_zones:
            self._occupancy = None
            return []

        if not self._occupancy:
            first_detection_s = min(trajectory[0].time_s for trajectory in trajectories)
            empty_scene = background.get_features_before(first_detection_s - TRACKING_INTERVAL_S)
            self._occupancy = OccupancyMask(empty_scene)
        observation = Observation(
            position=now,
            last_flow=self._last_flow,
            rgb=frame.rgb,
            features=features,
            noise_threshold=background.noise_threshold,
            foreground=scores > 1,
            occupied=self._occupancy.update(
                features, background.threshold, object_mask, machine_mask
            ),
            damaged=frame.damaged,
            has_light_change=estimate_median_brightness(difference) > MIN_LIGHT_CHANGE,
        )
        for zone in active_zones:
            energies = [
                _compute_blob_energy(motion, trajectory[-1].blob, self._size)
                for trajectory in trajectories_by_zone[zone]
            ]
            if zone.update_event(observation, sum(energies) if energies else None):
                events.append(zone.end_event("stopped", now))
        return events

    def _update_background(
        self, blobs: list[Blob], trajectories: list[Trajectory], changed: Mask, time_s: float
    ) -> Mask:
        """Update the model, excluding confirmed objects and large blobs. Return their pixels."""
        object_mask = np.zeros(self._size, bool)
        confirmed_blobs = [trajectory[-1].blob for trajectory in trajectories]
        for blob in confirmed_blobs + [blob for blob in blobs if blob.is_large]:
            object_mask[blob.window] |= blob.mask
        excluded = object_mask | self._occupancy.mask if self._occupancy else object_mask
        self._background.update_noise(time_s, excluded)
        traffic_mask = self._lanes.select_traffic(blobs, changed, time_s)
        self._background.erase_objects(time_s, object_mask, traffic_mask)
        return object_mask

    def _select_interval(self, motion: Motion, blobs: list[Blob], new_blobs: list[Blob]) -> float:
        """Return the time until the next sampled frame, if that frame has optical flow."""
        if self._periodic_motion.is_calibrating:
            return FAST_INTERVAL_S
        if all(zone.event for zone in self.zones):
            return next(self._staggered_intervals_s)
        if new_blobs or not motion.energy:
            return FAST_INTERVAL_S
        return TRACKING_INTERVAL_S if blobs else SCAN_INTERVAL_S

    def _get_machine_mask(self, rhythm_zone: str) -> Mask:
        for zone in self.zones:
            if zone.name == rhythm_zone:
                return self._periodic_motion.mask & zone.mask
        return self._periodic_motion.mask

    def _append_history(self, sampled_frame: SampledFrame) -> None:
        history = self._history
        history.append(sampled_frame)
        oldest_track_s = min((track[0].time_s for track in self._tracker.tracks), default=np.inf)
        while len(history) > 1 and history[1].position.time_s < oldest_track_s:
            history.popleft()
        if len(history) > RETAINED_IMAGE_COUNT:
            history[-RETAINED_IMAGE_COUNT - 1].rgb = None


class RepeatDetector:
    """Detects frames that repeat the last image, as in video padded to a higher frame rate.

    A re-encoded repeat is indistinguishable from a scene that has stopped. So an unchanged frame
    counts as a repeat only until the next new image is overdue. At the sensor's own rate, that is
    immediately.
    """

    def __init__(self) -> None:
        self._image_time_s = -math.inf
        self._changed_fraction = 0.0
        self._timeout_s = 0.0
        self._is_previous_new = False
        self._intervals_s: deque[float] = deque(maxlen=2)  # 0 where no frame lay between

    def is_repeat(self, changed_fraction: float, time_s: float) -> bool:
        """Call once for every frame, in order. `changed_fraction` is its `Motion.moving`."""
        interval_s = time_s - self._image_time_s
        is_adjacent, self._is_previous_new = self._is_previous_new, False
        is_unchanged = changed_fraction < MAX_REPEAT_CHANGE_RATIO * self._changed_fraction
        if is_unchanged and interval_s < self._timeout_s:
            return True
        if changed_fraction:
            if interval_s > MAX_IMAGE_INTERVAL_S:
                self._intervals_s.clear()
                self._timeout_s = DEFAULT_REPEAT_TIMEOUT_S
            else:
                self._intervals_s.append(0.0 if is_adjacent else interval_s)
                self._timeout_s = REPEAT_INTERVAL_TOLERANCE * max(self._intervals_s)
            self._is_previous_new = True
            self._image_time_s, self._changed_fraction = time_s, changed_fraction
        return False


def _is_separate_from_machine(trajectory: Trajectory, machine_mask: Mask) -> bool:
    """Return whether it has two detections outside `machine_mask`. It may be overlapping it now."""
    return sum(not blob.is_mostly_in(machine_mask) for _, blob in trajectory) >= 2


def _is_crossing(trajectory: Trajectory, size: tuple[int, ...]) -> bool:
    """Return whether it spans `MIN_CROSSING_FRACTION` of the diagonal of `size` (h, w)."""
    displacement = trajectory[-1].blob.measure_displacement(trajectory[0].blob)
    return displacement >= MIN_CROSSING_FRACTION * math.hypot(*size)


def _has_stable_area(trajectory: Trajectory) -> bool:
    """Return whether it keeps its area, unlike artifacts that line up by chance."""
    areas = [blob.area for _, blob in trajectory[-STABLE_DETECTION_COUNT:]]
    return len(areas) == STABLE_DETECTION_COUNT and max(areas) <= MAX_AREA_RATIO * min(areas)


def _compute_blob_energy(motion: Motion, blob: Blob, size: tuple[int, ...]) -> float:
    """Return Σ (u² + v²) over the coarse flow cells under `blob`, in a frame of `size` (h, w)."""
    if (coarse := motion.coarse) is None:
        return 0.0
    rows, columns = (
        slice(span.start * cell_count // pixel_count, -(-span.stop * cell_count // pixel_count))
        for span, cell_count, pixel_count in zip(blob.window, coarse.shape, size, strict=False)
    )
    return float(np.square(coarse[rows, columns]).sum())
