"""Resolution of a device name to a `Device`."""

import ctypes
import logging
import pkgutil
import sys
from functools import cache
from typing import Literal

from flowprofile.stream.errors import DeviceError, FlowprofileError, InputError, require_extra

from .cpu import CpuDevice
from .device import Device

DeviceName = Literal["auto", "cpu", "cuda"] | Device

# An entry point that takes a `Device` and raises `DeviceError` if it computes wrong results. It
# runs the algorithms that are built on this package, so it is resolved by name, on first use.
DEVICE_VALIDATOR = "flowprofile.stream.selfcheck:validate_device"

log = logging.getLogger(__name__)


@cache
def get_device(name: DeviceName = "auto") -> Device:
    """Return this process's single `Device` for "cpu" or "cuda". A `Device` is returned as is.

    "auto" selects the GPU if there is one and every kernel gives the CPU's result on it.
    """
    if isinstance(name, Device):
        return name
    if name == "cpu":
        return CpuDevice()
    if name == "cuda":
        return _create_cuda_device()
    if name == "auto":
        return _find_validated_gpu() or get_device("cpu")
    raise InputError(f"device must be 'auto', 'cpu' or 'cuda', not {name!r}")


def _create_cuda_device() -> Device:
    require_extra("device 'cuda'", "gpu", "cupy")
    import cupy

    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise DeviceError(f"device 'cuda': no usable GPU ({error})") from error
    from .cuda import CudaDevice

    return CudaDevice()


def _find_validated_gpu() -> Device | None:
    """Return the CUDA device, or None if there is none or it fails `DEVICE_VALIDATOR`."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None  # no driver: skip the import of CuPy, which takes half a second
    try:
        gpu = get_device("cuda")
        pkgutil.resolve_name(DEVICE_VALIDATOR)(gpu)
    except FlowprofileError as error:
        log.warning("Using the CPU: %s", error)
        return None
    return gpu
