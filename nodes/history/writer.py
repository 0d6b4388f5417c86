"""The write-behind buffer and the thread that flushes it, so that no node blocks on the disk."""

import atexit
import logging
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flowprofile.nodes.core.concurrency import WakeupEvent
from flowprofile.nodes.core.filesystem import check_free_space
from flowprofile.stream.errors import FlowprofileError

from .database import describe_shortage
from .records import Outage, Span, StoredEvent
from .store import Store

MAX_JPEG_BYTES = 64_000_000
MAX_RECORDS = 100_000

log = logging.getLogger(__name__)
SAVE_INTERVAL_S = 2.0  # events are saved at once, and counts at this interval
RETENTION_INTERVAL_S = 10.0
EXIT_TIMEOUT_S = 10.0  # at process exit, since a stopped run waits only briefly for its nodes
RETRYABLE_ERRORS = (OSError, sqlite3.Error, FlowprofileError)


@dataclass
class WriteBatch:
    """Unsaved records by primary key, so that a newer state of a record replaces the older one."""

    events: dict[str, StoredEvent] = field(default_factory=dict)
    jpegs: dict[str, tuple[StoredEvent, bytes]] = field(default_factory=dict)
    clock_offsets_s: dict[str, float] = field(default_factory=dict)  # by event id
    spans: dict[tuple[str, float, float], Span] = field(default_factory=dict)
    outages: dict[tuple[str, float], Outage] = field(default_factory=dict)
    cycles: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    ended_cameras: set[str] = field(default_factory=set)

    @property
    def cameras(self) -> set[str]:
        image_cameras = (event.camera for event, _ in self.jpegs.values())
        event_cameras = (event.camera for event in self.events.values())
        return {
            *event_cameras,
            *image_cameras,
            *self.cycles,
            *(camera for camera, _ in self.outages),
        }

    def drop_camera(self, camera: str) -> None:
        """Discard all records of `camera`."""
        self.events = {key: event for key, event in self.events.items() if event.camera != camera}
        self.jpegs = {key: pair for key, pair in self.jpegs.items() if pair[0].camera != camera}
        self.spans = {key: span for key, span in self.spans.items() if span.camera != camera}
        self.outages = {key: outage for key, outage in self.outages.items() if key[0] != camera}
        self.cycles.pop(camera, None)


class WriteBuffer:
    """A bounded, thread-safe `WriteBatch`. On overflow it evicts the oldest records.

    Attributes:
        lost_event_count: the evicted events and images.
        lost_interval_count: the evicted spans and outages.
    """

    def __init__(self) -> None:
        self.lost_event_count = self.lost_interval_count = 0
        self._batch = WriteBatch()
        self._jpeg_bytes = 0
        self._lock = threading.Lock()

    def add_event(self, event: StoredEvent, clock_offset_s: float, jpeg: bytes | None) -> None:
        with self._lock:
            self._batch.events[event.id] = event
            self._batch.clock_offsets_s[event.id] = clock_offset_s
            if jpeg:
                self._batch.jpegs[event.id] = event, jpeg
                self._jpeg_bytes += len(jpeg)
            self._evict_oldest()

    def add_span(self, span: Span, new_cycles: float) -> None:
        with self._lock:
            self._batch.spans[span.camera, span.start_s, span.start_offset_s] = span
            self._batch.cycles[span.camera] += new_cycles
            self._batch.ended_cameras.discard(span.camera)
            self._evict_oldest()

    def add_outage(self, outage: Outage) -> None:
        with self._lock:
            self._batch.outages[outage.camera, outage.start_s] = outage
            self._evict_oldest()

    def end_camera(self, camera: str) -> None:
        """Request that the camera be unlocked once its records are saved."""
        with self._lock:
            self._batch.ended_cameras.add(camera)

    def take_batch(self) -> WriteBatch:
        with self._lock:
            batch, self._batch, self._jpeg_bytes = self._batch, WriteBatch(), 0
            return batch

    def requeue(self, batch: WriteBatch) -> None:
        """Merge a batch that could not be written in front of the records added since."""
        with self._lock:
            newer_batch, self._batch = self._batch, batch
            self._jpeg_bytes += sum(len(jpeg) for _, jpeg in batch.jpegs.values())
            batch.events |= newer_batch.events
            batch.jpegs |= newer_batch.jpegs
            batch.clock_offsets_s |= newer_batch.clock_offsets_s
            batch.spans |= newer_batch.spans
            batch.outages |= newer_batch.outages
            batch.ended_cameras = (
                batch.ended_cameras - newer_batch.cameras
            ) | newer_batch.ended_cameras
            for camera, cycles in newer_batch.cycles.items():
                batch.cycles[camera] += cycles
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        batch = self._batch
        while self._jpeg_bytes > MAX_JPEG_BYTES:
            self._jpeg_bytes -= len(_pop_oldest(batch.jpegs)[1])
            self.lost_event_count += 1
        while len(batch.events) > MAX_RECORDS:
            del batch.clock_offsets_s[_pop_oldest(batch.events).id]
            self.lost_event_count += 1
        for intervals in (batch.spans, batch.outages):
            while len(intervals) > MAX_RECORDS:
                _pop_oldest(intervals)
                self.lost_interval_count += 1


def _pop_oldest(records: dict[Any, Any]) -> Any:
    return records.pop(next(iter(records)))


class HistoryWriter:
    """Flushes `buffer` to a store on its own thread, retries failures, and closes the store.

    Args:
        store: None if it could not be opened yet. `open_store` is then retried, on this thread.
        warn: `Node.warn`.

    Attributes:
        revision: increases whenever the stored events change.
        error: the exception that terminated the thread, if any.
    """

    def __init__(
        self,
        directory: Path | None,
        store: Store | None,
        open_store: Callable[[], Store],
        warn: Callable[[str | None, str | None], bool],
    ) -> None:
        self.buffer = WriteBuffer()
        self.wakeup = WakeupEvent()
        self.revision = 0
        self.error: Exception | None = None
        self._directory = directory
        self._store = store
        self._open_store = open_store
        self._warn = warn
        self._pending_limits: list[tuple[float | None, float | None]] = []
        self._next_retention_s = 0.0
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="history writer", daemon=True)

    def start(self) -> None:
        atexit.register(self._join_at_exit)
        self._thread.start()

    def set_limits(self, max_days: float | None, max_bytes: float | None) -> None:
        self._pending_limits.append((max_days, max_bytes))
        self.wakeup.set()

    def close(self) -> str | None:
        """Flush and stop. Return a description of the records lost in this run, or None."""
        self._is_closing = True
        self.wakeup.set()
        self._thread.join()
        atexit.unregister(self._join_at_exit)
        unsaved = self.buffer.take_batch()
        if lost_count := self.buffer.lost_event_count + len(
            unsaved.events.keys() | unsaved.jpegs.keys()
        ):
            return f"{lost_count} of the events could not be stored whole"
        return "the last counts could not be stored" if unsaved.spans else None

    def _join_at_exit(self) -> None:
        self._thread.join(EXIT_TIMEOUT_S)

    def _run(self) -> None:
        try:
            while True:
                is_closing = self._is_closing  # read first, so that no record is missed
                has_more_work = self._run_iteration(is_last=is_closing)
                if is_closing and not has_more_work:
                    break
                if not has_more_work:
                    self.wakeup.wait(SAVE_INTERVAL_S)
        except Exception as error:
            self.error = error
        finally:
            if self._store:
                self._store.close()

    def _run_iteration(self, *, is_last: bool) -> bool:
        """Run each operation, even if an earlier one fails. Return True if more work is ready."""
        warnings, has_more_work = [], False
        for operation in (self._flush_buffer, Store.write_pending_images, self._apply_retention):
            if is_last:
                self._next_retention_s = 0.0
            try:
                self._store = self._store or self._open_store()
                has_more_work |= operation(self._store)
            except RETRYABLE_ERRORS as error:
                warnings.append(
                    f"the history is not being saved in full: {self._describe_error(error)}"
                )
                if not self._store:
                    break
        self._set_warning(None, warnings[0] if warnings else None)
        return has_more_work and not (is_last and warnings)

    def _describe_error(self, error: Exception) -> str:
        text = getattr(error, "strerror", None) or str(error)
        shortage = describe_shortage(error, self._directory)
        return shortage if shortage and shortage not in text else text

    def _flush_buffer(self, store: Store) -> bool:
        batch = self.buffer.take_batch()
        try:
            self._write_batch(store, batch)
        except RETRYABLE_ERRORS:
            self.buffer.requeue(batch)
            raise
        return False

    def _write_batch(self, store: Store, batch: WriteBatch) -> None:
        """Save `batch`. Rows may use the disk's reserve, but images wait for free space."""
        space_error = None
        for camera in batch.cameras:
            if not (is_locked := store.lock_camera(camera)):
                batch.drop_camera(camera)
            self._set_warning(
                camera, None if is_locked else "another run is writing this camera's history"
            )
        try:
            if store.directory:
                check_free_space(
                    store.directory, sum(2 * len(jpeg) for _, jpeg in batch.jpegs.values())
                )
        except OSError as error:
            space_error = error
        jpegs = [] if space_error else list(batch.jpegs.values())
        if batch.events or jpegs or batch.spans or batch.outages:
            store.save(
                batch.events.values(),
                jpegs,
                batch.spans.values(),
                batch.cycles,
                batch.outages.values(),
                batch.clock_offsets_s,
            )
        if batch.events or jpegs:
            self.revision += 1
            self._next_retention_s = 0.0
        for records in (
            batch.events,
            batch.clock_offsets_s,
            batch.spans,
            batch.cycles,
            batch.outages,
        ):
            records.clear()
        while batch.ended_cameras:
            store.unlock_camera(batch.ended_cameras.pop())
        if space_error:
            raise space_error

    def _apply_retention(self, store: Store) -> bool:
        while self._pending_limits:
            store.set_limits(*self._pending_limits[0])
            del self._pending_limits[0]
            self._next_retention_s = 0.0
        if time.monotonic() < self._next_retention_s:
            return False
        self.revision += store.close_abandoned_events()
        if has_more_work := store.retention.delete_expired():
            self.revision += 1
        else:
            self._next_retention_s = time.monotonic() + RETENTION_INTERVAL_S
        return has_more_work

    def _set_warning(self, camera: str | None, warning: str | None) -> None:
        if not self._warn(camera, warning):
            return
        prefix = f"{camera}: " if camera else ""
        if warning:
            log.warning("%s%s", prefix, warning)
        else:
            log.info("%sthe history is being saved again", prefix)
