"""Checks on paths that the user supplies."""

import os


def path_exists(path: str | os.PathLike[str]) -> bool:
    """Like `Path.exists`, but a path in an inaccessible directory is an error, not missing.

    Raises:
        PermissionError: a parent directory lacks search permission.
    """
    try:
        os.stat(path)  # noqa: PTH116
    except PermissionError:
        raise
    except OSError, ValueError:
        return False
    return True
