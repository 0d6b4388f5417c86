"""A worker: an ordinary pipeline for one group of cameras, which reports to the coordinator."""

import math
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import cast

import msgspec
import zmq

from flowprofile.nodes.config.settings import Settings
from flowprofile.nodes.core.errors import ClusterError, wrap_node_error
from flowprofile.nodes.core.message import PREVIEW, Message
from flowprofile.nodes.graph import Graph
from flowprofile.nodes.runtime.subscription import SUBSCRIPTION_CAPACITY, LocalSubscription
from flowprofile.nodes.transport.sockets import Client
from flowprofile.nodes.transport.wire import encode_json, pack_message
from flowprofile.stream.frame import create_segment_id
from flowprofile.stream.imaging.delta_codec import warm_up_codec
from flowprofile.stream.imaging.geometry import resize_to_width
from flowprofile.stream.video.source import Source, SourceError

from .protocol import (
    HEARTBEAT_INTERVAL_S,
    Assignment,
    ConnectionInfo,
    CoordinatorCommand,
    PipelineFactory,
    ResumePoint,
    WorkerPipeline,
    WorkerReport,
)

CONNECT_TIMEOUT_S = 10.0
BATCH_DELAY_S = 0.1  # messages are batched for this long, because each report has a fixed cost
DROP_WARNING_DURATION_S = 10.0  # how long `is_dropping` stays set after a drop
PREVIEW_WIDTH_PIXELS = 320
PREVIEW_INTERVAL_S = 0.5


def run_worker(
    connection: ConnectionInfo, create_pipeline: PipelineFactory, *, node_id: str, node_address: str
) -> None:
    """Exchange reports for commands until the pipeline has ended.

    The pipeline has its own thread, so that heartbeats continue while it compiles kernels.
    """
    uplink = Uplink()
    pipeline_thread = _PipelineThread(create_pipeline, uplink)
    report = WorkerReport(
        launch_id=connection.launch_id,
        session=create_segment_id(),
        node_id=node_id,
        node_address=node_address,
    )
    pipeline_thread.start()
    parts: list[bytes] = []
    with closing(Client(zmq.REQ, connection.address, key=connection.key)) as client:
        while True:
            command = _send_report(client, report, parts)
            if report.is_final:
                return
            if command.topics is not None:
                uplink.set_topics(command.topics)
            if command.assignment or command.stop:
                pipeline_thread.assignments.put(command.assignment)
            has_ended = not pipeline_thread.is_alive()
            timeout_s = 0 if has_ended else BATCH_DELAY_S if command.stop else HEARTBEAT_INTERVAL_S
            parts = uplink.take_batch(timeout_s)
            report.is_final = has_ended and not uplink.queue
            report.error = pipeline_thread.error
            report.unreadable_sources = pipeline_thread.unreadable_sources
            report.is_dropping = uplink.has_recent_drops()


def _send_report(client: Client, report: WorkerReport, parts: list[bytes]) -> CoordinatorCommand:
    """Wait for the reply without a timeout: the coordinator delays it to apply backpressure."""
    client.send_request([encode_json(report), *parts])
    connect_deadline_s = time.monotonic() + CONNECT_TIMEOUT_S
    while not client.poll(HEARTBEAT_INTERVAL_S):
        if client.disconnect_count:
            os._exit(1)  # the reply is lost: release the cameras, and let the launcher restart us
        if not client.is_connected and time.monotonic() > connect_deadline_s:
            raise ClusterError(
                f"worker {report.node_address} cannot reach this run at {client.address}"
            )
    return msgspec.json.decode(client.socket.recv(), type=CoordinatorCommand)


class SerializedMessage(Message):
    """A queue entry with a message's header and its packed `part`.

    It is packed on the sender's thread, while the arrays are still in the CPU cache.
    """

    __slots__ = ("part",)

    def __init__(self, message: Message) -> None:
        super().__init__(message.header, live=message.live)
        self.part = pack_message(message)


class Uplink(LocalSubscription):
    """Queues the messages that the coordinator requests, and previews instead of frames.

    Nothing is sent while a reply is outstanding, so a stall of the coordinator expires live
    messages here. `status` counts them in `dropped_messages["cluster"]`, not in `dropped`.

    Attributes:
        get_frame_size: a camera's (height, width), which is added to its `status`.
    """

    name = "cluster"

    def __init__(self) -> None:
        super().__init__(())
        self.queue.capacity = SUBSCRIPTION_CAPACITY
        self.get_frame_size: Callable[[str], tuple[int, int]] = lambda camera: (1, 1)
        self._flush_requested = threading.Event()
        self._preview_due_s: dict[str, float] = {}  # by camera
        self._requested_topics: tuple[str, ...] = ()
        self._drop_count = 0
        self._last_drop_s = -math.inf

    def set_topics(self, topics: Sequence[str]) -> None:
        cameras = {topic.split("/")[1] for topic in topics if topic.startswith(f"{PREVIEW}/")}
        self._preview_due_s = {camera: self._preview_due_s.get(camera, 0) for camera in cameras}
        self._requested_topics = tuple(topics)
        self.topic_filter.prefixes = (*topics, *(f"flow/{camera}/" for camera in cameras))
        if self._bus:
            self.attach(self._bus)

    def put(self, messages: Sequence[Message], *, wait: bool) -> None:
        batch = [
            self._serialize_message(message)
            for message in messages
            if message.topic.startswith(self._requested_topics)
        ]
        for message in messages if self._preview_due_s else ():
            due_s = self._preview_due_s.get(message.camera, math.inf)
            if message.frame and due_s < time.monotonic():
                self._preview_due_s[message.camera] = time.monotonic() + PREVIEW_INTERVAL_S
                batch.append(SerializedMessage(_create_preview(message)))
        if batch:
            is_half_full = len(self.queue) + len(batch) >= SUBSCRIPTION_CAPACITY // 2
            if is_half_full or any(message.is_critical for message in batch):
                self._flush_requested.set()
            self.queue.put(batch, wait=wait)

    def take_batch(self, timeout_s: float) -> list[bytes]:
        """Return the next report's parts. A critical message or a half-full queue has no delay."""
        deadline_s = time.monotonic() + timeout_s
        if len(self.queue) < SUBSCRIPTION_CAPACITY // 2:
            self._flush_requested.wait(min(BATCH_DELAY_S, timeout_s))
        while not self.queue and (remaining_s := deadline_s - time.monotonic()) > 0:
            self.queue.wakeup.wait(remaining_s)
        self._flush_requested.clear()
        return [
            message.part
            for message in cast(list[SerializedMessage], self.queue.take(SUBSCRIPTION_CAPACITY))
        ]

    def has_recent_drops(self) -> bool:
        """Whether a live message expired in the queue within `DROP_WARNING_DURATION_S`."""
        if self.queue.dropped_count > self._drop_count:
            self._drop_count, self._last_drop_s = self.queue.dropped_count, time.monotonic()
        return time.monotonic() < self._last_drop_s + DROP_WARNING_DURATION_S

    def _serialize_message(self, message: Message) -> SerializedMessage:
        if message.kind == "status":  # only the coordinator reads these two fields
            fields = {
                "cpu_s": round(time.process_time(), 3),
                "size": self.get_frame_size(message.camera),
            }
            message = Message(message.header | fields, live=message.live)
        return SerializedMessage(message)


def _create_preview(message: Message) -> Message:
    """Downscale the frame to half its width, and at most `PREVIEW_WIDTH_PIXELS`."""
    assert message.frame
    half_width = max(1, message.frame.size[1] // 2)
    preview = resize_to_width(message.frame.rgb, min(PREVIEW_WIDTH_PIXELS, half_width))
    return message.reply(PREVIEW, {"rgb": preview})


class _PipelineThread(threading.Thread):
    """Starts a pipeline on the first of `assignments`, reloads on later ones, stops on None."""

    def __init__(self, create_pipeline: PipelineFactory, uplink: Uplink) -> None:
        super().__init__(daemon=True)
        self.assignments: queue.SimpleQueue[Assignment | None] = queue.SimpleQueue()
        self.error: str | None = None
        self.unreadable_sources: dict[str, str] = {}
        self._create_pipeline = create_pipeline
        self._uplink = uplink

    def run(self) -> None:
        try:
            warm_up_codec()
            if first := self.assignments.get():
                pipeline = self._create_pipeline(self._create_settings(first))
                pipeline.add_subscription(self._uplink)
                pipeline.on_graph_built = partial(self._restore_state, first.resume_points)
                with pipeline:
                    self._apply_assignments(pipeline)
                    pipeline.stop()
        except Exception as error:
            self.error = str(wrap_node_error("group", error))

    def _apply_assignments(self, pipeline: WorkerPipeline) -> None:
        while True:
            with suppress(SourceError):  # that camera's `status` reports it
                pipeline.wait(0)
            with suppress(queue.Empty):
                if not (assignment := self.assignments.get(timeout=1)):
                    return
                pipeline.reload(self._create_settings(assignment))

    def _create_settings(self, assignment: Assignment) -> Settings:
        """Omit the cameras whose files are unreadable here. The coordinator reschedules those."""
        values = assignment.settings
        if values["classifier"] and (error := _describe_unreadable(values["classifier"])):
            raise ClusterError(error)
        tables = values["cameras"]
        self.unreadable_sources = {
            name: error
            for name, table in tables.items()
            if (error := _describe_unreadable(table["source"]))
        }
        values["cameras"] = {
            name: table for name, table in tables.items() if name not in self.unreadable_sources
        }
        os.environ.update(assignment.passwords)
        return Settings(**values)

    def _restore_state(self, resume_points: dict[str, ResumePoint], graph: Graph) -> None:
        """Make the frame indices, times and cycle counts continue from `resume_points`."""
        self._uplink.get_frame_size = lambda camera: graph.status.get_frame_size_and_rate(camera)[0]
        saved = {runner.node.name: runner.node.saved for runner in graph.stream_runners}
        for camera, (last, time_s, cycles) in resume_points.items():
            saved["decoder"][camera] = {
                "position": [last, time_s],
                "ended": False,
                "source_options": None,
            }
            saved["mkr"][camera] = cycles


def _describe_unreadable(location: str) -> str | None:
    """Return an error message if `location` is a path that this machine cannot read."""
    source = Source(location)
    if source.kind == "url" or os.access(source.get_addresses()[0], os.R_OK):
        return None
    return f"cannot see {source}: mount it there on every worker"
