"""The lossless image codec between a worker and its coordinator."""

import numpy as np
import pytest

from flowprofile.stream.imaging.delta_codec import compress_image, decompress_image
from flowprofile.tools.synthetic.demo_scene import DemoScene


def make_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("height", [1, 7, 8, 9, 64])
@pytest.mark.parametrize("width", [1, 5, 8, 21, 64])
def test_image_round_trips_losslessly(height, width):
    noise_image = make_noise(height, width, 3)
    for image in (
        noise_image,
        noise_image >> 5,
        (noise_image >> 7) * 255,
        0 * noise_image,
        0 * noise_image + 128,
        noise_image[::-1],
    ):
        assert np.array_equal(decompress_image(bytes(compress_image(image)), image.shape), image)


def test_compressed_size_is_small_and_bounded():
    def get_size_ratio(image):
        return len(compress_image(image)) / image.size

    assert get_size_ratio(np.full((360, 640, 3), 128, np.uint8)) == 1 / 64
    assert get_size_ratio(DemoScene(640).draw(0)) < 0.5
    assert get_size_ratio(make_noise(360, 640, 3)) <= 1 + 1 / 64


@pytest.mark.parametrize("length", [0, 8, -8, -1])
def test_rejects_truncated_data(length):
    with pytest.raises(ValueError):
        decompress_image(compress_image(make_noise(16, 16, 3))[:length], (16, 16, 3))
