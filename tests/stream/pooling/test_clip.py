"""`summarize`: valid and invalid input."""

import tracemalloc
from itertools import repeat

import numpy as np
import pytest

from flowprofile.stream import Frame, OpticalFlow, summarize
from flowprofile.stream.errors import InputError
from support.clips import generate_moving_square
from support.pooling import (
    METHODS,
    assert_equals_rounded,
    compute_reference_image,
    generate_noise_clip,
)


@pytest.mark.parametrize("method", METHODS)
def test_computes_the_flow_if_no_energies_are_given(device, method):
    frames = [Frame(array) for array in generate_moving_square(20)]
    energies = [motion.energy for motion in OpticalFlow(device=device).push_batch(frames)]
    image = summarize(generate_moving_square(20), method=method, device=device)
    assert image.std() > 1
    assert_equals_rounded(
        image, compute_reference_image([frame.rgb for frame in frames], energies, method)
    )


def test_accepts_a_reused_buffer_gray_arrays_and_frames():
    arrays, energies = generate_noise_clip(30)
    gray, buffer = arrays[..., 0], np.empty(arrays.shape[1:3], np.uint8)
    expected = compute_reference_image(np.repeat(gray[..., None], 3, axis=3), energies, r=4)
    assert_equals_rounded(
        summarize((np.add(image, 0, out=buffer) for image in gray), energies, r=4), expected
    )
    frames = [
        Frame(image, camera=str(index), restart=index == 9) for index, image in enumerate(gray)
    ]
    assert_equals_rounded(summarize(frames, energies, r=4), expected)


def test_still_clip_gives_a_writable_mid_gray_image():
    image = summarize(generate_noise_clip(5)[0], [0] * 5)
    assert (image == 128).all()
    assert image.flags.writeable


@pytest.mark.parametrize("method", [method for method in METHODS if method != "exact"])
def test_memory_does_not_grow_with_clip_length(method):
    def measure_peak_bytes(frame_count):
        tracemalloc.start()
        try:
            frames = repeat(np.zeros((48, 64), np.uint8), frame_count)
            summarize(frames, range(frame_count), method=method, device="cpu")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    summarize(iter(generate_noise_clip(41)[0]), range(41), method=method, device="cpu")
    measure_peak_bytes(50)
    assert measure_peak_bytes(1500) - measure_peak_bytes(100) < 1400 * 50


class LongClip:
    """A long clip that fails the test if more than its start is read."""

    def __len__(self):
        return 1001

    def __iter__(self):
        yield from generate_noise_clip(128)[0]
        pytest.fail("summarize read past the first batch")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([[]], {}, "no frames"),
        (["clip.mp4"], {}, "read_frames"),
        ([generate_noise_clip(3)[0], "mean"], {}, "one number for each frame"),
        ([generate_noise_clip(3)[0], [1, 2]], {}, "more frames than the 2 energies"),
        ([generate_noise_clip(3)[0], [1, 2, 3, 4]], {}, "more energies than the 3 frames"),
        ([generate_noise_clip(2)[0], [1, np.nan]], {}, "finite"),
        ([[np.zeros((4, 6)), np.zeros((4, 5))]], {}, "frame 1 is 5x4, but the clip began at 6x4"),
        ([LongClip()], {"method": "exact"}, "at most 1000 frames"),
        ([repeat(np.zeros((2, 2))), repeat(1)], {"method": "exact"}, "at most 1000 frames"),
    ],
)
def test_rejects_invalid_input(arguments, options, message):
    with pytest.raises(InputError, match=message):
        summarize(*arguments, **options)
