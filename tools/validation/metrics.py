"""Ground truth, scores and the result type of `flowprofile check`."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

MIN_PHASE_SCORE = 0.8  # R², for an embedding to count as a helix
MIN_CYCLE_SCORE = 0.9  # R², likewise


class CheckResult(NamedTuple):
    """One row of the table that `flowprofile check` prints."""

    name: str
    actual: str
    expected: str
    passed: bool


def compute_helix_scores(points: np.ndarray, phase: np.ndarray) -> tuple[float, float]:
    """Return (phase score, cycle score) of (n, 3) `points`, given the unwrapped true `phase` θ.

    The phase score is R² of the linear regression of (cos θ, sin θ) on the points. The cycle score
    is the partial R² of θ, controlling for its harmonics 1 to 3, so it is high only if successive
    cycles are separated.
    """
    harmonics = np.stack([f(k * phase) for k in (1, 2, 3) for f in (np.cos, np.sin)], axis=1)
    phase_residuals = _compute_residuals(phase[:, None], harmonics)
    return (
        _compute_r_squared(harmonics[:, :2], points),
        _compute_r_squared(phase_residuals, _compute_residuals(points, harmonics)),
    )


def is_helix(points: np.ndarray, phase: np.ndarray) -> bool:
    phase_score, cycle_score = compute_helix_scores(points, phase)
    return phase_score >= MIN_PHASE_SCORE and cycle_score >= MIN_CYCLE_SCORE


def compute_subspace_agreement(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean squared cosine of the principal angles between two (n, 3) embeddings."""
    first_basis, second_basis = (
        np.linalg.qr(points - points.mean(axis=0))[0] for points in (first, second)
    )
    return float(np.sum((first_basis.T @ second_basis) ** 2) / first.shape[1])


def compute_pose_error(embeddings: Sequence[np.ndarray], phases: Sequence[np.ndarray]) -> float:
    """Return the mean true phase difference, in degrees, between nearest neighbours in two clips.

    Distance is the angle around the helix axis. A random alignment gives 90.

    Args:
        embeddings: (n, 3) points for each clip, in one joint embedding.
        phases: (n,) true phases in radians for each clip.
    """
    angles = [np.arctan2(points[:, 1], points[:, 0]) for points in embeddings]
    errors = []
    for first, second in combinations(range(len(angles)), 2):
        nearest = np.cos(angles[first][:, None] - angles[second]).argmax(axis=1)
        differences = phases[first] - phases[second][nearest]
        errors.append(np.abs(np.angle(np.exp(1j * differences))).mean())
    return float(np.degrees(np.mean(errors)))


def measure_leg_spread(masks: np.ndarray) -> np.ndarray:
    """Return the horizontal standard deviation of the bottom 30% of each of (n, H, W) `masks`."""
    mass = masks[:, int(0.7 * masks.shape[1]) :].sum(axis=1, dtype=np.float64)
    mass /= mass.sum(axis=1, keepdims=True)
    x = np.arange(mass.shape[1])
    return np.sqrt(mass @ x**2 - (mass @ x) ** 2)


def measure_arm_height(masks: np.ndarray) -> np.ndarray:
    """Return the mean height of the arms in each of (n, H, W) `masks`.

    The arms are the pixels in the top 60% that are foreground in under half of the frames.
    """
    upper = masks[:, : int(0.6 * masks.shape[1])] > 0
    mass = (upper & (upper.mean(axis=0) < 0.5)).sum(axis=2)
    return -(mass @ np.arange(mass.shape[1])) / mass.sum(axis=1)


def estimate_signal_phase(signal: np.ndarray) -> np.ndarray:
    """Return the unwrapped phase of an (n,) `signal` in radians, with 0 at its peaks.

    Complex demodulation: a grid search finds the least-squares period, and a Gaussian-weighted
    fit around each sample corrects the phase. It uses no embedding, so it can score one.
    """
    times = np.arange(len(signal))

    def fit_sinusoid(angle: np.ndarray, weights: np.ndarray) -> tuple[complex, float]:
        design = np.stack([np.cos(angle), np.sin(angle), np.ones(len(times))], axis=1)
        (cos, sin, _), residuals = np.linalg.lstsq(design * weights[:, None], signal * weights)[:2]
        return complex(cos, -sin), residuals[0]

    period = min(
        np.geomspace(6, len(times) / 1.3, 200),
        key=lambda period: fit_sinusoid(2 * np.pi * times / period, np.ones(len(times)))[1],
    )
    carrier = 2 * np.pi * times / period
    phasors = [
        fit_sinusoid(carrier, np.exp(-(((times - center) / period) ** 2) / 2))[0]
        for center in times
    ]
    return carrier + np.unwrap(np.angle(phasors))


def _compute_residuals(target: np.ndarray, predictors: np.ndarray) -> np.ndarray:
    design = np.column_stack([predictors, np.ones(len(predictors))])
    return target - design @ np.linalg.lstsq(design, target, rcond=1e-6)[0]


def _compute_r_squared(target: np.ndarray, predictors: np.ndarray) -> float:
    residuals = _compute_residuals(target, predictors)
    return float(1 - residuals.var(axis=0).sum() / target.var(axis=0).sum())
