"""`EventImageAccumulator` against the FPI of the whole clip."""

import numpy as np

from flowprofile.stream import summarize
from flowprofile.stream.activity.event_image import EventImageAccumulator


def accumulate_frames(frames, energies):
    accumulator = EventImageAccumulator()
    for index, (frame, energy) in enumerate(zip(frames, energies, strict=True)):
        accumulator.add_frame(frame, index, energy)
    return accumulator.compute_image()


def test_equals_the_fpi_of_its_frames():
    rng = np.random.default_rng(0)
    frames, energies = rng.integers(0, 256, (50, 12, 16, 3), np.uint8), rng.integers(0, 5, 50)
    actual = accumulate_frames(frames, energies)
    np.testing.assert_array_equal(actual.image, summarize(frames, energies, device="cpu"))
    assert actual.frame_index == energies.argmax()


def test_all_parts_of_a_long_event_have_equal_weight():
    frames = np.zeros((5000, 1, 10, 3), np.uint8)
    frames[np.arange(5000), 0, np.arange(5000) // 500] = 255
    frames[:, 0, 9] = 255
    energies = np.arange(5000) == 1234
    actual = accumulate_frames(frames, energies).image.astype(int)
    assert np.abs(actual - summarize(frames, energies * 1.0, device="cpu")).max() <= 4


def test_an_event_of_one_sampled_frame_shows_that_frame():
    frame = np.arange(64, dtype=np.uint8).reshape(8, 8, 1).repeat(3, axis=2)
    np.testing.assert_array_equal(accumulate_frames([frame], [1]).image, frame)
