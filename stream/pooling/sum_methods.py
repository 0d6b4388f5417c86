"""The `Pooler` interface, and the integer methods `mean`, `fpi` and `max`.

These methods store an aggregate of each block instead of its frames, and their results are
identical on every device.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np

from flowprofile.stream.compute import Array, Device

from .buffers import (
    MID_GRAY,
    BufferPool,
    ImageBlend,
    WeightedSumBatch,
    divide_images,
    normalize_min_max,
)
from .kernels import MAX_KERNELS
from .recipe import MAX_EXACT_FRAMES, MAX_UINT16_SUM_FRAMES, PoolingConfig
from .window import Block, Window

TYPICAL_FPS = 30  # affects only the initial capacity of the buffers


class Pooler(ABC):
    """The device side of one pooling method, for all cameras of one frame size.

    `stage_frame` queues the work for each frame, and `accumulate_batch` runs it in one or two
    launches. When summaries are due, `slide_window` is called for each, and then `render_images`.
    """

    is_normalized: ClassVar[bool] = True  # if so, a still window gets `still_image`, unrendered

    def __init__(self, config: PoolingConfig, size: tuple[int, int], device: Device) -> None:
        self.config = config
        self.device = device
        self.buffer_shape = (size[0], 3 * size[1])
        self.still_image = np.full((*size, 3), MID_GRAY, np.uint8)  # shared by all still windows
        self.still_image.flags.writeable = False
        frame_count, stride_count = config.estimate_window_length(TYPICAL_FPS)
        # Estimates for one camera just before a summary, when its window is longest.
        self.peak_block_count = stride_count + (not config.is_whole_clip)
        self.peak_frame_count = (
            MAX_EXACT_FRAMES if config.is_whole_clip else frame_count + frame_count // stride_count
        )

    @abstractmethod
    def stage_frame(self, window: Window, block: Block, batch_index: int) -> None:
        """Queue the frame just appended to `block`: element `batch_index` of the next batch."""

    @abstractmethod
    def accumulate_batch(self, rgb_rows: Array) -> None:
        """Read the staged frames from the result of `get_rgb_rows`, without retaining it."""

    @abstractmethod
    def slide_window(self, window: Window, evicted_blocks: Sequence[Block]) -> None:
        """Update the buffers of `window` after `Window.slide` has returned `evicted_blocks`."""

    @abstractmethod
    def render_images(self, windows: Sequence[Window]) -> Array:
        """Return (len(windows), H, 3 W) uint8 images, on the device."""

    @abstractmethod
    def release_window(self, window: Window) -> None:
        """Release all buffers of `window`."""

    def allocate_scratch(self, image_count: int, dtype: type) -> Array:
        return self.device.xp.empty((image_count, *self.buffer_shape), dtype)


class RunningSumPooler(Pooler):
    """Maintains ΣF of each block, and of each window by adding and subtracting block sums."""

    def __init__(self, config: PoolingConfig, size: tuple[int, int], device: Device) -> None:
        super().__init__(config, size, device)
        frame_count, _ = config.estimate_window_length()
        is_short = not config.uses_timestamps and frame_count <= MAX_UINT16_SUM_FRAMES
        total_dtype = np.int64 if config.is_whole_clip else np.uint16 if is_short else np.int32
        sum_dtype = np.uint16 if config.has_uint16_sums else np.int32
        self.block_sums = BufferPool(device, self.buffer_shape, sum_dtype, self.peak_block_count)
        self.window_totals = BufferPool(device, self.buffer_shape, total_dtype, 1)
        self._block_updates, self._total_updates = WeightedSumBatch(), WeightedSumBatch()
        self._evicted_slots: list[int] = []  # block sums that `_total_updates` has yet to read

    def stage_frame(self, window: Window, block: Block, batch_index: int) -> None:
        if is_first := block.frame_count == 1:
            block.sum_slot = self.block_sums.acquire()
        self._block_updates.add_term(block.sum_slot, batch_index, overwrite=is_first)

    def accumulate_batch(self, rgb_rows: Array) -> None:
        if self._block_updates:
            self._block_updates.apply_terms(self.device, self.block_sums.array, rgb_rows)

    def slide_window(self, window: Window, evicted_blocks: Sequence[Block]) -> None:
        if self.is_normalized and window.is_still:
            # The total is rebuilt when motion resumes, which is at most once per window length.
            self._release_total(window)
            self.block_sums.release_all(block.sum_slot for block in evicted_blocks)
            return
        if window.total_slot is None:
            window.total_slot = self.window_totals.acquire()
            for index, block in enumerate(window.blocks):
                self._total_updates.add_term(
                    window.total_slot, block.sum_slot, overwrite=index == 0
                )
                block.is_in_total = True
        else:
            for block in evicted_blocks:
                if block.is_in_total:
                    self._total_updates.add_term(window.total_slot, block.sum_slot, -1)
            for block in reversed(window.blocks):
                if block.is_in_total:
                    break
                self._total_updates.add_term(window.total_slot, block.sum_slot)
                block.is_in_total = True
        self._evicted_slots += [block.sum_slot for block in evicted_blocks]

    def update_totals(self, windows: Sequence[Window]) -> list[int]:
        """Apply the queued updates to `window_totals`, and return each window's slot in it."""
        self._total_updates.apply_terms(
            self.device, self.window_totals.array, self.block_sums.array
        )
        self.block_sums.release_all(self._evicted_slots)
        self._evicted_slots.clear()
        return [window.total_slot or 0 for window in windows]

    def release_window(self, window: Window) -> None:
        self._release_total(window)
        self.block_sums.release_all(block.sum_slot for block in window.blocks)

    def _release_total(self, window: Window) -> None:
        if window.total_slot is not None:
            self.window_totals.release(window.total_slot)
            window.total_slot = None


class MeanPooler(RunningSumPooler):
    """The temporal mean, ΣF / n."""

    is_normalized = False

    def render_images(self, windows: Sequence[Window]) -> Array:
        terms = [(slot, 1, slot, 0) for slot in self.update_totals(windows)]
        frame_counts, totals = [len(window) for window in windows], self.window_totals.array
        blend = ImageBlend(totals, totals, terms, _select_integer_dtype(frame_counts))
        return divide_images(self.device, blend, frame_counts)


class FpiPooler(RunningSumPooler):
    """The flow profile image: Σ V over the top r frames, computed as n Σ_top F − r ΣF."""

    def __init__(self, config: PoolingConfig, size: tuple[int, int], device: Device) -> None:
        super().__init__(config, size, device)
        candidate_count = min(self.peak_block_count * config.r, self.peak_frame_count)
        self._frames = BufferPool(device, self.buffer_shape, np.uint8, candidate_count)
        self._frame_copies = WeightedSumBatch()

    def stage_frame(self, window: Window, block: Block, batch_index: int) -> None:
        super().stage_frame(window, block, batch_index)
        candidate = window.newest_candidate
        # If the single top frame has zero energy, the window is still and needs no pixels.
        if candidate is not None and (self.config.r > 1 or window.energies[-1] > 0):
            self._release_dropped_candidates(window)
            candidate.slot = self._frames.acquire()
            self._frame_copies.add_term(candidate.slot, batch_index, overwrite=True)

    def accumulate_batch(self, rgb_rows: Array) -> None:
        super().accumulate_batch(rgb_rows)
        if self._frame_copies:
            self._frame_copies.apply_terms(self.device, self._frames.array, rgb_rows)

    def render_images(self, windows: Sequence[Window]) -> Array:
        top_slots = [
            [candidate.slot or 0 for candidate in window.ranking.get_top()] for window in windows
        ]
        if self.config.r == 1:
            top_sums, top_sum_slots = self._frames.array, [slots[0] for slots in top_slots]
        else:
            top_sums = self.allocate_scratch(len(windows), np.int32)
            top_sum_slots, additions = list(range(len(windows))), WeightedSumBatch()
            for index, slots in enumerate(top_slots):
                for rank, slot in enumerate(slots):
                    additions.add_term(index, slot, overwrite=rank == 0)
            additions.apply_terms(self.device, top_sums, self._frames.array)
        terms = [
            (top_sum_slots[index], len(windows[index]), total_slot, -len(top_slots[index]))
            for index, total_slot in enumerate(self.update_totals(windows))
        ]
        dtype = _select_integer_dtype(-n * minus_r for _, n, _, minus_r in terms)
        blend = ImageBlend(top_sums, self.window_totals.array, terms, dtype)
        return normalize_min_max(self.device, blend)

    def release_window(self, window: Window) -> None:
        super().release_window(window)
        self._release_dropped_candidates(window)
        for candidate in window.ranking.open_candidates + window.ranking.closed_candidates:
            if candidate.slot is not None:
                self._frames.release(candidate.slot)

    def _release_dropped_candidates(self, window: Window) -> None:
        self._frames.release_all(window.ranking.dropped_slots)
        window.ranking.dropped_slots.clear()


class MaxPooler(Pooler):
    """The temporal maximum, from the maximum of each block."""

    is_normalized = False

    def __init__(self, config: PoolingConfig, size: tuple[int, int], device: Device) -> None:
        super().__init__(config, size, device)
        self._block_maxima = BufferPool(device, self.buffer_shape, np.uint8, self.peak_block_count)
        self._block_updates = WeightedSumBatch()

    def stage_frame(self, window: Window, block: Block, batch_index: int) -> None:
        if is_first := block.frame_count == 1:
            block.slots.append(self._block_maxima.acquire())
        self._block_updates.add_term(block.slots[0], batch_index, overwrite=is_first)

    def accumulate_batch(self, rgb_rows: Array) -> None:
        self._block_updates.apply_terms(
            self.device, self._block_maxima.array, rgb_rows, MAX_KERNELS
        )

    def slide_window(self, window: Window, evicted_blocks: Sequence[Block]) -> None:
        self._block_maxima.release_all(block.slots[0] for block in evicted_blocks)

    def render_images(self, windows: Sequence[Window]) -> Array:
        images, updates = self.allocate_scratch(len(windows), np.uint8), WeightedSumBatch()
        for index, window in enumerate(windows):
            for block in window.blocks:
                updates.add_term(index, block.slots[0], overwrite=index not in updates)
        updates.apply_terms(self.device, images, self._block_maxima.array, MAX_KERNELS)
        return images

    def release_window(self, window: Window) -> None:
        self.slide_window(window, window.blocks)


def _select_integer_dtype(multipliers: Iterable[int]) -> type:
    """Return a dtype that holds the difference of two values of up to ±255 × any multiplier."""
    return np.int32 if 2 * 255 * max(multipliers) < 2**31 else np.int64
