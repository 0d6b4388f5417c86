"""The MKR of a sliding window: solved periodically, and extended out of sample in between.

A *distance row* is a (window,) float32 array of one frame's squared distances to the frames before
it, indexed by age: element 0 is the frame itself.
"""

from collections import deque
from functools import lru_cache

import numpy as np

from flowprofile.stream.compute import f32
from flowprofile.stream.compute.cpu import compiled
from flowprofile.stream.features.distances import compute_squared_distances
from flowprofile.stream.features.extractors import FeatureExtractor
from flowprofile.stream.rhythm.cycle_counter import CycleCounter
from flowprofile.stream.rhythm.period_search import GOOD_MISMATCH

from .solver import GOOD_PHASE_SCORE, Solution, solve_mkr

MIN_RESULT_FRAMES = 32
MIN_STEADY_CYCLE_COUNT = 5  # with more cycles in the window, new ones barely change the solution
TRANSPOSE_TILE_SIZE = 8  # columns; a whole column of the matrix does not stay in the CPU cache
NEIGHBOR_WEIGHTS = (0.5, 0.25, 0.15, 0.1)  # of an unsolved frame's nearest solved frames, by rank
INTERPOLATION_NEIGHBOR_COUNT = len(NEIGHBOR_WEIGHTS)


class WindowEmbedding:
    """One solved window, and the frames appended since, which are interpolated on demand.

    It is append-only, so `compute_points` may be called later and from another thread.

    Args:
        points: (n, 3) float64, the solution.
        xi_t: the weight of the temporal graph in that solution.
        rows: the distance rows of the last L solved frames, for the delay average.

    Attributes:
        appended_count: the number of frames since the solve.
        is_still: nothing moves in the window, and all points are zero.
    """

    def __init__(self, points: np.ndarray, xi_t: float, rows: list[np.ndarray]) -> None:
        self.solved_points, self.xi_t, self.is_still = points, xi_t, not points.any()
        self.appended_count = 0
        self._rows, self._delay_length = rows, len(rows)
        # The trend of the time axis depends on the position in the window, the rest on the pose.
        self._trend_coefficients = points[:, 2] @ _get_trend_basis(len(points)) * (2 / len(points))
        self._detrended = points.astype(np.float32)
        self._trend = self._compute_trend(len(points))
        self._detrended -= self._trend

    def append(self, row: np.ndarray) -> None:
        """Add the next frame by its distance `row`."""
        self._rows.append(row)
        self.appended_count += 1

    def compute_points(self, appended_count: int, count: int) -> np.ndarray:
        """Return the (count, 3) float32 window as of `appended_count` frames after the solve."""
        if self.is_still:
            return np.zeros((count, 3), np.float32)
        points, solved_count = self._detrended, len(self.solved_points)
        stop = solved_count + appended_count
        if (missing_count := stop - len(points)) > 0:
            rows = self._rows[appended_count - missing_count : self._delay_length + appended_count]
            points = np.concatenate([points, np.zeros((missing_count, 3), np.float32)])
            _interpolate_points(points, solved_count, np.array(rows), self._delay_length)
            self._detrended = points
        trend = self._trend if count == solved_count else self._compute_trend(count)
        return points[stop - count : stop] + trend

    def _compute_trend(self, count: int) -> np.ndarray:
        trend = np.zeros((count, 3), np.float32)
        trend[:, 2] = _get_trend_basis(count) @ self._trend_coefficients
        return trend


@compiled
def _interpolate_points(
    points: np.ndarray, solved_count: int, rows: np.ndarray, delay_length: int
) -> None:
    """Set each of the last m `points` to a weighted mean of its nearest solved neighbors.

    Args:
        points: (n, 3) float32. The first `solved_count` are solved, and the last m are zero.
        rows: (delay_length + m, window) float32 distance rows, up to that of the last point.
    """
    distances = np.empty(rows.shape[1])
    nearest_ages = np.zeros(INTERPOLATION_NEIGHBOR_COUNT + 1, np.int64)
    for row in range(delay_length, len(rows)):
        frame = len(points) - len(rows) + row
        min_age, max_age = frame - solved_count + 1, min(frame - delay_length, rows.shape[1] - 1)
        distances[:] = 0
        for lag in range(delay_length + 1):
            for age in range(len(distances)):
                distances[age] += rows[row - lag, age]
        for age in range(min_age, max_age + 1):
            # Insertion sort; the last element of `nearest_ages` receives the evicted neighbor.
            rank = min(age - min_age, INTERPOLATION_NEIGHBOR_COUNT)
            while rank and distances[age] < distances[nearest_ages[rank - 1]]:
                nearest_ages[rank] = nearest_ages[rank - 1]
                rank -= 1
            nearest_ages[rank] = age
        for rank in range(INTERPOLATION_NEIGHBOR_COUNT):
            neighbor = frame - nearest_ages[rank]
            for axis in range(3):
                points[frame, axis] += NEIGHBOR_WEIGHTS[rank] * points[neighbor, axis]


@lru_cache(64)
def _get_trend_basis(n: int) -> np.ndarray:
    """Return the (n, 2) DCT-II basis functions 1 and 3."""
    return np.cos(np.outer(np.arange(n) + 0.5, [np.pi / n, 3 * np.pi / n]))


class FeatureDistanceBuffer:
    """The window's distance rows in the feature space of `extractor`, in place of pixel space.

    The cycle counter's features track a walking subject, ignore passing objects, and vary smoothly
    for a part that moves by more than its own width per frame.

    Attributes:
        rows: the distance row of each frame, oldest first.
    """

    def __init__(
        self, extractor: FeatureExtractor, thumbnails: deque[np.ndarray], window: int
    ) -> None:
        self._extractor = extractor
        features = extractor(np.array(thumbnails)[:-1])[::-1]
        self._features = np.zeros((window, features.shape[1]), np.float32)  # a ring buffer
        self._newest_index = 0  # older frames are at higher indices
        self._features[: len(features)] = features
        distances = np.pad(compute_squared_distances(features), ((0, 0), (0, window)))
        ages = reversed(range(len(features)))
        self.rows = deque((distances[age, age : age + window] for age in ages), window)
        self.push(thumbnails[-1])

    def push(self, thumbnail: np.ndarray) -> np.ndarray:
        """Add an (h, w) uint8 `thumbnail`, and return its distance row."""
        self._newest_index = (self._newest_index - 1) % len(self._features)
        self._features[self._newest_index] = self._extractor(thumbnail[None])[0]
        self.rows.append(np.empty(len(self._features), np.float32))
        _compute_distance_row(self._features, self._newest_index, self.rows[-1])
        return self.rows[-1]


@compiled
def _compute_distance_row(ring: np.ndarray, newest_index: int, row: np.ndarray) -> None:
    """Write the distance `row` of the newest features in the (window, d) float32 `ring`."""
    newest = ring[newest_index]
    for age in range(len(ring)):
        older, total = ring[newest_index + age - len(ring)], f32(0)
        for i in range(len(newest)):
            total += (older[i] - newest[i]) * (older[i] - newest[i])
        row[age] = total


class SlidingWindowSolver:
    """Solves MKR eight times per window: four times in a steady rhythm, and never if it is still.

    Args:
        window: the number of frames in the embedding.
        solve_offset: shifts the solve schedule, in frames, to stagger the solves of cameras.
    """

    def __init__(self, window: int, solve_offset: int) -> None:
        self._window, self._solve_offset = window, solve_offset
        self._thumbnails: deque[np.ndarray] = deque(maxlen=window)
        self._pixel_rows: deque[np.ndarray] = deque(maxlen=window)
        self._cycle_counts: deque[float] = deque(maxlen=window)  # since the rhythm was detected
        self._embedding: WindowEmbedding | None = None
        self._feature_buffer: FeatureDistanceBuffer | None = None
        self._frame_count = 0
        self._xi_selection_frame = -window  # `_frame_count` when ξt was last selected
        self._feature_trial_frame = -window  # `_frame_count` when features were last tried

    def push(
        self, thumbnail: np.ndarray, row: np.ndarray, counter: CycleCounter
    ) -> WindowEmbedding | None:
        """Add a `thumbnail` and its distance `row`, after `counter` has processed that frame.

        Returns None until there are `MIN_RESULT_FRAMES` frames.
        """
        self._frame_count += 1
        self._thumbnails.append(thumbnail)
        self._pixel_rows.append(row)
        if self._feature_buffer:
            row = self._feature_buffer.push(thumbnail)
        if counter.active_tracker:
            self._cycle_counts.append(counter.estimated_cycles)
        else:
            self._cycle_counts.clear()
        if self._frame_count < MIN_RESULT_FRAMES:
            return None
        embedding = self._embedding
        if counter.gate.idle_frame_count >= len(self._pixel_rows) - 1:
            if not (embedding and embedding.is_still):
                self._embedding = WindowEmbedding(np.zeros((len(self._pixel_rows), 3)), 0.5, [])
                self._feature_buffer = None
        elif embedding is None or self._is_solve_due(embedding, counter):
            previous = None if embedding is None or embedding.is_still else embedding
            self._embedding = self._solve_window(previous, counter)
        elif not embedding.is_still:
            embedding.append(row)
        return self._embedding

    @property
    def _rows(self) -> deque[np.ndarray]:
        """The distance rows in use."""
        return self._feature_buffer.rows if self._feature_buffer else self._pixel_rows

    def _is_solve_due(self, embedding: WindowEmbedding, counter: CycleCounter) -> bool:
        if 4 * embedding.appended_count >= len(embedding.solved_points):
            return True  # the window is still filling, and has grown by a quarter
        hop, position = self._window // 8, self._frame_count - self._solve_offset
        if position % hop:
            return False
        tracker = counter.active_tracker
        is_steady = (
            tracker
            and tracker.mismatch < GOOD_MISMATCH
            and self._count_window_cycles(counter) > MIN_STEADY_CYCLE_COUNT
        )
        return not is_steady or position % (2 * hop) == 0

    def _count_window_cycles(self, counter: CycleCounter) -> float:
        if not (tracker := counter.active_tracker):
            return 0.0
        return len(self._pixel_rows) * counter.clock.interval_s / tracker.estimator.period_s

    def _solve_window(
        self, previous: WindowEmbedding | None, counter: CycleCounter
    ) -> WindowEmbedding:
        """Solve, reusing a recent ξt of a full window, and rotate the result onto `previous`."""
        if self._feature_buffer and not counter.active_tracker:
            self._feature_buffer, self._xi_selection_frame = None, -self._window
        xi_age = self._frame_count - self._xi_selection_frame
        if previous and len(previous.solved_points) == self._window and xi_age < self._window:
            xi_t = previous.xi_t
        else:
            xi_t, self._xi_selection_frame = None, self._frame_count
        solution = solve_mkr(_build_distance_matrix(self._rows), xi_t=xi_t)
        solution = self._try_counter_features(solution, counter)
        if previous:
            new_count = previous.appended_count + 1
            overlap = min(len(self._pixel_rows) - new_count, len(previous.solved_points))
            _align_rotation(solution.embedding, previous.solved_points[-overlap:], new_count)
        rows = list(self._rows)[-solution.delay_length :]
        return WindowEmbedding(solution.embedding, solution.xi_t, rows)

    def _try_counter_features(self, solution: Solution, counter: CycleCounter) -> Solution:
        """Return `solution`, or that on the counter's features if it explains the phase better.

        The features are tried at most twice per window.
        """
        tracker, counts = counter.active_tracker, self._cycle_counts
        if not tracker or counts[-1] - counts[0] < 1 or self._count_window_cycles(counter) < 2:
            return solution
        score = _compute_phase_score(solution.embedding, counts)
        trial_age = self._frame_count - self._feature_trial_frame
        if score >= GOOD_PHASE_SCORE or trial_age < len(self._pixel_rows) // 2:
            return solution
        self._feature_trial_frame = self._frame_count
        buffer = FeatureDistanceBuffer(tracker.extractor, self._thumbnails, self._window)
        alternative = solve_mkr(_build_distance_matrix(buffer.rows))
        if _compute_phase_score(alternative.embedding, counts) <= score:
            return solution
        self._feature_buffer = buffer
        return alternative


def _compute_phase_score(points: np.ndarray, cycle_counts: deque[float]) -> float:
    """Return the squared correlation of the newest `points`' x + iy with exp(2πi count)."""
    loop = points[-len(cycle_counts) :, :2] @ [1, 1j]
    phasors = np.exp(2j * np.pi * np.array(cycle_counts))
    return float(abs(np.vdot(phasors, loop)) ** 2 / (len(loop) * np.vdot(loop, loop).real + 1e-9))


def _build_distance_matrix(rows: deque[np.ndarray]) -> np.ndarray:
    """Return the symmetric (n, n) float32 distances, in temporal order, of n distance `rows`."""
    distances = np.empty((len(rows), len(rows)), np.float32)
    _unpack_distance_rows(np.concatenate(rows).reshape(len(rows), -1), distances)
    return distances


@compiled
def _unpack_distance_rows(rows: np.ndarray, distances: np.ndarray) -> None:
    """Fill the lower triangle of (n, n) `distances` from (n, window) `rows`, and mirror it."""
    n = len(distances)
    for i in range(n):
        for j in range(i + 1):
            distances[i, j] = rows[i, np.uintp(i - j)]
    for start in range(0, n, TRANSPOSE_TILE_SIZE):
        for i in range(min(start + TRANSPOSE_TILE_SIZE, n)):
            for j in range(max(start, i), min(start + TRANSPOSE_TILE_SIZE, n)):
                distances[i, np.uintp(j)] = distances[np.uintp(j), i]


def _align_rotation(points: np.ndarray, reference: np.ndarray, new_count: int) -> None:
    """Rotate (n, 3) `points` in place about the time axis onto `reference` (2-D Procrustes).

    `reference` is (m, 3), and ends `new_count` frames before `points` does.
    """
    loop = points[:, 0] + 1j * points[:, 1]
    overlap = loop[-new_count - len(reference) : -new_count]
    loop *= np.exp(1j * np.angle(np.vdot(overlap, reference[:, 0] + 1j * reference[:, 1])))
    points[:, 0], points[:, 1] = loop.real, loop.imag
