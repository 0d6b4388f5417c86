"""The host-side state of one camera's window: its frames, their ranking, and their buffer slots.

A *slot* is the index of an image buffer in a `buffers.BufferPool` on the device. The `Pooler`
classes acquire and release the slots, and only record them here. A frame's *energy* is its
`Motion.energy`, r is `PoolingConfig.r`, and ΣF is the pixelwise sum of frames.
"""

from array import array
from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from flowprofile.stream.frame import Frame
from flowprofile.stream.timing import StrideCounter

from .recipe import MAX_UINT16_SUM_FRAMES, PoolingConfig
from .summary import Summary

MAX_INT32_SUM_FRAMES = (2**31 - 1) // 255  # the sum of this many uint8 frames fits int32

_get_sort_key = attrgetter("sort_key")


@dataclass(slots=True, eq=False)
class Candidate:
    """A frame that is, or can still become, one of a window's r frames of highest energy."""

    sort_key: tuple[bool, float, int]  # (damaged, −energy, position): the lowest key ranks first
    frame_index: int
    slot: int | None = None  # of the buffer with its pixels
    dominator_count: int = 0  # higher-ranked frames that stay in the window at least as long


class SlidingTopK:
    """The top r frames of a sliding window, as a k-skyband: a frame with r dominators is dropped.

    Frames enter singly and leave in blocks, so each block contributes at most r candidates.

    Attributes:
        open_candidates: those of the newest block, best first.
        closed_candidates: those of the other blocks, best first.
        dropped_slots: the slots of dropped candidates, which the caller releases and clears.
    """

    __slots__ = ("closed_candidates", "dropped_slots", "open_candidates", "r")

    def __init__(self, r: int) -> None:
        self.r = r
        self.open_candidates: list[Candidate] = []
        self.closed_candidates: list[Candidate] = []
        self.dropped_slots: list[int] = []

    def add_frame(
        self, energy: float, position: int, frame_index: int, *, damaged: bool
    ) -> Candidate | None:
        """Add a frame to the open block. Returns None unless it is among the block's top r.

        Args:
            position: the number of frames added before it. The earlier frame wins a tie.
            frame_index: its index in the stream, which `Summary.top` reports.
            damaged: it then ranks below every intact frame.
        """
        candidates, sort_key = self.open_candidates, (damaged, -energy, position)
        if len(candidates) == self.r:
            if sort_key > candidates[-1].sort_key:
                return None
            self._drop_candidate(candidates.pop())
        candidate = Candidate(sort_key, frame_index)
        insort(candidates, candidate, key=_get_sort_key)
        return candidate

    def close_block(self) -> list[Candidate]:
        """Close the open block, drop candidates with r dominators, and return the block's own."""
        newest, self.open_candidates = self.open_candidates, []
        start = bisect_left(self.closed_candidates, newest[0].sort_key, key=_get_sort_key)
        retained = list(newest)
        for rank, candidate in enumerate(newest):
            candidate.dominator_count = rank
        for older in self.closed_candidates[start:]:
            older.dominator_count += bisect_left(newest, older.sort_key, key=_get_sort_key)
            if older.dominator_count < self.r:
                retained.append(older)
            else:
                self._drop_candidate(older)
        self.closed_candidates[start:] = sorted(retained, key=_get_sort_key)
        return newest

    def evict_block(self, candidates: list[Candidate]) -> None:
        """Remove the `candidates` that `close_block` returned, as their block leaves the window."""
        closed = self.closed_candidates
        for candidate in candidates:
            if candidate.dominator_count < self.r:  # otherwise `close_block` has dropped it
                del closed[bisect_left(closed, candidate.sort_key, key=_get_sort_key)]
                self._drop_candidate(candidate)

    def get_top(self) -> list[Candidate]:
        """Return the top r candidates of the closed blocks, best first."""
        return self.closed_candidates[: self.r]

    def _drop_candidate(self, candidate: Candidate) -> None:
        if candidate.slot is not None:
            self.dropped_slots.append(candidate.slot)


@dataclass(slots=True, eq=False)
class Block:
    """Frames that enter and leave the window together.

    A block is one stride, unless a flush or the limit of the sum's dtype splits it.
    """

    stride_index: int
    first_time_s: float  # this and the next are `StreamClock.elapsed_s`; 0 without timed durations
    last_time_s: float = 0.0
    frame_count: int = 0
    candidates: list[Candidate] = field(default_factory=list)
    # Written only by the `Pooler` classes.
    sum_slot: int = -1  # of the buffer with the block's ΣF
    is_in_total: bool = False  # that sum has been added to the window's
    slots: list[int] = field(default_factory=list)  # of its frames, maximum or moments
    basis_sums: list[list[float]] = field(default_factory=list)  # Σ φ, Σ |φ|; see `WeightBasis`


class Window:
    """The frames of one camera that the next summary covers. It holds no pixels.

    For each frame, call `advance_clock` and then `append_frame`. Before a summary, call `slide`.

    Args:
        size: the (height, width) of the frames.
        next_index: the index of the next frame, if that frame has none.
    """

    def __init__(self, config: PoolingConfig, size: tuple[int, int], next_index: int) -> None:
        self.config = config
        self.next_index = next_index
        self.size = size
        self.stride_counter = StrideCounter(config.stride, timed=config.uses_timestamps)
        self.ranking = SlidingTopK(config.r)
        self.blocks: deque[Block] = deque()
        self.open_block: Block | None = None  # the newest block, until a summary covers it
        self.energies = array("d")  # of each frame, oldest first
        self.indices = array("q")  # each frame's index in the stream
        self.appended_count = 0  # including evicted frames
        self.time_s: float | None = None  # of the newest frame
        self.newest_candidate: Candidate | None = None  # the newest frame, if it is a candidate
        self._max_block_frames = (
            MAX_UINT16_SUM_FRAMES if config.has_uint16_sums else MAX_INT32_SUM_FRAMES
        )
        self._checked_length = 0  # the greatest length that has passed `_check_limits`
        self._still_count = 0  # consecutive newest frames whose energy is 0
        # Written only by the `Pooler` classes.
        self.total_slot: int | None = None  # of the buffer with the window's ΣF
        self.gram: NDArray[np.int64] = np.zeros((0, 0), np.int64)  # (n, n) F Fᵀ, for method `exact`

    def __len__(self) -> int:
        return len(self.energies)

    @property
    def is_still(self) -> bool:
        """Whether every frame's energy is 0."""
        return self._still_count >= len(self)

    def advance_clock(self, time_s: float | None) -> bool:
        """Count the next frame, and return whether a summary is due.

        If `stride_counter.is_overdue` is set, the summary is due before that frame is appended.
        """
        counter = self.stride_counter
        if counter.timed and len(self.energies) > self._checked_length:
            self._check_limits()
        return counter.count_frame(time_s) and (
            self.open_block is not None or not counter.is_overdue
        )

    def append_frame(self, frame: Frame, energy: float) -> Block:
        """Append the frame of the last `advance_clock`, and return its block."""
        block, counter = self.open_block, self.stride_counter
        stride_index, elapsed_s = counter.stride_index, counter.clock.elapsed_s
        if (
            block is None
            or block.stride_index != stride_index
            or block.frame_count == self._max_block_frames
        ):
            self._close_block()
            block = self.open_block = Block(stride_index, elapsed_s)
            self.blocks.append(block)
        block.frame_count += 1
        block.last_time_s = elapsed_s
        index = self.next_index if frame.index is None else frame.index
        self.next_index, self.time_s = index + 1, frame.time_s
        self.energies.append(energy)
        self.indices.append(index)
        self.newest_candidate = self.ranking.add_frame(
            energy, self.appended_count, index, damaged=frame.damaged
        )
        self.appended_count += 1
        self._still_count = 0 if energy else self._still_count + 1
        return block

    def slide(self) -> list[Block]:
        """Close the open block, then evict and return the blocks that have expired."""
        self._close_block()
        evicted_blocks = []
        while len(self.blocks) > 1 and self._is_expired(self.blocks[0]):
            block = self.blocks.popleft()
            del self.energies[: block.frame_count], self.indices[: block.frame_count]
            self.ranking.evict_block(block.candidates)
            evicted_blocks.append(block)
        return evicted_blocks

    def create_summary(self, image: NDArray[np.uint8]) -> Summary:
        return Summary(
            image=image,
            profile=np.array(self.energies, np.float32),
            indices=np.array(self.indices, np.int64),
            top=[candidate.frame_index for candidate in self.ranking.get_top()],
            first=self.indices[0],
            last=self.indices[-1],
            time_s=self.time_s,
            method=self.config.method,
            still=self.is_still,
        )

    def _check_limits(self) -> None:
        """Raise `InputError` if a window in seconds will exceed a limit at the measured rate."""
        frame_count = len(self)
        covered_s = self.blocks[-1].last_time_s - self.blocks[0].first_time_s
        # The rate is measured over one second, or over less if frames accumulate very quickly.
        if frame_count > 1 and (covered_s >= 1 or frame_count > MAX_UINT16_SUM_FRAMES):
            fps = (frame_count - 1) / max(covered_s, 1e-3)
            self.config.check_limits(self.size, *self.config.estimate_window_length(fps))
        self._checked_length = frame_count

    def _close_block(self) -> None:
        if self.open_block is not None:
            self.open_block.candidates = self.ranking.close_block()
            self.open_block = None

    def _is_expired(self, block: Block) -> bool:
        """Return whether the window has its configured length without its oldest `block`."""
        newest, (length, in_seconds) = self.blocks[-1], self.config.window
        if stride_count := self.config.stride_count:
            return block.stride_index <= newest.stride_index - stride_count
        if in_seconds:
            slack_s = self.stride_counter.clock.tolerance_s
            return block.last_time_s <= newest.last_time_s - length + slack_s
        return len(self) - block.frame_count >= length
