"""The thread that demuxes one connection to a live source.

Packets are read as they arrive, so the time that a packet waits in the queue is the decoder's lag,
independent of the camera's clock. FFmpeg's reads cannot be interrupted, so only this thread blocks
in them.
"""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import av

from flowprofile.stream.timing import MIN_PAUSE_S
from flowprofile.stream.video.input import DEFAULT_FPS, VideoInput

MAX_QUEUED_PACKETS = 512  # a full queue applies backpressure to the connection
SEGMENT_PLAYBACK_SPEED = 1.25  # faster than real time, so that no backlog of segments builds up
MAX_CATCH_UP_S = 0.1  # the most lateness that the pacer recovers with a burst


class ReceivedPacket(NamedTuple):
    packet: av.Packet
    received_s: float  # monotonic time


class EndOfStream(NamedTuple):
    error: Exception | None


DemuxItem = VideoInput | ReceivedPacket | EndOfStream


class DemuxThread:
    """Produces the open `VideoInput`, each `ReceivedPacket`, and then `EndOfStream`.

    If `open_input` fails, `EndOfStream` is the only item. The consumer must call `close`.
    """

    def __init__(self, open_input: Callable[[], VideoInput], *, name: str) -> None:
        self._items: queue.Queue[DemuxItem] = queue.Queue(MAX_QUEUED_PACKETS)
        self._closed = threading.Event()
        self._input: VideoInput | None = None
        threading.Thread(target=self._run, args=(open_input,), name=name, daemon=True).start()

    def get_item(self, timeout_s: float) -> DemuxItem | None:
        """Return the next item, or None after `timeout_s`."""
        try:
            return self._items.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def close(self) -> None:
        """Stop using the input. The thread closes it once its read returns or times out."""
        self._closed.set()
        self._items.shutdown(immediate=True)
        if self._input:
            self._input.cancel_reading()

    def _run(self, open_input: Callable[[], VideoInput]) -> None:
        with suppress(queue.ShutDown):
            try:
                self._input = open_input()
                self._items.put(self._input)
                self._enqueue_packets(self._input)
                self._items.put(EndOfStream(None))
            except Exception as error:  # after `close`, this `put` raises ShutDown too
                self._items.put(EndOfStream(error))
        if self._input is not None:
            self._closed.wait()  # the consumer may still be decoding
            self._input.close()

    def _enqueue_packets(self, video_input: VideoInput) -> None:
        fps, pacer = video_input.fps or DEFAULT_FPS, None
        if video_input.is_recording or not video_input.source.live:
            pacer = PacketPacer(fps, speed=1)
        elif video_input.is_segmented:
            pacer = PacketPacer(fps, speed=SEGMENT_PLAYBACK_SPEED)
        for packet in video_input.read_packets():
            if pacer:
                self._closed.wait(pacer.schedule_packet(packet))
            self._items.put(ReceivedPacket(packet, time.monotonic()))
        if pacer:
            self._closed.wait(1 / fps)  # the last frame's duration


class PacketPacer:
    """Delays a recording's packets according to their timestamps, to emulate a camera."""

    def __init__(self, fps: float, *, speed: float) -> None:
        self._interval_s, self._speed = 1 / fps, speed
        self._previous_timestamp_s: float | None = None
        self._deadline_s: float | None = None

    def schedule_packet(self, packet: av.Packet) -> float:
        """Return the delay in seconds before `packet` is due. Call once for each packet."""
        if packet.is_discard:  # decoded only as a reference for later frames
            return 0.0
        timestamp = packet.pts if packet.dts is None else packet.dts
        timestamp_s = None if timestamp is None else timestamp * float(packet.time_base)
        previous_s = self._previous_timestamp_s
        step_s = 0.0 if timestamp_s is None or previous_s is None else timestamp_s - previous_s
        if not 0 < step_s <= MIN_PAUSE_S:
            step_s = self._interval_s
        now_s = time.monotonic()
        deadline_s = now_s if self._deadline_s is None else self._deadline_s + step_s / self._speed
        self._previous_timestamp_s = timestamp_s
        self._deadline_s = max(deadline_s, now_s - MAX_CATCH_UP_S)
        return max(0.0, deadline_s - now_s)
