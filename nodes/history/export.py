"""Exports events as CSV, with local times that are unambiguous and cells that are inert."""

import csv
import io
import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime

from . import images
from .reader import ALL_EVENTS, History
from .records import Filter, StoredEvent

_COMMON_COLUMNS = "id,camera,zone,type,duration_s,reason,strength,cycles,period_s,label,score"
CSV_HEADER = f"start_local,end_local,start_utc,end_utc,{_COMMON_COLUMNS},image"
VIDEO_CSV_HEADER = f"start_s,end_s,{_COMMON_COLUMNS}"
PAGE_SIZE = 2000

# Where a cell can begin, also for a spreadsheet that splits at semicolons or tabs.
_FORMULA_START = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@＝＋－＠])")
_MONTHS = "january february march april may june july august september october november december"
_MONTH = "|".join(f"{name}|{name[:3]}" for name in _MONTHS.split())
_CONVERTIBLE_VALUE = re.compile(
    rf"(?=.*\d)([\d\s.,:/%()$€£+e-]|[ap]m|{_MONTH})++|true|false", re.IGNORECASE
)


def generate_csv_chunks(
    history: History, filter: Filter = ALL_EVENTS, *, origin_s: float | None = None
) -> Iterator[bytes]:
    """Yield a CSV file in chunks, oldest event first, with the byte-order mark that Excel needs.

    With `origin_s`, times are offsets into a video that began at that Unix time.
    """
    yield f"\ufeff{CSV_HEADER if origin_s is None else VIDEO_CSV_HEADER}\r\n".encode()
    cursor = (-math.inf, "")
    while events := history.events(filter, limit=PAGE_SIZE, after=cursor):
        buffer = io.StringIO()
        rows = (
            _format_history_row(event) if origin_s is None else _format_video_row(event, origin_s)
            for event in events
        )
        csv.writer(buffer).writerows(rows)
        yield buffer.getvalue().encode()
        cursor = events[-1].start_s, events[-1].id


def escape_cell(text: str | None) -> str:
    """Insert an apostrophe wherever a spreadsheet would evaluate or convert `text`."""
    if not text:
        return ""
    return f"'{text}" if _CONVERTIBLE_VALUE.fullmatch(text) else _FORMULA_START.sub("'", text)


def _format_history_row(event: StoredEvent) -> list[object]:
    times = [
        None if time_s is None else datetime.fromtimestamp(time_s, UTC) for time_s in event[4:6]
    ]
    offset_format = "%:z" if needs_time_zone(event.start_s, event.end_s or event.start_s) else ""
    return [
        *(time and f"{time.astimezone():%Y-%m-%d %H:%M:%S{offset_format}}" for time in times),
        *(
            time and time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
            for time in times
        ),
        *_format_common_cells(event),
        escape_cell(images.get_image_name(event)) if event.has_image else None,
    ]


def _format_video_row(event: StoredEvent, origin_s: float) -> list[object]:
    return [
        *(time_s and round(time_s - origin_s, 3) for time_s in event[4:6]),
        *_format_common_cells(event),
    ]


def _format_common_cells(event: StoredEvent) -> list[object]:
    return [
        event.id,
        *map(escape_cell, (event.camera, event.zone, event.type)),
        event.end_s and round(event.end_s - event.start_s, 3),
        event.reason,
        *(value and round(value, 4) for value in (event.strength, event.cycles, event.period_s)),
        escape_cell(event.label),
        event.score and round(event.score, 4),
    ]


def needs_time_zone(*times_s: float) -> bool:
    """Whether these Unix times differ in UTC offset, or one is in an hour that occurs twice."""
    local_times = [datetime.fromtimestamp(time_s) for time_s in times_s]
    return len({local_time.astimezone().utcoffset() for local_time in local_times}) > 1 or any(
        local_time.replace(fold=0).timestamp() != local_time.replace(fold=1).timestamp()
        for local_time in local_times
    )
