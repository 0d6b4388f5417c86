"""Decides when to search which level of the temporal pyramid, and accepts or rejects the result."""

import math

from .history import LEVEL_COUNT, LEVEL_LENGTH, TemporalPyramid
from .period_search import GOOD_MISMATCH, find_period
from .phase_tracker import PhaseTracker
from .reason import Reason

MIN_SAMPLE_COUNT = 16
MIN_DECIMATED_SAMPLE_COUNT = 28  # with fewer, a level holds no period that the level below cannot
MIN_EVIDENCE_THRESHOLD = 1.0
MAX_EVIDENCE_THRESHOLD = 4.0
MIN_PERIOD = 4.2  # samples
MIN_DECIMATED_PERIOD = 7.0  # samples; the level below finds shorter periods


class PeriodSearchScheduler:
    """Owns the history, and searches it with a threshold that corrects for multiple testing.

    Attributes:
        history: the pyramid, to which the caller adds frames.
        failure_reason: why the last search found no rhythm.
        evidence_fraction: the evidence of that search relative to its threshold, from 0 to 1.
    """

    def __init__(self, *, count_crossings: bool = True) -> None:
        self._count_crossings = count_crossings
        self.history = TemporalPyramid()
        self.failure_reason, self.evidence_fraction = Reason.NO_REPEAT, 0.0
        # Each has one element per level.
        self._searched_counts = [0] * LEVEL_COUNT  # the sample count at the last search
        self._has_weak_candidate = [False] * LEVEL_COUNT
        self._trial_counts = [0] * LEVEL_COUNT  # samples searched since a conclusive detection

    def get_due_level(self, tracker: PhaseTracker | None, *, became_idle: bool) -> int | None:
        """Return a level to search now, or None.

        The hop between searches grows with the number of unsuccessful ones, and is longest while
        `tracker` matches well. It is short if the motion `became_idle`, since the next samples
        may be far in the future.
        """
        matches_well = tracker is not None and tracker.mismatch < GOOD_MISMATCH
        for level, count in enumerate(self.history.sample_counts):
            if count < (MIN_DECIMATED_SAMPLE_COUNT if level else MIN_SAMPLE_COUNT):
                break
            if matches_well and count > LEVEL_LENGTH:
                hop = LEVEL_LENGTH
            else:
                hop = min(max(self._trial_counts[level] // 4, 4), LEVEL_LENGTH // 2 - 8)
                if became_idle:
                    hop = min(hop, 8)
                elif self._has_weak_candidate[level] and not tracker:
                    hop = min(max(hop // 2, 4), 16)
            if count - self._searched_counts[level] >= hop:
                return level
        return None

    def get_pending_levels(self) -> list[int]:
        """Return the levels that have new samples since their last search."""
        return [
            level
            for level, count in enumerate(self.history.sample_counts)
            if count >= max(MIN_SAMPLE_COUNT, self._searched_counts[level] + 1)
        ]

    def search_level(
        self, level: int, tracker: PhaseTracker | None, interval_s: float
    ) -> PhaseTracker | None:
        """Return a new tracker for the rhythm in `level`, or None.

        `tracker` is the one in use, and `interval_s` is the frame interval.
        """
        samples, count = self.history.levels[level], self.history.sample_counts[level]
        self._trial_counts[level] += count - self._searched_counts[level]
        self._searched_counts[level] = count
        step_s = samples[-1].active_time_s - samples[-2].active_time_s
        if level and tracker and tracker.estimator.active_period_s < MIN_PERIOD * step_s:
            return None  # this level could show only an alias of the tracked rhythm
        if level and self.failure_reason == Reason.TOO_FAST:
            return None
        # The probability of a chance match grows with the amount of motion searched.
        test_count = max(self._trial_counts[level] / LEVEL_LENGTH / 2 + 0.5, 1)
        threshold = min(MIN_EVIDENCE_THRESHOLD + math.log(test_count), MAX_EVIDENCE_THRESHOLD)
        candidate = find_period(samples, threshold, count_crossings=self._count_crossings)
        self._has_weak_candidate[level] = candidate is not None and (
            candidate.evidence > threshold / 4 or candidate.mismatch < GOOD_MISMATCH
        )
        if level == 0:
            self.failure_reason, self.evidence_fraction = Reason.NO_REPEAT, 0.0
        if candidate is None:
            return None
        if level and (candidate.is_aliased or candidate.period < MIN_DECIMATED_PERIOD):
            return None
        if candidate.evidence < threshold:
            self.evidence_fraction = max(self.evidence_fraction, candidate.evidence / threshold)
            if self._has_weak_candidate[level]:
                self.failure_reason = Reason.UNSURE
            return None
        if candidate.is_aliased or candidate.period < MIN_PERIOD:
            self.failure_reason = Reason.TOO_FAST
            return None
        if candidate.evidence >= MAX_EVIDENCE_THRESHOLD:
            self._trial_counts[level] = LEVEL_LENGTH
        return PhaseTracker(candidate, samples, interval_s)

    def create_tentative_tracker(self, interval_s: float) -> PhaseTracker | None:
        """Return a tracker for the best candidate in level 0, regardless of its evidence."""
        samples = self.history.levels[0]
        if len(samples) < MIN_SAMPLE_COUNT:
            return None
        candidate = find_period(samples, MIN_EVIDENCE_THRESHOLD)
        return PhaseTracker(candidate, samples, interval_s) if candidate else None
