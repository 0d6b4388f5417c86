"""MJPEG streams and snapshot URLs."""

import re
import time
from collections.abc import Iterator

import av
from av.codec.hwaccel import HWAccel

from ..frame import MAX_PIXELS
from .http_client import HttpBody, HttpClient
from .input import VideoInput
from .source import SourceError
from .timeouts import AdaptiveTimeout

JPEG_SIGNATURE = b"\xff\xd8\xff"
PNG_SIGNATURE = b"\x89PNG"
MAX_IMAGE_BYTES = 64 << 20
SNAPSHOT_INTERVAL_S = 0.2  # the minimum time between requests
START_OF_IMAGE, END_OF_IMAGE, START_OF_SCAN = 0xD8, 0xD9, 0xDA
# In entropy-coded data, 0xFF is followed by a stuffed 0, a restart marker or more 0xFF.
MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")


class JpegSplitter:
    """Finds JPEG images in a byte stream by their markers, and ignores what lies between them.

    FFmpeg's `mjpeg` demuxer does that too, but holds each image until the next one starts.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._offset = 0  # where the search for a marker resumes; 0 between images
        self._in_scan = False

    def split_images(self, data: bytes) -> Iterator[bytes]:
        """The images that `data` completes. A truncated one ends where the next starts."""
        buffer = self._buffer
        buffer += data
        while True:
            if not self._offset:
                start = buffer.find(JPEG_SIGNATURE)
                del buffer[: start if start >= 0 else -len(JPEG_SIGNATURE)]
                if start < 0:
                    return
                self._offset, self._in_scan = 2, False
            marker = MARKER.search(buffer, self._offset)
            if marker is None and len(buffer) <= MAX_IMAGE_BYTES:
                self._offset = max(self._offset, len(buffer) - 1)
                return
            start, end = marker.span() if marker else (len(buffer), len(buffer))
            code = buffer[end - 1] if marker else START_OF_IMAGE
            if code in (START_OF_IMAGE, END_OF_IMAGE):
                image = bytes(buffer[: end if code == END_OF_IMAGE else start])
                del buffer[: len(image)]
                self._offset = 0
                if self._in_scan:
                    yield image
            elif end + 2 > len(buffer):
                self._offset = start
                return
            else:  # skip the segment, which may hold a thumbnail with markers of its own
                self._offset = end + int.from_bytes(buffer[end : end + 2])
                self._in_scan |= code == START_OF_SCAN


class MjpegInput(VideoInput):
    """The images of an HTTP response. One that holds a single image is requested repeatedly."""

    has_timestamps = False

    def __init__(self, client: HttpClient, body: HttpBody, accelerator: HWAccel | None) -> None:
        super().__init__(client.source)
        self._client, self._body, self._accelerator = client, body, accelerator
        self._timeout = self.timeout = AdaptiveTimeout()
        self._decoders: dict[tuple[str, bool], av.VideoCodecContext] = {}

    def read_packets(self) -> Iterator[av.Packet]:
        for packet in self._timeout.measure_packets(map(av.Packet, self._poll_images())):
            packet.is_keyframe = True
            yield packet

    def _poll_images(self) -> Iterator[bytes]:
        requested_s = time.monotonic()
        while True:
            image_count = 0
            for image in self._read_images():
                image_count += 1
                yield image
            self._body.raise_error()
            if not image_count:
                raise SourceError(f"{self.source}: the response has no complete JPEG image")
            if image_count > 1:
                return
            self._body.close()
            time.sleep(max(0, requested_s + SNAPSHOT_INTERVAL_S - time.monotonic()))
            requested_s = time.monotonic()
            self._body = self._client.open_url(self._client.url, float(self._timeout))

    def _read_images(self) -> Iterator[bytes]:
        body, splitter = self._body, JpegSplitter()
        body.get_timeout_s = self._timeout.get_remaining_s
        if body.peek(len(PNG_SIGNATURE)) == PNG_SIGNATURE:
            yield body.peek(MAX_IMAGE_BYTES)
            return
        while data := body.read():
            yield from splitter.split_images(data)
        if body.content_type.startswith("image/"):  # a snapshot without an end marker
            yield from splitter.split_images(JPEG_SIGNATURE)

    def _run_decoder(self, packet: av.Packet | None) -> list[av.VideoFrame] | None:
        if packet is None:
            return []
        data = memoryview(packet)
        codec_name = "png" if data[: len(PNG_SIGNATURE)] == PNG_SIGNATURE else "mjpeg"
        try:
            decoder = self._get_decoder(codec_name, strict=data[-1] != END_OF_IMAGE)
            frames = decoder.decode(packet)
        except av.FFmpegError:
            return None
        self.pixel_aspect = float(decoder.sample_aspect_ratio or 1)
        return frames

    def _get_decoder(self, codec_name: str, *, strict: bool) -> av.VideoCodecContext:
        """A `strict` decoder rejects a truncated image, and accepts one that only lacks its end."""
        if (codec_name, strict) not in self._decoders:
            accelerator = self._accelerator if codec_name == "mjpeg" else None
            decoder = av.CodecContext.create(codec_name, "r", accelerator)
            assert isinstance(decoder, av.VideoCodecContext)
            decoder.thread_count = 1
            decoder.options = {
                "max_pixels": str(MAX_PIXELS),
                "err_detect": "explode" if strict else "0",
            }
            self._decoders[codec_name, strict] = decoder
        return self._decoders[codec_name, strict]

    def close(self) -> None:
        self._body.close()
        self._decoders.clear()
