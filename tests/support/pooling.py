"""A reference implementation of the seven pooling methods, and random clips to test them with."""

import numpy as np

from flowprofile.stream import Frame, Motion

METHODS = ["fpi", "weighted", "exact", "dynamic", "eigen", "mean", "max"]


def compute_reference_image(images, energies, method="fpi", r=1, ridge=0.0):
    """Evaluate the formula of `method` directly, and return a float image before rounding."""
    frames, energies = np.array(images, float), np.array(energies, float)
    n = len(frames)
    centered = frames - frames.mean(axis=0)
    if method in ("mean", "max"):
        return getattr(frames, method)(axis=0)
    if not energies.any():
        return np.full(frames.shape[1:], 128.0)
    rows = centered.reshape(n, -1)
    if method == "fpi":
        image = centered[np.argsort(-energies, kind="stable")[:r]].sum(axis=0)
    elif method == "weighted":
        image = np.tensordot(energies, centered, 1)
    elif method == "exact" and ridge:
        weights = np.linalg.solve(rows @ rows.T + ridge * np.eye(n), energies)
        image = np.tensordot(weights, centered, 1)
    elif method == "exact":
        image = (np.linalg.pinv(rows, rcond=1e-10) @ energies).reshape(frames.shape[1:])
    elif method == "dynamic":
        harmonic = [sum(1 / k for k in range(1, t + 1)) for t in range(n + 1)]
        weights = [2 * (n - t) - (n + 1) * (harmonic[n] - harmonic[t]) for t in range(n)]
        image = np.tensordot(weights, frames, 1)
    else:
        image = np.tensordot(np.cos(np.pi * (np.arange(n) + 0.5) / n), frames, 1)
    if np.ptp(image) < 1e-9:
        return np.full(image.shape, 128.0)
    return (image - image.min()) * 255 / np.ptp(image)


def assert_equals_rounded(actual, expected):
    """Assert that uint8 `actual` is `expected` rounded. A near tie may round either way."""
    assert actual.dtype == np.uint8
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() < 0.51


def generate_noise_clip(frame_count, size=(19, 13), seed=0):
    """Return random (frame_count, *size, 3) uint8 images, and energies with ties and zeros."""
    rng = np.random.default_rng(seed)
    images = rng.integers(0, 256, (frame_count, *size, 3), np.uint8)
    return images, rng.integers(0, 9, frame_count) * 1.7


def collect_summaries(pool, images, energies, times_s=None):
    """Push a clip into `pool`, flush it, and return all summaries."""
    times_s = [None] * len(images) if times_s is None else times_s
    results = [
        pool.push(Frame(image, time_s), Motion(energy))
        for image, energy, time_s in zip(images, energies, times_s, strict=True)
    ]
    return [summary for summary in [*results, pool.flush()] if summary]
