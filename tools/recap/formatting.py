"""Formats the text of a recap, for the terminal, the HTML page and the contact sheet.

Times are Unix seconds. A history shows them in local time, and a video as offsets from its start.
"Time zone" is always written out; a plain "zone" is a named region of the camera's image.
"""

from collections.abc import Iterator

from flowprofile.nodes.history.export import needs_time_zone
from flowprofile.nodes.history.record_builder import MIN_CLOCK_STEP_S
from flowprofile.nodes.history.records import StoredEvent
from flowprofile.stream.activity.polygons import DEFAULT_ZONE_NAME
from flowprofile.tools.console.formatting import inflect_noun

from .machine import Stop
from .report import CameraReport, RecapQuery
from .times import DAY_S, format_duration, format_local_time, format_video_offset

MAX_LISTED_STOPS = 20
MIN_RANGE_WITHOUT_SECONDS_S = 600  # the heading of a range this long omits the seconds
MIN_RANGE_WITH_YEAR_S = 300 * DAY_S  # dates in a range this long include the year


def format_heading(query: RecapQuery) -> str:
    """Return the query's range, as "2030-01-02 06:00 to 14:00 CET" or "5 min of video"."""
    since_s, until_s = query.since_s, query.until_s
    if query.is_video:
        return f"{format_duration(until_s - since_s)} of video"
    time_format = "%H:%M:%S" if until_s - since_s < MIN_RANGE_WITHOUT_SECONDS_S else "%H:%M"
    start_date, end_date = (
        format_local_time(time_s, "%Y-%m-%d ", with_zone=False) for time_s in (since_s, until_s)
    )
    start = start_date + format_local_time(
        since_s, time_format, with_zone=needs_time_zone(since_s, until_s)
    )
    end = ("" if start_date == end_date else end_date) + format_local_time(
        until_s, time_format, with_zone=True
    )
    zone = f", zone {query.filter.zone}" if query.filter.zone else ""
    return f"{start} to {end}{zone}"


def format_time(query: RecapQuery, time_s: float) -> str:
    """Return the time of day, with its date if the query's range is longer than a day."""
    return "".join(_format_date_and_time(query, time_s)[0])


def _format_date_and_time(query: RecapQuery, *times_s: float) -> list[tuple[str, str]]:
    """Return each time's (date, time of day). The date is empty, or ends in a space.

    All times name their time zone if the range includes a change of UTC offset.
    """
    if query.is_video:
        return [("", format_video_offset(time_s - query.since_s)) for time_s in times_s]
    range_s = query.until_s - min(query.since_s, *times_s)
    if range_s <= DAY_S:
        date_format = ""
    else:
        date_format = "%d %b " if range_s < MIN_RANGE_WITH_YEAR_S else "%Y-%m-%d "
    with_zone = needs_time_zone(query.since_s, query.until_s, *times_s)
    return [
        (
            format_local_time(time_s, date_format, with_zone=False),
            format_local_time(time_s, "%H:%M:%S", with_zone=with_zone),
        )
        for time_s in times_s
    ]


def format_totals(query: RecapQuery, report: CameraReport) -> list[tuple[str, str]]:
    """Return the totals that apply to this camera, as pairs such as ("1,200", "cycles").

    A machine is a camera with a sustained rhythm; only it has running time and stops.
    """
    totals = []
    if report.is_machine or (report.cycles >= 1 and not query.filter.zone):
        totals.append((f"{report.cycles:,.0f}", inflect_noun(round(report.cycles), "cycle")))
    if report.is_machine:
        stops = report.stops
        totals += [
            (format_duration(report.running_s), "running"),
            _format_count(len(stops), "stop"),
        ]
        if stops:
            totals.append((format_duration(sum(stop.observed_s for stop in stops)), "stopped"))
    if report.event_count or not report.is_machine:
        totals.append(_format_count(report.event_count, "event"))
    if report.event_count:
        totals.append((format_duration(report.active_s), "active"))
    if report.unobserved.total_s or not query.is_video:
        totals.append((format_duration(report.unobserved.total_s), "unobserved"))
    return totals


def format_caption(event: StoredEvent) -> str:
    """Return the event's label, duration, cycle count and zone, omitting those that it lacks."""
    parts = [event.label, format_duration((event.end_s or event.start_s) - event.start_s)]
    parts.append(f"{event.cycles:,.0f} cycles" if event.cycles else None)
    parts.append(None if event.zone == DEFAULT_ZONE_NAME else event.zone)
    return " · ".join(filter(None, parts))


def select_longest_stops(report: CameraReport) -> tuple[list[Stop], str]:
    """Return the stops to list, in order of time, and a note on the omitted ones."""
    longest = sorted(report.stops, key=lambda stop: -stop.observed_s)
    omitted_count = len(longest[MAX_LISTED_STOPS:])
    note = f"and {omitted_count:,} shorter" if omitted_count else ""
    return sorted(longest[:MAX_LISTED_STOPS]), note


def format_stop(query: RecapQuery, stop: Stop) -> tuple[str, str]:
    """Return the stop's time range and its observed duration.

    The range is in wall-clock time and the duration in monotonic time. So the range is the longer
    one if part of the stop was unobserved, and the shorter one if the wall clock stepped backward.
    """
    unobserved_s = stop.end_s - stop.start_s - stop.observed_s
    suffix = " observed" if unobserved_s >= 1 else ""
    (start_day, start), (end_day, end) = _format_date_and_time(query, stop.start_s, stop.end_s)
    has_clock_step = -unobserved_s > min(MIN_CLOCK_STEP_S, stop.observed_s)
    note = " (the clock was set back)" if has_clock_step else ""
    times = f"{start_day}{start} to {'' if end_day == start_day else end_day}{end}{note}"
    return times, format_duration(stop.observed_s) + suffix


def format_lines(query: RecapQuery, reports: list[CameraReport]) -> Iterator[str]:
    """Yield the terminal's lines: the heading, then each camera's totals and stops."""
    yield format_heading(query)
    for report in reports:
        yield f"{report.camera}: " + ", ".join(map(" ".join, format_totals(query, report)))
        stops, remainder = select_longest_stops(report)
        yield from ("  stopped {}, {}".format(*format_stop(query, stop)) for stop in stops)
        if remainder:
            yield f"  {remainder}"


def _format_count(count: int, noun: str) -> tuple[str, str]:
    return f"{count:,}", inflect_noun(count, noun)
