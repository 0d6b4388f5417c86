"""The process-wide side effects of the nodes layer: library threads, malloc and the exit hook.

Importing this module changes nothing.
"""

import atexit
import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

M_ARENA_MAX = -8  # a parameter of mallopt(3), from malloc.h
TRIM_INTERVAL_S = 5.0


def limit_malloc_arenas() -> None:
    """Make all threads share one glibc arena, unless `MALLOC_ARENA_MAX` is set.

    Each arena retains its own peak of freed frames, and each reconnect starts threads that move to
    other arenas, so the resident size would grow until every arena had seen a peak.

    Call before starting threads. Existing arenas stay in use, and glibc ignores the call once the
    process has more than 8. It cannot be undone.
    """
    if _has_glibc() and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


@contextmanager
def trim_heap_periodically() -> Iterator[None]:
    """Return glibc's free pages to the system every `TRIM_INTERVAL_S`.

    `free` releases only the top of a heap, so the largest backlog so far would stay resident.
    """
    if not _has_glibc():
        yield
        return
    stopped, malloc_trim = threading.Event(), ctypes.CDLL(None).malloc_trim

    def trim_until_stopped() -> None:
        while not stopped.wait(TRIM_INTERVAL_S):
            malloc_trim(ctypes.c_size_t(0))

    thread = threading.Thread(target=trim_until_stopped, name="trim heap", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        with suppress(PythonFinalizationError):  # a generator's block can end at exit
            thread.join()


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


@contextmanager
def limit_library_threads() -> Iterator[None]:
    """Limit BLAS and OpenCV to one thread, and register `halt_compiler`.

    The nodes already occupy all cores, and on arrays this small a thread pool mostly busy-waits.
    """
    import cv2
    import scipy.linalg  # noqa: F401 (loads its own BLAS, so that the limit applies to it)
    from threadpoolctl import threadpool_limits

    atexit.unregister(halt_compiler)  # so that it is registered once
    atexit.register(halt_compiler)
    previous_thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        cv2.setNumThreads(previous_thread_count)


def halt_compiler() -> None:
    """The exit hook. Shutdown does not join a thread that is compiling a kernel, so this waits."""
    from flowprofile.stream.compute.cpu import acquire_compiler_lock

    acquire_compiler_lock()
