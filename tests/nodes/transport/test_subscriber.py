"""`Subscriber` against a plain XPUB socket, which can send anything."""

import numpy as np
import pytest
import zmq

from flowprofile.nodes import Subscriber
from flowprofile.nodes.transport import sockets, wire
from support.pipelines import find_free_address, make_ended_status, make_message, start_thread
from support.waiting import TIMEOUT_S, wait_until


class RawPublisher:
    def __init__(self, address):
        self.address = address
        self.context = zmq.Context()
        self.socket = self.context.socket(zmq.XPUB)
        self.socket.set(zmq.XPUB_VERBOSE, 1)
        self.socket.set(zmq.SNDHWM, 0)
        self.socket.set(zmq.RCVTIMEO, 1000 * TIMEOUT_S)
        self.socket.bind(address)

    def wait_for_subscriptions(self, count=2):
        while count:
            count -= self.socket.recv()[0]

    def send(self, *messages):
        for message in messages:
            self.socket.send_multipart(
                message if isinstance(message, list) else wire.encode_message(message)
            )

    def close(self):
        self.context.destroy(0)


@pytest.fixture
def publisher():
    publisher = RawPublisher(find_free_address())
    yield publisher
    publisher.close()


def subscribe(publisher, topic="fpi/", **options):
    subscriber = Subscriber(publisher.address, topic, **{"timeout_s": TIMEOUT_S, **options})
    publisher.wait_for_subscriptions(2 if isinstance(topic, str) else 1 + len(topic))
    return subscriber


@pytest.mark.parametrize(
    ("topic", "expected"),
    [
        ("fpi/", ["cam1", "cam10", "cam10", "cam2"]),
        ("fpi/cam1/", ["cam1"]),
        (["fpi/cam1/", "fpi/cam10/"], ["cam1", "cam10", "cam10"]),
        ("fpi/absent/", []),
    ],
)
def test_iteration_ends_when_all_requested_cameras_end(publisher, topic, expected):
    with subscribe(publisher, topic) as messages:
        publisher.send(
            make_message(camera="cam1"), make_message(camera="cam10"), make_ended_status("cam1", 2)
        )
        publisher.send(make_message(camera="cam1x", kind="mkr"), make_message(camera="cam10"))
        publisher.send(make_ended_status("cam10", 1), make_message(camera="cam2"))
        if topic in ("fpi/", "fpi/absent/"):
            publisher.send(make_ended_status("cam2", 0))
        assert [message.camera for message in messages] == expected


def test_counts_and_skips_malformed_messages(publisher, monkeypatch):
    oversize = [
        bytes(part) for part in wire.encode_message(make_message(arrays={"a": np.zeros(500)}))
    ]
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 1000)
    with subscribe(publisher) as messages:
        publisher.send([b"fpi/door/"], [b"fpi/door/", b"{"], oversize, make_message(last=3))
        assert next(messages).header["last"] == 3
        assert messages.skipped == 3


def test_reconnects_after_oversize_part(publisher, monkeypatch):
    monkeypatch.setattr(sockets, "MAX_PART_BYTES", 1000)
    with subscribe(publisher) as messages:
        publisher.send([b"fpi/door/", bytes(2000)])
        received = []
        reader = start_thread(lambda: received.append(next(messages)))
        publisher.wait_for_subscriptions()
        publisher.send(make_message(last=3))
        reader.join()
        assert (received[0].header["last"], messages.skipped) == (3, 1)


def test_continues_after_publisher_restart(publisher):
    with subscribe(publisher) as messages:
        publisher.send(make_message(last=1))
        assert next(messages).header["last"] == 1
        publisher.close()
        publisher.__init__(publisher.address)
        received = []
        reader = start_thread(received.extend, messages)
        publisher.wait_for_subscriptions()
        publisher.send(make_message(last=2), make_ended_status())
        reader.join()
        assert [message.header["last"] for message in received] == [2]
        assert messages.skipped == 0


def test_latest_skips_backlog_but_keeps_events(publisher):
    with subscribe(publisher, ["fpi/", "event/"], latest=True) as messages:
        publisher.send(make_message("event", last=1), make_message("event", last=2))
        publisher.send(*(make_message(last=last) for last in range(3000)))
        publisher.send(make_message(camera="yard"), make_ended_status(), [b"fpi/ that was all"])
        wait_until(lambda: messages.skipped)
        assert [(message.topic, message.header["last"]) for message in messages] == [
            *[("event/door/", 1), ("event/door/", 2), ("fpi/door/", 2999), ("fpi/yard/", 0)]
        ]


@pytest.mark.parametrize("latest", [False, True])
def test_continues_after_timeout(publisher, latest):
    with subscribe(publisher, timeout_s=0.05, latest=latest) as messages:
        publisher.send(make_message("status", state="online"))
        with pytest.raises(TimeoutError, match=r"no message from tcp://.* for 0.05 s"):
            next(messages)
        publisher.send(make_message(last=4))

        def poll_message():
            try:
                return next(messages)
            except TimeoutError:
                return None

        assert wait_until(poll_message).header["last"] == 4
