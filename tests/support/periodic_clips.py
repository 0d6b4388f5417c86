"""Small synthetic gray clips of periodic motion with a known phase."""

import cv2
import numpy as np

HEIGHT = 32
WIDTH = 48


def create_linear_phase(frame_count, period, start=0.0):
    """Return (frame_count,) radians that advance by 2π every `period` frames."""
    return start + 2 * np.pi * np.arange(frame_count) / period


def render_blob(phase, *, reciprocating=False, side=24, noise=0.01, seed=0):
    """Return (n, side, side) floats in [0, 1]: a Gaussian blob on a circle, or on a line."""
    angle = phase[:, None, None]
    y, x = np.mgrid[:side, :side] / side - 0.5
    center_y = 0 if reciprocating else 0.25 * np.sin(angle)
    clip = 0.1 + 0.7 * np.exp(-((x - 0.25 * np.cos(angle)) ** 2 + (y - center_y) ** 2) / 0.02)
    return (clip + np.random.default_rng(seed).normal(0, noise, clip.shape)).clip(0, 1)


def render_shuffled_blob(phase, *, seed=0, **options):
    """Like `render_blob`, at a phase-dependent speed and with the pixels permuted by `seed`."""
    clip = render_blob(phase + 0.7 * np.sin(phase), seed=seed, **options)
    order = np.random.default_rng(seed).permutation(clip[0].size)
    return clip.reshape(len(clip), -1)[:, order].reshape(clip.shape)


def render_two_blobs(cycles, brightness):
    """Return (n, 32, 48) uint8: two opposite blobs on a circle; `brightness` scales the second."""
    y, x = np.ogrid[:HEIGHT, :WIDTH]
    positions = x - WIDTH / 2 + 1j * (y - HEIGHT / 2)
    centers = 10 * np.exp(2j * np.pi * cycles)[:, None, None]
    first, second = (np.exp(-(np.abs(positions - sign * centers) ** 2) / 13) for sign in (1, -1))
    noise = np.random.default_rng(0).normal(0, 2, first.shape)
    return np.uint8(20 + 200 * (first + brightness * second) + noise)


def render_shape(shape, cycles):
    """Return (n, 32, 48) uint8 of a sharp-edged shape that moves by more than its own width.

    `shape` is "swing" (a pendulum), "bar" (slides back and forth) or "press" (idle for 60%).
    """
    images = np.full((len(cycles), HEIGHT, WIDTH), 30, np.uint8)
    for image, fraction in zip(images, cycles % 1, strict=True):
        if shape == "swing":
            angle = 0.7 * np.sin(2 * np.pi * fraction)
            bob = (int(WIDTH / 2 + 24 * np.sin(angle)), int(24 * np.cos(angle)))
            cv2.line(image, (WIDTH // 2, 0), bob, 200)
            cv2.circle(image, bob, 3, 255, -1)
        elif shape == "bar":
            left = int(WIDTH * (0.1 + 0.75 * abs(2 * fraction - 1)))
            image[:, left : left + 4] = 220
        else:
            depth = np.sin(np.pi * min(fraction / 0.4, 1)) ** 2
            image[: int(HEIGHT * (0.2 + 0.6 * depth)), 16:32] = 200
    noise = np.random.default_rng(0).normal(0, 3, images.shape)
    return np.clip(images + noise, 0, 255).astype(np.uint8)
