"""The publisher's buffers: numbered messages, the replay buffer, and each `Subscriber`'s session.

A session is a sliding-window protocol with cumulative acknowledgements.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from flowprofile.nodes.core.message import Message
from flowprofile.stream.frame import create_segment_id

from .session_protocol import BatchHeader, encode_batch
from .wire import Part

HEADER_BYTES = 2048  # an estimate of a queued header's memory, which also bounds a queue's length
REPLAY_MAX_BYTES = 32 << 20
REPLAY_MAX_AGE_S = 60.0
WINDOW_BATCHES = 16  # unacknowledged batches; far below the high-water marks, so ZeroMQ drops none
FLUSH_BATCHES = 32  # further batches when the publisher closes; the sum is below them too
BATCH_BYTES = 256 << 10
MAX_RETAINED_BYTES = 128 << 20  # for critical messages, and again for a file's while disconnected
MIN_LIVE_BYTES = 8 << 20  # live messages up to this size are kept whatever their number
MAX_FILE_BACKLOG = 64  # queued messages of files, beyond which the files wait


@dataclass(eq=False, slots=True)
class Publication:
    """A message as the publisher queues it. All queues share one instance.

    Attributes:
        index: its position among all published messages.
        published_s: the Unix time of its publication.
        lossless: it comes from a file, which waits for slow subscribers.
        parts: its encoding, once a subscriber has needed it.
    """

    message: Message
    index: int
    published_s: float
    parts: list[Part] = field(default_factory=list)
    lossless: bool = field(init=False)
    critical: bool = field(init=False)
    byte_count: int = field(init=False)

    def __post_init__(self) -> None:
        message = self.message
        # A file's `status` is marked live so that it never blocks. Its header has the mode.
        live = (
            message.header.get("live", message.live) if message.kind == "status" else message.live
        )
        self.lossless, self.critical = not live, message.is_critical
        self.byte_count = estimate_size(message)


def estimate_size(message: Message) -> int:
    """The bytes of memory that `message` keeps in use while it is queued."""
    return HEADER_BYTES + sum(array.nbytes for array in message.arrays.values())


class PublicationQueue:
    """A FIFO queue that tracks its size in bytes."""

    def __init__(self) -> None:
        self.byte_count = 0
        self._publications: deque[Publication] = deque()

    def __len__(self) -> int:
        return len(self._publications)

    def __iter__(self) -> Iterator[Publication]:
        return iter(self._publications)

    def append(self, publication: Publication) -> None:
        self._publications.append(publication)
        self.byte_count += publication.byte_count

    def peek_oldest(self) -> Publication:
        return self._publications[0]

    def pop_oldest(self) -> Publication:
        publication = self._publications.popleft()
        self.byte_count -= publication.byte_count
        return publication


class ReplayBuffer:
    """The recent critical messages, for subscribers that have not yet reached this publisher."""

    def __init__(self) -> None:
        self.publications = PublicationQueue()
        self._evicted_counts: Counter[str] = Counter()  # by topic

    def append(self, publication: Publication) -> None:
        self.publications.append(publication)
        self.evict_expired(publication.published_s)

    def evict_expired(self, now_s: float) -> None:
        queue = self.publications
        while queue and (
            queue.byte_count > REPLAY_MAX_BYTES
            or queue.peek_oldest().published_s < now_s - REPLAY_MAX_AGE_S
        ):
            message = queue.pop_oldest().message
            if message.kind != "status":  # the publisher retains each camera's newest
                self._evicted_counts[message.topic] += 1

    def count_evicted(self, prefixes: tuple[str, ...]) -> int:
        counts = self._evicted_counts
        return sum(count for topic, count in counts.items() if topic.startswith(prefixes))


class _Batch(NamedTuple):
    number: int
    publications: list[Publication]
    remaining_count: int | None  # see `BatchHeader`


class Session:
    """Queues a subscriber's messages in order, and retains them until they are acknowledged.

    Args:
        topic: the subscriber's open request.
        max_live_count: how many non-critical messages of live cameras may be queued.

    Attributes:
        replaced_prefixes: for each connection, the plain subscriptions that the session replaces.
        disconnected_s: the monotonic time of the latest disconnection.
        expired: it was disconnected for too long, and only counts the critical messages it misses.
        lost_count: the critical messages that it has dropped.
        dropped_messages: all drops by camera, until the publisher collects them.
    """

    def __init__(self, topic: bytes, prefixes: tuple[str, ...], max_live_count: int) -> None:
        self.id = create_segment_id()
        self.topic, self.prefixes = topic, prefixes
        self.replaced_prefixes: deque[list[bytes]] = deque()
        self.disconnected_s = math.inf
        self.expired = False
        self.lost_count = 0
        self.dropped_messages: Counter[str] = Counter()
        self._max_live_count = max_live_count
        # One queue for each eviction policy, merged by `Publication.index` when they are read.
        self._queues = tuple(PublicationQueue() for _ in range(4))
        self._live, self._lossless, self._critical, self._last_statuses = self._queues
        self._file_backlog: Counter[str] = Counter()  # by camera
        self._file_backlog_count = 0
        self._unacknowledged: deque[_Batch] = deque()
        self._batch_count = 0
        self._sent_number = 0  # of the newest batch that the current connection was given
        self._closing_number: int | None = None  # of the batch that `announce_close` added

    @property
    def is_connected(self) -> bool:
        return bool(self.replaced_prefixes)

    @property
    def has_backlog(self) -> bool:
        return any(self._queues)

    @property
    def is_close_acknowledged(self) -> bool:
        """Whether the subscriber has the batch of `announce_close`, so its process is running."""
        return all(batch.number != self._closing_number for batch in self._unacknowledged)

    def list_undelivered(self) -> list[Publication]:
        """Return the messages that are queued or unacknowledged."""
        batches = (batch.publications for batch in self._unacknowledged)
        return [*chain(*batches, *self._queues)]

    def is_congested(self, camera: str) -> bool:
        is_full = self.is_connected and self._file_backlog_count > MAX_FILE_BACKLOG
        return is_full and self._file_backlog[camera] > 0

    def connect(self, replaced_prefixes: list[bytes]) -> None:
        """Retransmit the unacknowledged batches. The subscriber discards those that it has."""
        self.replaced_prefixes.append(replaced_prefixes)  # a half-open connection may remain
        self.expired, self._sent_number = False, 0

    def disconnect(self, now_s: float) -> list[bytes]:
        """End the oldest connection. Returns its `replaced_prefixes`."""
        self.disconnected_s = now_s
        return self.replaced_prefixes.popleft() if self.replaced_prefixes else []

    def close(self) -> None:
        """Discard everything: the subscriber has ended the session."""
        self.prefixes = ()
        self._unacknowledged.clear()
        for queue in self._queues:
            self._evict(queue, max_bytes=0)
        self.dropped_messages.clear()

    def expire(self) -> None:
        """Free everything but the last statuses and the unacknowledged critical messages."""
        self.expired = True
        for queue in (self._live, self._lossless, self._critical):
            self._evict(queue, max_bytes=0)
        for _, publications, _ in self._unacknowledged:
            publications[:] = [publication for publication in publications if publication.critical]

    def enqueue(self, publication: Publication) -> None:
        if not publication.critical:
            is_periodic = publication.message.is_periodic_status  # sent also while a file waits
            queue = self._lossless if publication.lossless and not is_periodic else self._live
        else:
            queue = self._last_statuses if publication.message.kind == "status" else self._critical
        queue.append(publication)
        self._count_file_backlog(queue, publication, 1)
        if self.expired and queue is not self._last_statuses:
            self._evict(queue, max_bytes=0)
        elif queue is self._live:
            self._evict(queue, max_bytes=MIN_LIVE_BYTES, min_count=self._max_live_count)
        elif queue is self._critical or (queue is self._lossless and not self.is_connected):
            self._evict(queue, max_bytes=MAX_RETAINED_BYTES, min_count=1)

    def discard_noncritical(self, *, keep_lossless: bool) -> None:
        for queue in (self._live,) if keep_lossless else (self._live, self._lossless):
            self._evict(queue, max_bytes=0)

    def acknowledge(self, number: int) -> None:
        while self._unacknowledged and self._unacknowledged[0].number <= number:
            self._unacknowledged.popleft()

    def announce_close(self) -> None:
        """Add one empty batch with a `remaining_count`. The backlog then waits for `flush`."""
        if self._closing_number is None:
            self._closing_number = self._batch_count + 1
            self._add_batch([])

    def flush(self) -> None:
        """Turn the whole backlog into batches, regardless of the window."""
        byte_count = sum(queue.byte_count for queue in self._queues)
        while self.has_backlog:
            self._add_batch(self._dequeue(max(BATCH_BYTES, byte_count / FLUSH_BATCHES)))

    def take_batches(self) -> Iterator[list[Part]]:
        """Yield the encoded batches that the window allows and the connection has not had."""
        if not self.is_connected:
            return
        if self._closing_number is None:
            while self.has_backlog and len(self._unacknowledged) < WINDOW_BATCHES:
                self._add_batch(self._dequeue(BATCH_BYTES))
        for number, publications, remaining_count in self._unacknowledged:
            if number > self._sent_number:
                self._sent_number = number
                messages = [publication.parts for publication in publications]
                part_counts = [*map(len, messages)]
                header = BatchHeader(self.id, number, self.lost_count, part_counts, remaining_count)
                yield encode_batch(self.topic, header, messages)

    def _add_batch(self, publications: list[Publication]) -> None:
        self._batch_count += 1
        critical_count = len(self._critical) + len(self._last_statuses)
        remaining_count = None if self._closing_number is None else critical_count
        self._unacknowledged.append(_Batch(self._batch_count, publications, remaining_count))

    def _dequeue(self, max_bytes: float) -> list[Publication]:
        batch, byte_count = [], 0
        while byte_count < max_bytes and (queues := [*filter(None, self._queues)]):
            queue = min(queues, key=lambda candidate: candidate.peek_oldest().index)
            batch.append(publication := queue.pop_oldest())
            self._count_file_backlog(queue, publication, -1)
            byte_count += publication.byte_count
        return batch

    def _evict(self, queue: PublicationQueue, *, max_bytes: int, min_count: int = 0) -> None:
        while queue.byte_count > max_bytes and len(queue) > min_count:
            publication = queue.pop_oldest()
            self._count_file_backlog(queue, publication, -1)
            if not publication.message.is_periodic_status:
                self.dropped_messages[publication.message.camera] += 1
            self.lost_count += publication.critical

    def _count_file_backlog(
        self, queue: PublicationQueue, publication: Publication, change: int
    ) -> None:
        if publication.lossless and queue is not self._live:
            self._file_backlog[publication.message.camera] += change
            self._file_backlog_count += change
