"""Batches of frames on a device, and the slot allocator for per-camera device arrays.

Each frame is uploaded, and converted to luma, at most once per device. A batch is cached in its
frames (`Frame.resident`), so its memory returns to the device's pool when the last consumer
releases them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from .compute import Array, Device, i32, inline, kernel, u8
from .frame import Frame


class SlotAllocator:
    """Free-list allocator of indices (slots) into the leading axis of arrays that the caller owns.

    `acquire` increases `capacity` when every slot is in use. The caller must then extend its
    arrays to `capacity` elements, for example with `grow_array`.

    Args:
        min_growth: the minimum number of slots that one increase adds.
        growth_fraction: the fraction of the current capacity that one increase adds.
    """

    __slots__ = ("_free_slots", "_growth_fraction", "_min_growth", "capacity")

    def __init__(self, *, min_growth: int = 1, growth_fraction: float = 1.0) -> None:
        self.capacity = 0
        self._min_growth = min_growth
        self._growth_fraction = growth_fraction
        self._free_slots: list[int] = []

    def acquire(self) -> int:
        """Return an unused slot: the most recently released one, or else the lowest new one."""
        if not self._free_slots:
            growth = max(self._min_growth, int(self.capacity * self._growth_fraction))
            self.reserve(self.capacity + growth)
        return self._free_slots.pop()

    def release(self, slot: int) -> None:
        self._free_slots.append(slot)

    def release_all(self, slots: Iterable[int]) -> None:
        self._free_slots.extend(slots)

    def reserve(self, capacity: int) -> None:
        """Increase the number of slots to `capacity`, if it is lower."""
        if capacity > self.capacity:
            self._free_slots[:0] = range(capacity - 1, self.capacity - 1, -1)
            self.capacity = capacity


def grow_array(array: Array, length: int, allocate: Callable[..., Array]) -> Array:
    """Copy `array` to the start of a new array whose leading axis has `length` elements.

    `allocate` is `device.xp.zeros` or `device.xp.empty`, and initializes the remainder.
    """
    grown = allocate((length, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown


def split_into_batches(
    frames: Sequence[Frame], device: Device, *, allow_unstacked: bool = False
) -> Iterator[slice]:
    """Yield consecutive slices of `frames` that have one frame size and fit one launch.

    With `allow_unstacked`, frames that are too large to stack also get slices of up to
    `device.max_batch` frames; `get_rgb_rows` returns such a slice as a list.
    """
    if len(frames) == 1:
        yield slice(0, 1)
        return
    start = 0
    while start < len(frames):
        shape = frames[start].rgb.shape
        batch_size = device.get_batch_size(shape[0] * shape[1])
        if allow_unstacked and batch_size == 1:
            batch_size = device.max_batch
        limit = min(len(frames), start + batch_size)
        stop = start + 1
        while stop < limit and frames[stop].rgb.shape == shape:
            stop += 1
        yield slice(start, stop)
        start = stop


def get_rgb_batch(frames: Sequence[Frame], device: Device) -> Array:
    """Return the pixels of `frames` as a read-only (B, H, W, 3) uint8 device array."""
    return _get_cached_batch(
        frames, device, "rgb", lambda uncached: device.stack([frame.rgb for frame in uncached])
    )


def get_rgb_rows(frames: Sequence[Frame], device: Device) -> Array | list[Array]:
    """Return `get_rgb_batch` as (B, H, 3 W), or one (1, H, 3 W) per frame if too large to stack."""
    height, width = frames[0].size
    if len(frames) > device.get_batch_size(height * width):
        return [get_rgb_batch([frame], device).reshape(1, height, -1) for frame in frames]
    return get_rgb_batch(frames, device).reshape(len(frames), height, -1)


def get_luma_batch(frames: Sequence[Frame], device: Device, *, halved: bool) -> Array:
    """Return read-only (B, H, W) uint8 luma or, if `halved`, its 2×2 means (B, H // 2, W // 2)."""

    def convert_frames(uncached: Sequence[Frame]) -> Array:
        height, width = uncached[0].size
        luma = device.xp.empty((len(uncached), height >> halved, width >> halved), np.uint8)
        convert = convert_to_half_luma if halved else convert_to_luma
        for batch in split_into_batches(uncached, device):
            output, rgb_rows = luma[batch], get_rgb_rows(uncached[batch], device)
            device.launch(convert, output.shape, output, rgb_rows)
        return luma

    return _get_cached_batch(frames, device, "half luma" if halved else "luma", convert_frames)


def _get_cached_batch(
    frames: Sequence[Frame],
    device: Device,
    pixel_format: str,
    create_batch: Callable[[Sequence[Frame]], Array],
) -> Array:
    """Return `frames` in `pixel_format`, calling `create_batch` only for the uncached ones."""
    key = (device, pixel_format)
    if len(frames) == 1 and (entry := frames[0].resident.get(key)):
        batch, index = entry
        return batch[index : index + 1]
    if uncached := [frame for frame in frames if key not in frame.resident]:
        batch = create_batch(uncached)
        for index, frame in enumerate(uncached):
            frame.resident[key] = (batch, index)
        if len(uncached) == len(frames):
            return batch
    entries = [frame.resident[key] for frame in frames]
    first_batch, start = entries[0]
    if all(batch is first_batch and index == start + i for i, (batch, index) in enumerate(entries)):
        return first_batch[start : start + len(entries)]
    return device.xp.concatenate([batch[index : index + 1] for batch, index in entries])


@inline
def compute_scaled_luma(rgb_rows: Array, b: int, y: int, x: int) -> int:
    """Return 64 times the BT.601 luma of pixel (y, x), so that the sum of four fits 16 bits."""
    red, green, blue = (
        i32(rgb_rows[b, y, 3 * x]),
        i32(rgb_rows[b, y, 3 * x + 1]),
        i32(rgb_rows[b, y, 3 * x + 2]),
    )
    return 19 * red + 38 * green + 7 * blue


@kernel
def convert_to_luma(b: int, y: int, x: int, luma: Array, rgb_rows: Array) -> None:
    """Convert (B, H, 3 W) uint8 `rgb_rows` to (B, H, W) uint8 `luma`."""
    luma[b, y, x] = u8((compute_scaled_luma(rgb_rows, b, y, x) + 32) >> 6)


@kernel
def convert_to_half_luma(b: int, y: int, x: int, luma: Array, rgb_rows: Array) -> None:
    """Convert (B, H, 3 W) uint8 `rgb_rows` to (B, H // 2, W // 2) uint8 2×2 means of luma."""
    top_left = compute_scaled_luma(rgb_rows, b, 2 * y, 2 * x)
    upper = top_left + compute_scaled_luma(rgb_rows, b, 2 * y, 2 * x + 1)
    bottom_left = compute_scaled_luma(rgb_rows, b, 2 * y + 1, 2 * x)
    lower = bottom_left + compute_scaled_luma(rgb_rows, b, 2 * y + 1, 2 * x + 1)
    luma[b, y, x] = u8((upper + lower + 128) >> 8)
