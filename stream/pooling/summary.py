"""`Summary`: the result of pooling."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Method = Literal["fpi", "weighted", "exact", "dynamic", "eigen", "mean", "max"]


@dataclass(slots=True, eq=False)
class Summary:
    """One image pooled from n frames.

    Attributes:
        image: (H, W, 3) uint8 RGB. Treat it as read-only: summaries may share their memory.
        profile: (n,) float32, each frame's flow energy.
        indices: (n,) int64, each frame's index in the stream.
        top: the indices of the r frames of highest energy, in descending order of energy.
            Damaged frames rank below all others.
        first: the index of the oldest frame.
        last: the index of the newest frame.
        time_s: the timestamp of the newest frame.
        method: the pooling method.
        still: every energy is 0. The image is then uniformly 128, except for `mean` and `max`.
    """

    image: NDArray[np.uint8]
    profile: NDArray[np.float32]
    indices: NDArray[np.int64]
    top: list[int]
    first: int
    last: int
    time_s: float | None
    method: Method
    still: bool

    def __repr__(self) -> str:
        motion = "still" if self.still else f"top {self.top}"
        return f"<Summary {self.method} of frames {self.first} to {self.last}, {motion}>"
