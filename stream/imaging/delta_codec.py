"""A lossless image codec that costs less than encrypting and sending the bytes that it saves.

1. Vertical delta coding: each byte becomes its zigzag-encoded difference from the byte above.
2. Bit-plane transposition (bitshuffle): each block of 8 rows by 8 bytes becomes 8 words of 64 bits,
   one for each bit position. Differences are small, so most of these words are 0.
3. Zero suppression: the output is a bitmap with one bit for each word, then the nonzero words.

LZ4, Zstandard and Deflate all take several times longer than the encryption.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from flowprofile.stream.compute.cpu import compiled

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint64]

INITIAL_PREDICTOR = 128  # for the first row: the gray level of a summary without motion


def compress_image(image: Bytes) -> memoryview:
    """Compress an (H, W, 3) uint8 image."""
    rows = np.ascontiguousarray(image).reshape(len(image), -1)
    band_count, column_count = _count_blocks(image.shape)
    words = np.empty(band_count * column_count * 9, np.uint64)  # the worst case, with the bitmap
    start = _count_bitmap_words(band_count, column_count)
    planes = words[start : start + band_count * 8 * column_count]
    _encode_deltas(rows, planes.view(np.uint8).reshape(8 * band_count, -1))
    _transpose_bits(planes.reshape(band_count, 8, column_count))
    words[start - 1] = 0
    words.view(np.uint8)[: band_count * column_count] = np.packbits(planes != 0)
    return words[: start + _compact_words(planes)].view(np.uint8).data


def decompress_image(data: bytes | memoryview, shape: Sequence[int]) -> Bytes:
    """Decompress to a uint8 image of `shape`. Raises `ValueError` if `data` has the wrong size."""
    band_count, column_count = _count_blocks(shape)
    is_nonzero = np.unpackbits(np.frombuffer(data, np.uint8, band_count * column_count))
    words = np.frombuffer(data, np.uint64, offset=8 * _count_bitmap_words(band_count, column_count))
    if len(words) != np.count_nonzero(is_nonzero):
        raise ValueError(f"a compressed image has {len(words)} words, which its bitmap contradicts")
    planes = np.empty((band_count, 8, column_count), np.uint64)
    _expand_words(words, is_nonzero, planes.reshape(-1))
    _transpose_bits(planes)
    rows = planes.view(np.uint8).reshape(8 * band_count, -1)
    _decode_deltas(rows)
    return np.ascontiguousarray(rows[: shape[0], : math.prod(shape[1:])]).reshape(shape)


def warm_up_codec() -> None:
    """Load or compile the codec now, so that the first live image does not wait."""
    image = np.zeros((8, 8, 3), np.uint8)
    image.flags.writeable = False  # as in a message; Numba compiles for each array type
    decompress_image(compress_image(image), image.shape)


def _count_blocks(shape: Sequence[int]) -> tuple[int, int]:
    """Return the number of blocks of 8 rows by 8 bytes, vertically and horizontally."""
    return -(-shape[0] // 8), -(-math.prod(shape[1:]) // 8)


def _count_bitmap_words(band_count: int, column_count: int) -> int:
    return -(-band_count * column_count // 8)


@compiled
def _encode_deltas(rows: Bytes, out: Bytes) -> None:
    """Write the deltas of (H, N) `rows` to `out`, which is zero-padded to multiples of 8."""
    height, width = rows.shape
    out[height:] = 0
    out[:, width:] = 0
    above = np.full(width, INITIAL_PREDICTOR, np.uint8)
    for y in range(height):
        row, target = rows[y], out[y]
        for x in range(width):
            delta = np.int8(row[x] - above[x])
            target[x] = (delta << 1) ^ (delta >> 7)
        above = row


@compiled
def _decode_deltas(rows: Bytes) -> None:
    """Invert `_encode_deltas` on (H, N) `rows`, in place."""
    above = np.full(rows.shape[1], INITIAL_PREDICTOR, np.uint8)
    for y in range(len(rows)):
        row = rows[y]
        for x in range(len(row)):
            above[x] += (row[x] >> 1) ^ -(row[x] & 1)
            row[x] = above[x]


@compiled
def _transpose_bits(bands: Words) -> None:
    """Swap bit i of row j with bit j of row i, in each column of bytes. It is its own inverse.

    `bands` is (band_count, 8, column_count) uint64, and is modified in place.
    """
    for index in range(len(bands)):  # direct iteration loses contiguity in Numba
        for distance, pattern in ((1, 0x55), (2, 0x33), (4, 0x0F)):
            shift, mask = np.uint64(distance), np.uint64(pattern * 0x0101010101010101)
            for y in range(8):
                if not y & distance:
                    upper, lower = bands[index, y], bands[index, y + distance]
                    for x in range(len(upper)):
                        swap_bits = ((upper[x] >> shift) ^ lower[x]) & mask
                        upper[x] ^= swap_bits << shift
                        lower[x] ^= swap_bits


@compiled
def _compact_words(words: Words) -> int:
    """Move the nonzero elements of (N,) `words` to the front, and return their count.

    The loop is branchless, because a branch would often be mispredicted.
    """
    count = np.uint64(0)
    for index in range(len(words)):
        word = words[count] = words[index]
        count += np.uint64(word != 0)
    return int(count)


@compiled
def _expand_words(words: Words, is_nonzero: Bytes, out: Words) -> None:
    """Copy `words` to (N,) `out` where the (N,) mask `is_nonzero` is 1, and write 0 elsewhere."""
    count, total = np.uint64(0), np.uint64(len(words))
    for index in range(len(out)):
        out[index] = words[count] * is_nonzero[index] if count < total else np.uint64(0)
        count += is_nonzero[index]
