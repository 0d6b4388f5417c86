"""The flow profile image (FPI) of an event, in constant memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowprofile.stream.compute import get_device
from flowprofile.stream.pooling.buffers import ImageBlend, WeightedSumBatch, normalize_min_max
from flowprofile.stream.pooling.recipe import MAX_UINT16_SUM_FRAMES

from .event import EventImage


class EventImageAccumulator:
    """The highest-priority frame minus the mean of evenly spaced frames, min-max normalized.

    Whenever the uint16 sum is about to overflow, it is halved and the sampling stride doubles. All
    parts of the event thus keep the same weight, and the cost per frame falls as it goes on.
    """

    def __init__(self) -> None:
        self._device = get_device("cpu")
        self._sum: NDArray[np.uint16] = np.empty(0, np.uint16)
        self._summed_count = 0
        self._frame_count = 0
        self._stride = 1
        self._top_frame: EventImage | None = None
        self._top_priority: Any = None

    def add_frame(self, rgb: NDArray[np.uint8], index: int, priority: Any) -> None:
        """Add the next frame.

        Args:
            rgb: (H, W, 3) uint8.
            priority: any comparable value, such as the flow energy. Ties go to the earlier frame.
        """
        if self._top_frame is None:
            self._sum = np.empty(_reshape_to_batch(rgb).shape, np.uint16)
        if self._top_frame is None or priority > self._top_priority:
            self._top_frame, self._top_priority = EventImage(rgb, index), priority
        if self._frame_count % self._stride == 0:
            terms = WeightedSumBatch()
            terms.add_term(0, 0, overwrite=not self._summed_count)
            terms.apply_terms(self._device, self._sum, _reshape_to_batch(rgb))
            self._summed_count += 1
        self._frame_count += 1
        if self._summed_count == MAX_UINT16_SUM_FRAMES // 2 * 2:
            self._sum >>= 1
            self._summed_count //= 2
            self._stride *= 2

    def compute_image(self) -> EventImage:
        """Return the FPI, or the top frame itself if all frames were equal. Needs one frame."""
        assert self._top_frame
        rgb, index = self._top_frame
        blend = ImageBlend(
            _reshape_to_batch(rgb), self._sum, [(0, self._summed_count, 0, -1)], np.int32
        )
        image = normalize_min_max(self._device, blend).reshape(rgb.shape)
        return EventImage(image if image.min() < image.max() else rgb, index)


def _reshape_to_batch(rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """View (H, W, 3) as (1, H, 3 W), the layout of the pooling kernels."""
    return rgb.reshape(1, len(rgb), -1)
