"""The process-wide side effects of the stream layer. Importing this module causes none."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from .redaction import RedactingHandler

MMAP_THRESHOLD_BYTES = 31 << 20  # just below glibc's 32 MiB limit on the dynamic threshold


def raise_malloc_trim_threshold() -> None:
    """Make glibc reuse the memory of freed frames. Page faults cost more than filling a frame.

    Freeing a block of up to 32 MiB raises the dynamic mmap threshold to its size, and the trim
    threshold to twice that: see mallopt(3).
    """
    np.empty(MMAP_THRESHOLD_BYTES, np.uint8)


@contextmanager
def defer_signals() -> Iterator[None]:
    """On the main thread, run the SIGINT and SIGTERM handlers after the block instead of in it.

    The compiler spends much of its time in finalizers and ctypes callbacks, where Python discards
    the `KeyboardInterrupt` or `SystemExit` that a handler raises.
    """
    pending_signals: list[int] = []
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            if callable(signal.getsignal(signal_number)):
                previous_handlers[signal_number] = signal.signal(
                    signal_number, lambda received, _: pending_signals.append(received)
                )
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        for pending_signal in pending_signals:
            signal.raise_signal(pending_signal)


def disable_onnx_runtime_telemetry() -> None:
    """Call before importing ONNX Runtime, which otherwise reports usage to Microsoft on load."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def disable_model_hub_telemetry() -> None:
    """Call before importing timm: `huggingface_hub` reads the variable at import."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def silence_onnx_export_loggers() -> None:
    """Limit the libraries behind `torch.onnx.export` to logging errors."""
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)


@cache
def install_ffmpeg_log_redaction() -> None:
    """Redact FFmpeg's log, which prints URLs with their passwords if a program enables it."""
    logging.getLogger("libav").addHandler(RedactingHandler())
