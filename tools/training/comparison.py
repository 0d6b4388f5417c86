"""The FPI paper's experiment: one summary per clip, and a linear probe for each pooling variant."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flowprofile.stream.compute import DeviceName
from flowprofile.stream.learn.backbone import Backbone
from flowprofile.stream.learn.cross_validation import (
    Estimate,
    Fold,
    average_per_clip,
    bootstrap_group_mean,
    estimate_accuracy,
)
from flowprofile.stream.learn.linear_head import fit_head
from flowprofile.stream.offline import ExecutionOptions, SummaryOptions, read_motion_batches
from flowprofile.stream.pooling.clip import ClipPool
from flowprofile.stream.pooling.summary import Method
from flowprofile.tools.jobs import map_clips

from .clip_set import ClipSet


class Variant(NamedTuple):
    method: Method
    r: int = 1


# Both tables start with the reference, against which differences are reported.
REFERENCE_VARIANT = Variant("fpi")
VARIANTS_BY_METHOD = {
    "fpi": REFERENCE_VARIANT,
    "dynamic": Variant("dynamic"),
    "eigen": Variant("eigen"),
    "mean": Variant("mean"),
    "max": Variant("max"),
}
VARIANTS_BY_R = {str(r): Variant("fpi", r) for r in range(1, 6)}
VARIANTS = list(dict.fromkeys([*VARIANTS_BY_METHOD.values(), *VARIANTS_BY_R.values()]))
MAX_LISTED_FOLDS = 3  # UCF101's split count; up to this, each fold's accuracy is printed


def extract_variant_features(
    paths: Sequence[Path],
    options: SummaryOptions,
    backbone: Backbone,
    *,
    device: DeviceName,
    cores: int,
) -> np.ndarray:
    """Return (clips, variants, features), in the order of `VARIANTS`. Decodes each clip once."""

    def extract_clip_features(index: int, execution: ExecutionOptions) -> np.ndarray:
        pools = [ClipPool(method=method, r=r, device=device) for method, r in VARIANTS]
        for frames, motions in read_motion_batches(paths[index], options, execution):
            for pool in pools:
                pool.push_batch(frames, motions)
        images = [backbone.preprocessing.resize(pool.create_summary().image) for pool in pools]
        return backbone.extract_features(np.stack(images))

    return np.array(map_clips(extract_clip_features, len(paths), device=device, cores=cores))


class VariantComparison:
    """Cross-validates each variant on the same folds. `str()` gives two Markdown tables.

    Args:
        features: (clips, variants, features), from `extract_variant_features`.
    """

    def __init__(self, features: np.ndarray, clips: ClipSet, folds: Sequence[Fold]) -> None:
        self._test_indices = np.concatenate([fold.test for fold in folds])
        self._groups = clips.groups[np.unique(self._test_indices)]
        self._lists_folds = len(folds) <= MAX_LISTED_FOLDS
        self._fold_outcomes = {
            variant: [_evaluate_fold(features[:, index], clips, fold) for fold in folds]
            for index, variant in enumerate(VARIANTS)
        }

    def estimate_accuracies(self, variants: dict[str, Variant]) -> dict[str, Estimate]:
        return {
            name: estimate_accuracy(self._get_clip_scores(variant), self._groups)
            for name, variant in variants.items()
        }

    def __str__(self) -> str:
        return "\n".join(
            [
                f"Table 1: accuracy on {len(self._groups)} held-out clips, by method\n",
                *self._format_table("method", VARIANTS_BY_METHOD),
                "\nFigure 3: accuracy of fpi, by r\n",
                *self._format_table("r", VARIANTS_BY_R),
            ]
        )

    def _get_clip_scores(self, variant: Variant) -> np.ndarray:
        """Return, for each tested clip, the fraction of its predictions that were correct."""
        return average_per_clip(np.concatenate(self._fold_outcomes[variant]), self._test_indices)

    def _format_table(self, title: str, variants: dict[str, Variant]) -> list[str]:
        headings = [title, "accuracy, % (95% interval)", "against the first row"]
        if self._lists_folds:
            headings.append("each split")
        rows = [headings, ["---"] * len(headings)]
        estimates = self.estimate_accuracies(variants)
        for name, variant in variants.items():
            cells = [name, _format_estimate(estimates[name], ".1f"), ""]
            if variant != REFERENCE_VARIANT:
                gains = self._get_clip_scores(variant) - self._get_clip_scores(REFERENCE_VARIANT)
                cells[2] = _format_estimate(bootstrap_group_mean(gains, self._groups), "+.1f")
            if self._lists_folds:
                outcomes = self._fold_outcomes[variant]
                cells.append(" ".join(f"{100 * is_correct.mean():.1f}" for is_correct in outcomes))
            rows.append(cells)
        return [f"| {' | '.join(cells)} |" for cells in rows]


def _evaluate_fold(features: np.ndarray, clips: ClipSet, fold: Fold) -> np.ndarray:
    """Fit a head on (clips, features). Return whether it is correct on each test clip."""
    head = fit_head(list(features[fold.train, None]), clips.labels[fold.train], len(clips.classes))
    return head(features[fold.test]).argmax(axis=1) == clips.labels[fold.test]


def _format_estimate(estimate: Estimate, format_spec: str) -> str:
    return "{} ({} to {})".format(*(format(100 * value, format_spec) for value in estimate))
