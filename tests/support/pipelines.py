"""Messages and nodes for tests of the pipeline."""

import socket
import threading

import numpy as np

from flowprofile.nodes import Message, Node
from flowprofile.stream import Frame

from .clips import generate_moving_square
from .waiting import TIMEOUT_S

ANY_PORT = "tcp://127.0.0.1:*"


def make_message(kind="fpi", camera="door", last=0, arrays=None, *, live=False, **fields):
    position = {"camera": camera, "segment": "s", "last": last, "time_s": 0.5, "wall_s": 1e9}
    return Message({"kind": kind, **position, **fields}, arrays, live=live)


def make_ended_status(camera="door", running=0):
    return make_message("status", camera, state="ended", running=running)


def make_square_frames(count, **options):
    return [
        Frame(pixels, index / 25)
        for index, pixels in enumerate(generate_moving_square(count, **options))
    ]


def find_free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def start_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def assert_messages_equal(actual, expected):
    """Compare two non-empty sequences of messages, ignoring wall times and segment ids."""
    assert len(actual) == len(expected) > 0
    for actual_message, expected_message in zip(actual, expected, strict=True):
        for key in actual_message.header.keys() - {"segment", "wall_s"}:
            assert actual_message.header[key] == expected_message.header[key], (key, actual_message)
        for name, array in expected_message.arrays.items():
            np.testing.assert_array_equal(actual_message.arrays[name], array)


class CollectorNode(Node):
    """Stores every public message."""

    name = "collect"
    topics = ("",)
    max_wait_s = TIMEOUT_S

    def __init__(self):
        self.messages = []

    def handle(self, message):
        self.messages.append(message.without_frame())

    def get_messages(self, kind, camera=None):
        return [
            message
            for message in self.messages
            if message.kind == kind and camera in (None, message.camera)
        ]

    def get_frame_indices(self, kind, camera=None):
        return [message.header["last"] for message in self.get_messages(kind, camera)]


class BrightnessNode(Node):
    """A user's node that reads `frame` and `motion`, and sends a message from `end`."""

    topics = ("flow/",)

    def handle(self, message):
        self.newest = message
        coarse = message.motion.coarse
        speed = 0 if coarse is None else np.abs(coarse).max()
        self.send(message.reply("light", mean=message.frame.rgb.mean(), speed=float(speed)))

    def end(self, camera):
        self.send(self.newest.reply("farewell"))


class FailingNode(Node):
    """Raises `ZeroDivisionError` in the hook named `hook`."""

    name = "faulty"
    topics = ("fpi/",)

    def __init__(self, hook):
        self.hook = hook

    def _fail_if_selected(self, hook):
        if hook == self.hook:
            raise ZeroDivisionError("on\npurpose")

    def open(self):
        self._fail_if_selected("open")

    def handle(self, message):
        self._fail_if_selected("handle")

    def end(self, camera):
        self._fail_if_selected("end")

    def close(self):
        self._fail_if_selected("close")


class BlockingNode(Node):
    """Blocks in `handle` until `unblocked` is set."""

    name = "stuck"
    topics = ("",)

    def __init__(self):
        self.unblocked = threading.Event()

    def handle(self, message):
        self.unblocked.wait()
