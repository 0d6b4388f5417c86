"""A pipeline with a dashboard, and clients for it that need no browser."""

import asyncio
import http.client
import itertools
import json
import math
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import aiohttp
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from flowprofile.nodes import Node, Pipeline, Settings
from flowprofile.stream import Frame

from .pipelines import make_message, start_thread
from .waiting import TIMEOUT_S, wait_until

TOKEN = "0123456789abcdef+/=&<x>"
PERIOD_FRAMES = 20
BACKGROUND = (200, 40, 40)


def draw_moving_square(index):
    """A checkered square that oscillates horizontally over a red background."""
    image = np.full((120, 160, 3), BACKGROUND, np.uint8)
    left = round(60 + 30 * math.sin(2 * math.pi * index / PERIOD_FRAMES))
    image[40:80, left : left + 40] = np.kron(np.eye(4), np.full((10, 10), 255))[..., None]
    return image


def draw_static_square(index):
    return draw_moving_square(0)


class SenderNode(Node):
    """Publishes the messages that a test passes to it."""

    def send_message(self, kind, camera, **fields):
        self.send(make_message(kind, camera, live=True, **fields))


@contextmanager
def run_dashboard(scenes, *, nodes=(), **settings):
    """A running pipeline. `scenes` maps each camera to a function that draws its frames."""
    stop = threading.Event()

    def push_frames():
        for index in itertools.count():
            for camera, draw in scenes.items():
                pipeline.push(Frame(draw(index), index / 25), camera)
            if stop.wait(0.02):
                return

    with Pipeline(Settings(**{"web": 0, **settings}), nodes=nodes) as pipeline:
        pusher = start_thread(push_frames)
        try:
            yield pipeline
        finally:
            stop.set()
            pusher.join()


def fetch(url, path, *, body=None, **headers):
    """The response, with its body in `.data`."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT_S)
    try:
        http_headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, body, http_headers)
        response = connection.getresponse()
        response.data = response.read()
        return response
    finally:
        connection.close()


def read_metric(url, name, **labels):
    families = text_string_to_metric_families(fetch(url, "/metrics").data.decode())
    samples = (sample for family in families for sample in family.samples)
    key = f"flowprofile_{name}", labels
    return next((sample.value for sample in samples if (sample.name, sample.labels) == key), None)


def wait_for_frames(url, camera, count):
    """Wait until `count` more frames have been analysed."""
    before = read_metric(url, "frames_total", camera=camera) or 0
    wait_until(lambda: (read_metric(url, "frames_total", camera=camera) or 0) >= before + count)


class LiveClient:
    """A client of `/api/live`. `parts` has the latest (fields, JPEG) by (camera, part name)."""

    def __init__(self, url, **options):
        async def connect():
            self._session = aiohttp.ClientSession()
            return await self._session.ws_connect(f"{url}api/live", **options)

        self.parts = {}
        self._runner = asyncio.Runner()
        try:
            self.socket = self._runner.run(connect())
        except BaseException:
            self.__exit__()
            raise

    def send(self, text):
        self._runner.run(self.socket.send_str(text))

    def receive(self):
        return self._runner.run(self.socket.receive(TIMEOUT_S))

    def request_parts(self, *cameras):
        """The parts that have changed."""
        self.send(json.dumps(cameras))
        data = self.receive().data
        end = 4 + int.from_bytes(data[:4], "big")
        header, changed = json.loads(data[4:end]), {}
        for camera, name, fields, size in header["parts"]:
            changed[camera, name] = fields, data[end : (end := end + size)]
        self.cameras = header["cameras"]
        self.parts |= changed
        return changed

    def wait_for_part(self, camera, part, condition=lambda fields: True):
        def poll_part():
            self.request_parts(camera)
            latest = self.parts.get((camera, part))
            return latest and condition(latest[0]) and latest

        return wait_until(poll_part)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._runner.run(self._session.close())
        self._runner.close()
