"""The node that tracks each camera's state and sends its `status`."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from flowprofile.nodes.core.message import POSITION_FIELDS, STATE, WARNING, Message
from flowprofile.nodes.node import Node
from flowprofile.stream.frame import create_segment_id

# Takes a camera name or None, and a callback. See `StatusNode`.
BarrierScheduler = Callable[[str | None, Callable[[], None]], None]
INITIAL_REPORT = {
    "state": "connecting",
    "reason": None,
    "dropped": 0,
    "reconnects": 0,
    "lag_s": 0.0,
    "duration_s": None,
}


@dataclass
class _CameraState:
    live: bool
    last_header: dict[str, Any]  # of the last analyzed frame
    report: dict[str, Any] = field(default_factory=INITIAL_REPORT.copy)  # as published
    # The source's latest state and reason. They reach `report` only after the preceding frames.
    latest_transition: dict[str, Any] | None = None
    is_ending: bool = False
    frame_size: tuple[int, int] = (1, 1)  # height and width
    frame_count: int = 0
    fps: float = 0.0
    frame_count_at_tick: int = 0
    last_tick_s: float = field(default_factory=time.monotonic)


class StatusNode(Node):
    """Sends `status` at each state transition, and once a second until the camera has ended.

    It is the executor's `CameraRegistry`. Any thread may call its public methods other than hooks.

    Args:
        schedule_barrier: takes `camera` and `callback`. It runs `callback` once the frames so far
            have been analyzed and, if `camera` is not None, every node's `end` has been called.
        count_dropped_frames: returns how many of a camera's frames the nodes have dropped.
        count_dropped_messages: returns the drops of a camera's other messages, by consumer.

    Attributes:
        running: for each camera that has not ended, whether it is live.
        failure: the error message of the first source that failed.
        on_change: called after a camera has ended or become live.
    """

    topics = (f"{STATE}/", f"{WARNING}/")
    counted_topics: tuple[str, ...] = ("flow/",)  # delivered to `put`, without a queue
    tick_s = 1.0

    def __init__(
        self,
        *,
        schedule_barrier: BarrierScheduler,
        count_dropped_frames: Callable[[str], int],
        count_dropped_messages: Callable[[str], dict[str, int]],
    ) -> None:
        self.running: dict[str, bool] = {}
        self.failure: str | None = None
        self.on_change: Callable[[], object] = lambda: None
        self._schedule_barrier = schedule_barrier
        self._count_dropped_frames = count_dropped_frames
        self._count_dropped_messages = count_dropped_messages
        self._cameras: dict[str, _CameraState] = {}
        self._warnings: dict[str | None, dict[str, str]] = {}  # by camera, then by node
        self._lock = threading.RLock()

    def add_camera(self, name: str, *, live: bool) -> None:
        """Mark camera `name` as running. One that has ended starts again with new counters."""
        with self._lock:
            if name not in self._cameras or self._cameras[name].is_ending:
                position = (name, create_segment_id(), -1, 0.0, time.time())
                header = dict(zip(POSITION_FIELDS, position, strict=True))
                self._cameras[name] = _CameraState(live, header)
            self._cameras[name].live = self.running[name] = live
        self.on_change()

    def finish_camera(
        self, name: str, state: str, reason: str | None, *, immediately: bool = False
    ) -> None:
        """Send the last status of camera `name`: after every node's `end`, or `immediately`."""
        with self._lock:
            if name in self.running:
                camera, transition = self._cameras[name], {"state": state, "reason": reason}
                send = partial(self._send_transition, name, camera, transition, is_last=True)
                if immediately:
                    send()
                elif not camera.is_ending:
                    self._schedule_barrier(name, send)
                camera.is_ending = True

    def put(self, messages: Sequence[Message], *, wait: bool) -> None:
        """Count `flow` messages on their sender's thread, which saves a wake-up for each frame."""
        for message in messages:
            if camera := self._cameras.get(message.camera):
                camera.last_header = message.header
                camera.frame_size = message.frame.size if message.frame else camera.frame_size
                camera.frame_count += 1

    def get_frame_size_and_rate(self, name: str) -> tuple[tuple[int, int], float | None]:
        """Return the (height, width) and mean frame rate of `name`, or (1, 1) and None so far."""
        camera = self._cameras.get(name)
        if camera is None or camera.last_header["time_s"] <= 0:
            return (1, 1), None
        return camera.frame_size, camera.frame_count / camera.last_header["time_s"]

    def handle(self, message: Message) -> None:
        name = message.camera
        with self._lock:
            if message.kind == WARNING:
                self._handle_warning(message.header)
            elif name in self.running:
                if message.live and not self.running[name]:  # a URL turned out to be a live stream
                    self._cameras[name].live = self.running[name] = True
                    self.on_change()
                self._handle_report(name, dict(message.header["report"]))

    def tick(self) -> None:
        with self._lock:
            now_s = time.monotonic()
            for name in self.running:
                camera = self._cameras[name]
                new_frame_count = camera.frame_count - camera.frame_count_at_tick
                camera.fps = new_frame_count / max(now_s - camera.last_tick_s, 1e-3)
                camera.frame_count_at_tick += new_frame_count
                camera.last_tick_s = now_s
            self.send(*map(self._build_status, self.running))

    def _handle_report(self, name: str, report: dict[str, Any]) -> None:
        camera = self._cameras[name]
        transition = {key: report.pop(key, None) for key in ("state", "reason")}
        camera.report.update(report)
        if transition["state"] == "ended":
            self.failure = self.failure or transition["reason"]
            self.finish_camera(name, **transition)
        elif transition != camera.latest_transition and not camera.is_ending:
            camera.latest_transition = transition
            send = partial(self._send_transition, name, camera, transition, is_last=False)
            self._schedule_barrier(None, send)

    def _send_transition(
        self, name: str, camera: _CameraState, transition: dict[str, Any], *, is_last: bool
    ) -> None:
        with self._lock:
            if name in self.running and self._cameras[name] is camera:  # not added again since
                camera.report.update(transition)
                self.send(self._build_status(name))
                if is_last:
                    del self.running[name]
                    self.on_change()

    def _handle_warning(self, header: dict[str, Any]) -> None:
        texts = self._warnings.setdefault(None if header["everywhere"] else header["camera"], {})
        if header["text"]:
            texts[header["node"]] = header["text"]
        else:
            texts.pop(header["node"], None)

    def _build_status(self, name: str) -> Message:
        camera = self._cameras[name]
        state = camera.report["state"]
        warnings = [text for key in (None, name) for text in self._warnings.get(key, {}).values()]
        header = {
            "kind": "status",
            **{key: camera.last_header[key] for key in POSITION_FIELDS},
            **camera.report,
            "fps": round(camera.fps, 2) if state == "online" else 0.0,
            "dropped": camera.report["dropped"] + self._count_dropped_frames(name),
            "dropped_messages": self._count_dropped_messages(name),
            "frames": camera.frame_count,
            "live": camera.live,
            "warnings": warnings,
            "running": len(self.running) - (state == "ended"),
        }
        # Live, so that it never blocks this node: a newer one follows, and the last is critical.
        return Message(header, live=True)
