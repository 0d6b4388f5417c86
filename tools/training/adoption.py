"""Adds flowprofile's metadata to an ONNX classifier that was trained elsewhere."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np

from flowprofile.stream.classify.classifier import Classifier
from flowprofile.stream.classify.metadata import ModelMetadata, serialize_model
from flowprofile.stream.classify.onnx_model import OnnxModel, check_model_file, open_session
from flowprofile.stream.classify.preprocessing import Image, Preprocessing
from flowprofile.stream.errors import InputError, require_extra
from flowprofile.stream.offline import SummaryOptions
from flowprofile.tools.summaries.manifest import MANIFEST_FILE_NAME, CompletedClip, read_manifest

from .clip_set import normalize_name
from .readers import read_label_list

log = logging.getLogger(__name__)

MAX_TEST_IMAGE_COUNT = 64  # sampled from the manifest
MIN_STRIDE_S = 0.05


def adopt_model(
    model_path: Path,
    labels_path: Path,
    manifest_path: Path,
    *,
    size: int | None,
    preprocessing_options: dict[str, Any],
    threshold: float,
) -> bytes:
    """Return the ONNX file with metadata, and log its accuracy on the manifest's images.

    Args:
        manifest_path: the manifest of the summaries that the model was trained on, or its
            directory. It supplies the summary options.
        size: the side of the input in pixels, for a model whose input size is dynamic.
        preprocessing_options: `fit`, `mean` and `std`.
        threshold: the score below which the label is "unknown".
    """
    require_extra("adopt", "classify", "onnx")
    import onnx

    if manifest_path.is_dir():
        manifest_path /= MANIFEST_FILE_NAME
    summary_options, records = read_manifest(manifest_path)
    check_model_file(model_path)
    network = OnnxModel(open_session(model_path), str(model_path))
    if size and network.size not in (None, (size, size)):
        raise InputError(f"{model_path} takes images of {network.size} only: drop --size")
    if not (input_size := network.size or (size and (size, size))):
        raise InputError(f"{model_path} takes images of any size: give the training size as --size")
    preprocessing = Preprocessing.create_validated(*input_size, **preprocessing_options)
    noise = np.random.default_rng(0).integers(256, size=(3, *input_size, 3), dtype=np.uint8)
    outputs = network(noise, preprocessing)
    labels = read_label_list(labels_path)
    output_count = outputs.shape[1]
    if len(labels) != max(2, output_count):
        raise InputError(
            f"{labels_path} has {len(labels)} labels, but {model_path} has {output_count} outputs"
        )
    proto = onnx.load(model_path, "protobuf")
    ends_in_sigmoid = any(node.op_type == "Sigmoid" for node in proto.graph.node[-3:])
    output_kind: Any = "probabilities" if _are_probabilities(outputs, ends_in_sigmoid) else "logits"
    summary_options = _get_sliding_options(summary_options, records.values(), manifest_path)
    metadata = ModelMetadata(labels, summary_options, preprocessing, threshold, outputs=output_kind)
    content = serialize_model(proto, metadata)
    _log_training_accuracy(Classifier(content), records.values(), manifest_path.parent)
    return content


def _are_probabilities(outputs: np.ndarray, ends_in_sigmoid: bool) -> bool:
    """Distinguish probabilities from logits by the (n, classes) `outputs` for random images."""
    if outputs.shape[1] == 1:
        return ends_in_sigmoid
    sum_to_one = np.allclose(outputs.sum(axis=1), 1, atol=0.01)
    return bool(outputs.min() >= 0 and (sum_to_one or (outputs.max() <= 1 and ends_in_sigmoid)))


def _get_sliding_options(
    options: SummaryOptions, records: Iterable[CompletedClip], manifest_path: Path
) -> SummaryOptions:
    """Return `options`, with the median clip duration as the window if they have none."""
    if options.compare:
        raise InputError(f"{manifest_path} is of sheets that compare methods, not of summaries")
    if options.window:
        return options
    durations_s = [image.time_s for record in records for image in record.images if image.time_s]
    if not durations_s:
        raise InputError(f"{manifest_path} lists no clip, so the window length is unknown")
    stride_s = max(MIN_STRIDE_S, round(float(np.median(durations_s)) / 4, 2))
    log.info("The summaries are of whole clips, so the window is their median, %gs", 4 * stride_s)
    return msgspec.structs.replace(options, window=f"{4 * stride_s:g}s", stride=f"{stride_s:g}s")


def _log_training_accuracy(
    classifier: Classifier, records: Iterable[CompletedClip], directory: Path
) -> None:
    """Classify the images whose directory is named after a label.

    This is the only place where a wrong label order or a wrong normalization shows.
    """
    labels = classifier.card.labels
    samples = []
    for record in records:
        directory_names = map(normalize_name, Path(record.name).parent.parts)
        if matching_labels := [name for name in directory_names if name in labels]:
            paths = [directory / image.path for image in record.images if not image.still]
            samples += [(path, matching_labels[-1]) for path in paths]
    is_correct = [
        labels[int(classifier.logits([image]).argmax())] == label
        for path, label in samples[:: len(samples) // MAX_TEST_IMAGE_COUNT + 1]
        if (image := _read_rgb_image(path)) is not None
    ]
    if is_correct:
        log.info(
            "The label matches the directory for %d of %d summaries. If that is fewer than in "
            "training, check the order of the labels, --mean, --std and --fit.",
            sum(is_correct),
            len(is_correct),
        )


def _read_rgb_image(path: Path) -> Image | None:
    """Return (H, W, 3) uint8, or None if the file is missing or not an image."""
    if not path.is_file() or not path.stat().st_size:
        return None
    image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)
    return None if image is None else np.ascontiguousarray(image[:, :, ::-1], np.uint8)
