"""Timeouts for opening a network source and for reading its packets."""

import time
from collections import deque
from collections.abc import Iterator

import av

OPEN_TIMEOUT_S = 6
READ_TIMEOUT_S = 4  # a live source that sends nothing for this long is offline
SEGMENT_TIMEOUT_S = 20  # HLS and downloads arrive in bursts
INITIAL_TIMEOUT_S = 15  # until the packet interval is known
MAX_TIMEOUT_S = 60
TIMEOUT_INTERVAL_COUNT = 2.5  # packet intervals without a packet that are a timeout
# When a read times out, FFmpeg first returns its buffered packet, which would reset the consumer's
# timer. So FFmpeg's timeout is this multiple of the consumer's.
READ_TIMEOUT_FACTOR = 1.25


class AdaptiveTimeout:
    """A read timeout that follows a source's packet interval, and is at least `min_timeout_s`."""

    def __init__(self, min_timeout_s: float | None = None) -> None:
        self._min_timeout_s = min_timeout_s or READ_TIMEOUT_S
        self.timeout_s = max(self._min_timeout_s, INITIAL_TIMEOUT_S)
        self._read_started_s = time.monotonic()

    def __float__(self) -> float:
        """The timeout for FFmpeg. PyAV converts its `timeout` argument again before each read."""
        return READ_TIMEOUT_FACTOR * self.timeout_s

    def get_remaining_s(self) -> float:
        """The time left for the read in progress."""
        return self._read_started_s + float(self) - time.monotonic()

    def measure_packets(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """Yield `packets`, updating `timeout_s` from their arrival times and timestamps."""
        intervals_s: deque[float] = deque(maxlen=4)
        previous_s = previous_dts = None
        self._read_started_s = time.monotonic()
        for packet in packets:
            now_s = time.monotonic()
            if previous_s is not None and now_s - previous_s <= self.timeout_s:
                interval_s = now_s - previous_s
                if packet.dts is not None and previous_dts is not None:  # they may come in a burst
                    interval_s = max(
                        interval_s, (packet.dts - previous_dts) * float(packet.time_base)
                    )
                intervals_s.append(interval_s)
            if len(intervals_s) > 1:
                timeout_s = min(TIMEOUT_INTERVAL_COUNT * max(intervals_s), MAX_TIMEOUT_S)
                self.timeout_s = max(self._min_timeout_s, round(timeout_s))
            previous_s, previous_dts = now_s, packet.dts
            yield packet
            self._read_started_s = time.monotonic()
