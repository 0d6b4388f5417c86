"""Parses and formats times: local times, durations, and offsets into a video."""

import re
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from itertools import pairwise

from flowprofile.nodes.history.export import needs_time_zone
from flowprofile.nodes.history.records import MAX_TIMESTAMP_S
from flowprofile.stream.errors import InputError
from flowprofile.stream.timing import parse_seconds

MINUTE_S = 60
HOUR_S = 3600
DAY_S = 86_400
DURATION_UNITS = ("s", "m", "min", "h", "d", "w")
DAYS_AGO = {"today": 0, "yesterday": 1}
TICK_STEPS_S = (
    *(1, 2, 5, 10, 15, 30),
    *(MINUTE_S * count for count in (1, 2, 5, 10, 15, 30)),
    *(HOUR_S * count for count in (1, 2, 3, 6, 12)),
    *(DAY_S * count for count in (1, 2, 7, 14, 30, 90, 365)),
)
MAX_TICK_COUNT = 9

_DAY_AND_TIME = re.compile(r"(today|yesterday)? ?(\d\d:\d\d(?::\d\d)?)?")


def parse_time(text: str, flag: str, now_s: float, *, after_s: float | None = None) -> float:
    """Convert the value of the option `flag` to Unix time.

    A time of day with no date is the first one after `after_s`, or else the last one before
    `now_s`.
    """
    normalized = re.sub(r"(^| )(\d:)", r"\g<1>0\2", " ".join(text.lower().split()))
    now = datetime.fromtimestamp(now_s)
    if (ago_s := parse_seconds(normalized.removesuffix(" ago"), DURATION_UNITS)) is not None:
        return max(now_s - ago_s, 0.0)
    with suppress(ValueError, OverflowError):
        if normalized and (parts := _DAY_AND_TIME.fullmatch(normalized)):
            time_of_day = time.fromisoformat(parts[2] or "00:00")
            if parts[1]:
                day = now.date() - timedelta(DAYS_AGO[parts[1]])
                day += timedelta((parts[2] or "").startswith("24"))  # `time` reads it as 00:00
            elif after_s is None:
                day = now.date() - timedelta(time_of_day > now.time())
            else:
                after = datetime.fromtimestamp(after_s)
                day = after.date() + timedelta(time_of_day <= after.time())
            local_time = datetime.combine(day, time_of_day)
        else:
            local_time = datetime.fromisoformat(normalized.upper())
        return min(max(local_time.timestamp(), 0.0), MAX_TIMESTAMP_S)
    raise InputError(
        f"{flag} is a time such as '2030-01-02 06:00', 06:00, yesterday or 8h, not {text!r:.60}"
    )


def format_local_time(
    time_s: float, time_format: str = "%Y-%m-%d %H:%M:%S", *, with_zone: bool | None = None
) -> str:
    """Format a Unix time. By default the zone's name is added only to an ambiguous time."""
    if needs_time_zone(time_s) if with_zone is None else with_zone:
        time_format += " %Z"
    return datetime.fromtimestamp(time_s, UTC).astimezone().strftime(time_format)


def format_video_offset(offset_s: float) -> str:
    minutes, seconds = divmod(int(max(offset_s, 0) + 1e-3), MINUTE_S)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def format_duration(seconds: float) -> str:
    """Format `seconds` in its two largest units."""
    if seconds < 9.95:
        return f"{round(seconds, 1):g} s"
    units = (("d", DAY_S), ("h", HOUR_S), ("min", MINUTE_S), ("s", 1))
    for (name, size), (next_name, next_size) in pairwise(units):
        if round(seconds) >= size:
            major, minor = divmod(round(seconds / next_size), size // next_size)
            return f"{major} {name}" + (f" {minor} {next_name}" if minor else "")
    return f"{round(seconds)} s"


def compute_ticks(since_s: float, until_s: float, *, is_video: bool) -> list[tuple[float, str]]:
    """Return the (Unix time, label) of each axis tick, at round local times."""
    min_step_s = (until_s - since_s) / MAX_TICK_COUNT
    step_s = next(
        (step_s for step_s in TICK_STEPS_S if step_s > min_step_s),
        DAY_S * (min_step_s // DAY_S + 1),
    )
    if is_video:
        offsets_s = (step_s * index for index in range(int((until_s - since_s) // step_s) + 1))
        return [(since_s + offset_s, format_video_offset(offset_s)) for offset_s in offsets_s]
    # Counting in local time keeps the ticks round across a change to or from summer time.
    midnight = datetime.combine(datetime.fromtimestamp(since_s), time())
    first, last = (
        int((datetime.fromtimestamp(time_s) - midnight).total_seconds() // step_s)
        for time_s in (since_s, until_s)
    )
    time_format = "%H:%M:%S" if step_s < MINUTE_S else "%H:%M"
    labels = {}
    # Local time runs backwards at the end of summer time, so count from both ends.
    for count in {
        *range(first, first + MAX_TICK_COUNT + 1),
        *range(last - MAX_TICK_COUNT, last + 1),
    }:
        with suppress(OverflowError):
            local_time = midnight + timedelta(seconds=count * step_s)
            for fold in (0, 1) if step_s <= HOUR_S else (0,):
                time_s = local_time.replace(fold=fold).timestamp()
                if local_time.time() == time() and not fold:
                    labels[time_s] = f"{local_time.day} {local_time:%b}"
                elif since_s <= time_s <= until_s:
                    labels.setdefault(time_s, format_local_time(time_s, time_format))
    return sorted((time_s, text) for time_s, text in labels.items() if since_s <= time_s <= until_s)
