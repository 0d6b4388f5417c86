"""The coordinator's copy of a camera's state, which survives the loss of its worker."""

import time
from collections import Counter
from typing import Any

from flowprofile.nodes.analysis.events import create_orphaned_event_end
from flowprofile.nodes.analysis.labelling import LabelVoter
from flowprofile.nodes.core.message import POSITION_FIELDS, Message
from flowprofile.stream.frame import create_segment_id

from .protocol import ResumePoint

CUMULATIVE_FIELDS = ("frames", "dropped", "reconnects")  # of `status`; summed over all workers
RECENT_LABEL_COUNT = 32  # small, because a coordinator can have thousands of cameras


class CameraCheckpoint:
    """Is updated with each of a camera's messages.

    Attributes:
        position: the header fields that identify the newest frame so far.
        status_fields: the fields of the camera's `status` that come from its worker.
        dropped_messages: the sum of that `status` field over all of its workers.
        frame_size: (height, width).
    """

    def __init__(self, camera: str) -> None:
        initial_values = (camera, create_segment_id(), -1, 0.0, time.time())
        self.position: dict[str, Any] = dict(zip(POSITION_FIELDS, initial_values, strict=True))
        self.status_fields: dict[str, Any] = dict.fromkeys(CUMULATIVE_FIELDS, 0)
        self.status_fields |= {"fps": 0.0, "warnings": [], "worker": None, "worker_cpu_s": None}
        self.dropped_messages: Counter[str] = Counter()
        self.frame_size = 1, 1
        self._previous_drops: Counter[str] = Counter()  # of the workers before the current one
        self._previous_totals = dict.fromkeys(CUMULATIVE_FIELDS, 0)
        self._cycle_count = 0.0
        self._open_events: dict[str, Message] = {}  # the start messages, by id
        self._labels = LabelVoter(RECENT_LABEL_COUNT)
        self._newest_messages: dict[str, Message] = {}  # by kind: `activity` and `label`

    @property
    def resume_point(self) -> ResumePoint:
        return ResumePoint(self.position["last"], self.position["time_s"], self._cycle_count)

    def record_message(self, message: Message) -> None:
        header, kind = message.header, message.kind
        if header["last"] > self.position["last"]:
            self.position = message.position
        if kind in ("mkr", "activity"):
            self._cycle_count = max(self._cycle_count, header["cycles"])
        if kind in ("activity", "label"):
            self._newest_messages[kind] = message
        if kind == "label":
            self._labels.add_label(header["time_s"], header["label"], header["score"])
        elif kind == "event" and header["state"] == "start":
            self._open_events[header["id"]] = message
            self._labels.open_event(header["id"], header["start_s"])
        elif kind == "event" and header["id"] in self._open_events:
            del self._open_events[header["id"]]
            self._labels.close_event(header["id"], header["time_s"])
        elif kind == "status":
            self.frame_size = tuple(header["size"]) if header["frames"] else self.frame_size
            self.dropped_messages = self._previous_drops + Counter(header.get("dropped_messages"))
            totals = {key: self._previous_totals[key] + header[key] for key in CUMULATIVE_FIELDS}
            current = {key: header[key] for key in ("fps", "warnings")}
            self.status_fields = self.status_fields | totals | current  # another thread reads it

    def build_termination_messages(self, reason: str) -> list[Message]:
        """Return what the worker would have sent in a clean stop, and prepare for the next worker.

        These are the ends of the open events, an idle `activity` and a cleared `label`.

        Args:
            reason: "offline" or "shutdown".
        """
        self._previous_totals = {key: self.status_fields[key] for key in CUMULATIVE_FIELDS}
        self._previous_drops = self.dropped_messages
        if reason == "offline":
            no_worker: dict[str, Any] = {"warnings": [], "worker": None, "worker_cpu_s": None}
            self.status_fields = self.status_fields | no_worker
        starts, self._open_events = self._open_events.values(), {}
        newest, self._newest_messages = self._newest_messages, {}
        messages = [self._build_event_end(start, reason) for start in starts]
        if starts and (activity := newest.get("activity")):
            zones = {zone: {"level": 0.0, "active": False} for zone in activity.header["zones"]}
            idle = {"rhythm": False, "stalled": False, "period_s": None, "reason": reason}
            messages.append(
                self._copy_message(activity, zones=zones, cycles=self._cycle_count, **idle)
            )
        if (label := newest.get("label")) and label.header["label"] is not None:
            label_reason = "offline" if reason == "offline" else "ended"
            messages.append(self._copy_message(label, label=None, score=None, reason=label_reason))
        return messages

    def _build_event_end(self, start: Message, reason: str) -> Message:
        label, score = self._labels.close_event(start.header["id"], self.position["time_s"])
        return create_orphaned_event_end(start, self.position, reason, label=label, score=score)

    def _copy_message(self, message: Message, **changes: Any) -> Message:
        """Return `message`'s header at the current `position`, with `changes`."""
        return Message(message.header | self.position | changes, live=message.live)
