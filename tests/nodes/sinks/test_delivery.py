"""Sessions, replay and backpressure between a publisher and its subscribers."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest
import zmq

from flowprofile.nodes import Node, Pipeline, Settings, Subscriber
from flowprofile.nodes.runtime.message_queue import MAX_LIVE_MESSAGES
from flowprofile.nodes.sinks import publisher as publisher_module
from flowprofile.nodes.sinks.publisher import PublishNode
from flowprofile.nodes.transport import session, subscriber
from flowprofile.nodes.transport.keys import make_keys
from flowprofile.nodes.transport.wire import encode_message
from support.clips import generate_moving_square, write_clip
from support.pipelines import (
    ANY_PORT,
    BlockingNode,
    CollectorNode,
    find_free_address,
    make_message,
    make_square_frames,
    start_thread,
)
from support.waiting import TIMEOUT_S, wait_until

IMAGE = {"image": np.zeros((240, 320, 3), np.uint8)}


def make_live(kind, index=0, camera="door", arrays=None, **fields):
    return make_message(kind, camera, index, arrays, live=True, **fields)


def make_last_status(camera="door", running=0):
    return make_live("status", camera=camera, state="ended", running=running)


def list_indices(messages, kind):
    return [message.header["last"] for message in messages if message.kind == kind]


class RunningPublisher:
    """A `PublishNode` with a thread that calls `tick`."""

    def __init__(self, address=ANY_PORT, **options):
        self.node = PublishNode(address, queue=136, **options)
        self.address = self.node.address
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = start_thread(self._tick_until_closed)

    def send(self, *messages):
        with self._lock:
            self.node.process(messages)

    def wait_for_sessions(self, count=1):
        sessions = self.node._sessions
        wait_until(lambda: sum(state.is_connected for state in [*sessions.values()]) == count)

    def close(self):
        if not self._closed.is_set():
            self._closed.set()
            self._thread.join()
            self.node.close()

    def _tick_until_closed(self):
        while not self._closed.wait(0.005):
            with self._lock:
                self.node.tick()


class TcpProxy:
    """Forwards connections to `address`. It can discard the traffic, and reset the connections."""

    def __init__(self, address):
        self._target = "127.0.0.1", int(address.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.discarding = False
        self._accepting = threading.Event()
        self._accepting.set()
        self._connections = []
        start_thread(self._accept)

    def disconnect(self):
        self._accepting.clear()
        while self._connections:
            with closing(self._connections.pop()) as connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def reconnect(self):
        self.discarding = False
        self._accepting.set()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.disconnect()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._connections.append(client := self._listener.accept()[0])
                self._accepting.wait()
                self._connections.append(server := socket.create_connection(self._target))
                start_thread(self._forward, client, server)
                start_thread(self._forward, server, client)

    def _forward(self, source, destination):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if not self.discarding:
                    destination.sendall(data)
            destination.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def resources(monkeypatch):
    monkeypatch.setattr(publisher_module, "ACK_TIMEOUT_S", 0.2)
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def publisher(resources):
    return resources.enter_context(closing(RunningPublisher()))


@pytest.fixture
def subscribe(resources):
    def create_subscriber(address, topic="", **options):
        return resources.enter_context(Subscriber(address, topic, timeout_s=TIMEOUT_S, **options))

    return create_subscriber


@pytest.fixture
def connect_plain(resources):
    context, sockets = zmq.Context(), []
    resources.callback(context.destroy, 0)

    def create_socket(address, topic=""):
        sockets.append(plain := context.socket(zmq.SUB))
        plain.rcvhwm, plain.rcvbuf, plain.rcvtimeo = 2, 1 << 16, 1000 * TIMEOUT_S
        plain.connect(address)
        plain.subscribe(topic)
        return plain

    return create_socket


def receive_header(plain):
    topic, header, *_ = plain.recv_multipart()
    header = json.loads(header)
    assert topic.decode() == f"{header['kind']}/{header['camera']}/"
    return header


@pytest.mark.parametrize("address", [ANY_PORT, "ipc://@flowprofile-{id}", "inproc://{id}"])
@pytest.mark.parametrize("latest", [False, True])
def test_paused_subscriber_gets_critical_messages_after_publisher_exits(
    resources, subscribe, monkeypatch, address, latest
):
    monkeypatch.setattr(
        publisher_module, "ACK_TIMEOUT_S", 4 * TIMEOUT_S
    )  # a paused one acknowledges
    publisher = RunningPublisher(address.format(id=time.time_ns()))
    resources.callback(publisher.close)
    messages = subscribe(publisher.address, latest=latest)
    publisher.wait_for_sessions()
    for index in range(300):
        publisher.send(make_live("fpi", index, arrays=IMAGE), make_live("event", index))
        publisher.send(make_live("label", index, label=None, reason="still"))
    publisher.send(make_last_status())
    publisher.close()
    actual = list(messages)
    critical = [(message.kind, message.header["last"]) for message in actual if message.is_critical]
    expected = [(kind, index) for index in range(300) for kind in ("event", "label")]
    assert critical == [*expected, ("status", 0)]
    assert messages.lost == 0
    summaries = list_indices(actual, "fpi")
    assert summaries == sorted(set(summaries))
    assert summaries[-1] == 299
    if not latest:
        assert 0 < publisher.node.dropped_messages["door"] == 300 - len(summaries)


@pytest.mark.parametrize("use_keys", [False, True])
def test_replays_once_and_in_order_after_disconnection(resources, subscribe, tmp_path, use_keys):
    key = make_keys(tmp_path)[0] if use_keys else None
    publisher = resources.enter_context(closing(RunningPublisher(keys=key and tmp_path)))
    proxy = resources.enter_context(closing(TcpProxy(publisher.address)))
    messages = subscribe(proxy.address, "event/door/", key=key)
    publisher.wait_for_sessions()
    publisher.send(make_live("event", 0))
    assert next(messages).header["last"] == 0
    publisher.send(make_live("event", 1))  # may be received, but is not acknowledged
    time.sleep(0.1)
    proxy.discarding = True
    publisher.send(make_live("event", 2), make_live("event", 99, camera="yard"))
    proxy.disconnect()
    publisher.wait_for_sessions(0)
    publisher.send(make_live("event", 3), make_last_status(running=1))
    proxy.reconnect()
    publisher.wait_for_sessions()  # while the subscriber is still paused
    assert [message.header["last"] for message in messages] == [1, 2, 3]
    assert (messages.lost, messages.skipped) == (0, 0)


def test_close_waits_for_reconnection(publisher, resources, subscribe, monkeypatch):
    monkeypatch.setattr(publisher_module, "ACK_TIMEOUT_S", TIMEOUT_S)
    proxy = resources.enter_context(closing(TcpProxy(publisher.address)))
    messages = subscribe(proxy.address)
    publisher.wait_for_sessions()
    proxy.discarding = True
    publisher.send(make_live("event", 1), make_last_status())
    closer = start_thread(publisher.close)
    time.sleep(0.2)
    proxy.disconnect()
    proxy.reconnect()
    assert [message.kind for message in messages] == ["event", "status"]
    closer.join()


@pytest.mark.parametrize("latest", [False, True])
def test_reports_lost_count_past_buffer_bound(publisher, subscribe, monkeypatch, caplog, latest):
    monkeypatch.setattr(session, "MAX_RETAINED_BYTES", 10 * session.HEADER_BYTES)
    monkeypatch.setattr(publisher_module, "ACK_TIMEOUT_S", TIMEOUT_S)
    messages = subscribe(publisher.address, "event/", latest=latest)
    publisher.wait_for_sessions()
    for index in range(100):
        publisher.send(make_live("event", index))
    publisher.send(make_last_status())
    publisher.close()
    actual = list_indices(messages, "event")
    assert actual == sorted(set(actual))
    assert actual[-1] == 99
    assert 0 < messages.lost == 100 - len(actual)
    assert "replay buffer" in caplog.text


def test_stopped_publisher_sends_paused_subscriber_its_critical_messages(
    publisher, subscribe, monkeypatch, caplog
):
    monkeypatch.setattr(publisher_module, "STOP_ACK_TIMEOUT_S", TIMEOUT_S)
    monkeypatch.setattr(publisher_module, "ACK_TIMEOUT_S", TIMEOUT_S)
    messages = subscribe(publisher.address)
    publisher.wait_for_sessions()
    for index in range(200):
        publisher.send(make_live("fpi", index), make_live("event", index, arrays=IMAGE))
    publisher.send(make_last_status())
    publisher.node.stopping = True
    publisher.close()
    assert not publisher.node._list_undelivered()
    assert (list_indices(messages, "event"), messages.lost, caplog.text) == ([*range(200)], 0, "")


SUSPENDED_PROGRAM = """
import json, sys
from flowprofile.nodes import Subscriber
from flowprofile.nodes.transport import subscriber

subscriber.RESUME_TIMEOUT_S = 0
subscriber.ACK_DELAY_S = 120
received = []
with Subscriber(sys.argv[1], timeout_s=0.2) as messages:
    while "status" not in received and not messages.lost:
        try:
            received += [message.kind for message in [next(messages)] if message.is_critical]
        except TimeoutError:
            pass
print(json.dumps([received, messages.lost]))
"""


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs SIGSTOP")
@pytest.mark.parametrize(("stopping", "image_count"), [(False, 4), (True, 80)])
@pytest.mark.slow
def test_suspended_subscriber_receives_or_counts_each_critical_message(
    publisher, resources, monkeypatch, caplog, stopping, image_count
):
    for name in ("ACK_TIMEOUT_S", "STOP_ACK_TIMEOUT_S"):
        monkeypatch.setattr(
            publisher_module, name, 2.0
        )  # ZeroMQ's thread must write within this time
    command = [sys.executable, "-c", SUSPENDED_PROGRAM, publisher.address]
    process = resources.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    resources.callback(process.kill)
    publisher.wait_for_sessions()
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    for index in range(session.WINDOW_BATCHES):
        publisher.send(make_live("flow", index))
    for index in range(80):
        publisher.send(make_live("fpi", index, arrays=IMAGE))
        publisher.send(make_live("event", index, arrays=IMAGE if index < image_count else None))
    publisher.send(make_last_status())
    publisher.node.stopping = stopping
    publisher.close()
    assert "may lose 81 event(s)" in caplog.text
    process.send_signal(signal.SIGCONT)
    received, lost_count = json.loads(process.communicate(timeout=TIMEOUT_S)[0])
    assert received == [*["event"] * 80, "status"][: 81 - lost_count]
    # 1 MB fits into the socket buffers, and 18 MB does not.
    assert bool(lost_count) == (image_count == 80)


def test_delays_acknowledgement_after_suspension(publisher, subscribe, monkeypatch):
    monkeypatch.setattr(subscriber, "SUSPENSION_THRESHOLD_S", -1)  # each call follows a suspension
    messages = subscribe(publisher.address)
    publisher.wait_for_sessions()
    publisher.send(make_live("event", 0))
    next(messages)
    time.sleep(0.2)
    [state] = publisher.node._sessions.values()
    assert state.list_undelivered()
    monkeypatch.setattr(subscriber, "SUSPENSION_THRESHOLD_S", TIMEOUT_S)
    wait_until(lambda: not state._unacknowledged)


def test_warns_once_of_disconnection_without_close(publisher, resources, monkeypatch, caplog):
    monkeypatch.setattr(subscriber, "RESUME_TIMEOUT_S", 0)
    proxy = resources.enter_context(closing(TcpProxy(publisher.address)))
    client = subscriber.SessionClient(proxy.address, [""], key=None)
    resources.callback(client.close)
    publisher.send(make_live("event", 0))
    wait_until(lambda: client.receive(0.01))
    proxy.disconnect()
    wait_until(lambda: client.receive(0.01) or caplog.text)
    assert client.receive(0.01) is None
    assert (caplog.text.count("its unsent events are lost"), client.lost_count) == (1, 0)


def test_reads_numbered_messages_from_plain_relay(resources, subscribe, monkeypatch):
    monkeypatch.setattr(subscriber, "OPEN_TIMEOUT_S", 0.1)
    relay = resources.enter_context(resources.enter_context(zmq.Context()).socket(zmq.XPUB))
    relay.linger, relay.rcvtimeo = 0, 1000 * TIMEOUT_S
    relay.bind(ANY_PORT)
    messages = subscribe(relay.last_endpoint.decode())
    while relay.recv() != b"\x01":
        pass
    for index in range(3):
        relay.send_multipart(
            encode_message(make_live("event", index, publisher="a", sequence=index + 1))
        )
    relay.send_multipart(encode_message(make_last_status()))
    assert list_indices(messages, "event") == [0, 1, 2]


def test_expired_session_counts_what_it_missed(publisher, resources, subscribe, monkeypatch):
    monkeypatch.setattr(publisher_module, "SESSION_TIMEOUT_S", 0)
    proxy = resources.enter_context(closing(TcpProxy(publisher.address)))
    messages = subscribe(proxy.address, "event/")
    publisher.wait_for_sessions()
    proxy.disconnect()
    wait_until(lambda: all(state.expired for state in publisher.node._sessions.values()))
    publisher.send(*(make_live("event", index) for index in range(5)), make_last_status())
    proxy.reconnect()
    assert (list(messages), messages.lost) == ([], 5)


def test_replays_restarted_publisher_from_its_start(resources, subscribe, monkeypatch):
    monkeypatch.setattr(session, "REPLAY_MAX_BYTES", 3 * session.HEADER_BYTES)
    address = find_free_address()
    with closing(RunningPublisher(address)) as first:
        proxy = resources.enter_context(closing(TcpProxy(address)))
        messages = subscribe(proxy.address, "event/")
        first.wait_for_sessions()
        first.send(make_live("event", 100))
        assert next(messages).header["last"] == 100
        proxy.disconnect()
    with closing(RunningPublisher(address)) as second:
        second.send(*(make_live("event", index) for index in range(5)), make_last_status())
        proxy.reconnect()
        assert (list_indices(messages, "event"), messages.lost) == ([3, 4], 3)


def test_late_subscriber_gets_no_earlier_event(publisher, subscribe):
    publisher.send(make_live("event", 0))
    messages = subscribe(publisher.address, "event/")
    publisher.send(make_live("event", 1), make_last_status())
    assert (list_indices(messages, "event"), messages.lost) == ([1], 0)


def test_accepts_more_prefixes_than_fit_in_request(publisher, subscribe):
    messages = subscribe(publisher.address, [f"event/camera-{index:04}/" for index in range(400)])
    publisher.send(make_live("event", 1, "camera-0400"), make_live("event", 2, "camera-0399"))
    assert next(messages).camera == "camera-0399"


def test_plain_client_sees_no_session_traffic(publisher, subscribe, connect_plain):
    plain = connect_plain(publisher.address)
    wait_until(lambda: "" in publisher.node.topics)
    with Subscriber(publisher.address, timeout_s=TIMEOUT_S) as messages:
        publisher.wait_for_sessions()
        publisher.send(make_live("event", 0))
        assert "sequence" not in next(messages).header
    publisher.wait_for_sessions(0)
    publisher.send(make_live("fpi", 1), make_live("event", 2))
    headers = [receive_header(plain) for _ in range(3)]
    assert [(header["last"], header["sequence"]) for header in headers] == [(0, 1), (1, 1), (2, 2)]
    assert not plain.poll(100)


@pytest.mark.slow
def test_paused_plain_client_sees_gap_and_loses_nothing_of_file(publisher, connect_plain):
    plain = connect_plain(publisher.address, "fpi/")
    wait_until(lambda: "fpi/" in publisher.node.topics)
    for index in range(400):
        publisher.send(make_live("fpi", index, arrays=IMAGE))
    publisher.send(*(make_message("fpi", "file", index) for index in range(100)))
    assert publisher.node._broadcaster.is_congested("file")
    headers = [receive_header(plain)]
    while (headers[-1]["camera"], headers[-1]["last"]) != ("file", 99):
        headers.append(receive_header(plain))
    assert [header["last"] for header in headers if header["camera"] == "file"] == [*range(100)]
    publisher.send(make_live("fpi", 400))
    gap_size = receive_header(plain)["sequence"] - 1 - (len(headers) - 100)
    assert 0 < gap_size <= publisher.node.dropped_messages["door"]


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clips") / "long.mp4", generate_moving_square(400))


@pytest.mark.parametrize("consumer", ["subscriber", "process", "plain", "node", "listener"])
@pytest.mark.slow
def test_paused_consumer_holds_file_and_costs_live_camera_nothing(
    long_clip, subscribe, connect_plain, monkeypatch, consumer
):
    monkeypatch.setattr("flowprofile.nodes.analysis.base.AnalysisNode.max_wait_s", TIMEOUT_S)
    monkeypatch.setattr(PublishNode, "max_wait_s", TIMEOUT_S)
    address, blocking_node, collector = find_free_address(), BlockingNode(), CollectorNode()
    cameras = {"file": long_clip, "live": {"realtime": True}}
    nodes = {"decoder": "process"} if consumer == "process" else {}
    settings = Settings(cameras=cameras, stride=1, window=4, publish=address, nodes=nodes)
    pipeline = Pipeline(
        settings, nodes=[blocking_node, collector] if consumer == "node" else [collector]
    )
    healthy = subscribe(address, "flow/live/")
    if consumer == "plain":
        plain = connect_plain(address, "fpi/")
        headers = iter(lambda: receive_header(plain), None)
    elif consumer != "node":
        paused = (
            pipeline.subscribe("fpi/") if consumer == "listener" else subscribe(address, "fpi/")
        )
        headers = (message.header for message in paused)
    with pipeline:
        try:
            received = [] if consumer == "node" else [next(headers)]
            wait_until(lambda: collector.get_messages("flow", "file"))
            time.sleep(1)  # for the file to fill the queues

            def push_live_frames():  # on another thread than the listener's reader
                for frame in make_square_frames(30):
                    pipeline.push(frame, "live")
                    live_indices.append(next(healthy).header["last"])

            live_indices = []
            start_thread(push_live_frames).join()
            assert live_indices == [*range(30)]
            assert len(collector.get_messages("flow", "file")) < 400
        finally:
            blocking_node.unblocked.set()
        while consumer != "node" and (received[-1]["camera"], received[-1]["last"]) != (
            "file",
            399,
        ):
            received.append(next(headers))
        healthy.close()
        if consumer == "plain":
            plain.close()
    if consumer == "node":
        received = [message.header for message in collector.get_messages("fpi")]
    assert [header["last"] for header in received if header["camera"] == "file"] == [*range(400)]
    assert collector.get_messages("status", "live")[-1].header["dropped"] == 0


@pytest.mark.slow
def test_node_that_blocks_on_status_during_warm_up_does_not_delay_start():
    is_blocked, is_released = threading.Event(), threading.Event()

    class SlowOpeningNode(Node):
        def open(self):
            is_blocked.wait(TIMEOUT_S)

    class BlockingNode(Node):
        topics, has_returned = ("status/",), False

        def handle(self, message):
            is_blocked.set()
            is_released.wait(TIMEOUT_S)
            self.has_returned = True

    blocking = BlockingNode()
    with Pipeline(Settings(cameras={"door": {}}), nodes=[SlowOpeningNode(), blocking]):
        has_returned = blocking.has_returned
        is_released.set()
    assert (is_blocked.is_set(), has_returned) == (True, False)


@pytest.mark.slow
def test_status_counts_drops_by_consumer(monkeypatch):
    monkeypatch.setattr("flowprofile.nodes.analysis.base.AnalysisNode.max_wait_s", TIMEOUT_S)

    class ExpiringNode(Node):
        topics, max_wait_s = ("flow/",), -1

    class BufferingNode(Node):
        def __init__(self):
            self.dropped_messages = {"door": 2, "yard": 7, "*": 1}

    collector = CollectorNode()
    pipeline = Pipeline(Settings(realtime=True), nodes=[ExpiringNode(), BufferingNode(), collector])
    messages = pipeline.subscribe("flow/")
    with pipeline:
        for index, frame in enumerate(make_square_frames(80)):
            pipeline.push(frame, "door")
            wait_until(lambda count=index + 1: len(collector.get_messages("flow")) == count)
    status = collector.get_messages("status")[-1].header
    drops = status["dropped_messages"]
    assert (status["dropped"], drops["expiring"], drops["buffering"]) == (0, 80, 3)
    assert drops["subscription"] >= 80 - MAX_LIVE_MESSAGES
    assert len(list(messages)) <= MAX_LIVE_MESSAGES
