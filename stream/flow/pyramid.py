"""The Gaussian image pyramid: its geometry, the kernels that build it, and its sampling functions.

Level l is 2**l times smaller than the frame. A *cell* is a block of 2×2 pixels of a level. A level
of H × W pixels has two representations:

    image   (B, H, W + IMAGE_MARGIN) uint8      pixel x is in column x + 1
    words   (slots, H, 2, W // 2) int32         the word for pixel x is at [slot, y, x % 2, x // 2]

Each word packs pixels x - 1 to x + 2 of a row, with the edges replicated. One load then fetches a
whole row of any stencil, so a warp needs three gathers per cell instead of sixteen. Cells start at
even x, so their words are contiguous.

`frame_table` is (B + 1, 3) int32, with one row per frame of the batch and the columns below. Its
last row holds the number of frames in column 0.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

from flowprofile.stream.compute import Array, f32, i32, inline, kernel, u8

PresetName = Literal["fast", "balanced", "fine"]

MIN_FRAME_SIDE = 4  # pixels; a smaller frame has no flow
MIN_LEVEL_SIDE = 8  # pixels of the coarsest level
MIN_CHANGE_LEVEL_SIDE = 24  # pixels
MAX_CHANGE_LEVEL = 2
IMAGE_MARGIN = 3  # padding columns of an image: one on the left, two on the right

# By level; the last value also applies to coarser levels. Fine levels are noisier.
REGULARIZATION_WEIGHTS = (1.2, 0.7, 0.25, 0.1)  # squared gray levels
RESIDUAL_SCALES = (3.0, 3.0, 2.0, 0.7)  # squared gray levels

# Columns of `frame_table`.
CURRENT_SLOT = 0  # the frame's slot in `words`
PREVIOUS_SLOT = 1  # the slot of the same camera's previous frame
CAMERA_INDEX = 2  # the index into per-camera arrays


@dataclass(frozen=True)
class Preset:
    finest_level: int
    iteration_counts: tuple[int, ...]  # from the finest level; the last applies to coarser levels


PRESETS: dict[str, Preset] = {
    "fast": Preset(finest_level=2, iteration_counts=(3, 4)),
    "balanced": Preset(finest_level=1, iteration_counts=(3, 5)),
    "fine": Preset(finest_level=0, iteration_counts=(4, 5)),
}


@dataclass(frozen=True)
class PyramidConfig:
    """The levels that a preset uses for one frame size, and the solver's parameters at each."""

    frame_size: tuple[int, int]  # (height, width)
    preset: Preset
    input_level: int  # of the luma input: 0, or 1 if the luma conversion halves it
    finest_level: int  # the last level that is solved
    change_level: int  # the level of change detection
    coarsest_level: int

    @classmethod
    def from_preset(cls, preset_name: PresetName, frame_size: tuple[int, int]) -> Self:
        def find_coarsest_level(min_side: int) -> int:
            """Return the coarsest level whose shorter side has at least `min_side` pixels."""
            return max(0, (min(frame_size) // min_side).bit_length() - 1)

        preset = PRESETS[preset_name]
        change_level = min(MAX_CHANGE_LEVEL, find_coarsest_level(MIN_CHANGE_LEVEL_SIDE))
        finest_level = min(preset.finest_level, change_level)
        return cls(
            frame_size,
            preset,
            input_level=min(finest_level, 1),
            finest_level=finest_level,
            change_level=change_level,
            coarsest_level=find_coarsest_level(MIN_LEVEL_SIDE),
        )

    @property
    def solved_levels(self) -> range:
        """The levels at which the flow is solved, from coarse to fine."""
        return range(self.coarsest_level, self.finest_level - 1, -1)

    @cached_property
    def change_cell_side(self) -> int:
        """The side of a cell of `change_level`, in frame pixels."""
        return 2 << self.change_level

    @cached_property
    def change_grid_shape(self) -> tuple[int, int]:
        """The (rows, columns) of cells of `change_level`."""
        return self.get_grid_shape(self.change_level)

    @cached_property
    def change_cell_count(self) -> int:
        return math.prod(self.change_grid_shape)

    def get_image_shape(self, level: int) -> tuple[int, int]:
        """Return the (height, width) of `level`, in pixels."""
        return self.frame_size[0] >> level, self.frame_size[1] >> level

    def get_grid_shape(self, level: int) -> tuple[int, int]:
        """Return the (rows, columns) of `level`, in cells."""
        return self.get_image_shape(level + 1)

    def get_iteration_count(self, level: int) -> int:
        counts = self.preset.iteration_counts
        return counts[min(level - self.finest_level, len(counts) - 1)]

    def get_regularization_weight(self, level: int) -> float:
        """Return the weight of the Tikhonov term, which damps the update of the estimate."""
        return REGULARIZATION_WEIGHTS[min(level, len(REGULARIZATION_WEIGHTS) - 1)]

    def get_residual_scale(self, level: int) -> float:
        """Return the mean squared residual at which a cell's robust weight is halved."""
        return RESIDUAL_SCALES[min(level, len(RESIDUAL_SCALES) - 1)]


@kernel
def load_input_level(b: int, y: int, x: int, image: Array, luma: Array) -> None:
    """Copy (B, H, W) uint8 `luma` into the padded `image`."""
    image[b, y, x + 1] = luma[b, y, x]


@inline
def read_five_pixels(image: Array, b: int, y: int, x: int) -> tuple[int, int, int, int, int]:
    """Return pixels 2x - 1 to 2x + 3 of row y, with replicated edges. An odd last one is unused."""
    first, second = i32(image[b, y, 2 * x + 1]), i32(image[b, y, 2 * x + 2])
    left, third = i32(image[b, y, 2 * x]), i32(image[b, y, 2 * x + 3])
    fourth = i32(image[b, y, 2 * x + 4])
    is_interior = i32(x) < i32(((image.shape[2] - IMAGE_MARGIN) >> 1) - 1)
    third, fourth = third if is_interior else second, fourth if is_interior else second
    return left if i32(x) > i32(0) else first, first, second, third, fourth


@kernel
def pack_words(b: int, y: int, x: int, words: Array, image: Array, frame_table: Array) -> None:
    """Write the words of pixels 2x and 2x + 1 to the frame's slot. Launch over (B, H, W // 2)."""
    left, first, second, third, fourth = read_five_pixels(image, b, y, x)
    words[frame_table[b, CURRENT_SLOT], y, 0, x] = left | first << 8 | second << 16 | third << 24
    words[frame_table[b, CURRENT_SLOT], y, 1, x] = first | second << 8 | third << 16 | fourth << 24


@kernel
def downsample_level(b: int, y: int, x: int, coarser_image: Array, image: Array) -> None:
    """Filter `image` with the separable binomial kernel 1-3-3-1, and decimate it by 2."""
    outer = filter_row(image, b, max(2 * y - 1, 0), x)
    outer += filter_row(image, b, min(2 * y + 2, image.shape[1] - 1), x)
    inner = filter_row(image, b, 2 * y, x) + filter_row(image, b, 2 * y + 1, x)
    coarser_image[b, y, x + 1] = u8((outer + 3 * inner + 32) >> 6)


@inline
def filter_row(image: Array, b: int, y: int, x: int) -> int:
    """Return the unnormalized 1-3-3-1 sum of pixels 2x - 1 to 2x + 2 of row y."""
    left, first, second, third, _ = read_five_pixels(image, b, y, x)
    return i32(left + 3 * (first + second) + third)


@inline
def get_pixel(word: int, byte_index: int) -> float:
    """Unpack one pixel. In the word for pixel x, byte 1 is pixel x."""
    return f32(i32(word >> 8 * byte_index & 255))


@inline
def read_cell(words: Array, slot: int, y: int, x: int) -> tuple[float, float, float, float]:
    """Return the 2×2 pixels of cell (y, x), in row-major order."""
    upper, lower = words[slot, 2 * y, 0, x], words[slot, 2 * y + 1, 0, x]
    return get_pixel(upper, 1), get_pixel(upper, 2), get_pixel(lower, 1), get_pixel(lower, 2)


@inline
def read_warped_cell(
    words: Array, slot: int, y: int, x: int, u: float, v: float
) -> tuple[float, float, float, float]:
    """Like `read_cell`, displaced by (u, v) pixels: bilinear, and clamped to the image."""
    height, width = words.shape[1], 2 * words.shape[3]
    warped_x = min(max(f32(i32(2 * x)) + u, 0.0), f32(width - 2))
    warped_y = min(max(f32(i32(2 * y)) + v, 0.0), f32(height - 2))
    column, row = i32(warped_x), i32(warped_y)
    fraction_x, fraction_y = warped_x - f32(column), warped_y - f32(row)
    parity, word_index = column & 1, column >> 1
    top0, top1 = interpolate_pair(words[slot, row, parity, word_index], fraction_x)
    middle0, middle1 = interpolate_pair(words[slot, row + 1, parity, word_index], fraction_x)
    bottom0, bottom1 = interpolate_pair(
        words[slot, min(row + 2, height - 1), parity, word_index], fraction_x
    )
    return (
        lerp(top0, middle0, fraction_y),
        lerp(top1, middle1, fraction_y),
        lerp(middle0, bottom0, fraction_y),
        lerp(middle1, bottom1, fraction_y),
    )


@inline
def interpolate_pair(word: int, fraction: float) -> tuple[float, float]:
    """From the word for pixel x, interpolate at x + `fraction` and at x + 1 + `fraction`."""
    middle = get_pixel(word, 2)
    return lerp(get_pixel(word, 1), middle, fraction), lerp(middle, get_pixel(word, 3), fraction)


@inline
def lerp(start: float, end: float, fraction: float) -> float:
    return start + fraction * (end - start)
