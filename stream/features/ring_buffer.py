"""Device-resident ring buffers of each camera's thumbnails, and the distances between them.

The kernels share two arrays:
    jobs: (B, 4) int32. For each frame: its slot, its index in that slot's ring, and the height and
        width of its thumbnail.
    taps: (slots, 2, TAP_COUNT, MAX_SIDE_CELLS) uint16, each slot's transposed
        `ThumbnailGrid.row_taps` and `column_taps`.
"""

from collections.abc import Sequence

import numpy as np
from numpy import int16, uint16

from flowprofile.stream.batching import SlotAllocator, get_luma_batch, grow_array
from flowprofile.stream.compute import Array, Device, f32, i32, kernel, narrow_kernel, u8
from flowprofile.stream.frame import Frame

from .thumbnails import (
    MAX_CELL_COUNT,
    MAX_SIDE_CELLS,
    TAP_COUNT,
    ThumbnailGrid,
    uses_half_resolution,
)

DISTANCE_SCALE = 1 / 255**2  # squared distances are those of cell values in [0, 1]
# Multiplying by this and shifting right by 17 divides exactly by the tap count, and vectorizes.
TAP_COUNT_RECIPROCAL = 2**17 // TAP_COUNT**2 + 1


class ThumbnailRingBuffer:
    """One ring of the last `window` thumbnails for each slot.

    Four kernel launches process a batch with any mixture of slots.
    """

    def __init__(self, window: int, device: Device) -> None:
        self._window, self._device = window, device
        self._length = window + device.max_batch  # a batch must not overwrite its own windows
        self._slots = SlotAllocator(growth_fraction=0.5)
        self._shapes: dict[int, tuple[int, int]] = {}
        self._newest_indices: dict[int, int] = {}
        xp = device.xp
        self._rings = xp.zeros((0, self._length, MAX_CELL_COUNT), np.uint8)
        self._squared_norms = xp.zeros((0, self._length), np.int32)
        self._taps = xp.zeros((0, 2, TAP_COUNT, MAX_SIDE_CELLS), np.uint16)
        self._cell_masks = xp.zeros((0, MAX_SIDE_CELLS, MAX_SIDE_CELLS), np.uint8)

    def acquire_slot(self, grid: ThumbnailGrid) -> int:
        """Return an unused slot, configured for thumbnails with the layout `grid`."""
        slot = self._slots.acquire()
        if len(self._rings) < self._slots.capacity:
            self._rings, self._squared_norms, self._taps, self._cell_masks = (
                grow_array(array, self._slots.capacity, self._device.xp.zeros)
                for array in (self._rings, self._squared_norms, self._taps, self._cell_masks)
            )
        height, width = grid.cell_mask.shape
        taps = np.zeros(self._taps.shape[1:], np.uint16)
        taps[0, :, :height], taps[1, :, :width] = grid.row_taps.T, grid.column_taps.T
        cell_mask = np.zeros(self._cell_masks.shape[1:], np.uint8)
        cell_mask[:height, :width] = grid.cell_mask
        self._device.write(self._taps[slot], taps)
        self._device.write(self._cell_masks[slot], cell_mask)
        self._shapes[slot], self._newest_indices[slot] = (height, width), 0
        return slot

    def release_slot(self, slot: int) -> None:
        self._slots.release(slot)

    def push_batch(
        self, frames: Sequence[Frame], slots: Sequence[int]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Append `frames`, one batch from `split_into_batches`, to the rings of their `slots`.

        Returns:
            For each frame, its (h, w) uint8 thumbnail and its (window,) float32 squared distances
            to the slot's thumbnails, by age. Ages from before `acquire_slot` are undefined.
        """
        device, count, jobs = self._device, len(frames), []
        launch, empty = device.launch, device.xp.empty
        height = width = 0
        for slot in slots:
            self._newest_indices[slot] = index = (self._newest_indices[slot] + 1) % self._length
            jobs.append(job := (slot, index, *self._shapes[slot]))
            height, width = max(height, job[2]), max(width, job[3])
        job_table = device.upload(np.array(jobs, np.int32))
        luma = get_luma_batch(frames, device, halved=uses_half_resolution(frames[0].size))
        row_sums = empty((count, height, luma.shape[2]), np.uint16)
        launch(sum_row_taps, row_sums.shape, row_sums, luma, self._taps, job_table)
        thumbnails = empty((count, height, width), np.uint8)
        grids = self._taps, self._cell_masks
        launch(average_column_taps, thumbnails.shape, thumbnails, row_sums, *grids, job_table)
        buffers = self._rings, self._squared_norms, empty((count, MAX_CELL_COUNT), np.int16)
        launch(store_thumbnails, (count, 1, 1), *buffers, thumbnails, job_table)
        rows = empty((count, self._window), np.float32)
        sizes = self._window, self._length
        launch(compute_distance_rows, (count, 1, self._window), rows, *buffers, job_table, *sizes)
        thumbnails, rows = device.download(thumbnails), device.download(rows)
        if count == 1:
            return [(thumbnails[0], rows[0])]
        # A view that is retained for long would keep its whole batch in memory.
        return [
            (thumbnails[b, :height, :width].copy(), rows[b].copy())
            for b, (_, _, height, width) in enumerate(jobs)
        ]


@kernel
def sum_row_taps(
    b: int, y: int, x: int, row_sums: Array, luma: Array, taps: Array, jobs: Array
) -> None:
    """Vertical pass: sum rows of (B, H, W) uint8 `luma` into (B, h, W) uint16 `row_sums`."""
    total = i32(0)
    for tap in range(TAP_COUNT):
        total = i32(total + i32(luma[b, i32(taps[jobs[b, 0], 0, tap, y]), x]))
    row_sums[b, y, x] = uint16(total)


@kernel
def average_column_taps(
    b: int,
    y: int,
    x: int,
    thumbnails: Array,
    row_sums: Array,
    taps: Array,
    cell_masks: Array,
    jobs: Array,
) -> None:
    """Horizontal pass: average (B, h, W) uint16 `row_sums` into (B, h, w) uint8 `thumbnails`.

    `cell_masks` is (slots, MAX_SIDE_CELLS, MAX_SIDE_CELLS) uint8, and 0 for cells that stay black.
    """
    slot, total = jobs[b, 0], i32(TAP_COUNT * TAP_COUNT // 2)
    for tap in range(TAP_COUNT):
        total = i32(total + i32(row_sums[b, y, i32(taps[slot, 1, tap, x])]))
    mean = i32(total * TAP_COUNT_RECIPROCAL) >> 17
    thumbnails[b, y, x] = u8(mean * i32(cell_masks[slot, y, x]))


@kernel
def store_thumbnails(
    b: int,
    y: int,
    x: int,
    rings: Array,
    squared_norms: Array,
    queries: Array,
    thumbnails: Array,
    jobs: Array,
) -> None:
    """Flatten (B, h, w) uint8 `thumbnails` into their rings. The launch shape is (B, 1, 1).

    Args:
        rings: (slots, length, MAX_CELL_COUNT) uint8.
        squared_norms: (slots, length) int32, |a|² of each thumbnail in `rings`.
        queries: (B, MAX_CELL_COUNT) int16, a copy in the type that multiplies fastest.
    """
    slot, index, width, total = jobs[b, 0], jobs[b, 1], jobs[b, 3], i32(0)
    for row in range(jobs[b, 2]):
        for column in range(width):
            cell = i32(thumbnails[b, row, column])
            rings[slot, index, row * width + column] = u8(cell)
            queries[b, row * width + column] = int16(cell)
            total = i32(total + i32(cell * cell))
    squared_norms[slot, index] = total


@narrow_kernel
def compute_distance_rows(
    b: int,
    y: int,
    x: int,
    rows: Array,
    rings: Array,
    squared_norms: Array,
    queries: Array,
    jobs: Array,
    window: int,
    length: int,
) -> None:
    """Compute |a − b|² as |a|² + |b|² − 2 a·b, which is exact in integers.

    The output `rows` is (B, window) float32, indexed by age, and the launch shape is
    (B, 1, window). The other arrays are those of `store_thumbnails`.
    """
    slot = jobs[b, 0]
    newest = jobs[b, 1]
    age = window - 1 - x  # oldest first, so that the CPU reads the ring sequentially
    older = newest - age if age <= newest else newest - age + length
    product = i32(0)
    for cell in range(jobs[b, 2] * jobs[b, 3]):
        product = i32(product + i32(i32(queries[b, cell]) * i32(rings[slot, older, cell])))
    distance = squared_norms[slot, newest] + squared_norms[slot, older] - 2 * product
    rows[b, age] = f32(distance) * DISTANCE_SCALE
