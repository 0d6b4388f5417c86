"""Publish-subscribe within one process, with backpressure for lossless sources."""

import threading
from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

from flowprofile.nodes.core.message import DECODED, PRIVATE_PREFIX, STATE, Message

from .message_queue import MessageQueue

SINK_POLL_INTERVAL_S = 0.01  # a `BufferedSink` does not signal when it has capacity again


class Receiver(Protocol):
    def put(self, messages: Sequence[Message], *, wait: bool) -> None:
        """Accept `messages` on the sender's thread. May block only if `wait` is true."""


@runtime_checkable
class BufferedSink(Protocol):
    """A node that queues its output internally instead of blocking in a hook."""

    def is_congested(self, camera: str) -> bool:
        """Whether the reader of the file `camera` must wait. Called from any thread."""


class Backpressure:
    """Flow control that blocks a file's reader, and no thread that live cameras share.

    Until the first live source appears, a full queue blocks its producers, and the blocking
    propagates to the readers. From then on it only blocks the readers, in `wait_for_capacity`.
    """

    def __init__(self) -> None:
        self.has_live_source = False
        self._queues: tuple[MessageQueue, ...] = ()
        self._sinks: tuple[BufferedSink, ...] = ()
        self._condition = threading.Condition()

    def add_queue(self, queue: MessageQueue) -> None:
        with self._condition:
            if queue not in self._queues:
                self._queues = (*(known for known in self._queues if not known.closed), queue)
                if self.has_live_source:
                    queue.stop_blocking(self._notify_readers)

    def add_sink(self, sink: BufferedSink) -> None:
        self._sinks += (sink,)

    def handle_live_source(self) -> None:
        """Release the producers that are blocked on a queue, and block none from now on."""
        with self._condition:
            self.has_live_source = True
            for queue in self._queues:
                queue.stop_blocking(self._notify_readers)

    def is_congested(self, camera: str) -> bool:
        if self.has_live_source and any(queue.is_congested(camera) for queue in self._queues):
            return True
        return any(sink.is_congested(camera) for sink in self._sinks)

    def wait_for_capacity(self, camera: str) -> None:
        with self._condition:
            while self.is_congested(camera):
                self._condition.wait(SINK_POLL_INTERVAL_S)

    def _notify_readers(self) -> None:
        with self._condition:
            self._condition.notify_all()


class Bus:
    """Delivers each message to the receivers whose topic prefixes match, on the sender's thread.

    A receiver's rank is the order of its first subscription. A sender blocks only on receivers of
    a higher rank, so nodes that subscribe to each other cannot deadlock.

    Attributes:
        subscribed_topics: the union of all receivers' prefixes.
        multiplexed_senders: those that send the frames of all cameras from one thread. They are
            never blocked on `backpressure`, and apply it to their own readers.
        subscription_drops: for each in-process subscription, its name and its drops by camera.
    """

    def __init__(self) -> None:
        self.subscribed_topics: tuple[str, ...] = ()
        self.backpressure = Backpressure()
        self.multiplexed_senders: set[Receiver] = set()
        self.subscription_drops: dict[Receiver, tuple[str, Mapping[str, int]]] = {}
        self._prefixes: dict[Receiver, tuple[str, ...]] = {}
        self._routes: dict[str, list[tuple[int, Receiver]]] = {}  # a cache, by topic
        self._ranks: dict[Receiver | None, int] = {None: -1}
        self._lock = threading.Lock()

    def subscribe(self, receiver: Receiver, prefixes: tuple[str, ...]) -> None:
        """Add `receiver`, or replace its `prefixes`."""
        with self._lock:
            self._ranks.setdefault(receiver, len(self._ranks))
            self._prefixes[receiver] = prefixes
            self._routes = {}
            self.subscribed_topics = tuple(set().union(*self._prefixes.values()))

    def send(self, messages: Sequence[Message], *, sender: Receiver | None = None) -> None:
        """Deliver one batch to each matching receiver except `sender`, in rank order.

        The receiver of source states must rank after that of frames. Otherwise it could end a
        camera while the last frames of the same batch are undelivered.
        """
        if messages and messages[0].kind in (DECODED, STATE):
            self._apply_backpressure(messages, sender)
        batches: dict[tuple[int, Receiver], list[Message]] = {}
        for message in messages:
            route = self._routes.get(message.topic)
            for destination in self._build_route(message.topic) if route is None else route:
                batches.setdefault(destination, []).append(message)
        sender_rank = self._ranks[sender]
        for (rank, receiver), batch in sorted(batches.items()):
            if rank != sender_rank:
                receiver.put(batch, wait=rank > sender_rank)

    def _apply_backpressure(self, messages: Sequence[Message], sender: Receiver | None) -> None:
        """Block a file's reader while a consumer of that file is congested."""
        if not self.backpressure.has_live_source and any(message.live for message in messages):
            self.backpressure.handle_live_source()
        first = messages[0]
        if first.kind == DECODED and not first.live and sender not in self.multiplexed_senders:
            self.backpressure.wait_for_capacity(first.camera)

    def _build_route(self, topic: str) -> list[tuple[int, Receiver]]:
        is_public = not topic.startswith(PRIVATE_PREFIX)
        with self._lock:
            route = self._routes[topic] = [
                (self._ranks[receiver], receiver)
                for receiver, prefixes in self._prefixes.items()
                if any(topic.startswith(prefix) and (prefix or is_public) for prefix in prefixes)
            ]
        return route
