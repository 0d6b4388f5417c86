"""The node that publishes messages on a ZeroMQ socket. See docs/wire.md."""

import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import zmq

from flowprofile.nodes.core.errors import WireError
from flowprofile.nodes.core.message import PRIVATE_PREFIX, Message
from flowprofile.nodes.node import Node
from flowprofile.nodes.transport.broadcast import DRAINED_CHECK_COUNT, Broadcaster
from flowprofile.nodes.transport.session import Publication, ReplayBuffer, Session
from flowprofile.nodes.transport.session_protocol import (
    ACK_MARKER,
    MAX_REQUEST_BYTES,
    OPEN_MARKER,
    PUBLISHER_FIELD,
    SEQUENCE_FIELD,
    Ack,
    OpenRequest,
    decode_request,
)
from flowprofile.nodes.transport.sockets import KeyPath, Server, get_unsent_byte_count
from flowprofile.nodes.transport.wire import encode_message
from flowprofile.stream.frame import create_segment_id

log = logging.getLogger(__name__)

SUBSCRIPTION_SETTLE_S = 0.5  # without a new subscription, until all count as received
LINGER_TIMEOUT_S = 0.5  # for slow subscribers to receive the end of a live run
ACK_TIMEOUT_S = 3.0  # at the end of a run, for a session to reconnect and acknowledge
STOP_LINGER_TIMEOUT_S = 0.15  # replaces LINGER_TIMEOUT_S in a run that is being stopped
STOP_ACK_TIMEOUT_S = 0.5  # and this replaces ACK_TIMEOUT_S
SESSION_TIMEOUT_S = 300.0  # how long messages are retained for a disconnected session
MAX_DISCONNECTED_SESSIONS = 256
IDLE_TICK_S = 0.1
BUSY_TICK_S = 0.005  # while a subscriber is working through a backlog
BUSY_TIMEOUT_S = 1.0  # without progress, until that subscriber counts as paused
SUBSCRIBE = b"\x01"
UNSUBSCRIBE = b"\x00"
REPLAYED_TOPICS = ("status/", "event/", "label/")


class PublishNode(Node):
    """Binds `address` in the constructor, and receives only the topics that have a subscriber.

    It does not block on a subscriber before `close`. Files wait through `is_congested`.

    Args:
        first_subscriber: wait for one before the first message: indefinitely if "required", and
            for `SUBSCRIPTION_SETTLE_S` if "expected". With None, only the files wait that long.
        queue: how many messages are queued for each subscriber.

    Attributes:
        dropped_messages: by camera, the messages that subscribers were too slow for.
    """

    tick_s = IDLE_TICK_S
    max_wait_s = 0.25

    def __init__(
        self,
        address: str,
        *,
        keys: KeyPath = None,
        first_subscriber: Literal["required", "expected"] | None = None,
        queue: int = 256,
    ) -> None:
        options = {zmq.XPUB_MANUAL: 1, zmq.SNDHWM: queue, zmq.MAXMSGSIZE: 2 * MAX_REQUEST_BYTES}
        self._server = Server(zmq.XPUB, address, keys=keys, options=options)
        self.address = self._server.address
        self.topics = ("",) if first_subscriber else REPLAYED_TOPICS
        self.dropped_messages: Counter[str] = Counter()
        self._first_subscriber = first_subscriber
        self._files_start_s: float | None = 0.0 if first_subscriber else None
        self._max_live_count = queue
        self._id, self._started_s = create_segment_id(), time.time()
        self._publication_indices = itertools.count()
        self._sequences: Counter[str] = Counter()  # by topic
        self._broadcaster = Broadcaster(self._server.socket, self.dropped_messages)
        self._sessions: dict[bytes, Session] = {}  # by open request
        self._replay_buffer = ReplayBuffer()
        self._statuses: dict[str, Publication] = {}
        self._busy_until_s = 0.0

    def open(self) -> None:
        if self._first_subscriber == "required":
            log.info("waiting for a subscriber on %s", self.address)
        last_request_s = time.monotonic()
        while self._first_subscriber and not self.stopping:
            if self._server.socket.poll(50):
                last_request_s = time.monotonic()
            self.tick()
            has_session = any(session.is_connected for session in self._sessions.values())
            is_ready = (
                self._broadcaster.prefixes or has_session or self._first_subscriber == "expected"
            )
            if is_ready and time.monotonic() - last_request_s > SUBSCRIPTION_SETTLE_S:
                self._first_subscriber = None

    def is_congested(self, camera: str) -> bool:
        if self.stopping:
            return False
        if self._files_start_s is None:  # subscribers that started first need time to connect
            self._files_start_s = time.monotonic() + SUBSCRIPTION_SETTLE_S
        return (
            time.monotonic() < self._files_start_s
            or self._broadcaster.is_congested(camera)
            or any(session.is_congested(camera) for session in list(self._sessions.values()))
        )

    def tick(self) -> None:
        self._receive_requests()
        self._broadcaster.check_peers(self._server.poll_connections())
        self._expire_sessions()
        self._replay_buffer.evict_expired(time.time())
        self._send_backlogs()
        self.tick_s = BUSY_TICK_S if time.monotonic() < self._busy_until_s else IDLE_TICK_S

    def process(self, messages: Sequence[Message]) -> None:
        self._receive_requests()
        for message in messages:
            publication = self._assign_numbers(message)
            if message.kind == "status":
                self._statuses.pop(message.camera, None)
                self._statuses[message.camera] = publication
            if publication.critical:
                self._replay_buffer.append(publication)
            for session in self._sessions.values():
                if publication.critical or not session.expired:
                    self._enqueue(session, publication)
            self._broadcast(publication, self._broadcaster.prefixes)
        self._send_backlogs()

    def close(self) -> None:
        # Closing the socket discards a slow subscriber's unread data, whatever the linger.
        started_s, drained_count = time.monotonic(), 0
        previous_progress: list[int] = []
        while True:
            self._receive_requests()
            if self.stopping:
                self._broadcaster.discard_backlog()
            now_s = time.monotonic()
            self._flush_sessions(is_overdue=now_s - started_s >= ACK_TIMEOUT_S / 2)
            self._send_backlogs()
            descriptors = self._server.poll_connections()
            self._broadcaster.check_peers(descriptors)
            unsent_sizes = [*map(get_unsent_byte_count, descriptors)]
            undelivered_count = len(self._list_undelivered())
            backlog_count = sum(session.has_backlog for session in self._sessions.values())
            progress = [undelivered_count, backlog_count, *unsent_sizes]
            if progress != previous_progress and undelivered_count and not self.stopping:
                started_s = now_s  # a large backlog may take long while it progresses
            previous_progress = progress
            is_sending = self._broadcaster.backlog or any(unsent_sizes)
            drained_count = 0 if is_sending else drained_count + 1
            timeout_s = self._get_close_timeout(is_drained=drained_count >= DRAINED_CHECK_COUNT)
            if now_s - started_s >= timeout_s:
                break
            time.sleep(0.01)
        undelivered = self._list_undelivered(connected_only=True)
        if critical_count := sum(publication.critical for publication in undelivered):
            log.warning(
                "a subscriber on %s does not respond, and may lose %d event(s), "
                "label clear(s) or last status(es)",
                self.address,
                critical_count,
            )
        self._server.close(linger_s=5 if self._has_only_files() and not self.stopping else 0.1)

    def _flush_sessions(self, *, is_overdue: bool) -> None:
        """Send each backlog once its subscriber has responded, or with `is_overdue`.

        A suspended process gets only what fits into the kernel's socket buffers, so the live
        messages must not fill those before the critical ones.
        """
        for session in self._sessions.values():
            session.announce_close()
            if session.is_close_acknowledged and not self.stopping:
                session.flush()
            elif self.stopping or (is_overdue and session.is_connected):
                session.discard_noncritical(keep_lossless=not self.stopping)
                session.flush()

    def _list_undelivered(self, *, connected_only: bool = False) -> list[Publication]:
        """The messages for which `close` awaits an acknowledgement."""
        oldest_disconnection_s = math.inf if connected_only else time.monotonic() - ACK_TIMEOUT_S
        return [
            publication
            for session in self._sessions.values()
            if session.is_connected or session.disconnected_s > oldest_disconnection_s
            for publication in session.list_undelivered()
            if publication.critical or publication.lossless
        ]

    def _get_close_timeout(self, *, is_drained: bool) -> float:
        """How long `close` may take, given whether the kernel's send queues are empty."""
        undelivered = self._list_undelivered()
        has_file_message = any(publication.lossless for publication in undelivered)
        if not is_drained and (
            has_file_message or self._broadcaster.backlog or self._has_only_files()
        ):
            timeout_s = math.inf
        else:
            timeout_s = ACK_TIMEOUT_S if undelivered else 0.0 if is_drained else LINGER_TIMEOUT_S
        stop_timeout_s = STOP_ACK_TIMEOUT_S if undelivered else STOP_LINGER_TIMEOUT_S
        return min(timeout_s, stop_timeout_s) if self.stopping else timeout_s

    def _has_only_files(self) -> bool:
        return all(status.lossless for status in self._statuses.values())

    def _assign_numbers(self, message: Message) -> Publication:
        self._sequences[message.topic] += 1
        numbers = {PUBLISHER_FIELD: self._id, SEQUENCE_FIELD: self._sequences[message.topic]}
        numbered = Message(message.header | numbers, message.arrays, live=message.live)
        return Publication(numbered, next(self._publication_indices), time.time())

    def _ensure_encoded(self, publication: Publication) -> bool:
        """Set `publication.parts`. False, with a warning, if the message cannot be sent."""
        try:
            publication.parts = publication.parts or encode_message(publication.message)
        except WireError as error:
            self.dropped_messages[publication.message.camera] += 1
            self.warn(publication.message.camera, str(error))
        return bool(publication.parts)

    def _enqueue(self, session: Session, publication: Publication) -> None:
        if publication.message.topic.startswith(session.prefixes) and self._ensure_encoded(
            publication
        ):
            session.enqueue(publication)

    def _broadcast(self, publication: Publication, prefixes: tuple[str, ...]) -> None:
        if publication.message.topic.startswith(prefixes) and self._ensure_encoded(publication):
            self._broadcaster.send(publication)

    def _send_backlogs(self) -> None:
        sent_count = self._broadcaster.sent_count
        self._broadcaster.send_backlog()
        has_progress = self._broadcaster.sent_count > sent_count
        for session in self._sessions.values():
            for batch in session.take_batches():
                self._server.socket.send_multipart(batch)
                has_progress |= session.has_backlog
            if session.is_connected and session.dropped_messages:
                self.dropped_messages.update(session.dropped_messages)
                session.dropped_messages.clear()
        if has_progress:
            self._busy_until_s = time.monotonic() + BUSY_TIMEOUT_S

    def _receive_requests(self) -> None:
        new_prefixes: list[bytes] = []
        has_changed = self.topics == ("",)
        while self._server.socket.poll(0):
            frame = self._server.socket.recv(copy=False)
            action, prefix = frame.bytes[:1], frame.bytes[1:]
            if prefix.startswith(ACK_MARKER):
                has_changed |= action == SUBSCRIBE and self._handle_ack(prefix)
                continue
            has_changed = True
            if prefix.startswith(OPEN_MARKER):
                if action == SUBSCRIBE:
                    for replaced in self._connect_session(prefix, frame):
                        with suppress(ValueError):
                            new_prefixes.remove(replaced)
                elif action == UNSUBSCRIBE and (session := self._sessions.get(prefix)):
                    # ZeroMQ reports the replaced subscriptions as cancelled a second time.
                    self._broadcaster.count_subscriptions(session.disconnect(time.monotonic()), 1)
            elif action == SUBSCRIBE:
                self._broadcaster.subscribe(prefix, _get_descriptor(frame))
                new_prefixes.append(prefix)
            elif action == UNSUBSCRIBE:
                self._broadcaster.unsubscribe(prefix, _get_descriptor(frame))
        if has_changed:
            self._update_topics()
        if new_prefixes:  # a late joiner learns immediately which cameras have ended
            prefixes = tuple(prefix.decode(errors="replace") for prefix in new_prefixes)
            for status in self._get_status_snapshot():
                self._broadcast(status, prefixes)

    def _handle_ack(self, subscription: bytes) -> bool:
        """Returns whether it closed a session."""
        if isinstance(ack := decode_request(subscription), Ack):
            for session in self._sessions.values():
                if session.id == ack.session_id:
                    session.acknowledge(ack.number)
                    if ack.closed:
                        session.close()
                    return ack.closed
        return False

    def _connect_session(self, topic: bytes, frame: zmq.Frame) -> list[bytes]:
        """Open or resume a session. Returns the peer's plain subscriptions, which it replaces."""
        if not isinstance(request := decode_request(topic), OpenRequest):
            return []
        descriptor, replaced = _get_descriptor(frame), []
        if descriptor is None or frame.get("Socket-Type") == "SUB":  # a proxy has other clients too
            for prefix in map(str.encode, dict.fromkeys(request.prefixes)):
                if self._broadcaster.is_subscribed(prefix, descriptor):
                    self._broadcaster.unsubscribe(prefix, descriptor)
                    replaced.append(prefix)
        self._server.socket.set(zmq.SUBSCRIBE, topic)
        if topic not in self._sessions:
            self._sessions[topic] = self._create_session(topic, request)
        self._sessions[topic].connect(replaced)
        return replaced

    def _create_session(self, topic: bytes, request: OpenRequest) -> Session:
        """Start with each camera's status, and the critical messages since `request.since_s`."""
        prefixes = tuple(
            prefix for prefix in request.prefixes if not prefix.startswith(PRIVATE_PREFIX)
        )
        session = Session(topic, prefixes, self._max_live_count)
        if request.since_s <= self._started_s:
            session.lost_count = self._replay_buffer.count_evicted(prefixes)
        missed = {
            publication.index: publication
            for publication in self._replay_buffer.publications
            if publication.published_s >= request.since_s
        }
        missed |= {status.index: status for status in self._get_status_snapshot()}
        for index in sorted(missed):
            self._enqueue(session, missed[index])
        return session

    def _expire_sessions(self) -> None:
        disconnected = sorted(
            (session for session in self._sessions.values() if not session.is_connected),
            key=lambda session: session.disconnected_s,
        )
        for remaining_count, session in enumerate(reversed(disconnected)):
            if remaining_count >= MAX_DISCONNECTED_SESSIONS or not session.prefixes:
                del self._sessions[session.topic]
            elif (
                not session.expired
                and time.monotonic() > session.disconnected_s + SESSION_TIMEOUT_S
            ):
                session.expire()
                self._update_topics()

    def _update_topics(self) -> None:
        if not self._first_subscriber:
            topics = {*REPLAYED_TOPICS, *self._broadcaster.prefixes}
            topics.update(
                *(session.prefixes for session in self._sessions.values() if not session.expired)
            )
            self.topics = tuple(sorted(topics))

    def _get_status_snapshot(self) -> list[Publication]:
        """Each camera's status, oldest first. Only the newest can say that none is running."""
        statuses = list(self._statuses.values())
        for position, status in enumerate(statuses[:-1]):
            if not status.message.header["running"]:
                message = Message(status.message.header | {"running": 1}, live=True)
                statuses[position] = Publication(message, status.index, status.published_s)
        return statuses


def _get_descriptor(frame: zmq.Frame) -> int | None:
    """The sender's file descriptor. None for inproc, and for a peer that has disconnected."""
    try:
        descriptor = frame.get(zmq.SRCFD)
    except zmq.ZMQError:
        return None
    return descriptor if isinstance(descriptor, int) and descriptor >= 0 else None
