"""Measures the rhythm of a whole clip with the streaming `CycleCounter`.

The counter gets frame indices as timestamps here, so its times and periods are in frames.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from flowprofile.stream.errors import InputError
from flowprofile.stream.timing import DEFAULT_INTERVAL_S

from .cycle_counter import SAME_PERIOD_RATIO, CycleCounter
from .phase_tracker import PhaseTracker
from .reason import Reason


class ClipRhythm(NamedTuple):
    """The result of `measure_rhythm`. Without a rhythm, `reason` is set and `cycles` is 0."""

    cycles: float
    period_frames: float | None  # the median over the clip
    confidence: float
    reason: str | None
    phase: np.ndarray | None  # (n,) unwrapped radians; only a tentative estimate with a `reason`
    tracks_subject: bool  # the rhythm is that of a subject that crosses the image


def measure_rhythm(thumbnails: Iterable[np.ndarray], interval_s: float | None = None) -> ClipRhythm:
    """Count the cycles in (h, w) `thumbnails` with values in [0, 255], read one at a time.

    `interval_s`, the mean frame interval, is used only to detect an on-screen clock.
    """
    stream = (
        np.rint(np.clip(thumbnail, 0.0, 255.0)).astype(np.uint8, order="C")
        for thumbnail in thumbnails
    )
    first_thumbnail = next(stream, None)
    if first_thumbnail is None:
        raise InputError("a clip needs at least one frame")
    counter = CycleCounter(first_thumbnail, 0.0, interval_s or DEFAULT_INTERVAL_S)
    recorder = _CountRecorder()
    counts = recorder.cycle_counts
    for index, thumbnail in enumerate(stream, 1):
        counter.push(thumbnail, 1, float(index))
        counts.append(counts[-1])
        recorder.update(counter)
    counter.flush()
    recorder.update(counter)

    if not recorder.measurements:
        is_still = counter.gate.idle_frame_count == len(counts) - 1
        reason = Reason.STILL if is_still else counter.scheduler.failure_reason
        tracker = counter.scheduler.create_tentative_tracker(1.0)
        phase = None if tracker is None else _extrapolate_phase(tracker, len(counts))
        tracks_subject = tracker is not None and tracker.extractor.tracks_subject
        return ClipRhythm(0.0, None, counter.confidence, reason.value, phase, tracks_subject)
    period, confidence, tracks_subject, _ = np.median(recorder.measurements, axis=0).tolist()
    phase = math.tau * np.array(counts)
    return ClipRhythm(counts[-1], period, confidence, None, phase, tracks_subject > 0.5)


class _PeriodMeasurement(NamedTuple):
    period_frames: float
    confidence: float
    tracks_subject: bool
    frame_count: int  # of the clip up to this measurement


class _CountRecorder:
    """Records the count at each frame, and backfills the cycles in which a rhythm was detected."""

    def __init__(self) -> None:
        self.cycle_counts = [0.0]
        self.measurements: list[_PeriodMeasurement] = []
        self._tracker: PhaseTracker | None = None

    def update(self, counter: CycleCounter) -> None:
        """Record the state of `counter` for the last element of `cycle_counts`."""
        tracker, counts = counter.active_tracker, self.cycle_counts
        if tracker and tracker is not self._tracker:
            self._tracker = tracker
            start = int(tracker.past_times_s[0])
            if fraction := tracker.harmonics.rejected_fraction:
                # The previous tracker may have measured a harmonic.
                min_period = SAME_PERIOD_RATIO * fraction * tracker.estimator.period_s
                self.measurements = [
                    measurement
                    for measurement in self.measurements
                    if measurement.period_frames > min_period or measurement.frame_count < start
                ]
            indices = np.arange(start, len(counts))
            past = np.interp(indices, tracker.past_times_s, tracker.past_cycles)
            counts[start:] = np.maximum(counter.estimated_cycles + past, counts[start]).tolist()
        counts[-1] = max(counts[-1], min(counter.estimated_cycles, counter.cycles))
        if tracker:
            period, tracks_subject = tracker.estimator.period_s, tracker.extractor.tracks_subject
            self.measurements.append(
                _PeriodMeasurement(period, counter.confidence, tracks_subject, len(counts))
            )


def _extrapolate_phase(tracker: PhaseTracker, frame_count: int) -> np.ndarray:
    """Return the (frame_count,) phase of the tracker's run, extended at its period to both ends."""
    indices, run_indices = np.arange(frame_count), tracker.past_times_s
    offsets = indices - np.clip(indices, run_indices[0], run_indices[-1])
    cycles = np.interp(indices, run_indices, tracker.past_cycles)
    cycles += offsets / tracker.estimator.period_s
    return math.tau * (cycles - cycles[0])
