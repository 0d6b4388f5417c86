"""Detection of scene cuts, appearance changes and time gaps between one camera's frames."""

import math
from enum import Enum, auto

import cv2
import numpy as np
from numpy.typing import NDArray

from flowprofile.stream.frame import Frame
from flowprofile.stream.timing import IntervalEstimator, StreamClock

from .grayscale import downscale_to_gray
from .solver import FrameStatistics

# Time gaps
LATE_INTERVAL_RATIO = 1.5  # a longer multiple of the nominal interval is a gap
INTERVAL_WINDOW_SIZE = 9  # intervals in the median filter
INTERVAL_RISE_TIME_S = 600.0  # time constant with which the nominal interval follows a lower rate

# Cuts
MIN_CUT_DISTANCE = 0.33  # of `FrameStatistics.correlation_distance`
MIN_CUT_RESIDUAL = 6.0  # gray levels
MIN_RESIDUAL_JUMP = 3.0  # multiple of the recent peak residual
PEAK_RESIDUAL_DECAY = 0.8  # per frame
MAX_REPEAT_S = 0.5  # unchanged frames within this time of a change may be duplicates of it
BLACKOUT_GAIN = 0.5  # a lower gain can explain a black frame, and so leave no residual
MAX_BLANK_S = 0.7  # a day/night switch can black out or saturate the image for this long

# Scene matching
TILE_COUNT = 4  # along each axis, so that a shared caption or border affects few tiles
SMOOTHING_SIGMA = 1.5  # pixels; removes the sensor noise of a dark image from the gradients
GRADIENT_FLOOR = 1.0  # gray levels per pixel; weaker gradients are attenuated as noise
MIN_TILE_VARIANCE = 0.01  # of the orientation field; a tile below it has no structure
MIN_CORRELATION = 0.25  # of the median tile; unrelated or shifted images give up to 0.2


class Transition(Enum):
    """How a frame relates to the previous one."""

    CONTINUOUS = auto()
    DISCONTINUITY = auto()  # the same scene, with an abrupt change of appearance
    CUT = auto()


class CutDetector:
    """Classifies the transition to each frame of one camera.

    At a cut the residual after warping and gain compensation jumps, the frames are uncorrelated,
    and the scene's edges move. Damaged or blank frames hide the scene, so a cut among them is
    reported at the first frame after them.

    Attributes:
        clock: the stream time of the latest frame.
    """

    def __init__(self) -> None:
        self.clock = StreamClock(require_timestamp=False)
        self._change_time_s = -math.inf  # of the last frame with changed cells
        self._visible_time_s = -math.inf  # of the last frame that was neither damaged nor blank
        self._visible_rgb: NDArray[np.uint8] | None = None  # that frame's pixels
        self._is_blank = False
        self._is_hidden = False  # blank or damaged
        self._is_cut_pending = False  # the blank frames began with an uncorrelated frame
        self._peak_residual = 0.0

    def classify_transition(self, frame: Frame, statistics: FrameStatistics) -> Transition:
        """Call once for every frame, in order. Advances `clock`."""
        time_s = self.clock.advance(frame.time_s)
        is_sudden = self._detect_residual_jump(statistics, time_s)
        is_uncorrelated = statistics.correlation_distance > MIN_CUT_DISTANCE
        is_cut_candidate = is_sudden and is_uncorrelated
        was_blank, was_hidden = self._is_blank, self._is_hidden
        visible_rgb = None if frame.restart else self._visible_rgb
        if not was_blank:
            self._is_cut_pending = is_cut_candidate
        is_blackout = statistics.illumination_gain < BLACKOUT_GAIN and is_uncorrelated
        self._is_blank = (
            (is_cut_candidate or is_blackout or was_blank)
            and time_s - self._visible_time_s < MAX_BLANK_S
            and visible_rgb is not None
            and is_blank(frame.rgb)
            and (was_blank or not is_blank(visible_rgb))
        )
        self._is_hidden = frame.damaged or self._is_blank
        self._visible_rgb = visible_rgb if self._is_hidden else frame.rgb
        if not self._is_hidden:
            self._visible_time_s = time_s
        if frame.restart:
            return Transition.CUT
        if not self._is_hidden and visible_rgb is not None and (is_sudden or was_blank):
            if is_same_scene(visible_rgb, frame.rgb):
                return Transition.DISCONTINUITY
            if is_cut_candidate or self._is_cut_pending:
                return Transition.CUT
        if self._is_blank or self._is_hidden != was_hidden or (frame.damaged and is_sudden):
            return Transition.DISCONTINUITY
        return Transition.CONTINUOUS

    def _detect_residual_jump(self, statistics: FrameStatistics, time_s: float) -> bool:
        """Return whether the residual far exceeds its recent peak. Sustained motion does not."""
        residual, has_changed = statistics.residual, statistics.changed_count > 0
        is_sudden = residual > max(MIN_CUT_RESIDUAL, MIN_RESIDUAL_JUMP * self._peak_residual)
        if has_changed:
            self._change_time_s = time_s
        is_repeat = not has_changed and time_s - self._change_time_s < MAX_REPEAT_S
        decay = 1 if is_repeat else PEAK_RESIDUAL_DECAY
        self._peak_residual = max(residual, self._peak_residual * decay)
        return is_sudden


class GapCompensator:
    """Scales the energy of a late frame, whose flow spans more time than that of the others."""

    def __init__(self) -> None:
        self._previous_time_s: float | None = None
        self._previous_index: int | None = None
        self._estimator = IntervalEstimator(INTERVAL_WINDOW_SIZE)
        self._nominal_interval_s = 0.0

    def compute_energy_weight(self, frame: Frame) -> float:
        """Return (nominal interval / actual interval)² after a gap, else 1. Call for every frame.

        Without timestamps, the intervals are differences of `Frame.index`.
        """
        previous_s, previous_index = self._previous_time_s, self._previous_index
        self._previous_time_s, self._previous_index = frame.time_s, frame.index
        if frame.restart:
            return 1.0
        if previous_s is None or frame.time_s is None:
            if previous_index is None or frame.index is None:
                return 1.0
            return 1 / max(frame.index - previous_index, 1) ** 2
        interval_s = frame.time_s - previous_s
        if interval_s <= 0:
            return 1.0
        nominal_s = self._update_nominal_interval(interval_s)
        is_late = interval_s > LATE_INTERVAL_RATIO * nominal_s
        return (nominal_s / interval_s) ** 2 if is_late else 1.0

    def _update_nominal_interval(self, interval_s: float) -> float:
        """Follow the median interval, but limit its rise, which would appear as an energy peak."""
        median_s = nominal_s = self._estimator.update(interval_s)
        if self._estimator.sample_count == INTERVAL_WINDOW_SIZE:
            max_rise = 1 + min(interval_s, median_s) / INTERVAL_RISE_TIME_S
            nominal_s = min(median_s, self._nominal_interval_s * max_rise)
        self._nominal_interval_s = nominal_s
        return nominal_s


def is_same_scene(first_rgb: NDArray[np.uint8], second_rgb: NDArray[np.uint8]) -> bool:
    """Return whether two (H, W, 3) images show one scene from one viewpoint, in any illumination.

    This correlates their normalized gradient fields, tile by tile. Infrared changes the shade of
    each surface and can invert an edge, but moves no edge.
    """
    fields = [_compute_orientations(rgb) for rgb in (first_rgb, second_rgb)]
    correlations = []
    for first, second in zip(*map(_split_tiles, fields), strict=True):
        variances = first.var(), second.var()
        if min(variances) > MIN_TILE_VARIANCE:
            covariance = ((first - first.mean()) * second.conj()).mean().real
            correlations.append(covariance / np.sqrt(np.prod(variances)))
    return len(correlations) >= TILE_COUNT and bool(np.median(correlations) > MIN_CORRELATION)


def is_blank(rgb: NDArray[np.uint8]) -> bool:
    """Return whether an (H, W, 3) image, such as a black one, has too few edges to be matched."""
    tiles = _split_tiles(_compute_orientations(rgb))
    return sum(tile.var() > MIN_TILE_VARIANCE for tile in tiles) < TILE_COUNT


def _compute_orientations(rgb: NDArray[np.uint8]) -> NDArray[np.complex64]:
    """Return (h, w) gradients with doubled angles, which drops their sign, and lengths below 1."""
    image = cv2.GaussianBlur(downscale_to_gray(Frame(rgb, adopt=True)), (0, 0), SMOOTHING_SIGMA)
    dx, dy = (cv2.Sobel(image, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    return np.asarray((dx + 1j * dy) ** 2 / (dx * dx + dy * dy + GRADIENT_FLOOR**2), np.complex64)


def _split_tiles(field: np.ndarray) -> list[np.ndarray]:
    rows = np.array_split(field, TILE_COUNT)
    return [tile for row in rows for tile in np.array_split(row, TILE_COUNT, axis=1)]
