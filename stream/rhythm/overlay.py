"""Detects an on-screen clock in a stream of thumbnails, so that the counter can exclude it."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]  # (h, w), one value for each thumbnail cell

TICK_INTERVALS_S = (1.0, 10.0, 60.0)  # of the seconds, tens-of-seconds and minutes digits
SAMPLES_PER_TICK = 10
MIN_SAMPLES_PER_TICK = 2.5  # at a lower frame rate, continuous motion also has constant phase
MIN_WINDOW_TICKS = 5
WINDOW_TICKS = 8
DETECTION_TICKS = 7.2  # a digit is detected within this many of its ticks
EXPIRY_TICKS = 30  # a cell is included again this long after its last detection
MAX_DELAY_FRAMES = 64
MAX_CANDIDATE_COUNT = 4  # connected components that one search examines
PERIOD_TOLERANCE = 0.04
MIN_FAST_DIGIT_DUTY = 0.25  # fraction of the samples in which the digits to the right change
MIN_STEP = 2  # gray levels above the noise
MIN_PHASE_LOCKING = 0.75  # mean resultant length of the step energy's phase within a tick
MIN_GLYPH_DISTANCE = 8.0  # gray levels, Euclidean over the cells; keyframes differ by less
MIN_GLYPH_COUNT = 4  # a blinking lamp has two states
MAX_TEXT_HEIGHT = 0.3  # fraction of the thumbnail's rows
LEFT_EXTENT = 6  # glyph heights that hold the slower digits
RIGHT_EXTENT = 3  # glyph heights that hold the faster digits


class ClockOverlayDetector:
    """Finds digits by the phase locking of their changes, at any position and in any font.

    A digit is constant between ticks, changes at a fixed phase of the tick interval, and shows a
    sequence of glyphs in which consecutive ones are no more similar than any other two. A moving
    part changes continuously, and a lamp has too few states.

    Args:
        previous: the detector from before a restart. Its `mask` applies until it expires.

    Attributes:
        mask: the cells of the clock's text line, or None.
    """

    def __init__(self, previous: Self | None = None) -> None:
        self.mask: Mask | None = previous.mask if previous else None
        self._time_s = 0.0
        self._detectors = [_DigitDetector(tick_s) for tick_s in TICK_INTERVALS_S]
        self._detectors += [_CombFilteredDigitDetector(tick_s) for tick_s in TICK_INTERVALS_S[:2]]
        if previous:
            for detector, previous_detector in zip(
                self._detectors, previous._detectors, strict=True
            ):
                detector.expiry_s = previous_detector.expiry_s - previous._time_s

    def update(self, thumbnail: NDArray[np.uint8], time_s: float) -> bool:
        """Add an (h, w) thumbnail, `time_s` after the first. Return whether `mask` changed."""
        self._time_s = time_s
        if not sum(detector.update(thumbnail, time_s) for detector in self._detectors):
            return False
        previous, mask = self.mask, np.zeros(thumbnail.shape, np.bool_)
        for detector in self._detectors:
            mask |= detector.expiry_s > time_s
        self.mask = mask if mask.any() else None
        return bool(mask.any()) if previous is None else not np.array_equal(mask, previous)


def get_detection_time(period_s: float, interval_s: float) -> float:
    """Return the time since the first frame by which a digit of this period is excluded, or 0.

    A digit is detected by its own ticks if the frame interval `interval_s` resolves them, and
    otherwise by those of its left neighbor. That takes longer than it takes to find its period.
    """
    if period_s <= 1 + PERIOD_TOLERANCE:
        return DETECTION_TICKS
    for faster_tick_s, tick_s in pairwise(TICK_INTERVALS_S):
        resolved = MIN_SAMPLES_PER_TICK * interval_s < faster_tick_s
        if not resolved and math.isclose(period_s, tick_s, rel_tol=PERIOD_TOLERANCE):
            return DETECTION_TICKS * tick_s
    return 0.0


class _DigitDetector:
    """Searches the last `WINDOW_TICKS` ticks for a digit that changes every `tick_s` seconds.

    Attributes:
        expiry_s: (h, w) or scalar, the time until which each cell is excluded.
    """

    min_samples_per_tick = MIN_SAMPLES_PER_TICK

    def __init__(self, tick_s: float) -> None:
        self.expiry_s = np.array(-math.inf)
        self._tick_s = tick_s
        self._thumbnails: deque[NDArray[np.uint8]] = deque()
        self._ticks: deque[float] = deque()  # sample times, in units of `tick_s`
        self._next_sample_s = self._next_search_s = -math.inf

    def update(self, thumbnail: NDArray[np.uint8], time_s: float) -> bool:
        """Add the next thumbnail. Return whether a search ran."""
        if time_s < self._next_sample_s:
            return False
        self._next_sample_s = time_s + 0.9 * self._tick_s / SAMPLES_PER_TICK
        self._thumbnails.append(thumbnail)
        self._ticks.append(time_s / self._tick_s)
        while self._ticks[-1] - self._ticks[0] > WINDOW_TICKS:
            self._thumbnails.popleft()
            self._ticks.popleft()
        span = self._ticks[-1] - self._ticks[0]
        if time_s < self._next_search_s or span < MIN_WINDOW_TICKS:
            return False
        self._next_search_s = time_s + self._tick_s * (0.5 if span < DETECTION_TICKS else 2)
        if (
            len(self._ticks) > self.min_samples_per_tick * span
            and (mask := self._find_text_lines()).any()
        ):
            self.expiry_s = np.where(mask, time_s + EXPIRY_TICKS * self._tick_s, self.expiry_s)
        return True

    def _find_text_lines(self) -> Mask:
        ticks, shape = np.array(self._ticks), self._thumbnails[0].shape
        series = np.array(self._thumbnails).reshape(len(ticks), -1)
        energy, resultant = _sum_step_energy(series, ticks)
        locked = np.abs(resultant) > MIN_PHASE_LOCKING * energy
        mask = np.zeros(shape, np.bool_)
        if not locked.any():
            return mask
        count, labels, boxes, _ = cv2.connectedComponentsWithStats(
            locked.reshape(shape).view(np.uint8)
        )
        labels = labels.ravel()
        energies = np.bincount(labels, energy * locked, count)
        for label in np.argsort(-energies)[: min(count - 1, MAX_CANDIDATE_COUNT)]:
            cells = np.flatnonzero(labels == label)
            left, top, width, height = boxes[label, :4]
            phase = np.angle(resultant[cells].sum())
            # A part of a machine has moving neighbors. A digit has those only to its right.
            surroundings = np.s_[
                max(top - 2, 0) : top + height + 2, max(left - 2, 0) : left + width
            ]
            out_of_phase = (energy - (resultant * np.exp(-1j * phase)).real).reshape(shape)
            if (
                height > MAX_TEXT_HEIGHT * shape[0]
                or out_of_phase[surroundings].sum() > (1 - MIN_PHASE_LOCKING) * energies[label]
                or _count_glyphs(series[:, cells], ticks - phase / math.tau) < MIN_GLYPH_COUNT
            ):
                continue
            rows = slice(max(top - 1, 0), top + height + 1)
            moving = (~locked & (energy > 0.1 * energy[cells].max())).reshape(shape)[rows]
            slower = slice(max(left - LEFT_EXTENT * height - 1, 0), left)
            mask[rows, slower] |= ~moving[:, slower]
            right = left + width + 1
            adjacent = rows, slice(left, right + height)
            if _changes_continually(self._get_unfiltered_thumbnails(), adjacent):
                right += RIGHT_EXTENT * (height + 1)
            mask[rows, max(left - 1, 0) : right] = True
        return mask

    def _get_unfiltered_thumbnails(self) -> Sequence[NDArray[np.uint8]]:
        return self._thumbnails


class _CombFilteredDigitDetector(_DigitDetector):
    """Searches the differences over one tick, in which all faster digits cancel.

    In a small font, these share their thumbnail cells with the digit that ticks.
    """

    min_samples_per_tick = 4.5  # with fewer, most frames have no counterpart one tick earlier

    def __init__(self, tick_s: float) -> None:
        super().__init__(tick_s)
        self._delay_line: deque[tuple[float, NDArray[np.uint8]]] = deque(maxlen=MAX_DELAY_FRAMES)

    def update(self, thumbnail: NDArray[np.uint8], time_s: float) -> bool:
        delay_line, tolerance_s = self._delay_line, 0.005 * self._tick_s
        delay_line.append((time_s + self._tick_s, thumbnail))
        while delay_line[0][0] < time_s - tolerance_s:
            delay_line.popleft()
        due_s, delayed = delay_line[0]
        if time_s < self._next_sample_s or due_s > time_s + tolerance_s:
            return False
        difference = cv2.addWeighted(thumbnail, 1, delayed, -1, 128)
        return super().update(np.asarray(difference, np.uint8), time_s)

    def _get_unfiltered_thumbnails(self) -> Sequence[NDArray[np.uint8]]:
        return [thumbnail for _, thumbnail in self._delay_line]


def _compute_steps(series: NDArray[np.uint8]) -> np.ndarray:
    """Return the (n - 1, cells) absolute steps of (n, cells) `series`, less the noise."""
    steps = cv2.absdiff(series[1:], series[:-1])
    threshold = MIN_STEP + round(3 * float(np.median(steps[:, ::17].mean(axis=0))))
    return cv2.subtract(steps, np.full_like(steps, min(threshold, 255)))


def _changes_continually(thumbnails: Sequence[np.ndarray], window: tuple[slice, slice]) -> bool:
    """Whether the cells of `window` change much more often than once a tick."""
    steps = _compute_steps(np.array(thumbnails).reshape(len(thumbnails), -1))
    steps = steps.reshape(-1, *thumbnails[0].shape)[:, *window]
    return bool((steps.max(axis=(1, 2)) > 0.1 * steps.max()).mean() > MIN_FAST_DIGIT_DUTY)


def _sum_step_energy(series: NDArray[np.uint8], ticks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's sum of squared steps, and that sum weighted by exp(2πi tick).

    `series` is (n, cells), sampled at the (n,) times `ticks`.
    """
    steps = _compute_steps(series)
    active = np.flatnonzero(steps.max(axis=0))
    powers = np.square(steps[:, active], dtype=np.float32)
    angles = math.pi * (ticks[1:] + ticks[:-1])
    basis = np.array([np.ones_like(angles), np.cos(angles), np.sin(angles)], np.float32)
    sums = np.zeros((3, series.shape[1]), np.float32)
    sums[:, active] = basis @ powers
    return sums[0], sums[1] + 1j * sums[2]


def _count_glyphs(series: NDArray[np.uint8], ticks: np.ndarray) -> int:
    """Count the distinct states of (n, cells) `series`, which changes at whole `ticks`.

    Return 0 if it also varies between ticks, or if it follows a continuous trajectory.
    """
    stable = np.abs(ticks % 1 - 0.5) < 0.35
    _, starts, sizes = np.unique(ticks[stable] // 1, return_index=True, return_counts=True)
    if len(starts) < 2 or sizes.sum() < 1.7 * len(starts):  # too few to show constancy
        return 0
    values = series[stable].astype(np.float32)
    states = np.add.reduceat(values, starts) / sizes[:, None]
    residual = np.square(values - np.repeat(states, sizes, axis=0)).sum() / (sizes - 1).sum()
    distances = np.square(states[:, None] - states).sum(axis=2)
    mean_distance = distances.sum() / (len(states) * (len(states) - 1))
    state_steps = np.diag(distances, 1)
    tick_steps = np.square(values[starts[1:]] - values[starts[1:] - 1]).sum(axis=1)
    constant = residual < 0.06 * mean_distance and tick_steps.sum() > 0.7 * state_steps.sum()
    unordered = np.median(state_steps) > 0.4 * mean_distance
    if mean_distance < MIN_GLYPH_DISTANCE**2 or not (constant and unordered):
        return 0
    duplicate = distances <= 0.1 * mean_distance + MIN_STEP**2
    return len(states) - int(np.tril(duplicate, -1).any(axis=1).sum())
