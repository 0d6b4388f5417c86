"""Renders a recap as one contact sheet. Coordinates are pixels from its top left corner."""

import io
import warnings
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.image import imread

from flowprofile.stream.errors import InputError

from . import formatting
from .report import CameraReport, RecapQuery
from .timeline import Timeline, build_timeline

TEXT_COLOR = "#263042"
MUTED_COLOR = "#5f6b7d"
LINE_COLOR = "#dde1e8"
STOP_COLOR = "#e84e3e"
UNOBSERVED_COLOR = "#aab2bf"
BAR_COLORS = {"activity": "#169696", "rate": "#4a74c9"}
WIDTH_PX = 1600
MARGIN_PX = 48
GAP_PX = 16
LANE_HEIGHT_PX = 84
CONTENT_WIDTH_PX = WIDTH_PX - 2 * MARGIN_PX
MAX_HEIGHT_PX = 16_000


def render_sheet(query: RecapQuery, reports: list[CameraReport], image_format: str) -> bytes:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # drawn as a box
        sheet = _ContactSheet(query)
        for report in reports:
            sheet.add_report(report)
        return sheet.encode_image(image_format)


class _ContactSheet:
    """A figure that is laid out from top to bottom. `_y` is the top of the unused space."""

    def __init__(self, query: RecapQuery) -> None:
        self._query = query
        self._figure = Figure(dpi=100)
        self._axes: Any = self._figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[])
        self._draw_text(MARGIN_PX, 66, query.title, 24, weight="bold", max_width=CONTENT_WIDTH_PX)
        self._draw_text(
            MARGIN_PX,
            98,
            formatting.format_heading(query),
            14,
            MUTED_COLOR,
            max_width=CONTENT_WIDTH_PX,
        )
        self._y = 122.0

    def add_report(self, report: CameraReport) -> None:
        query = self._query
        self._draw_box(MARGIN_PX, self._y, CONTENT_WIDTH_PX, 1, color=LINE_COLOR)
        if not query.is_video and not query.filter.camera:
            self._y += 42
            self._draw_text(
                MARGIN_PX, self._y, report.camera, 17, weight="bold", max_width=CONTENT_WIDTH_PX
            )
        for index, (value, name) in enumerate(formatting.format_totals(query, report)):
            self._draw_text(MARGIN_PX + 210 * index, self._y + 46, value, 19, weight="bold")
            self._draw_text(MARGIN_PX + 210 * index, self._y + 68, name, 11, MUTED_COLOR)
        self._y += 84
        self._draw_timeline(build_timeline(query, report))
        self._draw_stops(report)
        self._draw_moments(report)
        self._y += 14
        if self._y > MAX_HEIGHT_PX:
            raise InputError(
                f"the contact sheet would be over {MAX_HEIGHT_PX:,} pixels high: "
                "add --camera, or lower --moments"
            )

    def encode_image(self, image_format: str) -> bytes:
        height = round(self._y) + GAP_PX
        self._figure.set_size_inches(WIDTH_PX / 100, height / 100)
        self._axes.set(xlim=(0, WIDTH_PX), ylim=(height, 0))
        file = io.BytesIO()
        self._figure.savefig(file, format=image_format, pil_kwargs={"quality": 92})
        return file.getvalue()

    def _draw_timeline(self, timeline: Timeline) -> None:
        hatched_style: dict[str, object] = {
            "facecolor": "white",
            "edgecolor": UNOBSERVED_COLOR,
            "hatch": "////",
        }
        for lane in timeline.lanes:
            self._draw_text(MARGIN_PX, self._y + 22, lane.title, 11, MUTED_COLOR)
            legend = [("stopped", lane.stops, {"color": STOP_COLOR, "alpha": 0.35})]
            legend.append(("unobserved", timeline.unobserved, hatched_style))
            legend = [entry for entry in legend if len(entry[1])]
            for index, (name, _, style) in enumerate(legend if lane is timeline.lanes[0] else []):
                x = WIDTH_PX - MARGIN_PX - 112 * (len(legend) - index)
                self._draw_box(x, self._y + 10, 16, 13, **style)
                self._draw_text(x + 22, self._y + 22, name, 11, MUTED_COLOR)
            self._y += 30
            if lane is timeline.lanes[-1] and timeline.markers:
                self._draw_markers(timeline.markers)
            top, step = self._y, CONTENT_WIDTH_PX / len(lane.bars)
            self._y += LANE_HEIGHT_PX
            edges, color = MARGIN_PX + step * np.arange(len(lane.bars) + 1), BAR_COLORS[lane.kind]
            background_tops = self._y - LANE_HEIGHT_PX * lane.background_bars
            self._axes.stairs(
                background_tops, edges, baseline=self._y, fill=True, color=color, alpha=0.2
            )
            bars = (edges[:-1] + step / 2, -LANE_HEIGHT_PX * lane.bars, step - 1, self._y)
            self._axes.bar(*bars, color=color, snap=False)
            for _, bands, style in legend:
                x_ranges = [
                    (MARGIN_PX + CONTENT_WIDTH_PX * start, CONTENT_WIDTH_PX * (end - start))
                    for start, end in bands
                ]
                self._axes.broken_barh(x_ranges, (top, LANE_HEIGHT_PX), lw=0, snap=False, **style)
            self._draw_box(MARGIN_PX, self._y, CONTENT_WIDTH_PX, 1, color=MUTED_COLOR)
        for fraction, text in timeline.ticks:
            self._draw_box(
                MARGIN_PX + CONTENT_WIDTH_PX * fraction, self._y, 1, 6, color=MUTED_COLOR
            )
            self._draw_text(
                MARGIN_PX + CONTENT_WIDTH_PX * fraction,
                self._y + 23,
                text,
                11,
                MUTED_COLOR,
                ha="center",
            )
        self._y += 44

    def _draw_markers(self, markers: list[tuple[float, float]]) -> None:
        for number, (event_x, label_x) in enumerate(
            MARGIN_PX + CONTENT_WIDTH_PX * np.array(markers), 1
        ):
            self._axes.plot(
                (label_x, event_x), (self._y + 22, self._y + 36), color=MUTED_COLOR, lw=0.8
            )
            self._draw_number(label_x, self._y + 12, number)
        self._y += 36

    def _draw_stops(self, report: CameraReport) -> None:
        stops, remainder = formatting.select_longest_stops(report)
        texts = [formatting.format_stop(self._query, stop) for stop in stops]
        texts = [(f"Stopped {times}", duration) for times, duration in texts]
        if remainder:
            texts.append((remainder, ""))
        row_count, width = -(-len(texts) // 2), (CONTENT_WIDTH_PX - 80) / 2
        for index, (times, duration) in enumerate(texts):
            x, y = (
                MARGIN_PX + (width + 80) * (index // row_count),
                self._y + 28 * (index % row_count),
            )
            self._draw_text(x, y + 16, times, 11)
            self._draw_text(x + width, y + 16, duration, 11, weight="bold", ha="right")
            self._draw_box(x, y + 24, width, 1, color=LINE_COLOR)
        self._y += 28 * row_count + GAP_PX * bool(row_count)

    def _draw_moments(self, report: CameraReport) -> None:
        column_count = 3 if len(report.moments) in (1, 2, 3, 5, 6, 9) else 4
        width = (CONTENT_WIDTH_PX + GAP_PX) / column_count - GAP_PX
        for first in range(0, len(report.moments), column_count):
            events = report.moments[first : first + column_count]
            lefts = MARGIN_PX + (width + GAP_PX) * np.arange(len(events))
            self._y += max(
                self._draw_image(event.id, x, width) for event, x in zip(events, lefts, strict=True)
            )
            for number, (event, x) in enumerate(zip(events, lefts, strict=True), first + 1):
                self._draw_number(x + 11, self._y + 19, number)
                time = formatting.format_time(self._query, event.start_s)
                caption_offset = 42 + self._draw_text(x + 32, self._y + 24, time, 11, weight="bold")
                caption = formatting.format_caption(event)
                self._draw_text(
                    x + caption_offset,
                    self._y + 24,
                    caption,
                    11,
                    MUTED_COLOR,
                    max_width=width - caption_offset,
                )
            self._y += 48

    def _draw_image(self, event_id: str, x: float, width: float) -> float:
        """Draw an event's thumbnail within a square of side `width`, and return its height."""
        if not (jpeg := self._query.history.thumbnail(event_id, width=round(2 * width))):
            return 0
        rgb = imread(io.BytesIO(jpeg), format="jpeg")
        height, image_width = np.array(rgb.shape[:2]) * width / max(rgb.shape[:2])
        extent = (x, x + image_width, self._y + height, self._y)
        self._axes.imshow(rgb, extent=extent, aspect="auto", interpolation="lanczos")
        return height

    def _draw_number(self, x: float, y: float, number: int) -> None:
        self._axes.plot(x, y, "o", color=TEXT_COLOR, markersize=15)
        self._draw_text(x, y + 4.5, str(number), 9, "white", weight="bold", ha="center")

    def _draw_box(self, x: float, y: float, width: float, height: float, **style: Any) -> None:
        self._axes.broken_barh([(x, width)], (y, height), lw=0, **style)

    def _draw_text(
        self,
        x: float,
        y: float,
        text: str,
        size: float,
        color: str = TEXT_COLOR,
        *,
        max_width: float = np.inf,
        **style: Any,
    ) -> float:
        """Draw `text`, truncated to `max_width`, and return its width."""
        text = text.encode(errors="replace").decode()
        artist = self._axes.text(x, y, text, size=size, color=color, parse_math=False, **style)
        while (width := artist.get_window_extent().width) > max_width and text:
            text = text[: min(len(text) - 1, int(len(text) * max_width / width))]
            artist.set_text(f"{text}…")
        return width
