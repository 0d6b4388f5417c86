"""The interface that the algorithms use to allocate arrays and to launch kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .kernel import Array, Kernel


class Launch(NamedTuple):
    """A kernel call over `row_count` × `column_count` positions of each element of a batch."""

    kernel: Kernel
    row_count: int
    column_count: int
    arguments: tuple[Any, ...]


class Device(ABC):
    """A processor with its memory. Data is transferred to and from it only by these methods."""

    name: str
    xp: Any  # the array module: numpy or cupy
    batch_pixels: int  # the most efficient number of pixels per launch
    max_batch: int  # frames per launch

    @abstractmethod
    def launch(self, kernel: Kernel, shape: tuple[int, int, int], *arguments: Any) -> None:
        """Run `kernel(b, y, x, *arguments)` for every index of `shape`, in unspecified order.

        `arguments` are this device's arrays, and scalars. A Python int or float has 32 bits on a
        GPU, so pass wider values as NumPy scalars.
        """

    def record(self, launches: Sequence[Launch]) -> Callable[[int], None]:
        """Return a function that takes a batch size and runs `launches` in order."""

        def replay_launches(batch_size: int) -> None:
            for kernel, row_count, column_count, arguments in launches:
                self.launch(kernel, (batch_size, row_count, column_count), *arguments)

        return replay_launches

    @abstractmethod
    def host_empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Allocate uninitialized host memory that is fastest to upload: pinned, for a GPU."""

    @abstractmethod
    def upload(self, array: np.ndarray) -> Array:
        """Copy `array` to the device. The CPU returns `array` itself."""

    @abstractmethod
    def stack(self, arrays: Sequence[np.ndarray]) -> Array:
        """Upload host `arrays` of one shape as a read-only batch with a new leading axis."""

    @abstractmethod
    def write(self, target: Array, values: np.ndarray) -> None:
        """Copy host `values` to a contiguous device array of the same shape and dtype."""

    @abstractmethod
    def download(self, array: Array) -> np.ndarray:
        """Wait for queued work, and copy `array` to the host. The CPU returns `array` itself."""

    def describe(self) -> str:
        """Return a human-readable description of the hardware."""
        return self.name

    def get_batch_size(self, pixel_count: int) -> int:
        """Return the number of frames of `pixel_count` pixels that one launch processes."""
        return max(1, min(self.max_batch, self.batch_pixels // pixel_count))
