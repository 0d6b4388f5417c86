"""The demo's RGB scene: a wheel that rotates at a known period, and a ball that bounces past."""

import math
from collections.abc import Iterator
from itertools import count

import cv2
import numpy as np
from numpy.typing import NDArray

from .scenes import SUBPIXEL_BITS
from .writer import encode_mp4

Color = tuple[int, int, int]
Point = tuple[float, float]  # (x, y) at 640×360

FRAME_COUNT = 400  # a multiple of PERIOD_FRAMES, so that the clip loops seamlessly
PERIOD_FRAMES = 40  # per rotation of the wheel
BALL_FRAMES = range(56, 112)  # the indices at which the ball is drawn
FLOOR_Y = 290
WHEEL_CENTER = (440, 160)
CAMERA_SETTINGS = {  # zones that separate the ball from the wheel
    "zones": {
        "floor": [[0.02, 0.12], [0.5, 0.12], [0.5, 0.88], [0.02, 0.88]],
        "wheel": [[0.53, 0.16], [0.85, 0.16], [0.85, 0.74], [0.53, 0.74]],
    },
    "rhythm_zone": "wheel",
}

DARK_GRAY = (38, 48, 66)
STEEL = (104, 120, 142)
CREAM = (250, 244, 230)
TEAL = (22, 150, 150)
GOLD = (246, 186, 58)
CORAL = (240, 110, 80)
BLUE = (44, 62, 140)


class DemoScene:
    """Draws any frame of the clip, at 16:9 and any width."""

    def __init__(self, width: int = 640) -> None:
        self.width, self.height = width // 2 * 2, round(width * 9 / 32) * 2
        self._scale = self.width / 640
        self._background = self._draw_background()

    def draw(self, index: int) -> NDArray[np.uint8]:
        """Return frame `index` as (H, W, 3) RGB. The clip repeats after `FRAME_COUNT` frames."""
        image = self._background.copy()
        self._draw_wheel(image, 2 * math.pi * index / PERIOD_FRAMES)
        if (clip_index := index % FRAME_COUNT) in BALL_FRAMES:
            self._draw_ball(image, (clip_index - BALL_FRAMES.start) / (len(BALL_FRAMES) - 1))
        return image

    def encode(self, *, frame_count: int = FRAME_COUNT) -> bytes:
        """Return the start of the clip as an H.264 MP4 file."""
        return encode_mp4(map(self.draw, range(frame_count)), {"preset": "superfast", "crf": 20})

    def _draw_background(self) -> NDArray[np.uint8]:
        ys = np.linspace(0, 360, self.height)[:, None, None]
        wall = np.array([226, 232, 238]) - ys / 12
        floor = np.array([176, 150, 124]) - (ys - FLOOR_Y) / 3
        image = np.where(ys < FLOOR_Y, wall, floor).repeat(self.width, axis=1).astype(np.uint8)
        for x in range(-200, 900, 70):  # floorboards
            self._draw_line(image, (x, FLOOR_Y), (x + (x - 320) * 0.35, 360), (140, 116, 94), 1)
        self._draw_line(image, (0, FLOOR_Y), (640, FLOOR_Y), STEEL, 3)
        for x, y in [(50, 40), (112, 40), (50, 98), (112, 98)]:  # window panes
            self._draw_rectangle(image, x - 4, y - 4, 66, 62, CREAM)
            self._draw_rectangle(image, x, y, 58, 54, (150, 198, 228))
        for x, y in [(36, 240), (92, 240), (62, 188)]:  # boxes
            self._draw_rectangle(image, x, y, 52, 50, (196, 154, 100))
            self._draw_rectangle(image, x + 21, y, 10, 18, (226, 200, 156))
        for x in (-60, 60):  # the wheel's stand
            self._draw_line(image, WHEEL_CENTER, (WHEEL_CENTER[0] + x, FLOOR_Y + 8), STEEL, 10)
        texture = np.random.default_rng(0).normal(0, 3, (180, 320)).astype(np.float32)
        texture = np.asarray(cv2.resize(texture, (self.width, self.height)))
        return np.clip(image + texture[:, :, None], 0, 255).astype(np.uint8)

    def _draw_wheel(self, image: NDArray[np.uint8], angle: float) -> None:
        self._draw_disc(image, WHEEL_CENTER, 96, DARK_GRAY)
        self._draw_disc(image, WHEEL_CENTER, 88, CREAM)
        self._draw_sector(image, WHEEL_CENTER, 88, angle, angle + 2.4, TEAL)
        self._draw_sector(image, WHEEL_CENTER, 88, angle + 2.4, angle + 3.6, GOLD)
        self._draw_disc(image, WHEEL_CENTER, 12, DARK_GRAY)

    def _draw_ball(self, image: NDArray[np.uint8], progress: float) -> None:
        radius = 42
        bounce = abs(math.sin(math.pi * (0.62 + 1.1 * progress)))
        center = (-radius + (640 + 2 * radius) * progress, 296 - 170 * bounce)
        for sector_index in range(6):
            angle = 2.5 * progress + sector_index * math.pi / 3
            color = BLUE if sector_index % 2 else CORAL
            self._draw_sector(image, center, radius, angle, angle + math.pi / 3, color)

    def _draw_disc(self, image: np.ndarray, center: Point, radius: float, color: Color) -> None:
        self._draw_sector(image, center, radius, 0, 2 * math.pi, color)

    def _draw_sector(
        self,
        image: np.ndarray,
        center: Point,
        radius: float,
        start_angle: float,
        end_angle: float,
        color: Color,
    ) -> None:
        angles = np.linspace(start_angle, end_angle, 64)
        arc = center + radius * np.column_stack([np.cos(angles), np.sin(angles)])
        self._fill_polygon(image, np.vstack([center, arc]), color)

    def _draw_rectangle(
        self, image: np.ndarray, x: int, y: int, width: int, height: int, color: Color
    ) -> None:
        unit_square = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
        self._fill_polygon(image, unit_square * (width, height) + (x, y), color)

    def _draw_line(
        self, image: np.ndarray, start: Point, end: Point, color: Color, thickness: float
    ) -> None:
        direction = np.subtract(end, start)
        normal = direction[::-1] * (-1, 1) * thickness / 2 / np.hypot(*direction)
        vertices = np.array([start + normal, end + normal, end - normal, start - normal])
        self._fill_polygon(image, vertices, color)

    def _fill_polygon(self, image: np.ndarray, vertices: np.ndarray, color: Color) -> None:
        fixed_point = np.rint(vertices * self._scale * 2**SUBPIXEL_BITS).astype(np.int32)
        cv2.fillPoly(image, [fixed_point], color, cv2.LINE_AA, SUBPIXEL_BITS)


def render_noisy_demo(width: int, height: int) -> Iterator[np.ndarray]:
    """Yield the scene endlessly with sensor noise, cropped at the top right to (H, W, 3)."""
    scene, rng = DemoScene(max(width, height * 16 // 9)), np.random.default_rng(0)
    noise = rng.integers(0, 10, (height + 64, width + 64, 1), np.uint8).repeat(3, axis=2)
    for index in count():
        y, x = rng.integers(0, 64, 2)
        image = scene.draw(index)[:height, -width:]
        yield cv2.subtract(image, noise[y : y + height, x : x + width])
