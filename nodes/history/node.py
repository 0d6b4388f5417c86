"""The node that records the history, for `--store` and for the dashboard's timeline."""

import logging
import sqlite3
import time
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from flowprofile.nodes.config.settings import Settings
from flowprofile.nodes.core.message import ALL_CAMERAS, Message
from flowprofile.nodes.node import Node
from flowprofile.stream.imaging.codecs import encode_jpeg

from .database import Database, HistoryError, ShortageError, translate_error
from .reader import History
from .record_builder import OutageTracker, RecordBuilder, Timing
from .records import CameraTotals
from .store import Store
from .writer import HistoryWriter

log = logging.getLogger(__name__)

MAX_MEMORY_BYTES = 64_000_000  # the size limit of a history in memory
LOCK_TIMEOUT_S = 2.0  # for a run that is shutting down to release a camera's lock
EVENT_FIELDS = {"id", "type", "zone", "start_s", "end_s"}  # a user's node may send other events


class HistoryNode(Node):
    """Stores events, cycle counts and outages in `settings.store`, or the newest in memory.

    The hooks only fill the buffer of a `HistoryWriter`, whose thread writes it. Cycle counts come
    from `activity`, since a subscription to `mkr` costs an embedding. `saved` holds each camera's
    latest count, so that a restarted process does not store its cycles twice.

    Attributes:
        history: the reader, for any thread, while the node is open.
        previous_cycles: each camera's cycle count from the runs before this one.
    """

    topics = ("event/", "activity/", "status/")
    max_wait_s = 3600.0

    def __init__(self) -> None:
        self.history: History | None = None
        self.previous_cycles: dict[str, float] = {}
        self._writer: HistoryWriter | None = None
        self._builders: dict[str, RecordBuilder] = {}
        self._timings: dict[str, Timing] = {}
        self._totals: dict[str, CameraTotals] = {}
        self._outages = OutageTracker()

    @property
    def revision(self) -> int:
        """Increases whenever the stored events change."""
        return self._writer.revision if self._writer else 0

    @property
    def dropped_messages(self) -> dict[str, int]:
        """The records evicted from the write buffer, for every camera's `status`."""
        if not self._writer:
            return {}
        buffer = self._writer.buffer
        return {ALL_CAMERAS: buffer.lost_event_count + buffer.lost_interval_count}

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self._timings = {
            camera.name: "live" if camera.live else "file" for camera in settings.sources
        }
        for camera, builder in self._builders.items():
            builder.rhythm_enabled = settings.get_camera(camera).rhythm
        if self._writer and settings.store:
            max_gb = settings.store_max_gb
            self._writer.set_limits(settings.store_days, max_gb and max_gb * 1e9)
        elif self._writer:
            self._writer.set_limits(None, MAX_MEMORY_BYTES)

    def open(self) -> None:
        directory = Path(self._settings.store).absolute() if self._settings.store else None
        try:
            store = self._open_store(directory, self._settings.cameras)
        except ShortageError:  # of disk space or file descriptors: the writer warns and retries
            store = None
            try:
                self._set_history(History.open(self._settings.store or ""))
            except HistoryError:
                self._set_history(History(Database(None)))
        self._writer = HistoryWriter(
            directory, store, partial(self._open_store, directory), self.warn
        )
        self.configure(self._settings)
        self._writer.start()

    def process(self, messages: Sequence[Message]) -> None:
        assert self._writer
        if self._writer.error:
            raise self._writer.error
        buffer, has_new_events = self._writer.buffer, False
        for message in messages:
            if message.kind == "status":
                self._handle_status(message)
                continue
            builder, header = self._get_builder(message), message.header
            if message.kind == "activity":
                buffer.add_span(*builder.build_span(header))
                self.saved[message.camera] = builder.cycles
            elif header.keys() >= EVENT_FIELDS:
                image = message.arrays.get("image")
                jpeg = None if image is None else encode_jpeg(image)
                buffer.add_event(*builder.build_event(header), jpeg)
                has_new_events = True
        if has_new_events:
            self._writer.wakeup.set()

    def end(self, camera: str) -> None:
        assert self._writer
        self._writer.buffer.end_camera(camera)

    def close(self) -> None:
        """Flush the writer. Lost events raise `HistoryError` for a file, and are logged if live."""
        if not (self._writer and self.history):
            return
        self._set_history(None)
        loss_message = self._writer.close()
        self._set_history(None)  # the writer's last attempt may have opened the store
        if self._writer.error:
            raise self._writer.error
        if loss_message and any(builder.timing != "live" for builder in self._builders.values()):
            raise HistoryError(loss_message)
        if loss_message:
            log.error("%s", loss_message)

    def _open_store(self, directory: Path | None, cameras: Iterable[str] = ()) -> Store:
        """Open the store and its reader, and lock `cameras`."""
        store = Store(directory)
        try:
            for camera in cameras:
                if not store.lock_camera(camera, timeout_s=LOCK_TIMEOUT_S):
                    raise HistoryError(
                        f"another run is writing the history of {camera} in {directory}"
                    )
            self._set_history(History.open(directory) if directory else History(store.database))
        except BaseException as error:
            store.close()
            if isinstance(error, OSError | sqlite3.Error):
                raise translate_error(error, str(directory), directory) from error
            raise
        return store

    def _set_history(self, history: History | None) -> None:
        """Replace the reader. One in memory shares the writer's connection, which stays open."""
        if history:
            self._totals = history.get_camera_totals()
            self.previous_cycles = {
                camera: totals.cycles for camera, totals in self._totals.items()
            }
        previous_history, self.history = self.history, history
        if previous_history and self._settings.store:
            previous_history.close()

    def _handle_status(self, message: Message) -> None:
        """Record a live camera's outages."""
        assert self._writer
        camera, header = message.camera, message.header
        if not (header.get("live") and self._settings.get_camera(camera).events):
            return
        state, buffer = header["state"], self._writer.buffer
        if outage := self._outages.update_state(camera, state, header["frames"], time.time()):
            buffer.add_outage(outage)
            if state == "ended":  # this status follows `end`, and its write takes the lock again
                buffer.end_camera(camera)

    def _get_builder(self, message: Message) -> RecordBuilder:
        camera = message.camera
        if camera not in self._builders:
            totals = self._totals.get(camera, CameraTotals())
            self._builders[camera] = RecordBuilder(
                camera,
                "live" if message.live else self._timings.get(camera, "pushed"),
                stored_until_s=totals.seen_s,
                cycles=self.saved.get(camera, 0.0),
                monotonic_end_s=totals.monotonic_end_s,
            )
            self._builders[camera].rhythm_enabled = self._settings.get_camera(camera).rhythm
        builder = self._builders[camera]
        # The settings classify a URL with a video file's suffix as a file, even if it is live.
        builder.timing = "live" if message.live else self._timings.get(camera, builder.timing)
        return builder
