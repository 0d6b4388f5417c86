"""The proxy, inside a pipeline, for a node in another process or on another host."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import zmq

from flowprofile.nodes.config.settings import Settings
from flowprofile.nodes.core.errors import AddressError, NodeError
from flowprofile.nodes.core.message import DROPPED, Message
from flowprofile.nodes.node import Node
from flowprofile.stream.frame import create_segment_id

from .node_process import NodeProcess
from .rpc import RpcRequest, RpcResponse, decode_rpc, encode_rpc
from .sockets import Client, KeyPath, is_local_address, normalize_address

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 5.0  # for a node on another host
RESTART_INTERVAL_S = 1.0  # the minimum time between two starts
STOP_RESPONSE_TIMEOUT_S = 0.2  # for a response while the run is stopping
POLL_INTERVAL_S = 0.05


class _ConnectionLostError(NodeError):
    """The node's process has exited, or its host has disconnected."""


class RemoteNode(Node):
    """Forwards each hook as an RPC and sends the output, so queues and counts work as for a thread.

    Args:
        placement: "process", or the address at which `serve` runs such a node.
        may_restart: whether the node's state may be lost, as it may with only live cameras.

    Attributes:
        get_paused_cameras: for a source node, the files whose readers are under backpressure.
        dropped_messages, dropped_frames: by camera, the drops in the node's process.
    """

    def __init__(
        self, node: Node, placement: str, *, key: KeyPath, may_restart: Callable[[], bool]
    ) -> None:
        if (
            placement != "process"
            and not is_local_address(normalize_address(placement))
            and not key
        ):
            raise AddressError(f"the {node.name} node is on another host, so node_key must be set")
        self.name, self.topics = node.name, node.topics
        self.max_wait_s, self.batch_s = node.max_wait_s, node.batch_s
        self.has_warm_up = node.has_warm_up
        self.tick_s = node.tick_s if node.topics else 0  # a source node is polled for its output
        self._node, self._placement, self._key = node, placement, key
        self._may_restart = may_restart
        self.get_paused_cameras: Callable[[], list[str]] = list
        self.dropped_messages: Counter[str] = Counter()
        self.dropped_frames: Counter[str] = Counter()
        self._child: NodeProcess | None = None
        self._client: Client | None = None
        self._is_open = False
        self._started_s = 0.0

    def configure(self, settings: Settings) -> None:
        self._settings = self._node.export_settings(settings)
        if self._is_open:
            self._forward_hook("configure", self._settings)

    def open(self) -> None:
        with suppress(TimeoutError):
            self._start_session()
        self._is_open = True

    def process(self, messages: Sequence[Message]) -> None:
        self._forward_hook("process", messages=messages)

    def tick(self) -> None:
        self._forward_hook("tick", self.get_paused_cameras())

    def end(self, camera: str) -> None:
        self._forward_hook("end", camera)

    def close(self) -> None:
        try:
            with suppress(_ConnectionLostError, TimeoutError):
                if self._client and self._is_open:
                    self._call_hook("close")
        finally:
            self._disconnect()

    def _forward_hook(
        self, hook: str, argument: Any = None, messages: Sequence[Message] = ()
    ) -> None:
        """Call `hook` if connected, and recover from a lost connection."""
        try:
            if self._client:
                self._call_hook(hook, argument, messages)
        except TimeoutError:
            self._disconnect()
        except _ConnectionLostError as error:
            self._restart_node(error)

    def _restart_node(self, error: _ConnectionLostError) -> None:
        """Retry until the node runs again or the run stops. Raise `error` if it may not restart."""
        self._disconnect()
        if self._may_restart() and not self.stopping:
            log.warning("%s; starting it again", error)
            self.warn(None, str(error))
        while not self.stopping:
            if not self._may_restart():
                raise error
            if time.monotonic() < self._started_s + RESTART_INTERVAL_S:
                time.sleep(POLL_INTERVAL_S)
                continue
            try:
                self._start_session()
            except _ConnectionLostError, TimeoutError:
                self._disconnect()
            else:
                self.warn(None, None)
                break

    def _start_session(self) -> None:
        self._started_s, self._session = time.monotonic(), create_segment_id()
        if self._placement == "process":
            self._child = NodeProcess(self._node)
            self._client = Client(zmq.REQ, self._child.address, options={zmq.RECONNECT_IVL: 10})
        else:
            self._client = Client(zmq.REQ, self._placement, key=self._key)
        self._call_hook("start", self.saved)
        self._call_hook("configure", self._settings)
        self._call_hook("open")

    def _disconnect(self) -> None:
        if self._client:
            self._client.close()
        if self._child:
            self._child.kill()
        self._client = self._child = None

    def _call_hook(self, hook: str, argument: Any = None, messages: Sequence[Message] = ()) -> None:
        assert self._client and self.context
        request = RpcRequest(
            session=self._session,
            hook=hook,
            argument=argument,
            subscribed_topics=self.context.get_subscribed_topics(),
            stopping=self.stopping,
        )
        parts = encode_rpc(request, messages)
        client, self._client = self._client, None  # a REQ socket is unusable until it has a reply
        try:
            client.send_request(parts)
            self._wait_for_response(client)
        except BaseException:
            client.close()
            raise
        self._client = client
        response, output = decode_rpc(client.receive(), RpcResponse, messages)
        if response.error:
            raise NodeError(response.error)
        if hook != "close":
            self.topics, self.saved = response.topics, response.saved
        for message in output:
            if message.kind == DROPPED:
                self.dropped_messages[message.camera] += message.header["message_count"]
                self.dropped_frames[message.camera] += message.header["frame_count"]
        self.send(*(message for message in output if message.kind != DROPPED))

    def _wait_for_response(self, client: Client) -> None:
        """Raises `_ConnectionLostError`, or `TimeoutError` if the run is stopping."""
        stop_deadline_s = math.inf
        while not client.poll(POLL_INTERVAL_S):
            now_s = time.monotonic()
            if self._child:
                if (exit_code := self._child.process.poll()) is not None:
                    raise _ConnectionLostError(
                        f"the {self.name} node's process died with status {exit_code}"
                    )
            elif client.disconnect_count:
                raise _ConnectionLostError(
                    f"the {self.name} node at {self._placement} disconnected"
                )
            elif not client.is_connected and now_s > self._started_s + CONNECT_TIMEOUT_S:
                raise _ConnectionLostError(
                    f"the {self.name} node at {self._placement} does not answer"
                )
            if self.stopping:
                stop_deadline_s = min(stop_deadline_s, now_s + STOP_RESPONSE_TIMEOUT_S)
                if now_s > stop_deadline_s:
                    raise TimeoutError
