"""Selects the landmark frames of a clip that are solved, and extends their embedding to all."""

import logging

import cv2
import numpy as np

from flowprofile.stream.features.distances import compute_squared_distances

from .clip import Clip
from .graphs import NEIGHBOR_COUNT
from .solver import GOOD_PHASE_SCORE, MIN_FRAME_COUNT, solve_mkr

log = logging.getLogger(__name__)

MAX_LANDMARK_COUNT = 2048
MAX_LANDMARKS_PER_CYCLE = 128  # denser frames differ more by noise than by pose
MIN_LANDMARKS_PER_CYCLE = 12  # in each cycle that is not skipped entirely
MIN_SUBHARMONIC_PHASE_SCORE = 0.75  # R² from which an embedding's loop spans several cycles
MIN_ALTERNATIVE_PHASE_SCORE = 0.6  # R² that other features need to replace the thumbnails
MAX_DUPLICATE_DISTANCE = 0.02  # fraction of the 90th percentile of squared distances at lag 2
MAX_STEP_SAMPLE_COUNT = 512  # frame pairs from which that percentile is estimated
INTERPOLATION_NEIGHBOR_COUNT = 4
INTERPOLATION_BLOCK_FRAMES = 512
INTERPOLATION_RADIUS = 128  # landmarks before and after a block that are searched for neighbors


class SubsampledClip:
    """The MKR of at most `max_count` frames of a clip, on the features that best show its phase.

    Attributes:
        landmark_indices: (m,) the frame indices of the landmarks.
        distances: (m, m) squared distances between them.
        solution: their MKR, with automatic ξt.
    """

    def __init__(self, clip: Clip, max_count: int = MAX_LANDMARK_COUNT) -> None:
        self._frame_count = len(clip)
        self._distinct_indices = distinct_indices = find_distinct_frames(clip.thumbnails)
        period = clip.likely_period_frames
        cycle_counts = clip.cycle_counts[distinct_indices]
        limit = max(MAX_LANDMARKS_PER_CYCLE * len(clip) / period, 256) if period else max_count
        # Indices into `_distinct_indices` and `_features`.
        self._landmark_rows = rows = select_landmarks(cycle_counts, int(min(max_count, limit)))
        self.landmark_indices = distinct_indices[rows]
        if len(distinct_indices) > max_count:
            message = "Thinned %d frames to %d for the solve; the others are interpolated."
            log.warning(message, len(clip), len(rows))

        self._features = clip.thumbnails[distinct_indices]
        self.distances = compute_squared_distances(self._features[rows])
        self.solution = solve_mkr(self.distances)
        if period and not _has_subharmonic_loop(self.solution.embedding, cycle_counts[rows]):
            self._try_pose_features(clip, period)

    def _try_pose_features(self, clip: Clip, period_frames: float) -> None:
        """Replace the thumbnails by the cycle counter's features if these score higher."""
        cycle_counts = clip.cycle_counts[self.landmark_indices]
        score = _compute_phase_score(self.solution.embedding, cycle_counts)
        best_score = max(score, MIN_ALTERNATIVE_PHASE_SCORE)
        for periodic_only in (False, True):
            if best_score >= GOOD_PHASE_SCORE:
                break
            features = clip.extract_pose_features(
                period_frames, fit_indices=self.landmark_indices, periodic_only=periodic_only
            )[self._distinct_indices]
            distances = compute_squared_distances(features[self._landmark_rows])
            solution = solve_mkr(distances)
            if (score := _compute_phase_score(solution.embedding, cycle_counts)) > best_score:
                self._features, self.distances, self.solution = features, distances, solution
                best_score = score

    def extend_embedding(self, landmark_points: np.ndarray) -> np.ndarray:
        """Return (n, 3) points for the whole clip, from the (m, 3) `landmark_points`."""
        delay = self.solution.delay_length * int(np.median(np.diff(self._landmark_rows)))
        points = extend_out_of_sample(self._features, self._landmark_rows, landmark_points, delay)
        indices = np.arange(self._frame_count)
        return np.column_stack(
            [np.interp(indices, self._distinct_indices, axis) for axis in points.T]
        )


def _compute_phase_score(points: np.ndarray, cycle_counts: np.ndarray) -> float:
    """Return the R² of (cos θ, sin θ) on whitened (m, 3) `points`, with θ = 2π `cycle_counts`."""
    phasors = np.exp(2j * np.pi * cycle_counts)
    return float(np.sum(np.abs(phasors @ points / len(points)) ** 2) / max(phasors.var(), 1e-6))


def _has_subharmonic_loop(points: np.ndarray, cycle_counts: np.ndarray) -> bool:
    """Whether `points` revolve once in several cycles, such as once per stride of two steps."""
    return any(
        _compute_phase_score(points, cycle_counts / multiple) > MIN_SUBHARMONIC_PHASE_SCORE
        for multiple in range(2, 7)
        if np.ptp(cycle_counts) > 2.5 * multiple
    )


def find_distinct_frames(thumbnails: np.ndarray) -> np.ndarray:
    """Return the indices of (n, h, w) `thumbnails` without long runs of near-duplicates.

    Such a run is a clique in the spatial graph, and would occupy one eigenvector. Runs of up to
    `NEIGHBOR_COUNT` frames stay: they form no separate cluster, and are much of a short cycle.
    Returns all indices if fewer than `MIN_FRAME_COUNT` would remain.
    """

    def compute_distance(i: int, j: int) -> float:
        return float(cv2.norm(thumbnails[i], thumbnails[j], cv2.NORM_L2SQR))

    n = len(thumbnails)
    steps = [compute_distance(i, i + 2) for i in range(0, n - 2, -(-n // MAX_STEP_SAMPLE_COUNT))]
    threshold = MAX_DUPLICATE_DISTANCE * np.quantile(steps, 0.9)
    run_starts = [0]
    for index in range(1, n):
        if compute_distance(run_starts[-1], index) > threshold:
            run_starts.append(index)
    run_lengths = np.diff(run_starts, append=n)
    retained = np.repeat(run_lengths <= NEIGHBOR_COUNT, run_lengths)
    retained[run_starts] = True
    return np.flatnonzero(retained) if retained.sum() >= MIN_FRAME_COUNT else np.arange(n)


def select_landmarks(cycle_counts: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` indices into the (n,) fractional `cycle_counts` of the frames.

    Plain decimation would alias a short period. So where cycles are short, whole cycles are
    skipped instead, which keeps the phase continuous.
    """
    n = len(cycle_counts)
    if n <= max_count:
        return np.arange(n)
    cycles_per_frame = np.maximum(np.gradient(cycle_counts), 1e-9)
    _, cycle_starts, cycle_indices = np.unique(
        np.floor(cycle_counts - cycle_counts[0]), return_index=True, return_inverse=True
    )
    decimation = -(-n // max_count)
    while True:
        max_strides = np.floor(1 / (MIN_LANDMARKS_PER_CYCLE * cycles_per_frame))
        frame_strides = np.clip(max_strides, 1, decimation)
        cycle_strides = np.ceil(decimation / np.maximum.reduceat(frame_strides, cycle_starts))
        in_retained_cycle = cycle_indices % cycle_strides[cycle_indices] == 0
        landmark_counts = np.floor(np.cumsum(in_retained_cycle / frame_strides) + 1e-6)
        landmarks = np.flatnonzero(np.diff(landmark_counts, prepend=0))
        if len(landmarks) <= max_count:
            return landmarks
        decimation += 1 + decimation // 10


def extend_out_of_sample(
    features: np.ndarray, landmarks: np.ndarray, landmark_points: np.ndarray, delay: int
) -> np.ndarray:
    """Return (n, 3) points for all frames, by inverse-distance-weighted nearest neighbors.

    Only the two loop axes use the neighbors. The time axis is interpolated linearly.

    Args:
        features: (n, ...) of all frames.
        landmarks: (m,) ascending indices into `features`.
        landmark_points: (m, 3), their embedding.
        delay: distances are summed over the frame offsets −`delay`, 0 and `delay`.
    """
    n = len(features)
    if len(landmarks) == n:
        return landmark_points
    points = np.empty((n, 3))
    for start in range(0, n, INTERPOLATION_BLOCK_FRAMES):
        block = np.arange(start, min(start + INTERPOLATION_BLOCK_FRAMES, n))
        first, last = np.searchsorted(landmarks, block[[0, -1]])
        candidates = np.arange(
            max(first - INTERPOLATION_RADIUS, 0), min(last + INTERPOLATION_RADIUS, len(landmarks))
        )
        distances = np.zeros((len(block), len(candidates)), np.float32)
        for lag in (-delay, 0, delay):
            distances += compute_squared_distances(
                features.take(block + lag, 0, mode="clip"),
                features.take(landmarks[candidates] + lag, 0, mode="clip"),
            )
        nearest = np.argsort(distances, axis=1)[:, :INTERPOLATION_NEIGHBOR_COUNT]
        weights = 1 / (np.take_along_axis(distances, nearest, axis=1) + 1e-12)
        weights /= weights.sum(axis=1, keepdims=True)
        points[block] = np.einsum("fk,fka->fa", weights, landmark_points[candidates[nearest]])
    points[:, 2] = np.interp(np.arange(n), landmarks, landmark_points[:, 2])
    points[landmarks] = landmark_points
    return points
