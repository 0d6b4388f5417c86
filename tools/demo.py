"""The demo's figure: sample frames, the flow energy profile, the FPI and the MKR helix.

Positions and sizes are in pixels, from the top left of the figure.
"""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from flowprofile.nodes import Message
from flowprofile.tools.plots.embedding import draw_helix

from .synthetic.demo_scene import WHEEL_CENTER, DemoScene
from .synthetic.writer import FPS

TEXT_COLOR = "#263042"
SECONDARY_COLOR = "#6b7789"
ENERGY_COLOR = "#169696"
HIGHLIGHT_COLOR = "#e84e3e"
FIGURE_WIDTH = 1280
FIGURE_HEIGHT = 860
MARGIN = 40
DPI = 100
FRAME_OFFSETS = (-32, -12, 0, 12, 32)  # of the sample frames, from the top frame


class DemoResults(NamedTuple):
    energies: np.ndarray  # (frames,)
    fpi: Message  # the window whose center is nearest to the peak energy
    mkr: Message  # the last one

    @property
    def top_frame_index(self) -> int:
        return self.fpi.header["top"][0]

    @property
    def rhythm_text(self) -> str:
        period_s, cycles = self.mkr.header["period_s"], self.mkr.header["cycles"]
        return f"period {period_s:.2f} s, {cycles:.1f} cycles" if period_s else "none found"


def select_results(messages: Sequence[Message]) -> DemoResults:
    flow_messages, fpi_messages, mkr_messages = (
        [message for message in messages if message.kind == kind] for kind in ("flow", "fpi", "mkr")
    )
    energies = np.array([message.header["energy"] for message in flow_messages])
    peak_index = energies.argmax()
    fpi = min(
        fpi_messages,
        key=lambda message: abs(message.header["first"] + message.header["last"] - 2 * peak_index),
    )
    return DemoResults(energies, fpi, mkr_messages[-1])


def render_demo_figure(scene: DemoScene, results: DemoResults) -> bytes:
    """Return the figure as a PNG file."""
    figure = Figure((FIGURE_WIDTH / DPI, FIGURE_HEIGHT / DPI), dpi=DPI)
    _draw_frames(figure, scene, results.top_frame_index)
    _draw_energy_profile(figure, results)
    _add_heading(figure, MARGIN, 432, "Flow profile image", "what moved, without the background")
    _add_image(figure, results.fpi.arrays["image"], MARGIN, 446, 680)
    _draw_embedding(figure, results)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _draw_frames(figure: Figure, scene: DemoScene, top_index: int) -> None:
    _add_heading(figure, MARGIN, 42, "Frames", "a wheel turns, and a ball bounces past")
    gap = 10
    width = (FIGURE_WIDTH - 2 * MARGIN + gap) / len(FRAME_OFFSETS) - gap
    for column, offset in enumerate(FRAME_OFFSETS):
        index = top_index + offset
        axes = _add_image(figure, scene.draw(index), MARGIN + column * (width + gap), 56, width)
        label = f"{index / FPS:.1f} s" + ("" if offset else ", top frame")
        color = TEXT_COLOR if offset else HIGHLIGHT_COLOR
        box = {"facecolor": color, "edgecolor": "none", "pad": 3}
        axes.text(scene.width - 14, 14, label, ha="right", va="top", size=8, c="white", bbox=box)


def _draw_energy_profile(figure: Figure, results: DemoResults) -> None:
    _add_heading(figure, MARGIN, 226, "Flow energy profile", "how much moved in each frame")
    axes = _add_axes(figure, MARGIN, 240, FIGURE_WIDTH - 2 * MARGIN, 128)
    energies, header = results.energies, results.fpi.header
    times_s, top_indices = np.arange(len(energies)) / FPS, header["top"]
    start_s, end_s = header["first"] / FPS, header["last"] / FPS
    axes.axvspan(start_s, end_s, color=HIGHLIGHT_COLOR, alpha=0.08, lw=0)
    axes.fill_between(times_s, energies, color=ENERGY_COLOR, alpha=0.25, lw=0)
    axes.plot(times_s, energies, color=ENERGY_COLOR, lw=1.6)
    axes.scatter(times_s[top_indices], energies[top_indices], color=HIGHLIGHT_COLOR, s=45, zorder=3)
    label = "the window that is summarised below"
    axes.text(end_s + 0.1, energies.max(), label, color=HIGHLIGHT_COLOR, size=10, va="center")
    axes.set(xlim=(0, len(energies) / FPS), ylim=(0, 1.12 * energies.max()), yticks=[])
    axes.xaxis.set_major_formatter("{x:g} s")
    axes.tick_params(colors=SECONDARY_COLOR, labelsize=9)
    axes.spines[["left", "right", "top"]].set_visible(False)
    axes.spines["bottom"].set_color(SECONDARY_COLOR)


def _draw_embedding(figure: Figure, results: DemoResults) -> None:
    _add_heading(figure, 770, 432, "MKR embedding", results.rhythm_text)
    points, last_index = results.mkr.arrays["embedding"], results.mkr.header["last"]
    indices = np.arange(last_index + 1 - len(points), last_index + 1)
    half_size_scene = DemoScene(320)
    x, y = (coordinate // 2 for coordinate in WHEEL_CENTER)
    wheel_crop = np.s_[y - 54 : y + 54, x - 54 : x + 54]
    thumbnails = np.stack([half_size_scene.draw(index)[wheel_crop].copy() for index in indices])
    axes = _add_axes(figure, 770, 436, FIGURE_WIDTH - MARGIN - 770, 404, projection="3d")
    draw_helix(axes, points, indices / FPS, thumbnails)


def _add_heading(figure: Figure, x: float, y: float, title: str, subtitle: str) -> None:
    baseline = 1 - y / FIGURE_HEIGHT
    text = figure.text(x / FIGURE_WIDTH, baseline, title, size=14, weight="bold", color=TEXT_COLOR)
    subtitle_x = text.get_window_extent().x1 + 12
    figure.text(subtitle_x / FIGURE_WIDTH, baseline, subtitle, size=11, color=SECONDARY_COLOR)


def _add_image(figure: Figure, image: np.ndarray, x: float, y: float, width: float) -> Any:
    axes = _add_axes(figure, x, y, width, width * image.shape[0] / image.shape[1])
    axes.imshow(image)
    axes.set_axis_off()
    return axes


def _add_axes(
    figure: Figure, x: float, y: float, width: float, height: float, **options: Any
) -> Any:
    left, bottom = x / FIGURE_WIDTH, 1 - (y + height) / FIGURE_HEIGHT
    return figure.add_axes((left, bottom, width / FIGURE_WIDTH, height / FIGURE_HEIGHT), **options)
