"""Kernels that detect the changed cells, and sum the flow's energy over them.

Change is detected on the R × C cells of `PyramidConfig.change_level`. The arrays are float32:

    excess            (B, R + 2, C + 2)   gray levels above the threshold, with a zero border
    change_mask       (B, R + 2, C + 2)   1 where a cell changed, with a zero border
    region_masks      (cameras, R, C)     0 where the user masks a cell, else 1
    energy_weights    (B, R, C)           from 0 to 1
    coarse_flow       (B, R, C, 2)        (u, v), in frame pixels
    row_statistics    (B, R, STATISTICS_COLUMN_COUNT)
    statistics        (B, STATISTICS_COLUMN_COUNT)

`lucas_kanade` describes `flow`, `cell_mask` and `active_rows`. They belong to the finest solved
level, which is `level_shift` levels below the change level.
"""

from flowprofile.stream.compute import Array, f32, inline, kernel

from .lucas_kanade import PAD
from .photometric import (
    CHANGE_THRESHOLD,
    ILLUMINATION_GAIN,
    PHOTOMETRIC_COLUMN_COUNT,
    compute_gain_compensated_difference,
)
from .pyramid import CAMERA_INDEX, CURRENT_SLOT, PREVIOUS_SLOT, read_cell

EDGE_MARGIN = 0.04  # fraction of a cell's contrast, since codec errors concentrate at edges
MIN_NEIGHBORHOOD_EXCESS = 0.75  # thresholds, summed over 3×3 cells; rejects isolated blocks

# The columns of `statistics` after those of `photometric`. The bounding box is in cells.
STATISTICS_COLUMN_COUNT = PHOTOMETRIC_COLUMN_COUNT + 6
ENERGY, CHANGED_COUNT, LEFT, RIGHT, TOP, BOTTOM = range(
    PHOTOMETRIC_COLUMN_COUNT, STATISTICS_COLUMN_COUNT
)


@kernel
def compute_excess_change(
    b: int,
    y: int,
    x: int,
    excess: Array,
    words: Array,
    frame_table: Array,
    statistics: Array,
    region_masks: Array,
) -> None:
    """Compute by how much a cell's mean gain-compensated difference exceeds its threshold."""
    old0, old1, old2, old3 = read_cell(words, frame_table[b, PREVIOUS_SLOT], y, x)
    contrast = max(max(old0, old1), max(old2, old3)) - min(min(old0, old1), min(old2, old3))
    threshold = statistics[b, CHANGE_THRESHOLD] + EDGE_MARGIN * contrast
    new0, new1, new2, new3 = read_cell(words, frame_table[b, CURRENT_SLOT], y, x)
    gain = statistics[b, ILLUMINATION_GAIN]
    total = compute_gain_compensated_difference(old0, new0, gain)
    total += compute_gain_compensated_difference(old1, new1, gain)
    total += compute_gain_compensated_difference(old2, new2, gain)
    total += compute_gain_compensated_difference(old3, new3, gain)
    change = 0.25 * total
    camera = frame_table[b, CAMERA_INDEX]
    excess[b, y + 1, x + 1] = region_masks[camera, y, x] * max(change - threshold, 0.0)


@kernel
def compute_change_mask(
    b: int, y: int, x: int, change_mask: Array, excess: Array, statistics: Array
) -> None:
    """Mark a cell that has an excess, if that of its 3×3 neighborhood is large enough."""
    margin = (
        sum_neighborhood(excess, b, y, x)
        - MIN_NEIGHBORHOOD_EXCESS * statistics[b, CHANGE_THRESHOLD]
    )
    change_mask[b, y + 1, x + 1] = 1.0 if min(margin, excess[b, y + 1, x + 1]) > 0.0 else 0.0


@inline
def sum_neighborhood(cells: Array, b: int, y: int, x: int) -> float:
    """Sum the 3×3 cells around cell (y, x) of an array with a border of one cell."""
    total = 0.0
    for dy in range(3):
        for dx in range(3):
            total += cells[b, y + dy, x + dx]
    return total


@kernel
def init_masked_flow(
    b: int,
    y: int,
    x: int,
    masked_flow: Array,
    cell_mask: Array,
    flow: Array,
    change_mask: Array,
    level_shift: int,
) -> None:
    """Initialize a second solve from `flow`, to which only the changed cells contribute.

    In `flow`, the static cells around a small object bias its speed toward 0, by an amount that
    depends on their noise. Its energy would then jump at every keyframe.
    """
    cell_mask[b, y, x] = change_mask[b, (y >> level_shift) + 1, (x >> level_shift) + 1]
    masked_flow[b, 0, y + PAD, x + PAD] = flow[b, 0, y + PAD, x + PAD]
    masked_flow[b, 1, y + PAD, x + PAD] = flow[b, 1, y + PAD, x + PAD]


@kernel
def mark_active_rows(
    b: int, y: int, _: int, active_rows: Array, change_mask: Array, level_shift: int
) -> None:
    """Select the rows of the second solve: those within `PAD` of a nonzero energy weight."""
    first_row = max(y - PAD, 0) >> level_shift
    last_row = min(((y + PAD) >> level_shift) + 2, change_mask.shape[1] - 1)
    changed_count = 0.0
    for row in range(first_row, last_row + 1):
        for x in range(change_mask.shape[2]):
            changed_count += change_mask[b, row, x]
    active_rows[b, y] = changed_count


@kernel
def dilate_change_mask(
    b: int,
    y: int,
    x: int,
    energy_weights: Array,
    change_mask: Array,
    region_masks: Array,
    frame_table: Array,
) -> None:
    """Weight an unchanged cell by its changed neighbors: an object's interior may not change."""
    weight = max(change_mask[b, y + 1, x + 1], sum_neighborhood(change_mask, b, y, x) * (1.0 / 9.0))
    energy_weights[b, y, x] = weight * region_masks[frame_table[b, CAMERA_INDEX], y, x]


@kernel
def reduce_row_energy(
    b: int,
    y: int,
    _: int,
    row_statistics: Array,
    coarse_flow: Array,
    flow: Array,
    energy_weights: Array,
    change_mask: Array,
    subdivision: int,
    scale: float,
) -> None:
    """Write one row of `row_statistics` and of `coarse_flow`. Launch over (B, R, 1).

    Each cell covers `subdivision` × `subdivision` vectors of `flow`, whose unit is `scale` frame
    pixels.
    """
    column_count = energy_weights.shape[2]
    energy, changed_count, left, right = 0.0, 0.0, f32(column_count), 0.0
    mean_scale = scale / f32(subdivision * subdivision)
    for x in range(column_count):
        u_sum, v_sum = 0.0, 0.0
        if energy_weights[b, y, x] > 0.0:
            for row in range(y * subdivision + PAD, (y + 1) * subdivision + PAD):
                for column in range(x * subdivision + PAD, (x + 1) * subdivision + PAD):
                    u, v = flow[b, 0, row, column], flow[b, 1, row, column]
                    u_sum += u
                    v_sum += v
                    energy += energy_weights[b, y, x] * (u * u + v * v)
            if change_mask[b, y + 1, x + 1] > 0.0:
                changed_count += 1.0
                left, right = min(left, f32(x)), f32(x + 1)
        coarse_flow[b, y, x, 0] = mean_scale * u_sum
        coarse_flow[b, y, x, 1] = mean_scale * v_sum
    # A vector is in units of `scale` pixels, and covers a square of 2 × `scale` pixels.
    row_statistics[b, y, ENERGY] = energy * scale * scale * (2.0 * scale) * (2.0 * scale)
    row_statistics[b, y, CHANGED_COUNT] = changed_count
    row_statistics[b, y, LEFT] = left
    row_statistics[b, y, RIGHT] = right


@kernel
def reduce_frame_energy(b: int, y: int, x: int, statistics: Array, row_statistics: Array) -> None:
    """Reduce `row_statistics` to the columns ENERGY to BOTTOM. Launch over (B, 1, 1)."""
    energy, changed_count = 0.0, 0.0
    left, right, top, bottom = row_statistics[b, 0, LEFT], 0.0, f32(row_statistics.shape[1]), 0.0
    for row in range(row_statistics.shape[1]):
        if row_statistics[b, row, CHANGED_COUNT] > 0.0:
            left = min(left, row_statistics[b, row, LEFT])
            right = max(right, row_statistics[b, row, RIGHT])
            top, bottom = min(top, f32(row)), f32(row + 1)
        energy += row_statistics[b, row, ENERGY]
        changed_count += row_statistics[b, row, CHANGED_COUNT]
    statistics[b, ENERGY] = energy
    statistics[b, CHANGED_COUNT] = changed_count
    statistics[b, LEFT] = left
    statistics[b, RIGHT] = right
    statistics[b, TOP] = top
    statistics[b, BOTTOM] = bottom
