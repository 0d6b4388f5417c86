"""Kernels of dense, robustly weighted, coarse-to-fine Lucas–Kanade flow.

One iteration is `compute_normal_equations`, `solve_normal_equations`, and a 5×5 box filter as
`smooth_horizontally` and `smooth_vertically`. There is one flow vector per cell of 2×2 pixels. Each
cell's constraint is linearized at its own estimate, so sums over a window stay valid where the flow
varies.

For a level of R × C cells, the arrays are float32, and the kernels are launched over (B, R, C):

    flow          (B, 2, R + 2 PAD, C + 2 PAD)   (u, v), in pixels of the level
    terms         (B, 5, R + 2 PAD, C + 2 PAD)   the planes XX to YT
    solution      (B, 3, R + 2 PAD, C + 2 PAD)   (mask × u, mask × v, mask) before smoothing
    row_sums      (B, 3, R + 2 PAD, C + 2 PAD)   `solution`, summed horizontally
    cell_mask     (B, R, C)   1 where a cell contributes; the others take their neighbors' flow
    active_rows   (B, R)      rows with a 0 are skipped, and their outputs stay unchanged
    gain          (B,)        the brightness of the current frame over that of the previous one

The border of `PAD` cells is zero, so that no stencil needs a bounds check. `pyramid` describes
`words` and `frame_table`. In local names, `old` is the previous frame and `new` the current one.
"""

from flowprofile.stream.compute import Array, f32, i32, inline, kernel

from .pyramid import CURRENT_SLOT, PREVIOUS_SLOT, get_pixel, lerp, read_cell, read_warped_cell

PAD = 2  # cells
OVER_RELAXATION = 1.3  # compensates for the part of each update that smoothing removes
GRADIENT_PENALTY = 0.3  # fraction of a cell's squared gradient that is added to its residual

# Planes of `terms`. The normal equations are [[XX, XY], [XY, YY]] (u, v) = (XT, YT).
TERM_COUNT = 5
XX, XY, YY, XT, YT = range(TERM_COUNT)


@kernel
def clear_flow(b: int, y: int, x: int, flow: Array) -> None:
    flow[b, 0, y + PAD, x + PAD] = 0.0
    flow[b, 1, y + PAD, x + PAD] = 0.0


@kernel
def upsample_flow(b: int, plane_row: int, x: int, flow: Array, coarser_flow: Array) -> None:
    """Initialize cells 2x and 2x + 1 by bilinear interpolation of the next coarser level.

    Launch over (B, 2 R, ⌈C / 2⌉). `plane_row` is 2 × row + component, where u is component 0.
    """
    y, component, last_row = plane_row >> 1, plane_row & 1, coarser_flow.shape[2] - 2 * PAD - 1
    far_row = min(max(y - 1 + 2 * (y & 1), 0) >> 1, last_row) + PAD
    near_even, near_odd = upsample_cell(coarser_flow, b, component, min(y >> 1, last_row) + PAD, x)
    far_even, far_odd = upsample_cell(coarser_flow, b, component, far_row, x)
    scale = 2.0 if i32(x) < i32((flow.shape[3] - 2 * PAD) >> 1) else 0.0  # the border stays zero
    flow[b, component, y + PAD, 2 * x + PAD] = 2.0 * lerp(near_even, far_even, 0.25)
    flow[b, component, y + PAD, 2 * x + 1 + PAD] = scale * lerp(near_odd, far_odd, 0.25)


@inline
def upsample_cell(flow: Array, b: int, component: int, row: int, x: int) -> tuple[float, float]:
    """Interpolate at the left and right halves of cell x, which may be one past the last."""
    left, middle = flow[b, component, row, x + PAD - 1], flow[b, component, row, x + PAD]
    right, last = flow[b, component, row, x + PAD + 1], i32(flow.shape[3] - 2 * PAD - 1)
    middle = middle if i32(x) <= last else left
    left, right = left if i32(x) > i32(0) else middle, right if i32(x) < last else middle
    return lerp(middle, left, 0.25), lerp(middle, right, 0.25)


@kernel
def compute_normal_equations(
    b: int,
    y: int,
    x: int,
    active_rows: Array,
    terms: Array,
    flow: Array,
    cell_mask: Array,
    words: Array,
    frame_table: Array,
    gain: Array,
    residual_scale: float,
) -> None:
    """Write one cell's `terms`: its structure tensor and right-hand side, with a Cauchy weight.

    The weight is halved at a mean squared residual of `residual_scale`, and falls to 0 where the
    flow points outside the image.
    """
    if active_rows[b, y] == 0.0:
        return
    old_slot, height, width = frame_table[b, PREVIOUS_SLOT], words.shape[1], 2 * words.shape[3]
    u, v = flow[b, 0, y + PAD, x + PAD], flow[b, 1, y + PAD, x + PAD]
    old0, old1, old2, old3 = read_cell(words, old_slot, y, x)
    new0, new1, new2, new3 = read_warped_cell(words, frame_table[b, CURRENT_SLOT], y, x, u, v)
    above = words[old_slot, max(2 * y - 1, 0), 0, x]
    upper, lower = words[old_slot, 2 * y, 0, x], words[old_slot, 2 * y + 1, 0, x]
    below = words[old_slot, min(2 * y + 2, height - 1), 0, x]
    dx0, dy0 = compute_sobel_gradient(above, upper, lower, 1)
    dx1, dy1 = compute_sobel_gradient(above, upper, lower, 2)
    dx2, dy2 = compute_sobel_gradient(upper, lower, below, 1)
    dx3, dy3 = compute_sobel_gradient(upper, lower, below, 2)
    inverse_gain = 1.0 / gain[b]
    dt0, dt1 = old0 - inverse_gain * new0, old1 - inverse_gain * new1
    dt2, dt3 = old2 - inverse_gain * new2, old3 - inverse_gain * new3

    xx = dx0 * dx0 + dx1 * dx1 + dx2 * dx2 + dx3 * dx3
    xy = dx0 * dy0 + dx1 * dy1 + dx2 * dy2 + dx3 * dy3
    yy = dy0 * dy0 + dy1 * dy1 + dy2 * dy2 + dy3 * dy3
    xt = dx0 * dt0 + dx1 * dt1 + dx2 * dt2 + dx3 * dt3
    yt = dy0 * dt0 + dy1 * dt1 + dy2 * dt2 + dy3 * dt3
    tt = dt0 * dt0 + dt1 * dt1 + dt2 * dt2 + dt3 * dt3

    warped_x, warped_y = f32(i32(2 * x)) + u, f32(i32(2 * y)) + v
    edge_distance = min(
        min(warped_x, f32(width - 2) - warped_x), min(warped_y, f32(height - 2) - warped_y)
    )
    weight = cell_mask[b, y, x] * min(max(2.0 * edge_distance + 1.0, 0.0), 1.0)
    weight /= 4.0 + (tt + GRADIENT_PENALTY * (xx + yy)) / residual_scale
    terms[b, XX, y + PAD, x + PAD] = weight * xx
    terms[b, XY, y + PAD, x + PAD] = weight * xy
    terms[b, YY, y + PAD, x + PAD] = weight * yy
    terms[b, XT, y + PAD, x + PAD] = weight * (xt + xx * u + xy * v)
    terms[b, YT, y + PAD, x + PAD] = weight * (yt + xy * u + yy * v)


@inline
def compute_sobel_gradient(above: int, middle: int, below: int, i: int) -> tuple[float, float]:
    """Return (dx, dy) at byte `i` of `middle`, from the words of three consecutive rows."""
    left = get_pixel(above, i - 1) + 2.0 * get_pixel(middle, i - 1) + get_pixel(below, i - 1)
    right = get_pixel(above, i + 1) + 2.0 * get_pixel(middle, i + 1) + get_pixel(below, i + 1)
    top = get_pixel(above, i - 1) + 2.0 * get_pixel(above, i) + get_pixel(above, i + 1)
    bottom = get_pixel(below, i - 1) + 2.0 * get_pixel(below, i) + get_pixel(below, i + 1)
    return 0.125 * (right - left), 0.125 * (bottom - top)


@kernel
def solve_normal_equations(
    b: int,
    y: int,
    x: int,
    active_rows: Array,
    solution: Array,
    flow: Array,
    cell_mask: Array,
    terms: Array,
    regularization_weight: float,
) -> None:
    """Solve the 2×2 system of 3×3 cells, with Tikhonov regularization toward `flow`."""
    if active_rows[b, y] == 0.0:
        return
    u, v = flow[b, 0, y + PAD, x + PAD], flow[b, 1, y + PAD, x + PAD]
    xx = average_window(terms, b, XX, y, x) + regularization_weight
    yy = average_window(terms, b, YY, y, x) + regularization_weight
    xy = average_window(terms, b, XY, y, x)
    xt = average_window(terms, b, XT, y, x) + regularization_weight * u
    yt = average_window(terms, b, YT, y, x) + regularization_weight * v
    inverse_determinant = 1.0 / (xx * yy - xy * xy)
    solution[b, 0, y + PAD, x + PAD] = cell_mask[b, y, x] * lerp(
        u, inverse_determinant * (yy * xt - xy * yt), OVER_RELAXATION
    )
    solution[b, 1, y + PAD, x + PAD] = cell_mask[b, y, x] * lerp(
        v, inverse_determinant * (xx * yt - xy * xt), OVER_RELAXATION
    )
    solution[b, 2, y + PAD, x + PAD] = cell_mask[b, y, x]


@inline
def average_window(terms: Array, b: int, plane: int, y: int, x: int) -> float:
    """Return the mean of one plane over the 3×3 cells around (y, x)."""
    total = 0.0
    for dy in range(PAD - 1, PAD + 2):
        for dx in range(PAD - 1, PAD + 2):
            total += terms[b, plane, y + dy, x + dx]
    return total * (1.0 / 9.0)


@kernel
def smooth_horizontally(
    b: int, y: int, x: int, active_rows: Array, row_sums: Array, solution: Array
) -> None:
    """First pass of the masked 5×5 box filter: sum 5 columns of each plane of `solution`."""
    if active_rows[b, y] == 0.0:
        return
    for plane in range(3):
        total = 0.0
        for dx in range(2 * PAD + 1):
            total += solution[b, plane, y + PAD, x + dx]
        row_sums[b, plane, y + PAD, x + PAD] = total


@kernel
def smooth_vertically(
    b: int, y: int, x: int, active_rows: Array, flow: Array, row_sums: Array
) -> None:
    """Second pass: sum 5 rows, divide by the number of contributing cells, and update `flow`."""
    if active_rows[b, y] == 0.0:
        return
    u, v, cell_count = 0.0, 0.0, 0.0
    for dy in range(2 * PAD + 1):
        u += row_sums[b, 0, y + dy, x + PAD]
        v += row_sums[b, 1, y + dy, x + PAD]
        cell_count += row_sums[b, 2, y + dy, x + PAD]
    inverse_count = 1.0 / max(cell_count, 1.0)
    flow[b, 0, y + PAD, x + PAD] = inverse_count * u
    flow[b, 1, y + PAD, x + PAD] = inverse_count * v
