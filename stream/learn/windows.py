"""Extracts from a clip the same images that a live classifier would receive."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from flowprofile.stream.classify.preprocessing import Image, Preprocessing
from flowprofile.stream.offline import ExecutionOptions, SummaryOptions, generate_summaries

MAX_WINDOW_COUNT = 32  # per clip


class WindowImages(NamedTuple):
    """The (n,) end times of windows, and their (n, height, width, 3) uint8 summaries."""

    times_s: np.ndarray
    images: Image


def extract_moving_windows(
    video: Path,
    options: SummaryOptions,
    preprocessing: Preprocessing,
    execution: ExecutionOptions,
    *,
    max_count: int = MAX_WINDOW_COUNT,
) -> WindowImages:
    """Return the resized summaries of the windows with motion.

    If there are more than `max_count`, they are decimated by the smallest sufficient power of two.
    """
    windows: list[tuple[float, Image]] = []
    step = 1
    summaries = generate_summaries(video, options, execution)
    for index, summary in enumerate(summary for summary in summaries if not summary.still):
        if index % step == 0:
            windows.append((summary.time_s or 0, preprocessing.resize(summary.image)))
            if len(windows) > max_count:
                windows, step = windows[::2], 2 * step
    images = np.array([image for _, image in windows], np.uint8)
    return WindowImages(
        np.array([time_s for time_s, _ in windows]),
        images.reshape(len(windows), preprocessing.height, preprocessing.width, 3),
    )
