"""`--compare`: all seven methods side by side, over the clip's energy profile."""

import threading
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray

from flowprofile.stream import Summary
from flowprofile.stream.errors import InputError
from flowprofile.stream.offline import (
    ExecutionOptions,
    SummaryOptions,
    count_frames,
    read_motion_batches,
)
from flowprofile.stream.pooling.clip import ClipPool
from flowprofile.stream.pooling.recipe import METHODS
from flowprofile.stream.video.source import Source

RgbImage = NDArray[np.uint8]  # (H, W, 3)

COLUMN_COUNT = 4
PANEL_WIDTH_INCHES = 4.0
_matplotlib_lock = threading.Lock()  # Matplotlib is not thread-safe


def compare_methods(
    source: Path, options: SummaryOptions, execution: ExecutionOptions
) -> tuple[RgbImage, Summary]:
    """Return the comparison figure as (H, W, 3) uint8 RGB, and the clip's `fpi` summary."""
    frame_count = count_frames(source, execution)
    pools = {
        method: ClipPool(
            method=method, r=options.r, frame_count=frame_count, device=execution.device
        )
        for method in METHODS
    }
    top_energy, top_frame = -1.0, None
    for frames, motions in read_motion_batches(source, options, execution):
        for method, pool in list(pools.items()):
            try:
                pool.push_batch(frames, motions)
            except InputError:
                if method != "exact":
                    raise
                del pools[method]  # the clip is over the frame limit of `exact`
        for frame, motion in zip(frames, motions, strict=True):
            if motion.energy > top_energy:
                top_energy, top_frame = motion.energy, frame.rgb
    summaries = {method: pool.create_summary() for method, pool in pools.items()}
    fpi = summaries["fpi"]
    panels = {f"frame {fpi.top[0]}, of highest energy": top_frame}
    for method in METHODS:
        title = f"fpi, r = {options.r}" if method == "fpi" else method
        panels[title] = summaries[method].image if method in summaries else None
    with _matplotlib_lock:
        return _draw_figure(str(Source(source.name)), panels, fpi), fpi


def _draw_figure(name: str, panels: dict[str, RgbImage | None], fpi: Summary) -> RgbImage:
    height, width, _ = fpi.image.shape
    row_inches = PANEL_WIDTH_INCHES * min(max(height / width, 0.25), 1.5)
    figure = Figure(
        (COLUMN_COUNT * PANEL_WIDTH_INCHES, 2 * row_inches + 3.2), dpi=100, layout="constrained"
    )
    figure.suptitle(name + (" (nothing moves)" if fpi.still else ""), parse_math=False)
    grid = figure.add_gridspec(3, COLUMN_COUNT, height_ratios=[row_inches, row_inches, 1.6])
    for index, (title, image) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[divmod(index, COLUMN_COUNT)])
        axes.set_title(title)
        axes.set_axis_off()
        axes.imshow(np.full_like(fpi.image, 240) if image is None else image)
        if image is None:
            axes.text(0.5, 0.5, "the clip is too long", ha="center", transform=axes.transAxes)
    _draw_profile(figure.add_subplot(grid[2, :]), fpi)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(np.asarray(canvas.buffer_rgba())[:, :, :3])


def _draw_profile(axes: Axes, fpi: Summary) -> None:
    axes.plot(fpi.indices, fpi.profile, linewidth=1.2)
    if not fpi.still:
        top_energies = fpi.profile[np.searchsorted(fpi.indices, fpi.top)]
        axes.plot(fpi.top, top_energies, "o", color="tab:red", clip_on=False, label="in the fpi")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderpad=0)
    axes.set(xlabel="frame", ylabel="flow energy", xmargin=0, ylim=(0, None))
    axes.locator_params("x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
