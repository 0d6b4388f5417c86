"""The interface of an open source: a demuxer that yields packets, and a decoder for them."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from typing import Self

import av

from .damage import DamageDetector, DecodedFrame
from .source import Source, SourceError
from .timeouts import AdaptiveTimeout

log = logging.getLogger(__name__)

DEFAULT_FPS = 25.0
DAMAGE_LOG_INTERVAL_S = 60


class VideoInput(ABC):
    """An open source. One thread may iterate `read_packets` while another calls `decode_packet`.

    Close it only after both threads have finished.
    """

    fps: float | None = None  # the rate that the source declares, if it is plausible
    duration_s: float | None = None  # None for a camera
    pixel_aspect = 1.0  # sample aspect ratio: a pixel's width over its height
    is_recording = False  # its end is final, not an outage
    timeout: AdaptiveTimeout | None = None  # a live source's read timeout
    has_timestamps = True  # if not, a live source's frames are timed by their arrival
    is_segmented = False  # packets arrive in bursts of several seconds, as in HLS
    is_spliceable = False  # a timestamp jump is a splice, not a pause, as in MPEG-TS
    has_undetectable_loss = False  # a lost frame can leave only a timestamp gap

    def __init__(self, source: Source) -> None:
        self.source = source
        self.damage_count = 0  # unreadable packets and damaged frames
        self._decoded_count = 0
        self._logged_damage_count = 0
        self._next_log_s = 0.0
        self._damage_detector = DamageDetector()

    @abstractmethod
    def read_packets(self) -> Iterator[av.Packet]:
        """Yield every packet until the source ends. Raises `SourceError` if reading fails."""

    @abstractmethod
    def _run_decoder(self, packet: av.Packet | None) -> list[av.VideoFrame] | None:
        """Return the frames that `packet` completes, or None if the decoder rejects it."""

    def decode_packet(self, packet: av.Packet | None) -> list[DecodedFrame]:
        """Return the frames that `packet` completes. None flushes the decoder.

        Damaged data affects only the frames that depend on it, and is logged.
        """
        if packet is not None:
            self._damage_detector.add_packet(packet)
        frames = self._run_decoder(packet)
        # Joining a stream between keyframes causes the same errors as damage.
        is_joining = not self._decoded_count and self.source.live
        if frames is None and not is_joining:
            self._damage_detector.add_error()
        decoded_frames = self._damage_detector.classify_frames(frames or [], flush=packet is None)
        if decoded_frames:
            self._decoded_count += len(decoded_frames)
            self.damage_count += sum(decoded.damaged for decoded in decoded_frames)
            has_new_damage = self.damage_count > self._logged_damage_count
            if has_new_damage and time.monotonic() >= self._next_log_s:
                self._log_damage()
        elif frames is None or any(frame.is_corrupt for frame in frames):
            self.damage_count += not is_joining
        return decoded_frames

    def decode_frames(self) -> Generator[DecodedFrame]:
        """Read and decode every packet."""
        for packet in self.read_packets():
            yield from self.decode_packet(packet)
        yield from self.finish_decoding()

    def finish_decoding(self) -> list[DecodedFrame]:
        """Flush the decoder at the end of the source. Raises `SourceError` if nothing decoded."""
        decoded_frames = self.decode_packet(None)
        if not self._decoded_count:
            cause = "it is damaged or encrypted" if self.damage_count else "it has no frames"
            raise SourceError(f"{self.source}: the video cannot be decoded: {cause}")
        if self.damage_count > self._logged_damage_count:
            self._log_damage()
        return decoded_frames

    def _log_damage(self) -> None:
        log.warning(
            "%s: damaged data, with frames lost or concealed (%d so far, by frame %d)",
            *(self.source, self.damage_count, self._decoded_count),
        )
        self._logged_damage_count = self.damage_count
        self._next_log_s = time.monotonic() + DAMAGE_LOG_INTERVAL_S

    def cancel_reading(self) -> None:  # noqa: B027 (optional)
        """Signal that no more packets will be decoded. Any thread may call it."""

    @abstractmethod
    def close(self) -> None:
        """Release the demuxer and decoder. FFmpeg crashes if another thread is still reading."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
