"""The node that runs a capture thread for each source."""

import logging
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from flowprofile.nodes.config.settings import CameraSettings, Settings
from flowprofile.nodes.core.errors import wrap_node_error
from flowprofile.nodes.node import Node
from flowprofile.stream.batching import get_luma_batch
from flowprofile.stream.compute import get_device
from flowprofile.stream.compute.cpu import count_usable_cores
from flowprofile.stream.features.thumbnails import uses_half_resolution
from flowprofile.stream.frame import Frame
from flowprofile.stream.video.planes import load_kernels

from .camera import CameraStatus, CaptureThread
from .sequencer import FrameSequencer, get_batch_size, get_source_options

log = logging.getLogger(__name__)

JOIN_TIMEOUT_S = 0.2  # a thread in a blocked read exits later, at its own timeout
MAX_OPEN_FILES = 16  # further files wait, and use no memory meanwhile
MIN_BATCH_SIZE = 8  # frames, however many files are being decoded
BATCH_SIZE_WITH_LIVE = 2  # frames in a file's batch, if live frames can queue behind it
DAMAGE_WARNING_S = 60.0  # how long a warning stays in `status` after the latest damage


class DecoderNode(Node):
    """Decodes every source. A reload reopens only cameras that are offline or have new options.

    `saved[camera]` has these keys:
        position: the `FrameSequencer` position, [index, time_s].
        source_options: the result of `get_source_options`.
        ended: whether the source has been read to its end with those options.
    """

    required_settings = ("sources",)

    def __init__(self) -> None:
        self._cameras: dict[str, CaptureThread] = {}
        self._open_file_slots: threading.Semaphore | None = None
        self._damage: dict[str, tuple[int, float]] = {}  # count and warning expiry, by camera
        self._executor: ThreadPoolExecutor | None = None

    def configure(self, settings: Settings) -> None:
        self._device = get_device(settings.device)
        # A frame's cached luma does not cross processes, and a GPU computes it in batches.
        is_single_process = not (settings.processes or settings.nodes)
        self._precomputes_luma = self._device.name == "cpu" and is_single_process
        self._open_file_slots = self._open_file_slots or threading.Semaphore(MAX_OPEN_FILES)
        # Files share the cores that the flow node does not use, so few decoded frames are queued.
        thread_count = max(1, count_usable_cores() - 1)
        self._executor = self._executor or ThreadPoolExecutor(thread_count, "read files")
        requested = {camera.name: camera for camera in settings.sources}
        if settings.may_have_live_camera:
            load_kernels()

        def has_changed(name: str) -> bool:
            camera = requested.get(name)
            return (
                camera is None or get_source_options(camera) != self.saved[name]["source_options"]
            )

        # An offline camera is reopened too, since its password may have been corrected.
        self._stop_cameras(
            [
                name
                for name, capture in self._cameras.items()
                if has_changed(name) or capture.status.state == "offline"
            ]
        )
        concurrent_count = min(thread_count, len(requested) or 1)
        batch_size = max(get_batch_size(self._device) // concurrent_count, MIN_BATCH_SIZE)
        self._batch_size = BATCH_SIZE_WITH_LIVE if settings.live_cameras else batch_size
        for capture in self._cameras.values():
            self._set_batch_size(capture)
        for name, saved in self.saved.items():
            if has_changed(name):
                saved["ended"] = False
        for name, camera in requested.items():
            saved = self.saved.setdefault(name, {"position": [], "ended": False})
            saved["source_options"] = get_source_options(camera)
            if name not in self._cameras and not saved["ended"]:
                self._start_camera(camera)

    def close(self) -> None:
        self._stop_cameras(list(self._cameras))
        if executor := self._executor:
            executor.shutdown(wait=False, cancel_futures=True)
            self._executor = None

    def _start_camera(self, settings: CameraSettings) -> None:
        name = settings.name
        source = settings.create_source()
        sequencer = FrameSequencer(
            name, self.send, self.saved[name]["position"], live=settings.live
        )
        capture = self._cameras[name] = CaptureThread(
            name,
            source,
            on_frame=partial(self._handle_frame, sequencer),
            on_batch=sequencer.flush,
            on_status=partial(self._handle_status, name, sequencer),
            width=settings.width,
            max_fps=settings.max_fps,
            realtime=settings.realtime,
            loop=settings.loop,
            transport=settings.rtsp_transport,
            hwaccel=settings.hwaccel,
            device=self._device,
            open_file_slots=None if settings.live or settings.loop else self._open_file_slots,
            decode_executor=self._executor if source.on_disk else None,
        )
        self._set_batch_size(capture)
        capture.start()

    def _set_batch_size(self, capture: CaptureThread) -> None:
        """A source that may block, such as a pipe, sends each frame immediately."""
        capture.batch_size = self._batch_size if capture.source.on_disk else 1

    def _stop_cameras(self, names: list[str]) -> None:
        for name in names:
            self._cameras[name].stop()
        deadline_s = time.monotonic() + JOIN_TIMEOUT_S
        for name in names:
            self._cameras[name].join(max(0, deadline_s - time.monotonic()))
            del self._cameras[name]

    def _handle_frame(self, sequencer: FrameSequencer, frame: Frame) -> None:
        if self._precomputes_luma and uses_half_resolution(frame.size):
            get_luma_batch([frame], self._device, halved=True)  # while the pixels are in cache
        sequencer.add_frame(frame)

    def _handle_status(self, name: str, sequencer: FrameSequencer, status: CameraStatus) -> None:
        reason = str(wrap_node_error(self.name, status.error)) if status.error else status.cause
        if status.error and any(
            capture.live for capture in list(self._cameras.values()) if capture.name != name
        ):
            log.error("%s", reason)  # the pipeline raises it only when every camera has ended
        sequencer.live = self._cameras[name].live  # a URL that names a file may serve a live stream
        self._update_damage_warning(name, status)
        sequencer.report_state(
            status.state,
            reason=reason,
            dropped=status.dropped,
            reconnects=status.reconnects,
            lag_s=round(status.lag_s, 3),
            duration_s=self._cameras[name].duration_s,
        )
        self.saved[name]["ended"] = status.state == "ended"

    def _update_damage_warning(self, name: str, status: CameraStatus) -> None:
        """A file keeps its warning to the end. A live camera's expires."""
        count, expiry_s = self._damage.get(name, (0, math.inf))
        if status.damage_count > count:
            text = f"damaged video: {status.damage_count} frames were concealed or unreadable"
            self.warn(name, text)
            expiry_s = time.monotonic() + DAMAGE_WARNING_S if self._cameras[name].live else math.inf
        elif status.damage_count < count or time.monotonic() > expiry_s:  # reopened, or expired
            self.warn(name, None)
            expiry_s = math.inf
        self._damage[name] = status.damage_count, expiry_s
