"""The CPU device: NumPy arrays, and kernels compiled by Numba.

Importing Numba takes a quarter of a second, so `numba_backend` is imported on first use.
"""

import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from .device import Device, Launch
from .kernel import Array, Kernel


def count_usable_cores() -> int:
    """Return the number of logical CPUs in this process's affinity mask."""
    return os.process_cpu_count() or 1


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a host function, to be compiled by Numba at its first call and cached on disk.

    Use it for small loops, where the overhead of a chain of NumPy calls would exceed the work.
    """

    @cache
    def get_dispatcher() -> Callable[..., Any]:
        from .numba_backend import ARITHMETIC_OPTIONS, create_dispatcher

        return create_dispatcher(function, **ARITHMETIC_OPTIONS)

    @wraps(function)
    def call_compiled(*arguments: Any) -> Any:
        return get_dispatcher()(*arguments)

    return cast(Function, call_compiled)


def acquire_compiler_lock() -> None:
    """Wait for the compilation in progress, and block all other threads from starting one.

    Call before the interpreter exits: a daemon thread that is compiling would crash when LLVM is
    finalized. The lock is never released. This does not import Numba.
    """
    backend = sys.modules.get(f"{__package__}.numba_backend")
    # A backend that is still being imported has compiled nothing.
    if compiler_lock := getattr(backend, "global_compiler_lock", None):
        compiler_lock.acquire()


class CpuDevice(Device):
    """Runs each launch on the calling thread, without the GIL."""

    name = "cpu"
    xp = np
    batch_pixels = 1 << 17  # a larger batch is evicted from the cache between two launches
    max_batch = 16

    def __init__(self) -> None:
        self._loops: dict[Kernel, Callable[..., None]] = {}

    def launch(self, kernel: Kernel, shape: tuple[int, int, int], *arguments: Any) -> None:
        if kernel not in self._loops:
            from .numba_backend import create_loop

            self._loops.setdefault(kernel, create_loop(kernel).function)
        if float in map(type, arguments):
            arguments = tuple(
                np.float32(argument) if type(argument) is float else argument
                for argument in arguments
            )
        self._loops[kernel](*shape, *arguments)

    def record(self, launches: Sequence[Launch]) -> Callable[[int], None]:
        from .numba_backend import RecordedLaunchSequence

        return RecordedLaunchSequence(launches)

    def host_empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return np.empty(shape, dtype)

    def upload(self, array: np.ndarray) -> Array:
        return array

    def stack(self, arrays: Sequence[np.ndarray]) -> Array:
        batch = arrays[0][None] if len(arrays) == 1 else np.stack(arrays)
        batch.flags.writeable = False
        return batch

    def write(self, target: Array, values: np.ndarray) -> None:
        target[...] = values

    def download(self, array: Array) -> np.ndarray:
        return array
