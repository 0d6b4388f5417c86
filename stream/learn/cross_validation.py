"""Grouped cross-validation of a linear head, and confidence intervals for its accuracy."""

import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import binomtest

from flowprofile.stream.classify.classifier import LogitSmoother
from flowprofile.stream.classify.metadata import DEFAULT_SMOOTHING_S
from flowprofile.stream.errors import require_extra

from .linear_head import LinearHead, fit_head

require_extra("training", "train", "sklearn.model_selection")
from sklearn.model_selection import LeaveOneGroupOut, StratifiedGroupKFold  # noqa: E402

DEFAULT_FOLD_COUNT = 5
MAX_LEAVE_ONE_OUT_GROUPS = 10  # with up to this many groups, each is left out in turn
REPEAT_COUNT = 10  # of the k-fold split
MAX_REPEATED_CLIP_COUNT = 2000  # a larger dataset is split only once
BOOTSTRAP_SAMPLE_COUNT = 4000
NO_LABEL = -1  # the prediction for a clip without motion


class Fold(NamedTuple):
    """Indices into the list of clips."""

    train: np.ndarray
    test: np.ndarray


class Estimate(NamedTuple):
    """A mean and its 95% confidence interval."""

    value: float
    low: float
    high: float


class ClipFeatures(NamedTuple):
    """A clip's windows with motion: (n,) times and (n, features). A still clip has n = 0."""

    times_s: np.ndarray
    features: np.ndarray


class ClipPrediction(NamedTuple):
    """A held-out clip's index, and its windows' (n,) times and (n, classes) logits."""

    clip_index: int
    times_s: np.ndarray
    logits: np.ndarray

    @property
    def predicted_label(self) -> int:
        """The class with the highest mean logit, or `NO_LABEL`."""
        return int(self.logits.mean(axis=0).argmax()) if len(self.logits) else NO_LABEL

    def smooth_logits(self) -> list[np.ndarray]:
        """Return each window's (classes,) logits, smoothed as in a pipeline."""
        smoother = LogitSmoother(DEFAULT_SMOOTHING_S)
        return list(map(smoother.add_logits, self.times_s, self.logits, strict=True))


def make_folds(labels: np.ndarray, groups: np.ndarray, count: int | None = None) -> list[Fold]:
    """Split clips by leave-one-group-out, or by repeated stratified group k-fold with k = `count`.

    No group is on both sides of a fold. With a few hundred clips, the random split shifts the
    accuracy by several points, so it is repeated. Each repeat tests every clip once.

    Args:
        labels, groups: (clips,).
    """
    if len(np.unique(groups)) <= (count or MAX_LEAVE_ONE_OUT_GROUPS):
        splitters = [LeaveOneGroupOut()]
    else:
        count = min(count or DEFAULT_FOLD_COUNT, int(np.bincount(labels).max()))
        seeds = range(REPEAT_COUNT if len(labels) <= MAX_REPEATED_CLIP_COUNT else 1)
        splitters = [StratifiedGroupKFold(count, shuffle=True, random_state=seed) for seed in seeds]
    with warnings.catch_warnings(action="ignore"):  # that a rare class is absent from some folds
        folds = [
            Fold(train, test)
            for splitter in splitters
            for train, test in splitter.split(labels, labels, groups)
        ]
    return [fold for fold in folds if len(fold.test)]


def fit_head_on_subset(
    clips: Sequence[ClipFeatures],
    labels: np.ndarray,
    indices: Iterable[int],
    *,
    color_feature_count: int = 0,
) -> LinearHead:
    """Fit a head on those of the clips at `indices` that have motion."""
    moving_indices = [index for index in indices if len(clips[index].features)]
    features = [clips[index].features for index in moving_indices]
    return fit_head(
        features, labels[moving_indices], labels.max() + 1, color_feature_count=color_feature_count
    )


def predict_fold(
    clips: Sequence[ClipFeatures], labels: np.ndarray, fold: Fold, *, color_feature_count: int = 0
) -> list[ClipPrediction]:
    """Fit a head on `fold.train`, and return its predictions for `fold.test`."""
    head = fit_head_on_subset(clips, labels, fold.train, color_feature_count=color_feature_count)
    return [
        ClipPrediction(index, clips[index].times_s, head(clips[index].features))
        for index in fold.test
    ]


def average_per_clip(values: np.ndarray, clip_indices: np.ndarray) -> np.ndarray:
    """Return the mean of `values` for each distinct clip index, in ascending order."""
    _, inverse = np.unique(clip_indices, return_inverse=True)
    return np.bincount(inverse, values) / np.bincount(inverse)


def estimate_accuracy(correct_fractions: np.ndarray, groups: np.ndarray) -> Estimate:
    """Estimate the accuracy from the (clips,) fraction of correct predictions for each clip.

    The interval is the union of the Wilson score interval, which is valid near 100%, and the
    cluster bootstrap interval.
    """
    value, low, high = bootstrap_group_mean(correct_fractions, groups)
    test = binomtest(round(correct_fractions.sum()), len(correct_fractions))
    wilson = test.proportion_ci(method="wilson")
    return Estimate(value, min(low, wilson.low), max(high, wilson.high))


def bootstrap_group_mean(values: np.ndarray, groups: np.ndarray) -> Estimate:
    """Estimate the mean by cluster bootstrap, since the errors within a group are correlated."""
    _, group_indices = np.unique(groups, return_inverse=True)
    sums, sizes = np.bincount(group_indices, values), np.bincount(group_indices)
    rng = np.random.default_rng(0)
    samples = (rng.integers(len(sums), size=len(sums)) for _ in range(BOOTSTRAP_SAMPLE_COUNT))
    means = [sums[sample].sum() / sizes[sample].sum() for sample in samples]
    return Estimate(float(values.mean()), *np.quantile(means, [0.025, 0.975]).tolist())
