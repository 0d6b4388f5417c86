"""Conversion of decoded frames to RGB, as a player would display them.

Frames are rearranged to reach swscale's unscaled fast path. Its general path takes seven times as
long, and interpolates chroma differently at edges.
"""

from functools import cache
from typing import Any

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from .planes import BoxDownscaler, allocate_frame_like, get_plane_view

# FFmpeg's AVColorSpace values.
BT709 = 1
BT601 = 6
SUPPORTED_COLOR_MATRICES = (0, 1, 4, 5, 6, 7, 9)
# FFmpeg's AVColorTransferCharacteristic values.
PQ = 16
HLG = 18

FAST_PATH_FORMATS = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p")
# The formats of hardware decoders and webcams, each with the planar format of the same samples.
PLANAR_EQUIVALENTS = {
    "nv12": "yuv420p",
    "nv21": "yuv420p",
    "p010le": "yuv420p10le",
    "yuyv422": "yuv422p",
    "uyvy422": "yuv422p",
}

REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
TONE_CURVE_KNEE = 0.5  # fraction of reference white; brighter light is compressed, not clipped
LUT_SIZE = 1 << 16
REFERENCE_WHITE_LEVEL = 1 << 13  # in the uint16 linear light between the two lookup tables
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


class RgbConverter:
    """Converts one source's frames to upright RGB with square pixels, at most `width` wide.

    HDR frames are tone-mapped, and interlaced frames are deinterlaced.
    """

    def __init__(self, width: int | None) -> None:
        self._width = width
        self._layout: tuple[object, ...] = ()  # the frame properties at the last `_configure`
        # Each step has its own reformatter, which caches one swscale context.
        self._deinterleaver = VideoReformatter()
        self._scaler = VideoReformatter()
        self._color_converter = VideoReformatter()

    def convert_frame(self, frame: av.VideoFrame, pixel_aspect: float) -> np.ndarray:
        """Return (H, W, 3) uint8 RGB, which later calls do not overwrite."""
        if frame.colorspace not in SUPPORTED_COLOR_MATRICES:  # players infer it from the size
            is_hd = frame.width >= 1280 or frame.height > 576
            frame.colorspace = BT709 if is_hd else BT601
        layout = (
            *(frame.width, frame.height, frame.format.name, frame.rotation),
            *(frame.colorspace, frame.color_range, frame.color_trc, pixel_aspect),
        )
        if layout != self._layout:
            self._configure(frame, pixel_aspect)
            self._layout = layout
        rgb = self._scale_and_convert(frame)
        if frame.interlaced_frame:
            rgb = _blend_fields(rgb)
        return _apply_orientation(rgb, *self._orientation) if any(self._orientation) else rgb

    def _configure(self, frame: av.VideoFrame, pixel_aspect: float) -> None:
        self._orientation = _read_orientation(frame)
        # Pixels are made square by shortening one side, which avoids upsampling.
        width, height = frame.width * min(pixel_aspect, 1), frame.height / max(pixel_aspect, 1)
        display_width = height if self._orientation[0] else width
        scale = min(1, (self._width or display_width) / display_width)
        self._size = max(1, round(width * scale)), max(1, round(height * scale))
        self._downscaler = BoxDownscaler(self._convert_to_planar(frame), *self._size)

    def _convert_to_planar(self, frame: av.VideoFrame) -> av.VideoFrame:
        if planar_format := PLANAR_EQUIVALENTS.get(frame.format.name):
            return self._deinterleaver.reformat(frame, format=planar_format, threads=1)
        return frame

    def _scale_and_convert(self, frame: av.VideoFrame) -> np.ndarray:
        # Scaling the planes and then converting takes less than half as long as one combined step.
        scaled = self._downscaler.downscale_frame(self._convert_to_planar(frame))
        if (scaled.width, scaled.height) != self._size:
            scaled = self._scaler.reformat(
                scaled,
                *self._size,
                format="rgb24" if scaled.format.has_palette else None,
                interpolation=Interpolation.AREA,
                threads=1,
            )
        is_hdr = frame.color_trc in (PQ, HLG)
        converted = self._color_converter.reformat(
            _pad_to_even_height(scaled), format="rgb48le" if is_hdr else "rgb24", threads=1
        )
        rgb = converted.to_ndarray()[: scaled.height]
        return _apply_tone_mapping(rgb, frame.color_trc) if is_hdr else rgb


def _pad_to_even_height(frame: av.VideoFrame) -> av.VideoFrame:
    """Repeat the last row, if an odd height is all that excludes `frame` from the fast path."""
    if frame.height % 2 == 0 or frame.format.name not in FAST_PATH_FORMATS:
        return frame
    if frame.planes[0].line_size < 0:
        return frame
    padded = allocate_frame_like(frame, frame.width, frame.height + 1)
    for plane, padded_plane in zip(frame.planes, padded.planes, strict=True):
        source = get_plane_view(plane)[0, :, : plane.width]
        target = get_plane_view(padded_plane)[0, :, : plane.width]
        target[: plane.height], target[plane.height :] = source, source[-1]
    return padded


def _read_orientation(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    """Return the display matrix as (transpose, flip horizontally, flip vertically), in order."""
    matrix: Any = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
    # A point (x, y) is displayed at (ax + cy, bx + dy).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    return (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)


def _apply_orientation(rgb: np.ndarray, transpose: bool, flip_x: bool, flip_y: bool) -> np.ndarray:
    import cv2

    if transpose:
        rgb = cv2.transpose(rgb)
    return cv2.flip(rgb, -1 if flip_x and flip_y else int(flip_x)) if flip_x or flip_y else rgb


def _blend_fields(rgb: np.ndarray) -> np.ndarray:
    """Linear blend deinterlacing: a vertical [1, 2, 1] filter removes combing at moving edges."""
    import cv2

    return cv2.sepFilter2D(rgb, -1, np.ones(1), np.array([0.25, 0.5, 0.25]))


def _apply_tone_mapping(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Map (H, W, 3) uint16 HDR (ITU-R BT.2100, BT.2020 primaries) to uint8 BT.709.

    `transfer` is `PQ` or `HLG`. Without tone mapping, HDR has low contrast and saturation.
    """
    import cv2

    linear = _build_eotf_lut(transfer).take(signal)
    return _build_sdr_lut().take(np.asarray(cv2.transform(linear, BT2020_TO_BT709), np.uint16))


@cache
def _build_eotf_lut(transfer: int) -> np.ndarray:
    """(LUT_SIZE,) uint16: BT.2100's electro-optical transfer function, signal to linear light."""
    signal = np.linspace(0, 1, LUT_SIZE)
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        nits = 10_000 * ratio ** (1 / 0.1593017578125)
    else:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = 1000 * np.where(signal <= 0.5, signal**2 / 3, highlights) ** 1.2
    levels = np.rint(nits / REFERENCE_WHITE_NITS * REFERENCE_WHITE_LEVEL)
    return np.minimum(levels, LUT_SIZE - 1).astype(np.uint16)


@cache
def _build_sdr_lut() -> np.ndarray:
    """(LUT_SIZE,) uint8: linear light to gamma 2.4, with Reinhard compression above the knee."""
    linear, knee = np.arange(LUT_SIZE) / REFERENCE_WHITE_LEVEL, TONE_CURVE_KNEE
    excess = np.maximum(linear - knee, 0)
    compressed = np.minimum(linear, knee) + excess * (1 - knee) / (excess + 1 - knee)
    return np.rint(255 * compressed ** (1 / 2.4)).astype(np.uint8)
