"""The node that computes optical flow, and starts a new segment at each cut."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import get_args

from flowprofile.nodes.config.settings import CameraSettings, Preset
from flowprofile.nodes.core.message import DECODED, Message
from flowprofile.stream.activity.polygons import rasterize_polygons
from flowprofile.stream.compute import Device, get_device
from flowprofile.stream.flow.optical_flow import OpticalFlow
from flowprofile.stream.frame import Frame, create_segment_id
from flowprofile.stream.motion import Motion

from .base import AnalysisNode
from .warmup import generate_frames, warm_up_luma


class FlowNode(AnalysisNode[OpticalFlow]):
    """Sends a `flow` message for each decoded frame, preceded by a `frame` message on request."""

    topics = (f"{DECODED}/",)
    engine_options = ("flow",)

    def __init__(self) -> None:
        super().__init__()
        self._output_segments: dict[str, str] = {}  # by camera

    @staticmethod
    def warm_up_kernels(device: Device) -> Iterator[object]:
        from flowprofile.stream.video.planes import load_kernels

        load_kernels()  # for a file beside pushed live frames: the decoder has no live source
        yield from warm_up_luma(get_device("cpu"))  # the slow-motion test always runs on the CPU
        for preset in get_args(Preset):
            yield from map(OpticalFlow(preset, device=device).push, islice(generate_frames(), 2))

    def create_engine(self, camera: CameraSettings) -> OpticalFlow:
        return OpticalFlow(camera.flow, device=self.settings.device)

    def configure_camera(self, engine: OpticalFlow, camera: CameraSettings) -> None:
        mask = rasterize_polygons(camera.masks.values()) if camera.masks else None
        engine.ignore(mask, camera.name)

    def release_camera(self, engine: OpticalFlow, camera: str) -> None:
        engine.forget(camera)
        self._output_segments.pop(camera, None)

    def process(self, messages: Sequence[Message]) -> None:
        for engine, group in self.group_by_engine(messages).items():
            frames = [self.receive_frame(message) for message in group]
            motions = engine.push_batch(frames)
            results = []
            for message, frame, motion in zip(group, frames, motions, strict=True):
                result = self._create_flow_message(message, frame, motion)
                if self.settings.publish_frames and self.wanted("frame", message.camera):
                    results.append(result.reply("frame", {"rgb": frame.rgb}))
                results.append(result)
            self.send(*results)

    def _create_flow_message(self, decoded: Message, frame: Frame, motion: Motion) -> Message:
        camera = decoded.camera
        if frame.restart or motion.restart or camera not in self._output_segments:
            self._output_segments[camera] = create_segment_id()
        frame = frame.replace(segment=self._output_segments[camera])
        header = decoded.header | {
            "kind": "flow",
            "segment": frame.segment,
            "energy": motion.energy,
            "moving": motion.moving,
        }
        field = motion.field if self.settings.publish_fields else None
        arrays = None if field is None else {"field": field}
        return Message(header, arrays, live=decoded.live, frame=frame, motion=motion)
