"""A synthetic surveillance camera: a static scene, with walkers and disturbances as effects."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from .scenes import SUBPIXEL_BITS
from .writer import FPS, encode_mp4

Image = np.ndarray  # (H, W) float32
Effect = Callable[[Image, float], Image]  # (image, time_s) -> image; must not modify its input

REFERENCE_WIDTH = 640  # pixels; lengths and positions are given at this width
SECONDS_PER_DAY = 86_400


@dataclass
class SyntheticCamera:
    """Renders a scene, and creates the effects that are applied to it.

    Attributes:
        size: (height, width). Lengths scale from `REFERENCE_WIDTH`, so any size shows one scene.
        noise: the standard deviation of the sensor noise, in gray levels.
    """

    size: tuple[int, int] = (360, 640)
    fps: int = FPS
    noise: float = 3.0
    seed: int = 0

    def render(self, duration_s: float, *effects: Effect) -> Iterator[np.ndarray]:
        """Yield (H, W) uint8 images: the background, then `effects` in order, then sensor noise."""
        rng, background = np.random.default_rng(self.seed), self._create_background()
        height, width = self.size
        noise = rng.normal(0, self.noise, (2 * height, 2 * width)).astype(np.float32)
        for index in range(round(duration_s * self.fps)):
            image = background
            for effect in effects:
                image = effect(image, index / self.fps)
            top, left = rng.integers(self.size)
            image = image + noise[top : top + height, left : left + width]
            yield np.clip(image, 0, 255).astype(np.uint8)

    def encode(self, duration_s: float, *effects: Effect) -> bytes:
        """Return an MP4 file like a cheap camera's: coarse H.264 with a keyframe every 2 s."""
        options: dict[str, str | int] = {"preset": "veryfast", "crf": 27, "threads": 1}
        options["g"] = 2 * self.fps
        return encode_mp4(self.render(duration_s, *effects), options, fps=self.fps)

    def create_walker(
        self,
        start_s: float,
        end_s: float,
        *,
        speed: float = 60,
        height: float = 60,
        start_position: tuple[float, float] = (100, 220),
        intensity: float = 40,
        stays: bool = False,
    ) -> Effect:
        """Create an ellipse that moves to the right at `speed` pixels per second.

        It appears at `start_s`. At `end_s` it disappears, unless `stays` is set.
        """

        def draw_walker(image: Image, time_s: float) -> Image:
            if time_s < start_s or (time_s >= end_s and not stays):
                return image
            center = start_position[0] + speed * (min(time_s, end_s) - start_s), start_position[1]
            x, y, *semi_axes = (
                round(2**SUBPIXEL_BITS * self._scale * length)
                for length in (*center, height / 5, height / 2)
            )
            alpha = np.zeros(self.size, np.uint8)
            cv2.ellipse(alpha, (x, y), semi_axes, 0, 0, 360, (255,), -1, cv2.LINE_AA, SUBPIXEL_BITS)
            return image + (intensity - image) * (alpha / np.float32(255))

        return draw_walker

    def create_light_change(
        self, start_s: float, gain: float, *, ramp_s: float = 0.0, uniform: bool = True
    ) -> Effect:
        """Create a linear ramp of the illumination to `gain`: uniform, or around one lamp."""
        ys, xs = np.indices(self.size, np.float32) / self.size[1]
        falloff = 1 if uniform else np.exp(-4 * ((xs - 0.2) ** 2 + ys**2))

        def apply_gain(image: Image, time_s: float) -> Image:
            progress = min(max((time_s - start_s) / max(ramp_s, 1e-6), 0), 1)
            return image * (1 + (gain - 1) * progress * falloff)

        return apply_gain

    def create_infrared_switch(self, start_s: float) -> Effect:
        """Create a switch to night mode: new reflectances, vignetting and 1 s of auto-exposure."""
        ys, xs = np.indices(self.size, np.float32) / self.size[1]
        vignette = 1.2 * np.exp(-3 * ((xs - 0.5) ** 2 + (ys - 0.3) ** 2))
        reflectance = 0.4 * self._create_background(variant=1)

        def apply_infrared(image: Image, time_s: float) -> Image:
            if time_s < start_s:
                return image
            return (0.5 * image + reflectance) * vignette * (1 + 0.7 ** (10 * (time_s - start_s)))

        return apply_infrared

    def create_clock_overlay(self, *, scale: float = 0.8, decimals: int = 0) -> Effect:
        """Create a timestamp overlay in the top left corner. It passes midnight after 7 s."""

        def draw_clock(image: Image, time_s: float) -> Image:
            minutes, seconds = divmod((SECONDS_PER_DAY - 7 + time_s) % SECONDS_PER_DAY, 60)
            text = f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
            text, overlay = text[: 8 + decimals + bool(decimals)], np.zeros(self.size, np.uint8)
            font_scale = scale * self._scale
            origin, thickness = (8, round(32 * font_scale)), round(2 * font_scale + 0.5)
            cv2.putText(overlay, text, origin, 0, font_scale, (255,), thickness)
            return np.maximum(image, overlay)

        return draw_clock

    def create_shake(
        self, start_s: float, amplitude: float, *, frequency_hz: float = 6.0
    ) -> Effect:
        """Create camera shake: a translation of about `amplitude` pixels, and a rotation."""
        rng = np.random.default_rng(self.seed)
        frequencies, phases = frequency_hz * rng.uniform(0.5, 1.5, (3, 4)), rng.random((3, 4))
        height, width = self.size

        def apply_shake(image: Image, time_s: float) -> Image:
            if time_s < start_s:
                return image
            waves = np.sin(2 * np.pi * (frequencies * time_s + phases))
            x, y, roll = amplitude / 2 * waves.sum(axis=1)
            matrix = cv2.getRotationMatrix2D((width / 2, height / 2), roll / 20, 1)
            matrix[:, 2] += self._scale * x, self._scale * y
            return cv2.warpAffine(image, matrix, (width, height), borderMode=cv2.BORDER_REFLECT)

        return apply_shake

    @property
    def _scale(self) -> float:
        return self.size[1] / REFERENCE_WIDTH

    def _create_background(self, variant: int = 0) -> Image:
        """Return random rectangles plus three octaves of value noise."""
        rng = np.random.default_rng([self.seed, variant])
        image = np.full((360, 640), 130, np.float32)
        for x, y, width, height in rng.integers(10, (600, 320, 200, 120), (25, 4)):
            image[y : y + height, x : x + width] = rng.uniform(90, 190)
        for cell_count in (16, 64, 200):
            octave = rng.normal(0, 4 + 4 * (self.seed % 3), (cell_count * 9 // 16, cell_count))
            image += cv2.resize(octave, (640, 360), interpolation=cv2.INTER_CUBIC)
        return cv2.resize(image, self.size[::-1], interpolation=cv2.INTER_AREA)
