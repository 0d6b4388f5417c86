"""ZeroMQ sockets with address validation, CURVE authentication, size limits and monitoring."""

import math
import os
import secrets
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from flowprofile.nodes.core.addresses import parse_address
from flowprofile.nodes.core.errors import AddressError
from flowprofile.stream.redaction import redact_credentials

from .keys import ClientKey, ServerKeys, load_client_key, load_server_keys
from .wire import MAX_MESSAGE_BYTES, Part

KeyPath = str | os.PathLike[str] | None
# ZeroMQ disconnects on a larger part without reading it, so no peer can exhaust the memory.
MAX_PART_BYTES = 2 * MAX_MESSAGE_BYTES
MAX_HANDSHAKE_FAILURES = 3
ZAP_DOMAIN = "flowprofile"  # of the ZeroMQ Authentication Protocol
CLIENT_EVENTS = zmq.EVENT_ALL & ~(zmq.EVENT_CONNECT_DELAYED | zmq.EVENT_CLOSED)


def normalize_address(address: str) -> str:
    """Return `address` in the form that ZeroMQ accepts, or raise `AddressError`."""
    scheme, _, location = address.partition("://")
    if scheme == "ipc" and len(os.fsencode(location)) > zmq.IPC_PATH_MAX_LEN:
        raise AddressError(f"{address}: an ipc path holds at most {zmq.IPC_PATH_MAX_LEN} bytes")
    if scheme in ("ipc", "inproc") and location:
        return address
    if scheme != "tcp" or not _is_host_and_port(location):
        raise AddressError(
            f"{redact_credentials(address)!r} is no address: write tcp://HOST:PORT or ipc://PATH"
        )
    # ZeroMQ cannot bind to a host name.
    return address.replace("tcp://localhost:", "tcp://127.0.0.1:")


def is_local_address(address: str) -> bool:
    """Whether only this machine can reach `address`, which must be normalized."""
    scheme, _, location = address.partition("://")
    return scheme != "tcp" or parse_address(location, allow_wildcard=True).is_loopback


def get_unsent_byte_count(descriptor: int) -> int:
    """The size of a connection's kernel send queue, which ZeroMQ does not report.

    It is 0 for a closed connection, and on any system but Linux.
    """
    if sys.platform != "linux":
        return 0
    import fcntl
    import termios

    try:
        return struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0]
    except OSError:
        return 0


class Endpoint:
    """A socket with its own context, so that closing it also ends ZeroMQ's I/O thread."""

    def __init__(
        self, socket_type: int, address: str, options: dict[zmq.SocketOption, int] | None
    ) -> None:
        self.address = normalize_address(address)
        self._resources = ExitStack()
        self._monitor: zmq.Socket[bytes] | None = None
        if address.startswith("inproc://"):  # both ends must share a context
            self._context: zmq.Context[Any] = zmq.Context.instance()
        else:
            self._context = self._resources.enter_context(zmq.Context())
        self.socket: zmq.Socket[bytes] = self._context.socket(socket_type)
        defaults = {
            zmq.LINGER: 0,
            zmq.MAXMSGSIZE: MAX_PART_BYTES,
            zmq.IPV6: "[" in address,
            # Keepalive detects a half-open connection within 30 s.
            zmq.TCP_KEEPALIVE: 1,
            zmq.TCP_KEEPALIVE_IDLE: 10,
            zmq.TCP_KEEPALIVE_INTVL: 5,
            zmq.TCP_KEEPALIVE_CNT: 3,
        }
        for option, value in (defaults | (options or {})).items():
            self.socket.set(option, value)

    def receive(self) -> list[Part]:
        """Block for one multipart message, and return its parts without copying them."""
        return [part.buffer for part in self.socket.recv_multipart(copy=False)]

    def close(self, linger_s: float = 0) -> None:
        if self._monitor and not self.socket.closed:
            self.socket.disable_monitor()
            self._monitor.close(0)
        self.socket.close(round(1000 * linger_s))
        self._resources.close()

    def _start_monitor(self, event_mask: int) -> zmq.Socket[bytes]:
        address = f"inproc://events-{secrets.token_hex(8)}"
        self.socket.monitor(address, event_mask)
        self._monitor = monitor = self._context.socket(zmq.PAIR)
        monitor.set(zmq.RCVHWM, 0)  # a full event queue would block ZeroMQ, even in `close`
        monitor.connect(address)
        return monitor

    def _read_events(self) -> Iterator[tuple[int, int]]:
        """Yield (event, value) for each monitor event since the previous call."""
        while self._monitor and self._monitor.poll(0):
            event: Any = parse_monitor_message(self._monitor.recv_multipart())
            yield event["event"], event["value"]


class Server(Endpoint):
    """A bound socket. An address that other machines can reach requires `keys`."""

    def __init__(
        self,
        socket_type: int,
        address: str,
        *,
        keys: KeyPath | ServerKeys = None,
        options: dict[zmq.SocketOption, int] | None = None,
    ) -> None:
        super().__init__(socket_type, address, options)
        self._descriptors: set[int] = set()
        try:
            if keys:
                self._enable_curve(keys if isinstance(keys, ServerKeys) else load_server_keys(keys))
            elif not is_local_address(self.address):
                raise AddressError(
                    f"{address} can be reached from other machines, so it needs keys: "
                    "make them with flowprofile keys, and give their directory as keys"
                )
            self._start_monitor(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
            self._bind()
        except BaseException:
            self.close()
            raise

    def poll_connections(self) -> set[int]:
        """Return the peers' file descriptors. Call periodically, or monitor events accumulate."""
        for event, descriptor in self._read_events():
            if event == zmq.EVENT_ACCEPTED:
                self._descriptors.add(descriptor)
            else:
                self._descriptors.discard(descriptor)
        return self._descriptors

    def _bind(self) -> None:
        _check_ipc_path_unused(self.address)
        try:
            self.socket.bind(self.address)
        except zmq.ZMQError as error:
            cause = zmq.strerror(error.errno or 0)
            raise AddressError(f"cannot listen on {self.address}: {cause}") from None
        self.address = self.socket.get_string(zmq.LAST_ENDPOINT)
        if path := _get_ipc_path(self.address):
            self._resources.callback(path.unlink, missing_ok=True)

    def _enable_curve(self, keys: ServerKeys) -> None:
        from zmq.auth.thread import ThreadAuthenticator

        if self.address.startswith("inproc://"):
            return
        authenticator = ThreadAuthenticator(self._context)
        authenticator.configure_curve_callback(ZAP_DOMAIN, _CredentialsProvider(keys.allowed))
        authenticator.start()
        self._resources.callback(authenticator.stop)
        self.socket.curve_secretkey = keys.secret
        self.socket.curve_server = True
        self.socket.zap_domain = ZAP_DOMAIN.encode()
        self.socket.zap_enforce_domain = True  # refuse every client once the authenticator stops


class _CredentialsProvider:
    """The allow list, in the form that `configure_curve_callback` takes."""

    def __init__(self, allowed_keys: frozenset[bytes]) -> None:
        self._allowed_keys = allowed_keys

    def callback(self, domain: str, key: bytes) -> bool:
        return key in self._allowed_keys


class Client(Endpoint):
    """A socket that connects and reconnects automatically. `poll` raises if it is refused.

    Attributes:
        is_connected: the handshake has succeeded, as of the latest `poll`.
        disconnect_count: how many established connections were lost.
        oversize_count: how many of them were closed for a part over `MAX_PART_BYTES`.
    """

    def __init__(
        self,
        socket_type: int,
        address: str,
        *,
        key: KeyPath | ClientKey = None,
        options: dict[zmq.SocketOption, int] | None = None,
    ) -> None:
        keys = key if isinstance(key, ClientKey) else load_client_key(key) if key else None
        super().__init__(socket_type, address, options)
        self.is_connected = False
        self.disconnect_count = self.oversize_count = 0
        self._has_key = keys is not None
        self._handshake_failure_count = 0
        self._needs_reconnect = False  # disconnected, and ZeroMQ has not scheduled a retry
        self._unsent_request: Sequence[Part] = ()
        if keys:
            self.socket.curve_publickey, self.socket.curve_secretkey = keys.public, keys.secret
            self.socket.curve_serverkey = keys.server
        self._poller = zmq.Poller()
        self._poller.register(self.socket, zmq.POLLIN)
        self._poller.register(self._start_monitor(CLIENT_EVENTS), zmq.POLLIN)
        try:
            self.socket.connect(self.address)
        except zmq.ZMQError as error:
            self.close()
            raise AddressError(f"cannot connect to {address}: {error.strerror}") from None

    def poll(self, timeout_s: float) -> bool:
        """Whether a message is ready. A connection event ends the wait before `timeout_s`."""
        ready = dict(self._poller.poll(math.ceil(1000 * timeout_s)))
        if self._monitor in ready:
            for event, _ in self._read_events():
                self._handle_event(event)
        elif not ready and self._needs_reconnect and timeout_s:
            self._reconnect()
        if self._unsent_request:
            self.send_request(self._unsent_request)
        return self.socket in ready

    def send_request(self, parts: Sequence[Part]) -> None:
        """Send without blocking, or leave the request for `poll` to retry.

        After a refused handshake the socket has no peer, and a blocking send would never return.
        """
        try:
            self.socket.send_multipart(parts, zmq.DONTWAIT)
        except zmq.Again:
            self._unsent_request = parts
        else:
            self._unsent_request = ()

    def _handle_event(self, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.is_connected, self._handshake_failure_count = True, 0
        elif event == zmq.EVENT_CONNECT_RETRIED:
            self._needs_reconnect = False
        elif event == zmq.EVENT_DISCONNECTED:
            self.disconnect_count += self.is_connected
            self.is_connected, self._needs_reconnect = False, True
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            raise AddressError(f"{self.address} refuses this key: it is not in the allowed list")
        elif event in (zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL, zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL):
            self._handshake_failure_count += 1
            # A peer that is shutting down, or a tunnel with no server, also fails with no detail.
            is_refusal = event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL or not self.disconnect_count
            if is_refusal and self._handshake_failure_count >= MAX_HANDSHAKE_FAILURES:
                cause = "the key was not made for it" if self._has_key else "it needs a key"
                raise AddressError(
                    f"{self.address} closes the connection: {cause}, or it is not flowprofile"
                )

    def _reconnect(self) -> None:
        """ZeroMQ does not reconnect after an oversize part or a protocol error in the handshake."""
        self._needs_reconnect = False
        self.oversize_count += not self._handshake_failure_count
        with suppress(zmq.ZMQError):
            self.socket.disconnect(self.address)
        self.socket.connect(self.address)


def _is_host_and_port(location: str) -> bool:
    try:
        parse_address(location, allow_wildcard=True)
    except ValueError:
        return False
    return True


def _get_ipc_path(address: str) -> Path | None:
    """The socket file of `address`. None for other transports and for an abstract socket."""
    has_file = address.startswith("ipc://") and not address.startswith("ipc://@")
    return Path(address.removeprefix("ipc://")).absolute() if has_file else None


def _check_ipc_path_unused(address: str) -> None:
    """Raise unless the path is free or a stale socket: ZeroMQ's bind deletes whatever is there."""
    path = _get_ipc_path(address)
    if path is None or not os.path.lexists(path):
        return
    if path.is_symlink() or not path.is_socket():
        raise AddressError(f"cannot listen on {address}: a file that is no socket is in the way")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(address.removeprefix("ipc://"))
        except ConnectionRefusedError:
            return
        except OSError:
            pass
    raise AddressError(f"cannot listen on {address}: another program is using it")
