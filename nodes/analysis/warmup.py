"""Loads or compiles a node's kernels before the first live camera starts.

A node warms up the kernels of all settings, not only of the present ones. Numba compiles under one
global lock and mostly holds the GIL, so a compilation on any thread would stall every live camera.
After the warm-up, no reload, file camera or pushed frame has anything left to compile.
"""

from collections.abc import Callable, Iterator

import numpy as np

from flowprofile.nodes.node import Node
from flowprofile.stream.batching import get_luma_batch
from flowprofile.stream.compute import Device
from flowprofile.stream.frame import Frame

FRAME_COUNT = 160  # enough for a period search to fail and to succeed, and for phase tracking
APERIODIC_FRAME_COUNT = 48
PERIOD_FRAMES = 12
FPS = 25

# Launches kernels, and yields between steps so that the caller can cancel.
type WarmUp = Callable[[Device], Iterator[object]]

_completed: set[tuple[WarmUp, Device]] = set()


def run_warm_up(node: Node, warm_up: WarmUp, device: Device) -> None:
    """Run `warm_up` once per process and device. Returns early if `node` is stopping.

    Call from `configure` if `settings.may_have_live_camera`.
    """
    if (warm_up, device) in _completed:
        return
    for _ in warm_up(device):
        if node.stopping:
            return
    _completed.add((warm_up, device))


def generate_frames() -> Iterator[Frame]:
    """Yield frames of a Gaussian blob that moves linearly and then oscillates."""
    y, x = np.ogrid[:96, :128]  # the smallest size that launches the same kernels as a large one
    for index in range(FRAME_COUNT):
        oscillating_x = 64 + 16 * np.sin(2 * np.pi * index / PERIOD_FRAMES)
        center_x = 10 + 2 * index if index < APERIODIC_FRAME_COUNT else oscillating_x
        pixels = np.exp(-((x - center_x) ** 2) / 200) * np.exp(-((y - 48) ** 2) / 200)
        yield Frame(pixels, index / FPS)


def warm_up_luma(device: Device) -> Iterator[object]:
    """Launch the luma conversion kernels, at full and at half size."""
    for halved in (False, True):
        yield get_luma_batch([next(generate_frames())], device, halved=halved)
