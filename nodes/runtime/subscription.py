"""Subscriptions: the topic filter, and the in-process subscription behind `Pipeline.subscribe`."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence

from flowprofile.nodes.core.message import Message

from .bus import Bus
from .message_queue import MessageQueue

SUBSCRIPTION_CAPACITY = 64  # messages by which a file may lead the consumer


class TopicFilter:
    """Matches messages against topic prefixes, and detects the end of the stream.

    Pass every `status` to `match_message`, whether or not it matches.

    Attributes:
        has_ended: all cameras that the prefixes cover have ended.
    """

    def __init__(self, topic: str | Iterable[str]) -> None:
        self.prefixes = (topic,) if isinstance(topic, str) else tuple(topic)
        self.has_ended = False
        cameras = [prefix.split("/")[1] for prefix in self.prefixes if prefix.count("/") >= 2]
        # None if any prefix matches all cameras.
        self._running_cameras = set(cameras) if len(cameras) == len(self.prefixes) else None

    def match_message(self, message: Message) -> bool:
        """Update `has_ended`, and return whether `message` matches a prefix."""
        if message.kind == "status" and message.header.get("state") == "ended":
            if self._running_cameras:
                self._running_cameras.discard(message.camera)
            self.has_ended |= self._running_cameras == set() or not message.header.get("running")
        return message.topic.startswith(self.prefixes)


class LocalSubscription:
    """An iterable of a bus's messages. It applies backpressure only while it is being iterated."""

    name = "subscription"  # its key in `dropped_messages`

    def __init__(self, topic: str | Iterable[str]) -> None:
        self.topic_filter = TopicFilter(topic)
        self.queue = MessageQueue(capacity=math.inf, max_wait_s=1)
        self._bus: Bus | None = None
        self._consumer_id: int | None = None  # of the thread that requested the latest message

    def attach(self, bus: Bus) -> None:
        """Subscribe to `bus`. Call again after changing `topic_filter.prefixes`."""
        self._bus = bus
        bus.backpressure.add_queue(self.queue)
        bus.subscription_drops[self] = self.name, self.queue.dropped_messages
        bus.subscribe(self, ("status/", *self.topic_filter.prefixes))

    def put(self, messages: Sequence[Message], *, wait: bool) -> None:
        self.queue.put([message.without_frame() for message in messages], wait=wait)

    def suspend_backpressure(self) -> None:
        """Make the queue unbounded if the calling thread is this subscription's consumer.

        Call before blocking on the pipeline; a producer blocked on the full queue would deadlock.
        """
        if self._consumer_id == threading.get_ident():
            self.queue.disable_backpressure()

    def __iter__(self) -> Iterator[Message]:
        try:
            while not self.topic_filter.has_ended and (not self.queue.closed or self.queue):
                self._consumer_id = threading.get_ident()
                self.queue.capacity = SUBSCRIPTION_CAPACITY
                if not self.queue:
                    self.queue.wakeup.wait()
                batch = self.queue.take(1)
                assert isinstance(batch, list)
                yield from filter(self.topic_filter.match_message, batch)
        finally:
            self.queue.close()
            if self._bus:
                self._bus.subscribe(self, ())
