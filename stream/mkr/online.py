"""`OnlineMKR`: sliding-window MKR and cycle counting on live frames, for any number of cameras."""

import math
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flowprofile.stream.batching import split_into_batches
from flowprofile.stream.compute import DeviceName, get_device
from flowprofile.stream.errors import InputError
from flowprofile.stream.features.ring_buffer import ThumbnailRingBuffer
from flowprofile.stream.features.thumbnails import create_thumbnail_grid
from flowprofile.stream.frame import Frame
from flowprofile.stream.motion import Motion
from flowprofile.stream.rhythm.cycle_counter import CycleCounter
from flowprofile.stream.rhythm.overlay import ClockOverlayDetector
from flowprofile.stream.rhythm.phase_tracker import NoveltyScorer
from flowprofile.stream.rhythm.reason import Reason

from .sliding_window import SlidingWindowSolver, WindowEmbedding

MIN_WINDOW = 32  # frames
MAX_WINDOW = 2048  # frames


@dataclass
class MKRState:
    """The window's embedding and the rhythm, as of one frame. Later frames do not change it.

    Attributes:
        first, last: the indices of the window's oldest and newest frames.
        xi_t: the weight of the temporal graph.
        period_s: the length of a cycle, including idle intervals, or None.
        period_frames: the same in frames at the current frame rate. It needs no timestamps.
        phase: radians from 0 to 2π, relative to an arbitrary pose, or None.
        cycles: the camera's running total. It never decreases.
        confidence: from 0 to 1. It is at least 0.4 while there is a rhythm.
        novelty: about 1 or less for a frame that resembles those of earlier cycles, and higher for
            one that does not. None without a rhythm.
        reason: why `period_s` is None; the value of a `Reason`.
    """

    first: int
    last: int
    xi_t: float
    period_s: float | None
    period_frames: float | None
    phase: float | None
    cycles: float
    confidence: float
    novelty: float | None
    reason: str | None
    _compute_embedding: Callable[[], NDArray[np.float32]] = field(repr=False, compare=False)

    @cached_property
    def embedding(self) -> NDArray[np.float32]:
        """(n, 3), one row per frame: two loop axes and the time axis. Computed on first access."""
        return self._compute_embedding()


class FrameMeasurement(NamedTuple):
    """One frame's state, and whether it changed, which is known before the first state."""

    state: MKRState | None
    changed: bool  # the counted region changed, other than by noise, exposure or a detected clock


class _SegmentAnalyzer:
    """The embedding and the cycle count of one camera between two restarts.

    Args:
        window, solve_offset: see `SlidingWindowSolver`.
        initial_cycles: the count of the camera's earlier segments.
        overlay, count_crossings: see `CycleCounter`.
    """

    def __init__(
        self,
        window: int,
        *,
        initial_cycles: float,
        solve_offset: int,
        overlay: ClockOverlayDetector,
        count_crossings: bool,
    ) -> None:
        self.overlay = overlay
        self._count_crossings = count_crossings
        self._initial_cycles = initial_cycles
        self._indices: deque[int] = deque(maxlen=window)
        self._solver = SlidingWindowSolver(window, solve_offset)
        self._novelty_scorer = NoveltyScorer()
        self._counter: CycleCounter | None = None

    def finalize_count(self) -> float:
        """Run a last period search, and return the camera's total count."""
        if self._counter is None:
            return self._initial_cycles
        self._counter.flush()
        return self._initial_cycles + self._counter.cycles

    def restart_search(self) -> None:
        """See `CycleCounter.restart_search`."""
        if self._counter:
            self._counter.restart_search()

    def push(
        self, thumbnail: np.ndarray, distances: np.ndarray, index: int, time_s: float | None
    ) -> FrameMeasurement:
        """Process frame `index`, given its results from `ThumbnailRingBuffer.push_batch`."""
        if self._counter is None:
            self._counter = CycleCounter(
                thumbnail, time_s, overlay=self.overlay, count_crossings=self._count_crossings
            )
        else:
            self._counter.push(thumbnail, max(index - self._indices[-1], 1), time_s)
        self._indices.append(index)
        embedding = self._solver.push(thumbnail, distances, self._counter)
        distances = distances[: len(self._indices)]
        state = self._create_state(embedding, self._counter, distances) if embedding else None
        changed = len(self._indices) > 1 and not self._counter.gate.idle_frame_count
        return FrameMeasurement(state, changed)

    def _create_state(
        self, embedding: WindowEmbedding, counter: CycleCounter, distances: np.ndarray
    ) -> MKRState:
        clock, tracker = counter.clock, counter.active_tracker
        period_s = period_frames = phase = novelty = None
        reason = None if tracker else counter.reason
        if tracker:
            period_frames = tracker.estimator.period_s / clock.interval_s
            phase = math.tau * (counter.estimated_cycles % 1)
            novelty = self._novelty_scorer.score_frame(distances, tracker, clock.interval_s)
            if clock.has_timestamps:
                period_s = tracker.estimator.period_s
            else:
                reason = Reason.UNTIMED
        return MKRState(
            first=self._indices[0],
            last=self._indices[-1],
            xi_t=float(embedding.xi_t),
            period_s=period_s,
            period_frames=period_frames,
            phase=phase,
            cycles=self._initial_cycles + counter.cycles,
            confidence=counter.confidence,
            novelty=novelty,
            reason=reason and reason.value,
            _compute_embedding=partial(
                embedding.compute_points, embedding.appended_count, len(self._indices)
            ),
        )


@dataclass
class _CameraState:
    slot: int  # in the ring buffer
    size: tuple[int, int] | None  # the frame size of the slot's grid; None forces a restart
    analyzer: _SegmentAnalyzer
    last_index: int = -1


class OnlineMKR:
    """Embeds each camera's last `window` frames, and measures and counts periodic motion.

    `window` affects only the embedding. Periods may be much longer than it.
    """

    def __init__(self, window: int = 256, *, device: DeviceName = "auto") -> None:
        if not isinstance(window, int | np.integer) or not MIN_WINDOW <= window <= MAX_WINDOW:
            raise InputError(
                f"the MKR window must be from {MIN_WINDOW} to {MAX_WINDOW} frames, not {window!r}"
            )
        self.window = int(window)
        self._device = get_device(device)
        self._ring_buffer = ThumbnailRingBuffer(self.window, self._device)
        self._cameras: dict[str, _CameraState] = {}
        self._masks: dict[str, np.ndarray] = {}
        self._count_crossings: dict[str, bool] = {}  # true by default

    def push(self, frame: Frame, motion: Motion | None = None) -> MKRState | None:
        """Return the state after `frame`; None for the first 31 frames after a (re)start.

        `motion` is used only for its cut and discontinuity flags.
        """
        return self.push_batch([frame], [motion])[0]

    def push_batch(
        self, frames: Sequence[Frame], motions: Sequence[Motion | None] | None = None
    ) -> list[MKRState | None]:
        """Like `push`, for frames of any cameras and sizes. Each camera's must be in order."""
        return [measurement.state for measurement in self.measure_batch(frames, motions)]

    def measure_batch(
        self, frames: Sequence[Frame], motions: Sequence[Motion | None] | None = None
    ) -> list[FrameMeasurement]:
        """Like `push_batch`, and also report whether each frame changed."""
        if motions is None:
            motions = [None] * len(frames)
        if len(motions) != len(frames):
            raise InputError(f"{len(frames)} frames need as many motions, not {len(motions)}")
        measurements: list[FrameMeasurement] = []
        for batch in split_into_batches(frames, self._device, allow_unstacked=True):
            start = batch.start
            for index in range(batch.start, batch.stop):
                frame, motion = frames[index], motions[index]
                camera = self._cameras.get(frame.camera)
                restart = frame.restart or (motion and motion.restart)
                if restart or not camera or camera.size != frame.size:
                    measurements += self._measure_continuous_frames(frames[start:index])
                    self._start_segment(frame)
                    start = index
                elif motion and motion.discontinuity:
                    measurements += self._measure_continuous_frames(frames[start:index])
                    camera.analyzer.restart_search()
                    start = index
            measurements += self._measure_continuous_frames(frames[start : batch.stop])
        return measurements

    def confine(self, camera: str, mask: ArrayLike | None, *, count_crossings: bool = True) -> None:
        """Restrict the analysis of `camera` to a region. A change restarts its window.

        Args:
            mask: a 2-D boolean array of any size, which is stretched over the frame. None selects
                the whole frame.
            count_crossings: whether objects that cross the region at intervals are a rhythm.
        """
        if mask is not None:
            mask = np.array(mask, bool)
            if mask.ndim != 2:
                raise InputError(f"mask must have the shape (height, width), not {mask.shape}")
            if not mask.any():
                raise InputError(f"the mask of camera {camera!r} has no true element")
        previous_mask = self._masks.pop(camera, None)
        if mask is not None:
            self._masks[camera] = mask
        changed = count_crossings != self._count_crossings.get(camera, True)
        changed |= not np.array_equal(np.asarray(mask), np.asarray(previous_mask))
        self._count_crossings[camera] = count_crossings
        if changed and camera in self._cameras:
            self._cameras[camera].size = None

    def forget(self, camera: str = "") -> None:
        """Free all state of `camera`, including its count and its mask."""
        self._masks.pop(camera, None)
        self._count_crossings.pop(camera, None)
        if state := self._cameras.pop(camera, None):
            self._ring_buffer.release_slot(state.slot)

    def _start_segment(self, frame: Frame) -> None:
        """Reset the camera of `frame`, retaining its count and any detected on-screen clock."""
        name, cycles, last_index = frame.camera, 0.0, -1
        overlay = ClockOverlayDetector()
        if previous := self._cameras.get(name):
            self._ring_buffer.release_slot(previous.slot)
            cycles, last_index = previous.analyzer.finalize_count(), previous.last_index
            if previous.size == frame.size:
                overlay = ClockOverlayDetector(previous.analyzer.overlay)
        grid = create_thumbnail_grid(frame.size, self._masks.get(name))
        slot = self._ring_buffer.acquire_slot(grid)
        analyzer = _SegmentAnalyzer(
            self.window,
            initial_cycles=cycles,
            solve_offset=zlib.crc32(name.encode(errors="replace")),
            overlay=overlay,
            count_crossings=self._count_crossings.get(name, True),
        )
        self._cameras[name] = _CameraState(slot, frame.size, analyzer, last_index)

    def _measure_continuous_frames(self, frames: Sequence[Frame]) -> list[FrameMeasurement]:
        """Process `frames` of one batch, with no restart or discontinuity between them."""
        if not frames:
            return []
        cameras = [self._cameras[frame.camera] for frame in frames]
        results = self._ring_buffer.push_batch(frames, [camera.slot for camera in cameras])
        measurements = []
        for frame, camera, (thumbnail, distances) in zip(frames, cameras, results, strict=True):
            index = camera.last_index + 1 if frame.index is None else int(frame.index)
            camera.last_index = index
            measurements.append(camera.analyzer.push(thumbnail, distances, index, frame.time_s))
        return measurements
