"""Tracks a detected rhythm from frame to frame: its phase, its period and each frame's novelty."""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

import numpy as np

from flowprofile.stream.compute import f32
from flowprofile.stream.compute.cpu import compiled
from flowprofile.stream.features.distances import compute_total_variance, interpolate_rows

from .history import Sample
from .period_search import PeriodCandidate
from .recurrence import DENSE_SAMPLES_PER_CYCLE

POSE_COUNT = 48  # templates per cycle, which are the states of the Viterbi algorithm
MAX_TEMPLATE_CYCLES = 3  # cycles that are averaged into the templates
MAX_FRAME_MISMATCH = 0.5  # a frame with a higher mismatch does not advance the count
TRANSITION_COST_WEIGHT = 0.25  # of the squared deviation from the expected phase advance
MAX_TRANSITION_COST = 6.0  # of a forward transition; a backward one costs this much more
MAX_SMOOTHING_WEIGHT = 1 / 16  # of one frame in an exponential average over about one cycle
MIN_PROGRESS_CYCLES = 0.24  # a smaller advance may be residual motion
PHASE_SLIP_PENALTY = 0.15  # added to the mismatch if the phase jumps

CROSSINGS_PER_CYCLE = 4  # evenly spaced phases whose crossing times are recorded
MAX_CROSSING_COUNT = 6 * CROSSINGS_PER_CYCLE
MAX_PERIOD_DEVIATION = 0.25  # relative to the median; a cycle that deviates more is an outlier
MIN_AVERAGING_FRAMES = 32  # a period is a mean over at least this many frames, for precision

NOVELTY_AVERAGING_FRAMES = 128
NOVELTY_EPSILON = 0.05  # of the mean distance between poses; avoids 0 / 0 for exact recurrences


class PhaseTracker:
    """Tracks the phase by the Viterbi algorithm, over a cyclic chain of pose templates.

    The transition model distinguishes the two directions of a reciprocating motion. The templates
    are fixed at creation, so errors do not accumulate from one cycle to the next.

    Args:
        candidate: the result of a period search.
        samples: the samples that were searched.
        interval_s: the frame interval.

    Attributes:
        extractor, harmonics: those of `candidate`.
        estimator: measures the period.
        cycles: the count since creation, up to the last frame that matched. It never decreases.
        progress_time_s, progress_cycles: the time and `cycles` at the last advance by another
            `MIN_PROGRESS_CYCLES`.
        residual: the newest frame's distance from its template, over that between two templates.
        mismatch: that distance over the frame's mean distance to all templates, averaged over
            about one cycle.
        sampling_error: the part of `mismatch` that few frames per cycle may explain.
        past_cycles, past_times_s: (k,) `cycles`, ascending to 0, and the times over the
            candidate's run of samples.
    """

    def __init__(
        self, candidate: PeriodCandidate, samples: Sequence[Sample], interval_s: float
    ) -> None:
        self.extractor, self.harmonics = candidate.extractor, candidate.harmonics
        positions = _trace_pose_positions(candidate)
        self._templates = _compute_templates(candidate.features, positions)
        self._pose_distance = (  # the mean squared distance between two templates
            2 * compute_total_variance(self._templates) + self.extractor.noise_floor
        )
        self._drift = np.zeros_like(self._templates[0])

        times = np.array([(sample.time_s, sample.active_time_s) for sample in samples])
        times = interpolate_rows(times[candidate.active_indices], positions[::-1])
        self.past_cycles = np.arange(1 - len(positions), 1) / POSE_COUNT
        self.past_times_s = times[:, 0]
        self.estimator = PeriodEstimator(self.past_cycles, times, interval_s)
        is_coarse = self.estimator.active_period_s < DENSE_SAMPLES_PER_CYCLE * interval_s
        self.sampling_error = candidate.sampling_error if is_coarse else 0.0

        self.cycles = self.progress_cycles = 0.0
        self._position = 0.0  # the best path's cycle count, which may decrease
        self.residual = self.mismatch = candidate.mismatch
        self.progress_time_s = samples[-1].time_s
        self._active_time_s = samples[-1].active_time_s
        offsets = (np.arange(POSE_COUNT) / POSE_COUNT + 0.5) % 1 - 0.5
        self._paths = np.array([2 * MAX_TRANSITION_COST * (offsets != 0), offsets])

    @property
    def roughness(self) -> float:
        """The squared distance over a tenth of the cycle, relative to that of any two poses."""
        steps = self._templates - np.roll(self._templates, round(POSE_COUNT / 10), axis=0)
        return float(np.vdot(steps, steps)) / POSE_COUNT / self._pose_distance

    def interpolate_cycles(self, time_s: float) -> float:
        """Return `past_cycles` at `time_s`: constant before that run, and extrapolated after it."""
        later_cycles = max(time_s - self.past_times_s[-1], 0) / self.estimator.period_s
        return float(np.interp(time_s, self.past_times_s, self.past_cycles) + later_cycles)

    def update(
        self, thumbnail: np.ndarray, time_s: float, active_time_s: float, interval_s: float
    ) -> None:
        """Advance to the next (h, w) uint8 `thumbnail` that is not idle."""
        features = self.extractor(thumbnail[None])[0]
        elapsed_s = active_time_s - self._active_time_s
        advance = elapsed_s / self.estimator.active_period_s  # expected, in cycles
        if advance * POSE_COUNT < 0.7:  # too early for the next template
            template = self._templates[round(self._position * POSE_COUNT) % POSE_COUNT]
            offset = features - self._drift - template
            self.residual = float(offset @ offset) / self._pose_distance
            return
        # A gap of lost frames includes idle time too.
        advance = min(advance, max(elapsed_s / self.estimator.period_s, 0.5))
        self._active_time_s = active_time_s

        scale = self._pose_distance * (self.mismatch + 0.02)
        position, distance, mean_distance = _run_viterbi_step(
            features, self._templates, self._drift, self._paths, advance, scale
        )
        self.residual = distance / self._pose_distance
        frame_mismatch = min(distance / (mean_distance + 1e-9), 1.0)
        self.mismatch += min(advance, MAX_SMOOTHING_WEIGHT) * (frame_mismatch - self.mismatch)
        if abs(position - self._position - advance) > 0.15 + 0.5 * advance:
            self.mismatch += PHASE_SLIP_PENALTY
        self._position = position
        if frame_mismatch < MAX_FRAME_MISMATCH:
            self.cycles = max(self.cycles, position)
            self.estimator.update(self.cycles, time_s, active_time_s, interval_s)
            if self.cycles >= self.progress_cycles + MIN_PROGRESS_CYCLES:
                self.progress_time_s, self.progress_cycles = time_s, self.cycles


@compiled
def _run_viterbi_step(
    features: np.ndarray,
    templates: np.ndarray,
    drift: np.ndarray,
    paths: np.ndarray,
    expected_advance: float,
    scale: float,
) -> tuple[float, float, float]:
    """Extend the lowest-cost path to each template by one frame.

    Args:
        features: (d,) float32, of the frame.
        templates: (POSE_COUNT, d) float32.
        drift: (d,) float32, the running mean offset of features from templates; updated.
        paths: (2, POSE_COUNT) float64, each path's cost and cycle count; updated.
        expected_advance: in cycles.
        scale: the squared distance whose emission cost is 1.

    Returns:
        The best path's cycle count, the frame's squared distance to that path's template, and its
        mean squared distance to all templates.
    """
    tolerance = min(0.5 * expected_advance + 0.5 / POSE_COUNT, 0.2)
    scratch = np.empty((5, POSE_COUNT))
    advances, transition_costs = scratch[0], scratch[1]  # indexed by the step in templates
    costs, cycles, distances = scratch[2], scratch[3], scratch[4]  # indexed by the template
    for step in range(POSE_COUNT):
        error = (step / POSE_COUNT - expected_advance + 0.5) % 1 - 0.5
        advances[step] = expected_advance + error
        transition_costs[step] = min(
            TRANSITION_COST_WEIGHT * (error / tolerance) * (error / tolerance), MAX_TRANSITION_COST
        )
        transition_costs[step] += MAX_TRANSITION_COST * (advances[step] < -0.5 / POSE_COUNT)
    best, total = 0, 0.0
    for pose in range(POSE_COUNT):
        source, min_cost = pose, paths[0, pose] + transition_costs[0]
        for step in range(1, POSE_COUNT):  # negative indices wrap around the cycle
            if paths[0, pose - step] + transition_costs[step] < min_cost:
                source, min_cost = pose - step, paths[0, pose - step] + transition_costs[step]
        distance = f32(0)
        for i in range(len(features)):
            offset = features[i] - drift[i] - templates[pose, i]
            distance += offset * offset
        distances[pose], costs[pose] = distance, min_cost + distance / scale
        cycles[pose] = paths[1, source] + advances[pose - source]
        total += distance
        if costs[pose] < costs[best]:
            best = pose
    for pose in range(POSE_COUNT):
        paths[0, pose], paths[1, pose] = costs[pose] - costs[best], cycles[pose]
    for i in range(len(features)):
        drift[i] += min(expected_advance, MAX_SMOOTHING_WEIGHT) * (
            features[i] - drift[i] - templates[best, i]
        )
    return cycles[best], distances[best], total / POSE_COUNT


def _trace_pose_positions(candidate: PeriodCandidate) -> np.ndarray:
    """Return the fractional row of `candidate.features` at each pose, from the newest backward.

    Consecutive elements are 1 / `POSE_COUNT` of a cycle apart.
    """
    last = len(candidate.features) - 1
    indices = np.arange(last + 1 - len(candidate.lags), last + 1)
    cycle_earlier = np.maximum.accumulate(indices - candidate.lags)
    cycles = [np.linspace(last, cycle_earlier[-1], POSE_COUNT, endpoint=False)]
    while len(positions := cycles[-1][cycles[-1] >= indices[0]]):
        cycles.append(np.interp(positions, indices, cycle_earlier))
    return np.minimum.accumulate(np.concatenate(cycles))


def _compute_templates(features: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the (POSE_COUNT, d) float32 mean of the last cycles of (n, d) `features`.

    The templates are in order of phase, starting at the newest sample. Linear drift is removed
    relative to that sample. `positions` is the result of `_trace_pose_positions`.
    """
    count = min((len(positions) - 1) // POSE_COUNT, MAX_TEMPLATE_CYCLES) * POSE_COUNT
    poses = interpolate_rows(features, positions[: count + 1])
    poses -= np.linspace(0, 1, count + 1)[:, None] * (poses[-1] - poses[0])
    means = poses[:-1].reshape(-1, POSE_COUNT, poses.shape[1]).mean(axis=0)
    return means[-np.arange(POSE_COUNT)].astype(np.float32)


class PeriodEstimator:
    """Estimates the period from the times at which the count crosses each quarter cycle.

    Args:
        cycles: (k,) ascending counts that span more than one cycle.
        times: (k, 2), the time and the active time of each count, in seconds.
        interval_s: the frame interval.

    Attributes:
        period_s: the length of the latest cycles, or the median length if they contain a pause.
        active_period_s: the same without idle intervals.
        stop_timeout_s: the time without progress after which the rhythm has stopped.
    """

    def __init__(self, cycles: np.ndarray, times: np.ndarray, interval_s: float) -> None:
        self._next_crossing = stop = int(cycles[-1] * CROSSINGS_PER_CYCLE // 1) + 1
        crossings = np.arange(stop - MAX_CROSSING_COUNT, stop) / CROSSINGS_PER_CYCLE
        crossings = crossings[crossings >= cycles[0]]
        self._times_s, self._active_times_s = (
            deque(np.interp(crossings, cycles, column).tolist(), MAX_CROSSING_COUNT)
            for column in times.T
        )
        self._previous = (float(cycles[-1]), *times[-1].tolist())
        self._update_periods(interval_s)

    def update(self, cycles: float, time_s: float, active_time_s: float, interval_s: float) -> None:
        """Record that the count has reached `cycles`, and interpolate the crossings up to it."""
        last_cycles, last_time_s, last_active_s = self._previous
        self._previous = (cycles, time_s, active_time_s)
        if cycles * CROSSINGS_PER_CYCLE < self._next_crossing:
            return
        while cycles * CROSSINGS_PER_CYCLE >= self._next_crossing:
            crossing = self._next_crossing / CROSSINGS_PER_CYCLE
            fraction = (crossing - last_cycles) / (cycles - last_cycles)
            self._times_s.append(last_time_s + fraction * (time_s - last_time_s))
            self._active_times_s.append(last_active_s + fraction * (active_time_s - last_active_s))
            self._next_crossing += 1
        self._update_periods(interval_s)

    def _update_periods(self, interval_s: float) -> None:
        times_s = list(self._times_s)
        self.period_s = _estimate_cycle_duration(times_s, interval_s)
        self.active_period_s = _estimate_cycle_duration(list(self._active_times_s), interval_s)
        quarters_s = sorted(end - start for start, end in pairwise(times_s))
        long_quarter_s = quarters_s[int(0.9 * len(quarters_s))]
        self.stop_timeout_s = max(0.9 * self.period_s, 2.5 * long_quarter_s)


def _estimate_cycle_duration(crossing_times_s: list[float], interval_s: float) -> float:
    """Return the mean duration of the latest cycles, without outliers."""
    pairs = zip(crossing_times_s, crossing_times_s[CROSSINGS_PER_CYCLE:], strict=False)
    durations_s = [end - start for start, end in pairs]
    median_s = median(durations_s)
    count = int(CROSSINGS_PER_CYCLE * MIN_AVERAGING_FRAMES * interval_s / median_s)
    inliers_s = [
        duration_s
        for duration_s in durations_s[-max(count, CROSSINGS_PER_CYCLE) :]
        if abs(duration_s - median_s) < MAX_PERIOD_DEVIATION * median_s
    ]
    return fmean(inliers_s or [median_s])


class NoveltyScorer:
    """Nearest-neighbor novelty: a frame's distance to older frames, over its running mean.

    If a cycle is longer than the window, or the subject crosses the image, the tracker's templates
    replace the older frames.
    """

    def __init__(self) -> None:
        self._baseline = 0.0
        self._count = 0
        self._uses_window = False

    def score_frame(self, distances: np.ndarray, tracker: PhaseTracker, interval_s: float) -> float:
        """Return the novelty of the next frame, given its `distances` to the window, by age."""
        min_age = int(tracker.estimator.period_s / interval_s / 2) + 1
        required_frames = 1.25 * tracker.estimator.stop_timeout_s / interval_s
        uses_window = not tracker.extractor.tracks_subject and required_frames + 1 < len(distances)
        if uses_window:
            nearest, mean = _compute_min_and_mean(distances, min_age)
            epsilon = NOVELTY_EPSILON * mean + 1e-6
        else:
            nearest, epsilon = tracker.residual, NOVELTY_EPSILON
        if not self._count or uses_window != self._uses_window:
            self._baseline, self._count, self._uses_window = nearest, 0, uses_window
        self._count = min(self._count + 1, NOVELTY_AVERAGING_FRAMES)
        clipped = min(nearest, 2 * (self._baseline + epsilon))  # limits the effect of outliers
        self._baseline += (clipped - self._baseline) / self._count
        return nearest / (self._baseline + epsilon)


@compiled
def _compute_min_and_mean(distances: np.ndarray, min_age: int) -> tuple[float, float]:
    """Return the minimum of `distances[min_age:]`, and the mean of all (m,) float32 `distances`."""
    minimum, total = distances[min_age], np.float32(0)
    for age in range(len(distances)):
        total += distances[age]
        minimum = min(minimum, distances[max(age, min_age)])
    return float(minimum), float(total) / len(distances)
