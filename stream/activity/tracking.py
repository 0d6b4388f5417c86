"""Blob extraction and multi-object tracking, which separate moving objects from clutter.

Coordinates are pixels of the downscaled frame. A point is the complex number x + iy.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from flowprofile.stream.flow.grayscale import estimate_quantile

from .background import (
    MIN_THRESHOLD,
    BackgroundSubtractor,
    FeatureImage,
    Mask,
    Plane,
    min_over_channels,
)

# Blob extraction
MAX_BLOB_COUNT = 12  # per frame; the largest are tracked
MAX_PIXEL_SCORE = 3.0  # scores are clipped to this, so that one pixel cannot form a blob
MIN_MEAN_SCORE = 0.95  # over the 3×3 neighborhood of a blob's pixel
ISOLATION_RADIUS = 0.12  # frame diagonals
CORE_WINDOW_SIZE = 7  # pixels; a blob's core is where it fills most of this window
MIN_CORE_DENSITY = 0.7  # the fraction of that window
MIN_LARGE_CORE_AREA = 0.004  # fraction of the frame
MIN_LARGE_CORE_FRACTION = 0.35  # of the blob
MIN_CHANGING_CORE_AREA = 0.001  # fraction of the frame; a tree in a gust does not sustain this
MIN_CHANGED_FRACTION = 0.25  # of the blob, since the previous sampled frame

# Edge jitter
MIN_EDGE_CONTRAST = 12.0  # levels; a pixel with less would not show jitter
MIN_JITTER_RATIO = 0.2  # a shifted edge changes by this fraction of its contrast
JITTER_RADIUS = 0.1  # frame diagonals
JITTER_SAMPLE_COUNT = 3  # the background samples that are compared, spanning 1 to 2 s
STABLE_EDGE_PRIOR = 20  # pseudo-count of stable edge pixels, so that a few pixels do not decide

# Data association
MAX_TRACK_DURATION_S = 8.0  # so also the time that an object has to cover MIN_DISPLACEMENT
TRACK_TIMEOUT_S = 0.9  # without a detection
MAX_INITIAL_STEP = 0.3  # frame diagonals between a track's first two detections
REJECTION_COST = 2  # pairs with this association cost or more are not matched

# Trajectory validation
MIN_DISPLACEMENT = 0.02  # frame diagonals
HIGH_JITTER_DISPLACEMENT = 0.12  # frame diagonals, required from HIGH_JITTER on
HIGH_JITTER = 0.25  # fraction of shifted edges
LOW_JITTER = 0.1  # with more, a trajectory also needs a minimum duration
HIGH_JITTER_DURATION_S = 3.0  # that duration per unit of jitter, and so its upper bound
MIN_R_SQUARED = 0.85  # of position on time; one jump, as between digits, gives at most 0.8
MIN_EVIDENCE = 2.2  # sum of the blobs' squared isolation
MIN_NEW_BLOB_ISOLATION = 0.85
MIN_STATIONARY_DURATION_S = 1.2  # of change without displacement
MIN_STATIONARY_DETECTION_COUNT = 4

_MERGE_KERNEL = np.ones((5, 5), np.uint8)


@dataclass(slots=True)
class Blob:
    """A connected region of foreground pixels.

    Attributes:
        center: the centroid.
        window: the rows and columns of its bounding box, which has a margin of two pixels.
        mask: bool, of the shape of that box.
        edges: the box's left, right, top and bottom; None where it touches the frame's border.
        area: the number of pixels in `mask`.
        isolation: its fraction of the foreground within `ISOLATION_RADIUS`. Wind and camera shake
            produce many adjacent blobs, some of which line up by chance.
        is_large: it is too large and too compact to be twigs or shaking edges.
        is_changing: it has a compact core, and has changed again. A lamp changes only once.
    """

    center: complex
    window: tuple[slice, slice]
    mask: np.ndarray
    edges: tuple[int | None, ...]
    area: int
    isolation: float
    is_large: bool
    is_changing: bool

    def count_overlap(self, mask: Mask) -> int:
        """Return the number of its pixels that are set in the full-size `mask`."""
        return int(np.count_nonzero(mask[self.window] & self.mask))

    def is_mostly_in(self, mask: Mask) -> bool:
        return 2 * self.count_overlap(mask) > self.area

    def measure_displacement(self, earlier: Blob) -> float:
        """Return the translation since `earlier` that the centroid and both edges have in common.

        A blob that only grows or shrinks has none.
        """
        step, lengths = self.center - earlier.center, []
        for center_shift, axis in ((step.real, slice(0, 2)), (step.imag, slice(2, 4))):
            edge_pairs = zip(self.edges[axis], earlier.edges[axis], strict=True)
            edge_shifts = [
                new - old for new, old in edge_pairs if new is not None and old is not None
            ]
            shifts = [center_shift, *(edge_shifts or [0])]
            lengths.append(max(min(shifts), -max(shifts), 0))
        return math.hypot(*lengths)


def find_blobs(scores: Plane, changed: Mask, isolation_scale: float) -> list[Blob]:
    """Extract the connected components of the foreground, largest bounding box first.

    Args:
        scores: (h, w) float32, from `BackgroundSubtractor.compute_scores`.
        changed: the pixels that differ from the previous sampled frame.
        isolation_scale: multiplies each `Blob.isolation`.
    """
    smoothed = cv2.blur(np.minimum(scores, MAX_PIXEL_SCORE), (3, 3)) > MIN_MEAN_SCORE
    if not smoothed.any():
        return []
    contours, _ = cv2.findContours(
        cv2.dilate(smoothed.view(np.uint8), _MERGE_KERNEL),
        cv2.RETR_EXTERNAL,
        cv2.CHAIN_APPROX_SIMPLE,
    )
    boxes = sorted(map(cv2.boundingRect, contours), key=lambda box: -box[2] * box[3])
    frame_height, frame_width = scores.shape
    foreground = scores > 1
    radius = round(ISOLATION_RADIUS * math.hypot(frame_height, frame_width))
    min_large_area = MIN_LARGE_CORE_AREA * frame_height * frame_width
    min_changing_area = MIN_CHANGING_CORE_AREA * frame_height * frame_width
    blobs = []
    for left, top, width, height in boxes[:MAX_BLOB_COUNT]:
        right, bottom = left + width, top + height
        window = slice(top, bottom), slice(left, right)
        mask = smoothed[window]
        moments = cv2.moments(mask.view(np.uint8))
        area = int(moments["m00"])
        center = complex(left, top) + complex(moments["m10"], moments["m01"]) / area
        edges = (
            left or None,
            right % frame_width or None,
            top or None,
            bottom % frame_height or None,
        )
        own_count = np.count_nonzero(foreground[window])
        nearby_count = np.count_nonzero(foreground[_expand_box(top, bottom, left, right, radius)])
        isolation = float(isolation_scale * own_count / (nearby_count + 1))
        core_area = _compute_core_area(mask) if area > min_changing_area else 0
        is_large = core_area > max(min_large_area, MIN_LARGE_CORE_FRACTION * area)
        is_changing = core_area > min_changing_area and bool(
            np.count_nonzero(changed[window] & mask) > MIN_CHANGED_FRACTION * area
        )
        blobs.append(Blob(center, window, mask, edges, area, isolation, is_large, is_changing))
    return blobs


def _compute_core_area(mask: np.ndarray) -> int:
    size = CORE_WINDOW_SIZE
    counts = cv2.boxFilter(mask.view(np.uint8), -1, (size, size), normalize=False)
    return int(np.count_nonzero(counts > MIN_CORE_DENSITY * size * size))


def _expand_box(top: int, bottom: int, left: int, right: int, margin: int) -> tuple[slice, slice]:
    rows = slice(max(top - margin, 0), bottom + margin)
    return rows, slice(max(left - margin, 0), right + margin)


class EdgeJitterEstimator:
    """Measures the fraction of edge pixels that wind or camera shake has recently shifted.

    It describes one frame, and computes nothing until `estimate_jitter` is called.
    """

    def __init__(self, features: FeatureImage, background: BackgroundSubtractor) -> None:
        self._features = features
        self._background = background

    def estimate_jitter(self, blobs: Sequence[Blob]) -> float:
        """Return the jitter near `blobs` or in the whole frame, whichever is higher, from 0 to 1.

        The bounding box of `blobs` is excluded from both.
        """
        rows, columns = zip(*(blob.window for blob in blobs), strict=True)
        top, bottom = min(span.start for span in rows), max(span.stop for span in rows)
        left, right = min(span.start for span in columns), max(span.stop for span in columns)
        radius = round(JITTER_RADIUS * float(np.hypot(*self._background.contrast.shape)))
        neighborhood = _expand_box(top, bottom, left, right, radius)
        edge_counts, shifted_counts = (
            np.array([np.count_nonzero(mask), np.count_nonzero(mask[neighborhood])])
            - np.count_nonzero(mask[top:bottom, left:right])
            for mask in self._edge_masks
        )
        return float((shifted_counts / (edge_counts + STABLE_EDGE_PRIOR)).max())

    @cached_property
    def _edge_masks(self) -> tuple[Mask, Mask]:
        """All edge pixels, and those that have shifted."""
        contrast = self._background.contrast
        max_difference, *other_differences = (
            cv2.absdiff(self._features, sample)
            for sample in self._background.get_recent_features(JITTER_SAMPLE_COUNT)
        )
        for difference in other_differences:
            cv2.max(max_difference, difference, max_difference)
        change = min_over_channels(max_difference)
        noise = estimate_quantile(change, 0.25)  # the flattest regions change only by noise
        edges = contrast > MIN_EDGE_CONTRAST + 3 * noise
        return edges, edges & (change > MIN_THRESHOLD + 2.5 * noise + MIN_JITTER_RATIO * contrast)


class Detection(NamedTuple):
    time_s: float
    blob: Blob


Track = deque[Detection]  # associated detections, oldest first; it may be clutter
Trajectory = list[Detection]  # the suffix of a track that shows a moving object


class BlobTracker:
    """Greedy nearest-neighbor tracking with constant-velocity prediction.

    An object's steps add up, whereas those of a branch, a shaking edge or a digit cancel. So a
    track is confirmed by a linear fit of position on time, or by sustained change in one position.

    Args:
        size: (h, w).
    """

    def __init__(self, size: tuple[int, int]) -> None:
        self.tracks: list[Track] = []
        self._diagonal = math.hypot(*size)
        self._clutter_rate = 0.0  # tracks per second that end after one or two detections
        self._time_s = -math.inf  # of the latest update

    @property
    def new_blobs(self) -> list[Blob]:
        """Large or isolated blobs of young tracks, which may leave before they are confirmed."""
        blobs = (
            track[-1].blob
            for track in self.tracks
            if len(track) < 4 and track[-1].time_s == self._time_s
        )
        return [blob for blob in blobs if blob.is_large or blob.isolation > MIN_NEW_BLOB_ISOLATION]

    def update_tracks(
        self, blobs: list[Blob], time_s: float, jitter: EdgeJitterEstimator
    ) -> list[Trajectory]:
        """Associate `blobs` with tracks. Return the trajectory of each confirmed moving object."""
        candidates = sorted(
            (cost, track_index, blob_index)
            for track_index, track in enumerate(self.tracks)
            for blob_index, cost in enumerate(self._compute_association_costs(track, blobs, time_s))
            if cost < REJECTION_COST
        )
        tracks_by_blob: dict[int, Track] = {}
        unmatched = dict(enumerate(self.tracks))
        for _, track_index, blob_index in candidates:
            if track_index in unmatched and blob_index not in tracks_by_blob:
                tracks_by_blob[blob_index] = unmatched.pop(track_index)
        for blob_index, blob in enumerate(blobs):
            track = tracks_by_blob.setdefault(blob_index, deque())
            track.append(Detection(time_s, blob))
            while time_s - track[0].time_s > MAX_TRACK_DURATION_S:
                track.popleft()
        coasting = [
            track for track in unmatched.values() if time_s - track[-1].time_s < TRACK_TIMEOUT_S
        ]
        self.tracks = [*tracks_by_blob.values(), *coasting]
        clutter_count = sum(
            len(track) < 3 and track[-1].time_s == self._time_s for track in unmatched.values()
        )
        self._clutter_rate *= math.exp((self._time_s - time_s) / MAX_TRACK_DURATION_S)
        self._clutter_rate += clutter_count / MAX_TRACK_DURATION_S
        self._time_s = time_s
        trajectories = (
            self._find_valid_trajectory(track, jitter) or _find_stationary_activity(track)
            for track in tracks_by_blob.values()
        )
        return [trajectory for trajectory in trajectories if trajectory]

    def _compute_association_costs(
        self, track: Track, blobs: list[Blob], time_s: float
    ) -> list[float]:
        """Return each blob's cost of continuing `track`.

        It is below 1 inside the gate around the predicted position, and from 1 to `REJECTION_COST`
        for a plausible first step of a track that has no velocity yet.
        """
        last_time_s, last_blob = track[-1]
        step = 0j
        if len(track) > 1:
            previous_time_s, previous_blob = track[-2]
            last_step = last_blob.center - previous_blob.center
            step = last_step * (time_s - last_time_s) / (last_time_s - previous_time_s)
        gate_radius = 0.3 * abs(step) + 0.4 * math.hypot(*last_blob.mask.shape)
        predicted_center = last_blob.center + step
        costs = []
        for blob in blobs:
            distance = abs(blob.center - predicted_center)
            area_mismatch = _compute_area_mismatch(blob, last_blob)
            if distance < gate_radius:
                costs.append((distance / gate_radius + area_mismatch) / 2)
            elif (
                not step
                and last_time_s == self._time_s
                and area_mismatch < 0.6
                and min(last_blob.isolation, blob.isolation) > 0.5
            ):
                costs.append(1 + distance / (MAX_INITIAL_STEP * self._diagonal))
            else:
                costs.append(REJECTION_COST)
        return costs

    def _find_valid_trajectory(self, track: Track, jitter: EdgeJitterEstimator) -> Trajectory:
        trajectory = self._find_linear_suffix(track)
        return trajectory if trajectory and self._exceeds_jitter(trajectory, jitter) else []

    def _find_linear_suffix(self, track: Track) -> Trajectory:
        """Return the longest suffix of `track` with enough evidence, displacement and R², or []."""
        newest_time_s, newest_blob = track[-1]
        min_evidence = MIN_EVIDENCE + math.log1p(self._clutter_rate)
        min_displacement = MIN_DISPLACEMENT * self._diagonal
        # Running sums for a least-squares fit of the offset z on the age t.
        sum_t = sum_tt = sum_zz = 0.0
        sum_z = sum_tz = 0j
        evidence, suffix_length, next_blob = 0.0, 0, newest_blob
        for count, (time_s, blob) in enumerate(reversed(track), 1):
            age_s, offset = newest_time_s - time_s, blob.center - newest_blob.center
            sum_t += age_s
            sum_tt += age_s**2
            sum_tz += age_s * offset
            sum_z += offset
            sum_zz += abs(offset) ** 2
            weight = min_evidence / MIN_EVIDENCE if blob.is_large else blob.isolation**2
            evidence += weight * (1 - _compute_area_mismatch(blob, next_blob) ** 2)
            next_blob = blob
            if (
                evidence >= min_evidence
                and abs(offset) >= min_displacement
                and abs(count * sum_tz - sum_t * sum_z) ** 2
                > MIN_R_SQUARED * (count * sum_tt - sum_t**2) * (count * sum_zz - abs(sum_z) ** 2)
                and newest_blob.measure_displacement(blob) >= min_displacement
            ):
                suffix_length = count
        return list(track)[-suffix_length:] if suffix_length else []

    def _exceeds_jitter(self, trajectory: Trajectory, jitter: EdgeJitterEstimator) -> bool:
        """Return whether `trajectory` is too long, in space and time, to be explained by `jitter`.

        A twig or a shaking edge also moves a short distance, but then so do its neighbors.
        """
        blobs = [blob for _, blob in trajectory]
        duration_s = trajectory[-1].time_s - trajectory[0].time_s
        displacement = blobs[-1].measure_displacement(blobs[0]) / self._diagonal
        progress = (displacement - MIN_DISPLACEMENT) / (HIGH_JITTER_DISPLACEMENT - MIN_DISPLACEMENT)
        large_fraction = sum(blob.is_large for blob in blobs) / len(blobs)
        max_jitter = min(
            1 if progress >= 1 else (progress + large_fraction) * HIGH_JITTER,
            LOW_JITTER + duration_s / HIGH_JITTER_DURATION_S,
        )
        return max_jitter >= 1 or jitter.estimate_jitter(blobs) <= max_jitter


def _find_stationary_activity(track: Track) -> Trajectory:
    """Return the suffix of `track` if its blob keeps changing, even without displacement, or []."""
    newest_time_s, newest_blob = track[-1]
    if not newest_blob.is_changing:
        return []
    recent = [
        detection
        for detection in track
        if newest_time_s - detection.time_s <= 2 * MIN_STATIONARY_DURATION_S
    ]
    change_times_s = [time_s for time_s, blob in recent if blob.is_changing]
    is_sustained = (
        len(change_times_s) >= MIN_STATIONARY_DETECTION_COUNT
        and newest_time_s - change_times_s[0] >= MIN_STATIONARY_DURATION_S
    )
    return recent if is_sustained else []


def _compute_area_mismatch(first: Blob, second: Blob) -> float:
    """Return the normalized difference of the areas, from 0 to 1."""
    return abs(first.area - second.area) / (first.area + second.area)
