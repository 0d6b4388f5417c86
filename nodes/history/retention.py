"""Deletes the oldest records when a store exceeds its age or size limit."""

import sqlite3
import time

from . import images
from .database import WAL_PAGE_COUNT, Database

DAY_S = 86_400
MAX_DOWNTIME_FRACTION = 0.1  # of the age limit
MAX_ROWS_PER_BATCH = 1000  # bounds how long new events wait for the writer
WAL_BYTES = (WAL_PAGE_COUNT + 32) * 4096

# The last column estimates the bytes that deleting the row frees.
_SELECT_OLDEST = """
    SELECT stored_at_s, 'events', rowid, end_s,
        ifnull((SELECT length(jpeg) FROM unfiled WHERE id = events.id), image_bytes) + 300
    FROM events WHERE end_s IS NOT NULL AND stored_at_s < :before_s
    UNION ALL
    SELECT stored_at_s, 'spans', rowid, end_s, length(levels) + 100 FROM spans
    WHERE stored_at_s < :before_s
    UNION ALL
    SELECT stored_at_s, 'outages', rowid, end_s, 100 FROM outages WHERE stored_at_s < :before_s
    ORDER BY 1
"""


class RetentionPolicy:
    """Enforces the `max_days` and `max_bytes` in the `store` table.

    Age is measured on the store's own clock, which follows `time.monotonic` and so never steps.
    Only the downtime between two runs comes from the wall clock. That is indistinguishable from a
    wrong date, so it is capped at `MAX_DOWNTIME_FRACTION` of the age limit, and no date counts
    twice.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        [(max_days, age_s, wall_s)] = database.execute("SELECT max_days, age_s, wall_s FROM store")
        downtime_s = 0 if wall_s is None else max(time.time() - wall_s, 0)
        age_s += min(downtime_s, MAX_DOWNTIME_FRACTION * max_days * DAY_S)
        self._clock_origin_s = time.monotonic() - age_s

    @property
    def age_s(self) -> float:
        """The current time on the store's clock."""
        return time.monotonic() - self._clock_origin_s

    def _save_clock(self, connection: sqlite3.Connection) -> None:
        """Persist both clocks for the next run."""
        update = "UPDATE store SET age_s = max(age_s, ?), wall_s = max(ifnull(wall_s, 0), ?)"
        connection.execute(update, (self.age_s, time.time()))

    def delete_expired(self) -> bool:
        """Delete one batch of expired rows and their images. Return True if more may remain."""
        with self._database.transaction() as connection:
            self._save_clock(connection)
            expired_rows = self._select_expired(connection)
            for table, rowid in expired_rows:
                if table == "events":
                    _discard_image(connection, rowid)
                connection.execute(f"DELETE FROM {table} WHERE rowid = ?", (rowid,))
        # Files go after the commit, or a crash could leave an event without its image.
        if (directory := self._database.directory) and self._database.execute(
            "SELECT 1 FROM trash LIMIT 1"
        ):
            with self._database.transaction() as connection:
                for name, size_bytes in connection.execute("SELECT * FROM trash").fetchall():
                    images.delete_image(directory, name, size_bytes)
                connection.execute("DELETE FROM trash")
        return bool(expired_rows)

    def _select_expired(self, connection: sqlite3.Connection) -> list[tuple[str, int]]:
        """Return the (table, rowid) of the oldest rows that exceed either limit."""
        max_age_s, excess_bytes = connection.execute(
            f"SELECT max_days * {DAY_S}, image_bytes + page_count * page_size + {WAL_BYTES} "
            "- max_bytes FROM store, pragma_page_count, pragma_page_size"
        ).fetchone()
        cutoff_s, now_s = self.age_s - max_age_s, time.time()
        expired_rows: list[tuple[str, int]] = []
        cursor = connection.execute(
            _SELECT_OLDEST, {"before_s": 1e300 if excess_bytes > 0 else cutoff_s}
        )
        for stored_at_s, table, rowid, end_s, size_bytes in cursor:
            if len(expired_rows) == MAX_ROWS_PER_BATCH or (
                excess_bytes <= 0 and stored_at_s >= cutoff_s
            ):
                break
            # A row expires by age only if the wall clock agrees with the store's clock.
            if excess_bytes > 0 or abs(now_s - end_s) > max_age_s:
                expired_rows.append((table, rowid))
                excess_bytes -= size_bytes
        cursor.close()
        return expired_rows


def _discard_image(connection: sqlite3.Connection, rowid: int) -> None:
    """Move an event's image to the `trash` table, which lists the files to delete."""
    query = "SELECT id, image, image_bytes FROM events WHERE rowid = ?"
    event_id, name, size_bytes = connection.execute(query, (rowid,)).fetchone()
    connection.execute("DELETE FROM unfiled WHERE id = ?", (event_id,))
    if size_bytes:
        connection.execute("INSERT INTO trash VALUES (?, ?)", (name, size_bytes))
        connection.execute("UPDATE store SET image_bytes = image_bytes - ?", (size_bytes,))
