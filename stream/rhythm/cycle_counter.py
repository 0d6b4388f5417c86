"""Detects a rhythm in one continuous stream of thumbnails, tracks it and counts its cycles."""

from collections import deque
from typing import NamedTuple

import numpy as np

from flowprofile.stream.features.extractors import DctFeatureExtractor
from flowprofile.stream.timing import FrameStepClock

from .change_gate import HANGOVER_FRAMES, ChangeGate
from .history import Sample
from .overlay import MAX_TEXT_HEIGHT, ClockOverlayDetector, get_detection_time
from .period_search import GOOD_MISMATCH, prefers_shorter_period
from .phase_tracker import PhaseTracker
from .reason import Reason
from .scheduler import PeriodSearchScheduler

MIN_CONFIDENCE = 0.4  # of a rhythm that is reported
MAX_GAP_S = 10.0  # cycles are counted through lost frames for this long, or for half a period
LAST_SEARCH_IDLE_FRAMES = 8  # no search runs later in an idle interval
STILL_IDLE_FRAMES = 25  # after more idle frames, the reason is `Reason.STILL`
MAX_UNCONFIRMED_CYCLES = 24  # a poorly matching tracker is dropped unless a search confirms it
MAX_CHECKPOINT_COUNT = 16
MIN_GLYPH_ROUGHNESS = 0.4  # see `PhaseTracker.roughness`; a sinusoid has 0.2
SAME_PERIOD_RATIO = 1.33  # periods within this ratio belong to one rhythm


class _Checkpoint(NamedTuple):
    time_s: float
    cycles: float


class CycleCounter:
    """Detection and tracking: a search of the history creates a tracker, which counts from then on.

    Args:
        first_thumbnail: (h, w) uint8.
        time_s: its timestamp, or None.
        time_unit_s: the length in seconds of one unit of `time_s`, for on-screen clock detection.
        overlay: the detector of that clock; by default a new one.
        count_crossings: whether objects that cross the image at intervals are a rhythm.

    Attributes:
        estimated_cycles: the best estimate of the count. It jumps by the cycles in which a rhythm
            was detected, and decreases if two cycles turn out to be the halves of one.
        cycles: the reported count, which is the running maximum of `estimated_cycles`.
    """

    def __init__(
        self,
        first_thumbnail: np.ndarray,
        time_s: float | None,
        time_unit_s: float = 1.0,
        *,
        overlay: ClockOverlayDetector | None = None,
        count_crossings: bool = True,
    ) -> None:
        self._count_crossings = count_crossings
        self._time_unit_s = time_unit_s
        self.clock = FrameStepClock(time_s)
        self.scheduler = PeriodSearchScheduler(count_crossings=count_crossings)
        self.estimated_cycles = self.cycles = 0.0
        self.gate = ChangeGate(first_thumbnail)
        self._overlay = overlay or ClockOverlayDetector()
        self._overlay.update(first_thumbnail, 0.0)
        self.gate.excluded_mask = self._overlay.mask
        self._row_count = len(first_thumbnail)
        self._suppressed_until_s = 0.0  # a rhythm is tracked, but not reported, until this time
        self._active_time_s = 0.0
        self._tracker: PhaseTracker | None = None
        self._tracker_offset = 0.0  # `estimated_cycles` minus the tracker's count
        self._confirmed_cycles = 0.0  # `estimated_cycles` at the last good match or detection
        self._last_progress = _Checkpoint(0.0, 0.0)
        self._checkpoints: deque[_Checkpoint] = deque(maxlen=MAX_CHECKPOINT_COUNT)  # one per cycle
        self.scheduler.history.add_frame(Sample(first_thumbnail.copy(), 0.0, 0.0))

    @property
    def active_tracker(self) -> PhaseTracker | None:
        """The tracker, unless its rhythm has stopped or may be an on-screen clock."""
        return None if self._is_suppressed else self._advancing_tracker

    @property
    def _is_suppressed(self) -> bool:
        return self.clock.elapsed_s < self._suppressed_until_s

    @property
    def _advancing_tracker(self) -> PhaseTracker | None:
        """The tracker, unless its rhythm has stopped."""
        if not (tracker := self._tracker):
            return None
        stalled_s = self.clock.elapsed_s - tracker.progress_time_s
        return tracker if stalled_s <= tracker.estimator.stop_timeout_s else None

    @property
    def confidence(self) -> float:
        """From 0 to 1, and at least `MIN_CONFIDENCE` while there is an `active_tracker`."""
        if tracker := self.active_tracker:
            return 1 - tracker.mismatch
        if self.reason == self.scheduler.failure_reason:
            return MIN_CONFIDENCE * self.scheduler.evidence_fraction
        return 0.0

    @property
    def reason(self) -> Reason | None:
        """Why there is no rhythm, or None."""
        if self._tracker and self._is_suppressed:
            return Reason.UNSURE
        if self._tracker:
            return None if self.active_tracker else Reason.STOPPED
        if self.gate.idle_frame_count > STILL_IDLE_FRAMES:
            return Reason.STILL
        return self.scheduler.failure_reason

    def push(self, thumbnail: np.ndarray, frame_step: int, time_s: float | None) -> None:
        """Process an (h, w) uint8 `thumbnail` whose index is `frame_step` above the last one's."""
        clock, gate, tracker = self.clock, self.gate, self._advancing_tracker
        step_s, frame_step = clock.advance(frame_step, time_s)
        if frame_step > 1:
            if gate.idle_frame_count > HANGOVER_FRAMES:  # the frames were lost in an idle interval
                step_s, frame_step = clock.interval_s, 1
            elif step_s > max(MAX_GAP_S, tracker.estimator.period_s / 2 if tracker else 0):
                self.restart_search()
                self._tracker, frame_step = None, 1
        if self._overlay.update(thumbnail, clock.elapsed_s * self._time_unit_s):
            self._exclude_overlay(self._overlay.mask)
        compensated = gate.push(thumbnail)
        if compensated is not None or frame_step > 1:
            self._active_time_s += step_s
        if compensated is not None:
            sample = Sample(compensated, clock.elapsed_s, self._active_time_s, gate.gain)
            self.scheduler.history.add_frame(sample, frame_step=frame_step)
            if self._tracker:
                self._update_tracker(self._tracker, compensated)
        if gate.idle_frame_count <= LAST_SEARCH_IDLE_FRAMES:
            became_idle = gate.idle_frame_count == LAST_SEARCH_IDLE_FRAMES
            level = self.scheduler.get_due_level(tracker, became_idle=became_idle)
            if level is not None:
                self._search_level(level)
        self._update_cycles()

    def restart_search(self) -> None:
        """Discard the history, so that no period is found across this point. Tracking continues."""
        self.scheduler = PeriodSearchScheduler(count_crossings=self._count_crossings)

    def flush(self) -> None:
        """Search the samples added since the last searches. Call at the end of the stream."""
        for level in self.scheduler.get_pending_levels():
            self._search_level(level)
        self._suppressed_until_s = 0.0
        self._update_cycles()

    def _update_cycles(self) -> None:
        if not self._is_suppressed:
            self.cycles = max(self.cycles, self.estimated_cycles)

    def _update_tracker(self, tracker: PhaseTracker, thumbnail: np.ndarray) -> None:
        """Advance `tracker`, and drop it if it has lost the rhythm."""
        tracker.update(thumbnail, self.clock.elapsed_s, self._active_time_s, self.clock.interval_s)
        self._record_progress(tracker)
        if tracker.mismatch < GOOD_MISMATCH:
            self._confirmed_cycles = self.estimated_cycles
        if (
            tracker.mismatch > 1 - MIN_CONFIDENCE
            or tracker.estimator.active_period_s < 3 * self.clock.interval_s
            or self.estimated_cycles > self._confirmed_cycles + MAX_UNCONFIRMED_CYCLES
        ):
            self._tracker = None

    def _record_progress(self, tracker: PhaseTracker) -> None:
        self.estimated_cycles = self._tracker_offset + tracker.cycles
        progress_cycles = self._tracker_offset + tracker.progress_cycles
        self._last_progress = _Checkpoint(tracker.progress_time_s, progress_cycles)
        self._update_cycles()
        if progress_cycles >= self._checkpoints[-1].cycles + 1:
            self._checkpoints.append(self._last_progress)

    def _search_level(self, level: int) -> None:
        current, advancing = self._tracker, self._advancing_tracker
        challenger = self.scheduler.search_level(level, advancing, self.clock.interval_s)
        if challenger is None:
            return
        self._confirmed_cycles = self.estimated_cycles
        if (
            current is None
            # The challenger has counted over one cycle since the current tracker stalled.
            or (not advancing and challenger.interpolate_cycles(current.progress_time_s) < -1)
            or _should_replace(current, challenger)
        ):
            self._install_tracker(challenger)

    def _get_suppression_deadline(self, tracker: PhaseTracker) -> float:
        """Return the time until which the rhythm may turn out to be an on-screen clock's digit."""
        extractor, unit_s = tracker.extractor, self._time_unit_s
        if not isinstance(extractor, DctFeatureExtractor):
            return 0.0
        rows = extractor.region[0]
        is_tall = rows.stop - rows.start > MAX_TEXT_HEIGHT * self._row_count
        if is_tall or tracker.roughness < MIN_GLYPH_ROUGHNESS:
            return 0.0
        period_s, interval_s = tracker.estimator.period_s * unit_s, self.clock.interval_s * unit_s
        return get_detection_time(period_s, interval_s) / unit_s

    def _exclude_overlay(self, mask: np.ndarray | None) -> None:
        """Ignore the cells of `mask`, and discard a suppressed rhythm that depends on them."""
        self.gate.excluded_mask = mask
        if mask is None:
            return
        self.scheduler.history.freeze_cells(mask)
        extractor = self._tracker.extractor if self._tracker else None
        if self._is_suppressed and (
            not isinstance(extractor, DctFeatureExtractor) or mask[extractor.region].any()
        ):
            self._tracker, self._suppressed_until_s = None, 0.0
            self.estimated_cycles, self._last_progress = self.cycles, _Checkpoint(0.0, self.cycles)
            self._checkpoints.clear()

    def _install_tracker(self, tracker: PhaseTracker) -> None:
        """Switch to `tracker`, and recount from the earliest checkpoint in its run of samples.

        The search aligned those samples all at once, so its count is better than the old tracker's.
        """
        start_s = float(tracker.past_times_s[0])
        min_time_s = start_s - tracker.estimator.active_period_s / 4
        checkpoints = [point for point in self._checkpoints if point.time_s >= min_time_s]
        time_s, cycles = checkpoints[0] if checkpoints else self._last_progress
        if time_s < start_s and not checkpoints:  # the two rhythms do not overlap in time
            cycles = self.estimated_cycles
        self._tracker, self._tracker_offset = tracker, cycles - tracker.interpolate_cycles(time_s)
        self._suppressed_until_s = self._get_suppression_deadline(tracker)
        self._checkpoints.clear()
        self._checkpoints.append(_Checkpoint(max(time_s, start_s), cycles))
        self._record_progress(tracker)
        self._confirmed_cycles = self.estimated_cycles


def _should_replace(current: PhaseTracker, challenger: PhaseTracker) -> bool:
    """Compare two trackers with hysteresis, since each switch adds a small counting error."""
    ratio = challenger.estimator.active_period_s / current.estimator.active_period_s
    if 1 / SAME_PERIOD_RATIO < ratio < SAME_PERIOD_RATIO:
        return challenger.mismatch + 0.07 < current.mismatch
    if ratio < 1:
        # A search over too few samples to test the fundamental finds its harmonic again.
        is_untested = challenger.harmonics.max_rejected_multiple * ratio < 1 / SAME_PERIOD_RATIO
        if is_untested and current.harmonics.rejected_fraction and current.mismatch < GOOD_MISMATCH:
            return False
        mismatch = challenger.mismatch - challenger.sampling_error + 0.02
        return prefers_shorter_period(mismatch, current.mismatch)
    if challenger.harmonics.rejected_fraction * ratio > 1 / SAME_PERIOD_RATIO:
        return True
    mismatch = current.mismatch - current.sampling_error
    return not prefers_shorter_period(mismatch, challenger.mismatch)
