"""Delivery to plain SUB sockets, which send no acknowledgements."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable

import zmq

from flowprofile.nodes.core.message import PRIVATE_PREFIX

from .session import MAX_FILE_BACKLOG, Publication
from .session_protocol import ACK_MARKER
from .sockets import get_unsent_byte_count

# The subscription "" is replaced by these, so that it does not match the sessions' batches.
TOPIC_FIRST_BYTES = tuple(bytes([value]) for value in range(ACK_MARKER[0]))
MAX_UNSENT_BYTES = 32 << 10  # beside live cameras, a file waits for a peer with more than this
DRAINED_CHECK_COUNT = 3  # consecutive checks with an empty send queue that end an overflow


class Broadcaster:
    """Sends to an XPUB socket in manual mode without ever blocking.

    A live message is dropped for the peers whose queue is full. A file's message waits in a
    backlog until all of its peers have capacity. After a drop, ZeroMQ silently skips the peer, also
    under `XPUB_NODROP`, until half of its queue is free. It does not report that state, so a peer
    counts as overflowed until the kernel's send queue for it is empty.

    Args:
        dropped_messages: where drops are counted, by camera.

    Attributes:
        prefixes: those that at least one peer subscribes to.
        sent_count: how many messages have left the backlog.
    """

    def __init__(self, socket: zmq.Socket[bytes], dropped_messages: Counter[str]) -> None:
        self.prefixes: tuple[str, ...] = ()
        self.backlog: deque[Publication] = deque()
        self.sent_count = 0
        self._socket = socket
        self._dropped_messages = dropped_messages
        self._subscription_counts: Counter[bytes] = Counter()
        self._peers: defaultdict[int, set[bytes]] = defaultdict(set)  # by file descriptor
        self._overflowed: dict[int, int] = {}  # the checks that each peer has yet to pass
        self._backlog_counts: Counter[str] = Counter()  # by camera
        self._has_live_camera = False

    def subscribe(self, prefix: bytes, descriptor: int | None) -> None:
        """Apply a subscription to the peer whose request the socket has received last."""
        self._set_filter(zmq.SUBSCRIBE, prefix)
        if descriptor is not None:
            self._peers[descriptor].add(prefix)
        self.count_subscriptions([prefix], 1)

    def unsubscribe(self, prefix: bytes, descriptor: int | None) -> None:
        self._set_filter(zmq.UNSUBSCRIBE, prefix)
        if descriptor is not None:
            self._peers[descriptor].discard(prefix)
            for remaining in self._peers[descriptor]:  # "" shares its filters with 1-byte prefixes
                self._set_filter(zmq.SUBSCRIBE, remaining)
        self.count_subscriptions([prefix], -1)

    def is_subscribed(self, prefix: bytes, descriptor: int | None) -> bool:
        """Whether that peer has the subscription; any peer if `descriptor` is None."""
        if descriptor is None:
            return self._subscription_counts[prefix] > 0
        return prefix in self._peers[descriptor]

    def count_subscriptions(self, prefixes: Iterable[bytes], change: int) -> None:
        for prefix in prefixes:
            self._subscription_counts[prefix] += change
            if not self._subscription_counts[prefix]:
                del self._subscription_counts[prefix]
        subscribed = (prefix.decode(errors="replace") for prefix in +self._subscription_counts)
        self.prefixes = tuple(
            prefix for prefix in subscribed if not prefix.startswith(PRIVATE_PREFIX)
        )

    def check_peers(self, descriptors: Collection[int]) -> None:
        """Forget the peers that are not in `descriptors`, and end overflows. Call periodically."""
        for descriptor in self._peers.keys() - descriptors:
            del self._peers[descriptor]
        for descriptor, check_count in list(self._overflowed.items()):
            remaining = (
                DRAINED_CHECK_COUNT if get_unsent_byte_count(descriptor) else check_count - 1
            )
            self._overflowed[descriptor] = remaining
            if not remaining or descriptor not in self._peers:
                del self._overflowed[descriptor]

    def is_congested(self, camera: str) -> bool:
        return len(self.backlog) > MAX_FILE_BACKLOG and self._backlog_counts[camera] > 0

    def send(self, publication: Publication) -> None:
        message = publication.message
        self._has_live_camera |= not publication.lossless
        # A client stops reading at `running` 0, so that status must not overtake a file's messages.
        is_final = message.kind == "status" and message.header.get("running") == 0
        if not publication.lossless and not (is_final and self.backlog):
            self._send_lossy(publication)
        elif message.is_periodic_status:
            self._try_send(publication)
        else:
            self.backlog.append(publication)
            self._backlog_counts[message.camera] += 1
            self.send_backlog()

    def send_backlog(self) -> None:
        while (
            self.backlog and self._has_capacity(self.backlog[0]) and self._try_send(self.backlog[0])
        ):
            self._backlog_counts[self.backlog.popleft().message.camera] -= 1
            self.sent_count += 1

    def discard_backlog(self) -> None:
        """Send the backlog to the peers that have capacity for it, and drop it for the others."""
        while self.backlog:
            self._send_lossy(self.backlog.popleft())
        self._backlog_counts.clear()

    def _has_capacity(self, publication: Publication) -> bool:
        """Whether each peer can take a file's message and still has capacity for live ones."""
        return not self._has_live_camera or not any(
            descriptor in self._overflowed or get_unsent_byte_count(descriptor) > MAX_UNSENT_BYTES
            for descriptor in self._find_peers(publication)
        )

    def _send_lossy(self, publication: Publication) -> None:
        if not self._try_send(publication):
            self._socket.send_multipart(publication.parts)
            self._overflowed |= dict.fromkeys(self._find_peers(publication), DRAINED_CHECK_COUNT)
        elif not self._overflowed or self._overflowed.keys().isdisjoint(
            self._find_peers(publication)
        ):
            return
        if not publication.message.is_periodic_status:
            self._dropped_messages[publication.message.camera] += 1

    def _try_send(self, publication: Publication) -> bool:
        """Send to all peers, or to none if the queue of one is full."""
        self._socket.set(zmq.XPUB_NODROP, 1)
        try:
            self._socket.send_multipart(publication.parts, zmq.DONTWAIT)
        except zmq.Again:
            return False
        finally:
            self._socket.set(zmq.XPUB_NODROP, 0)
        return True

    def _find_peers(self, publication: Publication) -> list[int]:
        topic = publication.message.topic.encode()
        peers = self._peers.items()
        return [descriptor for descriptor, prefixes in peers if topic.startswith((*prefixes,))]

    def _set_filter(self, option: int, prefix: bytes) -> None:
        for topic_filter in (prefix,) if prefix else TOPIC_FIRST_BYTES:
            self._socket.set(option, topic_filter)
