"""Plots embeddings as 3-D curves, and renders the figures of `flowprofile embed`."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from mpl_toolkits.mplot3d import proj3d
from mpl_toolkits.mplot3d.art3d import Line3DCollection

from flowprofile.stream.mkr.embedding import Embedding

# RGB images by frame index. Only those of `select_thumbnail_frames` are read.
type FrameImages = np.ndarray | Mapping[int, np.ndarray]

TIME_COLORMAP = "viridis"
CORNER_COLOR = "#e84e3e"
AZIMUTH_DEGREES = -60
THUMBNAIL_COUNT = 8
THUMBNAIL_ROW_COUNT = THUMBNAIL_COUNT // 2
THUMBNAIL_HEIGHT_FRACTION = 0.17  # of the axes' height


class PoseRow(NamedTuple):
    """One video's images of the aligned poses, with its name and match score."""

    name: str
    match: float
    images: list[np.ndarray]


def draw_helix(
    axes: Any, points: np.ndarray, times: np.ndarray, images: FrameImages | None = None
) -> Line3DCollection:
    """Draw (n, 3) `points` on 3-D `axes`, colored by (n,) `times`, with thumbnails from `images`.

    Returns the line, for a color bar.
    """
    _configure_3d_axes(axes, points)
    line = Line3DCollection(
        np.stack([points[:-1], points[1:]], axis=1),
        array=times[:-1],
        cmap=TIME_COLORMAP,
        linewidths=np.clip(40 / np.sqrt(len(points)), 0.3, 2.5),
        capstyle="round",
    )
    line.set_clim(times[0], times[-1])
    axes.add_collection(line, autolim=False)
    if images is not None:
        _draw_thumbnails(axes, points, line.to_rgba(times), images)
    return line


def select_thumbnail_frames(points: np.ndarray) -> list[int]:
    """Return one frame index from each eighth of (n, 3) `points`.

    The frames are eight different poses, alternately on the left and the right of the plot.
    """
    rightmost_angle = np.radians(AZIMUTH_DEGREES + 90)
    angles = np.arctan2(points[:, 1], points[:, 0]) - rightmost_angle
    indices = []
    for number, section in enumerate(np.array_split(np.arange(len(points)), THUMBNAIL_COUNT)):
        row, column = divmod(number, 2)
        target_angle = np.pi * (0.5 - column + (row + 0.5) / THUMBNAIL_ROW_COUNT)
        indices.append(int(section[np.cos(angles[section] - target_angle).argmax()]))
    return indices


def render_embedding(
    result: Embedding, times_s: np.ndarray, images: FrameImages, title: str
) -> bytes:
    """Return a PNG of the helix with thumbnails, plain Laplacian Eigenmaps, and the L-curve."""
    figure = Figure((15, 6.4))
    helix_axes = figure.add_axes((0.02, 0.07, 0.4, 0.82), projection="3d")
    line = draw_helix(helix_axes, result.embedding, times_s, images)
    eigenmaps_axes = figure.add_axes((0.43, 0.07, 0.28, 0.82), projection="3d")
    draw_helix(eigenmaps_axes, result.eigenmaps, times_s)
    colorbar_axes = figure.add_axes((0.2, 0.08, 0.36, 0.018))
    figure.colorbar(line, colorbar_axes, orientation="horizontal", label="time (s)")
    _draw_l_curve(figure.add_axes((0.76, 0.22, 0.22, 0.54)), result)
    headings = (f"MKR, ξt = {result.xi_t:.2f}", "Laplacian Eigenmaps, ξt = 0", "L-curve")
    for x, heading in zip((0.22, 0.57, 0.87), headings, strict=True):
        figure.text(x, 0.87, heading, ha="center", size=13)
    return _render_png(figure, title)


def render_joint_embedding(
    embeddings: Sequence[np.ndarray], pose_rows: Sequence[PoseRow], title: str
) -> bytes:
    """Return a PNG of all (n, 3) `embeddings` on one set of axes, beside their aligned poses."""
    height = max(6.4, 1.2 + len(pose_rows))  # inches
    figure = Figure((15, height))
    helix_axes = figure.add_axes((0, 1 - 6.3 / height, 0.37, 5.6 / height), projection="3d")
    _configure_3d_axes(helix_axes, np.concatenate(embeddings))
    pose_count = len(pose_rows[0].images)
    half_height = min(len(pose_rows), height - 1.2) / 2 / height
    center = 0.5 - 0.4 / height
    grid = figure.add_gridspec(len(pose_rows), pose_count, wspace=0.04, hspace=0.06)
    grid.update(left=0.48, right=0.99, bottom=center - half_height, top=center + half_height)
    for row, (points, pose_row) in enumerate(zip(embeddings, pose_rows, strict=True)):
        color = colormaps["tab10"](row % 10)
        helix_axes.plot(*points.T, color=color, linewidth=1.4, alpha=0.85)
        row_axes = [figure.add_subplot(grid[row, column]) for column in range(pose_count)]
        for column, (axes, image) in enumerate(zip(row_axes, pose_row.images, strict=True)):
            axes.imshow(image)
            axes.set_axis_off()
            if row == 0:
                axes.set_title(f"{360 * column // pose_count}°", size=10)
        label = f"{_truncate_left(pose_row.name, 20)}\nmatch {pose_row.match:.2f}"
        y = row_axes[0].get_position().intervaly.mean()
        figure.text(0.472, y, label, ha="right", va="center", color=color, parse_math=False)
    return _render_png(figure, title)


def _configure_3d_axes(axes: Any, points: np.ndarray) -> None:
    """Fit the limits to (n, 3) `points`, and hide the ticks, since the scale is arbitrary."""
    radius = max(float(np.abs(points[:, :2]).max()), 1e-3)
    bottom, top = points[:, 2].min() - 1e-3, points[:, 2].max() + 1e-3
    axes.set(xlim=(-radius, radius), ylim=(-radius, radius), zlim=(bottom, top))
    axes.set(xticks=[], yticks=[], zticks=[])
    axes.set_box_aspect((1, 1, 1.25), zoom=0.95)
    axes.view_init(elev=14, azim=AZIMUTH_DEGREES)


def _draw_thumbnails(
    axes: Any, points: np.ndarray, colors: np.ndarray, images: FrameImages
) -> None:
    """Draw a column of `images` on each side, each with a line to its point."""
    projected = np.column_stack(proj3d.proj_transform(*points.T, axes.get_proj())[:2])
    height_pt = axes.get_position().height * axes.figure.get_figheight() * 72
    for number, index in enumerate(select_thumbnail_frames(points)):
        row, column = divmod(number, 2)
        image = images[index]
        annotation = AnnotationBbox(
            OffsetImage(image, zoom=THUMBNAIL_HEIGHT_FRACTION * height_pt / max(image.shape[:2])),
            projected[index],
            xybox=(0.96 if column else 0.04, 0.17 + 0.66 * row / (THUMBNAIL_ROW_COUNT - 1)),
            boxcoords="axes fraction",
            pad=0.1,
            bboxprops={"edgecolor": colors[index], "linewidth": 2},
            arrowprops={"arrowstyle": "-", "color": "0.45", "linewidth": 0.7, "shrinkB": 0},
            annotation_clip=False,
        )
        axes.add_artist(annotation)
        axes.scatter(*points[index], color=colors[index], edgecolor="white", s=45, zorder=5)


def _draw_l_curve(axes: Any, result: Embedding) -> None:
    curve = result.l_curve
    errors = np.column_stack([curve.spatial_error, curve.temporal_error])
    axes.plot(*errors.T, color="#263042")
    axes.plot(*errors[[0, -1]].T, "o", color="#263042", markersize=4)
    labels = {0.0: "ξt = 0", 1.0: "ξt = 1", curve.corner: f"corner, ξt = {curve.corner:.2f}"}
    for xi_t, label in labels.items():
        position = errors[np.searchsorted(curve.xi_t, xi_t)]
        offset = (-14, -16) if xi_t == 1 else (7, 7)
        axes.annotate(label, position, offset, textcoords="offset points")
    axes.plot(*errors[np.searchsorted(curve.xi_t, curve.corner)], "o", color=CORNER_COLOR)
    if result.xi_t != curve.corner:
        position = errors[np.searchsorted(curve.xi_t, result.xi_t)]
        axes.plot(*position, "s", color="#169696", label=f"as set, ξt = {result.xi_t:.2f}")
        axes.legend(frameon=False)
    axes.set(xlabel="spatial error εs", ylabel="temporal error εt")
    axes.margins(0.1)
    axes.spines[["top", "right"]].set_visible(False)


def _truncate_left(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else "…" + text[1 - max_length :]


def _render_png(figure: Figure, title: str) -> bytes:
    y = 1 - 0.2 / figure.get_figheight()
    figure.suptitle(_truncate_left(title, 120), y=y, size=14, weight="bold", parse_math=False)
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the font lacks a file name's script
        figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
