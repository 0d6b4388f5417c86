"""A node's input queue: it blocks the senders of files, and drops the oldest live messages."""

import itertools
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence

from flowprofile.nodes.core.concurrency import WakeupEvent
from flowprofile.nodes.core.message import Message

Callback = Callable[[], object]
MAX_LIVE_MESSAGES = 64  # for each camera


class MessageQueue:
    """A FIFO of messages and callbacks, for many producers and one consumer. Nothing is copied.

    A message that is not live is lossless: it is never dropped, and applies backpressure. A live
    message never blocks its producer, and is dropped when it expires, unless it is critical.

    Args:
        capacity: the number of queued lossless messages above which their producer blocks.
        max_wait_s: the time after which a live message expires.
        wakeup: set whenever there is something to take. Queues with one consumer can share it.

    Attributes:
        dropped_count: the number of dropped messages.
        dropped_messages: the same by camera, without superseded periodic `status` messages.
        dropped_frames: the dropped messages that had a frame, by camera.
        unblocks_on_take: whether `take` unblocks producers. If not, call `unblock_producers`.
    """

    def __init__(
        self, *, capacity: float, max_wait_s: float, wakeup: WakeupEvent | None = None
    ) -> None:
        self.capacity = capacity
        self.wakeup = wakeup or WakeupEvent()
        self.dropped_count = 0
        self.dropped_messages: Counter[str] = Counter()
        self.dropped_frames: Counter[str] = Counter()
        self.closed = False
        self.unblocks_on_take = True
        self._max_wait_s = max_wait_s
        self._is_flushing = False
        # Two deques, so that dropping needs no search. Sequence numbers give their merged order.
        self._retained: deque[tuple[int, Message | Callback]] = deque()
        self._droppable: deque[tuple[int, Message, float]] = deque()  # with the arrival time
        self._sequence_numbers = itertools.count()
        self._live_cameras: set[str] = set()
        # Each producer resumes when `_taken_count` reaches its threshold: no thundering herd.
        self._blocked_producers: deque[tuple[float, WakeupEvent]] = deque()
        self._taken_count = 0  # entries taken from `_retained`
        self._lossless_counts: Counter[str] = Counter()  # queued lossless messages, by camera
        self._on_lossless_taken: Callback | None = None  # set once producers no longer block
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._retained) + len(self._droppable)

    def put(self, messages: Sequence[Message], *, wait: bool) -> None:
        """Append `messages`. With `wait`, block while lossless ones exceed `capacity`."""
        now_s = time.monotonic()
        has_lossless, unblocked = False, None
        with self._lock:
            for message in messages:
                if self.closed or (self._is_flushing and message.frame):
                    continue
                if message.live and not message.is_critical:
                    self._live_cameras.add(message.camera)
                    self._droppable.append((next(self._sequence_numbers), message, now_s))
                else:
                    self._retained.append((next(self._sequence_numbers), message))
                    if not message.live:
                        has_lossless = True
                        self._lossless_counts[message.camera] += 1
            self._drop_expired(now_s)
            excess = len(self._retained) - self.capacity
            may_block = not (self._is_flushing or self._on_lossless_taken)
            if wait and has_lossless and excess > 0 and may_block:
                unblocked = WakeupEvent()
                self._blocked_producers.append((self._taken_count + excess, unblocked))
        self.wakeup.set()
        if unblocked:
            unblocked.wait()

    def put_callback(self, callback: Callback) -> None:
        """Append `callback`, for the consumer to run in order with the messages."""
        with self._lock:
            self._retained.append((next(self._sequence_numbers), callback))
        self.wakeup.set()

    def take(self, limit: float = math.inf) -> list[Message] | Callback:
        """Remove the next callback, or up to `limit` messages that precede it. Never blocks."""
        retained, droppable = self._retained, self._droppable
        batch: list[Message] = []
        with self._lock:
            self._drop_expired(time.monotonic())
            callback, took_lossless = None, False
            while (retained or droppable) and len(batch) < limit and not callback:
                if droppable and (not retained or droppable[0][0] < retained[0][0]):
                    batch.append(droppable.popleft()[1])
                    continue
                if isinstance(item := retained[0][1], Message):
                    batch.append(item)
                    if not item.live:
                        took_lossless = True
                        self._lossless_counts[item.camera] -= 1
                elif batch:
                    break
                else:
                    callback = item
                retained.popleft()
                self._taken_count += 1
            if self.unblocks_on_take:
                self._wake_producers(self._taken_count)
        if took_lossless and self._on_lossless_taken:
            self._on_lossless_taken()
        return callback or batch

    def stop_blocking(self, on_lossless_taken: Callback) -> None:
        """Never block a producer again. Sources must check `is_congested` before they send."""
        with self._lock:
            self._on_lossless_taken = on_lossless_taken
            self._wake_producers(math.inf)

    def is_congested(self, camera: str) -> bool:
        """Whether the queue is over `capacity` and holds a lossless message of `camera`."""
        if self.closed or self._is_flushing:
            return False
        return len(self._retained) > self.capacity and self._lossless_counts[camera] > 0

    def unblock_producers(self) -> None:
        """Wake the producers whose messages now fit within `capacity`."""
        with self._lock:
            self._wake_producers(self._taken_count)

    def disable_backpressure(self) -> None:
        """Make the queue unbounded, until `capacity` is assigned again."""
        with self._lock:
            self.capacity = math.inf
            self._wake_producers(math.inf)

    def flush(self) -> None:
        """Discard queued and future messages that have a frame, and never block again."""
        with self._lock:
            self._is_flushing = True
            self._discard_frames(self._retained)
            self._discard_frames(self._droppable)
            self._wake_producers(math.inf)

    def close(self) -> None:
        """Ignore further messages. Those already queued can still be taken."""
        with self._lock:
            self.closed = True
            self._wake_producers(math.inf)
        self.wakeup.set()

    @staticmethod
    def _discard_frames[Entry: tuple[object, ...]](entries: deque[Entry]) -> None:
        remaining = [entry for entry in entries if not getattr(entry[1], "frame", None)]
        entries.clear()
        entries.extend(remaining)

    def _wake_producers(self, taken_count: float) -> None:
        while self._blocked_producers and self._blocked_producers[0][0] <= taken_count:
            self._blocked_producers.popleft()[1].set()

    def _drop_expired(self, now_s: float) -> None:
        droppable, min_arrival_s = self._droppable, now_s - self._max_wait_s
        max_length = MAX_LIVE_MESSAGES * len(self._live_cameras)
        while droppable and (droppable[0][2] < min_arrival_s or len(droppable) > max_length):
            message = droppable.popleft()[1]
            self.dropped_count += 1
            if not message.is_periodic_status:
                self.dropped_messages[message.camera] += 1
            self.dropped_frames[message.camera] += message.frame is not None
