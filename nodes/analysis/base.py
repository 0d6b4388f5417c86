"""The base class of the flow, fpi and mkr nodes."""

import time
from collections.abc import Hashable, Iterator, Sequence

from flowprofile.nodes.config.settings import CameraSettings, Settings
from flowprofile.nodes.core.message import Message
from flowprofile.nodes.node import Node
from flowprofile.stream.compute import Device, get_device
from flowprofile.stream.frame import Frame
from flowprofile.stream.motion import Motion

from .warmup import run_warm_up

POOLING_OPTIONS = ("window", "stride", "method", "r")  # changing one of these restarts the strides
MAX_PARTIAL_RESULT_AGE_S = 0.7  # of a live camera's last frame, when its partial stride is flushed


class AnalysisNode[Engine](Node):
    """Runs an engine, an object of the stream layer, on batches of frames from many cameras.

    Cameras with equal values for `engine_options` share one engine, and so its batches.

    Attributes:
        engine_options: the names of the camera settings that `create_engine` reads.
    """

    engine_options: tuple[str, ...]
    max_wait_s = 0.25  # with the waits before and after it, a summary is under a second old
    batch_s = 0.05
    beside_flow = True
    has_warm_up = True

    def __init__(self) -> None:
        self._engine_keys: dict[str, Hashable] = {}  # by camera
        self._engines: dict[Hashable, Engine] = {}
        self._input_segments: dict[str, str | None] = {}  # of each camera's latest frame

    @staticmethod
    def warm_up_kernels(device: Device) -> Iterator[object]:
        """Launch every kernel that an engine can use, and yield between steps."""
        raise NotImplementedError

    def create_engine(self, camera: CameraSettings) -> Engine:
        raise NotImplementedError

    def configure_camera(self, engine: Engine, camera: CameraSettings) -> None:
        """Apply one camera's own settings. Called before its first frame, and on each reload."""

    def release_camera(self, engine: Engine, camera: str) -> None:
        """Send the camera's pending results, and free its state."""
        raise NotImplementedError

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        if settings.may_have_live_camera:
            run_warm_up(self, self.warm_up_kernels, get_device(settings.device))
        for camera, key in list(self._engine_keys.items()):
            if key != self._get_engine_key(settings.get_camera(camera)):
                self.end(camera)
            else:
                self.configure_camera(self._engines[key], settings.get_camera(camera))

    def end(self, camera: str) -> None:
        if (key := self._engine_keys.pop(camera, None)) is not None:
            self.release_camera(self._engines[key], camera)
            self._input_segments.pop(camera, None)
            if key not in self._engine_keys.values():
                del self._engines[key]

    def get_engine(self, camera: str) -> Engine:
        """Return the camera's engine, which is created on first use."""
        if camera not in self._engine_keys:
            settings = self.settings.get_camera(camera)
            key = self._get_engine_key(settings)
            if key not in self._engines:
                self._engines[key] = self.create_engine(settings)
            self._engine_keys[camera] = key
            self.configure_camera(self._engines[key], settings)
        return self._engines[self._engine_keys[camera]]

    def group_by_engine(self, messages: Sequence[Message]) -> dict[Engine, list[Message]]:
        """Partition `messages` by their camera's engine, preserving their order."""
        groups: dict[Engine, list[Message]] = {}
        for message in messages:
            groups.setdefault(self.get_engine(message.camera), []).append(message)
        return groups

    def receive_frame(self, message: Message) -> Frame:
        """Return the message's frame, with `restart` set if it begins a segment for this node.

        Call once per message, in order. The frame that had the flag may have been dropped.
        """
        frame = message.frame
        assert frame
        previous_segment = self._input_segments.get(message.camera, frame.segment)
        self._input_segments[message.camera] = frame.segment
        return frame.mark_restart(previous_segment)

    def _get_engine_key(self, camera: CameraSettings) -> Hashable:
        return tuple(getattr(camera, name) for name in self.engine_options)


def get_motion(message: Message) -> Motion:
    assert message.motion
    return message.motion


def is_recent(message: Message) -> bool:
    """Return whether a partial stride that ends at `message` is still worth publishing."""
    return not message.live or time.time() - message.header["wall_s"] < MAX_PARTIAL_RESULT_AGE_S
