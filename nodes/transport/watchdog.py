"""The watchdog that ends a child process when its parent exits."""

import os
import threading
from collections.abc import Callable
from multiprocessing.connection import wait


def start_parent_watchdog(sentinel: int, cleanup: Callable[[], None] | None = None) -> None:
    """Start a daemon thread that calls `cleanup` and `os._exit` once the parent has exited.

    Args:
        sentinel: the read end of a pipe whose write end only the parent holds, with no unread
            data. It becomes readable when the parent exits, also on SIGKILL.
    """

    def exit_with_parent() -> None:
        wait([sentinel])
        if cleanup:
            cleanup()
        os._exit(1)

    threading.Thread(target=exit_with_parent, name="parent watchdog", daemon=True).start()
