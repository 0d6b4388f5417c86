"""The desired retained state of the broker, and the messages that remain to be sent."""

import threading
import time
from collections import deque
from collections.abc import Hashable, Mapping
from typing import NamedTuple

MAX_TRANSIENT_COUNT = 256
MAX_TRANSIENT_AGE_S = 60.0  # an older event would trigger a false alarm


class MqttMessage(NamedTuple):
    topic: str
    payload: bytes
    retain: bool = True


class Outbox:
    """A thread-safe, conflating send queue: it stays bounded however long the broker is down.

    Attributes:
        dropped_count: the non-retained messages that were evicted or have expired.
    """

    def __init__(self) -> None:
        self.dropped_count = 0
        self._retained: dict[str, bytes | None] = {}
        self._unsent: dict[Hashable, MqttMessage] = {}
        self._transient: deque[tuple[float, MqttMessage]] = deque(maxlen=MAX_TRANSIENT_COUNT)
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._unsent) + len(self._transient)

    @property
    def has_unsent_retained(self) -> bool:
        """Whether any retained message is still to be sent."""
        return bool(self._unsent)

    def set_retained(self, topic: str, payload: bytes) -> bool:
        """Set a topic's value, replacing any unsent one. Return False if it is unchanged."""
        with self._lock:
            return self._update_retained(topic, payload, key=topic)

    def set_switch(self, topic: str, payload: bytes) -> None:
        """Like `set_retained`, for a binary topic. A brief pulse is sent as both its edges."""
        with self._lock:
            self._update_retained(topic, payload, key=(topic, payload))

    def reserve(self, topic: str) -> None:
        """Protect a value that an earlier run retained on `topic`, until this run sets one."""
        with self._lock:
            self._retained.setdefault(topic, None)

    def remove(self, topic: str) -> None:
        """Clear the retained value on the broker, and stop tracking `topic`."""
        with self._lock:
            self.set_retained(topic, b"")
            del self._retained[topic]

    def add_transient(self, topic: str, payload: bytes) -> None:
        """Queue a message that is not retained."""
        with self._lock:
            self.dropped_count += len(self._transient) == MAX_TRANSIENT_COUNT
            self._transient.append((time.monotonic(), MqttMessage(topic, payload, retain=False)))

    def resync_retained(self, broker_values: Mapping[str, bytes], *, clear_stale: bool) -> None:
        """Queue the values that differ from `broker_values`.

        With `clear_stale`, also clear the topics in `broker_values` that this run does not track.
        """
        with self._lock:
            removed_topics = [
                message.topic for message in self._unsent.values() if not message.payload
            ]
            removed_topics += broker_values if clear_stale else ()
            values = dict.fromkeys(removed_topics, b"") | self._retained
            self._unsent = {
                topic: MqttMessage(topic, payload)
                for topic, payload in values.items()
                if payload is not None and payload != broker_values.get(topic)
            }

    def requeue(self, message: MqttMessage) -> None:
        """Queue a message that the broker rejected. A retained topic gets its current value."""
        with self._lock:
            if not message.retain:
                self.dropped_count += len(self._transient) == MAX_TRANSIENT_COUNT
                self._transient.appendleft((time.monotonic(), message))
            elif payload := self._retained.get(message.topic):
                self._unsent[message.topic] = MqttMessage(message.topic, payload)

    def pop_message(self) -> MqttMessage | None:
        """Return the next message, retained ones first, or None if the outbox is empty."""
        with self._lock:
            if self._unsent:
                return self._unsent.pop(next(iter(self._unsent)))
            while self._transient:
                queued_s, message = self._transient.popleft()
                if time.monotonic() - queued_s < MAX_TRANSIENT_AGE_S:
                    return message
                self.dropped_count += 1
            return None

    def _update_retained(self, topic: str, payload: bytes, *, key: Hashable) -> bool:
        if self._retained.get(topic) == payload:
            return False
        self._retained[topic] = payload
        for superseded_key in (topic, key):
            self._unsent.pop(superseded_key, None)
        self._unsent[key] = MqttMessage(topic, payload)
        return True
