"""The node that embeds each window of frames with MKR, and counts its cycles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from flowprofile.nodes.config.settings import CameraSettings, Settings
from flowprofile.nodes.core.message import MEASURED, Message, make_read_only
from flowprofile.stream.activity.event import CycleState
from flowprofile.stream.activity.polygons import FULL_FRAME_POLYGON, rasterize_polygons
from flowprofile.stream.compute import Device
from flowprofile.stream.mkr.online import MKRState, OnlineMKR
from flowprofile.stream.timing import StrideCounter

from .base import POOLING_OPTIONS, AnalysisNode, get_motion, is_recent
from .warmup import generate_frames, warm_up_luma

# The attributes of `MKRState` that are copied to the header of an `mkr` message.
STATE_FIELDS = (
    "first",
    "xi_t",
    "period_s",
    "period_frames",
    "phase",
    "confidence",
    "novelty",
    "reason",
)


@dataclass
class _StrideState:
    """The strides of one camera's segment. They match those of the fpi node.

    Attributes:
        unpublished: the latest frame and its state, if that frame did not end a stride.
    """

    segment: str | None
    settings: CameraSettings
    counter: StrideCounter
    unpublished: tuple[Message, MKRState] | None = None


class MkrNode(AnalysisNode[OnlineMKR | None]):
    """Sends an `mkr` message for each stride, and each frame's `CycleState` to the events node.

    `saved` holds each camera's cycle count, so that the total survives a reload or a restart. A
    camera with `rhythm = false` has no engine: its frames are only forwarded to the events node.
    """

    topics = ("flow/",)
    engine_options = ("mkr_window", "rhythm")

    def __init__(self) -> None:
        super().__init__()
        self._strides: dict[str, _StrideState] = {}
        self._cycle_offsets: dict[str, float] = {}  # counted before the camera's current engine
        self._cameras_with_events: set[str] = set()
        self._outbox: list[Message] = []  # sent together, since each send wakes a thread

    @staticmethod
    def warm_up_kernels(device: Device) -> Iterator[object]:
        yield from warm_up_luma(device)
        for state in map(OnlineMKR(device=device).push, generate_frames()):
            yield state and state.embedding  # computed on first access

    def create_engine(self, camera: CameraSettings) -> OnlineMKR | None:
        return OnlineMKR(camera.mkr_window, device=self.settings.device) if camera.rhythm else None

    def configure_camera(self, engine: OnlineMKR | None, camera: CameraSettings) -> None:
        if engine:
            mask = _create_rhythm_mask(camera)
            engine.confine(camera.name, mask, count_crossings=bool(camera.rhythm_zone))
        if camera.events:
            self._cameras_with_events.add(camera.name)
        else:
            self._cameras_with_events.discard(camera.name)

    def release_camera(self, engine: OnlineMKR | None, camera: str) -> None:
        self._flush_camera(camera)
        if engine:
            engine.forget(camera)
        self._cycle_offsets.pop(camera, None)
        self._cameras_with_events.discard(camera)

    def configure(self, settings: Settings) -> None:
        super().configure(settings)
        for camera, strides in list(self._strides.items()):
            old, new = strides.settings, settings.get_camera(camera)
            if any(getattr(new, name) != getattr(old, name) for name in POOLING_OPTIONS):
                self._flush_camera(camera)

    def process(self, messages: Sequence[Message]) -> None:
        for engine, group in self.group_by_engine(messages).items():
            if engine is None:
                for message in group:
                    self._queue_cycle_state(message, None, changed=False)
            else:
                self._measure_group(engine, group)
            self._send_outbox()

    def _measure_group(self, engine: OnlineMKR, group: list[Message]) -> None:
        frames = [*map(self.receive_frame, group)]
        measurements = engine.measure_batch(frames, [*map(get_motion, group)])
        for message, frame, (state, changed) in zip(group, frames, measurements, strict=True):
            strides = self._get_strides(message.camera, frame.segment)
            strides.unpublished = None
            ends_stride = strides.counter.count_frame(frame.time_s)
            if state and ends_stride:
                self._queue_mkr_message(message, state)
            elif state:
                strides.unpublished = message, state
            self._queue_cycle_state(message, state, changed=changed)

    def _queue_cycle_state(
        self, message: Message, state: MKRState | None, *, changed: bool
    ) -> None:
        """Forward the frame to the events node, without computing an embedding."""
        if message.camera not in self._cameras_with_events:
            return
        cycle_state = CycleState(
            cycles=self._update_cycle_total(message.camera, state),
            period_frames=state.period_frames if state else None,
            period_s=state.period_s if state else None,
            reason=state.reason if state else None,
            changed=changed,
        )
        # A dict, since the header is JSON between processes.
        header = message.header | {"kind": MEASURED, "cycle_state": cycle_state._asdict()}
        self._outbox.append(
            Message(header, live=message.live, frame=message.frame, motion=message.motion)
        )

    def _queue_mkr_message(self, message: Message, state: MKRState) -> None:
        cycles = self._update_cycle_total(message.camera, state)
        if self.wanted("mkr", message.camera):
            fields = {name: getattr(state, name) for name in STATE_FIELDS}
            arrays = {"embedding": make_read_only(state.embedding)}
            self._outbox.append(message.reply("mkr", arrays, cycles=cycles, **fields))

    def _update_cycle_total(self, camera: str, state: MKRState | None) -> float:
        """Return the camera's cycle count, including that of its earlier engines."""
        offset = self._cycle_offsets.setdefault(camera, self.saved.get(camera, 0))
        if state:
            self.saved[camera] = offset + state.cycles
        return self.saved.get(camera, 0.0)

    def _get_strides(self, camera: str, segment: str | None) -> _StrideState:
        """Return the stride state of `segment`, after flushing that of a previous segment."""
        strides = self._strides.get(camera)
        if strides is None or strides.segment != segment:
            self._flush_camera(camera)
            settings = self.settings.get_camera(camera)
            strides = _StrideState(segment, settings, StrideCounter(settings.stride))
            self._strides[camera] = strides
        return strides

    def _flush_camera(self, camera: str) -> None:
        strides = self._strides.pop(camera, None)
        if strides and strides.unpublished and is_recent(strides.unpublished[0]):
            self._queue_mkr_message(*strides.unpublished)
            self._send_outbox()

    def _send_outbox(self) -> None:
        messages, self._outbox = self._outbox, []
        self.send(*messages)


def _create_rhythm_mask(camera: CameraSettings) -> NDArray[np.bool_] | None:
    """Return the rhythm zone minus the camera's masks, or None for the full frame."""
    if not (camera.rhythm_zone or camera.masks):
        return None
    zone = camera.zones[camera.rhythm_zone] if camera.rhythm_zone else FULL_FRAME_POLYGON
    return rasterize_polygons([zone]) & ~rasterize_polygons(camera.masks.values())
