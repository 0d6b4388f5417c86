"""Summary PNG files, which carry their options as a title. No other file is replaced or deleted."""

import os
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from flowprofile.nodes.core.filesystem import write_atomic
from flowprofile.stream.errors import InputError
from flowprofile.stream.imaging.codecs import PNG_TITLE_OFFSET, encode_png, encode_title_chunk
from flowprofile.stream.offline import SummaryOptions

TITLE_PREFIX = "flowprofile summarize "


def is_summary(path: Path, options: SummaryOptions | None = None) -> bool:
    """Whether `save_summary` wrote `path`, and with `options` if those are given."""
    # Without the chunk's length and CRC, the prefix alone matches any title.
    expected = encode_title_chunk(_format_title(options) if options else TITLE_PREFIX)[4:-4]
    if not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(PNG_TITLE_OFFSET + 4)
        return file.read(len(expected)) == expected


def check_replaceable(path: Path, options: SummaryOptions | None) -> None:
    """Raise `InputError` if `path` exists, unless it is empty or a summary with `options`."""
    if os.path.lexists(path) and not is_summary(path, options):
        if path.is_file() and path.stat().st_size == 0:  # a power failure can leave one
            return
        cause = "was made with other settings" if is_summary(path) else "is not a summary"
        raise InputError(f"{path} already exists, and {cause}: move it or choose another -o")


def save_summary(path: Path, image: NDArray[np.uint8], options: SummaryOptions) -> None:
    """Atomically write `image`, (H, W, 3) uint8 RGB."""
    write_atomic(path, encode_png(image, title=_format_title(options)), replace=True)


def delete_window_images(directory: Path, options: SummaryOptions) -> None:
    """Delete one clip's window summaries. One with other `options` raises, so that none mix."""
    for path in list(directory.glob("[0-9]*.png")):
        if is_summary(path):
            check_replaceable(path, options)
            path.unlink()


def _format_title(options: SummaryOptions) -> str:
    return TITLE_PREFIX + msgspec.json.encode(options).decode()
