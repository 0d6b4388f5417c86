"""The CUDA device: CuPy arrays, uploads from pinned memory, and CUDA graphs.

All work is queued on the default stream, so it is ordered across threads.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import cupyx
import numpy as np
from numpy.typing import DTypeLike

from .cuda_codegen import get_raw_kernel
from .device import Device, Launch
from .kernel import Array, Kernel

THREADS_PER_BLOCK = 256
MIN_PINNED_DOWNLOAD_BYTES = 1 << 16


class CudaDevice(Device):
    """Queues each launch asynchronously on the current GPU. `download` synchronizes."""

    name = "cuda"
    xp = cupy
    batch_pixels = 1 << 25
    max_batch = 128

    def __init__(self) -> None:
        # (CUDA event, source arrays) of each asynchronous upload that may be incomplete.
        self._pending_uploads: list[tuple[Any, Sequence[np.ndarray]]] = []
        self._lock = threading.Lock()

    def describe(self) -> str:
        runtime = cupy.cuda.runtime
        properties = runtime.getDeviceProperties(runtime.getDevice())
        return (
            f"{properties['name'].decode()}, {properties['totalGlobalMem'] / 2**30:.0f} GiB, "
            f"CUDA {runtime.driverGetVersion() // 1000}, CuPy {cupy.__version__}"
        )

    def launch(self, kernel: Kernel, shape: tuple[int, int, int], *arguments: Any) -> None:
        batch_size, row_count, column_count = shape
        if batch_size and row_count and column_count:
            grid = (-(-row_count * column_count // THREADS_PER_BLOCK), batch_size)
            raw_kernel = get_raw_kernel(kernel)
            raw_kernel(grid, (THREADS_PER_BLOCK,), (row_count, column_count, *arguments))

    def record(self, launches: Sequence[Launch]) -> Callable[[int], None]:
        launch_all = super().record(launches)
        graphs: dict[int, Any] = {}  # by batch size

        def replay_launches(batch_size: int) -> None:
            if batch_size in graphs:
                graphs[batch_size].launch()
                return
            launch_all(batch_size)  # this also compiles, which is not allowed during a capture
            with cupy.cuda.Stream(non_blocking=True) as stream:
                stream.begin_capture()
                launch_all(batch_size)
                graphs[batch_size] = stream.end_capture()

        return replay_launches

    def host_empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return cupyx.empty_pinned(shape, dtype)

    def upload(self, array: np.ndarray) -> Array:
        target = cupy.empty(array.shape, array.dtype)
        target.set(array)
        return target

    def stack(self, arrays: Sequence[np.ndarray]) -> Array:
        batch = cupy.empty((len(arrays), *arrays[0].shape), arrays[0].dtype)
        pointer, size_bytes = batch.data, arrays[0].nbytes
        for index, array in enumerate(arrays):
            (pointer + index * size_bytes).copy_from_host_async(array.ctypes.data, size_bytes)
        self._retain_until_uploaded(arrays)
        return batch

    def _retain_until_uploaded(self, arrays: Sequence[np.ndarray]) -> None:
        """Reference `arrays` until their upload completes, so that their memory is not reused."""
        event = cupy.cuda.get_current_stream().record()
        with self._lock:
            incomplete = [upload for upload in self._pending_uploads if not upload[0].done]
            self._pending_uploads = [*incomplete, (event, arrays)]

    def write(self, target: Array, values: np.ndarray) -> None:
        target.set(values)

    def download(self, array: Array) -> np.ndarray:
        if array.nbytes < MIN_PINNED_DOWNLOAD_BYTES:
            return array.get()
        return array.get(out=cupyx.empty_pinned(array.shape, array.dtype))
