"""Maps one camera's pipeline messages to its MQTT topics."""

import math
from collections.abc import Mapping
from typing import Any

from msgspec import json

from flowprofile.nodes.config.settings import Settings
from flowprofile.nodes.core.message import Message
from flowprofile.stream.imaging.codecs import encode_jpeg

from .outbox import Outbox
from .topics import OFFLINE, ONLINE, TopicNames, build_discovery_message, list_entities

UNKNOWN = b"None"  # as Home Assistant spells it
LABEL_INTERVAL_S = 1.0
MAX_LABEL_LENGTH = 255  # Home Assistant's limit for a state, in characters
MAX_SIDE_PX = 1280  # some brokers disconnect on a message of megabytes
JPEG_QUALITY = 85
DEFAULT_PAYLOADS = {
    **dict.fromkeys(("motion", "rhythm", "stalled"), b"OFF"),
    **dict.fromkeys(("period", "cycles", "label"), UNKNOWN),
    "activity": b"0",
    "availability": OFFLINE,
}


class CameraTopics:
    """Queues binary states at once. Sensor values are rate-limited, by `flush_sensors`."""

    def __init__(self, name: str, topics: TopicNames, outbox: Outbox) -> None:
        self._name, self._topics, self._outbox = name, topics, outbox
        self._subtopics: dict[str, str] = {}  # subtopic to full topic
        self._configs: dict[str, bytes] = {}
        self._pending_values: dict[str, Any] = {}
        self._sent_s: dict[str, float] = {}
        self._is_online = False

    def configure(self, settings: Settings) -> None:
        entities = list(
            list_entities(settings.get_camera(self._name), has_classifier=bool(settings.classifier))
        )
        announced = entities if self._topics.discovery else []
        subtopics = [entity.subtopic for entity in entities]
        self._interval_s = float(settings.mqtt_interval)
        self._replace_topics(
            dict(build_discovery_message(entity, self._name, self._topics) for entity in announced),
            ["last_event", *subtopics] if "image" in subtopics else subtopics,
        )

    def remove(self) -> None:
        self._replace_topics({}, [])

    def handle_message(self, message: Message) -> None:
        header = message.header
        if message.kind == "status":
            self.set_online(header["state"] == "online")
        elif message.kind == "activity":
            self._handle_activity(header)
        elif message.kind == "event":
            self._handle_event(message)
        else:
            self._pending_values["label"] = header["label"] and header["label"][:MAX_LABEL_LENGTH]

    def set_online(self, online: bool) -> None:
        self._set_switch("availability", ONLINE if online else OFFLINE)
        if self._is_online and not online:
            self.reset_states()
        self._is_online = online

    def reset_states(self) -> None:
        """Set every topic to its default, except `cycles`, which gets its final value."""
        self._pending_values = {
            subtopic: value
            for subtopic, value in self._pending_values.items()
            if subtopic == "cycles"
        }
        self._sent_s.clear()
        for subtopic in self._subtopics.keys() - {"cycles"}:
            if payload := _get_default_payload(subtopic):
                self._set_switch(subtopic, payload)
        self.flush_sensors(0)

    def flush_sensors(self, now_s: float) -> None:
        """Queue each pending sensor value whose interval has elapsed since its last change."""
        for subtopic in list(self._pending_values):
            interval_s = LABEL_INTERVAL_S if subtopic == "label" else self._interval_s
            if now_s - self._sent_s.get(subtopic, -math.inf) >= interval_s:
                value, topic = self._pending_values.pop(subtopic), self._subtopics.get(subtopic)
                if topic and self._outbox.set_retained(topic, _encode_value(value)):
                    self._sent_s[subtopic] = now_s

    def _handle_activity(self, header: Mapping[str, Any]) -> None:
        zones, period_s = header["zones"], header["period_s"]
        zones_by_prefix = {f"zones/{name}/": [zone] for name, zone in zones.items()}
        for prefix, prefix_zones in {**zones_by_prefix, "": zones.values()}.items():
            self._set_switch(
                f"{prefix}motion", _encode_switch(any(zone["active"] for zone in prefix_zones))
            )
            percent = round(100 * max(zone["level"] for zone in prefix_zones), 1)
            self._pending_values[f"{prefix}activity"] = max(
                percent, self._pending_values.get(f"{prefix}activity", 0)
            )
        self._set_switch("rhythm", _encode_switch(header["rhythm"]))
        self._set_switch("stalled", _encode_switch(header["stalled"]))
        self._pending_values["period"] = (
            float(f"{period_s:.3g}") if period_s and header["rhythm"] else None
        )
        self._pending_values["cycles"] = math.floor(header["cycles"])

    def _handle_event(self, message: Message) -> None:
        header_json = json.encode(
            {key: value for key, value in message.header.items() if key != "arrays"}
        )
        if "image" in message.arrays and "image" in self._subtopics:
            self._outbox.set_retained(self._subtopics["last_event"], header_json)
            jpeg = encode_jpeg(message.arrays["image"], JPEG_QUALITY, max_side=MAX_SIDE_PX)
            self._outbox.set_retained(self._subtopics["image"], jpeg)
        self._outbox.add_transient(self._topics.get_camera_topic(self._name, "event"), header_json)

    def _set_switch(self, subtopic: str, payload: bytes) -> None:
        if topic := self._subtopics.get(subtopic):  # a reload may have removed it
            self._outbox.set_switch(topic, payload)

    def _replace_topics(self, configs: dict[str, bytes], subtopics: list[str]) -> None:
        """Switch to new discovery messages and subtopics, and clear the ones that are gone."""
        outbox, old_topics = self._outbox, [*self._configs, *self._subtopics.values()]
        self._configs = configs
        self._subtopics = {
            subtopic: self._topics.get_camera_topic(self._name, subtopic) for subtopic in subtopics
        }
        new_topics = {*configs, *self._subtopics.values()}
        for topic in old_topics:
            if topic not in new_topics:
                outbox.remove(topic)
        for topic, payload in configs.items():
            outbox.set_retained(topic, payload)
        for subtopic, topic in self._subtopics.items():
            if not (default_payload := _get_default_payload(subtopic)):
                outbox.reserve(topic)
            elif topic not in old_topics:
                outbox.set_retained(topic, default_payload)


def _get_default_payload(subtopic: str) -> bytes | None:
    return DEFAULT_PAYLOADS.get(subtopic.rpartition("/")[2])


def _encode_switch(is_on: bool) -> bytes:
    return b"ON" if is_on else b"OFF"


def _encode_value(value: str | float | None) -> bytes:
    return UNKNOWN if value is None else str(0 if value == 0 else value).encode()
