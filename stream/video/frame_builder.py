"""Builds indexed, timed RGB frames from a decoder's output."""

import time
from collections.abc import Iterable, Iterator
from numbers import Integral, Real

import av
import numpy as np

from ..compute import DeviceName, get_device
from ..errors import InputError
from ..frame import Frame
from ..process import raise_malloc_trim_threshold
from ..timing import MAX_REORDER_S, RateLimiter, TimestampNormalizer
from .conversion import RgbConverter
from .damage import DecodedFrame, ErrorConcealer, FrameGapCounter
from .input import DEFAULT_FPS, VideoInput
from .source import SourceError


class FrameBuilder:
    """Builds one camera's frames. Indices and times continue from one input to the next.

    Attributes:
        lost_count: the number of frames that are missing from damaged video.
    """

    def __init__(
        self, *, camera: str, width: int | None, max_fps: float | None, device: DeviceName
    ) -> None:
        if width is not None and not (isinstance(width, Integral) and width > 0):
            raise InputError(f"width must be a whole number of pixels above 0, not {width!r}")
        if max_fps is not None and not (isinstance(max_fps, Real) and max_fps > 0):
            raise InputError(f"max_fps must be a number above 0, not {max_fps!r}")
        raise_malloc_trim_threshold()
        self._camera, self._device = camera, device
        self._converter = RgbConverter(width)
        self._concealer = ErrorConcealer()
        self._normalizer = TimestampNormalizer()
        self._rate_limiter = RateLimiter(max_fps)
        self._next_index = 0
        self._previous_received_s: float | None = None
        self._has_skipped = False
        self.lost_count = 0

    def attach_input(self, video_input: VideoInput) -> None:
        """Call before the first frame of each input: at the start, a reconnect or a loop."""
        self._input, self._is_live = video_input, video_input.source.live
        self._gap_counter = FrameGapCounter() if video_input.has_undetectable_loss else None
        self._normalizer.start_sequence(
            interval_s=1 / (video_input.fps or DEFAULT_FPS),
            keep_pauses=not (self._is_live or video_input.is_spliceable),
            downtime_s=self._get_arrival_interval_s(time.monotonic()),
        )

    def skip_frames(self, count: int) -> None:
        """Account for `count` frames that were not decoded. The next frame has `restart`."""
        self._next_index += count
        self._has_skipped = True

    def build_frames(self, decoded_frames: Iterable[DecodedFrame]) -> Iterator[Frame]:
        """Lazily build the frames of a whole input."""
        if not self._is_live:
            decoded_frames = _clear_outlier_timestamps(decoded_frames)
        for decoded in decoded_frames:
            if frame := self.build_frame(decoded, received_s=time.monotonic()):
                yield frame

    def build_frame(self, decoded: DecodedFrame, *, received_s: float) -> Frame | None:
        """Build one frame, or return None if `max_fps` drops it.

        Args:
            received_s: the monotonic time at which its packet was read.
        """
        uses_arrival_time = self._is_live and not self._input.has_timestamps
        previous_s, interval_s = self._normalizer.time_s, self._normalizer.interval_s
        time_s, restart = self._normalizer.normalize_timestamp(
            received_s if uses_arrival_time else decoded.frame.time,
            arrival_interval_s=self._get_arrival_interval_s(received_s),
        )
        restart = restart or self._has_skipped
        if previous_s is not None and not restart:
            self._count_lost_frames(decoded, time_s - previous_s, interval_s)
        index, self._next_index = self._next_index, self._next_index + 1
        self._previous_received_s, self._has_skipped = received_s, False
        time_s = round(time_s, 9)
        if not self._rate_limiter.accept_frame(time_s, restart=restart):
            if decoded.is_invalid:  # the concealer needs it: later frames are predicted from it
                self._convert_to_rgb(decoded)
            return None
        device = get_device(self._device)
        return Frame(
            self._convert_to_rgb(decoded),
            time_s,
            index=index,
            camera=self._camera,
            restart=restart,
            damaged=decoded.damaged,
            wall_s=time.time() - (time.monotonic() - received_s),
            device="cpu" if device.name == "cpu" else device,
            adopt=True,
        )

    def _get_arrival_interval_s(self, now_s: float) -> float:
        """The real time since a live source's previous frame. For a file it is 0."""
        previous_s = self._previous_received_s
        return now_s - previous_s if self._is_live and previous_s else 0.0

    def _count_lost_frames(self, decoded: DecodedFrame, step_s: float, interval_s: float) -> None:
        """`step_s` is the time since the previous frame, and `interval_s` the nominal interval."""
        if decoded.follows_damage:
            lost_count = max(round(step_s / interval_s) - 1, 0)
            self._next_index += lost_count
            self.lost_count += lost_count
        elif self._gap_counter:
            self.lost_count += self._gap_counter.count_lost_frames(step_s, interval_s)

    def _convert_to_rgb(self, decoded: DecodedFrame) -> np.ndarray:
        try:
            image = self._converter.convert_frame(decoded.frame, self._input.pixel_aspect)
        except av.FFmpegError as error:
            pixel_format = decoded.frame.format.name
            raise SourceError(
                f"{self._input.source}: its {pixel_format} frames cannot be converted"
            ) from error
        return self._concealer.conceal_errors(image, decoded)


def _clear_outlier_timestamps(decoded_frames: Iterable[DecodedFrame]) -> Iterator[DecodedFrame]:
    """Clear each `pts` that is far from both of its neighbors, if those two are in order.

    Only a frame whose timestamp jumps waits for the next. The others are yielded at once, while
    their pixels are in the CPU cache.
    """
    previous_s = pending = None
    pending_s = 0.0
    for decoded in decoded_frames:
        time_s = decoded.frame.time
        if pending is not None:
            if previous_s is not None and time_s is not None and previous_s <= time_s:
                deviation_s = max(previous_s - pending_s, pending_s - time_s)
                if deviation_s > MAX_REORDER_S:
                    pending.frame.pts = None
            previous_s = pending.frame.time
            yield pending
            pending = None
        if (
            previous_s is not None
            and time_s is not None
            and abs(time_s - previous_s) > MAX_REORDER_S
        ):
            pending, pending_s = decoded, time_s
        else:
            previous_s = time_s
            yield decoded
    if pending is not None:
        yield pending
