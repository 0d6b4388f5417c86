"""Grouped folds, held-out predictions and confidence intervals."""

import numpy as np
import pytest

from flowprofile.stream.learn.cross_validation import (
    NO_LABEL,
    ClipFeatures,
    average_per_clip,
    estimate_accuracy,
    make_folds,
    predict_fold,
)


def test_grouped_folds_prevent_leakage_from_held_out_scenes():
    rng = np.random.default_rng(0)
    labels, scene_groups = np.arange(200) // 4 % 2, np.arange(200) // 4
    scenes = rng.normal(size=(50, 300))  # these features identify the group, but not the class
    clips = [
        ClipFeatures(np.arange(3), rng.normal(scenes[group], 0.1, (3, 300)))
        for group in scene_groups
    ]

    def measure_accuracy(groups):
        is_correct = [
            prediction.predicted_label == labels[prediction.clip_index]
            for fold in make_folds(labels, groups)
            for prediction in predict_fold(clips, labels, fold)
        ]
        return np.mean(is_correct)

    assert measure_accuracy(scene_groups) < 0.7 < 0.95 < measure_accuracy(np.arange(200))


def test_a_still_clip_has_no_label():
    labels = np.array([0, 1, 0, 1, 1])
    clips = [ClipFeatures(np.zeros(1), np.array([[label, 7.0]])) for label in labels[:4]]
    clips.append(ClipFeatures(np.zeros(0), np.zeros((0, 2))))
    _, fold = make_folds(labels, np.array([0, 0, 1, 1, 1]))
    actual = [prediction.predicted_label for prediction in predict_fold(clips, labels, fold)]
    assert actual == [0, 1, NO_LABEL]


@pytest.mark.parametrize(
    ("group_count", "requested_count", "fold_count", "repeat_count"),
    [(9, None, 9, 1), (30, None, 5, 10), (9, 3, 3, 10), (30, 30, 30, 1)],
)
def test_folds_test_all_clips_equally_often_and_split_no_group(
    group_count, requested_count, fold_count, repeat_count
):
    labels, groups = np.arange(90) // 30, np.arange(90) % group_count
    folds = make_folds(labels, groups, requested_count)
    assert len(folds) == fold_count * repeat_count
    test_counts = np.bincount(np.concatenate([fold.test for fold in folds]), minlength=90)
    assert set(test_counts) == {repeat_count}
    assert not any(set(groups[fold.train]) & set(groups[fold.test]) for fold in folds)


def test_every_fold_trains_on_all_classes_with_two_clips_each():
    labels = np.arange(12) // 2
    actual = [set(labels[fold.train]) for fold in make_folds(labels, np.arange(12))]
    assert actual == [set(labels)] * 20


def test_the_interval_has_nonzero_width_at_full_accuracy():
    actual = estimate_accuracy(np.ones(93, bool), np.arange(93))
    assert actual == pytest.approx((1, 0.9603, 1), abs=1e-4)


def test_the_interval_widens_if_errors_are_correlated_within_groups():
    is_correct = np.arange(200) < 160
    assert estimate_accuracy(is_correct, np.arange(200)).low > 0.73
    assert estimate_accuracy(is_correct, np.arange(200) // 20).low < 0.6


def test_repeated_tests_of_a_clip_are_averaged():
    assert average_per_clip(np.array([1, 0, 1, 1]), np.array([7, 2, 2, 7])).tolist() == [0.5, 1]
