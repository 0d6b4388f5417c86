"""The history's SQLite file: its schema migrations, a thread-safe connection, and its errors.

SQLite reports a lack of disk space or file descriptors as a generic error. `describe_shortage`
recovers the cause.
"""

import errno
import os
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from flowprofile.stream.errors import FlowprofileError, describe_descriptor_exhaustion

FILE_NAME = "history.sqlite3"
APPLICATION_ID = int.from_bytes(b"flpr")
BUSY_TIMEOUT_S = 10.0  # for another run's write transaction
LOCK_RETRY_INTERVAL_S = 0.02
WAL_PAGE_COUNT = 64  # the write-ahead log is synced and emptied at this size, about twice a minute

# Entry N migrates format N to N + 1. Append entries, and never change a released one.
MIGRATIONS = [
    """
    CREATE TABLE store (
        max_days REAL NOT NULL, max_bytes REAL NOT NULL, image_bytes INTEGER NOT NULL,
        age_s REAL NOT NULL, wall_s REAL);
    INSERT INTO store VALUES (90, 1e10, 0, 0, NULL);
    CREATE TABLE cameras (camera TEXT PRIMARY KEY, cycles REAL NOT NULL, seen_s REAL NOT NULL);
    CREATE TABLE zones (camera TEXT, zone TEXT, PRIMARY KEY (camera, zone));
    CREATE TABLE events (
        id TEXT NOT NULL UNIQUE, camera TEXT NOT NULL, zone TEXT NOT NULL, type TEXT NOT NULL,
        start_s REAL NOT NULL, end_s REAL, reason TEXT, strength REAL NOT NULL, cycles REAL,
        period_s REAL, label TEXT, score REAL, image TEXT, image_bytes INTEGER NOT NULL DEFAULT 0,
        stored_at_s REAL NOT NULL);
    CREATE INDEX events_by_time ON events (start_s, id, end_s, camera, zone, type, strength);
    CREATE INDEX events_by_age ON events (stored_at_s);
    CREATE INDEX open_events ON events (camera) WHERE end_s IS NULL;
    CREATE TABLE spans (
        camera TEXT NOT NULL, start_s REAL NOT NULL, end_s REAL NOT NULL, cycles REAL NOT NULL,
        levels BLOB NOT NULL, stored_at_s REAL NOT NULL, UNIQUE (camera, start_s));
    CREATE INDEX spans_by_age ON spans (stored_at_s);
    CREATE TABLE unfiled (id TEXT PRIMARY KEY, jpeg BLOB NOT NULL);
    CREATE TABLE trash (image TEXT NOT NULL, image_bytes INTEGER NOT NULL)
    """,
    """
    ALTER TABLE events ADD COLUMN clock_offset_s REAL NOT NULL DEFAULT 0;
    ALTER TABLE spans RENAME TO format_1_spans;
    CREATE TABLE spans (
        camera TEXT NOT NULL, start_s REAL NOT NULL, end_s REAL NOT NULL, cycles REAL NOT NULL,
        levels BLOB NOT NULL, stored_at_s REAL NOT NULL, rhythm_observed INTEGER DEFAULT 1,
        start_offset_s REAL NOT NULL DEFAULT 0, end_offset_s REAL NOT NULL DEFAULT 0,
        gap_cycles REAL NOT NULL DEFAULT 0, UNIQUE (camera, start_s, start_offset_s));
    INSERT INTO spans SELECT *, 1, 0, 0, 0 FROM format_1_spans;
    DROP TABLE format_1_spans;
    CREATE INDEX spans_by_age ON spans (stored_at_s);
    CREATE TABLE outages (
        camera TEXT NOT NULL, start_s REAL NOT NULL, end_s REAL NOT NULL, stored_at_s REAL NOT NULL,
        UNIQUE (camera, start_s));
    CREATE INDEX outages_by_age ON outages (stored_at_s)
    """,
]
FORMAT_VERSION = len(MIGRATIONS)

DISK_FULL = "the disk is full"
PROBE_BYTES = 65_536  # twice the WAL index, the largest allocation that opening a database makes
PROBE_DESCRIPTOR_COUNT = 4  # a failed open has released the database, its WAL and its index


class HistoryError(FlowprofileError):
    """A history that cannot be opened or read."""


class ShortageError(HistoryError):
    """A failure for lack of disk space or file descriptors, which a later attempt may not have."""


def translate_error(error: Exception, path: Path | str, directory: Path | None) -> HistoryError:
    """Convert an `OSError` or `sqlite3.Error` on `path` to an error that names its cause."""
    if shortage := describe_shortage(error, directory):
        return ShortageError(f"{path}: {shortage}")
    return HistoryError(f"{path}: {getattr(error, 'strerror', None) or error}")


class Database:
    """A connection that threads can share.

    Args:
        directory: holds `FILE_NAME`. None selects an in-memory database.
        writable: whether to create the database and migrate it to `FORMAT_VERSION`.
    """

    def __init__(self, directory: Path | None, *, writable: bool = True) -> None:
        self.directory = directory
        self._lock = threading.RLock()
        self._is_writer = writable
        with self._translate_errors():
            self._connection = _connect(_build_uri(directory, writable))
        try:
            with self._translate_errors():
                self.format_version = self._check_format()
                if writable:
                    self._configure_and_migrate()
        except BaseException:
            self.close()
            raise

    def execute(self, query: str, parameters: Any = ()) -> list[Any]:
        """Run one statement in autocommit mode, and return all its rows."""
        with self._lock, self._translate_errors():
            try:
                return self._connection.execute(query, parameters).fetchall()
            except sqlite3.OperationalError as error:
                if self._is_writer or not (
                    self.directory and describe_shortage(error, self.directory)
                ):
                    raise
            self._connection.close()  # releases its shared lock
            try:
                return _query_without_allocation(self.directory, query, parameters)
            finally:
                self._connection = _connect(_build_uri(self.directory, False))

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Open a write transaction, which excludes other threads and other runs."""
        with self._lock, self._connection as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _check_format(self) -> int:
        """Return the stored format version (0 for an empty file), or raise if it is unsupported."""
        [(application_id, version, table_count)] = self.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        )
        if application_id != APPLICATION_ID and (application_id or version or table_count):
            raise HistoryError(f"{self.directory}: its {FILE_NAME} belongs to another program")
        if version > FORMAT_VERSION:
            raise HistoryError(
                f"{self.directory} holds a history of format {version}, and this flowprofile reads "
                f"up to {FORMAT_VERSION}: upgrade flowprofile"
            )
        return version

    def _configure_and_migrate(self) -> None:
        if not self.format_version:
            self.execute("PRAGMA auto_vacuum = FULL")  # deleting rows shrinks the file
        self.execute("PRAGMA journal_mode = WAL")
        self.execute("PRAGMA synchronous = NORMAL")
        self.execute(f"PRAGMA wal_autocheckpoint = {WAL_PAGE_COUNT}")
        self.execute(f"PRAGMA journal_size_limit = {(WAL_PAGE_COUNT + 16) * 4096}")
        if self.format_version < FORMAT_VERSION:
            with self.transaction() as connection:
                for statement in ";".join(MIGRATIONS[self.format_version :]).split(";"):
                    connection.execute(statement)
                connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            self.format_version = FORMAT_VERSION

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            path = self.directory / FILE_NAME if self.directory else "the history"
            raise translate_error(error, path, self.directory) from error


def _connect(uri: str, timeout_s: float = BUSY_TIMEOUT_S) -> sqlite3.Connection:
    connection = sqlite3.connect(
        uri, timeout=timeout_s, isolation_level=None, check_same_thread=False, uri=True
    )
    connection.execute("PRAGMA temp_store = MEMORY")  # a sort must not need disk space
    return connection


def _query_without_allocation(directory: Path, query: str, parameters: Any) -> list[Any]:
    """Read a database, including its WAL, on a disk that has no space for the `-shm` file.

    In exclusive locking mode SQLite keeps the WAL index on the heap. The lock is held for this one
    query, so a run can open the database between two.
    """
    deadline_s = time.monotonic() + BUSY_TIMEOUT_S
    while True:
        has_wal = (directory / f"{FILE_NAME}-wal").exists()
        mode = "mode=rw" if has_wal else "immutable=1"
        # No busy timeout: two readers that each waited with a shared lock would deadlock.
        with closing(
            _connect(f"{(directory / FILE_NAME).absolute().as_uri()}?{mode}", 0)
        ) as reader:
            try:
                reader.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, True)
                reader.execute("PRAGMA locking_mode = EXCLUSIVE")
                return reader.execute(query, parameters).fetchall()
            except sqlite3.OperationalError as error:
                if get_primary_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline_s:
                    raise
        time.sleep(LOCK_RETRY_INTERVAL_S)


def _build_uri(directory: Path | None, writable: bool) -> str:
    if directory is None:
        return ":memory:"
    uri = (directory / FILE_NAME).absolute().as_uri()
    if writable:
        return uri
    # A reader without write access cannot create a WAL. It uses an existing one, or needs none.
    is_immutable = (
        not os.access(directory, os.W_OK) and not (directory / f"{FILE_NAME}-wal").exists()
    )
    return f"{uri}?{'immutable=1' if is_immutable else 'mode=rw'}"


def describe_shortage(error: BaseException, directory: Path | None) -> str | None:
    """Name the resource whose exhaustion caused `error` in `directory`, or return None."""
    if isinstance(error, OSError):
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return DISK_FULL
        return describe_descriptor_exhaustion(error)
    code = get_primary_code(error)
    if code == sqlite3.SQLITE_FULL:
        return DISK_FULL
    if directory and code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
        try:
            _probe_resources(directory)
        except OSError as probe_error:
            return describe_shortage(probe_error, directory)
    return None


def get_primary_code(error: BaseException) -> int:
    """SQLite's result code without its extended bits, or 0 for any other error."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _probe_resources(directory: Path) -> None:
    """Repeat the allocations of an open, to get the `errno` that `sqlite3` does not expose."""
    with ExitStack() as stack:
        for _ in range(PROBE_DESCRIPTOR_COUNT):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    with tempfile.TemporaryFile(dir=directory) as file:
        file.write(os.urandom(PROBE_BYTES))  # a compressing file system stores zeros in no space
