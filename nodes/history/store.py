"""The write side of a history, and the file locks that let several runs share its directory.

docs/history.md describes the tables. `stored_at_s` is on the clock of `RetentionPolicy.age_s`.
"""

import hashlib
import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from filelock import ReadWriteLock, Timeout

from flowprofile.nodes.core.filesystem import check_writable_directory

from . import images
from .database import FILE_NAME, Database, HistoryError, translate_error
from .records import Outage, Span, StoredEvent
from .retention import RetentionPolicy

OPEN_LOCK_NAME = "/opening"  # no camera can have this name
OPEN_TIMEOUT_S = 30.0
MAX_IMAGES_PER_BATCH = 16
# From `start_s` to `score`. The last field, `has_image`, is not a column.
_MUTABLE_FIELDS = StoredEvent._fields[4:-1]
_SAVE_EVENT = f"""
    INSERT INTO events ({", ".join(StoredEvent._fields[:-1])}, stored_at_s, clock_offset_s)
    VALUES ({", ".join("?" * len(StoredEvent._fields))}, ?)
    ON CONFLICT (id) DO UPDATE SET stored_at_s = excluded.stored_at_s,
        clock_offset_s = excluded.clock_offset_s,
        {", ".join(f"{name} = excluded.{name}" for name in _MUTABLE_FIELDS)}
"""
_SAVE_SPAN = f"""
    INSERT INTO spans ({", ".join(Span._fields)}, stored_at_s)
    VALUES ({", ".join("?" * len(Span._fields))}, ?) ON CONFLICT (camera, start_s, start_offset_s)
    DO UPDATE SET end_s = excluded.end_s, cycles = excluded.cycles, levels = excluded.levels,
        rhythm_observed = excluded.rhythm_observed, end_offset_s = excluded.end_offset_s
"""
_SAVE_OUTAGE = """
    INSERT INTO outages VALUES (?, ?, ?, ?) ON CONFLICT (camera, start_s)
    DO UPDATE SET end_s = excluded.end_s, stored_at_s = excluded.stored_at_s
"""
_ADD_CAMERA = "INSERT OR IGNORE INTO cameras VALUES (?, 0, ?)"
# An open event lasts until `cameras.seen_s`, so its start has to follow a step of the wall clock.
_REDATE_OPEN_EVENTS = """
    UPDATE events SET start_s = start_s - clock_offset_s + :offset_s, clock_offset_s = :offset_s
    WHERE camera = :camera AND end_s IS NULL AND abs(clock_offset_s - :offset_s) > 1
"""
_SAVE_CAMERA = """
    INSERT INTO cameras VALUES (?, ?, ?)
    ON CONFLICT (camera) DO UPDATE SET cycles = cycles + excluded.cycles, seen_s = excluded.seen_s
"""
_CLOSE_OPEN_EVENTS = """
    UPDATE events SET reason = 'interrupted',
        end_s = max(start_s, (SELECT seen_s FROM cameras WHERE camera = events.camera))
    WHERE camera = ? AND end_s IS NULL
"""


class FileLocks:
    """Named exclusive locks in `directory / "locks"`, which the OS releases however a run ends.

    `ReadWriteLock` is an exclusive SQLite transaction on an empty file. All versions of flowprofile
    lock the same files that way, so they exclude each other; `FileLock`'s `flock` would not. With
    no `directory` the store is in memory, and every acquisition succeeds.
    """

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._locks: dict[str, ReadWriteLock | None] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._locks

    def acquire(self, name: str, *, timeout_s: float = 0.0) -> bool:
        """Lock `name`. Return False if another run still holds it after `timeout_s`."""
        lock = None
        if self._directory:
            path = self._directory / "locks" / hashlib.sha256(name.encode()).hexdigest()[:16]
            with ExitStack() as cleanup:
                try:
                    lock = ReadWriteLock(path, is_singleton=False)
                    cleanup.callback(lock.close)
                    lock.acquire_write(timeout_s)
                except Timeout:
                    return False
                cleanup.pop_all()
        self._locks[name] = lock
        return True

    def release(self, name: str) -> None:
        """Unlock `name` if it is held. Any thread may call this."""
        if lock := self._locks.pop(name, None):
            lock.close()

    def close(self) -> None:
        for name in list(self._locks):
            self.release(name)


class Store:
    """Writes the history in `directory`, or one in memory. Use it from one thread at a time.

    An image is committed to the `unfiled` table with its event, and moved to a file later. So no
    crash leaves an event without its image, or a file that the database does not list.
    """

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory
        self._locks = FileLocks(directory)
        self._unrecovered_cameras: set[str] = set()  # locked, and may have stale open events
        with ExitStack() as cleanup:
            cleanup.callback(self._locks.close)
            if directory:
                self._lock_directory(directory)
            self.database = Database(directory)
            cleanup.callback(self.database.close)
            self.retention = RetentionPolicy(self.database)
            self._locks.release(OPEN_LOCK_NAME)
            cleanup.pop_all()

    def lock_camera(self, camera: str, *, timeout_s: float = 0.0) -> bool:
        """Become the only run that records `camera`. Return False if another run holds its lock."""
        if camera not in self._locks and self._locks.acquire(camera, timeout_s=timeout_s):
            self._unrecovered_cameras.add(camera)
        return camera in self._locks

    def unlock_camera(self, camera: str) -> None:
        self._unrecovered_cameras.discard(camera)
        self._locks.release(camera)

    def set_limits(self, max_days: float | None, max_bytes: float | None) -> None:
        """Store new retention limits. None leaves a limit unchanged."""
        update = "UPDATE store SET max_days = ifnull(?, max_days), max_bytes = ifnull(?, max_bytes)"
        with self.database.transaction() as connection:
            connection.execute(update, (max_days, max_bytes))

    def save(
        self,
        events: Iterable[StoredEvent] = (),
        jpegs: Iterable[tuple[StoredEvent, bytes]] = (),
        spans: Iterable[Span] = (),
        cycles: Mapping[str, float] | None = None,
        outages: Iterable[Outage] = (),
        clock_offsets_s: Mapping[str, float] | None = None,
    ) -> None:
        """Upsert the records in one transaction.

        It first closes the events that an earlier run left open, for each newly locked camera.

        Args:
            cycles: by camera, the increment of its total. It applies to the cameras of `spans`.
            clock_offsets_s: by event id, its Unix time minus its monotonic time.
        """
        age_s, last_spans = self.retention.age_s, {}
        with self.database.transaction() as connection:
            connection.executemany(
                _CLOSE_OPEN_EVENTS, [(camera,) for camera in self._unrecovered_cameras]
            )
            for event in events:
                offset_s = (clock_offsets_s or {}).get(event.id, 0.0)
                connection.execute(_SAVE_EVENT, (*event[:-1], age_s, offset_s))
                connection.execute(
                    "INSERT OR IGNORE INTO zones VALUES (?, ?)", (event.camera, event.zone)
                )
                connection.execute(_ADD_CAMERA, (event.camera, event.start_s))
            for event, jpeg in jpegs:
                update = "UPDATE events SET image = ? WHERE id = ? AND image IS NULL"
                if connection.execute(update, (images.get_image_name(event), event.id)).rowcount:
                    connection.execute("INSERT INTO unfiled VALUES (?, ?)", (event.id, jpeg))
            for span in spans:
                connection.execute(_SAVE_SPAN, (*span, age_s))
                last_spans[span.camera] = span
            for camera, span in last_spans.items():
                new_cycles = (cycles or {}).get(camera, 0)
                connection.execute(_SAVE_CAMERA, (camera, new_cycles, span.end_s))
                parameters = {"camera": camera, "offset_s": span.end_offset_s}
                connection.execute(_REDATE_OPEN_EVENTS, parameters)
            for outage in outages:
                connection.execute(_SAVE_OUTAGE, (*outage, age_s))
                connection.execute(_ADD_CAMERA, (outage.camera, 0))
        self._unrecovered_cameras.clear()

    def close_abandoned_events(self) -> bool:
        """Close the events that a killed run left open. Return True if there were any."""
        query = "SELECT DISTINCT camera FROM events INDEXED BY open_events WHERE end_s IS NULL"
        cameras = [camera for (camera,) in self.database.execute(query)]
        temporarily_locked = [
            camera for camera in cameras if camera not in self._locks and self.lock_camera(camera)
        ]
        try:
            if has_abandoned_events := bool(self._unrecovered_cameras.intersection(cameras)):
                self.save()
            return has_abandoned_events
        finally:
            for camera in temporarily_locked:
                self.unlock_camera(camera)

    def write_pending_images(self) -> bool:
        """Move one batch of images from the database to files. Return True if more may remain."""
        if not (self.directory and self.database.execute("SELECT 1 FROM unfiled LIMIT 1")):
            return False
        query = "SELECT id, image, jpeg FROM unfiled CROSS JOIN events USING (id) LIMIT ?"
        with self.database.transaction() as connection:
            pending_images = connection.execute(query, (MAX_IMAGES_PER_BATCH,)).fetchall()
            for event_id, name, jpeg in pending_images:
                images.write_image(self.directory, name, jpeg)
                size_bytes = len(jpeg)
                connection.execute("DELETE FROM unfiled WHERE id = ?", (event_id,))
                connection.execute(
                    "UPDATE events SET image_bytes = ? WHERE id = ?", (size_bytes, event_id)
                )
                connection.execute("UPDATE store SET image_bytes = image_bytes + ?", (size_bytes,))
        return len(pending_images) == MAX_IMAGES_PER_BATCH

    def close(self) -> None:
        self.database.close()
        self._locks.close()

    def _lock_directory(self, directory: Path) -> None:
        """Validate and create `directory`, and take the lock that serializes migrations."""
        check_writable_directory(directory)
        if (directory / FILE_NAME).exists():
            Database(directory, writable=False).close()  # reject it before modifying it
        try:
            directory.mkdir(parents=True, exist_ok=True)
            if not self._locks.acquire(OPEN_LOCK_NAME, timeout_s=OPEN_TIMEOUT_S):
                raise HistoryError(f"{directory}: another run is still opening this history")
        except (OSError, sqlite3.Error) as error:
            raise translate_error(error, directory, directory) from error
