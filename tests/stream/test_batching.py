"""The slot allocator that flow, pooling and rhythm share."""

import numpy as np
import pytest

from flowprofile.stream.batching import SlotAllocator, grow_array


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 2, 4, 4, 8, 8, 8]),
        ({"min_growth": 3}, [3, 3, 3, 6, 6, 6, 12]),
        ({"growth_fraction": 0.5}, [1, 2, 3, 4, 6, 6, 9]),
    ],
)
def test_capacity_grows_only_when_every_slot_is_in_use(options, expected):
    allocator = SlotAllocator(**options)
    assert [(allocator.acquire(), allocator.capacity) for _ in expected] == [*enumerate(expected)]


def test_released_slots_are_reused_before_reserved_ones():
    allocator = SlotAllocator()
    first, _, third = (allocator.acquire() for _ in range(3))
    allocator.release_all([first, third])
    allocator.reserve(6)
    allocator.reserve(2)
    assert [allocator.acquire() for _ in range(5)] == [third, first, 3, 4, 5]
    assert allocator.capacity == 6


def test_grow_array_preserves_content_and_dtype(device):
    array = device.upload(np.array([[1, 2]], np.int16))
    actual = device.download(grow_array(array, 3, device.xp.zeros))
    assert (actual.tolist(), actual.dtype) == ([[1, 2], [0, 0], [0, 0]], np.int16)
