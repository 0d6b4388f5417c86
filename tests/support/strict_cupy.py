"""A fake of the CuPy API that the host code uses. It runs kernels on the CPU.

Like CuPy, it rejects operations that mix host and device arrays. It also rejects implicit
synchronization that CuPy allows, such as `float(array)`, and transfers during a graph capture.
"""

import ctypes
from types import SimpleNamespace

import numpy as np

from flowprofile.stream.compute import cuda, get_device


class ImplicitTransferError(TypeError):
    """Data crossed between host and device outside the transfer methods of `Device`."""


def _unwrap_device_arrays(value):
    if isinstance(value, DeviceArray):
        return value.values
    if isinstance(value, np.ndarray | list):
        raise ImplicitTransferError("a host array was used on the device")
    return tuple(map(_unwrap_device_arrays, value)) if isinstance(value, tuple) else value


def _raise_host_read(self, *arguments, **options):
    raise ImplicitTransferError("a device array was read on the host")


def _delegate_method(name):
    def method(self, *arguments, **options):
        result = getattr(self.values, name)(*_unwrap_device_arrays(arguments), **options)
        return None if result is None else DeviceArray(self.gpu, np.asarray(result))

    return method


class DeviceArray:
    __array__ = __bool__ = __float__ = __int__ = __index__ = __iter__ = tolist = item = (
        _raise_host_read
    )
    __getitem__, __setitem__ = _delegate_method("__getitem__"), _delegate_method("__setitem__")
    copy, reshape, astype, min, max, sum = map(
        _delegate_method, ["copy", "reshape", "astype", "min", "max", "sum"]
    )

    def __init__(self, gpu, values):
        self.gpu, self.values = gpu, values
        self.shape, self.dtype, self.nbytes = values.shape, values.dtype, values.nbytes
        self.ndim, self.size = values.ndim, values.size

    def __len__(self):
        return len(self.values)

    @property
    def data(self):
        return Pointer(self.gpu, self.values.ctypes.data)

    def set(self, host_array):
        assert (host_array.shape, host_array.dtype) == (self.shape, self.dtype), (
            "CuPy's set() does not convert"
        )
        assert self.values.flags.c_contiguous
        self.gpu.record_transfer(self.gpu.uploads, host_array.nbytes)
        self.values[...] = host_array

    def get(self, out=None):
        self.gpu.record_transfer(self.gpu.downloads, self.nbytes)
        out = np.empty(self.shape, self.dtype) if out is None else out
        out[...] = self.values
        return out


class Pointer:
    def __init__(self, gpu, address):
        self.gpu, self.address = gpu, address

    def __add__(self, offset):
        return Pointer(self.gpu, self.address + offset)

    def copy_from_host_async(self, address, size_bytes):
        self.gpu.record_transfer(self.gpu.uploads, size_bytes)
        ctypes.memmove(self.address, address, size_bytes)


class StrictGpu:
    """Fakes `cupy`, `cupyx`, a CUDA stream and the compiler. `device` is a real `CudaDevice`."""

    def __init__(self, monkeypatch):
        self.uploads, self.downloads = [], []  # bytes
        self.launch_count = self.replay_count = 0
        self._captured = None
        self.cuda = SimpleNamespace(Stream=lambda **_: self, get_current_stream=lambda: self)
        for name in ("cupy", "cupyx"):
            monkeypatch.setattr(cuda, name, self)
        monkeypatch.setattr(cuda, "get_raw_kernel", self._get_raw_kernel)
        self.device = cuda.CudaDevice()
        self.device.xp = self

    def record_transfer(self, sizes_bytes, size_bytes):
        assert self._captured is None, "a graph cannot contain a transfer"
        sizes_bytes.append(size_bytes)

    def empty(self, shape, dtype):
        return DeviceArray(self, np.full(shape, 77, dtype))

    def zeros(self, shape, dtype):
        return DeviceArray(self, np.zeros(shape, dtype))

    def ones(self, shape, dtype):
        return DeviceArray(self, np.ones(shape, dtype))

    def concatenate(self, arrays):
        return DeviceArray(self, np.concatenate(_unwrap_device_arrays(tuple(arrays))))

    def empty_pinned(self, shape, dtype):
        return np.empty(shape, dtype)

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        pass

    def record(self):
        return SimpleNamespace(done=True)

    def begin_capture(self):
        self._captured = []

    def end_capture(self):
        captured, self._captured = self._captured, None

        def launch():
            self.replay_count += 1
            for call in captured:
                self.run_kernel(*call)

        return SimpleNamespace(launch=launch)

    def run_kernel(self, kernel, shape, arguments):
        get_device("cpu").launch(kernel, shape, *arguments)

    def _get_raw_kernel(self, kernel):
        def launch(grid, block, arguments):
            rows, columns, *kernel_arguments = _unwrap_device_arrays(arguments)
            assert grid[0] * block[0] >= rows * columns
            assert 0 < grid[1] <= 65535
            call = (kernel, (grid[1], rows, columns), kernel_arguments)
            if self._captured is None:
                self.launch_count += 1
                self.run_kernel(*call)
            else:
                self._captured.append(call)

        return launch
