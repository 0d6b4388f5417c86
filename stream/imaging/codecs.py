"""PNG and JPEG encoding. OpenCV is imported on first use, since reading a history needs none."""

import struct

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from .geometry import downscale_image

JPEG_QUALITY = 90
THUMBNAIL_QUALITY = 80
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_TITLE_OFFSET = 33  # bytes: the signature and the IHDR chunk come first
PNG_UP_FILTER = 2  # the filter type that subtracts the row above
DEFLATE_PREFIX_BYTES = 8


def encode_jpeg(
    rgb: NDArray[np.uint8], quality: int = JPEG_QUALITY, *, max_side: int | None = None
) -> bytes:
    """Encode an (H, W, 3) image, downscaled so that neither side exceeds `max_side` pixels."""
    import cv2

    image = downscale_image(rgb, max_side / max(rgb.shape[:2])) if max_side else rgb
    bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def downscale_jpeg(jpeg: bytes, width: int) -> bytes | None:
    """Re-encode `jpeg` at `width` pixels if it is wider. Returns None if it cannot be decoded."""
    import cv2

    bgr = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
    if bgr is None:
        return None
    if bgr.shape[1] <= width:
        return jpeg
    return encode_jpeg(downscale_image(bgr, width / bgr.shape[1])[..., ::-1], THUMBNAIL_QUALITY)


def encode_png(rgb: NDArray[np.uint8], *, title: str | None = None) -> bytes:
    """Encode an (H, W, 3) image, with the Up filter and ISA-L's Deflate.

    This takes a fraction of the time that OpenCV or Pillow takes for the same file size.
    """
    height, width, _ = rgb.shape
    rows = rgb.reshape(height, width * 3)
    scanlines = np.empty((height, 1 + width * 3), np.uint8)
    scanlines[:, 0] = PNG_UP_FILTER
    scanlines[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=scanlines[1:, 1:])
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8-bit RGB
    return b"".join(
        [
            PNG_SIGNATURE,
            _encode_chunk(b"IHDR", header),
            b"" if title is None else encode_title_chunk(title),
            _encode_chunk(b"IDAT", _deflate_deterministically(scanlines.ravel().data)),
            _encode_chunk(b"IEND", b""),
        ]
    )


def encode_title_chunk(title: str) -> bytes:
    """Return the iTXt chunk that `encode_png` writes at `PNG_TITLE_OFFSET` for `title`."""
    return _encode_chunk(b"iTXt", b"Title\0\0\0\0\0" + title.encode(errors="replace"))


def _deflate_deterministically(data: memoryview) -> bytes:
    """Compress to the same bytes on every call, which ISA-L's `compress` does not.

    At the start of a stream, its fast loop hashes the stream's address instead of the third
    byte. A prefix of 4 to 16 bytes is compressed by its other loop, which avoids that case.
    """
    compressor = isal_zlib.compressobj(1)
    prefix = compressor.compress(data[:DEFLATE_PREFIX_BYTES])
    prefix += compressor.flush(isal_zlib.Z_SYNC_FLUSH)
    return b"".join([prefix, compressor.compress(data[DEFLATE_PREFIX_BYTES:]), compressor.flush()])


def _encode_chunk(chunk_type: bytes, body: bytes) -> bytes:
    checksum = isal_zlib.crc32(body, isal_zlib.crc32(chunk_type))
    return b"".join([struct.pack(">I", len(body)), chunk_type, body, struct.pack(">I", checksum)])
