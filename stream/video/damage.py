"""Detection and concealment of damaged video.

A frame is damaged if it is corrupt, or predicted from a corrupt or lost frame.
"""

import math
from collections import deque
from dataclasses import dataclass

import av
import numpy as np

from .bitstream import has_h264_frame_number_gap, is_hevc_keyframe_damaged
from .planes import get_plane_view

MAX_PENDING_FRAMES = 32  # reordering delay plus frame threads
MIN_GAP_RATIO = 1.5  # of a packet's dts interval to the previous interval
# An H.265 keyframe is verified only if it is smaller than the previous one, or if much more
# of the image changes at it than at the frame before.
SUSPECT_SIZE_RATIO = 0.95
SUSPECT_CHANGED_FRACTION = 0.01
CHANGE_THRESHOLD = 16  # 8-bit luma levels
SAMPLE_STEP = 8  # pixels

MAX_GAP_FRAMES = 4  # a longer gap loses a reference frame, which the damage detector finds
INTERVAL_TOLERANCE = 0.1  # relative; allows for timestamps in whole milliseconds
MIN_REGULAR_RATIO = 8  # regular intervals for each irregular one, in a constant-rate stream

MISSING_REFERENCE_LEVEL = 130  # FFmpeg's mid-gray substitute for a lost frame, in RGB
PREDICTOR_BLOCK_SIZE = 5  # pixels; the neighborhood in which predictors are compared


@dataclass(slots=True)
class DecodedFrame:
    """A decoder's output, with its damage state."""

    frame: av.VideoFrame
    damaged: bool = False
    follows_damage: bool = False  # a timestamp gap before it is lost frames, not a rate change
    needs_concealment: bool = False  # it is damaged, and the decoder has not concealed that
    is_invalid: bool = False  # its own pixels are wrong, not only those of its references


class DamageDetector:
    """Propagates damage from a frame to the next intact keyframe.

    Call `add_packet` for each packet in decode order, and `classify_frames` on each decoder output.
    """

    def __init__(self) -> None:
        self._is_damaged = False
        self._frames_since_damage = MAX_PENDING_FRAMES
        self._first_damaged_pts: int | None = None  # of a packet that is not yet output

    def add_packet(self, packet: av.Packet) -> None:
        # MPEG-TS also sets this flag at a lossless join, so it does not prove damage.
        if packet.is_corrupt:
            self._frames_since_damage = 0

    def add_error(self) -> None:
        """Record that the decoder rejected a packet."""
        self._is_damaged, self._frames_since_damage = True, 0

    def classify_frames(self, frames: list[av.VideoFrame], *, flush: bool) -> list[DecodedFrame]:
        """With `flush`, no more frames follow before the next keyframe."""
        return [self._classify_frame(frame, corrupt=frame.is_corrupt) for frame in frames]

    def _classify_frame(self, frame: av.VideoFrame, *, corrupt: bool) -> DecodedFrame:
        if self._first_damaged_pts is not None and (frame.pts or 0) >= self._first_damaged_pts:
            self._first_damaged_pts, self._is_damaged = None, True
        self._is_damaged = corrupt or (self._is_damaged and not frame.key_frame)
        self._frames_since_damage = 0 if self._is_damaged else self._frames_since_damage + 1
        return DecodedFrame(frame, self._is_damaged, self._frames_since_damage < MAX_PENDING_FRAMES)


class H264DamageDetector(DamageDetector):
    """Also detects lost reference frames, which FFmpeg replaces without a flag."""

    def __init__(self, extradata: bytes) -> None:
        super().__init__()
        self._extradata = extradata
        self._previous: av.Packet | None = None
        self._keyframe: av.Packet | None = None
        self._dts_interval = 0
        self._keyframe_pts: deque[int | None] = deque(maxlen=MAX_PENDING_FRAMES)
        self._recovery_point_count = 0  # since the latest damage

    def add_packet(self, packet: av.Packet) -> None:
        super().add_packet(packet)
        previous, self._previous = self._previous, packet
        if packet.is_keyframe:
            self._keyframe = packet
            self._keyframe_pts.append(packet.pts)
        if previous is None or previous.dts is None or packet.dts is None:
            return
        previous_interval, self._dts_interval = self._dts_interval, packet.dts - previous.dts
        if (
            self._keyframe is not None
            and self._dts_interval > MIN_GAP_RATIO * previous_interval
            and has_h264_frame_number_gap(previous, packet, self._keyframe, self._extradata)
        ):
            self._first_damaged_pts = packet.pts
            self._frames_since_damage = self._recovery_point_count = 0

    def _classify_frame(self, frame: av.VideoFrame, *, corrupt: bool) -> DecodedFrame:
        # Intra refresh has recovery points in place of keyframes, and renews the image between two.
        if corrupt or not self._is_damaged:
            self._recovery_point_count = 0
        elif frame.pts is not None and frame.pts in self._keyframe_pts:
            self._recovery_point_count += 1
            self._is_damaged = self._recovery_point_count < 2
        return super()._classify_frame(frame, corrupt=corrupt)


class HevcDamageDetector(DamageDetector):
    """Also verifies suspect keyframes. The decoder must have the `output_corrupt` flag."""

    def __init__(self, extradata: bytes) -> None:
        super().__init__()
        self._extradata = extradata
        self._keyframes: deque[av.Packet] = deque(maxlen=MAX_PENDING_FRAMES)  # not yet output
        self._keyframe_size = math.inf
        self._recent_frames: deque[av.VideoFrame] = deque(maxlen=2)
        # In an open GOP, leading frames are predicted from a keyframe that is output after them.
        self._leading_pts: deque[int | None] = deque(maxlen=MAX_PENDING_FRAMES)
        self._leading_frames: list[av.VideoFrame] = []

    def add_packet(self, packet: av.Packet) -> None:
        super().add_packet(packet)
        keyframe_pts = self._keyframes[-1].pts if self._keyframes else None
        if packet.is_keyframe:
            self._keyframes.append(packet)
        elif keyframe_pts is not None and packet.pts is not None and packet.pts < keyframe_pts:
            self._leading_pts.append(packet.pts)

    def classify_frames(self, frames: list[av.VideoFrame], *, flush: bool) -> list[DecodedFrame]:
        results = []
        for frame in frames:
            if frame.pts in self._leading_pts:
                self._leading_pts.remove(frame.pts)
                self._leading_frames.append(frame)
            elif self._recent_frames or not frame.is_corrupt:  # else joined between keyframes
                invalid = frame.key_frame and self._is_keyframe_damaged(frame)
                results += self._release_frames([frame], invalid=invalid)
                self._recent_frames.append(frame)
        if flush:
            results += self._release_frames([], invalid=False)
            self._keyframes.clear()
        return results

    def _release_frames(self, frames: list[av.VideoFrame], *, invalid: bool) -> list[DecodedFrame]:
        leading_count = len(self._leading_frames)
        frames, self._leading_frames = self._leading_frames + frames, []
        results = [self._classify_frame(f, corrupt=invalid or f.is_corrupt) for f in frames]
        for index, result in enumerate(results):
            result.needs_concealment = result.damaged
            result.is_invalid = invalid or (result.damaged and index < leading_count)
        return results

    def _is_keyframe_damaged(self, frame: av.VideoFrame) -> bool:
        if not any(packet.pts == frame.pts for packet in self._keyframes):
            return False
        while (packet := self._keyframes.popleft()).pts != frame.pts:
            pass
        previous_size = self._keyframe_size
        if self._recent_frames:  # rate control has not settled at the first keyframe
            self._keyframe_size = packet.size
        suspect = (
            self._is_damaged
            or packet.is_corrupt
            or packet.size < SUSPECT_SIZE_RATIO * previous_size
            or _compute_changed_fraction(self._recent_frames[-1], frame)
            > SUSPECT_CHANGED_FRACTION
            + 2 * _compute_changed_fraction(self._recent_frames[0], self._recent_frames[-1])
        )
        return suspect and is_hevc_keyframe_damaged(packet, self._extradata)


def create_damage_detector(decoder: av.VideoCodecContext) -> DamageDetector:
    """The detector for `decoder`'s codec. Call before the first decode: it may set options."""
    if decoder.name == "hevc":
        # Without this flag, FFmpeg discards every frame from a lost one to the next keyframe.
        decoder.options = decoder.options | {"flags": "+output_corrupt"}
        return HevcDamageDetector(decoder.extradata or b"")
    if decoder.name == "h264":
        return H264DamageDetector(decoder.extradata or b"")
    return DamageDetector()


def _compute_changed_fraction(first: av.VideoFrame, second: av.VideoFrame) -> float:
    """The fraction of sampled luma values that differ by more than `CHANGE_THRESHOLD`."""
    first_luma, second_luma = _sample_luma(first), _sample_luma(second)
    if first_luma.shape != second_luma.shape:
        return 1.0
    return float((np.abs(first_luma - second_luma) > CHANGE_THRESHOLD).mean())


def _sample_luma(frame: av.VideoFrame) -> np.ndarray:
    """(H / SAMPLE_STEP, W / SAMPLE_STEP) int32, scaled to 8 bits."""
    rows = get_plane_view(frame.planes[0])[0]
    # The semi-planar formats of hardware decoders, such as P010, use the high bits.
    bits = 16 if frame.format.name.startswith("p0") else frame.format.components[0].bits
    samples = rows.view(np.uint16) if bits > 8 else rows
    return samples[::SAMPLE_STEP, : frame.width : SAMPLE_STEP].astype(np.int32) >> (bits - 8)


class FrameGapCounter:
    """Counts lost frames whose only evidence is a gap in the timestamps.

    A gap counts once the previous frame rate has resumed, and only in a constant-rate stream.
    """

    def __init__(self) -> None:
        self._regular_count = self._irregular_count = self._pending_count = 0
        self._interval_s = math.inf

    def count_lost_frames(self, interval_s: float, nominal_interval_s: float) -> int:
        """The number of lost frames that `interval_s`, between the latest two frames, confirms."""
        if not self._pending_count:
            self._interval_s = nominal_interval_s
        ratio = interval_s / self._interval_s
        if abs(ratio - 1) > INTERVAL_TOLERANCE:
            self._irregular_count += 1
            pending_count = self._pending_count + round(ratio) - 1
            is_gap = self._pending_count < pending_count <= MAX_GAP_FRAMES
            is_whole = abs(ratio - round(ratio)) <= 2 * INTERVAL_TOLERANCE
            self._pending_count = pending_count if is_gap and is_whole else 0
            return 0
        self._regular_count += 1
        lost_count, self._pending_count = self._pending_count, 0
        is_constant = self._regular_count >= MIN_REGULAR_RATIO * self._irregular_count
        return lost_count if is_constant else 0


class ErrorConcealer:
    """Temporal error concealment, for decoders that have none.

    Replaces the wrong reference of damaged frames with the last image before the damage.
    A damaged frame is a predictor plus a valid residual. At each pixel the predictor is the last
    intact image, the gray substitute for a lost frame, their mean (in a B-frame) or a corrupt
    keyframe: whichever leaves the smallest residual. Adding that residual to the last intact image
    restores the background and keeps moving objects.
    """

    def __init__(self) -> None:
        self._previous: np.ndarray | None = None  # the latest output
        self._predictors: list[np.ndarray] = []  # (H, W, 3) uint8; the intact image is first

    def conceal_errors(self, image: np.ndarray, decoded: DecodedFrame) -> np.ndarray:
        """`image` is `decoded` as (H, W, 3) uint8. Call for intact frames too."""
        if decoded.needs_concealment:
            image = self._replace_reference(image, decoded.is_invalid)
        else:
            self._predictors = []
        self._previous = image
        return image

    def _replace_reference(self, image: np.ndarray, is_invalid: bool) -> np.ndarray:
        import cv2

        if is_invalid or not self._predictors or self._predictors[0].shape != image.shape:
            intact = gray = np.full_like(image, MISSING_REFERENCE_LEVEL)
            if self._previous is not None and self._previous.shape == image.shape:
                intact = self._previous
            self._predictors = [intact, gray, cv2.addWeighted(intact, 0.5, gray, 0.5, 0), image]
        intact, block = self._predictors[0], (PREDICTOR_BLOCK_SIZE, PREDICTOR_BLOCK_SIZE)
        costs = [
            cv2.blur(cv2.cvtColor(cv2.absdiff(image, predictor), cv2.COLOR_RGB2GRAY), block)
            for predictor in self._predictors
        ]
        best_predictor, min_cost = intact.copy(), costs[0]
        for predictor, cost in zip(self._predictors[1:], costs[1:], strict=True):
            cv2.copyTo(predictor, (cost < min_cost).view(np.uint8), best_predictor)
            min_cost = np.minimum(min_cost, cost)
        # Saturating arithmetic: one of the two differences is 0 at each sample.
        brightened = cv2.add(intact, cv2.subtract(image, best_predictor))
        return cv2.subtract(brightened, cv2.subtract(best_predictor, image))
