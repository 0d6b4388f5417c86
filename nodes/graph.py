"""Creates a pipeline's nodes from its settings, and places each on a thread, process or host.

A node's module is imported only if the node is needed, as some need an extra or load slowly.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from flowprofile.stream.compute import get_device
from flowprofile.stream.compute.cpu import count_usable_cores
from flowprofile.stream.errors import FlowprofileError

from .capture.sequencer import get_batch_size
from .config.schema import check_keys, error_context
from .config.settings import Settings
from .core.errors import SettingsError
from .core.message import ALL_CAMERAS, DECODED
from .node import Node
from .runtime.bus import BufferedSink, Bus
from .runtime.executor import Topology
from .runtime.runner import Counts, NodeRunner, NodeThread, run_barrier
from .sinks.publisher import PublishNode
from .sinks.status import StatusNode
from .transport.remote_node import RemoteNode

if TYPE_CHECKING:
    from .web.node import WebNode

BUILTIN_NODE_NAMES = ("decoder", "flow", "fpi", "mkr")  # in the order of a frame's path
CPU_QUEUE_CAPACITY = 8  # lossless messages for each node
GPU_QUEUE_CAPACITY = 64  # lossless messages for each node


class Graph:
    """The unstarted runners of: the built-in, optional and `extra_nodes`, status and publish.

    A subclass can replace the source and the built-in nodes by overriding `_create_builtin_nodes`.

    Attributes:
        topology: the runners by role, for an `Executor`.
        stream_runners: the source's runner and the processors'.
        address: the address that the publisher is bound to, if there is one.
        web: the dashboard's node, if there is one.
    """

    source_flush_timeout_s = 0.0  # see `Topology`

    def __init__(
        self,
        settings: Settings,
        extra_nodes: Sequence[Node],
        on_error: Callable[[FlowprofileError], None],
    ) -> None:
        self.bus = Bus()
        self.status = self._create_status_node()
        self.address: str | None = None
        builtin_nodes, capacity = self._create_builtin_nodes(settings)
        nodes = [*builtin_nodes, *_create_optional_nodes(settings, extra_nodes), *extra_nodes]
        self.web = _create_web_node(settings, nodes, self.get_counts) if settings.web else None
        nodes += [self.web] if self.web else []
        with error_context("nodes"):
            check_keys(settings.nodes, [node.name for node in nodes])

        # The node that receives decoded frames leads the thread that `beside_flow` nodes share.
        flow_node = next((node for node in builtin_nodes if f"{DECODED}/" in node.topics), None)
        max_batch_size = get_batch_size(get_device(settings.device)) if flow_node else math.inf
        flow_thread = NodeThread(max_batch_size, lockstep=count_usable_cores() == 1)

        def create_runner(node: Node) -> NodeRunner:
            # A follower processes all that the flow node sends at once, so it needs no bound.
            is_follower = node.beside_flow and flow_thread.runners
            thread = flow_thread if is_follower or node is flow_node else NodeThread()
            limit = math.inf if is_follower else capacity
            return NodeRunner(node, settings, self.bus, thread, capacity=limit, on_error=on_error)

        self.stream_runners = [create_runner(self._place_node(node, settings)) for node in nodes]
        builtin_runners = list(zip(builtin_nodes, self.stream_runners, strict=False))
        (source,) = (runner for node, runner in builtin_runners if not node.topics)
        self._frame_runners = [runner for node, runner in builtin_runners if node.topics]
        self._flow_runners = [runner for node, runner in builtin_runners if node is flow_node]
        reporter = create_runner(self.status)
        self.bus.subscribe(self.status, self.status.counted_topics)
        if self.web:
            self.bus.subscribe(self.web, self.status.counted_topics)
        publishers = []
        if settings.publish:
            publisher = _create_publisher(settings)
            self.address = publisher.address
            publishers.append(create_runner(publisher))
        self.topology = Topology(
            bus=self.bus,
            cameras=self.status,
            source=source,
            processors=[runner for runner in self.stream_runners if runner is not source],
            reporter=reporter,
            publishers=publishers,
            source_flush_timeout_s=self.source_flush_timeout_s,
        )
        self._connect_backpressure()

    def get_counts(self) -> dict[str, Counts]:
        return {runner.node.name: runner.get_counts() for runner in self.topology.runners}

    def _create_status_node(self) -> StatusNode:
        return StatusNode(
            schedule_barrier=self._schedule_barrier,
            count_dropped_frames=self._count_dropped_frames,
            count_dropped_messages=self._count_dropped_messages,
        )

    def _create_builtin_nodes(self, settings: Settings) -> tuple[list[Node], int]:
        """Return the built-in nodes and the queue capacity. The source has no topics."""
        is_cpu = get_device(settings.device).name == "cpu"
        nodes = [load_builtin_node_class(name)() for name in BUILTIN_NODE_NAMES]
        return nodes, CPU_QUEUE_CAPACITY if is_cpu else GPU_QUEUE_CAPACITY

    def _place_node(self, node: Node, settings: Settings) -> Node:
        """Return `node`, or its proxy if `settings` place it in another process."""
        default = "process" if settings.processes and node.name in BUILTIN_NODE_NAMES else "thread"
        placement = settings.nodes.get(node.name, default)
        if placement == "thread" or placement.startswith("inproc://"):
            return node
        if placement != "process" and "://" not in placement:
            raise SettingsError(f"nodes: {node.name} is 'thread', 'process' or an address")
        return RemoteNode(node, placement, key=settings.node_key, may_restart=self._are_all_live)

    def _connect_backpressure(self) -> None:
        source = self.topology.source
        for runner in self.topology.runners:
            if runner not in self._flow_runners:  # that blocks only the readers, and only briefly
                self.bus.backpressure.add_queue(runner.queue)
            if isinstance(runner.node, BufferedSink):
                self.bus.backpressure.add_sink(runner.node)
        if isinstance(source.node, RemoteNode):
            self.bus.multiplexed_senders.add(source.queue)
            source.node.get_paused_cameras = self._get_congested_files

    def _are_all_live(self) -> bool:
        return all(list(self.status.running.values()))

    def _schedule_barrier(self, camera: str | None, callback: Callable[[], None]) -> None:
        """The status node's `BarrierScheduler`."""
        if camera is None:
            run_barrier(self._flow_runners, callback)
        else:
            processors = self.topology.processors
            run_barrier(processors, callback, lambda runner: runner.end_camera(camera))

    def _count_dropped_frames(self, camera: str) -> int:
        """The flow node's consumers get the same frames, so only the largest loss is added."""
        counts = {runner: runner.queue.dropped_frames[camera] for runner in self._frame_runners}
        before_flow = sum(counts.pop(runner) for runner in self._flow_runners)
        in_transit = sum(
            runner.node.dropped_frames[camera]
            for runner in (self.topology.source, *self._frame_runners)
            if isinstance(runner.node, RemoteNode)
        )
        return before_flow + max(counts.values(), default=0) + in_transit

    def _count_dropped_messages(self, camera: str) -> dict[str, int]:
        """The drops of `camera` that `_count_dropped_frames` omits, by the consumer's name."""
        counts: Counter[str] = Counter()
        for runner in self.topology.runners:
            name, queue = runner.node.name, runner.queue
            counts[name] += queue.dropped_messages[camera]
            if runner in self._frame_runners:
                counts[name] -= queue.dropped_frames[camera]
            if internal_drops := getattr(runner.node, "dropped_messages", None):
                counts[name] += internal_drops.get(camera, 0) + internal_drops.get(ALL_CAMERAS, 0)
        for name, drops in list(self.bus.subscription_drops.values()):
            counts[name] += drops.get(camera, 0)
        return dict(+counts)

    def _get_congested_files(self) -> list[str]:
        files = [name for name, live in list(self.status.running.items()) if not live]
        return [name for name in files if self.bus.backpressure.is_congested(name)]


def load_builtin_node_class(name: str) -> type[Node]:
    """Import the class of the node `name`, one of `BUILTIN_NODE_NAMES`."""
    match name:
        case "decoder":
            from .capture.decoder import DecoderNode

            return DecoderNode
        case "flow":
            from .analysis.flow import FlowNode

            return FlowNode
        case "fpi":
            from .analysis.fpi import FpiNode

            return FpiNode
        case "mkr":
            from .analysis.mkr import MkrNode

            return MkrNode
    raise ValueError(f"name must be one of {BUILTIN_NODE_NAMES}, not {name!r}")


def _create_optional_nodes(settings: Settings, extra_nodes: Sequence[Node]) -> list[Node]:
    """Create the nodes that `settings` enable, except those of a class in `extra_nodes`."""
    nodes: list[Node] = []
    if not settings.cluster:  # on a cluster, the workers run these
        from .analysis.events import EventsNode

        nodes.append(EventsNode())
        if settings.classifier:
            from .analysis.classifier import ClassifierNode
            from .analysis.labelling import LabellingNode

            nodes += [ClassifierNode(), LabellingNode()]
    if settings.out:
        from .sinks.recorder import RecorderNode

        nodes.append(RecorderNode())
    if settings.store or settings.web:
        from .history.node import HistoryNode

        nodes.append(HistoryNode())
    if settings.mqtt:
        from .mqtt.node import MqttNode

        nodes.append(MqttNode())
    return [
        node for node in nodes if not any(isinstance(extra, type(node)) for extra in extra_nodes)
    ]


def _create_web_node(
    settings: Settings, nodes: Sequence[Node], get_counts: Callable[[], dict[str, Counts]]
) -> WebNode:
    from .history.node import HistoryNode
    from .web.node import WebNode

    history = next(node for node in nodes if isinstance(node, HistoryNode))
    for name in (WebNode.name, history.name):
        if settings.nodes.get(name, "thread") != "thread":
            raise SettingsError(f"nodes: the dashboard needs {name} to be a thread")
    return WebNode(history, get_counts)


def _create_publisher(settings: Settings) -> PublishNode:
    """The publisher waits for a first subscriber only if no camera is live."""
    assert settings.publish
    cameras = [settings.get_camera(name) for name in settings.cameras]
    if any(camera.live for camera in cameras) or (settings.realtime and not settings.sources):
        return PublishNode(settings.publish, keys=settings.keys, queue=128 + 8 * len(cameras))
    return PublishNode(
        settings.publish,
        keys=settings.keys,
        first_subscriber="required" if settings.sources else "expected",
        queue=64,
    )
