"""The thread that decodes one source, reconnects to it, and reports its status."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from flowprofile.nodes.core.concurrency import Backoff
from flowprofile.stream.compute import DeviceName
from flowprofile.stream.errors import FlowprofileError
from flowprofile.stream.frame import Frame
from flowprofile.stream.video.damage import DecodedFrame
from flowprofile.stream.video.ffmpeg import Transport
from flowprofile.stream.video.frame_builder import FrameBuilder
from flowprofile.stream.video.hls import StreamHistory
from flowprofile.stream.video.input import VideoInput
from flowprofile.stream.video.reader import open_input
from flowprofile.stream.video.source import LoginError, Source, SourceError
from flowprofile.stream.video.timeouts import OPEN_TIMEOUT_S

from .demux import DemuxThread, EndOfStream, ReceivedPacket

log = logging.getLogger(__name__)

CameraState = Literal["connecting", "online", "offline", "ended"]

RETRY_DELAYS_S = (0.25, 1.5)  # initial and maximum; short, since recovery also awaits a keyframe
LOGIN_RETRY_DELAYS_S = (30.0, 900.0)  # cameras lock an account after a few quick failures
STABLE_CONNECTION_S = 2.0  # a connection that is online for this long resets the backoff
MAX_LAG_S = 0.5  # if a packet waits longer for the decoder, decoding skips to a keyframe
DECODE_TIMEOUT_S = 30.0  # from a keyframe's packet to a decoded frame
KEYFRAME_TIMEOUT_S = 600.0  # longer than any camera's keyframe interval
CONNECTING_TIMEOUT_S = OPEN_TIMEOUT_S + 1  # probing a slow camera takes all of OPEN_TIMEOUT_S
POLL_INTERVAL_S = 0.1
STATUS_INTERVAL_S = 1.0
LAG_WARNING_INTERVAL_S = 600.0
MAX_BATCH_PIXELS = 1 << 24  # large frames end a batch early
MAX_BATCH_DURATION_S = 0.2  # and so do slow ones


@dataclass(frozen=True)
class CameraStatus:
    state: CameraState = "connecting"
    fps: float = 0.0  # frames delivered per second, over the last status interval
    dropped: int = 0  # frames skipped because of decoder lag, or lost to damage
    damage_count: int = 0  # damaged frames and unreadable packets
    reconnects: int = 0
    lag_s: float = 0.0  # how long the latest packet waited for the decoder
    cause: str | None = None  # why it is offline, or why it failed
    error: Exception | None = None  # the exception that ended it


class CameraStatusReporter:
    """Calls `on_status` at each state change and every `STATUS_INTERVAL_S`, until `stopped`.

    The owner updates `dropped_count`, `damage_count` and `lag_s`, and each report copies them.
    """

    def __init__(
        self, name: str, on_status: Callable[[CameraStatus], None], *, stopped: threading.Event
    ) -> None:
        self.status = CameraStatus()
        self.dropped_count, self.damage_count, self.lag_s = 0, 0, 0.0
        self._name, self._on_status, self._stopped = name, on_status, stopped
        self._online_since_s: float | None = None
        self._fps_window_start_s = self._reported_s = time.monotonic()
        self._frame_count = 0  # since `_fps_window_start_s`

    def set_state(
        self, state: CameraState, *, cause: str | None = None, error: Exception | None = None
    ) -> None:
        previous = self.status
        if state == "offline" and (previous.state, previous.cause) == (state, cause):
            return
        reconnects = previous.reconnects
        if state == "online":
            reconnects += self._online_since_s is not None
            self._online_since_s = self._fps_window_start_s = time.monotonic()
        if state == "offline":
            log.warning("%s is offline: %s", self._name, cause)
        elif state == "online" and previous.state == "offline":
            log.info("%s is online", self._name)
        self._frame_count, self.lag_s = 0, 0.0
        self.status = CameraStatus(state, reconnects=reconnects, cause=cause, error=error)
        self._send_status()

    def count_frame(self) -> None:
        if self.status.state != "online":
            self.set_state("online")
        else:
            self._frame_count += 1
            self.report_if_due()

    def report_if_due(self) -> None:
        now_s = time.monotonic()
        if now_s - self._reported_s >= STATUS_INTERVAL_S:
            fps = self._frame_count / (now_s - self._fps_window_start_s)
            self.status = replace(self.status, fps=fps)
            self._fps_window_start_s, self._frame_count = now_s, 0
            self._send_status()

    def get_uptime_s(self) -> float:
        """Return the time since it came online, or 0 if it is not online."""
        since_s = self._online_since_s if self.status.state == "online" else None
        return time.monotonic() - since_s if since_s else 0.0

    def _send_status(self) -> None:
        self.status = replace(
            self.status,
            dropped=self.dropped_count,
            damage_count=self.damage_count,
            lag_s=self.lag_s,
        )
        self._reported_s = time.monotonic()
        if not self._stopped.is_set():
            self._on_status(self.status)


class CaptureThread:
    """Reads `source`, and passes its frames and status to callbacks, from one thread at a time.

    A live source is reconnected indefinitely. It skips to a keyframe when decoding lags, as does a
    file with `realtime`. Any other file blocks on `on_frame`, and loses no frame. `index` and
    `time_s` always increase, and the first frame after a gap has `restart`.

    Args:
        on_batch: called after each live frame, and after up to `batch_size` frames of a file.
        open_file_slots: a file that is not live is open only while it holds this semaphore.
        decode_executor: decodes such a file's batches, instead of this thread.

    Attributes:
        live: frames are delivered in real time, and may be dropped.
        duration_s: a recording's duration, once it is open.
    """

    def __init__(
        self,
        name: str,
        source: Source,
        *,
        on_frame: Callable[[Frame], None],
        on_status: Callable[[CameraStatus], None],
        on_batch: Callable[[], None] = lambda: None,
        width: int | None = None,
        max_fps: float | None = None,
        realtime: bool = False,
        loop: bool = False,
        transport: Transport = "tcp",
        hwaccel: str | None = None,
        device: DeviceName = "cpu",
        open_file_slots: threading.Semaphore | None = None,
        decode_executor: Executor | None = None,
    ) -> None:
        self.name, self.source = name, source
        self.live = source.live or realtime
        self.duration_s: float | None = None
        self.batch_size = 1
        self._loop, self._on_frame, self._on_batch = loop, on_frame, on_batch
        self._open_file_slots = open_file_slots or nullcontext()
        self._decode_executor = decode_executor
        self._open_source = partial(
            open_input, transport=transport, hwaccel=hwaccel, history=StreamHistory()
        )
        self._preopened_input: VideoInput | None = None
        self._builder = FrameBuilder(camera=name, width=width, max_fps=max_fps, device=device)
        self._stopped = threading.Event()
        self._reporter = CameraStatusReporter(name, on_status, stopped=self._stopped)
        self._thread = threading.Thread(target=self._run, name=f"camera {name}", daemon=True)
        # Lag counts only from the end of the first frame, which may wait for JIT compilation.
        self._first_batch_end_s = math.inf
        self._is_endless = False  # some connection was not to a recording
        self._next_lag_warning_s = 0.0
        self._reported_lost_count = self._reported_damage_count = 0

    @property
    def status(self) -> CameraStatus:
        return self._reporter.status

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Prevent further callbacks. Returns immediately, even during a blocked read."""
        self._stopped.set()

    def join(self, timeout_s: float | None = None) -> bool:
        """Wait for the thread, and return whether it has exited."""
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            self._reporter.set_state("connecting")
            self.source.validate()
            with ExitStack() as file_slot:
                file_slot.enter_context(self._open_file_slots)
                if self.source.kind == "url" and not self.source.live:
                    self._preopen_url()
                if self.live:
                    file_slot.close()
                read_once = self._read_live if self.live else self._read_file
                read_source = self._run_with_reconnect if self.source.live else read_once
                while not self._stopped.is_set():
                    read_source()
                    if not self._loop:
                        break
        except Exception as error:
            self._reporter.set_state("ended", cause=str(error), error=error)
        else:
            self._reporter.set_state("ended")

    def _preopen_url(self) -> None:
        """Open a URL that names a file, since only the response shows whether it is live."""
        self._preopened_input = self._open_input()
        if self._stopped.is_set():
            self._preopened_input.close()
        self.source = self._preopened_input.source
        self.live |= self.source.live

    def _open_input(self) -> VideoInput:
        video_input, self._preopened_input = self._preopened_input, None
        return video_input or self._open_source(self.source, low_latency=self.live)

    def _attach_input(self, video_input: VideoInput) -> None:
        self._builder.attach_input(video_input)
        self._input, self._reported_damage_count = video_input, 0
        self._decode_deadline_s = math.inf  # finite while packets produce no frame
        self._is_endless |= not video_input.is_recording
        self.duration_s = None if self._is_endless else video_input.duration_s

    def _read_file(self) -> None:
        """Deliver every frame of a file, at the consumer's speed."""
        with self._open_input() as video_input, closing(video_input.decode_frames()) as decoded:
            self._attach_input(video_input)
            deliver = partial(self._deliver_batch, self._builder.build_frames(decoded))
            executor, has_more = self._decode_executor, True
            while has_more and not self._stopped.is_set():
                has_more = executor.submit(deliver).result() if executor else deliver()
            self._update_damage_counts()  # for damage after the last frame

    def _deliver_batch(self, frames: Iterator[Frame]) -> bool:
        """Deliver one batch. Returns False if `frames` is exhausted."""
        deadline_s, has_more = time.monotonic() + MAX_BATCH_DURATION_S, False
        for count, frame in enumerate(frames, 1):
            self._deliver_frame(frame)
            is_full = count >= min(self.batch_size, MAX_BATCH_PIXELS // math.prod(frame.size))
            if has_more := is_full or self._stopped.is_set() or time.monotonic() > deadline_s:
                break
        self._end_batch()
        return has_more

    def _run_with_reconnect(self) -> None:
        """Read a live source until `stop`, or until it ends and proves to be a recording."""
        backoff = Backoff(*RETRY_DELAYS_S)
        while not self._stopped.is_set():
            try:
                self._read_live()
                if self._stopped.is_set() or not self._is_endless:
                    return
                failure = SourceError(f"{self.source}: the stream has stopped")
            except SourceError as error:
                failure = error
            is_login_error = isinstance(failure, LoginError)
            delays_s = LOGIN_RETRY_DELAYS_S if is_login_error else RETRY_DELAYS_S
            backoff.initial_s, backoff.max_s = delays_s
            if self._reporter.get_uptime_s() >= STABLE_CONNECTION_S:
                backoff.reset()
            self._reporter.set_state("offline", cause=str(failure))
            retry_time_s = time.monotonic() + backoff.get_next_delay()
            while (remaining_s := retry_time_s - time.monotonic()) > 0:
                if self._stopped.wait(min(remaining_s, POLL_INTERVAL_S)):
                    return
                self._reporter.report_if_due()

    def _read_live(self) -> None:
        """Deliver the frames of one connection in real time, until it ends."""
        with closing(DemuxThread(self._open_input, name=f"demux {self.name}")) as demuxer:
            video_input, received_s, is_skipping = None, time.monotonic(), False
            while not self._stopped.is_set():
                item = demuxer.get_item(POLL_INTERVAL_S)
                if isinstance(item, ReceivedPacket):
                    received_s = item.received_s
                    is_skipping = self._decode_or_skip(item, is_skipping)
                elif isinstance(item, VideoInput):
                    video_input, received_s = item, time.monotonic()
                    self._attach_input(video_input)
                elif isinstance(item, EndOfStream):
                    if item.error:
                        raise self._translate_read_error(item.error)
                    if is_skipping:
                        remaining_frames = self._input.decode_packet(None)
                    else:
                        remaining_frames = self._input.finish_decoding()
                    self._deliver_live_frames(remaining_frames, time.monotonic())
                    return
                elif self.source.live:
                    self._check_timeouts(video_input, time.monotonic() - received_s)
                self._reporter.report_if_due()

    def _translate_read_error(self, error: Exception) -> Exception:
        """On a live source, make any unexpected error a `SourceError`, so that it is retried."""
        if isinstance(error, FlowprofileError) or not self.source.live:
            return error
        return SourceError(f"{self.source}: reading failed with {type(error).__name__}")

    def _check_timeouts(self, video_input: VideoInput | None, idle_s: float) -> None:
        """`idle_s` is the time since the last packet. `video_input` is None until it is open."""
        if video_input is None:
            if idle_s > CONNECTING_TIMEOUT_S and self.status.state == "connecting":
                self._reporter.set_state("offline", cause=f"{self.source}: no answer in time")
        elif video_input.timeout and idle_s > video_input.timeout.timeout_s:
            raise SourceError(f"{self.source}: no video for {video_input.timeout.timeout_s:g} s")

    def _decode_or_skip(self, received: ReceivedPacket, is_skipping: bool) -> bool:
        """Decode a packet, or skip it because of lag. Returns whether it was skipped."""
        packet, received_s = received
        lag_s = max(0, time.monotonic() - max(received_s, self._first_batch_end_s))
        self._reporter.lag_s = lag_s
        can_resume = packet.is_keyframe and lag_s < MAX_LAG_S / 2
        if (is_skipping and not can_resume) or lag_s > MAX_LAG_S:
            skipped_count = 1
            if not is_skipping:
                skipped_count += len(self._input.decode_packet(None))
                self._decode_deadline_s = math.inf
                self._log_lag_warning()
            self._builder.skip_frames(skipped_count)
            self._reporter.dropped_count += skipped_count
            return True
        if decoded_frames := self._input.decode_packet(packet):
            self._decode_deadline_s = math.inf
            self._deliver_live_frames(decoded_frames, received_s)
        elif self.source.live:
            timeout_s = DECODE_TIMEOUT_S if packet.is_keyframe else KEYFRAME_TIMEOUT_S
            self._decode_deadline_s = min(self._decode_deadline_s, received_s + timeout_s)
            if received_s > self._decode_deadline_s:
                raise SourceError(f"{self.source}: its video cannot be decoded")
        return False

    def _log_lag_warning(self) -> None:
        if time.monotonic() >= self._next_lag_warning_s:
            self._next_lag_warning_s = time.monotonic() + LAG_WARNING_INTERVAL_S
            log.warning(
                "%s: decoding cannot keep up, and skips to keyframes; "
                "use the camera's substream, or hwaccel",
                self.name,
            )

    def _deliver_live_frames(self, decoded_frames: list[DecodedFrame], received_s: float) -> None:
        for decoded in decoded_frames:
            if frame := self._builder.build_frame(decoded, received_s=received_s):
                self._deliver_frame(frame)
                self._end_batch()

    def _deliver_frame(self, frame: Frame) -> None:
        self._update_damage_counts()
        self._reporter.count_frame()
        if not self._stopped.is_set():
            self._on_frame(frame)

    def _update_damage_counts(self) -> None:
        lost_count, damage_count = self._builder.lost_count, self._input.damage_count
        self._reporter.dropped_count += lost_count - self._reported_lost_count
        self._reporter.damage_count += damage_count - self._reported_damage_count
        self._reported_lost_count, self._reported_damage_count = lost_count, damage_count

    def _end_batch(self) -> None:
        if not self._stopped.is_set():
            self._on_batch()
        self._first_batch_end_s = min(self._first_batch_end_s, time.monotonic())
