"""The linear classifier on a backbone's features: shrinkage LDA and temperature scaling."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from flowprofile.stream.classify.classifier import softmax

SHRINKAGE = 1 / 16  # of each feature's variance, times the ratio of features to clips
SCATTER_CHUNK_SIZE = 256  # clips per matrix product, which bounds the memory
MIN_UNKNOWN_FRACTION = 0.05  # of held-out windows that fall below the threshold
MAX_UNKNOWN_FRACTION = 0.5
MAX_THRESHOLD = 0.9  # clean training clips score higher than live scenes will


class LinearHead(NamedTuple):
    """An affine map with (features, classes) `weights` and (classes,) `bias`."""

    weights: np.ndarray
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Return (..., classes) logits for (..., features)."""
        return features @ self.weights + self.bias

    def scale_logits(self, factor: float) -> LinearHead:
        """Return a head whose logits are multiplied by `factor`."""
        return LinearHead(factor * self.weights, factor * self.bias)


def fit_head(
    clips: Sequence[np.ndarray],
    labels: np.ndarray,
    class_count: int,
    *,
    color_feature_count: int = 0,
) -> LinearHead:
    """Fit linear discriminant analysis (LDA), with the covariance shrunk toward its diagonal.

    Every clip of a class has the same weight, and so has every class. The logits are scaled so that
    a class mean's own logit exceeds the others by 1 on average.

    Args:
        clips: the (windows, features) array of each clip.
        labels: (clips,) integers below `class_count`.
        color_feature_count: the number of trailing features that describe color. Each is used only
            if it varies more between classes than within them. Their shrinkage depends on their own
            number, or the many other features would dominate them.
    """
    present_labels, class_indices, clip_counts = np.unique(
        labels, return_inverse=True, return_counts=True
    )
    clip_weights = 1 / (clip_counts[class_indices] * len(present_labels))
    clip_means = np.array([clip.mean(axis=0, dtype=np.float64) for clip in clips])
    class_means = np.array([clip_means[labels == label].mean(axis=0) for label in present_labels])
    grand_mean = class_means.mean(axis=0)
    offsets = class_means - grand_mean
    within_scatter = _compute_within_scatter(clips, class_means[class_indices], clip_weights)
    between_variances = (offsets**2).mean(axis=0)
    variances = within_scatter.diagonal() + between_variances
    std = np.sqrt(variances + 1e-6 * variances.mean() + 1e-12)[:, None]  # some may be constant
    feature_count = len(grand_mean)
    network_feature_count = feature_count - color_feature_count
    is_color = np.arange(feature_count) >= network_feature_count
    is_used = ~is_color | (between_variances > within_scatter.diagonal())
    group_sizes = np.where(is_color, color_feature_count, network_feature_count)
    shrinkage = SHRINKAGE * group_sizes / len(clips)
    covariance = within_scatter / std / std.T * np.outer(is_used, is_used) + np.diag(shrinkage)
    directions = linalg.solve(covariance, (offsets * is_used).T / std, assume_a="pos") / std
    distances = (offsets * directions.T).sum(axis=1)  # squared Mahalanobis, from the grand mean
    margin = distances.sum() / max(1, len(present_labels) - 1) or 1
    # The present classes' mean logit is constant, so a class with no clips can stay below it.
    absent_bias = -distances.mean() / 2 - margin
    head = LinearHead(np.zeros((feature_count, class_count)), np.full(class_count, absent_bias))
    head.weights[:, present_labels] = directions
    head.bias[present_labels] = -grand_mean @ directions - distances / 2
    return head.scale_logits(1 / margin)


def _compute_within_scatter(
    clips: Sequence[np.ndarray], means: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the (features, features) weighted scatter of each clip around its row of `means`."""
    scatter = np.zeros((means.shape[1],) * 2)
    for start in range(0, len(clips), SCATTER_CHUNK_SIZE):
        rows = np.concatenate(
            [
                (clips[index] - means[index]) * np.sqrt(weights[index] / len(clips[index]))
                for index in range(start, min(start + SCATTER_CHUNK_SIZE, len(clips)))
            ]
        )
        scatter += rows.T @ rows
    return scatter


def calibrate_scores(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """Fit temperature scaling, and the score below which a label is "unknown".

    The threshold rejects the same fraction of windows as is misclassified, within limits.

    Args:
        logits: (n, classes), of held-out windows.
        labels: (n,) integers.
        weights: (n,), which sum to 1 for each clip.

    Returns:
        The factor for the logits (the inverse temperature), and the threshold.
    """
    class_count = logits.shape[1]
    smoothing = 2 / (weights.sum() + 2)  # label smoothing: with no errors the factor would diverge
    targets = np.eye(class_count)[labels] * (1 - smoothing) + smoothing / class_count

    def compute_cross_entropy(log_factor: float) -> float:
        return -weights @ (targets * log_softmax(np.exp(log_factor) * logits, axis=1)).sum(axis=1)

    factor = float(np.exp(minimize_scalar(compute_cross_entropy, bounds=(-3, 6)).x))
    error_rate = np.average(logits.argmax(axis=1) != labels, weights=weights)
    scores = softmax(factor * logits).max(axis=1)
    unknown_fraction = np.clip(error_rate, MIN_UNKNOWN_FRACTION, MAX_UNKNOWN_FRACTION)
    threshold = np.quantile(scores, unknown_fraction, weights=weights, method="inverted_cdf")
    return factor, float(np.floor(1000 * min(threshold, MAX_THRESHOLD)) / 1000)
