"""Every process-wide side effect of the commands: signals, logging, garbage collection and exit.

Importing this module changes nothing.
"""

import gc
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from flowprofile.stream.redaction import redact_credentials

CLI_COMMAND = [sys.executable, "-c", "from flowprofile.tools.cli import main; main()"]
GC_DELAY_S = 2.0


class SignalHandler:
    """Turns SIGINT, SIGTERM and, with `reloads`, SIGHUP into flags.

    No signal then interrupts a clean-up, except that a second SIGINT kills the process.

    Attributes:
        exit_code: set by SIGINT or SIGTERM.
        on_stop: called on SIGINT or SIGTERM. It must be safe in a signal handler.
        reload_requested: set by SIGHUP; the main loop clears it.
    """

    def __init__(self, *, reloads: bool) -> None:
        self.exit_code: int | None = None
        self.on_stop: Callable[[], None] = lambda: None
        self.reload_requested = False
        signal.signal(signal.SIGINT, self._handle_sigint)
        signal.signal(signal.SIGTERM, self._handle_sigterm)
        if reloads and hasattr(signal, "SIGHUP"):
            signal.signal(signal.SIGHUP, self._handle_sighup)

    @contextmanager
    def exit_on_stop(self) -> Iterator[None]:
        """Raise `SystemExit` on SIGINT or SIGTERM. For a long block that needs no clean-up."""
        previous, self.on_stop = self.on_stop, lambda: sys.exit(self.exit_code)
        try:
            if self.exit_code is not None:
                self.on_stop()
            yield
        finally:
            self.on_stop = previous

    def _handle_sigint(self, signal_number: int, frame: FrameType | None) -> None:
        self.exit_code = 128 + signal_number
        signal.signal(signal_number, signal.SIG_DFL)
        self.on_stop()

    def _handle_sigterm(self, signal_number: int, frame: FrameType | None) -> None:
        self.exit_code = 0
        self.on_stop()

    def _handle_sighup(self, signal_number: int, frame: FrameType | None) -> None:
        self.reload_requested = True


def exit_on_sigterm(exit_code: int = 0) -> None:
    """Make SIGTERM unwind the stack and exit with `exit_code`."""
    signal.signal(signal.SIGTERM, lambda signal_number, frame: sys.exit(exit_code))


def ignore_sigint() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def ignore_sighup() -> None:
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


def limit_blas_threads() -> None:
    """Call before NumPy is imported. Idle BLAS threads spin, and no matrix here gains from them."""
    for library in ("OPENBLAS", "MKL", "OMP"):
        os.environ.setdefault(f"{library}_NUM_THREADS", "1")


@contextmanager
def delay_garbage_collection() -> Iterator[None]:
    """Disable the cycle collector for `GC_DELAY_S`. During imports it costs a sixth of the time."""
    timer = threading.Timer(GC_DELAY_S, gc.enable)
    timer.daemon = True
    gc.disable()
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def exit_process(exit_code: int) -> None:
    """The last `atexit` callback: skip the parts of finalization that are slow or unsafe."""
    if "triton" not in sys.modules:  # it comes with PyTorch, and reports frozen objects as leaks
        gc.freeze()  # collecting Numba's objects takes 0.2 s
    # A thread that is still compiling or reading would crash when its library is unloaded.
    if threading.active_count() > 1:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(exit_code)


def configure_logging() -> None:
    """Send logs and uncaught exceptions of threads to standard error."""
    logging.basicConfig(handlers=[_StderrHandler()])
    logging.getLogger("flowprofile").setLevel(logging.INFO)
    threading.excepthook = lambda arguments: print_traceback(arguments.exc_value)


def print_traceback(error: BaseException | None) -> None:
    """Print the traceback of `error` to standard error, with credentials redacted."""
    for line in "".join(traceback.format_exception(error)).splitlines():
        print(redact_credentials(line), file=sys.stderr)


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a closed terminal or a full log file must not stop a run
            print(record.getMessage(), file=sys.stderr, flush=True)
            if record.exc_info:
                print_traceback(record.exc_info[1])
