"""The routes that read stored events. Queries block, so they run on executor threads."""

import asyncio
import time
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from aiohttp import web

from flowprofile.nodes.history.export import generate_csv_chunks
from flowprofile.nodes.history.reader import History
from flowprofile.nodes.history.records import Filter

PAGE_SIZE = 24
BIN_COUNT = 96
MIN_SPAN_S = 60
EXPORT_PAUSE_S = 0.1  # writing CSV holds the GIL, so the analysis catches up between chunks
CACHE_HEADERS = {"Cache-Control": "private, max-age=86400, immutable"}

Timestamp = Annotated[float, msgspec.Meta(ge=-1e11, le=1e11)]


class EventQuery(msgspec.Struct, forbid_unknown_fields=True):
    """The query string. `last_s` counts back from the server's clock, not the browser's."""

    camera: str | None = None
    zone: str | None = None
    type: str | None = None
    since_s: Timestamp | None = None
    until_s: Timestamp | None = None
    last_s: Timestamp | None = None
    before_s: Timestamp | None = None
    before_id: str = ""

    def create_filter(self) -> Filter:
        since_s = self.since_s if self.last_s is None else time.time() - self.last_s
        return Filter(self.camera, self.zone, self.type, since_s, self.until_s)


class EventRoutes:
    """The handlers of `/api/events` and `/api/overview`."""

    def __init__(self, get_history: Callable[[], History | None]) -> None:
        self._get_history = get_history

    def create_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/events", self._handle_events),
            web.get("/api/events.csv", self._handle_export),
            web.get("/api/events/{id}/{size:image|thumbnail}", self._handle_image),
            web.get("/api/overview", self._handle_overview),
        ]

    @property
    def _history(self) -> History:
        if (history := self._get_history()) is None:
            raise web.HTTPServiceUnavailable(text="The history is not open.")
        return history

    async def _handle_events(self, request: web.Request) -> web.Response:
        query = _parse_query(request)
        before = None if query.before_s is None else (query.before_s, query.before_id)
        events = await asyncio.to_thread(
            self._history.events, query.create_filter(), limit=PAGE_SIZE + 1, before=before
        )
        page = [event._asdict() for event in events[:PAGE_SIZE]]
        return _create_json_response({"events": page, "more": len(events) > PAGE_SIZE})

    async def _handle_overview(self, request: web.Request) -> web.Response:
        return _create_json_response(
            await asyncio.to_thread(
                _build_overview, self._history, _parse_query(request).create_filter()
            )
        )

    async def _handle_image(self, request: web.Request) -> web.Response:
        read_jpeg = getattr(self._history, request.match_info["size"])
        if not (jpeg := await asyncio.to_thread(read_jpeg, request.match_info["id"])):
            raise web.HTTPNotFound(text="That event has no image.")
        return web.Response(body=jpeg, content_type="image/jpeg", headers=CACHE_HEADERS)

    async def _handle_export(self, request: web.Request) -> web.StreamResponse:
        chunks = generate_csv_chunks(self._history, _parse_query(request).create_filter())
        response = web.StreamResponse(headers={"Content-Type": "text/csv; charset=utf-8"})
        await response.prepare(request)
        while chunk := await asyncio.to_thread(next, chunks, b""):
            await response.write(chunk)
            await asyncio.sleep(EXPORT_PAUSE_S)
        return response


def _build_overview(history: History, filter: Filter) -> dict[str, Any]:
    """Return the histogram of events over time, and the choices for the filters."""
    now_s, zones = time.time(), history.zones()
    first_s, last_s = history.extent() or (now_s, now_s)
    until_s = max(now_s, last_s) + 1 if filter.until_s is None else filter.until_s
    since_s = min(first_s, until_s - MIN_SPAN_S) if filter.since_s is None else filter.since_s
    range_filter = Filter(filter.camera, filter.zone, filter.type, since_s, until_s)
    return {
        "since_s": since_s,
        "until_s": until_s,
        "counts": history.counts(range_filter, bins=BIN_COUNT) if since_s < until_s else [],
        "zones": list(zones.items()),
    }


def _parse_query(request: web.Request) -> EventQuery:
    return msgspec.convert(dict(request.query), EventQuery, strict=False)


def _create_json_response(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")
