"""The node behind `--out`, and its size-capped directory of summary images."""

import heapq
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flowprofile.nodes.config.settings import Settings
from flowprofile.nodes.config.validators import sanitize_name
from flowprofile.nodes.core.filesystem import check_writable_directory, write_atomic
from flowprofile.nodes.core.message import Message
from flowprofile.nodes.node import Node
from flowprofile.stream.imaging.codecs import PNG_TITLE_OFFSET, encode_png, encode_title_chunk

log = logging.getLogger(__name__)

LIVE_NAME_PATTERN = re.compile(r"live_\d{8}-\d{6}\.\d{3}Z_\d+\.png")
EVICTION_QUEUE_SIZE = 10_000  # files that one scan queues for deletion


class ImageArchive:
    """Saves DIRECTORY/CAMERA/TIME_FRAME.png, with the prefix `live_` for a live camera.

    The oldest live images are deleted to keep their total size under `max_bytes`. Each PNG's title
    is its CAMERA/NAME, and only a file whose title matches its path is deleted, so an image that
    was renamed or copied to another directory is kept.
    """

    def __init__(self, directory: Path, *, max_bytes: float) -> None:
        self.directory = directory
        self.max_bytes = max_bytes
        self._used_bytes: int | None = None  # of live images; None before the first scan
        self._eviction_queue: list[tuple[str, str, int]] = []  # name, camera, size; oldest last
        self._foreign_files: set[tuple[str, str]] = set()  # (name, camera) of files not to delete

    def save_image(
        self, image: NDArray[np.uint8], camera: str, frame_index: int, *, live: bool
    ) -> Path:
        """Write an (H, W, 3) RGB `image` under an unused name. Raises `OSError` on failure."""
        camera, now = sanitize_name(camera), datetime.now(UTC)
        while True:
            timestamp = f"{now:%Y%m%d-%H%M%S}.{now.microsecond // 1000:03}Z"
            name = f"{'live_' if live else ''}{timestamp}_{frame_index:06}.png"
            data = encode_png(image, title=f"{camera}/{name}")
            if live:
                self._evict_oldest(len(data))
            try:
                write_atomic(self.directory / camera / name, data)
            except FileExistsError:
                now += timedelta(milliseconds=1)
                continue
            if live and self._used_bytes is not None:
                self._used_bytes += len(data)
            return self.directory / camera / name

    def _evict_oldest(self, size: int) -> None:
        if self._used_bytes is None:
            self._used_bytes = self._scan_live_images()
        while self._used_bytes + size > self.max_bytes:
            if self._eviction_queue:
                name, camera, freed_bytes = self._eviction_queue.pop()
                self._delete_image(camera, name)
                self._used_bytes -= freed_bytes
            else:
                self._used_bytes = self._scan_live_images()
                if not self._eviction_queue:
                    return

    def _scan_live_images(self) -> int:
        """Return the total size of the live images, and queue the oldest, in bounded memory."""
        used_bytes = 0

        def iterate_images() -> Iterator[tuple[str, str, int]]:
            nonlocal used_bytes
            for camera in self.directory.glob("*/"):
                with suppress(OSError), os.scandir(camera) as entries:
                    for entry in entries:
                        key = (entry.name, camera.name)
                        if (
                            LIVE_NAME_PATTERN.fullmatch(entry.name)
                            and key not in self._foreign_files
                        ):
                            with suppress(OSError):
                                size = entry.stat(follow_symlinks=False).st_size
                                used_bytes += size
                                yield (*key, size)

        self._eviction_queue = heapq.nsmallest(EVICTION_QUEUE_SIZE, iterate_images())[::-1]
        return used_bytes

    def _delete_image(self, camera: str, name: str) -> None:
        path, title = self.directory / camera / name, encode_title_chunk(f"{camera}/{name}")
        try:
            with path.open("rb") as file:
                if file.read(PNG_TITLE_OFFSET + len(title))[PNG_TITLE_OFFSET:] == title:
                    path.unlink()
                    return
        except FileNotFoundError:
            return
        except OSError:
            pass
        self._foreign_files.add((name, camera))


class RecorderNode(Node):
    """Saves each summary as a PNG under `settings.out`, except a live camera's still windows.

    A looping file never ends either, so it counts as live. While the disk is full or missing,
    images are dropped and `status` has a warning.

    Attributes:
        lost_image_count: the images of files (not of live cameras) that could not be saved.
        dropped_messages: the number of all images that could not be saved, by camera.
    """

    topics: tuple[str, ...] = ("fpi/",)

    def __init__(self) -> None:
        self.lost_image_count = 0
        self.dropped_messages: Counter[str] = Counter()
        self._archive: ImageArchive | None = None
        self._looping_cameras: set[str] = set()

    def configure(self, settings: Settings) -> None:
        self._looping_cameras = {camera.name for camera in settings.sources if camera.loop}
        self._archive = None
        if settings.out:
            self._archive = ImageArchive(Path(settings.out), max_bytes=settings.out_max_gb * 1e9)
        for camera in list(self.active_warnings):
            self._clear_warning(camera)

    def open(self) -> None:
        if self._archive:
            check_writable_directory(self._archive.directory)

    def handle(self, message: Message) -> None:
        self.save_summary(message)

    def save_summary(self, message: Message) -> Path | None:
        """Save the image of an `fpi` message. Returns its path, or None if it was not saved."""
        image, camera = message.arrays.get("image"), message.camera
        if self._archive is None or message.kind != "fpi" or image is None or not _is_rgb(image):
            return None
        live = message.live or camera in self._looping_cameras
        if live and message.header.get("still"):
            return None
        frame_index = max(0, message.header["last"])
        try:
            path = self._archive.save_image(image, camera, frame_index, live=live)
        except OSError as error:
            self.lost_image_count += not live
            self.dropped_messages[camera] += 1
            if self.warn(camera, text := f"images are not being saved: {error.strerror}"):
                log.warning("%s: %s", camera, text)
            return None
        self._clear_warning(camera)
        return path

    def _clear_warning(self, camera: str | None) -> None:
        if self.warn(camera, None):
            log.info("%s: saving images again", camera)


def _is_rgb(image: np.ndarray) -> bool:
    return image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size > 0
