"""A run's topic names, and the Home Assistant discovery messages that describe them.

Camera and zone names contain no `/`, `+` or `#`, so each is exactly one topic level.
"""

import hashlib
import re
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any, NamedTuple

from msgspec import json

from flowprofile.nodes.config.settings import CameraSettings

ONLINE = b"online"
OFFLINE = b"offline"
# The retained topics under each camera.
RETAINED_SUBTOPICS = (
    *("availability", "motion", "activity", "zones/+/motion", "zones/+/activity"),
    *("image", "last_event", "rhythm", "period", "cycles", "stalled", "label"),
)

VERSION = version("flowprofile")
MOTION_OPTIONS = {"device_class": "motion"}
PERCENT_OPTIONS = {"unit_of_measurement": "%", "state_class": "measurement", "icon": "mdi:waves"}
PERIOD_OPTIONS = {
    "device_class": "duration",
    "unit_of_measurement": "s",
    "state_class": "measurement",
}
COUNTER_OPTIONS = {"state_class": "total_increasing", "icon": "mdi:counter"}
CONNECTION_OPTIONS = {
    "device_class": "connectivity",
    "entity_category": "diagnostic",
    "payload_on": ONLINE.decode(),
    "payload_off": OFFLINE.decode(),
}


class TopicNames(NamedTuple):
    """Builds the topics of one run. `discovery` is Home Assistant's prefix, or None if disabled."""

    root: str  # PREFIX/NAME
    discovery: str | None

    @property
    def availability(self) -> str:
        return f"{self.root}/availability"

    @property
    def claim(self) -> str:
        return f"{self.root}/claim"

    @property
    def birth(self) -> str | None:
        """The topic of Home Assistant's birth message, which it sends when it starts."""
        return self.discovery and f"{self.discovery}/status"

    @property
    def config_filter(self) -> str | None:
        """The topic filter for the discovery messages of a run of this name."""
        return self.discovery and self.get_config_topic("+", "+")

    def get_camera_topic(self, camera: str, subtopic: str) -> str:
        return f"{self.root}/{camera}/{subtopic}"

    def get_config_topic(self, component: str, entity: str) -> str:
        return f"{self.discovery}/{component}/{create_identifier(self.root)}/{entity}/config"

    def get_state_filters(self) -> list[str]:
        """Return filters that match exactly the retained camera topics of a run of this name."""
        return [self.get_camera_topic("+", subtopic) for subtopic in RETAINED_SUBTOPICS]


def create_identifier(text: str) -> str:
    """Return an id in Home Assistant's alphabet. A digest separates texts with the same slug."""
    readable = re.sub(r"[^a-zA-Z0-9]+", "_", text)[-48:].strip("_")
    return f"{readable}_{hashlib.sha256(text.encode()).hexdigest()[:12]}"


class Entity(NamedTuple):
    """A Home Assistant entity of a camera's device."""

    subtopic: str  # relative to the camera's topic
    component: str
    name: str
    options: dict[str, Any]
    needs_camera: bool = True  # it is unavailable while the camera is offline


def list_entities(camera: CameraSettings, *, has_classifier: bool) -> Iterator[Entity]:
    if camera.events:
        yield Entity("motion", "binary_sensor", "Motion", MOTION_OPTIONS)
        yield Entity("activity", "sensor", "Activity", PERCENT_OPTIONS)
        for zone in camera.zones:
            yield Entity(
                f"zones/{zone}/motion", "binary_sensor", f"Motion in {zone}", MOTION_OPTIONS
            )
            yield Entity(f"zones/{zone}/activity", "sensor", f"Activity in {zone}", PERCENT_OPTIONS)
        yield Entity("image", "image", "Last event", {"content_type": "image/jpeg"}, False)
        yield Entity("rhythm", "binary_sensor", "Rhythm", {"device_class": "running"})
        yield Entity("period", "sensor", "Period", PERIOD_OPTIONS)
        yield Entity("cycles", "sensor", "Cycles", COUNTER_OPTIONS)
    if camera.stall_after:
        yield Entity("stalled", "binary_sensor", "Stalled", {"device_class": "problem"})
    if has_classifier:
        yield Entity("label", "sensor", "Label", {"icon": "mdi:tag"})
    yield Entity("availability", "binary_sensor", "Connection", CONNECTION_OPTIONS, False)


def build_discovery_message(entity: Entity, camera: str, topics: TopicNames) -> tuple[str, bytes]:
    """Return the topic and payload from which Home Assistant creates `entity`."""
    topic, camera_availability = (
        topics.get_camera_topic(camera, entity.subtopic),
        topics.get_camera_topic(camera, "availability"),
    )
    if entity.component == "image":
        inputs = {
            "image_topic": topic,
            "json_attributes_topic": topics.get_camera_topic(camera, "last_event"),
        }
    else:
        inputs = {"state_topic": topic}
    availability_topics = (
        [topics.availability, camera_availability] if entity.needs_camera else [topics.availability]
    )
    config = {
        "name": entity.name,
        "unique_id": create_identifier(topic),
        **inputs,
        **entity.options,
        "availability": [
            {"topic": availability_topic} for availability_topic in availability_topics
        ],
        "availability_mode": "all",
        "device": {
            "identifiers": [create_identifier(f"{topics.root}/{camera}")],
            "name": camera,
            "manufacturer": "flowprofile",
            "model": "Camera",
            "sw_version": VERSION,
        },
        "origin": {"name": "flowprofile", "sw_version": VERSION},
    }
    return topics.get_config_topic(entity.component, create_identifier(topic)), json.encode(config)
