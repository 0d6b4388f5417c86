"""A pipeline's socket, read as a program in any language would."""

import json
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import zmq

from flowprofile.nodes import Node, Pipeline, Settings, Subscriber
from flowprofile.nodes.sinks import publisher
from flowprofile.nodes.transport.keys import make_keys
from support.clips import generate_moving_square, write_clip
from support.pipelines import (
    ANY_PORT,
    CollectorNode,
    assert_messages_equal,
    make_square_frames,
    start_thread,
)
from support.waiting import TIMEOUT_S, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    """With a stride of 1, its summaries are more than all the queues on the way can hold."""
    return write_clip(tmp_path_factory.mktemp("clips") / "long.mp4", generate_moving_square(300))


@pytest.fixture
def connect_plain():
    """Creates plain SUB sockets with short queues."""
    context, sockets = zmq.Context(), []

    def connect(address, *topics):
        sockets.append(socket := context.socket(zmq.SUB))
        socket.rcvhwm, socket.rcvbuf, socket.rcvtimeo = 2, 1 << 16, 1000 * TIMEOUT_S
        socket.connect(address)
        for topic in topics:
            socket.subscribe(topic)
        return socket

    yield connect
    context.destroy(0)


@pytest.mark.parametrize("address", [ANY_PORT, "ipc://feed"])
def test_late_slow_plain_subscriber_receives_whole_file(
    long_clip, connect_plain, address, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        publisher, "SUBSCRIPTION_SETTLE_S", 1.0
    )  # a busy machine may pause between two topics
    received = {"fpi": [], "mkr": []}

    def read_all(socket):
        while len(received["fpi"]) < 300 or len(received["mkr"]) < 269:
            _, header, array_bytes, *_ = socket.recv_multipart()
            header = json.loads(header)
            array = header["arrays"][0]
            np.frombuffer(array_bytes, array["dtype"]).reshape(array["shape"])
            received[header["kind"]].append(header["last"])
            time.sleep(0.05 if header["last"] > 295 else 0.002)

    with Pipeline(Settings(cameras={"door": long_clip}, stride=1, publish=address)) as pipeline:
        assert not pipeline.wait(0.3)
        socket = connect_plain(pipeline.address, "fpi/")
        time.sleep(0.1)
        socket.subscribe("mkr/door/")
        reader = start_thread(read_all, socket)
    reader.join()
    assert received == {"fpi": [*range(300)], "mkr": [*range(31, 300)]}


@pytest.mark.parametrize("address", [ANY_PORT, "inproc://results"])
def test_subscriber_receives_what_nodes_sent(square_clip, tmp_path, address):
    (key,) = make_keys(tmp_path)
    sent, settings = (
        CollectorNode(),
        Settings(cameras={"a": square_clip}, publish=address, keys=tmp_path),
    )
    with (
        Pipeline(settings, nodes=[sent]) as pipeline,
        Subscriber(pipeline.address, key=key, timeout_s=TIMEOUT_S) as messages,
    ):
        received = list(messages)
    for kind in ("flow", "fpi", "mkr"):
        assert_messages_equal(
            [message for message in received if message.kind == kind], sent.get_messages(kind)
        )


def test_killed_subscriber_does_not_block_file(long_clip):
    stalling_program = (
        "import sys, zmq; s = zmq.Context().socket(zmq.SUB); s.rcvhwm = 1; s.connect(sys.argv[1]);"
        "s.subscribe('fpi/'); s.recv(); print(flush=True); sys.stdin.read()"
    )
    with Pipeline(Settings(cameras={"door": long_clip}, stride=1, publish=ANY_PORT)) as pipeline:
        command = [sys.executable, "-c", stalling_program, pipeline.address]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as stalled:
            stalled.stdout.readline()
            assert not pipeline.wait(1)
            stalled.kill()
        assert pipeline.wait(TIMEOUT_S)


@pytest.mark.parametrize("subscribed", [False, True])
def test_stops_while_file_waits_for_subscriber(long_clip, connect_plain, subscribed):
    before = set(threading.enumerate())
    with Pipeline(Settings(cameras={"door": long_clip}, stride=1, publish=ANY_PORT)) as pipeline:
        if subscribed:
            connect_plain(pipeline.address, "fpi/").recv()
        assert not pipeline.wait(0.5)
        pipeline.stop()
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_stalled_subscriber_costs_live_run_no_messages_or_memory(connect_plain):
    frames, process, rss_bytes = make_square_frames(10, width=320, height=240), psutil.Process(), []
    with (
        Pipeline(Settings(realtime=True, stride=1, window=4, publish=ANY_PORT)) as pipeline,
        Subscriber(pipeline.address, ["fpi/", "status/"], timeout_s=TIMEOUT_S) as healthy,
    ):
        connect_plain(pipeline.address, "fpi/")
        count = 0
        for message in push_and_read(pipeline, frames, healthy):
            count += message.kind == "fpi"
            if message.kind == "fpi" and count in (350, 800):
                rss_bytes.append(process.memory_info().rss)
            if count == 800:
                break
    assert rss_bytes[1] - rss_bytes[0] < 30e6  # the 450 images between are 104 MB


def push_and_read(pipeline, frames, subscriber):
    """One frame for each message, so the pipeline is never overloaded."""
    for count in range(10_000):
        pipeline.push(frames[count % len(frames)].replace(time_s=count / 25))
        yield next(subscriber)


def test_late_subscriber_ends_if_its_camera_has_ended(square_clip):
    cameras = {
        "short": square_clip,
        "endless": {"source": square_clip, "loop": True, "realtime": True},
    }
    collector = CollectorNode()
    with Pipeline(Settings(cameras=cameras, publish=ANY_PORT), nodes=[collector]) as pipeline:
        wait_until(
            lambda: any(
                message.header["state"] == "ended" for message in collector.get_messages("status")
            )
        )
        with Subscriber(pipeline.address, "fpi/short/", timeout_s=TIMEOUT_S) as messages:
            assert len(list(messages)) < 13


def test_encodes_only_subscribed_public_messages(connect_plain, monkeypatch):
    encoded, encode = [], publisher.encode_message
    monkeypatch.setattr(
        publisher, "encode_message", lambda message: encoded.append(message.kind) or encode(message)
    )
    with Pipeline(Settings(publish=ANY_PORT)) as pipeline:
        socket = connect_plain(pipeline.address, "_", "_decoded/", "status/")
        pipeline.push(make_square_frames(1)[0])
        socket.recv_multipart()
        for frame in make_square_frames(40):
            pipeline.push(frame)
    assert set(encoded) == {"status"}


def test_unencodable_message_becomes_status_warning():
    class UnencodableNode(Node):
        topics = "flow/"

        def handle(self, message):
            self.send(message.reply("odd", value=object()))

    with (
        Pipeline(Settings(realtime=True, publish=ANY_PORT), nodes=[UnencodableNode()]) as pipeline,
        Subscriber(pipeline.address, timeout_s=TIMEOUT_S) as messages,
    ):
        received = push_and_read(pipeline, make_square_frames(2), messages)
        (warning,) = next(filter(None, (message.header.get("warnings") for message in received)))
    assert "'odd' message cannot be sent" in warning


def test_docs_subscriber_example_runs(square_clip):
    page = (Path(__file__).parents[3] / "docs" / "wire.md").read_text()
    (script,) = re.findall(r"```python\n(import json.*?)```", page, re.DOTALL)
    with Pipeline(Settings(cameras={"door": square_clip}, publish=ANY_PORT)) as pipeline:
        command = [sys.executable, "-c", script.replace("tcp://127.0.0.1:5555", pipeline.address)]
        lines = subprocess.check_output(command, text=True, timeout=TIMEOUT_S).splitlines()
    assert (len(lines), lines[-1]) == (13, "door 99 (120, 160, 3)")
