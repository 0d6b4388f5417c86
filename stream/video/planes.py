"""Direct access to the planes of a decoded frame, and box-filter downscaling of them."""

from typing import Any

import av
import numpy as np
from numpy import uint16

from ..compute import Array, get_device, i32, inline, kernel, u8

PLANAR_8_BIT_FORMATS = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "yuvj444p")


def get_plane_view(plane: Any) -> np.ndarray:
    """Return a (1, height, line_size) uint8 view of an `av.VideoPlane`, including row padding."""
    return np.frombuffer(plane, np.uint8).reshape(1, plane.height, plane.line_size)


def allocate_frame_like(frame: av.VideoFrame, width: int, height: int) -> av.VideoFrame:
    """Allocate an uninitialized frame with the pixel format, color matrix and range of `frame`."""
    result = av.VideoFrame(width, height, frame.format.name)
    result.colorspace, result.color_range = frame.colorspace, frame.color_range
    return result


@inline
def sum_2_columns(plane: Array, b: int, y: int, x: int) -> int:
    return i32(plane[b, y, 2 * x]) + i32(plane[b, y, 2 * x + 1])


@inline
def sum_3_columns(plane: Array, b: int, y: int, x: int) -> int:
    return i32(plane[b, y, 3 * x]) + i32(plane[b, y, 3 * x + 1]) + i32(plane[b, y, 3 * x + 2])


@kernel
def downscale_2x(b: int, y: int, x: int, result: Array, plane: Array) -> None:
    """Rounded 2×2 mean. `result` is (B, H, ≥W) uint8, and `plane` is (B, 2H, ≥2W) uint8."""
    total = sum_2_columns(plane, b, 2 * y, x) + sum_2_columns(plane, b, 2 * y + 1, x)
    result[b, y, x] = u8((total + 2) >> 2)


@kernel
def downscale_3x(b: int, y: int, x: int, result: Array, plane: Array) -> None:
    """Rounded 3×3 mean. `result` is (B, H, ≥W) uint8, and `plane` is (B, 3H, ≥3W) uint8."""
    total = sum_3_columns(plane, b, 3 * y, x) + sum_3_columns(plane, b, 3 * y + 1, x)
    total += sum_3_columns(plane, b, 3 * y + 2, x)
    result[b, y, x] = u8(uint16(total + 4) // uint16(9))  # the casts give 16-bit SIMD lanes, not 64


class BoxDownscaler:
    """Downscales planar YUV by a cascade of 2×2 and 3×3 box filters.

    It is several times faster than a general scaler. The output is as near to `width` × `height`
    as those factors allow, and never smaller.

    Args:
        frame: has the size and pixel format of every frame that will be downscaled.
    """

    def __init__(self, frame: av.VideoFrame, width: int, height: int) -> None:
        self._cpu = get_device("cpu")
        self._stages = []
        while factor := _select_factor(frame, width, height):
            frame = allocate_frame_like(frame, frame.width // factor, frame.height // factor)
            targets = [((1, p.height, p.width), get_plane_view(p)) for p in frame.planes]
            self._stages.append((downscale_2x if factor == 2 else downscale_3x, frame, targets))

    def downscale_frame(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Return the downscaled frame, which the next call overwrites."""
        for box_filter, output_frame, targets in self._stages:
            for plane, (shape, target) in zip(frame.planes, targets, strict=True):
                source = get_plane_view(plane)
                source.flags.writeable = False  # one argument type, so one compilation
                self._cpu.launch(box_filter, shape, target, source)
            frame = output_frame
        return frame


def load_kernels() -> None:
    """Load or compile both box filters now, so that a camera's first frame does not wait."""
    frame = av.VideoFrame(12, 12, "yuv420p")
    BoxDownscaler(frame, 2, 2).downscale_frame(frame)


def _select_factor(frame: av.VideoFrame, width: int, height: int) -> int | None:
    """Return the next stage's factor, which must also divide the chroma planes, or None."""
    if frame.format.name not in PLANAR_8_BIT_FORMATS or frame.planes[0].line_size < 0:
        return None
    max_factor = min(frame.width // width, frame.height // height)
    for factor in (2, 3) if max_factor in (4, 5, 8) else (3, 2):
        if factor <= max_factor and frame.width % (2 * factor) == frame.height % (2 * factor) == 0:
            return factor
    return None
