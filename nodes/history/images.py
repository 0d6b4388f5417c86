"""The JPEG files of event images."""

import os
import time
from contextlib import suppress
from pathlib import Path

from flowprofile.nodes.config.validators import sanitize_name
from flowprofile.nodes.core.filesystem import check_free_space

from .records import StoredEvent


def get_image_name(event: StoredEvent) -> str:
    """Return the path of an event's image, relative to the history's directory."""
    day_and_time = time.strftime("%Y-%m-%d/%H%M%SZ", time.gmtime(event.start_s))
    camera = sanitize_name(event.camera)
    return f"images/{camera}/{day_and_time}_{sanitize_name(event.id, reserved_bytes=12)}.jpg"


def get_image_path(directory: Path, name: str) -> Path:
    """Resolve `name`. It is sanitized, so a tampered database cannot point outside `images/`."""
    return directory.joinpath("images", *map(sanitize_name, name.split("/")[1:]))


def write_image(directory: Path, name: str, jpeg: bytes) -> None:
    """Write and fsync an image. It need not be atomic: the database has a copy until it returns."""
    check_free_space(directory, len(jpeg))
    path = get_image_path(directory, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(jpeg)
        file.flush()
        os.fsync(file.fileno())


def delete_image(directory: Path, name: str, size_bytes: int) -> None:
    """Delete an image if it still has `size_bytes`, and its day's directory once that is empty."""
    path = get_image_path(directory, name)
    with suppress(FileNotFoundError, NotADirectoryError):
        if path.lstat().st_size == size_bytes:
            path.unlink()
    with suppress(OSError):
        path.parent.rmdir()
