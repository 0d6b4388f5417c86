"""A `HistoryNode` outside a pipeline, and synthetic messages for it."""

import secrets
import time
from contextlib import contextmanager

import cv2
import numpy as np

from flowprofile.nodes import History, Message, Settings
from flowprofile.nodes.history.node import HistoryNode

NOON_S = 1_780_315_200.0  # 2026-06-01 12:00 UTC


def create_test_image(seed=0, size=(48, 64)):
    """An RGB image that is smooth enough to survive JPEG, with distinct channels."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return cv2.resize(coarse, size[::-1])


def is_jpeg_of(jpeg, rgb):
    """Whether `jpeg` decodes to approximately `rgb`."""
    bgr = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
    return np.abs(bgr[..., ::-1].astype(int) - rgb).mean() < 5


def read_stored_events(directory):
    """Oldest first."""
    with History.open(directory) as history:
        return history.events(limit=10**6)[::-1]


class MessageFeeder:
    """Sends one camera's messages. A live frame's `wall_s` is `origin_s` plus its stream time."""

    def __init__(self, node, camera="door", *, origin_s=NOON_S, live=True):
        self.node, self.camera, self.origin_s, self.live = node, camera, origin_s, live
        self.segment = "first"

    def send(self, kind, time_s, arrays=None, **fields):
        wall_s = self.origin_s + time_s if self.live else time.time()
        position = {"camera": self.camera, "segment": self.segment, "last": round(25 * time_s)}
        header = {"kind": kind, **position, "time_s": time_s, "wall_s": wall_s, **fields}
        self.node.process([Message(header, arrays, live=self.live)])

    def send_activity(self, *times_s, cycles=0.0, level=0.0):
        zones = {"all": {"level": level, "active": bool(level)}}
        for time_s in times_s:
            self.send("activity", time_s, zones=zones, cycles=cycles)

    def start_event(self, start_s, *, type="activity", zone="all", period_s=None):
        """Return the fields to pass to `end_event`."""
        fields = {"id": secrets.token_hex(8), "type": type, "zone": zone, "start_s": start_s}
        fields["period_s"] = period_s
        self.send("event", start_s + 1, **fields, state="start", end_s=None)
        return fields

    def end_event(self, started, end_s, *, image=None, **fields):
        arrays = {"image": create_test_image() if image is None else image}
        fields = {"reason": "stopped", "strength": 0.1, "cycles": None, **fields}
        self.send("event", end_s + 2, arrays, **started, state="end", end_s=end_s, **fields)
        return started["id"]

    def send_event(self, start_s, end_s, *, zone="all", type="activity", **fields):
        return self.end_event(self.start_event(start_s, type=type, zone=zone), end_s, **fields)


class WarningCollector(dict):
    """A node context that stores the latest warning by camera, or under "*"."""

    def send(self, messages):
        for message in messages:
            self[message.camera] = message.header["text"]

    def __bool__(self):
        return True


@contextmanager
def open_history_node(directory, **settings):
    node = HistoryNode()
    node.warnings = WarningCollector()
    node.attach_context(node.warnings)
    node.configure(Settings(store=directory, **settings))
    try:
        node.open()
        yield node
    finally:
        node.close()
