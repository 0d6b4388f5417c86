"""The entry point of a camera's frames into the pipeline, whether decoded or pushed."""

import math
import time
from collections.abc import Callable
from typing import Any

from flowprofile.nodes.config.settings import CameraSettings
from flowprofile.nodes.core.message import DECODED, STATE, Message
from flowprofile.stream.compute import Device
from flowprofile.stream.frame import Frame, create_segment_id
from flowprofile.stream.imaging.geometry import resize_to_width
from flowprofile.stream.timing import RateLimiter

# Frames of files that the decoder sends to the flow node at once. Each thread switch refills the
# CPU cache, but a batch that the flow node cannot take in one iteration blocks the decoder.
FILE_BATCH_SIZE = 32
SOURCE_OPTION_NAMES = (
    *("source", "width", "max_fps", "realtime", "loop", "rtsp_transport", "hwaccel"),
    *("password_env", "password_file", "ca_file"),
)


def get_batch_size(device: Device) -> int:
    """Return the total number of frames that files send to the flow node at once."""
    return max(FILE_BATCH_SIZE, device.max_batch)


def get_source_options(camera: CameraSettings) -> list[Any]:
    """Return the values of the settings that can change only by reopening the source."""
    return [getattr(camera, name) for name in SOURCE_OPTION_NAMES]


class FrameSequencer:
    """Wraps frames in messages with a segment id, an increasing index and a non-decreasing time.

    A segment is a run of frames with no discontinuity. A new one starts at a frame that has
    `restart` or whose index does not increase. An index or time that goes back, as after reopening
    the source, is shifted forward, and so are those of all later frames.

    Messages are buffered until the next `flush` or `report_state`.

    Args:
        send: receives the buffered messages as positional arguments, like `Node.send`.
        position: [index, time_s] of the camera's last frame, or [] before the first. It is
            updated in place, so a sequencer that is given the same list continues the sequence.
        live: marks the messages as droppable. See `Message.live`.
    """

    def __init__(
        self, camera: str, send: Callable[..., None], position: list[Any], *, live: bool
    ) -> None:
        self._camera = camera
        self._send = send
        self._position = position
        self.live = live
        self._pending: list[Message] = []
        self._segment = create_segment_id()
        self._index_offset = 0
        self._time_offset_s = 0.0

    def add_frame(self, frame: Frame, time_s: float | None = None) -> None:
        """Buffer `frame`. `time_s` overrides its time; a `frame.time_s` of None stays None."""
        previous_index, previous_s = self._position or (-1, -math.inf)
        index = previous_index + 1 if frame.index is None else frame.index + self._index_offset
        time_s = (frame.time_s if time_s is None else time_s) or 0.0
        time_s += self._time_offset_s
        if frame.restart or index <= previous_index:
            self._segment = create_segment_id()
        if index <= previous_index:
            self._index_offset += previous_index + 1 - index
            index = previous_index + 1
        if time_s < previous_s:
            self._time_offset_s += previous_s - time_s
            time_s = previous_s
        self._position[:] = index, time_s
        wall_s = frame.wall_s or time.time()
        frame = frame.replace(
            camera=self._camera,
            segment=self._segment,
            index=index,
            time_s=None if frame.time_s is None else time_s,
            wall_s=wall_s,
        )
        header = self._build_header(DECODED, last=index, time_s=time_s, wall_s=wall_s)
        self._pending.append(Message(header, live=self.live, frame=frame))

    def report_state(self, state: str, **fields: Any) -> None:
        """Send the source's state to the status node, after the buffered frames."""
        header = self._build_header(STATE, last=-1, time_s=0.0, wall_s=time.time())
        header["report"] = {"state": state, **fields}
        self._pending.append(Message(header, live=self.live))
        self.flush()

    def flush(self) -> None:
        messages, self._pending = self._pending, []
        if messages:
            self._send(*messages)

    def _build_header(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {"kind": kind, "camera": self._camera, "segment": self._segment, **fields}


class PushSource:
    """One camera's frames from `Pipeline.push`, limited to `width` and `max_fps` as if decoded.

    Attributes:
        settings: may be replaced between frames.
    """

    def __init__(self, settings: CameraSettings, send: Callable[..., None]) -> None:
        self.settings = settings
        self._sequencer = FrameSequencer(settings.name, send, [], live=settings.live)
        self._rate_limiter = RateLimiter(settings.max_fps)
        self._start_s = time.monotonic()
        self._next_index = 0
        self._sequencer.report_state("online")

    def push_frame(self, frame: Frame) -> None:
        """Send `frame`, unless `max_fps` drops it. Without `time_s`, its arrival time is used."""
        index = self._next_index if frame.index is None else int(frame.index)
        self._next_index = index + 1
        time_s = time.monotonic() - self._start_s if frame.time_s is None else frame.time_s
        if frame.time_s is None and self.settings.live:
            frame = frame.replace(time_s=time_s)
        if self._rate_limiter.max_fps != self.settings.max_fps:
            self._rate_limiter = RateLimiter(self.settings.max_fps)
        if self._rate_limiter.accept_frame(time_s, restart=frame.restart):
            downscaled = _limit_width(frame, self.settings.width)
            self._sequencer.add_frame(
                downscaled.replace(index=index, restart=frame.restart, damaged=frame.damaged),
                time_s,
            )
            self._sequencer.flush()


def _limit_width(frame: Frame, width: int) -> Frame:
    if frame.size[1] <= width:
        return frame
    return Frame(resize_to_width(frame.rgb, width), frame.time_s, wall_s=frame.wall_s, adopt=True)
