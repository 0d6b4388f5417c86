"""`Classifier` computes logits for summaries; `LogitSmoother` and `select_label` give a label."""

import os
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flowprofile.stream.errors import InputError

from .metadata import ModelMetadata, parse_session_metadata
from .onnx_model import OnnxModel, check_model_file, open_session
from .preprocessing import Image

Logits = NDArray[np.float64]

UNKNOWN_LABEL = "unknown"
MIN_PROBABILITY = 1e-7  # bounds the logits, so that one window cannot dominate the moving average


class Classifier:
    """Scores summaries that were made with the settings in `card.summaries`.

    Args:
        model: a file that `flowprofile train` or `flowprofile adopt` wrote, or its content.
        threads: the number of cores that one call may use.
        gpu: use CUDA, if ONNX Runtime's GPU build is installed.

    Attributes:
        card: the model's metadata.
    """

    def __init__(
        self, model: str | os.PathLike[str] | bytes, *, threads: int = 1, gpu: bool = False
    ) -> None:
        self._name = "the model"
        if not isinstance(model, bytes):
            self._name = os.fspath(model)
            check_model_file(model := Path(model))
        session = open_session(model, threads=threads, gpu=gpu)
        self.card = parse_session_metadata(session, self._name)
        self._model = OnnxModel(session, self._name)

    def logits(self, images: Sequence[Image]) -> Logits:
        """Return (n, labels) float64 for n RGB summaries of any sizes. Softmax gives the scores."""
        preprocessing, label_count = self.card.preparation, len(self.card.labels)
        if not len(images):
            return np.empty((0, label_count))
        resized = np.stack([preprocessing.resize(image) for image in images])
        outputs = self._model(resized, preprocessing)
        has_probabilities = self.card.outputs == "probabilities"
        if outputs.shape[1] == 1 and label_count == 2:  # a binary model scores the second label
            first_label = 1 - outputs if has_probabilities else np.zeros_like(outputs)
            outputs = np.hstack([first_label, outputs])
        if outputs.shape[1] != label_count:
            raise InputError(
                f"{self._name} has {outputs.shape[1]} outputs for {label_count} labels"
            )
        return np.log(np.maximum(outputs, MIN_PROBABILITY)) if has_probabilities else outputs


class LogitSmoother:
    """Moving average of the logits of one camera's windows over the last `duration_s`."""

    def __init__(self, duration_s: float) -> None:
        # A window exactly `duration_s` old is excluded, however its timestamp was rounded.
        self._max_age_s = 0.95 * duration_s
        self._recent: deque[tuple[float, Logits]] = deque()

    def add_logits(self, time_s: float, logits: Logits) -> Logits:
        """Add the (labels,) logits of the window that ends at `time_s`, and return the mean."""
        while self._recent and not 0 <= time_s - self._recent[0][0] < self._max_age_s:
            self._recent.popleft()
        self._recent.append((time_s, logits))
        return np.mean([window_logits for _, window_logits in self._recent], axis=0)


def select_label(logits: Logits, metadata: ModelMetadata) -> tuple[str, float]:
    """Return the most probable label and its probability, from (labels,) `logits`.

    The label is "unknown" below `metadata.threshold`, or if the logits are not finite.
    """
    if not np.isfinite(logits.max()):
        return UNKNOWN_LABEL, 0.0
    score = float(softmax(logits).max())
    label = metadata.labels[int(logits.argmax())] if score >= metadata.threshold else UNKNOWN_LABEL
    return label, score


def softmax(logits: Logits) -> NDArray[np.float64]:
    """Return probabilities along the last axis. SciPy's version would add its import time."""
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)
