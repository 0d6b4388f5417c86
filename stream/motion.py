"""`Motion`: the result of optical flow between two consecutive frames."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from .errors import InputError

FlowField = NDArray[np.float32]  # (rows, columns, 2): displacements (u, v), in frame pixels
LazyFlowField = FlowField | Callable[[], FlowField] | None


class Motion:
    """The result of `OpticalFlow`. To use another flow algorithm, construct `Motion(energy=e)`.

    `field` and `coarse` may be passed as functions, which are called on first access.

    Attributes:
        energy: Σ (u² + v²) over the pixels whose change exceeds noise and illumination change.
            It is exactly 0 if there are none.
        moving: the fraction of the image that changed, from 0 to 1.
        box: the (left, top, right, bottom) bounding box of that region, in pixels, or None.
        restart: a scene cut, reconnect or size change precedes this frame, so windows are reset.
        discontinuity: the scene is the same, but its appearance changed abruptly before this
            frame, by a day/night switch or decoder damage. There is no flow; windows continue.
    """

    __slots__ = ("_coarse", "_field", "box", "discontinuity", "energy", "moving", "restart")

    def __init__(
        self,
        energy: float = 0.0,
        *,
        moving: float = 0.0,
        box: tuple[int, int, int, int] | None = None,
        restart: bool = False,
        discontinuity: bool = False,
        field: LazyFlowField = None,
        coarse: LazyFlowField = None,
    ) -> None:
        if not 0 <= energy < math.inf:
            raise InputError(f"energy must be a finite number, 0 or more, not {energy}")
        self.energy = float(energy)
        self.moving = moving
        self.box = box
        self.restart = restart
        self.discontinuity = discontinuity
        self._field = field
        self._coarse = coarse

    @property
    def field(self) -> FlowField | None:
        """The (H, W, 2) unmasked flow from the previous frame. It is computed on first access."""
        field = self._field
        if callable(field):
            field = self._field = field()
        return field

    @property
    def coarse(self) -> FlowField | None:
        """The (h, w, 2) flow of the changed region, and zero elsewhere. None if nothing moved.

        There is one vector per cell of 8×8 pixels, or per smaller cell in a small frame.
        """
        coarse = self._coarse
        if callable(coarse):
            coarse = self._coarse = coarse()
        return coarse

    def __repr__(self) -> str:
        return (
            f"Motion(energy={self.energy:.6g}, moving={self.moving:.3g}, "
            f"box={self.box}, restart={self.restart})"
        )
