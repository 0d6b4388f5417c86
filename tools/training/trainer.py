"""Trains, cross-validates, calibrates and exports a classifier, and reports its accuracy."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flowprofile.nodes.core.filesystem import check_free_space
from flowprofile.stream.classify.classifier import softmax
from flowprofile.stream.classify.metadata import ModelMetadata
from flowprofile.stream.classify.preprocessing import Image
from flowprofile.stream.compute import DeviceName
from flowprofile.stream.errors import InputError
from flowprofile.stream.learn.backbone import Backbone
from flowprofile.stream.learn.cross_validation import (
    NO_LABEL,
    ClipFeatures,
    ClipPrediction,
    average_per_clip,
    estimate_accuracy,
    fit_head_on_subset,
    make_folds,
    predict_fold,
)
from flowprofile.stream.learn.export import export_onnx_model
from flowprofile.stream.learn.fine_tuning import fine_tune_backbone
from flowprofile.stream.learn.linear_head import calibrate_scores
from flowprofile.stream.learn.pytorch import torch
from flowprofile.stream.learn.windows import extract_moving_windows
from flowprofile.stream.offline import ExecutionOptions, SummaryOptions
from flowprofile.tools.console.progress import create_progress_bar
from flowprofile.tools.jobs import map_clips

from .clip_set import ClipSet, format_list

log = logging.getLogger(__name__)

EXPORT_SAMPLE_COUNT = 3  # images on which the exported model is compared with PyTorch


class RejectionStats(NamedTuple):
    """The effect of the score threshold on the held-out windows. Each clip has equal weight."""

    threshold: float
    unknown_fraction: float  # of the windows; their score is below the threshold
    accepted_accuracy: float  # on the other windows


class TrainingReport(NamedTuple):
    """Cross-validation results. `str()` gives the text that `train` prints.

    Attributes:
        predictions: one for each tested clip in each repeat, repeat by repeat.
        fold_count: the total over all repeats.
    """

    clips: ClipSet
    predictions: Sequence[ClipPrediction]
    fold_count: int
    rejection: RejectionStats

    def __str__(self) -> str:
        indices = np.array([prediction.clip_index for prediction in self.predictions])
        true_labels, groups = self.clips.labels[indices], self.clips.groups[np.unique(indices)]
        predicted_labels = np.array([prediction.predicted_label for prediction in self.predictions])
        is_correct = true_labels == predicted_labels
        clip_scores = average_per_clip(is_correct, indices)
        repeat_count = len(indices) // len(clip_scores)
        has_groups = any(entry.group for entry in self.clips.entries)
        unit = f"{len(set(groups))} whole groups" if has_groups else "whole clips"
        folds = f"{self.fold_count // repeat_count} folds" if self.fold_count > 1 else "one fold"
        if repeat_count > 1:
            repeat_scores = is_correct.reshape(repeat_count, -1).mean(axis=1)
            folds += f"\nThat is the mean of {repeat_count} repeats of the cross-validation, "
            folds += f"which gave {repeat_scores.min():.1%} to {repeat_scores.max():.1%}."
        mean, low, high = (100 * value for value in estimate_accuracy(clip_scores, groups))
        matrix = _format_confusion_matrix(
            self.clips.classes, true_labels, predicted_labels, repeat_count
        )
        return (
            f"Accuracy: {mean:.1f}% (95% interval {low:.1f} to {high:.1f}): "
            f"{round(clip_scores.sum(), 1):g} of {len(clip_scores)} clips, "
            f"with {unit} held out in {folds}\n\n{matrix}\n\n"
            f"Below a score of {self.rejection.threshold:g} the label is unknown. "
            f"That applies to {self.rejection.unknown_fraction:.0%} of the held-out windows, "
            f"and {self.rejection.accepted_accuracy:.1%} of the others are correct."
        )


class Trainer(NamedTuple):
    """Fits a linear head on a pretrained backbone's features of sliding summaries.

    Attributes:
        epochs: of fine-tuning, or 0 to keep the backbone frozen.
        temporary_directory: stores the summary images for fine-tuning.
    """

    backbone: Backbone
    summary_options: SummaryOptions
    epochs: int
    temporary_directory: Path
    device: DeviceName
    cores: int

    def train_model(self, clips: ClipSet, fold_count: int | None) -> tuple[bytes, TrainingReport]:
        """Return the ONNX file, fitted on all clips, and the cross-validation report."""
        features_by_path = dict(zip(clips.paths, self._extract_features(clips.paths), strict=True))
        files_by_path = {path: self._get_image_file(i) for i, path in enumerate(clips.paths)}
        moving_paths = [path for path in clips.paths if len(features_by_path[path].times_s)]
        clips = _remove_still_classes(clips, set(moving_paths))
        frozen_features = [features_by_path[path] for path in clips.paths]
        image_files = [files_by_path[path] for path in clips.paths]

        folds = make_folds(clips.labels, clips.groups, fold_count)
        if self.epochs:
            folds = folds[:1]  # fine-tuning is too slow to repeat for each fold
        predictions = []
        for fold in folds:
            _, clip_features = self._fine_tune(
                frozen_features, image_files, clips.labels, fold.train
            )
            predictions += predict_fold(
                clip_features,
                clips.labels,
                fold,
                color_feature_count=self.backbone.color_feature_count,
            )
        logit_scale, rejection = _calibrate_predictions(predictions, clips.labels)

        indices = np.arange(len(clips.paths))
        backbone, clip_features = self._fine_tune(
            frozen_features, image_files, clips.labels, indices
        )
        head = fit_head_on_subset(
            clip_features, clips.labels, indices, color_feature_count=backbone.color_feature_count
        )
        metadata = ModelMetadata(
            tuple(clips.classes), self.summary_options, backbone.preprocessing, rejection.threshold
        )
        sample_images = extract_moving_windows(
            moving_paths[0],
            self.summary_options,
            backbone.preprocessing,
            ExecutionOptions(self.device),
        ).images[:EXPORT_SAMPLE_COUNT]
        log.info("Exporting")
        model = export_onnx_model(backbone, head.scale_logits(logit_scale), metadata, sample_images)
        return model, TrainingReport(clips, predictions, len(folds), rejection)

    def _get_image_file(self, clip_index: int) -> Path:
        return self.temporary_directory / f"{clip_index}.npy"

    def _extract_features(self, paths: Sequence[Path]) -> list[ClipFeatures]:
        """Return the frozen backbone's features of each clip's windows that have motion."""

        def extract_clip_features(index: int, execution: ExecutionOptions) -> ClipFeatures:
            times_s, images = extract_moving_windows(
                paths[index], self.summary_options, self.backbone.preprocessing, execution
            )
            if self.epochs:
                check_free_space(self.temporary_directory, images.nbytes)
                np.save(self._get_image_file(index), images)
            return ClipFeatures(times_s, self.backbone.extract_features(images))

        return map_clips(extract_clip_features, len(paths), device=self.device, cores=self.cores)

    def _fine_tune(
        self,
        clip_features: list[ClipFeatures],
        image_files: list[Path],
        labels: np.ndarray,
        train_indices: np.ndarray,
    ) -> tuple[Backbone, list[ClipFeatures]]:
        """Return the backbone fine-tuned on `train_indices`, and its features of all clips."""
        if not self.epochs:
            return self.backbone, clip_features
        moving_indices = [index for index in train_indices if len(clip_features[index].times_s)]
        torch.set_num_threads(self.cores)
        with create_progress_bar() as progress:
            task_id = progress.add_task(f"Tuning on {len(moving_indices)} clips", total=1)
            backbone = fine_tune_backbone(
                self.backbone,
                fit_head_on_subset(
                    clip_features,
                    labels,
                    moving_indices,
                    color_feature_count=self.backbone.color_feature_count,
                ),
                lambda position: _load_images(image_files[moving_indices[position]]),
                labels[moving_indices],
                epochs=self.epochs,
                on_progress=lambda fraction: progress.update(task_id, completed=fraction),
            )

        def extract_clip_features(index: int, _: ExecutionOptions) -> ClipFeatures:
            features = backbone.extract_features(_load_images(image_files[index]))
            return ClipFeatures(clip_features[index].times_s, features)

        return backbone, map_clips(
            extract_clip_features, len(image_files), device=self.device, cores=self.cores
        )


def _load_images(path: Path) -> Image:
    return np.load(path, mmap_mode="r")


def _remove_still_classes(clips: ClipSet, moving_paths: set[Path]) -> ClipSet:
    """Remove classes without motion, such as "empty": a run never labels a still window."""
    if still_paths := [path for path in clips.paths if path not in moving_paths]:
        log.warning("Nothing moves in %s", format_list(still_paths))
    moving_entries = [entry for entry in clips.entries if entry.path in moving_paths]
    moving_classes = {entry.label for entry in moving_entries}
    if len(moving_classes) < 2:
        raise InputError("fewer than two classes have any motion, and still windows get no label")
    if still_classes := [repr(name) for name in clips.classes if name not in moving_classes]:
        log.warning(
            "Leaving out %s: a still scene needs no class, as it gets no label",
            format_list(still_classes),
        )
    ClipSet(moving_entries).check_splittable()
    return ClipSet(entry for entry in clips.entries if entry.label in moving_classes)


def _calibrate_predictions(
    predictions: Sequence[ClipPrediction], labels: np.ndarray
) -> tuple[float, RejectionStats]:
    """Temperature scaling on the held-out windows. Return the logit scale and the threshold."""
    logits = np.array([row for prediction in predictions for row in prediction.smooth_logits()])
    window_counts = [len(prediction.logits) for prediction in predictions]
    clip_indices = np.repeat([prediction.clip_index for prediction in predictions], window_counts)
    true_labels, weights = labels[clip_indices], 1 / np.bincount(clip_indices)[clip_indices]
    logit_scale, threshold = calibrate_scores(logits, true_labels, weights)
    logits = logit_scale * logits
    is_accepted = softmax(logits).max(axis=1) >= threshold
    is_correct = logits.argmax(axis=1) == true_labels
    return logit_scale, RejectionStats(
        threshold,
        unknown_fraction=float(np.average(~is_accepted, weights=weights)),
        accepted_accuracy=float(np.average(is_correct, weights=weights * is_accepted)),
    )


def _format_confusion_matrix(
    classes: Sequence[str], true_labels: np.ndarray, predicted_labels: np.ndarray, repeat_count: int
) -> str:
    """Format the clip counts, averaged over the repeats. Clips without motion get a column."""
    counts = Counter(zip(true_labels.tolist(), predicted_labels.tolist(), strict=True))
    headings = {label: str(label + 1) for label in range(len(classes))}
    if NO_LABEL in predicted_labels:
        headings[NO_LABEL] = "still"
    rows = [["", *headings.values()]]
    for label, name in enumerate(classes):
        cells = (f"{round(counts[label, column] / repeat_count, 1):g}" for column in headings)
        rows.append([f"{label + 1:>{len(str(len(classes)))}} {name}", *cells])
    name_width = max(len(row[0]) for row in rows)
    cell_width = 2 + max(len(cell) for row in rows for cell in row[1:])
    lines = [
        name.ljust(name_width) + "".join(cell.rjust(cell_width) for cell in row)
        for name, *row in rows
    ]
    return "\n".join(["Confusion matrix (rows are true, columns are predicted):", *lines])
