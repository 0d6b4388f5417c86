"""`MachineEventDetector`: `rhythm` and `stall` events from one camera's cycle count."""

import math

import numpy as np

from flowprofile.stream.frame import Frame
from flowprofile.stream.motion import Motion
from flowprofile.stream.rhythm.cycle_counter import MAX_GAP_S
from flowprofile.stream.rhythm.reason import Reason
from flowprofile.stream.timing import GAP_RATIO, IntervalEstimator

from .event import CycleState, EndReason, Event, EventImage, FramePosition, FramePositionTracker
from .event_image import EventImageAccumulator
from .polygons import DEFAULT_ZONE_NAME

# Rhythm events
MIN_PAUSE_S = 2.0  # a pause longer than both this and MIN_PAUSE_CYCLES ends a rhythm
MIN_PAUSE_CYCLES = 1.5
IMAGE_SAMPLE_INTERVAL_S = 0.83  # for the event's image; unlikely to be a multiple of a period

# Validation of a rhythm that no setting announces
MIN_VALIDATION_WINDOW_S = 1.0  # a window is the fewest whole cycles that last this long
MIN_MOVING_FRACTION = 0.001  # of the frame, averaged over a window
MAX_CENTROID_DRIFT = 0.02  # fraction of the frame, between consecutive windows
MIN_GLOBAL_MOTION_EXTENT = 0.7  # of the frame's height and width
MIN_GLOBAL_MOTION_COHERENCE = 0.5  # length of the summed flow over the sum of its lengths

# Stalls
LOCK_PERIOD_COUNT = 4  # the cycle counter locks within this many periods
MIN_SEARCH_S = 10.0  # after a restart, the time for which a missing period may be a pending search
MAX_OBSERVED_GAP_S = 2.0  # of the time between two frames, at most this counts toward a stall
RESUME_DELAY_S = 2.0  # observed time before a stall that a reconnect has ended is raised again
CAPTION_HEIGHT_FRACTION = 0.2  # of the frame, at the top and at the bottom
UNDECIDED_REASONS = (None, Reason.NO_REPEAT, Reason.UNSURE)  # the counter may still lock

# Frame loss
LOSS_TIME_CONSTANT_S = 10.0
MIN_LOST_FRACTION = 0.1  # the cycle counter tolerates less without any effect
LOSS_INTERVAL_COUNT = 16  # frame intervals from which the nominal one is estimated


class MachineEventDetector:
    """Turns one camera's cycle count into `rhythm` and `stall` events. A stall outlasts a cut.

    Args:
        zone: the name of the zone that the count is confined to, if any.
        stall_after_s: raise a stall when there has been no cycle for this much observed time.

    Attributes:
        stall_event: the open stall event, if any.
        is_observed: false while the newest frames do not show whether the machine runs: something
            moves, and the counter has not locked since frames were lost or the stream restarted.
    """

    def __init__(self, zone: str | None = None, *, stall_after_s: float | None = None) -> None:
        self.stall_event: Event | None = None
        self.is_observed = True
        self._zone = zone or DEFAULT_ZONE_NAME
        self._has_zone = bool(zone)
        self._stall_after_s = stall_after_s
        self._positions = FramePositionTracker()
        self._rhythm: RhythmEventTracker | None = None
        self._stall_timer: StallTimer | None = None
        self._frame_loss = FrameLossEstimator(0.0)
        self._was_stalled = False  # when the camera went offline
        self._last_period_s = 0.0
        self._last_flow_s = -math.inf  # this and the next are shifted forward by gaps
        self._last_machine_motion_s = -math.inf
        self._search_deadline_s = -math.inf

    @property
    def rhythm_event(self) -> Event | None:
        """The open rhythm event, if any."""
        return self._rhythm.event if self._rhythm else None

    def push(self, frame: Frame, motion: Motion, state: CycleState) -> list[Event]:
        """Process the next frame, and return the event starts and ends detected with it."""
        is_first_frame = self._positions.position.index < 0
        now, is_cut = self._positions.advance(frame, motion)
        events: list[Event | None] = []
        if is_cut or self._rhythm is None:
            events.append(self._rhythm.end_event("cut") if self._rhythm else None)
            self._start_segment(now, state)
        self._frame_loss.update(now.time_s)
        if (is_cut and not is_first_frame) or motion.discontinuity or self._frame_loss.is_lossy:
            self._begin_search(now)
        may_be_cycling = self._update_motion(frame, motion, state, now)
        state, rhythm = self._gate_by_flow(state, now), self._rhythm
        assert rhythm
        rhythm_event = rhythm.process_frame(
            frame, motion, state, now, self._frame_loss.gap_s, is_observed=self.is_observed
        )
        if timer := self._stall_timer:
            if rhythm.event and rhythm.last_progress is now:
                timer.reset(now)
                events.append(self._end_stall(rhythm.event.start, "stopped"))
            elif state.reason == Reason.TOO_FAST:
                timer.reset(now)
                events.append(self._end_stall(now, "stopped"))
        events.append(rhythm_event)
        has_expired = timer and timer.advance(now, may_be_cycling=may_be_cycling)
        if timer and has_expired and not (self.stall_event or rhythm.validator):
            self.stall_event = Event("stall", self._zone, timer.start)
            self._stall_image = EventImage(frame.rgb, now.index)
            events += rhythm.end_event("stopped"), self.stall_event
        return [event for event in events if event]

    def finish(self, reason: EndReason = "shutdown") -> list[Event]:
        """End the open events. If `reason` is "offline", the time without a cycle is retained."""
        rhythm, self._rhythm = self._rhythm, None
        if reason != "offline":
            self._stall_timer = None
        if rhythm is None:
            return []
        self._was_stalled = bool(self.stall_event)
        events = rhythm.end_event(reason), self._end_stall(self._positions.position, reason)
        return [event for event in events if event]

    def _start_segment(self, now: FramePosition, state: CycleState) -> None:
        expects_machine = self._has_zone or bool(self._stall_after_s)
        self._rhythm = RhythmEventTracker(self._zone, now, state, expects_machine=expects_machine)
        self._frame_loss = FrameLossEstimator(now.time_s)
        if self._stall_after_s:
            timer = self._stall_timer = self._stall_timer or StallTimer(self._stall_after_s, now)
            if self._was_stalled:
                timer.resume_stall(now)
            else:
                timer.skip_gap(now)
            timer.begin_search(now)
        self._was_stalled = False

    def _begin_search(self, now: FramePosition) -> None:
        """Allow the counter time to regain a lock that the stream, not the machine, has broken."""
        search_s = max(MIN_SEARCH_S, LOCK_PERIOD_COUNT * self._last_period_s)
        self._search_deadline_s = now.time_s + search_s
        if self._stall_timer:
            self._stall_timer.begin_search(now)

    def _update_motion(
        self, frame: Frame, motion: Motion, state: CycleState, now: FramePosition
    ) -> bool:
        """Update `is_observed`. Return whether this frame has motion that may be a cycle."""
        gap_s = self._frame_loss.gap_s
        self._last_period_s = state.period_s or self._last_period_s
        self._last_flow_s = now.time_s if motion.box else self._last_flow_s + gap_s
        is_undecided = not state.period_frames and state.reason in UNDECIDED_REASONS
        # An on-screen clock takes some seconds to detect, and must not postpone a stall until then.
        has_flow = bool(motion.box) and (self._has_zone or not _is_caption(motion, frame.size))
        has_machine_motion = has_flow and state.changed
        if has_machine_motion:
            self._last_machine_motion_s = now.time_s
        else:
            self._last_machine_motion_s += gap_s
        idle_s = now.time_s - self._last_machine_motion_s
        is_moving = idle_s < _compute_pause_timeout(self._last_period_s)
        self.is_observed = not (is_undecided and is_moving and now.time_s < self._search_deadline_s)
        return is_undecided and has_machine_motion

    def _gate_by_flow(self, state: CycleState, now: FramePosition) -> CycleState:
        """Return `state`, or a still one if there has been no optical flow for a cycle."""
        has_recent_flow = now.time_s - self._last_flow_s < max(MIN_PAUSE_S, state.period_s or 0)
        if has_recent_flow or self._has_zone:
            return state
        return CycleState(state.cycles, reason=Reason.STILL)

    def _end_stall(self, end: FramePosition, reason: EndReason) -> Event | None:
        event, self.stall_event = self.stall_event, None
        return event.with_end(end, reason, self._stall_image) if event else None


class RhythmEventTracker:
    """Starts and ends the rhythm events of one segment.

    Args:
        expects_machine: the settings announce a machine, so one whole cycle starts an event.
            Otherwise a `RhythmValidator` must pass.

    Attributes:
        event: the open event, if any.
        validator: set while the counter is locked but no event has started yet.
        last_progress: where the count last rose during an event. No new event starts before it.
    """

    def __init__(
        self, zone: str, now: FramePosition, state: CycleState, *, expects_machine: bool
    ) -> None:
        self.event: Event | None = None
        self.validator: RhythmValidator | None = None
        self.last_progress = now
        self._zone = zone
        self._expects_machine = expects_machine
        self._progress_state = state  # at `last_progress`
        self._initial_cycles = state.cycles  # the count before this rhythm's first cycle
        self._next_sample_s = 0.0
        self._peak_moving_fraction = 0.0
        self._lost_s = 0.0  # the time without frames since `last_progress`

    def process_frame(
        self,
        frame: Frame,
        motion: Motion,
        state: CycleState,
        now: FramePosition,
        gap_s: float,
        *,
        is_observed: bool,
    ) -> Event | None:
        """Return the event that starts or ends with this frame, if any.

        Args:
            gap_s: the time without frames before this one.
            is_observed: whether a missing period means that the machine is not running.
        """
        self._lost_s += gap_s
        if self.event and not state.period_frames and gap_s > MAX_GAP_S and state.changed:
            return self.end_event("unobserved")
        started_event = None if self.event else self._try_start_event(frame, motion, state, now)
        if not self.event:
            return None
        if started_event or (state.period_frames and state.cycles > self._progress_state.cycles):
            self._progress_state, self.last_progress, self._lost_s = state, now, 0.0
            self._peak_moving_fraction = max(self._peak_moving_fraction, motion.moving)
        if now.time_s >= self._next_sample_s:
            self._next_sample_s = now.time_s + IMAGE_SAMPLE_INTERVAL_S
            self._accumulator.add_frame(frame.rgb, now.index, (not frame.damaged, motion.energy))
        pause_s = now.time_s - self.last_progress.time_s - self._lost_s
        if state.period_frames or pause_s < _compute_pause_timeout(self._progress_state.period_s):
            return started_event
        return self.end_event("stopped" if is_observed else "unobserved")

    def end_event(self, reason: EndReason) -> Event | None:
        """Close the open event at `last_progress`, and return it."""
        event, self.event = self.event, None
        if event is None:
            return None
        state, end = self._progress_state, self.last_progress
        cycles, self._initial_cycles = state.cycles - self._initial_cycles, state.cycles
        mean_period_s = state.period_s and (end.time_s - event.start.time_s) / cycles
        image = self._accumulator.compute_image()
        del self._accumulator
        strength = self._peak_moving_fraction
        return event.with_end(
            end, reason, image, strength=strength, cycles=cycles, period_s=mean_period_s
        )

    def _try_start_event(
        self, frame: Frame, motion: Motion, state: CycleState, now: FramePosition
    ) -> Event | None:
        """Start an event if the rhythm is confirmed, backdated by the cycles counted so far."""
        if not state.period_frames:
            self.validator, self._initial_cycles = None, state.cycles
            return None
        self.validator = self.validator or RhythmValidator(state.cycles, now.time_s)
        cycles = state.cycles - self._initial_cycles
        if self._expects_machine:
            is_confirmed = cycles >= 1
        else:
            is_confirmed = self.validator.validate_frame(
                motion, frame.size, state.cycles, now.time_s
            )
        if not is_confirmed:
            return None
        earliest = self.last_progress
        if state.period_s and now.time_s > earliest.time_s:
            fraction_per_cycle = state.period_s / (now.time_s - earliest.time_s)
        else:
            fraction_per_cycle = state.period_frames / max(now.index - earliest.index, 1)
        start = earliest.interpolate_to(now, max(1 - cycles * fraction_per_cycle, 0))
        self.event = Event("rhythm", self._zone, start, period_s=state.period_s)
        self.validator = None
        self._accumulator = EventImageAccumulator()
        self._next_sample_s, self._peak_moving_fraction = now.time_s, 0.0
        return self.event


class RhythmValidator:
    """Rejects periodic signals that are no machine: keyframes, a swaying camera, a walker's legs.

    A machine shows local motion with the same centroid in two consecutive windows of whole cycles.
    """

    def __init__(self, cycles: float, time_s: float) -> None:
        self._centroid: complex | None = None  # of the last window, as x + iy from 0 to 1
        self._begin_window(cycles, time_s)

    def validate_frame(
        self, motion: Motion, size: tuple[int, int], cycles: float, time_s: float
    ) -> bool:
        """Add the next frame, of `size` (height, width). Return whether the rhythm is confirmed."""
        self._frame_count += 1
        if motion.box:
            left, top, right, bottom = motion.box
            center = complex((left + right) / size[1], (top + bottom) / size[0]) / 2
            self._motion_sum += motion.moving
            self._weighted_center_sum += motion.moving * center
            self._global_motion_sum += motion.moving * _is_global_motion(motion, size)
        if cycles < self._next_cycle:
            return False
        self._next_cycle += 1
        if time_s - self._window_start_s < MIN_VALIDATION_WINDOW_S:
            return False
        min_motion_sum = max(MIN_MOVING_FRACTION * self._frame_count, 2 * self._global_motion_sum)
        is_local = self._motion_sum > min_motion_sum
        centroid = self._weighted_center_sum / self._motion_sum if is_local else None
        previous, self._centroid = self._centroid, centroid
        self._begin_window(cycles, time_s)
        return bool(previous and centroid and abs(centroid - previous) < MAX_CENTROID_DRIFT)

    def _begin_window(self, cycles: float, time_s: float) -> None:
        self._next_cycle, self._window_start_s = cycles + 1, time_s
        self._frame_count = 0
        self._motion_sum = self._global_motion_sum = 0.0
        self._weighted_center_sum = 0j


class StallTimer:
    """A watchdog timer over the observed time since the last cycle, or since the first frame.

    While the counter searches for a period there is no count, so any motion postpones the timeout.

    Attributes:
        start: the last position at which the machine is known to have run.
    """

    def __init__(self, timeout_s: float, now: FramePosition) -> None:
        self._timeout_s = timeout_s
        self.reset(now)
        self.begin_search(now)

    def reset(self, now: FramePosition) -> None:
        """Restart the timer and end the search. Call when the machine is running."""
        self.start, self._deadline_s = now, now.time_s + self._timeout_s
        self._last_frame_s, self._search_deadline_s = now.time_s, -math.inf

    def begin_search(self, now: FramePosition) -> None:
        """Call when the counter has to lock again."""
        self._search_deadline_s = now.time_s + LOCK_PERIOD_COUNT * self._timeout_s

    def skip_gap(self, now: FramePosition) -> None:
        """Exclude all time since the previous frame. Call at the first frame after a restart."""
        self._deadline_s += now.time_s - self._last_frame_s
        self._last_frame_s = now.time_s

    def resume_stall(self, now: FramePosition) -> None:
        """Call instead of `skip_gap` if a stall was open when the camera went offline."""
        may_have_run = now.time_s - self._last_frame_s >= self._timeout_s
        self.reset(now)
        if not may_have_run:
            self._deadline_s = min(self._deadline_s, now.time_s + RESUME_DELAY_S)

    def advance(self, now: FramePosition, *, may_be_cycling: bool) -> bool:
        """Call for every frame. Return whether the timer has expired.

        Args:
            may_be_cycling: the frame has motion that may yet prove periodic.
        """
        gap_s, self._last_frame_s = now.time_s - self._last_frame_s, now.time_s
        self._deadline_s += max(gap_s - MAX_OBSERVED_GAP_S, 0)
        if may_be_cycling and now.time_s < self._search_deadline_s:
            postponed_s = min(now.time_s + self._timeout_s, self._search_deadline_s)
            self._deadline_s = max(self._deadline_s, postponed_s)
        return now.time_s >= self._deadline_s


class FrameLossEstimator:
    """Exponential moving average of the fraction of time that lies in gaps between frames.

    Attributes:
        gap_s: the time that is missing before the newest frame, or 0.
    """

    def __init__(self, time_s: float) -> None:
        self.gap_s = 0.0
        self._time_s = time_s
        self._lost_fraction = 0.0
        self._intervals = IntervalEstimator(LOSS_INTERVAL_COUNT, statistic="lower_quartile")

    @property
    def is_lossy(self) -> bool:
        return self._lost_fraction > MIN_LOST_FRACTION

    def update(self, time_s: float) -> None:
        elapsed_s, self._time_s = time_s - self._time_s, time_s
        if elapsed_s <= 0:
            return
        nominal_s = self._intervals.update(elapsed_s)
        self.gap_s = elapsed_s - nominal_s if elapsed_s > GAP_RATIO * nominal_s else 0.0
        weight = -math.expm1(-elapsed_s / LOSS_TIME_CONSTANT_S)
        self._lost_fraction += weight * (self.gap_s / elapsed_s - self._lost_fraction)


def _compute_pause_timeout(period_s: float | None) -> float:
    """Return the seconds without a cycle after which a machine with `period_s` has stopped."""
    return max(MIN_PAUSE_S, MIN_PAUSE_CYCLES * (period_s or 0))


def _is_caption(motion: Motion, size: tuple[int, int]) -> bool:
    """Return whether all motion lies in the top or bottom band, where cameras draw the time."""
    _, top, _, bottom = motion.box or (0, 0, 0, 0)
    return min(bottom, size[0] - top) <= CAPTION_HEIGHT_FRACTION * size[0]


def _is_global_motion(motion: Motion, size: tuple[int, int]) -> bool:
    """Return whether most of a frame of `size` (height, width) moved in one direction."""
    left, top, right, bottom = motion.box or (0, 0, 0, 0)
    if (
        bottom - top < MIN_GLOBAL_MOTION_EXTENT * size[0]
        or right - left < MIN_GLOBAL_MOTION_EXTENT * size[1]
        or motion.coarse is None
    ):
        return False
    vectors = np.ascontiguousarray(motion.coarse).view(np.complex64)
    return bool(abs(vectors.sum()) > MIN_GLOBAL_MOTION_COHERENCE * np.abs(vectors).sum())
