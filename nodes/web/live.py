"""The live view: each camera's latest state, and the WebSocket that sends it to browsers.

The protocol is pull-based. The page sends a JSON list of its visible cameras, and gets one binary
response at the next tick: the length of a JSON header as 4 big-endian bytes, that header, and the
JPEGs that it lists. The page sends its next request once it has drawn them. So nothing queues for a
slow viewer, and nothing is encoded while there is no request.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np
from aiohttp import web

from flowprofile.nodes.config.settings import CameraSettings
from flowprofile.nodes.core.message import PREVIEW, Message
from flowprofile.stream.imaging.codecs import encode_jpeg

UPDATE_INTERVAL_S = 0.4  # one tick, within which all viewers get the same parts
FPI_INTERVAL_TICKS = 3
HELIX_INTERVAL_TICKS = 6
MAX_SIDE_PX = 640
JPEG_QUALITY = 72
STATUS_FIELDS = ("state", "reason", "fps", "dropped", "warnings")

Content = tuple[dict[str, Any], bytes]  # the JSON fields, and a JPEG or b""

PROTOCOL = "flowprofile"
MAX_VIEWER_COUNT = 64
VISIBILITY_TIMEOUT_TICKS = 5  # a camera counts as visible for this long after a request


class Part(NamedTuple):
    """One encoded element of a camera's card. `source` is the object that it was built from."""

    source: object
    created_tick: int
    fields: dict[str, Any]
    jpeg: bytes


def get_current_tick() -> int:
    return int(time.monotonic() / UPDATE_INTERVAL_S)


class CameraView:
    """A camera's latest messages, and a cache of the parts that are built from them.

    Pipeline threads call `update_frame` and `handle_message`, which only store references. The
    server's thread builds a part on request, at most once per interval for all viewers together.
    """

    def __init__(self, settings: CameraSettings) -> None:
        self.settings = settings
        self.latest_messages: dict[str, Message] = {}  # by kind
        self.encoded_image_count = 0
        self.previous_cycles = 0.0  # the total of the runs before this one
        self._rgb: np.ndarray | None = None
        self._segment: str | None = None
        self._last_helix_tick = -HELIX_INTERVAL_TICKS
        self._parts: dict[str, Part] = {}

    def update_frame(self, flow: Message) -> None:
        if flow.frame:  # keeping the message would keep its batch on the GPU
            self._rgb, self._segment = flow.frame.rgb, flow.header["segment"]

    def handle_message(self, message: Message) -> None:
        if message.kind == "mkr":
            self._last_helix_tick = get_current_tick()
        elif message.kind == PREVIEW:  # replaces the frames on a cluster
            self._rgb, self._segment = message.arrays["rgb"], message.header["segment"]
        self.latest_messages[message.kind] = message

    def needs_helix(self, tick: int) -> bool:
        return tick >= self._last_helix_tick + HELIX_INTERVAL_TICKS

    def get_parts(self, tick: int, *, is_visible: bool) -> dict[str, Part]:
        """Return the parts that a viewer should show at `tick`, by name."""
        self._refresh_part("areas", self.settings, _build_areas, tick, interval_ticks=1)
        self._refresh_part(
            "state", self._build_state(), lambda state: (state, b""), tick, interval_ticks=1
        )
        if not is_visible:
            return {name: self._parts[name] for name in ("areas", "state")}
        self._refresh_part(
            "live", self._rgb, lambda rgb: ({}, _encode_jpeg(rgb)), tick, interval_ticks=1
        )
        self._refresh_part(
            "fpi",
            self.latest_messages.get("fpi"),
            _build_summary,
            tick,
            interval_ticks=FPI_INTERVAL_TICKS,
        )
        self._refresh_part(
            "helix", self.latest_messages.get("mkr"), _build_helix, tick, interval_ticks=1
        )
        return self._parts

    def _refresh_part(
        self,
        name: str,
        source: Any,
        build_content: Callable[[Any], Content],
        tick: int,
        *,
        interval_ticks: int,
    ) -> None:
        """Rebuild a part if its `source` is new and the cached one is `interval_ticks` old."""
        previous = self._parts.get(name)
        if source is None or (
            previous
            and (previous.source is source or tick < previous.created_tick + interval_ticks)
        ):
            return
        fields, jpeg = build_content(source)
        if jpeg or not previous or fields != previous.fields:
            self._parts[name] = Part(source, tick, fields, jpeg)
            self.encoded_image_count += bool(jpeg)

    def _build_state(self) -> dict[str, Any]:
        status, activity, mkr, label = (
            message.header if (message := self.latest_messages.get(kind)) else {}
            for kind in ("status", "activity", "mkr", "label")
        )
        state = {"state": "connecting"} | {key: status[key] for key in STATUS_FIELDS if status}
        state["cycles"] = self.previous_cycles + max(
            activity.get("cycles", 0), mkr.get("cycles", 0)
        )
        if state["state"] != "online":
            return state
        mkr = mkr if mkr.get("segment") == self._segment else {}
        rhythm = max(mkr, activity, key=lambda header: header.get("last", -1))
        return state | {
            "active": [name for name, zone in activity.get("zones", {}).items() if zone["active"]],
            "stalled": activity.get("stalled", False),
            "period_s": rhythm.get("period_s"),
            "no_rhythm": mkr.get("reason"),
            "embedded": bool(mkr),
            "label": label.get("label"),
            "score": label.get("score"),
        }


def _build_areas(settings: CameraSettings) -> Content:
    # Lists, since a JavaScript object would sort the names that look like numbers.
    return {"zones": list(settings.zones.items()), "masks": list(settings.masks.items())}, b""


def _build_summary(message: Message) -> Content:
    header, profile, indices = message.header, message.arrays["profile"], message.arrays["indices"]
    fields = {
        **{key: header[key] for key in ("first", "last", "top", "method", "still")},
        "indices": indices.tolist(),
        "profile": profile.tolist(),
    }
    return fields, _encode_jpeg(message.arrays["image"])


def _build_helix(message: Message) -> Content:
    hundredths = np.rint(np.nan_to_num(message.arrays["embedding"]) * 100).astype(int)
    return {"points": hundredths.tolist()}, b""


def _encode_jpeg(rgb: np.ndarray) -> bytes:
    return encode_jpeg(rgb, JPEG_QUALITY, max_side=MAX_SIDE_PX)


class LiveSocket:
    """The WebSocket endpoint. The value of `get_revision` changes whenever stored events do."""

    def __init__(self, views: Mapping[str, CameraView], get_revision: Callable[[], int]) -> None:
        self.viewer_count = 0
        self._views = views
        self._get_revision = get_revision
        self._request_ticks: dict[str, int] = {}  # by camera, the tick of its last request

    def get_visible_cameras(self) -> list[str]:
        """Return the cameras that a viewer has requested recently."""
        tick = get_current_tick()
        return [
            camera
            for camera, request_tick in self._request_ticks.items()
            if tick < request_tick + VISIBILITY_TIMEOUT_TICKS
        ]

    def get_helix_topics(self) -> tuple[str, ...]:
        """Return the `mkr` topics to subscribe to now. Each message costs an embedding."""
        tick = get_current_tick()
        return tuple(
            f"mkr/{camera}/"
            for camera in self.get_visible_cameras()
            if (view := self._views.get(camera)) and view.needs_helix(tick)
        )

    async def handle_connection(self, request: web.Request) -> web.WebSocketResponse:
        if self.viewer_count >= MAX_VIEWER_COUNT:
            raise web.HTTPServiceUnavailable(text=f"There are {MAX_VIEWER_COUNT} viewers already.")
        socket = web.WebSocketResponse(
            protocols=[PROTOCOL], compress=False, heartbeat=30, max_msg_size=2**18
        )
        sent: dict[str, dict[str, Part]] = {}
        self.viewer_count += 1
        try:
            await socket.prepare(request)
            with suppress(ConnectionError, msgspec.MsgspecError):
                while (request_message := await socket.receive()).type is web.WSMsgType.TEXT:
                    visible_cameras = msgspec.json.decode(request_message.data, type=set[str])
                    await asyncio.sleep(UPDATE_INTERVAL_S - time.monotonic() % UPDATE_INTERVAL_S)
                    await socket.send_bytes(self._build_response(visible_cameras, sent))
        finally:
            self.viewer_count -= 1
        return socket

    def _build_response(self, visible_cameras: set[str], sent: dict[str, dict[str, Part]]) -> bytes:
        """Serialize the parts that differ from `sent`, and record them in it."""
        tick, views = get_current_tick(), dict(self._views)
        part_headers, jpegs = [], []
        for camera in sent.keys() - views.keys():
            del sent[camera]
        for camera, view in views.items():
            sent_parts = sent.setdefault(camera, {})
            for name, part in view.get_parts(tick, is_visible=camera in visible_cameras).items():
                if sent_parts.get(name) is not part:
                    sent_parts[name] = part
                    part_headers.append((camera, name, part.fields, len(part.jpeg)))
                    jpegs.append(part.jpeg)
        recent_ticks = {
            camera: request_tick
            for camera, request_tick in self._request_ticks.items()
            if tick < request_tick + VISIBILITY_TIMEOUT_TICKS
        }
        self._request_ticks = recent_ticks | dict.fromkeys(visible_cameras & views.keys(), tick)
        header = msgspec.json.encode(
            {"cameras": list(views), "revision": self._get_revision(), "parts": part_headers}
        )
        return b"".join([len(header).to_bytes(4, "big"), header, *jpegs])
