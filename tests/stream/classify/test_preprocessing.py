"""Cropping, resizing and normalization of a network's input."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowprofile.stream.classify.preprocessing import Preprocessing, find_motion_crop
from flowprofile.stream.errors import InputError


@pytest.mark.parametrize("top, left", [(0, 0), (100, 300), (280, 600)])
def test_the_motion_crop_tightly_contains_the_motion(top, left):
    image = np.random.default_rng(0).normal(90, 4, (360, 640, 3)).astype(np.uint8)
    image[top : top + 80, left : left + 40] = 255
    rows, columns = find_motion_crop(image)
    assert image[rows, columns].shape == (119, 119, 3)
    assert (image[rows, columns] == 255).sum() == 80 * 40 * 3


def test_motion_everywhere_keeps_the_whole_image():
    image = np.full((90, 160, 3), 128, np.uint8)
    image[:20, :20] = image[-20:, -20:] = 0
    assert image[find_motion_crop(image)].shape == image.shape


def test_fit_centre_crops_the_sides_and_fit_whole_does_not():
    image = np.zeros((40, 120, 3), np.uint8)
    image[:, 40:80] = 200
    assert (Preprocessing(8, 8, "centre").resize(image) == 200).all()
    assert Preprocessing(1, 3).resize(image)[0, :, 0].tolist() == [0, 200, 0]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.integers(1, 300), st.integers(1, 300), st.sampled_from(["motion", "whole", "centre"]),
    st.sampled_from([1, 256]),
)  # fmt: skip
def test_any_image_is_resized_to_the_input_size(height, width, fit, levels):
    image = np.random.default_rng(0).integers(levels, size=(height, width, 3), dtype=np.uint8)
    assert Preprocessing(24, 32, fit).resize(image).shape == (24, 32, 3)


def test_normalization_uses_the_imagenet_mean_and_std():
    images = np.random.default_rng(0).integers(256, size=(2, 4, 5, 3), dtype=np.uint8)
    expected = (images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    actual = Preprocessing(4, 5).normalize(images)
    np.testing.assert_allclose(actual, expected.transpose(0, 3, 1, 2), atol=1e-5)


@pytest.mark.parametrize("options", [{"std": (1, 0, 1)}, {"mean": (np.nan,) * 3}, {"fit": "x"}])
def test_invalid_values_are_rejected(options):
    with pytest.raises(InputError, match="invalid image preprocessing"):
        Preprocessing.create_validated(8, 8, **options)
