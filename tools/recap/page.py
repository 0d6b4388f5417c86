"""Renders a recap as one self-contained HTML file with no script."""

from base64 import b64encode
from collections.abc import Iterator
from html import escape
from importlib.resources import files

import numpy as np

from . import formatting
from .report import CameraReport, RecapQuery
from .timeline import Lane, Timeline, build_timeline

IMAGE_WIDTH = 960
MAX_LARGE_MOMENT_COUNT = 3
CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def render_page(query: RecapQuery, reports: list[CameraReport]) -> str:
    title, heading = escape(query.title), escape(formatting.format_heading(query))
    style = (files(__package__) / "page.css").read_text(encoding="utf-8")
    parts = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_SECURITY_POLICY}">',
        f"<title>{title}, {heading}</title><style>\n{style}</style>",
        f"<header><h1>{title}</h1><p>{heading}</p></header>",
    ]
    for index, report in enumerate(reports):
        parts += ["<section>", *_render_section(query, report, f"moment-{index}"), "</section>"]
    return "\n".join([*parts, "</html>\n"])


def _render_section(query: RecapQuery, report: CameraReport, anchor: str) -> Iterator[str]:
    if not query.is_video and not query.filter.camera:
        yield f"<h2>{escape(report.camera)}</h2>"
    yield '<ul class="totals">'
    for value, name in formatting.format_totals(query, report):
        yield f"<li><b>{value}</b> <small>{name}</small></li>"
    yield "</ul>"
    yield from _render_timeline(build_timeline(query, report), anchor)

    stops, remainder = formatting.select_longest_stops(report)
    if stops:
        yield '<h3>Stops</h3><ul class="stops">'
        for times, duration in (formatting.format_stop(query, stop) for stop in stops):
            yield f"<li><span>{times}</span> <b>{duration}</b></li>"
        yield f"</ul><small>{remainder}</small>"
    if report.moments:
        min_width = 360 if len(report.moments) <= MAX_LARGE_MOMENT_COUNT else 260
        yield f'<h3>Strongest moments</h3><div class="moments" style="--min-width:{min_width}px">'
        yield from _render_moments(query, report, anchor)
        yield "</div>"


def _render_timeline(timeline: Timeline, anchor: str) -> Iterator[str]:
    for lane in timeline.lanes:
        legend = [
            ("unobserved", "unobserved", timeline.unobserved),
            ("stop", "stopped", lane.stops),
        ]
        yield f'<div class="lane"><small>{lane.title}</small>'
        for kind, name, bands in legend[lane is not timeline.lanes[0] :]:
            if len(bands):
                yield f'<small class="key"><i class="{kind}"></i>{name}</small>'
        if lane is timeline.lanes[-1] and timeline.markers:
            yield from _render_markers(timeline.markers, anchor)
        yield f"<div>{_render_bars(lane)}"
        for kind, _, bands in reversed(legend):
            for start, end in bands:
                yield f'<i class="{kind}" style="left:{start:.3%};width:{end - start:.3%}"></i>'
        yield "</div></div>"
    ticks = (
        f'<small style="left:{position:.2%}">{text}</small>' for position, text in timeline.ticks
    )
    yield f'<div class="ticks">{"".join(ticks)}</div>'


def _render_bars(lane: Lane) -> str:
    bars, background_bars = (
        "".join(
            f"M{x + gap:g} 1v-{heights[x]:.3f}h{1 - 2 * gap:g}V1z" for x in np.flatnonzero(heights)
        )
        for heights, gap in ((lane.bars, 0.08), (lane.background_bars, 0))
    )
    return (
        f'<svg viewBox="0 0 {len(lane.bars)} 1" preserveAspectRatio="none" role="img" '
        f'aria-label="{lane.title}" class="{lane.kind}">'
        f'<path class="background" d="{background_bars}"/><path d="{bars}"/></svg>'
    )


def _render_markers(markers: list[tuple[float, float]], anchor: str) -> Iterator[str]:
    lines = (
        f'<line x1="{label_x:.2%}" x2="{event_x:.2%}" y2="100%"/>' for event_x, label_x in markers
    )
    yield f'<nav class="markers"><svg aria-hidden="true">{"".join(lines)}</svg>'
    for number, (_, position) in enumerate(markers, 1):
        style = f"left:{position:.2%}"
        yield f'<a class="number" href="#{anchor}-{number}" style="{style}">{number}</a>'
    yield "</nav>"


def _render_moments(query: RecapQuery, report: CameraReport, anchor: str) -> Iterator[str]:
    for number, event in enumerate(report.moments, 1):
        time = formatting.format_time(query, event.start_s)
        yield f'<figure id="{anchor}-{number}">'
        if jpeg := query.history.thumbnail(event.id, width=IMAGE_WIDTH):
            data_url = f"data:image/jpeg;base64,{b64encode(jpeg).decode()}"
            yield f'<img tabindex="0" alt="What moved at {time}" src="{data_url}">'
        yield f'<figcaption><span class="number">{number}</span><b>{time}</b>'
        yield f"<small>{escape(formatting.format_caption(event))}</small></figcaption></figure>"
