"""The node behind `--mqtt`."""

import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from flowprofile.nodes.config.services import get_default_mqtt_name
from flowprofile.nodes.config.settings import Settings
from flowprofile.nodes.core.message import ALL_CAMERAS, Message
from flowprofile.nodes.node import DRAIN_TIMEOUT_S, Node
from flowprofile.stream.errors import require_extra

from .camera import CameraTopics
from .outbox import Outbox
from .topics import TopicNames

if TYPE_CHECKING:
    from .connection import BrokerConnection

FLUSH_TIMEOUT_S = 3.0  # for the last messages of a run that was not stopped


class MqttNode(Node):
    """Writes each camera's topics to an outbox, which the connection's thread sends."""

    topics = ("status/", "activity/", "event/", "label/")
    required_settings = ("classifier", "mqtt")
    max_wait_s = 60.0  # a brief motion must still switch on and off

    def __init__(self) -> None:
        require_extra("MQTT", "mqtt", "paho", load=False)
        self._cameras: dict[str, CameraTopics] = {}
        self._source_cameras: set[str] = set()  # the cameras that have had a source
        self._connection: BrokerConnection | None = None

    @property
    def dropped_messages(self) -> dict[str, int]:
        """The messages that will never reach the broker, for every camera's `status`."""
        return {ALL_CAMERAS: self._connection.dropped_count} if self._connection else {}

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self._source_cameras.update(camera.name for camera in settings.sources)
        if self._connection:
            self._update_cameras()
            self._connection.wake()

    def open(self) -> None:
        from .connection import BrokerConnection

        settings = self._settings
        name = settings.mqtt_name or get_default_mqtt_name(next(iter(settings.cameras), ""))
        discovery = None if settings.mqtt_discovery == "off" else settings.mqtt_discovery
        self._topics = TopicNames(f"{settings.mqtt_prefix}/{name}", discovery)
        self._outbox = Outbox()
        self._update_cameras()
        self._connection = BrokerConnection(
            settings, self._topics, self._outbox, partial(self.warn, None)
        )
        self._connection.start()

    def process(self, messages: Sequence[Message]) -> None:
        """Each camera's `status` arrives once a second, which drives the sensors' rate limit."""
        assert self._connection
        now_s = time.monotonic()
        for message in messages:
            if camera := self._cameras.get(message.camera) or self._add_camera(message.camera):
                camera.handle_message(message)
                camera.flush_sensors(now_s)
        if self._outbox:
            self._connection.wake()

    def end(self, camera: str) -> None:
        if self._connection and camera in self._cameras:
            self._cameras[camera].reset_states()
            self._connection.wake()

    def close(self) -> None:
        if self._connection:
            for camera in self._cameras.values():
                camera.reset_states()
            self._connection.close(DRAIN_TIMEOUT_S if self.stopping else FLUSH_TIMEOUT_S)

    def _is_removed(self, name: str) -> bool:
        return name in self._source_cameras and name not in self._settings.cameras

    def _add_camera(self, name: str) -> CameraTopics | None:
        """Add a camera, unless a reload has removed it: its last messages must not restore it."""
        if self._is_removed(name):
            return None
        camera = self._cameras[name] = CameraTopics(name, self._topics, self._outbox)
        camera.configure(self._settings)
        return camera

    def _update_cameras(self) -> None:
        for name in list(self._cameras):
            if self._is_removed(name):
                self._cameras.pop(name).remove()
            else:
                self._cameras[name].configure(self._settings)
        for name in self._settings.cameras:
            if name not in self._cameras:
                self._add_camera(name)
