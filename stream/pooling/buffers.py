"""Image buffers on the device, and the batched operations on them: sums, and conversion to uint8.

The buffers of all cameras are slots of one (slots, H, 3 W) array, so one launch serves them all.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import uint16
from numpy.typing import DTypeLike, NDArray

from flowprofile.stream.batching import SlotAllocator, grow_array
from flowprofile.stream.compute import Array, Device, Kernel, f64, i32, i64, u8

from .kernels import (
    BAND_HEIGHT,
    DOT_CHUNK_LENGTH,
    EXTREMA_KERNELS,
    MAX_KERNELS,
    QUANTIZE_KERNELS,
    SOURCE_COUNT,
    SUM_KERNELS,
    compute_dot_products,
)
from .recipe import MAX_WINDOW_BYTES

MAX_LAUNCH_BATCH_SIZE = 1 << 15  # a CUDA grid has at most 65,535 rows
MAX_PAIRS_PER_LAUNCH = 2048
MID_GRAY = 128  # the value of an image without contrast
FLOAT64_SUM_ERROR = 1e-11  # bound on a long sum's error, as a fraction of its terms' magnitudes

# For `launch_pooling_kernels`: each accumulator dtype, with the dtypes that are added to it.
SOURCE_DTYPES = {u8: (u8,), uint16: (u8, uint16), i32: (u8, uint16, i32), f64: (u8, f64)}
# The same for the dtypes of an `ImageBlend`: (first, second, dtype).
BLEND_DTYPES = (
    (u8, uint16, i32),
    (u8, i32, i32),
    (i32, uint16, i32),
    (i32, i32, i32),
    (i32, i32, i64),
    (f64, uint16, f64),
    (f64, i32, f64),
    (f64, f64, f64),
)

TableRow = list[float]  # see `kernels.accumulate_sum`


class BufferPool(SlotAllocator):
    """Allocates image buffers as slots of `array`, which grows only when all are in use.

    Args:
        shape: the (H, 3 W) of a buffer.
        slots_per_camera: the expected number of buffers per camera, and the minimum growth.
    """

    def __init__(
        self, device: Device, shape: tuple[int, int], dtype: DTypeLike, slots_per_camera: int
    ) -> None:
        buffer_bytes = shape[0] * shape[1] * np.dtype(dtype).itemsize
        super().__init__(min_growth=max(1, min(slots_per_camera, MAX_WINDOW_BYTES // buffer_bytes)))
        self.array: Array = device.xp.empty((0, *shape), dtype)
        self._device = device

    def reserve(self, capacity: int) -> None:
        """Replace `array` with a larger one. New buffers are uninitialized."""
        if capacity > self.capacity:
            self.array = grow_array(self.array, capacity, self._device.xp.empty)
            super().reserve(capacity)


class WeightedSumBatch(dict[int, TableRow]):
    """Pending updates `target[slot] += weight × source[slot]`, run in as few launches as possible.

    It maps each target slot to its row of the kernel's table.
    """

    def add_term(
        self, target_slot: int, source_slot: int, weight: float = 1, *, overwrite: bool = False
    ) -> None:
        """Queue one term. With `overwrite`, replace the target's content and its queued terms."""
        if overwrite or target_slot not in self:
            self[target_slot] = [target_slot, 0 if overwrite else 1, source_slot, weight]
        else:
            self[target_slot] += source_slot, weight

    def apply_terms(
        self,
        device: Device,
        target: Array,
        source: Array | list[Array],
        kernels: Mapping[int, Kernel] | None = None,
    ) -> None:
        """Apply and clear the queued terms.

        Args:
            target: (slots, H, 3 W).
            source: (slots, H, 3 W), or a list with one (1, H, 3 W) array per slot.
            kernels: by term count. The default is the `SUM_KERNELS` of `target`'s dtype.
        """
        kernels = kernels or SUM_KERNELS[target.dtype.type]
        _, height, width = target.shape
        pending_rows = list(self.values())
        self.clear()
        table_dtype = np.promote_types(target.dtype, np.int32)
        while pending_rows:
            max_term_count = max(map(len, pending_rows)) // 2 - 1
            term_count = max_term_count if max_term_count in kernels else max(kernels)
            row_length = 2 + 2 * term_count
            rows = pending_rows[:MAX_LAUNCH_BATCH_SIZE]
            del pending_rows[:MAX_LAUNCH_BATCH_SIZE]
            for index, row in enumerate(rows):
                if len(row) > row_length:  # a later launch adds the remaining terms
                    pending_rows.append([row[0], 1, *row[row_length:]])
                    rows[index] = row[:row_length]
                elif len(row) < row_length:  # pad with the first term, at weight 0
                    row += [row[2], 0] * ((row_length - len(row)) // 2)
            for launch_rows, sources in _group_by_sources(rows, source):
                table = device.upload(np.array(launch_rows, table_dtype))
                shape = (len(launch_rows), height, width)
                device.launch(kernels[term_count], shape, target, table, *sources)


def _group_by_sources(
    rows: list[TableRow], source: Array | list[Array]
) -> Iterator[tuple[list[TableRow], list[Array]]]:
    """Yield the table rows of each launch, with its `SOURCE_COUNT` source arguments."""
    if not isinstance(source, list):
        yield rows, [source] * SOURCE_COUNT
        return
    for row in rows:
        sources = [source[int(slot)] for slot in row[2::2]]
        row[2::2] = [0] * len(sources)
        yield [row], sources + sources[:1] * (SOURCE_COUNT - len(sources))


class ImageBlend(NamedTuple):
    """B unevaluated images, each a weighted sum of a slot of `first` and a slot of `second`.

    Attributes:
        first: (slots, H, 3 W).
        second: (slots, H, 3 W).
        terms: each image's (slot of `first`, weight, slot of `second`, weight).
        dtype: int32, int64 or float64. It must hold the difference of any two values.
    """

    first: Array
    second: Array
    terms: Sequence[tuple[int, float, int, float]]
    dtype: Any


def normalize_min_max(device: Device, blend: ImageBlend) -> Array:
    """Return (B, H, 3 W) uint8 images, each scaled to 0..255, or `MID_GRAY` if it is constant.

    A float image must be a sum of frames whose absolute weights add up to 1. That bounds its
    rounding error, which must not be amplified into contrast.
    """
    tolerance = 255 * FLOAT64_SUM_ERROR if blend.dtype is np.float64 else 0
    image_count, (height, width) = len(blend.terms), blend.first.shape[1:]
    band_count = -(-height // BAND_HEIGHT)
    extrema = device.xp.empty((image_count, 2, band_count, width), blend.dtype)
    table = device.upload(np.array(blend.terms, blend.dtype))
    kernel, shape = EXTREMA_KERNELS[blend.dtype], (image_count, band_count, width)
    device.launch(kernel, shape, extrema, blend.first, blend.second, table, height)
    minima = device.download(extrema.reshape(2 * image_count, -1).min(axis=1)).tolist()
    scales = []
    for index in range(image_count):
        low, high = minima[2 * index], -minima[2 * index + 1]
        is_constant = high - low <= tolerance
        scales.append((low, 0, MID_GRAY) if is_constant else (low, 255 / (high - low), 0))
    return _quantize_images(device, blend, table, scales)


def divide_images(device: Device, blend: ImageBlend, divisors: Sequence[int]) -> Array:
    """Return (B, H, 3 W) uint8 images, each divided by its divisor and rounded."""
    table = device.upload(np.array(blend.terms, blend.dtype))
    return _quantize_images(device, blend, table, [(0, 1 / divisor, 0) for divisor in divisors])


def _quantize_images(
    device: Device, blend: ImageBlend, table: Array, scales: Sequence[tuple[float, float, int]]
) -> Array:
    shape = (len(scales), blend.first.shape[1], blend.first.shape[2])
    images = device.xp.empty(shape, np.uint8)
    kernel, scale_table = QUANTIZE_KERNELS[blend.dtype], device.upload(np.array(scales, np.float64))
    device.launch(kernel, shape, images, blend.first, blend.second, table, scale_table)
    return images


def compute_inner_products(
    device: Device, frames: Array, slot_pairs: NDArray[np.int32]
) -> NDArray[np.int64]:
    """Return the exact (P,) inner products of (P, 2) `slot_pairs` of uint8 `frames`."""
    (_, height, width), products = frames.shape, []
    for start in range(0, len(slot_pairs), MAX_PAIRS_PER_LAUNCH):
        pairs = device.upload(slot_pairs[start : start + MAX_PAIRS_PER_LAUNCH])
        shape = (-(-width // DOT_CHUNK_LENGTH), height, len(pairs))
        partial_sums = device.xp.empty(shape, np.int64)
        device.launch(compute_dot_products, shape, partial_sums, frames, pairs, width)
        products.append(device.download(partial_sums.reshape(-1, len(pairs)).sum(axis=0)))
    return np.concatenate(products)


def launch_pooling_kernels(device: Device) -> Iterator[None]:
    """Warm up every kernel signature that a sliding window can use.

    Yields after each one or two signatures, so that the caller can cancel.
    """

    def allocate_buffers(dtype: DTypeLike) -> Array:
        return device.xp.zeros((2, 2, 6), dtype)

    accumulations = [
        (SUM_KERNELS[target_dtype], target_dtype, source_dtype)
        for target_dtype, source_dtypes in SOURCE_DTYPES.items()
        for source_dtype in source_dtypes
    ]
    for kernels, target_dtype, source_dtype in [*accumulations, (MAX_KERNELS, u8, u8)]:
        for term_count in kernels:
            batch = WeightedSumBatch()
            for _ in range(term_count):
                batch.add_term(0, 0)
            target, source = allocate_buffers(target_dtype), allocate_buffers(source_dtype)
            batch.apply_terms(device, target, source, kernels)
            yield
    terms = [(0, 1, 0, 0)]
    for first_dtype, second_dtype, dtype in BLEND_DTYPES:
        first, second = allocate_buffers(first_dtype), allocate_buffers(second_dtype)
        normalize_min_max(device, ImageBlend(first, second, terms, dtype))
        yield
    sums = allocate_buffers(uint16)
    divide_images(device, ImageBlend(sums, sums, terms, i32), [1])
    compute_inner_products(device, allocate_buffers(u8), np.zeros((1, 2), np.int32))
