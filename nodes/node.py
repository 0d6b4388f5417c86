"""The base class of every node."""

import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, Protocol

import msgspec

from flowprofile.nodes.config.settings import Settings
from flowprofile.nodes.core.message import ALL_CAMERAS, WARNING, Message
from flowprofile.stream.frame import create_segment_id

DRAIN_TIMEOUT_S = 0.2  # time that a node may spend on a batch once the pipeline is stopping

# Settings that are withheld from a node in another process unless the node declares them.
type RestrictedSetting = Literal["sources", "classifier", "mqtt"]


class NodeContext(Protocol):
    """A node's connection to its pipeline: a `NodeRunner`, or an RPC server in another process."""

    def send(self, messages: Sequence[Message]) -> None: ...

    def get_subscribed_topics(self) -> tuple[str, ...]:
        """Return the topic prefixes that have at least one subscriber."""


class Node:
    """Receives and sends messages. Override the hooks that you need; one thread calls them all.

    The class attributes declare everything that the runtime and the transport know of a node.

    Attributes:
        topics: the topic prefixes to receive. "" matches every public message.
        name: for settings, counts and errors. Defaults to the lower-case class name without "Node".
        tick_s: the interval between `tick` calls, or None for no calls.
        max_wait_s: a live message is dropped after this long in the node's queue.
        batch_s: the target processing time of a batch. With None, the whole queue is one batch.
        beside_flow: run on the flow node's thread, which saves a wake-up for each frame. Only for
            a node that is fast and never blocks, since it delays every camera.
        required_settings: the restricted settings that the node needs in another process.
            "sources" and "mqtt" can contain passwords, and another host may not have the
            "classifier" file.
        has_warm_up: `configure` compiles kernels if a camera may be live. A reload then waits for
            the node before it starts the first live camera.
        stopping: the pipeline is flushing, so skip long-running work.
    """

    topics: tuple[str, ...] = ()
    name = "node"
    tick_s: float | None = None
    max_wait_s = 1.0
    batch_s: float | None = None
    beside_flow = False
    required_settings: tuple[RestrictedSetting, ...] = ()
    has_warm_up = False
    stopping = False
    context: NodeContext | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" not in vars(cls):
            cls.name = cls.__name__.removesuffix("Node").lower()

    def configure(self, settings: Settings) -> None:
        """Apply `settings`. Called before `open`, and again on each reload."""

    def open(self) -> None:
        """Acquire resources. Called before any source starts."""

    def handle(self, message: Message) -> None:
        """Process one message."""

    def process(self, messages: Sequence[Message]) -> None:
        """Process a batch, oldest first. Override this instead of `handle` to work on batches."""
        started_s = time.monotonic()
        for message in messages:
            if (
                not self.stopping
                or message.is_critical
                or time.monotonic() - started_s < DRAIN_TIMEOUT_S
            ):
                self.handle(message)

    def tick(self) -> None:
        """Do periodic work. Called every `tick_s` seconds, with or without messages."""

    def end(self, camera: str) -> None:
        """Handle the end of `camera`'s stream: send pending results and release its state.

        All upstream nodes have already sent their last message for `camera`.
        """

    def close(self) -> None:
        """Release resources. Also called after a failure."""

    def get_topic_prefixes(self) -> tuple[str, ...]:
        """Return `topics` as a tuple, also if it is one string or a list. Read after each hook."""
        return (self.topics,) if isinstance(self.topics, str) else tuple(self.topics)

    def send(self, *messages: Message) -> None:
        """Deliver `messages` to the other nodes and to subscribers. Any thread may call this."""
        if self.context and messages:
            self.context.send(messages)

    def wanted(self, kind: str, camera: str) -> bool:
        """Whether a message of `kind` for `camera` has a subscriber. If not, skip building it."""
        return bool(
            self.context and f"{kind}/{camera}/".startswith(self.context.get_subscribed_topics())
        )

    def warn(self, camera: str | None, text: str | None) -> bool:
        """Set this node's warning in the `status` of `camera`, or of every camera if that is None.

        A `text` of None clears the warning. Repeating the current warning sends nothing.

        Returns:
            Whether the warning changed, so that the caller can log each change once.
        """
        if (text or None) == self.active_warnings.get(camera):
            return False
        if text:
            self.active_warnings[camera] = text
        else:
            self.active_warnings.pop(camera, None)
        header = {
            "kind": WARNING,
            "camera": camera or ALL_CAMERAS,
            "segment": create_segment_id(),
            "last": -1,
        }
        fields = {"node": self.name, "everywhere": camera is None, "text": text}
        self.send(Message({**header, "time_s": 0.0, "wall_s": 0.0, **fields}, live=True))
        return True

    @cached_property
    def active_warnings(self) -> dict[str | None, str]:
        """The texts that `warn` has set and not cleared, by camera."""
        return {}

    @cached_property
    def saved(self) -> dict[str, Any]:
        """Small JSON state that is restored if the node's process is killed and restarted."""
        return {}

    def attach_context(self, context: NodeContext) -> None:
        """Connect the node to a new run, which has none of the previous run's warnings."""
        self.context, self.stopping = context, False
        self.active_warnings.clear()

    def export_settings(self, settings: Settings) -> dict[str, Any]:
        """Return `settings` as JSON values, without those restricted ones that are not required."""
        values: dict[str, Any] = msgspec.to_builtins(settings)
        if "sources" not in self.required_settings:
            for name, table in values["cameras"].items():
                camera = settings.get_camera(name)
                # With no source, `realtime` is the only sign that the camera is live.
                is_live = camera.may_be_live if self.has_warm_up else camera.live
                values["cameras"][name] = table | {"source": None, "realtime": is_live}
        for name in ("classifier", "mqtt"):
            if name not in self.required_settings:
                values[name] = None
        return values
