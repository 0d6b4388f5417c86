"""The node behind the dashboard."""

import time
from collections.abc import Callable, Sequence

from flowprofile.nodes.config.services import parse_web_address, read_web_token
from flowprofile.nodes.config.settings import Settings
from flowprofile.nodes.core.addresses import LOOPBACK_HOST
from flowprofile.nodes.core.message import PREVIEW, Message
from flowprofile.nodes.history.node import HistoryNode
from flowprofile.nodes.node import Node
from flowprofile.nodes.runtime.runner import Counts
from flowprofile.stream.errors import require_extra

require_extra("the dashboard", "web", "aiohttp", "prometheus_client")

from .live import CameraView  # noqa: E402
from .routes import Routes  # noqa: E402
from .server import ServerThread  # noqa: E402


class WebNode(Node):
    """Stores each camera's latest messages. All work for viewers runs on the server's thread.

    Attributes:
        url: the dashboard's URL for a browser on this machine, once the node has opened.
    """

    topics = ("status/", "activity/", "label/")
    beside_flow = True
    tick_s = 5.0
    max_wait_s = 60.0  # a late summary still replaces an older one

    def __init__(self, history: HistoryNode, get_counts: Callable[[], dict[str, Counts]]) -> None:
        self.url: str | None = None
        self._history = history
        self._views: dict[str, CameraView] = {}
        self._routes = Routes(self._views, history, get_counts)
        self._server: ServerThread | None = None
        self._on_cluster = False

    def get_topic_prefixes(self) -> tuple[str, ...]:
        live = self._routes.live
        image_topics: tuple[str, ...] = ("fpi/",)
        if self._on_cluster:  # only a visible camera's images cross the network
            image_topics = tuple(
                f"{kind}/{camera}/"
                for camera in live.get_visible_cameras()
                for kind in ("fpi", PREVIEW)
            )
        return self.topics + image_topics + live.get_helix_topics()

    def configure(self, settings: Settings) -> None:
        self._settings, self._on_cluster = settings, bool(settings.cluster)
        for camera in [*settings.cameras, *self._views]:
            self._get_view(camera).settings = settings.get_camera(camera)

    def open(self) -> None:
        settings = self._settings
        token = read_web_token(settings.web_token_env, settings.web_token_file)
        self._server = ServerThread(
            self._routes.create_application(token), parse_web_address(str(settings.web))
        )
        address = self._server.address
        host = {"0.0.0.0": LOOPBACK_HOST, "::": "::1"}.get(address.host, address.host)
        self.url = f"http://{address._replace(host=host)}/"

    def process(self, messages: Sequence[Message]) -> None:
        for message in messages:
            if message.kind == "status" and message.header["reason"] == "removed":
                self._views.pop(message.camera, None)
            else:
                view = self._get_view(message.camera)
                view.previous_cycles = self._history.previous_cycles.get(message.camera, 0.0)
                view.handle_message(message)

    def put(self, messages: Sequence[Message], *, wait: bool) -> None:
        """Receive `flow` messages on the sender's thread, which is far cheaper than a queue."""
        for message in messages:
            if view := self._views.get(message.camera):
                view.update_frame(message)

    def tick(self) -> None:
        self._routes.last_tick_s = time.monotonic()

    def close(self) -> None:
        if self._server:
            self._server.close()

    def _get_view(self, camera: str) -> CameraView:
        if camera not in self._views:
            self._views[camera] = CameraView(self._settings.get_camera(camera))
        return self._views[camera]
