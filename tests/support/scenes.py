"""Synthetic images with known motion."""

import cv2
import numpy as np


def generate_texture(height, width, *, seed=0, contrast=40.0):
    """Return multi-scale float32 noise, with mean 128 and standard deviation `contrast`."""
    rng = np.random.default_rng(seed)
    layers = [
        cv2.GaussianBlur(rng.normal(size=(height, width)), (0, 0), sigma) for sigma in (1.5, 4, 12)
    ]
    image = sum(layer / layer.std() for layer in layers)
    return (128 + contrast * image / image.std()).astype(np.float32)


def round_to_uint8(image):
    return np.clip(np.rint(image), 0, 255).astype(np.uint8)


def generate_panning_clip(frame_count, *, size=(120, 160), speed=2, seed=0):
    """Return gray uint8 images of a texture that moves right by `speed` pixels per frame."""
    height, width = size
    texture = round_to_uint8(generate_texture(height, width + speed * frame_count, seed=seed))
    return [texture[:, speed * (frame_count - index) :][:, :width] for index in range(frame_count)]
