"""Keeps a connection to the broker, so that no node ever blocks on the network.

paho's network thread does all socket I/O. Its callbacks are queued to the connection's thread,
which is the only one that uses the `BrokerSession`.

Each attempt uses a new client. paho's own reconnect would resend the messages in flight: stale
values, or the oversized message that caused the disconnect.
"""

import logging
import math
import secrets
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode

from flowprofile.nodes.config.services import parse_broker_url
from flowprofile.nodes.config.settings import Settings
from flowprofile.nodes.config.validators import read_password
from flowprofile.nodes.core.concurrency import Backoff, WakeupEvent
from flowprofile.nodes.core.errors import SettingsError
from flowprofile.stream.errors import FlowprofileError

from .outbox import Outbox
from .session import BrokerError, BrokerSession, SizeLimit
from .topics import OFFLINE, TopicNames

log = logging.getLogger(__name__)

KEEPALIVE_S = 15  # the broker publishes the last will after 1.5 times this without a packet
MIN_RETRY_DELAY_S = 0.5
MAX_RETRY_DELAY_S = 10.0
TIMEOUT_CHECK_INTERVAL_S = 1.0  # the resolution of the session's timeouts
DISCONNECT_TIMEOUT_S = 2.0  # for the network thread to exit


class _QueuedClient(Client):
    """A client for one connection. It queues its callbacks, and sets `wakeup` for each.

    Attributes:
        finished: set once the network thread has exited.
        error: the exception that ended that thread. paho raises many types on a non-MQTT port.
    """

    def __init__(self, wakeup: WakeupEvent) -> None:
        client_id = f"flowprofile{secrets.token_hex(6)}"  # every broker accepts 23 alphanumerics
        super().__init__(CallbackAPIVersion.VERSION2, client_id, reconnect_on_failure=False)
        self.finished = threading.Event()
        self.error: Exception | None = None
        self._wakeup = wakeup
        self._pending_calls: deque[Callable[[], None]] = deque()

    def start(self, session: BrokerSession) -> None:
        """Start the network thread of the connected client, with `session` as its handler."""
        enqueue = self._enqueue_call
        # paho passes the client and its user data first.
        self.on_connect = lambda *args: enqueue(session.handle_connack, args[3])
        self.on_disconnect = lambda *args: enqueue(session.handle_disconnect_reason, args[3])
        self.on_publish = lambda *args: enqueue(session.handle_puback, args[2])
        self.on_message = lambda *args: enqueue(session.handle_message, args[2])
        self.loop_start()

    def loop_forever(self, *args: Any, **kwargs: Any) -> MQTTErrorCode:
        """The body of paho's network thread, extended to report its exit."""
        try:
            return super().loop_forever(*args, **kwargs)
        except Exception as error:
            self.error = error
            return MQTTErrorCode.MQTT_ERR_UNKNOWN
        finally:
            self.finished.set()
            self._wakeup.set()

    def run_callbacks(self) -> None:
        while self._pending_calls:
            self._pending_calls.popleft()()

    def close(self, *, send_will: bool) -> None:
        """End the connection. Without a DISCONNECT packet, the broker publishes the last will."""
        if not send_will:
            self.disconnect()
            self.finished.wait(DISCONNECT_TIMEOUT_S)
        if isinstance(connection := self.socket(), socket.socket):
            with suppress(OSError):
                # The TCP layer only: the network thread may be using the TLS state.
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
            self.finished.wait(DISCONNECT_TIMEOUT_S)
            connection.close()
        # paho closes its wakeup sockets in `__del__`, which a reference cycle would delay.
        self.on_connect = self.on_disconnect = self.on_publish = self.on_message = None
        self._pending_calls.clear()

    def _enqueue_call(self, handler: Callable[[Any], None], argument: Any) -> None:
        self._pending_calls.append(partial(handler, argument))
        self._wakeup.set()


class BrokerConnection:
    """Sends the messages of `outbox`, and reconnects with exponential backoff.

    Args:
        warn: `Node.warn`, bound to every camera.
    """

    def __init__(
        self,
        settings: Settings,
        topics: TopicNames,
        outbox: Outbox,
        warn: Callable[[str | None], bool],
    ) -> None:
        assert settings.mqtt
        self._settings, self._topics, self._outbox, self._warn = settings, topics, outbox, warn
        self._broker = parse_broker_url(settings.mqtt)
        self._claim = f"{time.time_ns():020d}-{secrets.token_hex(4)}".encode()
        self._size_limit = SizeLimit()
        self._is_probe_rejected = False  # the last connection was lost to an oversized message
        self._warning: str | None = None
        self._is_connected = False
        self._closing = threading.Event()
        self._close_deadline_s = math.inf
        self._wakeup = WakeupEvent()
        self._create_client()  # fail at startup if the password or the certificate is missing
        self._thread = threading.Thread(target=self._run, name="mqtt connection", daemon=True)

    @property
    def dropped_count(self) -> int:
        return self._outbox.dropped_count + self._size_limit.dropped_count

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        """Call after adding to the outbox."""
        self._wakeup.set()

    def close(self, timeout_s: float) -> None:
        """Flush the outbox and publish `offline`. After `timeout_s`, the last will does that."""
        if self._warning and not self._is_connected:
            timeout_s = 0
        self._close_deadline_s = time.monotonic() + timeout_s
        self._closing.set()
        self.wake()
        self._thread.join(timeout_s)

    def _run(self) -> None:
        backoff = Backoff(MIN_RETRY_DELAY_S, MAX_RETRY_DELAY_S)
        while True:
            started_s, self._is_probe_rejected = time.monotonic(), False
            try:
                self._run_session(self._create_client())
                return
            except Exception as error:
                if time.monotonic() - started_s > 2 * MAX_RETRY_DELAY_S:
                    backoff.reset()
                if self._is_probe_rejected and time.monotonic() < self._close_deadline_s:
                    continue  # at once, also when closing: each rejection lowers the limit
                if isinstance(error, OSError):  # from `connect`
                    self._size_limit.reset()
                self._is_connected = False
                self._set_warning(_describe_error(error))
            if self._closing.wait(backoff.get_next_delay()):
                return

    def _create_client(self) -> _QueuedClient:
        """Create a client with the current contents of the password and certificate files."""
        settings, broker = self._settings, self._broker
        client = _QueuedClient(self._wakeup)
        client.will_set(self._topics.availability, OFFLINE, qos=1, retain=True)
        password = broker.password or read_password(
            settings.mqtt_password_env, settings.mqtt_password_file, key="mqtt_password"
        )
        if broker.user:
            client.username_pw_set(broker.user, password)
        if broker.tls:
            client.tls_set_context(_create_tls_context(settings.mqtt_ca_file))
        return client

    def _run_session(self, client: _QueuedClient) -> None:
        """Connect and send until `close`. Raises the reason if the connection fails."""
        session = BrokerSession(
            client,
            self._topics,
            self._outbox,
            self._size_limit,
            claim=self._claim,
            # With no cameras listed, any camera of an earlier run may still be pushed.
            clear_stale=bool(self._settings.cameras),
        )
        client.connect(self._broker.host, self._broker.port, KEEPALIVE_S)
        client.start(session)
        try:
            while time.monotonic() < self._close_deadline_s:
                is_finished = client.finished.is_set()  # read first, so that no callback is missed
                client.run_callbacks()
                if is_finished:
                    self._is_probe_rejected = not client.error and session.handle_connection_loss()
                    session.check_failure()
                    raise client.error or BrokerError(self._describe_disconnect())
                is_closing = self._closing.is_set()
                session.send_pending()
                if session.is_active:
                    self._set_warning(session.permission_warning or self._size_limit.warning)
                    self._is_connected = True
                if is_closing and session.is_idle:
                    if session.is_offline_sent:
                        session.needs_will = False
                        return
                    session.publish_offline()
                self._wakeup.wait(TIMEOUT_CHECK_INTERVAL_S)
        finally:
            client.close(send_will=session.needs_will)

    def _describe_disconnect(self) -> str:
        if self._is_connected:
            return "has gone away"
        hint = "" if self._broker.tls else "; if it wants TLS, use mqtts://"
        return f"closes the connection{hint}"

    def _set_warning(self, cause: str | None) -> None:
        """Log and report a change of the warning. `cause` follows "the MQTT broker at HOST"."""
        warning = cause and f"the MQTT broker at {self._broker} {cause}"
        if not warning and (self._warning or not self._is_connected):
            log.info("Sending to MQTT at %s, under %s/", self._broker, self._topics.root)
        self._warning = warning
        if self._warn(warning) and warning:
            log.warning("%s", warning)


def _create_tls_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise SettingsError("mqtt_ca_file holds no certificate in PEM form") from None
    except OSError as error:
        raise SettingsError(f"mqtt_ca_file: {error.strerror}") from None
    # The chain and the host name are still verified. Strict mode checks the certificates' format,
    # and rejects a CA that was created by a plain `openssl req -x509`.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _describe_error(error: Exception) -> str:
    match error:
        case BrokerError():
            return str(error)
        case FlowprofileError():
            return f"cannot be used: {error}"
        case ssl.SSLCertVerificationError():
            return f"is not trusted ({error.verify_message.rstrip('.')}): see mqtt_ca_file"
        case ssl.SSLError() | ConnectionResetError():
            return "aborts the TLS handshake; if it has no TLS, use mqtt://"
        case TimeoutError():
            return "does not answer"
        case OSError():
            return f"cannot be reached: {error.strerror}"
    return f"cannot be used: {type(error).__name__}"
