"""A PyTorch dataset of summaries over video files."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from flowprofile.stream.classify.preprocessing import FitMode, Image, Preprocessing
from flowprofile.stream.errors import InputError
from flowprofile.stream.flow.pyramid import PresetName
from flowprofile.stream.offline import ExecutionOptions, SummaryOptions, generate_summaries
from flowprofile.stream.pooling.buffers import MID_GRAY
from flowprofile.stream.pooling.recipe import check_pooling
from flowprofile.stream.pooling.summary import Method
from flowprofile.stream.timing import DurationLike, parse_duration
from flowprofile.stream.video.source import Source

from .pytorch import Transform, convert_to_tensor, torch
from .windows import MAX_WINDOW_COUNT, extract_moving_windows


class SummaryDataset(torch.utils.data.Dataset):
    """Item i is (image, label) for video i, computed on demand in the requesting worker.

    The image is a (3, size, size) uint8 tensor that summarizes the whole video. With a `window` it
    is (count, 3, size, size): evenly spaced sliding summaries with motion, repeated if too few.

    Args:
        videos: files, or directories of numbered frames.
        labels: one for each video. Defaults to the video's index.
        size, fit: as in `Preprocessing`.
        transform: is applied to the tensor.
        method, r, width, flow, window, stride: the pipeline settings of the same names.
    """

    def __init__(
        self,
        videos: Iterable[str | os.PathLike[str]],
        labels: Iterable[Any] | None = None,
        *,
        size: int = 224,
        fit: FitMode = "whole",
        transform: Transform | None = None,
        method: Method = "fpi",
        r: int = 1,
        width: int = 640,
        flow: PresetName = "fast",
        window: DurationLike | None = None,
        stride: DurationLike = 8,
        count: int = 4,
    ) -> None:
        if isinstance(videos, str | os.PathLike):
            raise InputError(
                f"videos must be a list of videos, such as sorted(directory.glob('*/*.mp4')), "
                f"not the single path {os.fspath(videos)!r}"
            )
        self.videos = [Path(video) for video in videos]
        self.labels = list(range(len(self.videos)) if labels is None else labels)
        if len(self.labels) != len(self.videos):
            raise InputError(f"there are {len(self.labels)} labels for {len(self.videos)} videos")
        if count < 1:
            raise InputError(f"count must be at least 1, not {count}")
        for video in self.videos:
            Source(video).validate()
        check_pooling(1 if window is None else window, stride, method=method, r=r)
        durations = () if window is None else map(parse_duration, (window, stride))
        self.options = SummaryOptions(method, r, width, flow, *map(str, durations))  # type: ignore[arg-type]
        self.preprocessing = Preprocessing.create_validated(size, size, fit=fit)
        self._transform, self._count = transform, count

    def __len__(self) -> int:
        return len(self.videos)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        tensor = convert_to_tensor(self._compute_images(self.videos[index]))
        return self._transform(tensor) if self._transform else tensor, self.labels[index]

    def _compute_images(self, video: Path) -> Image:
        execution = ExecutionOptions("cpu")  # a forked worker cannot use CUDA
        if self.options.window is None:
            (summary,) = generate_summaries(video, self.options, execution)
            return self.preprocessing.resize(summary.image)
        max_count = max(MAX_WINDOW_COUNT, 2 * self._count)
        _, images = extract_moving_windows(
            video, self.options, self.preprocessing, execution, max_count=max_count
        )
        if not len(images):
            return np.full((self._count, *images.shape[1:]), MID_GRAY, np.uint8)
        return images[((np.arange(self._count) + 0.5) * len(images) / self._count).astype(int)]
