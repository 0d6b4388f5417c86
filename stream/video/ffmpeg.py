"""Opening and decoding a source with FFmpeg, and translating its errors."""

import errno
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import av
from av.codec.hwaccel import HWAccel, hwdevices_available
from av.container import InputContainer
from av.stream import Discard, Disposition

from flowprofile.stream.compute.cpu import count_usable_cores

from ..errors import DeviceError, InputError
from ..frame import MAX_PIXELS
from ..process import install_ffmpeg_log_redaction
from . import timeouts
from .damage import create_damage_detector
from .flush_recovery import FlushRecovery
from .hls import HlsLoader
from .http_client import HttpBody, diagnose_tls_failure, find_system_ca_file
from .image_directory import IMAGE_SUFFIXES
from .input import VideoInput
from .source import (
    NOT_FOUND_CAUSE,
    LoginError,
    Source,
    SourceError,
    create_login_error,
    describe_os_error,
)
from .timeouts import AdaptiveTimeout

Transport = Literal["tcp", "udp"]

TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")  # FFmpeg would render a text file as video
MAX_PLAUSIBLE_FPS = 500
MAX_CONSECUTIVE_READ_ERRORS = 100
MIN_THREADED_PIXELS = 700_000  # for smaller frames, thread switches cost more than they save


class FfmpegInput(VideoInput):
    """The main video stream of a file, a network stream or a local camera.

    Args:
        low_latency: disable frame threading, which delays each frame to use more cores.
        reader, uses_tls: see `open_container`. `close` also closes `reader`.
    """

    def __init__(
        self,
        source: Source,
        *,
        transport: Transport,
        hwaccel: str | None,
        low_latency: bool,
        reader: HttpBody | HlsLoader | None = None,
        uses_tls: bool = False,
    ) -> None:
        super().__init__(source)
        is_bursty = isinstance(reader, HlsLoader) or not source.live
        self._timeout = AdaptiveTimeout(timeouts.SEGMENT_TIMEOUT_S if is_bursty else None)
        self._reader = reader
        if isinstance(reader, HttpBody):
            reader.get_timeout_s = self._timeout.get_remaining_s
        self._container = open_container(
            source,
            transport=transport,
            hwaccel=hwaccel,
            timeout=self._timeout,
            reader=reader,
            uses_tls=uses_tls,
        )
        try:
            self._stream = _select_video_stream(self._container, source)
        except SourceError:
            self._container.close()
            if reader:
                reader.raise_error()
            raise
        if isinstance(reader, HlsLoader):
            reader.confirm_open()
        for stream in self._container.streams:
            if stream is not self._stream:
                stream.discard = Discard.all
        self._read_metadata()
        if isinstance(reader, HttpBody) and self.is_segmented:  # reads wait for whole fragments
            get_remaining_s = self._timeout.get_remaining_s
            reader.get_timeout_s = lambda: get_remaining_s() + timeouts.SEGMENT_TIMEOUT_S
        self._decoder = self._stream.codec_context
        self._decoder.options = {"max_pixels": str(MAX_PIXELS)}
        self._decoder.thread_type = "SLICE" if low_latency else "AUTO"
        pixel_count = self._decoder.height * self._decoder.width
        # AV1's decoder delays frames whenever it has threads. With slice threads, H.264's neither
        # conceals nor reports errors.
        single_threaded = pixel_count < MIN_THREADED_PIXELS or (
            low_latency and self._decoder.name in ("libdav1d", "h264")
        )
        self._decoder.thread_count = (
            1 if single_threaded else 2 if low_latency else _get_frame_thread_count()
        )
        self._flush_recovery = None if single_threaded or low_latency else FlushRecovery()
        self._damage_detector = create_damage_detector(self._decoder)

    def _read_metadata(self) -> None:
        stream, container_format = self._stream, self._container.format
        flags = av.format.Flags(container_format.flags)
        lacks_timestamps = av.format.Flags.no_timestamps in flags
        rates = [stream.guessed_rate, stream.average_rate][:: 1 if lacks_timestamps else -1]
        self.fps = next((float(r) for r in rates if r and float(r) < MAX_PLAUSIBLE_FPS), None)
        may_be_recording = not self.source.live or str(self.source).startswith("http")
        duration = self._container.duration
        if duration and duration > 0 and may_be_recording:
            self.duration_s = duration / av.time_base
            self.is_recording = True
        self.has_timestamps = not (lacks_timestamps or "jpeg" in container_format.name)
        codec_name = stream.codec_context.name
        self.has_undetectable_loss = self.has_timestamps and codec_name in ("h264", "hevc")
        self.is_spliceable = av.format.Flags.ts_discont in flags and container_format.name != "ogg"
        self.is_segmented = container_format.name == "hls" or "mp4" in container_format.name
        self._is_avi = container_format.name == "avi"
        if self.source.live:
            self.timeout = self._timeout
        # The container's aspect ratio overrides the codec's, which can change at a keyframe.
        self.pixel_aspect = float(stream.sample_aspect_ratio or 1)
        self._has_container_aspect = self.pixel_aspect != float(
            stream.codec_context.sample_aspect_ratio or 1
        )

    def read_packets(self) -> Iterator[av.Packet]:
        packets = self._demux_packets()
        return packets if self.source.on_disk else self._timeout.measure_packets(packets)

    def _demux_packets(self) -> Iterator[av.Packet]:
        """Yield packets. An error of `reader` takes precedence over the demuxer's."""
        failure = None
        try:
            yield from self._demux_skipping_errors()
        except SourceError as error:
            failure = error
        if self._reader:
            self._reader.raise_error()  # FFmpeg received only the end of the data
        if failure:
            raise failure

    def _demux_skipping_errors(self) -> Iterator[av.Packet]:
        error_count = 0
        while error_count < MAX_CONSECUTIVE_READ_ERRORS:
            try:
                for packet in self._container.demux(self._stream):
                    error_count = 0
                    if packet.size:  # an empty packet repeats a frame, but would flush the decoder
                        yield packet
                return
            except IndexError:  # PyAV raises it at the end, if streams appeared after the open
                return
            except av.FFmpegError as error:
                if self.source.kind != "file" or not isinstance(error, av.InvalidDataError):
                    failure = translate_ffmpeg_error(self.source, error)
                    break
            self.damage_count += not error_count
            error_count += 1
        else:
            return
        raise failure

    def _run_decoder(self, packet: av.Packet | None) -> list[av.VideoFrame] | None:
        try:
            frames = self._decoder.decode(packet)
        except av.FFmpegError:
            frames = None
        if self._flush_recovery:
            self._flush_recovery.record_decode(packet, frames or [])
        for frame in frames or []:
            # AVI stores no presentation times, and FFmpeg's guesses are out of order.
            frame.pts = frame.dts if self._is_avi else frame.best_effort_timestamp
            if frame.key_frame and not self._has_container_aspect:
                self.pixel_aspect = float(self._decoder.sample_aspect_ratio or 1)
        if packet is None:
            self._decoder.flush_buffers()  # ready for the next keyframe
        if packet is None and self._flush_recovery:
            recovered, damaged_count = self._flush_recovery.recover_frames(self._decoder)
            self.damage_count = max(self.damage_count + (frames is None), damaged_count)
            return (frames or []) + recovered
        return frames

    def cancel_reading(self) -> None:
        if isinstance(self._reader, HlsLoader):  # otherwise it records later segments as read
            self._reader.error = SourceError(f"{self.source}: reading was cancelled")

    def close(self) -> None:
        self._container.close()
        if self._reader:
            self._reader.close()
        # Free them now, even if a traceback still references self.
        del self._stream, self._decoder, self._flush_recovery, self._damage_detector


def _get_frame_thread_count() -> int:
    """Each frame thread waits for the previous frame, so even a few cores need 8 threads."""
    core_count = count_usable_cores()
    # FFmpeg advises at most 16.
    return 1 if core_count == 1 else min(max(core_count + 1, 8), 16)


def _select_video_stream(container: InputContainer, source: Source) -> av.VideoStream:
    """Return the stream that a player would choose, excluding cover art."""
    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams or container.format.name in TEXT_FORMATS:
        raise SourceError(f"{source}: it contains no video")
    streams = [stream for stream in streams if stream.codec_context is not None]
    if not streams:
        raise SourceError(f"{source}: there is no decoder for its video codec")
    best = container.streams.best("video")
    stream = next((stream for stream in streams if stream is best), streams[0])
    width, height = stream.codec_context.width, stream.codec_context.height
    if width * height > MAX_PIXELS:
        raise SourceError(f"{source}: {width}x{height} is over the limit of {MAX_PIXELS} pixels")
    return stream


def open_container(
    source: Source,
    *,
    transport: Transport,
    hwaccel: str | None,
    timeout: AdaptiveTimeout,
    reader: HttpBody | HlsLoader | None = None,
    uses_tls: bool = False,
) -> InputContainer:
    """Open `source`, or raise an error that contains no password, even in its chain of causes.

    With `reader`, FFmpeg takes the data from it and opens no connection. `uses_tls` says that an
    HTTP source is served over TLS, which its URL does not show if it is redirected.
    """
    install_ffmpeg_log_redaction()
    source.validate()
    if transport not in ("tcp", "udp"):
        raise InputError(f"the RTSP transport must be 'tcp' or 'udp', not {transport!r}")
    arguments = _build_open_arguments(source, transport, timeout)
    arguments["hwaccel"] = create_accelerator(hwaccel)
    inputs: list[Any] = [_get_ffmpeg_url(source, address) for address in source.get_addresses()]
    if isinstance(reader, HlsLoader):
        inputs = [reader.url]
        arguments |= {"format": "hls", "io_open": reader.open_file}
        arguments["container_options"] |= {"http_persistent": "0", "http_multiple": "0"}
        arguments["timeout"] = timeouts.SEGMENT_TIMEOUT_S, timeout
    elif reader:
        inputs = [reader]
        arguments["timeout"] = None  # the reader has its own
    elif uses_tls or inputs[0].startswith("rtsps:"):
        arguments["container_options"]["tls_verify"] = "1"
        # FFmpeg's GnuTLS looks only in /etc/pki.
        if ca_file := source.ca_file or find_system_ca_file():
            arguments["container_options"]["ca_file"] = ca_file
    if reader:  # without a list, a response in the concat or DASH format could name local files
        arguments["container_options"]["protocol_whitelist"] = "none"
    for file in inputs:
        try:
            return av.open(file, "r", **arguments)
        except av.FFmpegError as error:
            failure, is_io_error = translate_ffmpeg_error(source, error), error.errno == errno.EIO
        if not isinstance(failure, LoginError):
            break
    if reader:
        reader.raise_error()
    elif is_io_error and source.kind == "url":
        cause = diagnose_tls_failure(inputs[0], source.ca_file, timeouts.OPEN_TIMEOUT_S)
        failure = SourceError(f"{source}: {cause}") if cause else failure
    raise failure


def translate_ffmpeg_error(source: Source, error: av.FFmpegError) -> SourceError:
    """Return a user-facing error. Raise it outside the `except` block: `error` has the password."""
    if isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError):
        return create_login_error(source)
    cause = describe_os_error(error) if isinstance(error, OSError) else str(error.strerror)
    if isinstance(error, av.HTTPNotFoundError | av.HTTPBadRequestError):
        cause = NOT_FOUND_CAUSE
    elif isinstance(error, av.ExitError | TimeoutError):
        cause = "no answer in time"
    elif source.kind == "camera" and isinstance(error, FileNotFoundError):
        cause = "no such camera"
    elif isinstance(error, av.InvalidDataError | EOFError):
        cause = _diagnose_invalid_data(source)
    return SourceError(f"{source}: {cause}")


def _diagnose_invalid_data(source: Source) -> str:
    if source.kind != "file":
        return "no answer, or one that is not video"
    path = Path(source.get_addresses()[0])
    if path.is_file():
        with path.open("rb") as file:
            header = file.read(1 << 16)
        if not header:
            return "the file is empty"
        if header[4:8] == b"ftyp":
            if b"encv" in header:
                return "the video is encrypted"
            return "the file is damaged, or the recording stopped before its index was written"
    return "not a video file, or damaged"


def _get_ffmpeg_url(source: Source, address: str) -> str:
    if source.kind == "file":
        return f"file:{address}"  # otherwise cam1:00.mp4 would name a protocol
    if source.kind == "camera" and address.isdecimal() and sys.platform == "linux":
        return f"/dev/video{address}"
    return address


def _build_open_arguments(
    source: Source, transport: Transport, timeout: AdaptiveTimeout
) -> dict[str, Any]:
    if source.kind == "file":
        path = source.get_addresses()[0]
        # FFmpeg would read such a name as the pattern of an image sequence.
        is_pattern = "%" in path and path.lower().endswith(IMAGE_SUFFIXES)
        return {"container_options": {"pattern_type": "none"}} if is_pattern else {}
    if source.kind == "camera":
        if sys.platform == "darwin":
            return {"format": "avfoundation", "container_options": {"framerate": "30"}}
        if sys.platform == "linux":
            return {"format": "v4l2"}
        raise InputError(f"{source}: local cameras can be read on Linux and macOS only")
    options = {"analyzeduration": "100000", "fpsprobesize": "0"} if source.live else {}
    if source.get_addresses()[0].startswith("rtsp"):
        options |= {"rtsp_transport": transport, "allowed_media_types": "video"}
    open_timeout_s = timeouts.OPEN_TIMEOUT_S if source.live else timeouts.SEGMENT_TIMEOUT_S
    return {"container_options": options, "timeout": (open_timeout_s, timeout)}


def create_accelerator(name: str | None) -> HWAccel | None:
    """Return the hardware decoder `name`. For "auto", return the first that works, or None."""
    if name is None:
        return None
    available_names = hwdevices_available()
    if name != "auto" and name not in available_names:
        raise InputError(f"hwaccel is one of {', '.join(['auto', *available_names])}, not {name!r}")
    for candidate in available_names if name == "auto" else [name]:
        try:
            if av.CodecContext.create("h264", "r", HWAccel(candidate)).is_hwaccel:
                return HWAccel(candidate)
        except av.FFmpegError:
            continue
    if name != "auto":
        raise DeviceError(f"hwaccel {name!r}: this machine has no such decoder, or no driver")
    return None
