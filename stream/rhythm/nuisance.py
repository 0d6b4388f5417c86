"""Removes periodic changes that are not a machine: exposure oscillation and passing traffic."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

MIN_GAIN_DEVIATION = 0.003  # standard deviation of the log gain; less is estimation noise
MAX_EXPOSURE_RESPONSE = 1.5 * 255  # gray levels per unit of log gain; a larger response is motion
MIN_OBJECT_CONTRAST = 8  # gray levels from the temporal median
MIN_DISPLACEMENT = 0.45  # fraction of the width or the height
MIN_STRAIGHTNESS = 0.9  # net displacement divided by path length

_CONNECTIVITY = np.ones((3, 3, 3), np.bool_)


def remove_exposure_response(thumbnails: np.ndarray, gains: Sequence[float]) -> np.ndarray | None:
    """Return (n, h, w) uint8 `thumbnails` less what the (n,) `gains` explain; None if constant.

    `ChangeGate` applies one gain to all cells. Cells that do not follow the exposure, such as
    clipped highlights and overlaid text, then vary with that gain, and are periodic if the exposure
    oscillates. Each cell is regressed on a cubic in the log gain, and on its time derivative to
    model a codec's lag.
    """
    log_gains = np.log(gains)
    deviation = log_gains.std()
    if deviation < MIN_GAIN_DEVIATION:
        return None
    scaled = (log_gains - log_gains.mean()) / deviation
    regressors = np.column_stack([scaled, scaled**2, scaled**3, np.gradient(scaled)])
    basis = np.linalg.qr(regressors - regressors.mean(axis=0))[0].astype(np.float32)
    corrected = thumbnails.astype(np.float32)
    coefficients = basis.T @ corrected.reshape(len(gains), -1)
    amplitudes = np.sqrt(np.square(coefficients).sum(axis=0) / len(gains))
    coefficients *= amplitudes <= MAX_EXPOSURE_RESPONSE * deviation
    corrected -= (basis @ coefficients).reshape(corrected.shape)
    return np.clip(np.rint(corrected), 0, 255).astype(np.uint8)


def remove_crossing_objects(thumbnails: np.ndarray) -> np.ndarray | None:
    """Return (n, h, w) uint8 `thumbnails` without objects that cross them; None if none does.

    An object, such as a car, is a connected component of the foreground in space and time whose
    centroid follows one straight path. A machine's part returns to its start, and is retained.
    """
    background = np.median(thumbnails, axis=0).astype(np.int16)
    contrast = np.abs(thumbnails - background)
    threshold = max(MIN_OBJECT_CONTRAST, 6 * float(np.median(contrast[::4, ::2, ::2])))
    labels, _ = ndimage.label(contrast > threshold, _CONNECTIVITY)
    min_extent = MIN_DISPLACEMENT * np.array(background.shape)
    crossing = np.zeros(thumbnails.shape, np.bool_)
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        if all(
            side.stop - side.start < limit for side, limit in zip(box[1:], min_extent, strict=True)
        ):
            continue
        component = labels[box] == label
        times, *coordinates = np.nonzero(component)
        sums = np.column_stack([np.bincount(times, axis) for axis in coordinates])
        centroids = sums / np.bincount(times)[:, None]
        displacement = np.abs(centroids[-1] - centroids[0])
        waypoints = centroids[np.linspace(0, len(centroids) - 1, 12).round().astype(int)]
        path_length = np.linalg.norm(np.diff(waypoints, axis=0), axis=1).sum()
        is_straight = np.linalg.norm(displacement) >= MIN_STRAIGHTNESS * path_length
        if is_straight and (displacement >= min_extent).any():
            crossing[box] |= component
    if not crossing.any():
        return None
    # An object that is truncated by the start or end of the sequence is recognized by its lane.
    lane = crossing.any(axis=0)
    for label in np.unique(labels[[0, -1]][:, lane]):
        if label and not ((labels[0] == label).any() and (labels[-1] == label).any()):
            crossing |= labels == label
    crossing = ndimage.maximum_filter(crossing, 3)
    return np.where(crossing, background, thumbnails).astype(np.uint8)
