"""Aspect-preserving image resizing. OpenCV is imported on first use."""

import numpy as np


def resize_to_width(image: np.ndarray, width: int) -> np.ndarray:
    """Resize an (H, W) or (H, W, C) image to `width` columns, by area averaging."""
    import cv2

    height = max(1, round(image.shape[0] * width / image.shape[1]))
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)


def downscale_image(image: np.ndarray, scale: float) -> np.ndarray:
    """Scale both sides of an (H, W) or (H, W, C) image. If `scale` >= 1, return `image` itself."""
    import cv2

    if scale >= 1:
        return image
    height, width = (max(1, round(side * scale)) for side in image.shape[:2])
    # Bilinear interpolation is faster, and skips no source pixel down to half size.
    interpolation = cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=interpolation)
