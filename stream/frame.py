"""One video frame, with its position in the stream."""

import math
import secrets
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .compute import Array, DeviceName, get_device
from .errors import InputError

MAX_PIXELS = 8192 * 8192


class Frame:
    """An immutable image that owns its pixels, so any number of consumers can share it.

    Args:
        pixels: (H, W) gray or (H, W, 3) RGB, which is copied. Integers run from 0 to 255
            (`uint16` to 65535) and floats from 0 to 1.
        time_s: the frame's time in its stream.
        index: its index in its stream, including dropped frames. If None, each consumer counts
            the frames that it receives.
        camera: the stream that it belongs to. Consumers keep one window for each name.
        restart: it is not continuous with the previous frame, as after a reconnect.
        segment: the id of the continuous run of frames that it belongs to. A pipeline assigns it
            at the source and at each cut. Unlike `restart`, it survives dropped frames.
        damaged: the decoder reported an error in it, or in a frame that it is predicted from.
        wall_s: the Unix time when it was read.
        device: where it will be analyzed. For a GPU the copy is made in pinned memory.
        adopt: take ownership of contiguous uint8 RGB `pixels` without a copy. The caller must
            not write to them again.
    """

    __slots__ = (
        "camera",
        "damaged",
        "index",
        "resident",
        "restart",
        "rgb",
        "segment",
        "size",
        "time_s",
        "wall_s",
    )

    def __init__(
        self,
        pixels: ArrayLike,
        time_s: float | None = None,
        *,
        index: int | None = None,
        camera: str = "",
        restart: bool = False,
        segment: str | None = None,
        damaged: bool = False,
        wall_s: float | None = None,
        device: DeviceName = "cpu",
        adopt: bool = False,
    ) -> None:
        source = _convert_to_uint8(np.asarray(pixels))
        if adopt and device == "cpu" and source.shape[2] == 3 and source.flags.c_contiguous:
            rgb = source.view()
        else:
            rgb = get_device(device).host_empty((*source.shape[:2], 3), np.uint8)
            rgb[...] = source
        rgb.flags.writeable = False
        self.rgb: NDArray[np.uint8] = rgb
        self.size: tuple[int, int] = rgb.shape[:2]  # (height, width)
        self.time_s = float(time_s) if time_s is not None and math.isfinite(time_s) else None
        self.index = index
        self.camera = camera
        self.restart = restart
        self.segment = segment
        self.damaged = damaged
        self.wall_s = wall_s
        # Cache of converted pixels: (device, representation) -> (batch array, row).
        self.resident: dict[tuple[object, str], tuple[Array, int]] = {}

    @property
    def gray(self) -> NDArray[np.uint8]:
        """(H, W) luma."""
        import cv2

        return np.asarray(cv2.cvtColor(self.rgb, cv2.COLOR_RGB2GRAY))

    def replace(self, **fields: Any) -> Self:
        """Return a frame that shares these pixels, with the attributes in `fields` replaced."""
        result = object.__new__(type(self))  # several times faster than copy.copy
        result.rgb, result.size, result.resident = self.rgb, self.size, self.resident
        result.camera, result.index, result.restart = self.camera, self.index, self.restart
        result.time_s, result.wall_s, result.damaged = self.time_s, self.wall_s, self.damaged
        result.segment = self.segment
        for name, value in fields.items():
            setattr(result, name, value)
        return result

    def mark_restart(self, previous_segment: str | None) -> Self:
        """Return this frame, with `restart` set if its `segment` is not `previous_segment`.

        Call after a queue that can drop frames, with the segment of the last frame received.
        """
        if self.restart or self.segment == previous_segment:
            return self
        return self.replace(restart=True)

    def __repr__(self) -> str:
        height, width = self.size
        return f"<Frame {self.index} of {self.camera!r}, {width}x{height}, at {self.time_s} s>"


def create_segment_id() -> str:
    """Return a random id for `Frame.segment`, unique across processes and machines."""
    return secrets.token_hex(8)


def _convert_to_uint8(pixels: np.ndarray) -> NDArray[np.uint8]:
    """Validate `pixels`, and convert them to (H, W, 1 or 3) uint8."""
    shape = pixels.shape
    if pixels.ndim == 2:
        pixels = pixels[:, :, None]
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3) or pixels.size == 0:
        raise InputError(
            f"pixels must have shape (height, width) or (height, width, 3), not {shape}"
        )
    if shape[0] * shape[1] > MAX_PIXELS:
        raise InputError(f"a {shape[1]}x{shape[0]} frame is over the limit of {MAX_PIXELS} pixels")
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype == np.uint16:
        return (pixels >> 8).astype(np.uint8)
    if pixels.dtype.kind not in "biuf":
        raise InputError(f"pixels must have a numeric dtype, not {pixels.dtype}")
    max_level = 255 if pixels.dtype.kind in "iu" else 1
    low, high = pixels.min(), pixels.max()
    if not (low >= 0 and high <= max_level):
        raise InputError(
            f"{pixels.dtype} pixels must range from 0 to {max_level}, not from {low} to {high}"
        )
    return np.rint(pixels * np.float32(255 / max_level)).astype(np.uint8)
