"""Periodic motion with a known cycle count, as (H, W) uint8 images. A seed determines every pixel.

The `generate_` functions return trajectories: `phases`, the cumulative cycle count at each frame.
The `render_` functions draw them on a `SyntheticScene`.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Literal, get_args

import cv2
import numpy as np

MachineKind = Literal["orbit", "wheel", "pendulum", "piston"]
MACHINE_KINDS: tuple[MachineKind, ...] = get_args(MachineKind)
Size = tuple[int, int]  # (height, width)

DEFAULT_SIZE: Size = (72, 128)
SUBPIXEL_BITS = 4  # fractional bits of the fixed-point coordinates that OpenCV draws with


class SyntheticScene:
    """A textured background and Gaussian sensor noise, of standard deviation `noise` gray levels.

    Every method and renderer draws from the scene's one generator, so the order of calls matters.
    """

    def __init__(self, seed: int, *, size: Size = DEFAULT_SIZE, noise: float = 3.0) -> None:
        self.rng = np.random.default_rng(seed)
        self.size = size
        self.background = self.create_texture(size, 95, 20)
        self._noise = self.rng.normal(0, noise, 4 * size[0] * size[1]).round().astype(np.int16)

    def create_texture(self, size: Size, mean: float, contrast: float) -> np.ndarray:
        """Return `size` uint8 value noise: three octaves of bicubically upsampled white noise."""
        octaves = (
            cv2.resize(
                self.rng.normal(size=(size[0] // cell_size + 2, size[1] // cell_size + 2)),
                size[::-1],
                interpolation=cv2.INTER_CUBIC,
            )
            for cell_size in (max(self.size[0] // cell_count, 1) for cell_count in (4, 12, 36))
        )
        return np.clip(mean + contrast / 1.5 * sum(octaves), 0, 255).astype(np.uint8)

    def add_noise(self, image: np.ndarray) -> np.ndarray:
        """Return `image` plus a random slice of the precomputed sensor noise, as uint8."""
        start = self.rng.integers(len(self._noise) - image.size)
        noisy = image + self._noise[start : start + image.size].reshape(image.shape)
        return noisy.clip(0, 255).astype(np.uint8)

    def generate_smooth_path(self, frame_count: int, smoothness: float) -> np.ndarray:
        """Return (frame_count, 2) positions: Gaussian-filtered white noise of unit variance.

        The correlation time is about `smoothness` frames.
        """
        weights = np.exp(-((np.arange(-3 * smoothness, 3 * smoothness) / smoothness) ** 2))
        weights /= np.linalg.norm(weights)
        samples = self.rng.normal(size=(2, frame_count + len(weights) - 1))
        return np.stack([np.convolve(axis, weights, "valid") for axis in samples], axis=1)


def render_machine(
    scene: SyntheticScene, kind: MachineKind, phases: Iterable[float], *, amplitude: float = 0.3
) -> Iterator[np.ndarray]:
    """Draw a machine part at each phase. Its amplitude is a fraction of the image height."""
    radius = amplitude * scene.size[0]
    margin = 1.3 * radius
    center = np.array([scene.rng.uniform(margin, side - margin) for side in scene.size])[::-1]
    start_angle = scene.rng.uniform(0, math.tau)
    intensity = int(scene.rng.choice([15, 220]))
    thickness = radius * scene.rng.uniform(0.15, 0.4)
    wheel_texture = scene.create_texture(scene.size, 140, 50)
    for phase in phases:
        image, angle = scene.background.copy(), start_angle + math.tau * phase
        if kind == "orbit":
            _draw_disc(image, center + radius * _get_unit_vector(angle), thickness, intensity)
        elif kind == "pendulum":
            pivot = center - (0, radius)
            bob = pivot + 2 * radius * _get_unit_vector(math.pi / 2 + 0.5 * math.sin(angle))
            _draw_line(image, pivot, bob, thickness / 3, intensity)
            _draw_disc(image, bob, thickness, intensity)
        elif kind == "piston":
            axis = _get_unit_vector(start_angle)
            tip = center - radius * math.cos(math.tau * phase) * axis
            _draw_line(image, tip - 0.5 * radius * axis, tip, 2 * thickness, intensity)
        else:
            rotation = cv2.getRotationMatrix2D(tuple(center), math.degrees(angle), 1)
            mask = np.zeros_like(image)
            _draw_disc(mask, center, radius, 255)
            cv2.copyTo(cv2.warpAffine(wheel_texture, rotation, scene.size[::-1]), mask, image)
        yield scene.add_noise(image)


def render_walker(
    scene: SyntheticScene, phases: np.ndarray, *, height_fraction: float = 0.5
) -> Iterator[np.ndarray]:
    """Draw a stick figure that crosses the image from left to right, at one step per cycle."""
    height, width = scene.size
    leg_length, hip_y = height_fraction * height / 2, height * scene.rng.uniform(0.4, 0.6)
    for x, phase in zip(np.linspace(0.1, 0.9, len(phases)) * width, phases, strict=True):
        image, hip = scene.background.copy(), np.array([x, hip_y])
        neck, swing_angle = hip - (0, 0.7 * leg_length), 0.45 * math.sin(math.pi * phase)
        _draw_line(image, hip, neck, leg_length / 4, 20)
        _draw_disc(image, neck - (0, 0.2 * leg_length), leg_length / 7, 20)
        for angle in (math.pi / 2 + swing_angle, math.pi / 2 - swing_angle):
            direction = _get_unit_vector(angle)
            _draw_line(image, hip, hip + leg_length * direction, leg_length / 6, 20)
            _draw_line(image, neck, neck + 0.7 * leg_length * direction, leg_length / 10, 20)
        yield scene.add_noise(image)


def render_drifting_camera(
    scene: SyntheticScene, frame_count: int, *, smoothness: float, spread: float
) -> Iterator[np.ndarray]:
    """Draw a static scene from a camera whose offset has a deviation of `spread` image heights."""
    height, width = scene.size
    panorama = scene.create_texture((3 * height, 3 * width), 110, 40)
    offsets = scene.generate_smooth_path(frame_count, smoothness) * spread * height
    panorama_center = np.array([1.5 * width, 1.5 * height])
    for x, y in offsets + panorama_center:
        yield scene.add_noise(cv2.getRectSubPix(panorama, (width, height), (x, y)))


def overlay_moving_disc(
    scene: SyntheticScene, images: Iterable[np.ndarray], positions: np.ndarray
) -> Iterator[np.ndarray]:
    """Draw a disc on each image, in place. `positions` is (n, 2): x and y from 0 to 1."""
    for image, position in zip(images, positions, strict=True):
        _draw_disc(image, position * scene.size[::-1], 0.08 * scene.size[0], 230)
        yield image


def generate_drifting_phases(
    rng: np.random.Generator, frame_count: int, period_frames: float
) -> np.ndarray:
    """Return (frame_count,) phases whose speed is modulated sinusoidally by up to 50%."""
    angles = np.linspace(0, rng.uniform(0.5, 2) * math.tau, frame_count) + rng.uniform(0, math.tau)
    speeds = (1 + rng.uniform(0.2, 0.5) * np.sin(angles)) / period_frames
    return np.cumsum(speeds) - speeds[0]


def generate_stroke_phases(stroke_frames: int, idle_frames: Iterable[int]) -> np.ndarray:
    """Return the phases of one `stroke_frames`-long cycle after each interval of `idle_frames`."""
    stroke = np.full(stroke_frames, 1 / stroke_frames)
    return np.cumsum(np.concatenate([np.r_[np.zeros(count), stroke] for count in idle_frames]))


def generate_shift_phases(
    rng: np.random.Generator, frame_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and phases of the frames received from a machine that runs and pauses.

    Each run has its own speed. 5% of the frames are lost singly, and one burst of up to 100 frames
    is lost per 3,000.
    """
    lengths = rng.integers(200, [20_000, 6_000], (frame_count // 400 + 1, 2))  # (run, pause)
    speeds = 1 / rng.uniform(18, 40, len(lengths))[:, None] * [1, 0]
    interval_indices = np.searchsorted(np.cumsum(lengths), np.arange(frame_count), side="right")
    is_received = rng.random(frame_count) > 0.05
    for start in rng.integers(frame_count, size=frame_count // 3000):
        is_received[start : start + rng.integers(100)] = False
    return np.flatnonzero(is_received), np.cumsum(speeds.ravel()[interval_indices])[is_received]


def _get_unit_vector(angle: float) -> np.ndarray:
    return np.array([math.cos(angle), math.sin(angle)])


def _to_fixed_point(values: np.ndarray) -> list:
    return np.rint(values * (1 << SUBPIXEL_BITS)).astype(int).tolist()


def _draw_disc(image: np.ndarray, center: np.ndarray, radius: float, intensity: int) -> None:
    x, y, fixed_radius = _to_fixed_point(np.r_[center, radius])
    cv2.circle(image, (x, y), fixed_radius, intensity, cv2.FILLED, cv2.LINE_AA, SUBPIXEL_BITS)


def _draw_line(
    image: np.ndarray, start: np.ndarray, end: np.ndarray, thickness: float, intensity: int
) -> None:
    first, second = _to_fixed_point(start), _to_fixed_point(end)
    cv2.line(image, first, second, intensity, max(round(thickness), 1), cv2.LINE_AA, SUBPIXEL_BITS)
