"""The read side of a history."""

import math
import os
from pathlib import Path
from typing import Any, Self

from flowprofile.stream.imaging.codecs import downscale_jpeg
from flowprofile.stream.paths import path_exists

from . import images
from .database import FILE_NAME, Database, HistoryError
from .records import CameraTotals, Filter, Outage, RhythmInterval, Span, StoredEvent

THUMBNAIL_WIDTH = 320
MAX_SPAN_DURATION_S = 600.0
ALL_EVENTS = Filter()

_FORMAT_1_SPAN_COLUMNS = ("camera", "start_s", "end_s", "cycles", "levels")
_EVENT_COLUMNS = ", ".join((*StoredEvent._fields[:-1], "image IS NOT NULL"))
# An open event lasts until its camera was last observed, also if its run was killed.
_EVENT_END = (
    "coalesce(end_s, (SELECT max(seen_s, start_s) FROM cameras WHERE camera = events.camera))"
)
# One for each field of `Filter`, in its order.
_FILTER_CONDITIONS = ("camera = ?", "zone = ?", "type = ?", f"{_EVENT_END} >= ?", "start_s < ?")


class History:
    """Queries a store, also while a run writes to it. All methods are thread-safe."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._execute = database.execute

    @classmethod
    def open(cls, directory: str | os.PathLike[str]) -> Self:
        """Open the history in `directory` for reading, or raise `HistoryError`."""
        if not path_exists(Path(directory, FILE_NAME)):
            raise HistoryError(f"{directory} holds no history: flowprofile run --store makes one")
        database = Database(Path(directory), writable=False)
        if not database.format_version:  # its first run was killed before the first migration
            database.close()
            database = Database(None)
        return cls(database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    def events(
        self,
        filter: Filter = ALL_EVENTS,
        *,
        limit: int = 50,
        before: tuple[float, str] | None = None,
        after: tuple[float, str] | None = None,
    ) -> list[StoredEvent]:
        """Return one page of events, newest first, or oldest first with `after`.

        `before` and `after` are keyset pagination cursors: the (start_s, id) of an event.
        """
        where, parameters = _build_where_clause(filter)
        for operator, cursor in (("<", before), (">", after)):
            if cursor:
                where, parameters = (
                    f"{where} AND (start_s, id) {operator} (?, ?)",
                    [*parameters, *cursor],
                )
        order = "start_s, id" if after else "start_s DESC, id DESC"
        return self._select_events(where, parameters, order, limit)

    def strongest(self, filter: Filter = ALL_EVENTS, *, limit: int = 12) -> list[StoredEvent]:
        """Return the events with the highest `strength`, in descending order."""
        return self._select_events(*_build_where_clause(filter), "strength DESC, start_s", limit)

    def get_intervals(self, filter: Filter = ALL_EVENTS) -> list[tuple[float, float]]:
        """Return each event's (start_s, end_s) in order. An open one ends when last observed."""
        where, parameters = _build_where_clause(filter)
        query = f"SELECT start_s, {_EVENT_END} FROM events INDEXED BY events_by_time WHERE {where}"
        return self._execute(f"{query} ORDER BY start_s", parameters)

    def counts(self, filter: Filter, *, bins: int = 96) -> list[int]:
        """Return a histogram of start times from `filter.since_s` to `filter.until_s`."""
        assert filter.since_s is not None and filter.until_s is not None
        where, parameters = _build_where_clause(filter._replace(since_s=None))
        rows = self._execute(
            "SELECT CAST((start_s - ?) / ? AS INTEGER) AS bin, count(*) FROM events "
            f"INDEXED BY events_by_time WHERE start_s >= ? AND {where} GROUP BY bin",
            [filter.since_s, (filter.until_s - filter.since_s) / bins, filter.since_s, *parameters],
        )
        counts = [0] * bins
        for bin_index, count in rows:
            counts[min(bin_index or 0, bins - 1)] += count
        return counts

    def spans(self, camera: str, since_s: float = 0.0, until_s: float = math.inf) -> list[Span]:
        """Return the spans of `camera` that overlap the time range, in order."""
        columns = Span._fields if self._database.format_version > 1 else _FORMAT_1_SPAN_COLUMNS
        rows = self._execute(
            f"SELECT {', '.join(columns)} FROM spans "
            "WHERE camera = ? AND start_s >= ? AND start_s <= ? AND end_s >= ? ORDER BY start_s",
            (camera, since_s - MAX_SPAN_DURATION_S, until_s, since_s),
        )
        return [Span(*row) for row in rows]

    def get_rhythm_intervals(
        self, camera: str, zone: str | None, since_s: float, until_s: float
    ) -> list[RhythmInterval]:
        """The rhythm events that overlap `since_s` to `until_s`, all in monotonic time."""
        where, parameters = _build_where_clause(Filter(camera, zone, "rhythm"))
        offset = "clock_offset_s" if self._database.format_version > 1 else "0"
        rows = self._execute(
            f"SELECT start_s - {offset} AS first_s, {_EVENT_END} - {offset} AS last_s, "
            "reason, period_s "
            f"FROM events INDEXED BY events_by_time WHERE {where} AND last_s >= ? AND first_s < ?",
            [*parameters, since_s, until_s],
        )
        return [*map(RhythmInterval._make, rows)]

    def get_outage_extents(self) -> list[Outage]:
        """For each camera with outages, the start of the first and the end of the last."""
        if self._database.format_version == 1:
            return []
        rows = self._execute(
            "SELECT camera, min(start_s), max(end_s) FROM outages WHERE end_s > start_s GROUP BY 1"
        )
        return [*map(Outage._make, rows)]

    def get_camera_totals(self) -> dict[str, CameraTotals]:
        """Where each camera's records end, for a run that continues them."""
        offset = "end_offset_s" if self._database.format_version > 1 else "0"
        rows = self._execute(
            "SELECT camera, cycles, seen_s, "
            f"(SELECT ifnull(max(end_s - {offset}), 0) FROM spans WHERE camera = cameras.camera) "
            "FROM cameras"
        )
        return {camera: CameraTotals(*totals) for camera, *totals in rows}

    def zones(self) -> dict[str, list[str]]:
        """Map each recorded camera to the zones in which it has had events."""
        zones: dict[str, list[str]] = {}
        query = "SELECT camera, zone FROM cameras LEFT JOIN zones USING (camera) ORDER BY 1, 2"
        for camera, zone in self._execute(query):
            zones.setdefault(camera, []).extend([zone] if zone else [])
        return zones

    def extent(self, camera: str | None = None) -> tuple[float, float] | None:
        """Return the first and last time at which `camera`, or any camera, was observed."""
        subquery = "SELECT {} FROM spans WHERE camera = cameras.camera ORDER BY start_s {} LIMIT 1"
        first_start, last_end = subquery.format("start_s", "ASC"), subquery.format("end_s", "DESC")
        [(first_s, last_s)] = self._execute(
            f"SELECT min(({first_start})), max(({last_end})) "
            "FROM cameras WHERE camera = coalesce(?, camera)",
            (camera,),
        )
        return None if first_s is None else (first_s, last_s)

    def cycles(self, camera: str) -> float:
        """Return a camera's cycle count over all runs. Retention does not reduce it."""
        return self._execute("SELECT total(cycles) FROM cameras WHERE camera = ?", (camera,))[0][0]

    def image(self, id: str) -> bytes | None:
        """Return an event's image as JPEG data, or None."""
        query = "SELECT image, jpeg FROM events LEFT JOIN unfiled USING (id) WHERE id = ?"
        [(name, jpeg)] = self._execute(query, (_replace_surrogates(id),)) or [(None, None)]
        if jpeg or not (name and self._database.directory):
            return jpeg
        try:
            return images.get_image_path(self._database.directory, name).read_bytes()
        except FileNotFoundError:
            return None

    def thumbnail(self, id: str, *, width: int = THUMBNAIL_WIDTH) -> bytes | None:
        """Return `image(id)`, downscaled to at most `width` pixels."""
        jpeg = self.image(id)
        return jpeg and downscale_jpeg(jpeg, width)

    def _select_events(
        self, where: str, parameters: list[Any], order: str, limit: int
    ) -> list[StoredEvent]:
        # The index covers every filter, so only the returned rows are read from the table.
        subquery = f"SELECT rowid FROM events INDEXED BY events_by_time WHERE {where}"
        rows = self._execute(
            f"SELECT {_EVENT_COLUMNS} FROM events "
            f"WHERE rowid IN ({subquery} ORDER BY {order} LIMIT ?) "
            f"ORDER BY {order}",
            [*parameters, max(limit, 0)],
        )
        return [StoredEvent._make((*row[:-1], bool(row[-1]))) for row in rows]


def _build_where_clause(filter: Filter) -> tuple[str, list[Any]]:
    conditions = {
        condition: value
        for condition, value in zip(_FILTER_CONDITIONS, filter, strict=True)
        if value is not None
    }
    parameters = [
        _replace_surrogates(value) if isinstance(value, str) else value
        for value in conditions.values()
    ]
    return " AND ".join(conditions) or "1", parameters


def _replace_surrogates(text: str) -> str:
    """A request can contain lone surrogates, which SQLite rejects and no valid name has."""
    return text.encode(errors="replace").decode()
