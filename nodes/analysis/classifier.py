"""The node that labels summaries with the model given by `--classifier`."""

import logging
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from flowprofile.nodes.config.settings import Settings, check_model_compatibility
from flowprofile.nodes.core.message import Message
from flowprofile.nodes.node import Node
from flowprofile.stream.classify.classifier import Classifier, Logits, LogitSmoother, select_label
from flowprofile.stream.classify.onnx_model import check_model_file
from flowprofile.stream.compute.cpu import count_usable_cores

log = logging.getLogger(__name__)

BATCH_SIZE = 8  # windows; a larger batch is no faster on a CPU, and delays a stop
MAX_THREAD_COUNT = 4
NICE_INCREMENT = 10


class ClassifierNode(Node):
    """Sends a `label` for each window with motion, and a null label when that no longer applies.

    Every window of a file is labelled. Of a live camera's queued windows, only the newest is.
    `saved` holds the header and `live` flag of each camera's current label, so that a restarted
    process clears it too.
    """

    topics = ("fpi/", "status/")
    required_settings = ("classifier",)

    def __init__(self) -> None:
        self._model_version: object = None
        self._smoothers: dict[str, LogitSmoother] = {}
        self._offline_segments: dict[str, str] = {}  # in which each camera went offline

    def configure(self, settings: Settings) -> None:
        """Load the model. A reload loads it again only if the file has changed."""
        assert settings.classifier
        stat = check_model_file(path := Path(settings.classifier))
        if (version := (path, stat.st_mtime_ns, stat.st_size)) != self._model_version:
            thread_count = min(MAX_THREAD_COUNT, max(1, count_usable_cores() // 2))
            self._classifier = self._executor.submit(
                Classifier, path, threads=thread_count, gpu=settings.device != "cpu"
            ).result()
            if self._model_version:
                log.info("Loaded %s", path)
            self._model_version = version
            results = []
            for camera in list(self.saved):
                results += self._clear_label(camera, "reloaded")
            self.send(*results)
        check_model_compatibility(settings, self._classifier.card.summaries)

    def process(self, messages: Sequence[Message]) -> None:
        batch: list[Message] = []
        window_count = 0
        for message in self._drop_stale_messages(messages):
            batch.append(message)
            window_count += _is_moving_window(message)
            if window_count == BATCH_SIZE:
                self._label_batch(batch)
                batch, window_count = [], 0
        self._label_batch(batch)

    def end(self, camera: str) -> None:
        self._offline_segments.pop(camera, None)
        self.send(*self._clear_label(camera, "ended"))

    def close(self) -> None:
        self._executor.shutdown()

    @cached_property
    def _executor(self) -> ThreadPoolExecutor:
        """The low-priority inference thread. ONNX Runtime's threads inherit its priority."""
        return ThreadPoolExecutor(1, "model", _lower_thread_priority)

    def _drop_stale_messages(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages that clear a label, and the windows that none supersedes."""
        relevant = []
        for message in messages:
            camera, header = message.camera, message.header
            if message.kind != "status":
                # A camera's last window can arrive after its offline status.
                if header["segment"] != self._offline_segments.get(camera):
                    relevant.append(message)
            elif header["state"] == "offline":
                self._offline_segments[camera] = header["segment"]
                relevant.append(message)
            else:
                self._offline_segments.pop(camera, None)
        newest = {message.camera: message for message in relevant}
        return [
            message
            for message in relevant
            if not (message.live and _is_moving_window(message))
            or message is newest[message.camera]
        ]

    def _label_batch(self, messages: Sequence[Message]) -> None:
        if self.stopping:
            return
        images = [message.arrays["image"] for message in messages if _is_moving_window(message)]
        logits = iter(
            self._executor.submit(self._classifier.logits, images).result() if images else ()
        )
        results = []
        for message in messages:
            if _is_moving_window(message):
                results.append(self._update_label(message, next(logits)))
            elif message.kind == "status":
                results += self._clear_label(message.camera, "offline")
            else:
                results += self._clear_label(message.camera, "still", window=message)
        self.send(*results)

    def _update_label(self, window: Message, logits: Logits) -> Message:
        metadata, header, camera = self._classifier.card, window.header, window.camera
        if camera not in self.saved or self.saved[camera][0]["segment"] != header["segment"]:
            self._smoothers[camera] = LogitSmoother(metadata.smooth_s)
        mean_logits = self._smoothers[camera].add_logits(header["time_s"], logits)
        label, score = select_label(mean_logits, metadata)
        message = window.reply(
            "label", first=header["first"], label=label, score=round(score, 4), reason=None
        )
        self.saved[camera] = message.header, message.live
        return message

    def _clear_label(
        self, camera: str, reason: str, *, window: Message | None = None
    ) -> list[Message]:
        """Return a null label if `camera` has a label, positioned at `window` or at that label."""
        if camera not in self.saved:
            return []
        header, live = self.saved.pop(camera)
        self._smoothers.pop(camera, None)  # a restarted process has none
        origin = window or Message(header, live=live)
        first = origin.header["first"]
        return [origin.reply("label", first=first, label=None, score=None, reason=reason)]


def _lower_thread_priority() -> None:
    if sys.platform == "linux":  # elsewhere, niceness applies to the whole process
        with suppress(OSError):
            os.nice(NICE_INCREMENT)


def _is_moving_window(message: Message) -> bool:
    return message.kind == "fpi" and not message.header["still"]
