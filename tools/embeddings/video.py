"""Decodes a recording once, into a `Clip` for the embedding and color images for the plot."""

import tempfile
import weakref
from array import array
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from flowprofile.stream import Frame, read_frames
from flowprofile.stream.errors import InputError
from flowprofile.stream.features.thumbnails import MAX_FRAME_COUNT
from flowprofile.stream.imaging.codecs import THUMBNAIL_QUALITY, encode_jpeg
from flowprofile.stream.mkr.clip import Clip
from flowprofile.stream.video.reader import probe
from flowprofile.stream.video.source import Source
from flowprofile.tools.console.progress import create_progress_bar

DECODE_WIDTH = 256  # pixels; four per thumbnail cell
CROP_RADIUS = 2.6  # standard deviations of the positions of the moving cells
MIN_CROP_SIDE = 32  # pixels


def check_recording(location: str, max_fps: float | None) -> Source:
    """Return the source at `location`. Raises, before decoding, if missing, live or too long."""
    source = Source(location)
    source.validate()
    if source.live:
        raise InputError(f"{source} is live: embed takes recordings; use run for cameras")
    info = probe(source)
    frame_count = info.frames or 0
    if max_fps and info.duration_s:
        frame_count = min(frame_count, round(info.duration_s * max_fps))
    if frame_count > MAX_FRAME_COUNT:
        raise InputError(
            f"{source} has about {frame_count:,} frames, and embed takes at most "
            f"{MAX_FRAME_COUNT:,}: reduce the frame rate with --max-fps"
        )
    return source


class ThumbnailSpool:
    """An append-only sequence of small RGB images, stored as JPEGs in a temporary file.

    The frames that a plot shows are known only after the embedding, and this avoids decoding the
    video a second time.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - the finalizer closes it
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])

    def append(self, rgb: np.ndarray) -> None:
        """Add an (H, W, 3) uint8 image. All images must be added before the first is read."""
        self._offsets.append(
            self._offsets[-1] + self._file.write(encode_jpeg(rgb, THUMBNAIL_QUALITY))
        )

    def __getitem__(self, index: int) -> np.ndarray:
        self._file.seek(self._offsets[index])
        jpeg = self._file.read(self._offsets[index + 1] - self._offsets[index])
        return np.asarray(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR))[..., ::-1]


class DecodedVideo:
    """All frames of `source`, limited to `max_fps`.

    Attributes:
        clip: their thumbnails and rhythm.
        times_s: (n,) their timestamps.
    """

    def __init__(self, source: Source, max_fps: float | None) -> None:
        self.source = source
        self._spool = ThumbnailSpool()
        try:
            self.clip = Clip(self._decode_frames(max_fps))
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
        assert self.clip.times_s is not None
        self.times_s = self.clip.times_s

    def crop_frames(self, indices: Sequence[int]) -> list[np.ndarray]:
        """Return the RGB frames at `indices`, each cropped to a square around the motion."""
        thumbnails = self.clip.thumbnails
        subset = thumbnails[:: max(len(thumbnails) // 64, 1)].astype(np.float32)
        background = np.median(subset, axis=0)
        if self.clip.rhythm.tracks_subject:
            differences = [np.abs(thumbnails[index] - background) for index in indices]
        else:
            differences = [np.abs(subset - background).mean(axis=0)] * len(indices)
        centers, deviations = zip(*map(_locate_motion, differences), strict=True)
        radius = CROP_RADIUS * float(np.median(deviations))
        return [
            _crop_square(self._spool[index], center, radius)
            for index, center in zip(indices, centers, strict=True)
        ]

    def _decode_frames(self, max_fps: float | None) -> Iterator[Frame]:
        with create_progress_bar() as bar:
            task = bar.add_task(self.source.name, total=probe(self.source).duration_s)
            for frame in read_frames(self.source, width=DECODE_WIDTH, max_fps=max_fps):
                bar.update(task, completed=frame.time_s)
                self._spool.append(frame.rgb)
                yield frame


def _locate_motion(difference: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the (y, x) mean and the standard deviation of the large cells of (h, w) `difference`.

    Both are in image widths.
    """
    positions = (np.argwhere(difference >= 0.25 * difference.max()) + 0.5) / difference.shape[1]
    return positions.mean(axis=0), float(positions.std(axis=0).max())


def _crop_square(rgb: np.ndarray, center: np.ndarray, radius: float) -> np.ndarray:
    """Crop (H, W, 3) `rgb` to within its bounds. `center` and `radius` are in image widths."""
    size = np.array(rgb.shape[:2])
    sides = np.minimum(max(round(2 * radius * size[1]), MIN_CROP_SIDE), size)
    top, left = np.clip(np.rint(center * size[1] - sides / 2).astype(int), 0, size - sides)
    return rgb[top : top + sides[0], left : left + sides[1]]
