"""Differential test of a GPU against the CPU, run by `--device auto` and `flowprofile doctor`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import DTypeLike

from flowprofile.stream.mkr.online import OnlineMKR

from .compute import Array, Device, Kernel, get_device
from .errors import DeviceError
from .flow.optical_flow import OpticalFlow
from .frame import Frame
from .motion import Motion
from .pooling.clip import summarize
from .pooling.sliding import SlidingPool
from .pooling.summary import Method

FLOAT_TOLERANCE = 1e-3  # relative error of a kernel that uses floats; others must match exactly
ENERGY_TOLERANCE = 0.01  # fraction of a clip's largest energy
CHECKED_LAUNCH_COUNT = 6  # per kernel and combination of argument types


class ComparisonResult(NamedTuple):
    name: str  # of a kernel, or "flow energy"
    difference: float  # relative to the CPU's result
    passed: bool


class CrossCheckDevice(Device):
    """Wraps `device`, repeats its launches on the CPU with the same input, and compares.

    Attributes:
        differences: each kernel's maximum of ‖actual − expected‖ / ‖expected‖.
        failed_kernels: the kernels whose difference exceeded their tolerance.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self.name, self.xp = device.name, device.xp
        self.batch_pixels, self.max_batch = device.batch_pixels, device.max_batch
        self.differences: dict[Kernel, float] = {}
        self.failed_kernels: set[Kernel] = set()
        self._launch_counts: Counter[tuple[Any, ...]] = Counter()

    def launch(self, kernel: Kernel, shape: tuple[int, int, int], *arguments: Any) -> None:
        argument_types = (type(value) if np.isscalar(value) else value.dtype for value in arguments)
        signature = (kernel, *argument_types)
        self._launch_counts[signature] += 1
        if self._launch_counts[signature] > CHECKED_LAUNCH_COUNT:
            self._device.launch(kernel, shape, *arguments)
            return
        expected = self._copy_to_host(arguments)
        get_device("cpu").launch(kernel, shape, *expected)
        self._device.launch(kernel, shape, *arguments)
        actual = self._copy_to_host(arguments)
        difference = max(map(_compute_relative_error, actual, expected, strict=True))
        self.differences[kernel] = max(difference, self.differences.get(kernel, 0))
        uses_floats = any(np.asarray(value).dtype.kind == "f" for value in expected)
        if difference > (FLOAT_TOLERANCE if uses_floats else 0):
            self.failed_kernels.add(kernel)

    def _copy_to_host(self, arguments: Sequence[Any]) -> list[Any]:
        return [value if np.isscalar(value) else self.download(value).copy() for value in arguments]

    def host_empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return self._device.host_empty(shape, dtype)

    def upload(self, array: np.ndarray) -> Array:
        return self._device.upload(array)

    def stack(self, arrays: Sequence[np.ndarray]) -> Array:
        return self._device.stack(arrays)

    def write(self, target: Array, values: np.ndarray) -> None:
        self._device.write(target, values)

    def download(self, array: Array) -> np.ndarray:
        return self._device.download(array)


def validate_device(device: Device) -> None:
    """Raise a `DeviceError` that names the failures, unless `device` passes every comparison."""
    if failed_names := [result.name for result in compare_with_cpu(device) if not result.passed]:
        raise DeviceError(f"the GPU's results differ from the CPU's in {', '.join(failed_names)}")


def compare_with_cpu(device: Device) -> list[ComparisonResult]:
    """Compare each kernel on identical input, and then the energies of the recorded flow."""
    cross_check = CrossCheckDevice(device)
    try:
        launch_all_kernels(cross_check)
        actual = _compute_energies(device)
    except Exception as error:  # a driver or compiler can raise any exception
        cause = str(error).partition("\n")[0]
        raise DeviceError(f"the GPU failed: {type(error).__name__}: {cause}") from error
    results = [
        ComparisonResult(kernel.name, difference, kernel not in cross_check.failed_kernels)
        for kernel, difference in cross_check.differences.items()
    ]
    expected = _compute_energies(get_device("cpu"))
    difference = float(np.abs(actual - expected).max() / expected.max())
    return [*results, ComparisonResult("flow energy", difference, difference <= ENERGY_TOLERANCE)]


def launch_all_kernels(device: Device) -> None:
    """Launch every kernel on `device`, with small frames from two cameras."""
    frames = _generate_frames(frames_per_camera=17)
    motions = OpticalFlow("balanced", device=device).push_batch(frames[:4])
    OpticalFlow("fine", device=device).push_batch(frames[:4])
    OnlineMKR(device=device).push_batch(frames[:4], motions)
    motions = [Motion(1 + index % 7) for index in range(len(frames))]
    for method in get_args(Method):
        for stride, r in ((1, 1), (1, 2), (8, 3)):
            pool = SlidingPool(2 * stride, stride, method=method, r=r, device=device)
            frame_count = 4 * stride + 2
            pool.push_batch(frames[:frame_count], motions[:frame_count])
    # A window that starts without motion rebuilds its running sum from the block sums.
    delayed_motions = [Motion(index // 6) for index in range(10)]
    SlidingPool(4, 1, r=2, device=device).push_batch(frames[:10], delayed_motions)
    tiny_images = np.random.default_rng(0).integers(0, 256, (2200, 1, 4), np.uint8)
    summarize(tiny_images, np.arange(2200), r=2000, device=device)  # needs 64-bit sums
    summarize(tiny_images[:1], [1], device=device)


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if np.asarray(actual).tobytes() == np.asarray(expected).tobytes():
        return 0.0
    # Uninitialized elements can be NaN or infinite, but are identical in both arrays.
    with np.errstate(all="ignore"):
        differs = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
        error = np.linalg.norm(actual[differs].astype(float) - expected[differs])
        norm = np.linalg.norm(np.nan_to_num(expected.astype(float), posinf=0, neginf=0))
    return float(np.nan_to_num(error / (norm + 1e-30), nan=np.inf))


def _compute_energies(device: Device) -> np.ndarray:
    flow, frames = OpticalFlow(device=device), _generate_frames(frames_per_camera=6)
    batches = [flow.push_batch(frames[start : start + 4]) for start in range(0, len(frames), 4)]
    return np.array([motion.energy for batch in batches for motion in batch])


def _generate_frames(*, frames_per_camera: int) -> list[Frame]:
    """Return interleaved 140×100 frames of two cameras: sinusoids that move at two speeds."""
    y, x, channel = np.ogrid[:100, :140, :3]
    frames = []
    for index in range(frames_per_camera):
        for camera, speed in (("a", 3), ("b", 4)):
            shifted_x = x - speed * index
            pattern = np.sin(shifted_x / 5 + channel) * np.cos(y / 7)
            pattern += np.sin((shifted_x + 2 * y) / 17)
            frames.append(Frame(0.5 + pattern / 4, index / 25, camera=camera))
    return frames
