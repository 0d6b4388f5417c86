"""Recovery of the frames that a multithreaded decoder loses at the end of a damaged file.

With frame threads, a file's last packets are still being decoded when the decoder is flushed. If
one of them is damaged, PyAV discards every frame after it, and may not report an error.
"""

from collections import deque

import av

MAX_RETAINED_BYTES = 64 << 20
MAX_PACKETS_IN_FLIGHT = 32  # more than the decoder's threads can hold


class FlushRecovery:
    """Retains the packets since a recent keyframe, to decode them again on a single thread."""

    def __init__(self) -> None:
        self._packets: list[av.Packet] = []
        self._retained_bytes = 0
        self._missing_frame_count = 0  # packets in, minus frames out
        self._recent_pts: deque[int] = deque(maxlen=MAX_PACKETS_IN_FLIGHT)

    def record_decode(self, packet: av.Packet | None, frames: list[av.VideoFrame]) -> None:
        """Record that the decoder received `packet` and returned `frames`."""
        self._missing_frame_count -= len(frames)
        for frame in frames:
            if frame.pts is not None:
                self._recent_pts.append(frame.pts)
        if packet is None:
            return
        self._missing_frame_count += not packet.is_discard
        if packet.is_keyframe and len(self._packets) > 2 * MAX_PACKETS_IN_FLIGHT:
            completed = enumerate(self._packets[:-MAX_PACKETS_IN_FLIGHT])
            start = max((index for index, old in completed if old.is_keyframe), default=0)
            del self._packets[:start]
            self._retained_bytes = sum(retained.size for retained in self._packets)
        self._packets.append(packet)
        self._retained_bytes += packet.size
        if self._retained_bytes > MAX_RETAINED_BYTES:
            self._packets, self._retained_bytes = [], 0

    def recover_frames(self, original: av.VideoCodecContext) -> tuple[list[av.VideoFrame], int]:
        """Return the frames that the decoder `original` lost, and the number of damaged packets."""
        if self._missing_frame_count <= 0 or not self._recent_pts:
            return [], 0
        decoder = av.CodecContext.create(original.name, "r")
        assert isinstance(decoder, av.VideoCodecContext)
        decoder.extradata, decoder.thread_count = original.extradata, 1
        decoder.flags = original.flags
        decoder.width, decoder.height = original.width, original.height
        while self._packets and not self._packets[0].is_keyframe:
            del self._packets[0]
        recovered, damaged_count, last_pts = [], 0, max(self._recent_pts)
        for packet in [*self._packets, None]:
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError:
                damaged_count += 1
            else:
                recovered += [f for f in frames if f.pts is not None and f.pts > last_pts]
        for frame in recovered:
            frame.time_base = self._packets[0].time_base
        return recovered, damaged_count
