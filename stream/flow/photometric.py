"""Kernels that estimate the changes that are not motion: global illumination gain, and noise.

The gain is the median ratio of two frames. The noise is a quantile of the residual after warping.
Both are computed from a fixed grid of sample cells, and are robust to objects that cover less than
about half of the image.

The arrays are float32:

    samples          (B, SAMPLE_PLANE_COUNT, SAMPLE_COUNT)
    gain             (B,)
    quantile_table   (len(QUANTILE_TABLE), 3)
    quantiles        (B, len(QUANTILE_TABLE))
    statistics       (B, columns); this module writes the first `PHOTOMETRIC_COLUMN_COUNT`
    noise_levels     (cameras,), the state that persists between frames

`pyramid` describes `words` and `frame_table`, and `lucas_kanade` describes `flow`. In local names,
`old` is the previous frame and `new` the current one.
"""

from flowprofile.stream.compute import Array, f32, i32, inline, kernel

from .lucas_kanade import PAD
from .pyramid import CAMERA_INDEX, CURRENT_SLOT, PREVIOUS_SLOT, read_cell, read_warped_cell

SAMPLE_ROWS = 16
SAMPLE_COLUMNS = 24
SAMPLE_COUNT = SAMPLE_ROWS * SAMPLE_COLUMNS
BISECTION_STEPS = 14

# Planes of `samples`. All but RATIO are in gray levels.
RATIO = 0  # NEW_MEAN over OLD_MEAN
OLD_MEAN = 1  # the mean of the cell's pixels
NEW_MEAN = 2  # the same after warping
UNWARPED_DIFFERENCE = 3  # the gain-compensated change of the mean, without warping
WARPED_DIFFERENCE = 4  # the same with warping
PIXEL_RESIDUAL = 5  # the mean absolute change of the pixels, with gain and warping
SAMPLE_PLANE_COUNT = 6

# The inputs of `compute_frame_statistics`, as (plane, quantile, upper bound of the values).
QUANTILE_TABLE = [
    (PIXEL_RESIDUAL, 0.6, 256),
    (UNWARPED_DIFFERENCE, 0.7, 256),
    (WARPED_DIFFERENCE, 0.7, 256),
    (RATIO, 0.1, 2),
    (RATIO, 0.9, 2),
]

# Columns of `statistics`.
RESIDUAL = 0  # this frame's noise estimate, in gray levels
CORRELATION_DISTANCE = 1  # 1 minus the correlation of the two frames' vertical differences
WARP_IMPROVEMENT = 2  # the factor by which warping reduces the difference
ILLUMINATION_GAIN = 3
CHANGE_THRESHOLD = 4  # gray levels
PHOTOMETRIC_COLUMN_COUNT = 5

MAX_GAIN = 16.0
GAIN_DEAD_ZONE = 0.008  # a smaller deviation from 1 is within the error of the estimate
MAX_NOISE = 8.0  # gray levels
NOISE_DECAY = 0.998  # per frame; slow enough to last from one keyframe to the next
INITIAL_NOISE = 0.5  # gray levels; assumed until a keyframe shows the real level
MIN_THRESHOLD = 2.0  # gray levels
NOISE_MARGIN = 3.0  # multiple of the noise that is added to the threshold
GLOBAL_MOTION_IMPROVEMENT = 1.6  # only real motion gives a higher WARP_IMPROVEMENT
QUANTIZATION_ERROR = 0.25  # gray levels


@kernel
def sample_cells(
    b: int,
    y: int,
    x: int,
    samples: Array,
    flow: Array,
    words: Array,
    frame_table: Array,
    gain: Array,
) -> None:
    """Compare one cell with its warped counterpart. Launch over the grid of samples."""
    row = (2 * y + 1) * (words.shape[1] >> 1) // (2 * SAMPLE_ROWS)
    column = (2 * x + 1) * words.shape[3] // (2 * SAMPLE_COLUMNS)
    u, v = flow[b, 0, row + PAD, column + PAD], flow[b, 1, row + PAD, column + PAD]
    old0, old1, old2, old3 = read_cell(words, frame_table[b, PREVIOUS_SLOT], row, column)
    new0, new1, new2, new3 = read_warped_cell(
        words, frame_table[b, CURRENT_SLOT], row, column, u, v
    )
    old_mean, new_mean = 0.25 * (old0 + old1 + old2 + old3), 0.25 * (new0 + new1 + new2 + new3)
    upper = abs(new0 - gain[b] * old0) + abs(new1 - gain[b] * old1)
    lower = abs(new2 - gain[b] * old2) + abs(new3 - gain[b] * old3)
    index = y * SAMPLE_COLUMNS + x
    unwarped0, unwarped1, unwarped2, unwarped3 = read_cell(
        words, frame_table[b, CURRENT_SLOT], row, column
    )
    samples[b, UNWARPED_DIFFERENCE, index] = compute_gain_compensated_difference(
        old_mean, 0.25 * (unwarped0 + unwarped1 + unwarped2 + unwarped3), gain[b]
    )
    samples[b, WARPED_DIFFERENCE, index] = abs(new_mean - gain[b] * old_mean)
    samples[b, RATIO, index] = (new_mean + 1.0) / (old_mean + 1.0)
    samples[b, OLD_MEAN, index] = old_mean
    samples[b, NEW_MEAN, index] = new_mean
    samples[b, PIXEL_RESIDUAL, index] = 0.25 * (upper + lower)


@inline
def compute_gain_compensated_difference(old: float, new: float, gain: float) -> float:
    """Return how far `new - old` lies outside the range that a change of `gain` can explain.

    Illumination is uneven and sensors clip, so that range is 0 to twice the predicted change.
    """
    allowed = 2.0 * (gain - 1.0) * max(old, 64.0)
    return max(max(new - old - max(allowed, 0.0), min(allowed, 0.0) + old - new), 0.0)


@kernel
def estimate_gain(b: int, y: int, x: int, gain: Array, samples: Array) -> None:
    """Set `gain` to the median ratio of the samples. Launch over (B, 1, 1)."""
    ratio = max(find_quantile(samples, b, RATIO, 0.5, MAX_GAIN), 1.0 / MAX_GAIN)
    gain[b] = ratio if abs(ratio - 1.0) > GAIN_DEAD_ZONE else 1.0


@kernel
def compute_quantiles(
    b: int, y: int, x: int, quantiles: Array, samples: Array, quantile_table: Array
) -> None:
    """Evaluate row x of `quantile_table`, so that a GPU computes all rows in parallel."""
    quantiles[b, x] = find_quantile(
        samples, b, i32(quantile_table[x, 0]), quantile_table[x, 1], quantile_table[x, 2]
    )


@kernel
def compute_frame_statistics(
    b: int, y: int, x: int, statistics: Array, quantiles: Array, samples: Array, gain: Array
) -> None:
    """Write the columns RESIDUAL to ILLUMINATION_GAIN. Launch over (B, 1, 1)."""
    statistics[b, RESIDUAL] = quantiles[b, 0]
    statistics[b, WARP_IMPROVEMENT] = quantiles[b, 1] / (quantiles[b, 2] + QUANTIZATION_ERROR)
    # A codec applies a fade to some blocks and skips the rest, which shows only in the tails.
    skew = quantiles[b, 3] + quantiles[b, 4] - 2.0
    statistics[b, ILLUMINATION_GAIN] = (
        gain[b] if gain[b] != 1.0 else 1.0 + min(max(0.5 * skew, -0.02), 0.02)
    )
    cross_power, old_power, new_power = 0.0, 1.0, 1.0
    # Differences between rows of samples are insensitive to uneven illumination.
    for i in range(SAMPLE_COUNT - SAMPLE_COLUMNS):
        old = samples[b, OLD_MEAN, i] - samples[b, OLD_MEAN, i + SAMPLE_COLUMNS]
        new = samples[b, NEW_MEAN, i] - samples[b, NEW_MEAN, i + SAMPLE_COLUMNS]
        cross_power += old * new
        old_power += old * old
        new_power += new * new
    statistics[b, CORRELATION_DISTANCE] = 1.0 - cross_power / (old_power * new_power) ** 0.5


@inline
def find_quantile(samples: Array, b: int, plane: int, fraction: float, upper_bound: float) -> float:
    """Find a quantile in 0 to `upper_bound` by bisection, since a kernel has no array to sort."""
    high, step = upper_bound, upper_bound
    for _ in range(BISECTION_STEPS):
        step *= 0.5
        count = 0.0
        for i in range(SAMPLE_COUNT):
            count += 1.0 if samples[b, plane, i] <= high - step else 0.0
        if count >= fraction * f32(SAMPLE_COUNT):
            high -= step
    return high


@kernel
def update_change_threshold(
    b: int, y: int, x: int, statistics: Array, noise_levels: Array, frame_table: Array
) -> None:
    """Track each camera's noise with a decaying peak hold, and write CHANGE_THRESHOLD.

    The peak is needed because most blocks show no noise between keyframes. A camera can have
    several frames in a batch, so one thread processes them all in order. Launch over (B, 1, 1).
    """
    if b == 0:
        for i in range(frame_table[frame_table.shape[0] - 1, 0]):
            camera, noise = frame_table[i, CAMERA_INDEX], min(statistics[i, RESIDUAL], MAX_NOISE)
            has_previous = frame_table[i, PREVIOUS_SLOT] != frame_table[i, CURRENT_SLOT]
            peak = NOISE_DECAY * noise_levels[camera] if has_previous else INITIAL_NOISE
            statistics[i, CHANGE_THRESHOLD] = MIN_THRESHOLD + NOISE_MARGIN * max(peak, noise)
            if statistics[i, WARP_IMPROVEMENT] > GLOBAL_MOTION_IMPROVEMENT:
                statistics[i, CHANGE_THRESHOLD] = noise  # much of the image moves, however slowly
            # The residual of a scene cut must not raise the threshold of later frames.
            new_peak = min(noise, peak + 1.0) if noise < MAX_NOISE else 0.0
            noise_levels[camera] = max(peak, new_peak)
