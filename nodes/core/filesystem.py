"""Atomic file writes that keep a reserve of free disk space."""

import errno
import os
import secrets
import shutil
from pathlib import Path

from flowprofile.stream.errors import InputError

RESERVE_BYTES = 250_000_000  # disk space that is never written to
RESERVE_FRACTION = 0.05  # of the disk's size; replaces `RESERVE_BYTES` where it is smaller


def check_writable_directory(directory: Path) -> None:
    """Raise `InputError` if `directory` could not be created or written to. Creates nothing."""
    directory = directory.absolute()
    ancestor = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not ancestor.is_dir():
        raise InputError(f"cannot write to {directory}: {ancestor} is not a directory")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {directory}: {ancestor} is read-only")


def check_free_space(directory: Path, byte_count: int) -> None:
    """Raise `OSError(ENOSPC)` if writing `byte_count` bytes would use the disk's reserve."""
    usage = shutil.disk_usage(directory)
    reserve = min(RESERVE_BYTES, RESERVE_FRACTION * usage.total)
    if usage.free - byte_count < reserve:
        raise OSError(errno.ENOSPC, f"the disk is full ({reserve / 1e6:.3g} MB are kept free)")


def write_atomic(path: Path, data: bytes, *, replace: bool = False, mode: int = 0o666) -> None:
    """Write `data` to a temporary file and rename it to `path`. Creates parent directories.

    Raises:
        FileExistsError: `path` exists, and `replace` is false.
        OSError: only the disk's reserve is left, or the write failed.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(errno.ENOTDIR, "Not a directory", str(path.parent)) from None
    check_free_space(path.parent, len(data))
    temporary = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
        # A hard link would test and rename atomically, but FAT and network shares have none.
        if not replace and os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, "File exists", str(path))
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
