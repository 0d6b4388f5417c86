"""Selects the `VideoInput` for a source, and reads its frames."""

import copy
import io
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from os import PathLike, fspath
from pathlib import Path
from typing import NamedTuple

import av

from ..compute import DeviceName
from ..frame import Frame
from . import timeouts
from .ffmpeg import FfmpegInput, Transport, create_accelerator
from .frame_builder import FrameBuilder
from .hls import HlsLoader, StreamHistory, is_playlist
from .http_client import CHUNK_SIZE, HttpBody, HttpClient
from .image_directory import ImageDirectoryInput
from .input import VideoInput
from .mjpeg import JPEG_SIGNATURE, MAX_IMAGE_BYTES, PNG_SIGNATURE, JpegSplitter, MjpegInput
from .source import Source, SourceError

Location = Source | str | int | PathLike[str]

SIGNATURE_SIZE = 16
MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"
DASH_SIGNATURES = (b"<?xml", b"<MPD")
# MP4 or Matroska of unknown length is a recording if it ends, or exceeds the size, in this time.
DOWNLOAD_PROBE_S = 1.0
DOWNLOAD_PROBE_BYTES = 16 << 20


class VideoInfo(NamedTuple):
    """The metadata that a source declares. It may be wrong: use it only for estimates."""

    duration_s: float | None = None
    frames: int | None = None
    fps: float | None = None


def read_frames(
    source: Location,
    *,
    width: int | None = None,
    max_fps: float | None = None,
    transport: Transport = "tcp",
    hwaccel: str | None = None,
    device: DeviceName = "cpu",
    ca_file: str | PathLike[str] | None = None,
) -> Iterator[Frame]:
    """Iterate over the frames of `source` as a player would display them, with times from 0.

    A slow consumer loses no frame. For reconnecting, and for dropping frames under overload, use
    `Pipeline`.

    Args:
        source: a file, a directory of numbered images, a URL or a local camera's number.
        width: wider frames are downscaled to this width. No frame is upscaled.
        max_fps: frames beyond this rate are dropped.
        transport: the RTSP transport protocol.
        hwaccel: a hardware decoder such as "cuda", or "auto" for any that works.
        device: where the frames will be analyzed. For a GPU they are allocated in pinned memory.
        ca_file: a PEM file of the certificate authorities to trust, instead of the system's.

    Raises:
        SourceError: it cannot be read, or it is live and has stopped.
    """
    source = source if isinstance(source, Source) else Source(source)
    if ca_file is not None:
        source = copy.copy(source)
        source.ca_file = fspath(ca_file)
    source.validate()
    builder = FrameBuilder(camera="", width=width, max_fps=max_fps, device=device)

    def generate_frames() -> Iterator[Frame]:
        with open_input(
            source, transport=transport, hwaccel=hwaccel, low_latency=source.live
        ) as video_input:
            builder.attach_input(video_input)
            yield from builder.build_frames(video_input.decode_frames())
        if video_input.source.live and not video_input.is_recording:
            raise SourceError(f"{source}: the stream has stopped")

    return generate_frames()


def probe(source: Location) -> VideoInfo:
    """Read a recording's duration and frame rate, without decoding. A live source is not opened."""
    source = source if isinstance(source, Source) else Source(source)
    if source.live or (source.kind == "file" and Path(source.get_addresses()[0]).is_fifo()):
        return VideoInfo()
    with open_input(source) as video_input:
        frame_count = (
            round(video_input.duration_s * video_input.fps)
            if video_input.duration_s and video_input.fps
            else None
        )
        return VideoInfo(video_input.duration_s, frame_count, video_input.fps)


def open_input(
    source: Source,
    *,
    transport: Transport = "tcp",
    hwaccel: str | None = None,
    low_latency: bool = False,
    history: StreamHistory | None = None,
) -> VideoInput:
    """Open `source`. With `low_latency`, the decoder favors latency over throughput.

    Pass the same `history` at each reconnect, so that nothing is read twice.
    """
    if source.kind == "url" and source.get_addresses()[0].startswith("http"):
        history = history or StreamHistory()
        return _open_http_input(
            source, transport=transport, hwaccel=hwaccel, low_latency=low_latency, history=history
        )
    if source.kind == "directory":
        return ImageDirectoryInput(source)
    return FfmpegInput(source, transport=transport, hwaccel=hwaccel, low_latency=low_latency)


def _open_http_input(
    source: Source,
    *,
    transport: Transport,
    hwaccel: str | None,
    low_latency: bool,
    history: StreamHistory,
) -> VideoInput:
    """Select the input by the HTTP response, not the URL.

    The result's `source` is live if the response is endless.
    """
    source.validate()
    accelerator, client = create_accelerator(hwaccel), HttpClient(source)
    is_slow = not source.live or ".m3u8" in client.url.lower()
    open_timeout_s = timeouts.SEGMENT_TIMEOUT_S if is_slow else timeouts.OPEN_TIMEOUT_S
    with ExitStack() as cleanup:
        body = client.open_url(client.url, open_timeout_s)
        cleanup.callback(body.close)
        body.get_timeout_s = lambda: timeouts.SEGMENT_TIMEOUT_S
        video_input: VideoInput
        if _contains_images(body):
            client.source = source.as_live()
            video_input = MjpegInput(client, body, accelerator)
        else:
            body.raise_error()
            reader: HttpBody | HlsLoader | None = body
            is_recording, signature = False, body.peek(SIGNATURE_SIZE)
            if is_playlist(signature):
                reader, is_recording = HlsLoader(client, body, history), True  # unless `is_live`
            elif signature.startswith(DASH_SIGNATURES):
                body.close()
                reader = None  # FFmpeg's own client fetches the segments
            elif body.length is not None or _has_trailing_index(body):
                body.close()
                reader, is_recording = None, True  # FFmpeg's own client can seek
            elif _is_endless(source, body, history):
                source, history.is_live = source.as_live(), True
            else:
                is_recording = True
            video_input = FfmpegInput(
                source,
                transport=transport,
                hwaccel=hwaccel,
                low_latency=low_latency or source.live,
                reader=reader,
                uses_tls=any(url.startswith("https") for url in (client.url, body.url)),
            )
            video_input.is_recording |= is_recording
            if history.is_live:  # also fragmented MP4, which claims its first fragment's duration
                video_input.is_recording, video_input.duration_s = False, None
        cleanup.pop_all()
    return video_input


def _contains_images(body: HttpBody) -> bool:
    """Whether `body` is an MJPEG stream or a snapshot. A file of several JPEGs is neither."""
    if body.content_type.startswith("multipart/"):
        return True
    signature = body.peek(SIGNATURE_SIZE)
    if signature.startswith(JPEG_SIGNATURE) and body.length and body.content_type != "image/jpeg":
        return len(list(JpegSplitter().split_images(body.peek(MAX_IMAGE_BYTES)))) == 1
    return signature.lstrip().lower().startswith((b"--", b"content-", JPEG_SIGNATURE)) or (
        signature.startswith(PNG_SIGNATURE)
    )


def _has_trailing_index(body: HttpBody) -> bool:
    """Whether `body` is an MP4 whose `mdat` box precedes its `moov` box, and so needs a seek."""
    if body.peek(SIGNATURE_SIZE)[4:8] != b"ftyp":
        return False
    offset = 0
    while offset < CHUNK_SIZE:
        header = body.peek(offset + 8)[offset:]
        size, box_type = int.from_bytes(header[:4]), header[4:]
        if box_type in (b"mdat", b"moov") or size < 8:
            return box_type == b"mdat"
        offset += size
    return False


def _has_duration(data: bytes) -> bool:
    """Whether the Matroska header in `data` states a duration, which a live stream cannot."""
    options = {"probesize": "32"}
    with (
        suppress(av.FFmpegError),
        av.open(io.BytesIO(data), "r", "matroska", container_options=options) as container,
    ):
        return bool(container.duration)
    return False


def _is_endless(source: Source, body: HttpBody, history: StreamHistory) -> bool:
    """Whether a response of unknown length is a live stream."""
    signature = body.peek(SIGNATURE_SIZE)
    is_mp4 = signature[4:8] == b"ftyp"
    if source.is_endless or not (is_mp4 or signature.startswith(MATROSKA_SIGNATURE)):
        return source.live
    if history.is_live or (body.is_download and not source.live):
        return source.live
    data = body.peek(DOWNLOAD_PROBE_BYTES, duration_s=DOWNLOAD_PROBE_S)
    if is_mp4 and b"mvex" not in data[:CHUNK_SIZE]:  # not fragmented
        return False
    if not is_mp4 and _has_duration(data):
        return False
    return not (body.at_end and body.error is None) and len(data) < DOWNLOAD_PROBE_BYTES
