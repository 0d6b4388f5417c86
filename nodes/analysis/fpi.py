"""The node that pools each window of frames into a flow profile image (FPI)."""

from collections.abc import Iterator, Sequence

from flowprofile.nodes.config.settings import CameraSettings
from flowprofile.nodes.core.message import Message, make_read_only
from flowprofile.stream.compute import Device
from flowprofile.stream.pooling.buffers import launch_pooling_kernels
from flowprofile.stream.pooling.sliding import SlidingPool
from flowprofile.stream.pooling.summary import Summary

from .base import POOLING_OPTIONS, AnalysisNode, get_motion, is_recent


class FpiNode(AnalysisNode[SlidingPool]):
    """Sends an `fpi` message for each stride, and for the partial stride that ends a segment."""

    topics = ("flow/", "status/")
    engine_options = POOLING_OPTIONS

    def __init__(self) -> None:
        super().__init__()
        self._last_pooled: dict[str, Message] = {}  # by camera

    @staticmethod
    def warm_up_kernels(device: Device) -> Iterator[object]:
        return launch_pooling_kernels(device)

    def create_engine(self, camera: CameraSettings) -> SlidingPool:
        return SlidingPool(
            camera.window,
            camera.stride,
            method=camera.method,
            r=camera.r,
            device=self.settings.device,
        )

    def release_camera(self, engine: SlidingPool, camera: str) -> None:
        self._flush_camera(engine, camera)
        engine.forget(camera)

    def process(self, messages: Sequence[Message]) -> None:
        pending: list[Message] = []
        segments: dict[str, str] = {}
        for message in messages:
            camera, header = message.camera, message.header
            if message.kind == "status":
                if header["state"] == "offline":
                    self._pool_pending(pending)
                    self.end(camera)
                continue
            if camera not in segments:
                segments[camera] = self._last_pooled.get(camera, message).header["segment"]
            if segments[camera] != header["segment"]:
                segments[camera] = header["segment"]
                self._pool_pending(pending)
                self._flush_camera(self.get_engine(camera), camera)
            pending.append(message)
        self._pool_pending(pending)

    def _pool_pending(self, pending: list[Message]) -> None:
        """Pool the frames of `pending`, within which no segment ends, and clear the list."""
        for engine, group in self.group_by_engine(pending).items():
            frames, motions = [*map(self.receive_frame, group)], [*map(get_motion, group)]
            results = []
            for message, summary in zip(group, engine.push_batch(frames, motions), strict=True):
                previous = self._last_pooled.get(message.camera)
                self._last_pooled[message.camera] = message
                if summary and summary.last == message.header["last"]:
                    results.append((message, summary))
                elif summary and previous and is_recent(previous):  # its stride ended in a gap
                    results.append((previous, summary))
            self._send_summaries(results)
        pending.clear()

    def _flush_camera(self, engine: SlidingPool, camera: str) -> None:
        last_pooled = self._last_pooled.pop(camera, None)
        if last_pooled and (summary := engine.flush(camera)) and is_recent(last_pooled):
            self._send_summaries([(last_pooled, summary)])

    def _send_summaries(self, results: list[tuple[Message, Summary]]) -> None:
        """Send each summary as a reply to the message of its last frame."""
        self.send(
            *(
                _create_fpi_message(message, summary)
                for message, summary in results
                if self.wanted("fpi", message.camera)
            )
        )


def _create_fpi_message(message: Message, summary: Summary) -> Message:
    arrays = {
        "image": make_read_only(summary.image),
        "profile": summary.profile,
        "indices": summary.indices,
    }
    return message.reply(
        "fpi",
        arrays,
        first=int(summary.first),
        top=[int(index) for index in summary.top],
        method=summary.method,
        still=bool(summary.still),
    )
