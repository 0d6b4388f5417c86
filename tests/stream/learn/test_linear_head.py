"""Shrinkage LDA against a Gaussian reference, and temperature scaling."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from flowprofile.stream.classify.classifier import softmax
from flowprofile.stream.learn.linear_head import SHRINKAGE, calibrate_scores, fit_head


def test_equals_shrinkage_lda_with_equal_clip_and_class_weights():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 300, p=[0.7, 0.2, 0.1])
    clips = [rng.normal(label, [1, 2, 30, 0.5], (rng.integers(1, 6), 4)) for label in labels]
    sizes = np.array([*map(len, clips)])
    rows, row_labels = np.concatenate(clips), labels.repeat(sizes)
    weights = (1 / np.bincount(labels)[labels] / sizes).repeat(sizes)
    means = np.array([np.average(rows, 0, weights * (row_labels == label)) for label in range(3)])
    within_scatter = np.cov((rows - means[row_labels]).T, aweights=weights, ddof=0)
    variances = np.cov(rows.T, aweights=weights, ddof=0).diagonal()
    covariance = within_scatter + SHRINKAGE * 4 / 300 * np.diag(variances)
    log_densities = [multivariate_normal(mean, covariance).logpdf(rows) for mean in means]
    head = fit_head(clips, labels, 3)
    actual, expected = np.diff(head(rows)), np.diff(np.array(log_densities).T)
    np.testing.assert_allclose(actual * expected.std() / actual.std(), expected, atol=1e-4)
    margins = head(means).diagonal()[:, None] - head(means)
    assert margins.sum() / 6 == pytest.approx(1)


def test_weakly_correlated_color_features_are_ignored():
    labels = np.arange(200) % 2
    clips = np.random.default_rng(0).normal(labels[:, None, None], 1, (200, 3, 6))
    head = fit_head(list(clips), labels, 2, color_feature_count=2)
    reference = fit_head(clips[..., :4], labels, 2)
    assert not head.weights[4:].any()
    np.testing.assert_allclose(head(clips), reference(clips[..., :4]), atol=1e-4)


def test_a_discriminative_color_feature_outweighs_many_noise_features():
    rng = np.random.default_rng(0)
    labels = np.arange(210) % 2
    clips = rng.normal(size=(210, 1, 769)) + rng.normal(0, 0.3, (210, 8, 769))
    clips[..., -1] += 20 * labels[:, None]

    def measure_accuracy(**options):
        head = fit_head(list(clips[:10]), labels[:10], 2, **options)
        return np.mean(head(clips[10:].mean(axis=1)).argmax(axis=1) == labels[10:])

    assert measure_accuracy() < 0.8 < 0.95 < measure_accuracy(color_feature_count=1)


def test_a_class_without_training_clips_is_never_predicted():
    rng = np.random.default_rng(0)
    head = fit_head(list(rng.normal(size=(6, 2, 9))), np.array([0, 2] * 3), 3)
    assert set(head(rng.normal(0, 3, (500, 9))).argmax(axis=1)) == {0, 2}


def test_calibration_recovers_the_temperature_and_rejects_at_the_error_rate():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (5000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    factor, threshold = calibrate_scores(logits / 8, labels, np.ones(5000))
    assert factor == pytest.approx(8, rel=0.05)
    is_unknown = softmax(factor * logits / 8).max(axis=1) < threshold
    assert is_unknown.mean() == pytest.approx((logits.argmax(axis=1) != labels).mean(), abs=0.01)


def test_zero_errors_on_few_clips_do_not_calibrate_to_certainty():
    labels = np.arange(6) % 2
    factor, threshold = calibrate_scores(np.eye(2)[labels], labels, np.ones(6))
    assert 0.5 < threshold <= softmax(factor * np.eye(2)).max() < 0.95
