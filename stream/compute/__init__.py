"""Per-pixel kernels, written once and compiled for the CPU (Numba) or for a GPU (CuPy)."""

from .device import Device, Launch
from .kernel import Array, Kernel, f32, f64, i32, i64, inline, kernel, narrow_kernel, u8
from .selection import DeviceName, get_device

__all__ = [
    "Array",
    "Device",
    "DeviceName",
    "Kernel",
    "Launch",
    "f32",
    "f64",
    "get_device",
    "i32",
    "i64",
    "inline",
    "kernel",
    "narrow_kernel",
    "u8",
]
