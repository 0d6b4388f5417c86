"""The coordinator: the node that gathers the workers' messages, and the graph around it."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

import msgspec
import zmq

from flowprofile.nodes.config.settings import Settings
from flowprofile.nodes.core.message import PREVIEW, PRIVATE_PREFIX, Message
from flowprofile.nodes.graph import Graph
from flowprofile.nodes.node import Node
from flowprofile.nodes.runtime.runner import Counts
from flowprofile.nodes.sinks.status import BarrierScheduler, StatusNode
from flowprofile.nodes.transport.keys import ClientKey, ServerKeys
from flowprofile.nodes.transport.sockets import Server
from flowprofile.nodes.transport.wire import Part, encode_json, unpack_message
from flowprofile.stream.errors import FlowprofileError, InputError
from flowprofile.stream.imaging.delta_codec import warm_up_codec
from flowprofile.stream.process import raise_malloc_trim_threshold

from .checkpoint import CameraCheckpoint
from .protocol import (
    ConnectionInfo,
    CoordinatorCommand,
    Launcher,
    PipelineFactory,
    WorkerReport,
    create_assignment,
)
from .ray_launcher import RayLauncher
from .scheduler import Group, GroupScheduler

POLL_TIMEOUT_MS = 100
DEFERRED_POLL_TIMEOUT_MS = 5  # while the reply to a group of files is deferred
HEARTBEAT_CHECK_INTERVAL_S = 0.5
WORKER_STOP_TIMEOUT_S = 2.0  # for the workers to end their events
QUEUE_CAPACITY = 64  # messages of files, for each node of the coordinator's graph
CHECKPOINT_TOPICS = ("status/", "event/", "activity/", "label/")  # always requested from workers
DROP_WARNING = "results are being dropped: the network or the machine that gathers them is too slow"


class CoordinatorNode(Node):
    """Replies to the workers' reports, and sends their messages as if they were produced here.

    Args:
        is_congested: whether a file's consumers are behind. The reply to its group is then
            deferred, which pauses the group without blocking this thread.

    Attributes:
        busy_s: its thread's CPU time. The wall time in its hooks is mostly spent polling.
    """

    name = "hub"  # in `Pipeline.counts` and the metrics
    tick_s = 0

    def __init__(
        self,
        launcher: Launcher,
        checkpoints: dict[str, CameraCheckpoint],
        is_congested: Callable[[str], bool],
    ) -> None:
        self.busy_s = 0.0
        self._launcher = launcher
        self._checkpoints = checkpoints
        self._is_congested = is_congested
        self._pending_replies: list[tuple[Group | None, list[Part]]] = []  # None is never deferred
        self._resources = ExitStack()
        self._scheduler: GroupScheduler | None = None
        self._subscribed_topics: tuple[str, ...] | None = None
        self._is_closing = False

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        if self._scheduler:
            self._scheduler.configure(settings)

    def open(self) -> None:
        ip_address = self._resources.enter_context(self._launcher.connect())
        (public, secret), (worker_public, worker_secret) = zmq.curve_keypair(), zmq.curve_keypair()
        keys = ServerKeys(public, secret, frozenset([worker_public]))
        host = f"[{ip_address}]" if ":" in ip_address else ip_address
        server = Server(zmq.ROUTER, f"tcp://{host}:*", keys=keys)
        self._server = self._resources.enter_context(closing(server))
        connection = ConnectionInfo(
            "", server.address, ClientKey(worker_public, worker_secret, public)
        )
        self._scheduler = GroupScheduler(self._launcher, connection, self._checkpoints, self.send)
        self._scheduler.configure(self._settings)
        warm_up_codec()
        raise_malloc_trim_threshold()
        self._last_check_s = time.monotonic()

    def tick(self) -> None:
        assert self._scheduler
        groups = {group.launch_id: group for group in self._scheduler.groups}
        timeout_ms = DEFERRED_POLL_TIMEOUT_MS if self._pending_replies else POLL_TIMEOUT_MS
        for report_count in range(1 + len(groups)):  # each has at most one outstanding report
            if not self._server.socket.poll(0 if report_count else timeout_ms):
                break
            routing_id, delimiter, encoded_report, *parts = self._server.receive()
            report = msgspec.json.decode(encoded_report, type=WorkerReport)
            group = groups.get(report.launch_id)
            command = self._handle_report(group, report, [*map(unpack_message, parts)])
            reply = [routing_id, delimiter, encode_json(command)]
            self._pending_replies.append((None if command.stop else group, reply))
            self._send_replies()
        self._send_replies()
        elapsed_s = time.monotonic() - self._last_check_s
        if elapsed_s > HEARTBEAT_CHECK_INTERVAL_S and not self._is_closing:
            self._server.poll_connections()
            # The cap keeps a stall of this thread from counting as the workers' timeout.
            self._scheduler.check_heartbeats(min(elapsed_s, 2 * HEARTBEAT_CHECK_INTERVAL_S))
            self._last_check_s = time.monotonic()
        self.busy_s = time.thread_time()

    def close(self) -> None:
        self._is_closing = True
        deadline_s = time.monotonic() + WORKER_STOP_TIMEOUT_S
        with self._resources:
            groups = self._scheduler.groups if self._scheduler else []
            while (
                any(group.report and group.cameras for group in groups)
                and time.monotonic() < deadline_s
            ):
                self.tick()
            for group in groups:
                for name in group.cameras:
                    self.send(*self._checkpoints[name].build_termination_messages("shutdown"))
                group.terminate_worker()

    def _send_replies(self) -> None:
        """Send the pending replies, except those to a group with a congested file."""
        replies, self._pending_replies = self._pending_replies, []
        for group, parts in replies:
            if group and not self._is_closing and self._has_congested_file(group):
                group.report_age_s = 0.0
                self._pending_replies.append((group, parts))
            else:
                self._server.socket.send_multipart(parts)

    def _has_congested_file(self, group: Group) -> bool:
        cameras = group.cameras.items()
        return any(not camera.live and self._is_congested(name) for name, camera in cameras)

    def _handle_report(
        self, group: Group | None, report: WorkerReport, messages: Sequence[Message]
    ) -> CoordinatorCommand:
        assert self._scheduler
        if (
            not group
            or group.launch_id != report.launch_id
            or report.session in group.past_sessions
        ):
            return CoordinatorCommand(stop=True)  # its cameras have another worker by now
        if group.report and group.report.session != report.session:
            group.past_sessions.add(group.report.session)
            reason = f"its process on worker {group.report.node_address} was lost"
            self._scheduler.handle_worker_loss(group, reason)
            group.report = None
        if not group.report:
            group.has_assignment, group.topics = False, None
        group.report, group.report_age_s = report, 0.0
        self._forward_messages(group, report, messages)
        for name in report.unreadable_sources.keys() & group.cameras.keys():
            reason = f"worker {report.node_address}: {report.unreadable_sources[name]}"
            self._scheduler.fail_camera(group, name, reason)
        if report.is_final and not self._is_closing:
            self._scheduler.fail_group(group, f"worker {report.node_address}: {report.error}")
        elif report.is_final:
            group.report = None
        if self._is_closing or report.is_final:
            return CoordinatorCommand(stop=True)
        return self._build_command(group)

    def _forward_messages(
        self, group: Group, report: WorkerReport, messages: Sequence[Message]
    ) -> None:
        """Update the checkpoints and send the results. A `status` goes to the status node."""
        assert self._scheduler
        results = []
        for message in messages:
            if not (camera := group.cameras.get(message.camera)):
                continue
            checkpoint, header = self._checkpoints[camera.name], message.header
            checkpoint.record_message(message)
            if message.kind != "status":
                results.append(message)
            elif header["reason"] not in ("shutdown", "error", "removed"):  # this run sets those
                self.send(*results)
                results = []
                checkpoint.status_fields |= {
                    "worker": report.node_address,
                    "worker_cpu_s": header["cpu_s"],
                }
                if report.is_dropping:
                    checkpoint.status_fields["warnings"] = [*header["warnings"], DROP_WARNING]
                fields = {key: header[key] for key in ("state", "reason", "lag_s", "duration_s")}
                self._scheduler.send_state(group, camera, **fields)
        self.send(*results)

    def _build_command(self, group: Group) -> CoordinatorCommand:
        """Include the topics and the assignment only if the group's session lacks them."""
        assert self._scheduler and self.context
        command = CoordinatorCommand()
        if (topics := self.context.get_subscribed_topics()) is not self._subscribed_topics:
            remote_topics = (
                topic
                for topic in topics
                if topic.startswith(PREVIEW) or not topic.startswith(PRIVATE_PREFIX)
            )
            self._subscribed_topics = topics
            self._worker_topics = (*CHECKPOINT_TOPICS, *remote_topics)
        if group.topics is not self._worker_topics:
            command.topics = group.topics = self._worker_topics
        if not group.has_assignment:
            group.has_assignment = True
            resume_points = {name: self._checkpoints[name].resume_point for name in group.cameras}
            try:
                command.assignment = create_assignment(
                    self._settings, group.cameras.values(), resume_points
                )
            except InputError as error:  # a password file or variable no longer exists
                self._scheduler.fail_group(group, str(error))
        return command


class CoordinatorStatusNode(StatusNode):
    """Takes its counts from the checkpoints, since no frame reaches the coordinator."""

    name = "status"
    counted_topics = ()

    def __init__(
        self,
        schedule_barrier: BarrierScheduler,
        count_dropped_messages: Callable[[str], dict[str, int]],
    ) -> None:
        super().__init__(
            schedule_barrier=schedule_barrier,
            count_dropped_frames=lambda camera: 0,
            count_dropped_messages=count_dropped_messages,
        )
        self.checkpoints: dict[str, CameraCheckpoint] = {}

    def get_frame_size_and_rate(self, name: str) -> tuple[tuple[int, int], float | None]:
        checkpoint = self.checkpoints.get(name)
        if checkpoint is None or checkpoint.position["time_s"] <= 0:
            return (1, 1), None
        mean_fps = checkpoint.status_fields["frames"] / checkpoint.position["time_s"]
        return checkpoint.frame_size, mean_fps or None

    def _build_status(self, name: str) -> Message:
        header = super()._build_status(name).header
        checkpoint = self.checkpoints.get(name) or CameraCheckpoint(name)
        worker_fields = checkpoint.status_fields
        drops = Counter(header["dropped_messages"]) + checkpoint.dropped_messages
        merged_fields = {
            "fps": worker_fields["fps"] if header["state"] == "online" else 0.0,
            "warnings": header["warnings"] + worker_fields["warnings"],
            "dropped_messages": dict(drops),
        }
        return Message(header | checkpoint.position | worker_fields | merged_fields, live=True)


class CoordinatorGraph(Graph):
    """A graph in which the coordinator replaces every node that processes frames."""

    status: CoordinatorStatusNode
    # The workers' last messages must precede the last status.
    source_flush_timeout_s = 2 * WORKER_STOP_TIMEOUT_S

    def __init__(
        self,
        settings: Settings,
        extra_nodes: Sequence[Node],
        on_error: Callable[[FlowprofileError], None],
        create_pipeline: PipelineFactory,
    ) -> None:
        self._create_pipeline = create_pipeline  # for the workers
        super().__init__(settings, extra_nodes, on_error)

    def get_counts(self) -> dict[str, Counts]:
        counts, coordinator = super().get_counts(), self._coordinator
        counts[coordinator.name] = counts[coordinator.name]._replace(busy_s=coordinator.busy_s)
        return counts

    def _create_status_node(self) -> StatusNode:
        return CoordinatorStatusNode(self._schedule_barrier, self._count_dropped_messages)

    def _create_builtin_nodes(self, settings: Settings) -> tuple[list[Node], int]:
        self._coordinator = CoordinatorNode(
            RayLauncher(str(settings.cluster), self._create_pipeline),
            self.status.checkpoints,
            self.bus.backpressure.is_congested,
        )
        return [self._coordinator], QUEUE_CAPACITY
