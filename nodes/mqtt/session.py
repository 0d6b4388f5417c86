"""The protocol state of one connection to the broker, from the login until it ends.

Two runs of one name would overwrite each other's topics, so each connection publishes a claim: its
run's start time. The run with the older claim responds, and the other one disconnects.

A broker rejects an oversized message by disconnecting, or by acknowledging and discarding it, and
MQTT 3.1.1 has no way to query the limit. So a message larger than any before is a probe: nothing
follows it until its outcome is known.
"""

import math
import time
from dataclasses import dataclass

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.reasoncodes import ReasonCode

from flowprofile.stream.errors import FlowprofileError
from flowprofile.stream.imaging.codecs import downscale_jpeg

from .camera import MAX_SIDE_PX
from .outbox import MqttMessage, Outbox
from .topics import OFFLINE, ONLINE, TopicNames

BACKOFF_FACTOR = 4  # each rejection can cost a reconnect, so the image size falls quickly
WIDTH_FACTOR = 0.8
MIN_WIDTH_PX = 16

LOGIN_TIMEOUT_S = 10.0  # for the broker to accept the login
NAME_CONFLICT_TIMEOUT_S = 2.0  # for a run that is online under this name to respond
ECHO_TIMEOUT_S = 5.0  # for the broker to echo a message of this client
MAX_INFLIGHT_COUNT = 16  # the rest waits in the outbox, where newer values replace older ones
UPLOAD_TIMEOUT_S = 30.0  # for the broker to acknowledge a probe
MIN_PROBE_BYTES = 256  # every broker takes a smaller payload


def is_image(message: MqttMessage) -> bool:
    return message.topic.endswith("/image")


class SizeLimit:
    """Estimates the broker's payload limit by multiplicative decrease, across connections.

    An image is downscaled after one rejection. Any other message can only be discarded, so that
    takes two: the first may have been an unrelated disconnect.

    Attributes:
        rejected_bytes: the smallest payload that the broker is known to reject, or None.
        dropped_count: the messages that were discarded for their size.
    """

    def __init__(self) -> None:
        self.dropped_count = 0
        self.reset()

    def reset(self) -> None:
        """Discard the estimate. Call when the broker is down, since it may return reconfigured."""
        self.rejected_bytes: int | None = None
        self._max_image_bytes = self._max_text_bytes = math.inf
        self._suspected_text_bytes: int | None = None
        self._has_discarded = False

    @property
    def warning(self) -> str | None:
        """The text that follows "the MQTT broker at HOST"."""
        if self.rejected_bytes is None:
            return None
        effect = "larger ones are not sent" if self._has_discarded else "images are sent smaller"
        return (
            f"rejected a message of {self.rejected_bytes:,} bytes, so {effect}: "
            "raise its max_packet_size or message_size_limit"
        )

    def record_rejection(self, message: MqttMessage, accepted_bytes: int) -> None:
        """`accepted_bytes` is the largest payload that the same connection has delivered."""
        size = len(message.payload)
        if not is_image(message):
            suspected_bytes, self._suspected_text_bytes = self._suspected_text_bytes, size
            if suspected_bytes is None:
                return
            size = max(size, suspected_bytes)
            self._max_text_bytes = min(self._max_text_bytes, size - 1)
        self.rejected_bytes = min(size, self.rejected_bytes or size)
        target_bytes = max(size // BACKOFF_FACTOR, accepted_bytes)
        self._max_image_bytes = min(self._max_image_bytes, target_bytes)

    def record_acceptance(self, message: MqttMessage) -> None:
        if len(message.payload) >= (self._suspected_text_bytes or math.inf):
            self._suspected_text_bytes = None

    def fit_message(self, message: MqttMessage) -> MqttMessage | None:
        """Return `message` within the limit, or None if it has to be discarded."""
        payload: bytes | None = message.payload
        max_bytes = self._max_image_bytes if is_image(message) else self._max_text_bytes
        width = MAX_SIDE_PX
        while payload and len(payload) > max_bytes:
            width = int(width * WIDTH_FACTOR)
            payload = (
                downscale_jpeg(message.payload, width)
                if is_image(message) and width >= MIN_WIDTH_PX
                else None
            )
        if payload is None:
            self._has_discarded = True
            self.dropped_count += 1
            return None
        return message._replace(payload=payload)


class BrokerError(FlowprofileError):
    """Why the connection failed. The text follows "the MQTT broker at HOST"."""


@dataclass
class SizeProbe:
    """A message in flight that is larger than any that the connection has delivered."""

    message: MqttMessage
    message_id: int
    deadline_s: float
    is_acknowledged: bool = False


class BrokerSession:
    """Decides what one client sends. One thread calls the `handle_*` methods and `send_pending`.

    Attributes:
        is_active: this run owns its name, and the outbox is being sent.
        needs_will: whether the broker should publish the last will when the connection ends.
    """

    def __init__(
        self,
        client: Client,
        topics: TopicNames,
        outbox: Outbox,
        size_limit: SizeLimit,
        *,
        claim: bytes,
        clear_stale: bool,
    ) -> None:
        self.is_active = False
        self.needs_will = True
        self._client, self._topics, self._outbox = client, topics, outbox
        self._claim, self._clear_stale = claim, clear_stale
        self._size_limit = size_limit
        self._accepted_bytes = MIN_PROBE_BYTES
        self._probe: SizeProbe | None = None
        self._has_timed_out = False
        self.is_offline_sent = False
        self._failure: str | None = None
        self._login_deadline_s = time.monotonic() + LOGIN_TIMEOUT_S
        self._inflight_ids: set[int] = set()
        self._broker_values: dict[str, bytes] | None = None  # during `_fetch_retained`
        self._fetch_end_id: int | None = None
        self._activation_s = math.inf
        self._is_online_sent = False
        self._echo_deadlines_s: dict[str, float] = {}  # by prefix; inf once echoed

    @property
    def is_idle(self) -> bool:
        return self._is_sending and not (self._outbox or self._inflight_ids or self._probe)

    @property
    def permission_warning(self) -> str | None:
        """MQTT 3 drops a forbidden message silently, so this detects a missing echo."""
        for prefix, deadline_s in self._echo_deadlines_s.items():
            if time.monotonic() > deadline_s:
                return f"does not let this user write and read {prefix}/#"
        return None

    def check_failure(self) -> None:
        """Raise `BrokerError` if the login failed or timed out, or another run owns the name."""
        if self._failure:
            raise BrokerError(self._failure)
        if not self.is_active and time.monotonic() > self._login_deadline_s:
            raise BrokerError("does not answer")

    def send_pending(self) -> None:
        """Apply the timeouts and publish from the outbox. Raises `BrokerError` on failure."""
        self.check_failure()
        if self._broker_values is not None and time.monotonic() >= self._activation_s:
            self._client.unsubscribe(self._topics.get_state_filters())
            self._broker_values.pop(self._topics.availability, None)
            self._outbox.resync_retained(self._broker_values, clear_stale=self._clear_stale)
            self.is_active, self._broker_values, self._is_online_sent = True, None, False
        if self._probe and time.monotonic() > self._probe.deadline_s:
            self._finish_probe(is_rejected=False)
        while self._is_sending and not self._probe and len(self._inflight_ids) < MAX_INFLIGHT_COUNT:
            if not self._is_online_sent and not self._outbox.has_unsent_retained:
                # Last, so that stale values from before a crash are never shown as available.
                self._publish(self._topics.availability, ONLINE, retain=True)
                self._is_online_sent = True
            elif message := self._outbox.pop_message():
                self._publish_within_limit(message)
            else:
                break

    def handle_connection_loss(self) -> bool:
        """Attribute a lost connection to the unacknowledged probe. False if there is none."""
        if not self._probe or self._probe.is_acknowledged or self._has_timed_out:
            return False
        self._size_limit.record_rejection(self._probe.message, self._accepted_bytes)
        self._outbox.requeue(self._probe.message)
        return True

    def publish_offline(self) -> None:
        self.is_offline_sent = True
        self._publish(self._topics.availability, OFFLINE, retain=True)

    @property
    def _is_sending(self) -> bool:
        return self.is_active and self._broker_values is None

    def _publish(self, topic: str, payload: bytes, retain: bool = False) -> int:
        message_id = self._client.publish(topic, payload, qos=1, retain=retain).mid
        self._inflight_ids.add(message_id)
        if prefix := self._get_echo_prefix(topic):
            self._echo_deadlines_s.setdefault(prefix, time.monotonic() + ECHO_TIMEOUT_S)
        return message_id

    def _publish_within_limit(self, original_message: MqttMessage) -> None:
        if not (message := self._size_limit.fit_message(original_message)):
            return
        is_probe = len(message.payload) > self._accepted_bytes
        if is_probe and is_image(message):
            self._client.subscribe(message.topic)  # only the echo shows that it was not discarded
        message_id = self._publish(*message)
        if is_probe:
            self._probe = SizeProbe(message, message_id, time.monotonic() + UPLOAD_TIMEOUT_S)

    def _handle_probe_acknowledgement(self, probe: SizeProbe) -> None:
        probe.is_acknowledged, probe.deadline_s = True, time.monotonic() + ECHO_TIMEOUT_S
        if is_image(probe.message) and not self.permission_warning:
            self._publish(self._topics.claim, self._claim)  # its echo follows the image's, if any
        else:
            self._finish_probe(is_rejected=False)

    def _finish_probe(self, *, is_rejected: bool) -> None:
        assert self._probe
        message, self._probe = self._probe.message, None
        if is_image(message):
            self._client.unsubscribe(message.topic)
        if is_rejected:
            self._size_limit.record_rejection(message, self._accepted_bytes)
            self._outbox.requeue(message)
        else:
            self._size_limit.record_acceptance(message)
            self._accepted_bytes = len(message.payload)

    def _get_echo_prefix(self, topic: str) -> str | None:
        """Return the prefix whose permissions an echo of `topic` proves, if it is subscribed to."""
        if topic == self._topics.claim:
            return self._topics.root
        return self._topics.discovery if topic.endswith("/config") else None

    def _fetch_retained(self) -> None:
        """Collect the retained values. They have all arrived once the claim is acknowledged."""
        topics = self._topics
        filters = [topics.availability, topics.claim, topics.birth, topics.config_filter]
        filters += topics.get_state_filters()
        self._broker_values, self._activation_s = {}, math.inf
        self._client.subscribe([(topic_filter, 0) for topic_filter in filters if topic_filter])
        self._fetch_end_id = self._publish(topics.claim, self._claim)

    def handle_connack(self, reason: ReasonCode) -> None:
        if reason.is_failure:
            self._failure = f"refuses the login ({str(reason).lower()})"
        else:
            self._fetch_retained()

    def handle_disconnect_reason(self, reason: ReasonCode) -> None:
        self._has_timed_out |= reason == "Keep alive timeout"

    def handle_puback(self, message_id: int) -> None:
        self._inflight_ids.discard(message_id)
        if self._probe and message_id == self._probe.message_id:
            self._handle_probe_acknowledgement(self._probe)
        if message_id == self._fetch_end_id and self._broker_values is not None:
            is_name_in_use = self._broker_values.get(self._topics.availability) == ONLINE
            self._activation_s = time.monotonic() + (
                NAME_CONFLICT_TIMEOUT_S if is_name_in_use and not self.is_active else 0
            )

    def handle_message(self, message: MQTTMessage) -> None:
        if self.is_offline_sent:
            return
        topics, topic, payload = self._topics, message.topic, bytes(message.payload)
        if self._broker_values is not None and topic not in (topics.birth, topics.claim):
            self._broker_values[topic] = payload
        if message.retain:
            return
        if prefix := self._get_echo_prefix(topic):
            self._echo_deadlines_s[prefix] = math.inf
        if self._probe and (topic, payload) == self._probe.message[:2]:
            self._finish_probe(is_rejected=False)
        elif self._probe and self._probe.is_acknowledged and payload == self._claim:
            self._finish_probe(is_rejected=True)
        if topic == topics.claim:
            self._handle_claim(payload)
        elif topic == topics.birth and payload == ONLINE and self._is_sending:
            self._outbox.resync_retained({}, clear_stale=False)
            self._is_online_sent = False
        elif topic == topics.availability and payload != ONLINE and self._is_sending:
            # The last will of a conflicting run, or of this run's half-open earlier connection.
            self._fetch_retained()

    def _handle_claim(self, claim: bytes) -> None:
        if claim > self._claim:
            self._publish(self._topics.claim, self._claim)
        elif claim and claim < self._claim:
            self._failure = f"has another run at {self._topics.root}: give this one an mqtt_name"
            if not self.is_active:
                self.needs_will = False  # the topics are unchanged, and belong to the other run
