"""The kernels of pooling. `buffers` launches them.

Images are stored in (slots, H, 3 W) arrays, so x runs over the interleaved channels of a row. Each
launch takes a `table` with one row per batch element, which lists the slots that the element reads
and writes, and their weights. Arithmetic is done in the table's dtype.
"""

from typing import Any

from numpy import rint, uint16

from flowprofile.stream.compute import Array, Kernel, f32, f64, i32, i64, inline, kernel, u8

SOURCE_COUNT = 8  # source arguments of the accumulation kernels, even if they read fewer
BAND_HEIGHT = 16  # image rows per invocation of `find_extrema`
DOT_CHUNK_LENGTH = 2048  # products per invocation of `compute_dot_products`; the sum fits int32


@inline
def get_term(source: Array, table: Array, b: int, term: int, y: int, x: int) -> int:
    return i32(source[i32(table[b, 2 + 2 * term]), y, x])


@inline
def weight_term(source: Array, table: Array, b: int, term: int, y: int, x: int) -> Any:
    return table[b, 3 + 2 * term] * source[i32(table[b, 2 + 2 * term]), y, x]


# fmt: off
def _create_sum_kernel(term_count: int, target_dtype: Any) -> Kernel:
    @kernel
    def accumulate_sum(
        b: int, y: int, x: int, target: Array, table: Array,
        s0: Array, s1: Array, s2: Array, s3: Array, s4: Array, s5: Array, s6: Array, s7: Array,
    ) -> None:
        """Add a weighted sum of source slots to a slot of `target`. Launch over (B, H, 3 W).

        `table` is (B, 2 + 2 × term_count): the target slot, 1 to add to it or 0 to overwrite it,
        and then each term's slot and weight. Term k reads the array `sk`, so that frames need not
        be copied into one array.
        """
        total = weight_term(s0, table, b, 0, y, x)
        if term_count > 1:
            total += weight_term(s1, table, b, 1, y, x)
        if term_count > 2:
            total += weight_term(s2, table, b, 2, y, x) + weight_term(s3, table, b, 3, y, x)
            total += weight_term(s4, table, b, 4, y, x) + weight_term(s5, table, b, 5, y, x)
            total += weight_term(s6, table, b, 6, y, x) + weight_term(s7, table, b, 7, y, x)
        if table[b, 1] > 0:
            total += target[i32(table[b, 0]), y, x]
        target[i32(table[b, 0]), y, x] = target_dtype(total)

    return accumulate_sum


def _create_max_kernel(term_count: int) -> Kernel:
    @kernel
    def accumulate_max(
        b: int, y: int, x: int, target: Array, table: Array,
        s0: Array, s1: Array, s2: Array, s3: Array, s4: Array, s5: Array, s6: Array, s7: Array,
    ) -> None:
        """Like `accumulate_sum`, for the maximum of uint8 images. The weights are ignored."""
        peak = get_term(s0, table, b, 0, y, x)
        if term_count > 1:
            peak = max(peak, get_term(s1, table, b, 1, y, x))
            peak = max(peak, max(get_term(s2, table, b, 2, y, x), get_term(s3, table, b, 3, y, x)))
            peak = max(peak, max(get_term(s4, table, b, 4, y, x), get_term(s5, table, b, 5, y, x)))
            peak = max(peak, max(get_term(s6, table, b, 6, y, x), get_term(s7, table, b, 7, y, x)))
        if table[b, 1] > 0:
            peak = max(peak, i32(target[table[b, 0], y, x]))
        target[table[b, 0], y, x] = u8(peak)

    return accumulate_max
# fmt: on


# The term count is a compile-time constant: only then is the loop unrolled and vectorized.
_TERM_COUNTS = {u8: (1,), uint16: (1, 2, 8), i32: (1, 2, 8), i64: (1,), f64: (1, 8)}
SUM_KERNELS = {  # by target dtype, then by term count
    dtype: {count: _create_sum_kernel(count, dtype) for count in counts}
    for dtype, counts in _TERM_COUNTS.items()
}
MAX_KERNELS = {count: _create_max_kernel(count) for count in (1, 8)}


@inline
def blend_pixel(b: int, y: int, x: int, first: Array, second: Array, table: Array) -> Any:
    """Evaluate an `ImageBlend`. `table` is (B, 4): slot and weight of `first`, then of `second`."""
    first_term = table[b, 1] * first[i32(table[b, 0]), y, x]
    return first_term + table[b, 3] * second[i32(table[b, 2]), y, x]


def _create_extrema_kernel(dtype: Any) -> Kernel:
    @kernel
    def find_extrema(
        b: int,
        y: int,
        x: int,
        extrema: Array,
        first: Array,
        second: Array,
        table: Array,
        height: int,
    ) -> None:
        """Reduce column x of band y of a blend. Launch over (B, bands, 3 W).

        `extrema` is (B, 2, bands, 3 W): the minimum and the negated maximum, so that one `min`
        reduction finds both.
        """
        low = dtype(blend_pixel(b, y * BAND_HEIGHT, x, first, second, table))
        high = low
        for offset in range(1, BAND_HEIGHT):
            row = min(y * BAND_HEIGHT + offset, height - 1)
            value = dtype(blend_pixel(b, row, x, first, second, table))
            low = min(low, value)
            high = max(high, value)
        extrema[b, 0, y, x] = low
        extrema[b, 1, y, x] = -high

    return find_extrema


def _create_quantize_kernel(dtype: Any) -> Kernel:
    @kernel
    def quantize_blend(
        b: int,
        y: int,
        x: int,
        images: Array,
        first: Array,
        second: Array,
        table: Array,
        scales: Array,
    ) -> None:
        """Write round((blend − low) × gain) + base to (B, H, 3 W) uint8 `images`.

        `scales` is (B, 3) float64: low, gain and base. A single product cannot be fused or
        reordered, so it rounds identically on every device.
        """
        shifted = dtype(blend_pixel(b, y, x, first, second, table) - dtype(scales[b, 0]))
        images[b, y, x] = u8(i32(rint(f32(shifted) * f32(scales[b, 1]))) + i32(scales[b, 2]))

    return quantize_blend


# By the dtype of the blend.
EXTREMA_KERNELS = {dtype: _create_extrema_kernel(dtype) for dtype in (i32, i64, f64)}
QUANTIZE_KERNELS = {dtype: _create_quantize_kernel(dtype) for dtype in (i32, i64, f64)}


@kernel
def compute_dot_products(
    b: int, y: int, x: int, partial_sums: Array, frames: Array, slot_pairs: Array, width: int
) -> None:
    """Compute the dot product of frame pair x, over chunk b of image row y.

    `frames` is (slots, H, `width`) uint8, `slot_pairs` is (P, 2) int32, and `partial_sums` is
    (chunks, H, P) int64. The pair varies fastest, so every pair reads a chunk while it is cached.
    """
    total = i32(0)
    for i in range(b * DOT_CHUNK_LENGTH, min(b * DOT_CHUNK_LENGTH + DOT_CHUNK_LENGTH, width)):
        product = i32(frames[slot_pairs[x, 0], y, i]) * i32(frames[slot_pairs[x, 1], y, i])
        total = i32(total + product)
    partial_sums[b, y, x] = total
