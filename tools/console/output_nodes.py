"""The nodes of `run --out` and `run --jsonl`. Separate queues keep them independent."""

import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

from flowprofile.nodes.config.settings import Settings
from flowprofile.nodes.core.message import Message
from flowprofile.nodes.node import Node
from flowprofile.nodes.sinks.recorder import RecorderNode

from .camera_stats import CameraStats
from .formatting import add_json_path, format_json_line
from .line_writer import LineWriter

PATH_TIMEOUT_S = 3.0  # after this, a live summary's line is printed without its image's path
POLL_INTERVAL_S = 0.1


class PathRecorderNode(RecorderNode):
    """A recorder that passes the path of each saved image to `OutputNode`."""

    name = RecorderNode.name

    def __init__(self) -> None:
        super().__init__()
        self.saved_count = 0
        self._paths: WeakKeyDictionary[Message, Future[Path | None]] = WeakKeyDictionary()
        self._lock = threading.Lock()
        self._closed = False

    def handle(self, message: Message) -> None:
        path = self.save_summary(message)
        self.saved_count += path is not None
        self._get_future(message).set_result(path)

    def close(self) -> None:
        self._closed = True

    def expect_path(self, message: Message) -> Callable[[], Path | None]:
        """A function that waits until the image is on disk. It keeps no image in memory."""
        future = self._get_future(message)
        deadline_s = time.monotonic() + (PATH_TIMEOUT_S if message.live else math.inf)

        def wait_for_path() -> Path | None:
            while not future.done() and not self._closed and time.monotonic() < deadline_s:
                with suppress(TimeoutError):
                    future.result(POLL_INTERVAL_S)
            return future.result() if future.done() else None

        return wait_for_path

    def _get_future(self, message: Message) -> Future[Path | None]:
        with self._lock:
            return self._paths.setdefault(message, Future())


class OutputNode(Node):
    """Updates `camera_stats`, and queues the JSON lines. It never blocks.

    List it after `recorder`. A printed path is already on disk.
    """

    max_wait_s = 60.0

    def __init__(self, recorder: PathRecorderNode | None, *, jsonl: bool) -> None:
        self.topics = ("",) if jsonl else ("fpi/", "mkr/", "label/", "status/")
        self.camera_stats: dict[str, CameraStats] = defaultdict(CameraStats)
        self.writer = LineWriter()
        self.dropped_messages: Counter[str] = self.writer.dropped_lines
        self._recorder = recorder
        self._jsonl = jsonl

    def configure(self, settings: Settings) -> None:
        if settings.cluster and not self._jsonl and any(camera.live for camera in settings.sources):
            # No image crosses the network just to be counted.
            self.topics = ("label/", "status/", *(["fpi/"] if settings.out else []))

    def is_congested(self, camera: str) -> bool:
        return not self.stopping and self.writer.is_congested(camera)

    def handle(self, message: Message) -> None:
        self.camera_stats[message.camera].add_message(message)
        if not self._jsonl:
            return
        line = format_json_line(message, None)
        if message.kind == "fpi" and self._recorder:
            wait_for_path = self._recorder.expect_path(message)
            self.writer.add_line(message, lambda: add_json_path(line, wait_for_path()))
        else:
            self.writer.add_line(message, lambda: line)
