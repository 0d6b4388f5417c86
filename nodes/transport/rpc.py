"""Remote procedure calls to a node in another process or on another host, and their server.

A request or response is one multipart message: the JSON [head, part count of each message], then
the parts of each message from `encode_with_frame`.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import Any

import msgspec
import zmq

from flowprofile.nodes.config.settings import Settings
from flowprofile.nodes.core.errors import NodeError, WireError, wrap_node_error
from flowprofile.nodes.core.message import DECODED, DROPPED, Message
from flowprofile.nodes.core.process import limit_library_threads, limit_malloc_arenas
from flowprofile.nodes.node import Node
from flowprofile.nodes.runtime.message_queue import MessageQueue
from flowprofile.stream.errors import FlowprofileError

from .sockets import KeyPath, Server
from .wire import DECODE_ERRORS, Part, decode_with_frame, encode_json, encode_with_frame

log = logging.getLogger(__name__)

OUTPUT_QUEUE_CAPACITY = 16  # messages from the node's own threads, between two responses
SOURCE_POLL_TIMEOUT_S = 0.05  # how long the `tick` of a node with no topics waits for output


class RpcRequest(msgspec.Struct, kw_only=True):
    session: str  # chosen by the client at each "start"
    hook: str  # the node's method, or "start", which creates a new node
    argument: Any = None
    subscribed_topics: tuple[str, ...] = msgspec.field(default=(), name="wanted")
    stopping: bool = False


class RpcResponse(msgspec.Struct, kw_only=True):
    error: str | None = None
    topics: tuple[str, ...] = ()
    saved: dict[str, Any] = {}


def encode_rpc(
    head: RpcRequest | RpcResponse,
    messages: Sequence[Message],
    shared_messages: Sequence[Message] = (),
) -> list[Part]:
    """Encode `head` and `messages`, without the pixels of the peer's own `shared_messages`."""
    shared_indices = {
        id(message.frame.rgb): index
        for index, message in enumerate(shared_messages)
        if message.frame
    }
    encoded = [encode_with_frame(message, shared_indices) for message in messages]
    return [encode_json([head, [*map(len, encoded)]]), *chain.from_iterable(encoded)]


def decode_rpc[Head](
    parts: Sequence[Part], head_type: type[Head], shared_messages: Sequence[Message] = ()
) -> tuple[Head, list[Message]]:
    """Invert `encode_rpc`. Invalid input raises `WireError`."""
    try:
        head, part_counts = msgspec.json.decode(parts[0], type=tuple[head_type, list[int]])  # type: ignore[valid-type]
        remaining = iter(parts[1:])
        return head, [
            decode_with_frame([*islice(remaining, part_count)], shared_messages)
            for part_count in part_counts
        ]
    except DECODE_ERRORS as error:
        raise WireError(
            f"a remote node's connection carried a malformed message: {error}"
        ) from None


def serve(make_node: Callable[[], Node], address: str, *, keys: KeyPath = None) -> None:
    """Serve nodes on `address` until interrupted. Each pipeline gets a new one from `make_node`.

    Only the pipeline that connected last is served. An address that other machines can reach
    requires `keys`, a directory from `make_keys`.
    """
    limit_malloc_arenas()
    with (
        closing(Server(zmq.REP, address, keys=keys)) as server,
        closing(_RpcHandler(make_node)) as handler,
        limit_library_threads(),
    ):
        log.debug("serving on %s", server.address)
        while True:
            if server.socket.poll(1000):
                server.socket.send_multipart(handler.handle_request(server.receive()))
            elif not server.poll_connections():  # the pipeline disconnected without a "close"
                handler.close()


class _RpcHandler:
    """The served node's context: calls its hooks on request, and returns what it has sent."""

    def __init__(self, make_node: Callable[[], Node]) -> None:
        self._make_node = make_node
        self._node = Node()
        self._session: str | None = None
        self._hook_output: list[Message] = []  # sent by the running hook
        self._subscribed_topics: tuple[str, ...] = ()
        self._hook_thread_id = threading.get_ident()
        self._paused_cameras: Sequence[str] = ()
        self._resumed = threading.Condition()
        self._reset_output_queue()

    def send(self, messages: Sequence[Message]) -> None:
        if threading.get_ident() == self._hook_thread_id:
            self._hook_output += messages
            return
        output_queue, first = self._output_queue, messages[0]
        if first.kind == DECODED and not first.live:
            with self._resumed:
                self._resumed.wait_for(lambda: first.camera not in self._paused_cameras)
        output_queue.put(messages, wait=True)

    def get_subscribed_topics(self) -> tuple[str, ...]:
        return self._subscribed_topics

    def handle_request(self, parts: list[Part]) -> list[Part]:
        """Return the encoded response. An exception becomes its `error`."""
        try:
            request, messages = decode_rpc(parts, RpcRequest)
            self._call_hook(request, messages)
            node = self._node
            if request.hook == "tick" and not node.topics and not self._output_queue:
                self._output_queue.wakeup.wait(SOURCE_POLL_TIMEOUT_S)
            queued = self._output_queue.take()
            assert isinstance(queued, list)
            response = RpcResponse(topics=node.get_topic_prefixes(), saved=node.saved)
            return encode_rpc(response, queued + self._hook_output + self._report_drops(), messages)
        except Exception as error:
            if not isinstance(error, FlowprofileError):
                log.debug("the %s node failed", self._node.name, exc_info=True)
            return encode_rpc(RpcResponse(error=str(wrap_node_error(self._node.name, error))), [])
        finally:
            self._hook_output = []

    def close(self) -> None:
        self._output_queue.close()
        self._set_paused_cameras(())
        node, self._node, self._session = self._node, Node(), None
        node.close()

    def _reset_output_queue(self) -> None:
        self._output_queue = MessageQueue(capacity=OUTPUT_QUEUE_CAPACITY, max_wait_s=1)
        self._reported_messages: Counter[str] = Counter()  # drops, by camera
        self._reported_frames: Counter[str] = Counter()

    def _set_paused_cameras(self, cameras: Sequence[str]) -> None:
        with self._resumed:
            self._paused_cameras = cameras
            self._resumed.notify_all()

    def _report_drops(self) -> list[Message]:
        """Return a `DROPPED` message for each camera with drops since the previous call."""
        frames = self._output_queue.dropped_frames.copy()
        messages = self._output_queue.dropped_messages.copy() - frames
        messages.update(dict(getattr(self._node, "dropped_messages", {})))
        new_messages = messages - self._reported_messages
        new_frames = frames - self._reported_frames
        self._reported_messages |= messages
        self._reported_frames |= frames
        header = {"kind": DROPPED, "segment": "", "last": -1, "time_s": 0.0, "wall_s": 0.0}
        return [
            Message(
                header
                | {"camera": camera}
                | {"message_count": new_messages[camera], "frame_count": new_frames[camera]}
            )
            for camera in new_messages | new_frames
        ]

    def _call_hook(self, request: RpcRequest, messages: list[Message]) -> None:
        if request.hook == "start":
            self.close()
            self._reset_output_queue()
            self._node, self._session = self._make_node(), request.session
            self._node.attach_context(self)
            self._node.saved.update(request.argument)
            return
        if request.session != self._session:
            raise NodeError(f"another pipeline has taken over the {self._node.name} node")
        node = self._node
        self._subscribed_topics, node.stopping = request.subscribed_topics, request.stopping
        match request.hook:
            case "configure":
                node.configure(Settings(**request.argument))
            case "open":
                node.open()
            case "process":
                node.process(messages)
            case "tick":
                self._set_paused_cameras(request.argument or ())
                node.tick()
            case "end":
                node.end(request.argument)
            case "close":
                self.close()
