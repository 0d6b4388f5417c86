"""The HTTP application: static files, health, metrics, and the zone editor's TOML export."""

import json
import re
import time
from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any, Literal

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from flowprofile.nodes.config.settings import CameraSettings
from flowprofile.nodes.config.validators import check_zones, parse_polygons
from flowprofile.nodes.core.errors import SettingsError
from flowprofile.nodes.history.node import HistoryNode
from flowprofile.nodes.runtime.runner import Counts
from flowprofile.stream.errors import FlowprofileError, InputError

from .auth import add_security_headers, create_auth_middleware
from .live import CameraView, LiveSocket
from .metrics import MetricsCollector
from .timeline import EventRoutes

CONTENT_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
STALL_TIMEOUT_S = 30  # without a tick, until `/healthz` fails


class Routes:
    """The state and handlers of the server.

    Attributes:
        last_tick_s: the `time.monotonic` of the node's last tick, which shows that the pipeline
            runs.
    """

    def __init__(
        self,
        views: Mapping[str, CameraView],
        history: HistoryNode,
        get_counts: Callable[[], dict[str, Counts]],
    ) -> None:
        self.last_tick_s = time.monotonic()
        self.live = LiveSocket(views, lambda: history.revision)
        self._views = views
        self._event_routes = EventRoutes(lambda: history.history)
        self._registry = MetricsCollector(views, self.live, get_counts).registry
        static_directory = files(__package__) / "static"
        self._files = {file.name: file.read_bytes() for file in static_directory.iterdir()}

    def create_application(self, token: str | None) -> web.Application:
        app = web.Application(middlewares=[create_auth_middleware(token), _translate_errors])
        app.on_response_prepare.append(add_security_headers)
        app.add_routes(
            [
                web.get("/", self._handle_file, name="page"),
                web.get("/static/{name}", self._handle_file, name="static"),
                web.get("/healthz", self._handle_health, name="health"),
                web.get("/metrics", self._handle_metrics),
                web.get("/api/access", self._handle_access),
                web.get("/api/live", self.live.handle_connection),
                web.post("/api/toml", self._handle_toml),
                *self._event_routes.create_routes(),
            ]
        )
        return app

    async def _handle_file(self, request: web.Request) -> web.Response:
        name = request.match_info.get("name", "index.html")
        if name not in self._files:
            raise web.HTTPNotFound
        content_type = CONTENT_TYPES[name.rpartition(".")[2]]
        return web.Response(body=self._files[name], content_type=content_type, charset="utf-8")

    async def _handle_health(self, request: web.Request) -> web.Response:
        """An offline camera is not a failure: restarting this process would not fix it."""
        statuses = [view.latest_messages.get("status") for view in list(self._views.values())]
        online_count = sum(status.header["state"] == "online" for status in statuses if status)
        is_stalled = time.monotonic() - self.last_tick_s > STALL_TIMEOUT_S
        report = {
            "status": "stuck" if is_stalled else "ok",
            "cameras": len(statuses),
            "online": online_count,
        }
        return web.json_response(report, status=503 if is_stalled else 200)

    async def _handle_metrics(self, request: web.Request) -> web.Response:
        text = generate_latest(self._registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _handle_access(self, request: web.Request) -> web.Response:
        """A browser hides why a WebSocket was refused, so the page checks its access here first."""
        return web.Response(status=204)

    async def _handle_toml(self, request: web.Request) -> web.Response:
        drawing = msgspec.json.decode(await request.read(), type=Drawing)
        if not (view := self._views.get(drawing.camera)):
            raise web.HTTPNotFound(text="There is no such camera.")
        return web.Response(text=format_toml(drawing.shapes, view.settings))


@web.middleware
async def _translate_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (InputError, msgspec.MsgspecError, UnicodeError) as error:
        raise web.HTTPBadRequest(text=str(error)) from None
    except FlowprofileError as error:
        raise web.HTTPServiceUnavailable(text=str(error)) from None


class Shape(msgspec.Struct):
    kind: Literal["zone", "mask"]
    name: str
    points: list[tuple[float, float]]


class Drawing(msgspec.Struct):
    """The zones and masks that the page's editor posts."""

    camera: str
    shapes: list[Shape]


def format_toml(shapes: list[Shape], camera: CameraSettings) -> str:
    """Return the camera's `zones` and `masks` tables. Raises the errors that loading them would."""
    zones, masks = (
        parse_polygons(_collect_polygons(shapes, kind), kind) for kind in ("zone", "mask")
    )
    check_zones(zones, masks, camera.rhythm_zone)
    tables = []
    for key, polygons in (("zones", zones), ("masks", masks)):
        if polygons or getattr(camera, key):  # an empty table overrides a shared one
            lines = (
                f"{_quote_toml_key(name)} = {json.dumps(points)}\n"
                for name, points in polygons.items()
            )
            tables.append(f"[cameras.{_quote_toml_key(camera.name)}.{key}]\n{''.join(lines)}")
    return "\n".join(tables)


def _collect_polygons(shapes: list[Shape], kind: str) -> dict[str, Any]:
    table = {}
    for shape in shapes:
        if shape.kind == kind:
            if shape.name in table:
                raise SettingsError(f"two {kind}s are named {shape.name!r:.60}")
            table[shape.name] = shape.points
    return table


def _quote_toml_key(name: str) -> str:
    """A validated name contains no quote, backslash or control character to escape."""
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else f'"{name}"'
