"""The node that detects activity, rhythm and stall events."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flowprofile.nodes.config.settings import CameraSettings, Settings
from flowprofile.nodes.core.message import MEASURED, UNLABELLED, Message, make_read_only
from flowprofile.nodes.node import Node
from flowprofile.stream.activity.detector import ActivityDetector
from flowprofile.stream.activity.event import CycleState, EndReason, Event
from flowprofile.stream.activity.event_image import EventImageAccumulator
from flowprofile.stream.activity.machine import MachineEventDetector
from flowprofile.stream.compute import Device, get_device

from .warmup import generate_frames, run_warm_up, warm_up_luma

REPORT_INTERVAL_S = 1.0  # of stream time, between `activity` messages
# The camera settings whose change ends the camera's open events.
EVENT_OPTIONS = ("events", "zones", "masks", "rhythm_zone", "stall_after")
# Replaces an image that was lost with its process. It is the gray of a window without motion.
PLACEHOLDER_IMAGE = make_read_only(np.full((90, 160, 3), 128, np.uint8))


class EventsNode(Node):
    """Sends `event` and `activity` messages. A reload ends the events of the cameras it changes.

    `saved` maps each open event's id to its start header and the position of the newest frame, so
    that a restarted process can end the event.
    """

    topics = (f"{MEASURED}/", "status/")
    beside_flow = True
    has_warm_up = True

    def __init__(self) -> None:
        self._trackers: dict[str, CameraEventTracker] = {}

    def configure(self, settings: Settings) -> None:
        if settings.may_have_live_camera:
            run_warm_up(self, _warm_up_kernels, get_device("cpu"))
        self._settings = settings
        for camera, tracker in list(self._trackers.items()):
            old, new = tracker.settings, settings.get_camera(camera)
            if any(getattr(new, name) != getattr(old, name) for name in EVENT_OPTIONS):
                self.end(camera)
            else:
                self._send_results(tracker.set_rhythm_enabled(new.rhythm))

    def open(self) -> None:
        self._send_results(
            [
                create_orphaned_event_end(Message(start_header, live=True), position, "offline")
                for start_header, position in self.saved.values()
            ]
        )

    def process(self, messages: Sequence[Message]) -> None:
        results = []
        for message in messages:
            camera, tracker = message.camera, self._trackers.get(message.camera)
            if message.kind == MEASURED:
                if tracker is None:
                    tracker = CameraEventTracker(self._settings.get_camera(camera))
                    self._trackers[camera] = tracker
                if tracker.settings.events:
                    results += tracker.process_message(message)
            elif tracker and message.header["state"] == "offline":
                results += tracker.end_events("offline")
        self._send_results(results)

    def end(self, camera: str) -> None:
        if tracker := self._trackers.pop(camera, None):
            self._send_results(tracker.end_events("shutdown"))

    def _send_results(self, messages: list[Message]) -> None:
        """Send `messages`. If there is a labelling node, events are routed through it."""
        for message in messages:
            self._update_saved_events(message)
        if messages and self.context and f"{UNLABELLED}/" in self.context.get_subscribed_topics():
            messages = [
                Message(message.header | {"kind": UNLABELLED}, message.arrays, live=message.live)
                if message.kind == "event"
                else message
                for message in messages
            ]
        self.send(*messages)

    def _update_saved_events(self, message: Message) -> None:
        header, position = message.header, message.position
        if message.kind == "activity":
            for start_header, newest_position in self.saved.values():
                if start_header["camera"] == message.camera:
                    newest_position.update(position)
        elif header["state"] == "start":
            self.saved[header["id"]] = header, position
        else:
            self.saved.pop(header["id"], None)


class CameraEventTracker:
    """Runs one camera's event detectors, and converts their results to messages."""

    def __init__(self, settings: CameraSettings) -> None:
        self.settings = settings
        self._activity = ActivityDetector(settings.zones, settings.masks)
        stall_after_s = float(settings.stall_after or 0)
        self._machine = MachineEventDetector(settings.rhythm_zone, stall_after_s=stall_after_s)
        self._last_message: Message | None = None
        self._ended_segment: str | None = None
        self._peak_levels = dict.fromkeys(settings.zone_names, 0.0)  # since the last report
        self._active_zones: set[str] = set()
        self._next_report_s = -math.inf
        self._is_rhythm_enabled = settings.rhythm
        self._is_rhythm_observed = True  # in every frame since the last report

    def process_message(self, message: Message) -> list[Message]:
        """Process a `MEASURED` message. Return its events, and an `activity` report if due."""
        header, frame, motion = message.header, message.frame, message.motion
        assert frame and motion
        if header["segment"] == self._ended_segment:
            return []  # a node in another process can deliver frames after the offline status
        previous, self._last_message = self._last_message, message
        if previous and previous.frame:
            frame = frame.mark_restart(previous.frame.segment)
        rhythm_event = self._machine.rhythm_event
        rhythm_zone = rhythm_event.zone if rhythm_event else None
        events = self._activity.push(frame, motion, rhythm_zone=rhythm_zone)
        if self._is_rhythm_enabled:
            events += self._machine.push(frame, motion, _get_cycle_state(message))
            self._is_rhythm_observed &= self._machine.is_observed
        if self._active_zones or events:
            for zone, level in self._activity.levels.items():
                self._peak_levels[zone] = max(self._peak_levels[zone], level)
        if events or header["time_s"] >= self._next_report_s:
            return self._create_messages(message, events)
        return []

    def set_rhythm_enabled(self, enabled: bool) -> list[Message]:
        """Apply the setting `rhythm`. Disabling it ends a rhythm event, and no activity event."""
        self._is_rhythm_enabled = enabled
        events = [] if enabled else self._machine.finish("shutdown")
        if events and self._last_message:
            return self._create_messages(self._last_message, events)
        return []

    def end_events(self, reason: EndReason) -> list[Message]:
        """Return the ends of the open events, and a final `activity` report with `reason`."""
        last_message, self._last_message = self._last_message, None
        if last_message is None:
            return []
        self._ended_segment = last_message.header["segment"]
        self._peak_levels = dict.fromkeys(self._peak_levels, 0.0)
        events = self._activity.finish(reason) + self._machine.finish(reason)
        return self._create_messages(last_message, events, reason)

    def _create_messages(
        self, message: Message, events: list[Event], reason: EndReason | None = None
    ) -> list[Message]:
        """Return `events` and an `activity` report as replies, and start a new report interval."""
        for event in events:
            if event.type == "activity" and event.end:
                self._active_zones.discard(event.zone)
            elif event.type == "activity":
                self._active_zones.add(event.zone)
        cycle_state = _get_cycle_state(message)
        report = message.reply(
            "activity",
            zones={
                zone: {"level": round(level, 5), "active": zone in self._active_zones}
                for zone, level in self._peak_levels.items()
            },
            rhythm=bool(self._machine.rhythm_event),
            rhythm_observed=self._is_rhythm_enabled and self._is_rhythm_observed,
            stalled=bool(self._machine.stall_event),
            period_s=cycle_state.period_s,
            cycles=cycle_state.cycles,
            reason=reason,
        )
        self._peak_levels = dict.fromkeys(self._peak_levels, 0.0)
        self._is_rhythm_observed = True
        interval_index = message.header["time_s"] // REPORT_INTERVAL_S
        self._next_report_s = (interval_index + 1) * REPORT_INTERVAL_S
        return [*(_create_event_message(message, event) for event in events), report]


def create_orphaned_event_end(
    start: Message, position: Mapping[str, Any], reason: str, **fields: Any
) -> Message:
    """Create the end message of an event whose process has died.

    Args:
        start: the event's start message.
        position: the position fields of the last known frame, at which the event ends.
        fields: header values that replace the empty defaults.
    """
    header = {**start.header, **position}
    header |= {"state": "end", "reason": reason, "final": position["last"]}
    header |= {"end_s": position["time_s"], "end_wall_s": position["wall_s"]}
    header |= {"top": [], "strength": 0.0, "cycles": None, "label": None, "score": None}
    return Message(header | fields, {"image": PLACEHOLDER_IMAGE}, live=start.live)


def _get_cycle_state(message: Message) -> CycleState:
    return CycleState(**message.header["cycle_state"])


def _create_event_message(message: Message, event: Event) -> Message:
    start, end = event.start, event.end
    fields = {
        **{name: getattr(event, name) for name in ("type", "state", "id", "zone", "period_s")},
        "first": start.index,
        "start_s": start.time_s,
        "start_wall_s": start.wall_s,
        "end_s": end and end.time_s,
        "end_wall_s": end and end.wall_s,
    }
    if end is None:
        return message.reply("event", **fields)
    assert event.image is not None
    return message.reply(
        "event",
        {"image": make_read_only(event.image)},
        **fields,
        reason=event.reason,
        final=end.index,
        top=list(event.top),
        strength=event.strength,
        cycles=event.cycles,
        label=None,
        score=None,
    )


def _warm_up_kernels(device: Device) -> Iterator[object]:
    yield from warm_up_luma(device)
    accumulator = EventImageAccumulator()
    accumulator.add_frame(next(generate_frames()).rgb, 0, 0)
    yield accumulator.compute_image()
