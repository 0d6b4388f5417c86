"""A directory of numbered images, read as a video."""

import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from .input import DEFAULT_FPS, VideoInput
from .source import Source, SourceError, describe_os_error

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm")


def list_images(directory: Path) -> list[Path]:
    """Return the images in `directory` in natural sort order, so that 2.png precedes 10.png."""

    def get_sort_key(path: Path) -> tuple[list[int | str], str]:
        parts = re.split(r"(\d+)", path.stem.casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name

    visible_paths = (path for path in directory.iterdir() if not path.name.startswith("."))
    return sorted(
        (p for p in visible_paths if p.suffix.lower() in IMAGE_SUFFIXES), key=get_sort_key
    )


class ImageDirectoryInput(VideoInput):
    """Each file is one packet. Images have no timestamps, so the rate is `DEFAULT_FPS`."""

    fps = DEFAULT_FPS

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        try:
            self._paths = list_images(Path(source.get_addresses()[0]))
        except OSError as error:
            raise SourceError(f"{source}: {describe_os_error(error)}") from error
        if not self._paths:
            raise SourceError(f"{source}: the directory has no images; for videos, name the files")
        self.is_recording = True
        self.duration_s = len(self._paths) / DEFAULT_FPS

    def read_packets(self) -> Iterator[av.Packet]:
        for index, path in enumerate(self._paths):
            try:
                packet: av.Packet = av.Packet(path.read_bytes())
            except OSError as error:
                raise SourceError(f"{path}: {describe_os_error(error)}") from error
            packet.pts, packet.time_base = index, 1 / Fraction(DEFAULT_FPS)
            packet.is_keyframe = True
            yield packet

    def _run_decoder(self, packet: av.Packet | None) -> list[av.VideoFrame] | None:
        import cv2

        if packet is None:
            return []
        try:
            pixels = cv2.imdecode(np.frombuffer(bytes(packet), np.uint8), cv2.IMREAD_COLOR)
        except cv2.error:
            return None
        if pixels is None:
            return None
        frame = av.VideoFrame.from_numpy_buffer(np.asarray(pixels, np.uint8), "bgr24")
        frame.pts, frame.time_base = packet.pts, packet.time_base
        return [frame]

    def close(self) -> None:
        self._paths = []
