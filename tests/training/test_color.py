import numpy as np
import pytest
import torch

from flowprofile.stream.classify.preprocessing import Preprocessing
from flowprofile.stream.learn.backbone import COLOR_FEATURE_COUNT, Backbone, split_color

pytestmark = pytest.mark.slow

IMAGES = np.random.default_rng(0).integers([256, 99, 30], size=(2, 32, 32, 3), dtype=np.uint8)


def split_images(images):
    preprocessing = Preprocessing(32, 32)
    return split_color(torch.from_numpy(preprocessing.normalize(images)), preprocessing)


def test_splits_into_channel_mean_and_channel_covariance():
    gray, color_features = split_images(IMAGES)
    expected = Preprocessing(32, 32).normalize(IMAGES.mean(axis=3, keepdims=True).repeat(3, 3))
    np.testing.assert_allclose(gray, expected, atol=1e-5)
    for image, actual in zip(IMAGES, color_features, strict=True):
        covariance = np.cov(image.reshape(-1, 3).T)
        np.testing.assert_allclose(actual, covariance.ravel() / covariance.trace(), atol=1e-5)


def test_uniform_image_has_zero_color_features():
    np.testing.assert_allclose(split_images(np.full_like(IMAGES, 128))[1], 0, atol=1e-3)


def test_hue_changes_only_color_features_of_gray_backbone(tiny_backbone):
    def find_changed_features(**options):
        backbone = Backbone(tiny_backbone, size=32, fit="whole", device="cpu", **options)
        original, swapped = (
            backbone.extract_features(IMAGES),
            backbone.extract_features(IMAGES[..., ::-1]),
        )
        return ~np.isclose(original, swapped, rtol=1e-3, atol=1e-6).all(axis=0)

    is_changed = find_changed_features(grayscale=True)
    assert is_changed[-COLOR_FEATURE_COUNT:].any() and not is_changed[:-COLOR_FEATURE_COUNT].any()
    assert find_changed_features()[:-COLOR_FEATURE_COUNT].any()
