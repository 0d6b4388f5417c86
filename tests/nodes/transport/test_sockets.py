"""Address validation, binding and CURVE authentication."""

import socket
import time
from contextlib import closing

import pytest
import zmq

from flowprofile.nodes import Subscriber
from flowprofile.nodes.core.errors import AddressError
from flowprofile.nodes.transport import wire
from flowprofile.nodes.transport.keys import make_keys
from flowprofile.nodes.transport.sockets import Client, Server, is_local_address, normalize_address
from support.pipelines import ANY_PORT, make_message, start_thread
from support.waiting import TIMEOUT_S


@pytest.fixture
def forbid_bind(monkeypatch):
    def bind(self, address):
        pytest.fail(f"it tried to listen on {address}")

    monkeypatch.setattr(zmq.Socket, "bind", bind)


@pytest.mark.parametrize("host", ["*", "0.0.0.0", "0", "[::]", "eth0", "127.0.0.1.invalid"])
def test_non_loopback_address_requires_keys(host, forbid_bind):
    with pytest.raises(AddressError, match="needs keys"):
        Server(zmq.XPUB, f"tcp://{host}:5555")


@pytest.mark.parametrize("host", ["127.0.0.1", "127.1.2.3", "localhost", "[::1]"])
def test_loopback_hosts_are_local(host):
    assert is_local_address(normalize_address(f"tcp://{host}:1"))


@pytest.mark.parametrize(
    "address",
    ["5555", "tcp://127.0.0.1", "tcp://127.0.0.1:70000", "ws://*:1", "tcp://a;b:1", "ipc://"],
)
def test_rejects_malformed_address(address, forbid_bind):
    with pytest.raises(AddressError, match="is no address"):
        Server(zmq.XPUB, address)


def test_port_in_use_raises_one_line_error():
    with closing(Server(zmq.XPUB, ANY_PORT)) as first, pytest.raises(AddressError) as raised:
        Server(zmq.XPUB, first.address)
    assert str(raised.value) == f"cannot listen on {first.address}: Address already in use"


def test_ipc_bind_replaces_only_stale_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "link").symlink_to("nowhere")
    for name in ("notes", "link"):
        with pytest.raises(AddressError, match="in the way"):
            Server(zmq.XPUB, f"ipc://{name}")
    with socket.socket(socket.AF_UNIX) as stale_socket:
        stale_socket.bind("feed")
    with closing(Server(zmq.XPUB, "ipc://feed")) as first:
        with pytest.raises(AddressError, match="another program"):
            Server(zmq.XPUB, "ipc://feed")
        with Subscriber("ipc://feed"):
            assert first.socket.poll(1000 * TIMEOUT_S)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "notes"]
    assert (tmp_path / "notes").read_text() == "mine"


def test_rejects_overlong_ipc_path():
    with pytest.raises(AddressError, match="107 bytes"):
        Subscriber("ipc:///" + "é" * 54)


@pytest.mark.slow
def test_only_allowed_key_receives_and_others_get_cause(tmp_path):
    allowed, revoked = make_keys(tmp_path / "ours", ["allowed", "revoked"])
    (foreign_key,) = make_keys(tmp_path / "theirs")
    (tmp_path / "ours" / "allowed" / "revoked.key").unlink()
    with closing(Server(zmq.XPUB, ANY_PORT, keys=tmp_path / "ours")) as server:
        for key, cause in {
            None: "needs a key",
            foreign_key: "not made for it",
            revoked: "allowed",
        }.items():
            for latest in (False, True):
                options = {"key": key, "timeout_s": TIMEOUT_S, "latest": latest}
                refused = pytest.raises(AddressError, match=cause)
                with refused, Subscriber(server.address, **options) as messages:
                    next(messages)
        assert not server.socket.poll(0)
        with Subscriber(server.address, "status/", key=allowed, timeout_s=TIMEOUT_S) as messages:
            server.socket.recv()
            server.socket.send_multipart(wire.encode_message(make_message("status", last=5)))
            assert next(messages).header["last"] == 5


def test_client_with_key_rejects_publisher_without_keys(tmp_path):
    (key,) = make_keys(tmp_path)
    with (
        closing(Server(zmq.XPUB, ANY_PORT)) as server,
        Subscriber(server.address, key=key, timeout_s=TIMEOUT_S) as messages,
        pytest.raises(AddressError, match="not made for it"),
    ):
        next(messages)


@pytest.mark.slow
def test_client_closes_with_unread_monitor_events(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    client = Client(zmq.SUB, "ipc://absent", options={zmq.RECONNECT_IVL: 1})
    time.sleep(3)  # for more connection attempts than the default event queue holds
    closer = start_thread(client.close)
    closer.join(TIMEOUT_S)
    assert not closer.is_alive()
