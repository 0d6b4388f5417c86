"""Buffered standard output, so that a paused reader blocks no other sink."""

import errno
import logging
import math
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from flowprofile.nodes.core.message import Message
from flowprofile.stream.errors import FlowprofileError

from .formatting import pluralize

log = logging.getLogger(__name__)

STDOUT_DESCRIPTOR = 1
MAX_LINE_COUNT = 16_384  # beyond it, live cameras' non-critical lines are dropped
MAX_CRITICAL_LINE_COUNT = 4 * MAX_LINE_COUNT  # beyond it, only their final statuses are kept
MAX_FILE_LINE_COUNT = 256  # beyond it, files wait
MAX_LINE_AGE_S = 60.0  # bounds the lag of a reader that is slower than the live cameras
CHUNK_LINE_COUNT = 128
FLUSH_TIMEOUT_S = 0.25  # how long a stop, or the final report, waits for the reader


def write_lines(lines: Iterable[bytes]) -> bool:
    """Write to standard output. Return False if the reader has closed the pipe, as `head` does.

    This bypasses `sys.stdout`, whose lock a blocked thread would hold when Python exits.
    """
    remaining = memoryview(b"".join(lines))
    try:
        while remaining:
            remaining = remaining[os.write(STDOUT_DESCRIPTOR, remaining) :]
    except OSError as error:
        if error.errno == errno.EPIPE:
            return False
        raise FlowprofileError(f"standard output: {error.strerror}") from None
    return True


class _Line(NamedTuple):
    format: Callable[[], bytes]
    camera: str
    lossless: bool
    is_periodic_status: bool
    expires_s: float  # by the monotonic clock


class LineWriter:
    """Writes lines in order on a thread of its own. Always `close` it.

    Attributes:
        pipe_closed: the reader has closed the pipe.
        dropped_lines: by camera, the lines that the reader was too slow for.
    """

    def __init__(self) -> None:
        self.pipe_closed = False
        self.dropped_lines: Counter[str] = Counter()
        self._lines: deque[_Line] = deque()
        self._file_line_counts: Counter[str] = Counter()
        self._file_line_count = 0
        self._is_writing = self._closed = False
        self._error: FlowprofileError | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._write_chunks, name="stdout", daemon=True)

    def add_line(self, message: Message, format_line: Callable[[], bytes]) -> None:
        """Queue the line for `message` without blocking. Raises the error of an earlier write."""
        self._raise_error()
        critical, lossless = message.is_critical, not message.live
        max_count: float = MAX_CRITICAL_LINE_COUNT if critical else MAX_LINE_COUNT
        if lossless or (critical and message.kind == "status"):
            max_count = math.inf
        expires_s = math.inf if critical or lossless else time.monotonic() + MAX_LINE_AGE_S
        with self._changed:
            if self._closed:
                return
            line = _Line(
                format_line, message.camera, lossless, message.is_periodic_status, expires_s
            )
            if len(self._lines) >= max_count:
                self._count_drop(line)
                return
            self._lines.append(line)
            self._count_file_line(line, 1)
            self._changed.notify_all()
            if not self._thread.ident:
                self._thread.start()

    def is_congested(self, camera: str) -> bool:
        """Whether the file `camera` must wait for the reader."""
        is_full = self._file_line_count > MAX_FILE_LINE_COUNT and not self._closed
        return is_full and self._file_line_counts[camera] > 0

    def wait_for_capacity(self, camera: str) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.is_congested(camera))

    def flush(self, timeout_s: float | None = None) -> bool:
        """Whether nothing is left to write within `timeout_s`. Raises the error of a write."""
        with self._changed:
            is_done = self._changed.wait_for(self._is_idle, timeout_s)
        self._raise_error()
        return is_done

    def close(self, timeout_s: float = 0) -> None:
        """Drop the lines left after `timeout_s`. A blocked write ends with the process."""
        with self._changed:
            self._changed.wait_for(self._is_idle, timeout_s)
            self._closed = True
            for line in self._lines:
                self._count_drop(line)
            self._lines.clear()
            self._changed.notify_all()

    def log_drops(self) -> None:
        if not (self.pipe_closed or self._error) and (line_count := self.dropped_lines.total()):
            log.warning("Dropped %s: standard output was not read", pluralize(line_count, "line"))

    def _is_idle(self) -> bool:
        return self._closed or not (self._lines or self._is_writing)

    def _raise_error(self) -> None:
        if self._error:
            raise self._error

    def _count_drop(self, line: _Line) -> None:
        if not line.is_periodic_status:
            self.dropped_lines[line.camera] += 1

    def _count_file_line(self, line: _Line, change: int) -> None:
        if line.lossless:
            self._file_line_counts[line.camera] += change
            self._file_line_count += change

    def _take_chunk(self) -> list[_Line]:
        """Block until there are lines to write. Empty once the writer is closed."""
        chunk: list[_Line] = []
        with self._changed:
            while not (chunk or self._closed):
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._lines or self._closed)
                while self._lines and len(chunk) < CHUNK_LINE_COUNT:
                    self._count_file_line(line := self._lines.popleft(), -1)
                    if line.expires_s < time.monotonic():
                        self._count_drop(line)
                    else:
                        chunk.append(line)
                self._is_writing = True
        return chunk

    def _write_chunks(self) -> None:
        try:
            while not self.pipe_closed and (chunk := self._take_chunk()):
                self.pipe_closed = not write_lines(line.format() for line in chunk)
        except FlowprofileError as error:
            self._error = error
        finally:
            self.close()
