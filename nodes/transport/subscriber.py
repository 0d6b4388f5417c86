"""`Subscriber`, which reads a pipeline's messages on any host, and its session client."""

import logging
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import zmq

from flowprofile.nodes.config.settings import DEFAULT_PUBLISH_ADDRESS
from flowprofile.nodes.core.errors import ReceiveTimeoutError, WireError
from flowprofile.nodes.core.message import Message
from flowprofile.nodes.runtime.subscription import TopicFilter
from flowprofile.stream.frame import create_segment_id

from . import session
from .session import estimate_size
from .session_protocol import (
    MAX_REQUEST_BYTES,
    OPEN_MARKER,
    PUBLISHER_FIELD,
    SEQUENCE_FIELD,
    Ack,
    OpenRequest,
    decode_batch,
    encode_request,
)
from .sockets import Client, KeyPath
from .wire import Part, decode_message

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.1
RECEIVE_QUEUE_LENGTH = 64  # batches, or messages of a publisher without sessions
SERVICE_INTERVAL_S = 0.1
LINGER_S = 0.1  # for the request that ends the session
OPEN_TIMEOUT_S = 2.0  # numbered messages and no batch for this long: the peer is a plain relay
RESUME_TIMEOUT_S = 3.0  # disconnected, with no batch: the publisher has probably exited
SUSPENSION_THRESHOLD_S = 1.0  # no thread has run for this long: the process was suspended
ACK_DELAY_S = 0.5  # after a suspension


class Subscriber:
    """An iterator over published messages. It ends when all its cameras have ended.

    It can start before the publisher, and continues after a restart. Events, label clears and
    last statuses arrive in order and once, also after a pause or a disconnection. See `lost`.

    Args:
        topic: one or more prefixes, such as "fpi/" or "fpi/door/". "" is everything.
        latest: return only the newest message of each topic, and every critical message, however
            slowly the caller reads. Such a subscriber applies no backpressure to a file.
        timeout_s: raise `TimeoutError` after waiting this long for a message.
        key: this client's NAME.key_secret file, if the publisher uses keys.
    """

    def __init__(
        self,
        address: str = DEFAULT_PUBLISH_ADDRESS,
        topic: str | Iterable[str] = "",
        *,
        latest: bool = False,
        timeout_s: float | None = None,
        key: KeyPath = None,
    ) -> None:
        self._topics = TopicFilter(topic)
        self._timeout_s = math.inf if timeout_s is None else timeout_s
        self._client = SessionClient(address, ("status/", *self._topics.prefixes), key=key)
        self._malformed_count = 0
        self._closed = False
        self._newest_messages: dict[object, Message] = {}
        self._critical_bytes = 0  # of the messages in `_newest_messages`
        self._evicted_count = self._reported_lost_count = 0
        self._error: Exception | None = None
        self._changed = threading.Condition()
        self._reader = (
            threading.Thread(target=self._read_continuously, daemon=True) if latest else None
        )
        if self._reader:
            self._reader.start()

    @property
    def skipped(self) -> int:
        """How many malformed or oversize messages were discarded."""
        return self._malformed_count + self._client.oversize_count

    @property
    def lost(self) -> int:
        """How many critical messages, such as events, were evicted or never sent."""
        return self._client.lost_count + self._evicted_count

    def __iter__(self) -> Iterator[Message]:
        return self

    def __next__(self) -> Message:
        deadline = time.monotonic() + self._timeout_s
        while not (self._topics.has_ended or self._closed):
            wait_s = min(POLL_INTERVAL_S, max(0, deadline - time.monotonic()))
            message = self._take_newest(wait_s) if self._reader else self._receive_message(wait_s)
            if (lost_count := self.lost) > self._reported_lost_count:
                log.warning(
                    "lost %d event(s), label clear(s) or last status(es): "
                    "the replay buffer for %s overflowed, or that run exited before sending them",
                    lost_count - self._reported_lost_count,
                    self._client.address,
                )
                self._reported_lost_count = lost_count
            is_requested = message and self._topics.match_message(message)
            if self._topics.has_ended:
                self._client.end_session()
            if message and is_requested:
                return message
            if time.monotonic() >= deadline and not self._topics.has_ended:
                address, seconds = self._client.address, self._timeout_s
                raise ReceiveTimeoutError(f"no message from {address} for {seconds:g} s")
        raise StopIteration

    def close(self) -> None:
        self._closed = True
        if self._reader:
            self._reader.join()
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _receive_message(self, timeout_s: float) -> Message | None:
        try:
            return self._client.receive(timeout_s)
        except WireError as error:
            self._malformed_count += 1
            if self._malformed_count.bit_count() == 1:  # at each power of two
                log.warning("skipped %d message(s) so far: %s", self._malformed_count, error)
            return None

    def _read_continuously(self) -> None:
        """Drain the socket, because a full ZeroMQ queue keeps its oldest messages."""
        try:
            while not self._closed:
                if message := self._receive_message(POLL_INTERVAL_S):
                    with self._changed:
                        self._store_newest(message)
                        self._changed.notify()
        except Exception as error:
            self._error = error

    def _store_newest(self, message: Message) -> None:
        """Replace the topic's previous message, unless that is critical."""
        self._newest_messages.pop(message.topic, None)
        self._newest_messages[message if message.is_critical else message.topic] = message
        self._critical_bytes += _get_evictable_size(message)
        while self._critical_bytes > max(session.MAX_RETAINED_BYTES, estimate_size(message)):
            oldest = next(filter(_get_evictable_size, self._newest_messages.values()))
            self._critical_bytes -= _get_evictable_size(self._newest_messages.pop(oldest))
            self._evicted_count += 1

    def _take_newest(self, timeout_s: float) -> Message | None:
        with self._changed:
            if self._changed.wait_for(lambda: self._newest_messages, timeout_s):
                message = self._newest_messages.pop(next(iter(self._newest_messages)))
                self._critical_bytes -= _get_evictable_size(message)
                return message
        if self._error:
            raise self._error
        return None


def _get_evictable_size(message: Message) -> int:
    """The size of a critical message. 0 for a last status, without which iteration never ends."""
    return estimate_size(message) if message.is_critical and message.kind != "status" else 0


class _PendingBatch(NamedTuple):
    """The unread messages of a batch, or one message from outside the session."""

    messages: deque[list[Part]]
    batch_id: tuple[str, int] | None = None  # `session_id` and `number`


class SessionClient:
    """Receives each message of `prefixes` once and in order. Any thread may call its methods.

    It subscribes to `prefixes` too, so it also reads a plain PUB socket.

    Attributes:
        lost_count: the critical messages that publishers have evicted, or exited without sending.
    """

    def __init__(self, address: str, prefixes: Iterable[str], *, key: KeyPath) -> None:
        request = _create_open_request(prefixes)
        self._client = Client(zmq.SUB, address, key=key, options={zmq.RCVHWM: RECEIVE_QUEUE_LENGTH})
        self.address = self._client.address
        self.lost_count = 0
        self._topic = encode_request(request)
        self._subscriptions = (*map(str.encode, request.prefixes), self._topic)
        for prefix in self._subscriptions:
            self._client.socket.subscribe(prefix)
        self._session_id: str | None = None
        self._batch_number = self._session_lost_count = 0
        self._acknowledged_number = 0
        self._remaining_count: int | None = 0  # of the newest batch, until it is reported
        self._open_deadline_s = self._resume_deadline_s = math.inf
        self._active_s = self._ack_after_s = time.monotonic()
        self._is_ack_due = False
        self._pending: deque[_PendingBatch] = deque()
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._service_thread = threading.Thread(
            target=_service_socket, args=(weakref.ref(self), self._ended), daemon=True
        )
        self._service_thread.start()

    @property
    def oversize_count(self) -> int:
        return self._client.oversize_count

    def receive(self, timeout_s: float) -> Message | None:
        """The next message, or None, possibly before `timeout_s`. Raises `WireError`."""
        if self._ended.is_set():
            time.sleep(timeout_s)
            return None
        with self._lock:
            while not (message := self._take_message()):
                if self._client.socket.closed:
                    return None
                self._send_due_ack()
                was_connected = self._client.is_connected  # batches may still be in transit
                if not self._client.poll(timeout_s):
                    if not was_connected and time.monotonic() > self._resume_deadline_s:
                        self._report_unsent_messages()
                    return None
                self._read_socket()
                timeout_s = 0
        return message

    def end_session(self) -> None:
        """Make the publisher drop this session's buffers and its backpressure."""
        if not self._ended.is_set():
            self._ended.set()
            with self._lock:
                self._send_ack(closed=True)
                for prefix in reversed(self._subscriptions):  # or the next run would open a session
                    self._client.socket.unsubscribe(prefix)

    def close(self) -> None:
        self.end_session()
        self._service_thread.join()
        with self._lock:
            self._client.close(LINGER_S if self._session_id and self._client.is_connected else 0)

    def read_ahead(self) -> None:
        """Detect a closing publisher while the caller is paused.

        ZeroMQ also resubscribes after a reconnect only within a call on the socket.
        """
        self._detect_suspension()
        if self._lock.acquire(blocking=False):
            try:
                self._send_due_ack()
                while self._client.socket.poll(0) and len(self._pending) < RECEIVE_QUEUE_LENGTH:
                    self._read_socket()
            finally:
                self._lock.release()

    def _take_message(self) -> Message | None:
        """Remove and decode the next pending message. A batch is acknowledged as it is begun."""
        while self._pending:
            messages, batch_id = received = self._pending[0]
            if batch_id and batch_id[0] == self._session_id:
                self._acknowledge(batch_id[1])
            if len(messages) <= 1:
                self._pending.popleft()
            if not messages:
                continue
            message = decode_message(parts := messages.popleft())
            if PUBLISHER_FIELD in message.header and SEQUENCE_FIELD in message.header:
                if not batch_id and self._session_id:
                    continue  # a broadcast, which the session repeats
                if not batch_id and self._may_open_session():
                    messages.append(parts)
                    self._pending.appendleft(received)
                    return None
                del message.header[PUBLISHER_FIELD], message.header[SEQUENCE_FIELD]
            return message
        return None

    def _may_open_session(self) -> bool:
        """True until `OPEN_TIMEOUT_S` after the first call."""
        self._open_deadline_s = min(self._open_deadline_s, time.monotonic() + OPEN_TIMEOUT_S)
        return time.monotonic() < self._open_deadline_s

    def _read_socket(self) -> None:
        parts = self._client.receive()
        if parts[0] == self._topic:
            try:
                self._handle_batch(parts)
            except WireError:  # `decode_message` raises it again, on the caller's thread
                self._pending.append(_PendingBatch(deque([parts[:1]])))
        elif parts[0][:1] != OPEN_MARKER:
            self._pending.append(_PendingBatch(deque([parts])))

    def _handle_batch(self, parts: list[Part]) -> None:
        header, messages = decode_batch(parts)
        if header.session_id != self._session_id:
            self._report_unsent_messages()
            self._session_id = header.session_id
            self._batch_number = self._acknowledged_number = self._session_lost_count = 0
        if header.number <= self._batch_number:  # the acknowledgement may have been lost
            self._is_ack_due = True
            return
        self._batch_number = header.number
        self.lost_count += header.lost_count - self._session_lost_count
        self._session_lost_count = header.lost_count
        self._pending.append(_PendingBatch(deque(messages), (header.session_id, header.number)))
        self._remaining_count = header.remaining_count
        self._resume_deadline_s = time.monotonic() + RESUME_TIMEOUT_S
        if header.remaining_count is not None:
            self._acknowledge(header.number)

    def _report_unsent_messages(self) -> None:
        """If the session resumes after all, its next batch corrects `lost_count`."""
        if self._remaining_count is None:
            log.warning(
                "the connection to %s broke: if that run has exited, its unsent events are lost",
                self.address,
            )
        else:
            self.lost_count += self._remaining_count
            self._session_lost_count += self._remaining_count
        self._remaining_count = 0

    def _acknowledge(self, number: int) -> None:
        if number > self._acknowledged_number:
            self._acknowledged_number, self._is_ack_due = number, True
            self._send_due_ack()

    def _detect_suspension(self) -> None:
        """Delay acknowledgements after SIGCONT, until the kernel has delivered what it holds.

        If the publisher has exited meanwhile, any write resets the connection and discards that.
        """
        now_s = time.monotonic()
        if now_s - self._active_s > SUSPENSION_THRESHOLD_S:
            self._ack_after_s = now_s + ACK_DELAY_S
        self._active_s = now_s

    def _send_due_ack(self) -> None:
        self._detect_suspension()
        if self._is_ack_due and time.monotonic() >= self._ack_after_s:
            self._is_ack_due = False
            self._send_ack()

    def _send_ack(self, *, closed: bool = False) -> None:
        if self._session_id and not self._client.socket.closed:
            request = encode_request(Ack(self._session_id, self._acknowledged_number, closed))
            self._client.socket.subscribe(request)
            self._client.socket.unsubscribe(request)


def _create_open_request(prefixes: Iterable[str]) -> OpenRequest:
    """Prefixes are truncated until the request fits, so the caller must filter the messages."""
    unique = tuple(dict.fromkeys(prefixes))
    while True:
        request = OpenRequest(create_segment_id(), time.time(), unique)
        if len(encode_request(request)) <= MAX_REQUEST_BYTES:
            return request
        max_length = max(map(len, unique)) - 1
        unique = tuple(dict.fromkeys(prefix[:max_length] for prefix in unique))


def _service_socket(reference: weakref.ref[SessionClient], ended: threading.Event) -> None:
    """Keep a paused subscriber subscribed, without keeping an abandoned one alive."""
    while not ended.wait(SERVICE_INTERVAL_S) and (client := reference()):
        client.read_ahead()
        del client
