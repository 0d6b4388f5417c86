"""`OpticalFlow`: the public interface, which computes a `Motion` for each `Frame`."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flowprofile.stream.batching import split_into_batches
from flowprofile.stream.compute import DeviceName, get_device
from flowprofile.stream.errors import InputError
from flowprofile.stream.frame import Frame
from flowprofile.stream.motion import LazyFlowField, Motion

from .pyramid import MIN_FRAME_SIDE, PRESETS, PresetName, PyramidConfig
from .slow_motion import SlowMotionDetector
from .solver import FlowFieldBatch, FlowSolver, FrameStatistics
from .transitions import CutDetector, GapCompensator, Transition

FrameSize = tuple[int, int]  # (height, width)

# Concealment must not outweigh the motion in any undamaged frame, yet its window is not still.
DAMAGED_ENERGY_WEIGHT = 1e-6


class CameraState(NamedTuple):
    """The host-side state of a camera whose frames are large enough to have flow."""

    solver: FlowSolver  # shared by all cameras of one frame size
    cut_detector: CutDetector
    gap_compensator: GapCompensator
    slow_motion_detector: SlowMotionDetector


class OpticalFlow:
    """Dense coarse-to-fine Lucas–Kanade flow from each frame to the next of the same camera.

    Args:
        preset: "fast" solves down to a quarter of the frame's size, "balanced" to a half, and
            "fine" at full size.
        device: "auto", "cpu" or "cuda".
    """

    def __init__(self, preset: PresetName = "fast", *, device: DeviceName = "auto") -> None:
        if preset not in PRESETS:
            raise InputError(f"flow preset must be one of {', '.join(PRESETS)}, not {preset!r}")
        self.preset = preset
        self.device = get_device(device)
        self._solvers: dict[FrameSize, FlowSolver] = {}
        self._frame_sizes: dict[str, FrameSize] = {}
        self._camera_states: dict[str, CameraState] = {}
        self._masks: dict[str, NDArray[np.bool_]] = {}

    def push(self, frame: Frame) -> Motion:
        """Return the motion since the camera's previous frame. Its first frame has zero motion."""
        return self.push_batch([frame])[0]

    def push_batch(self, frames: Sequence[Frame]) -> list[Motion]:
        """Like `push`, for frames of any cameras and sizes. Each camera's must be in order."""
        motions: list[Motion] = []
        for batch in split_into_batches(frames, self.device):
            motions += self._process_batch(frames[batch])
        return motions

    def ignore(self, mask: ArrayLike | None, camera: str = "") -> None:
        """Exclude from the energy the region where the (h, w) `mask` is true.

        `mask` can have any size, and is resized to the frame. None removes the camera's mask.
        """
        if mask is None:
            self._masks.pop(camera, None)
        elif np.ndim(mask) == 2 and np.size(mask):
            self._masks[camera] = np.array(mask, bool)
        else:
            raise InputError(f"mask must be a (height, width) array, not of shape {np.shape(mask)}")
        if camera in self._camera_states:
            self._apply_mask(camera)

    def forget(self, camera: str = "") -> None:
        """Release all state of `camera`, including its mask."""
        self._remove_camera(camera)
        self._masks.pop(camera, None)

    def _process_batch(self, frames: Sequence[Frame]) -> list[Motion]:
        """Process `frames`, which have one size and fit one launch."""
        size, known_sizes = frames[0].size, self._frame_sizes
        frames = [
            frame if known_sizes.get(frame.camera) == size else self._register_camera(frame)
            for frame in frames
        ]
        if min(size) < MIN_FRAME_SIDE:
            return [_create_zero_motion(frame, restart=frame.restart) for frame in frames]
        statistics, fields = self._solvers[size].solve_batch(frames)
        return [
            self._create_motion(frame, statistics[index], fields, index)
            for index, frame in enumerate(frames)
        ]

    def _create_motion(
        self, frame: Frame, statistics: FrameStatistics, fields: FlowFieldBatch, index: int
    ) -> Motion:
        """Combine the solver's result for frame `index` of a batch with the host-side detectors."""
        solver, cut_detector, gap_compensator, slow_detector = self._camera_states[frame.camera]
        energy = statistics.energy * gap_compensator.compute_energy_weight(frame)
        transition = cut_detector.classify_transition(frame, statistics)
        if transition is not Transition.CONTINUOUS:
            slow_detector.reset()
            is_cut = transition is Transition.CUT
            return _create_zero_motion(frame, restart=is_cut, discontinuity=not is_cut)
        field = partial(fields.compute_dense_field, index)
        coarse: LazyFlowField
        if statistics.changed_count:
            side = solver.config.change_cell_side
            left, top = int(statistics.left) * side, int(statistics.top) * side
            box = left, top, int(statistics.right) * side, int(statistics.bottom) * side
            moving = statistics.changed_count / solver.config.change_cell_count
            coarse = partial(fields.get_coarse_field, index)
            slow_detector.exclude_box(box)
        elif slow_motion := slow_detector.measure_motion(
            frame, cut_detector.clock.elapsed_s, statistics.change_threshold
        ):
            energy, moving, box, coarse = slow_motion
        else:
            return Motion(field=field)
        if frame.damaged:
            energy *= DAMAGED_ENERGY_WEIGHT
        return Motion(energy, moving=moving, box=box, field=field, coarse=coarse)

    def _register_camera(self, frame: Frame) -> Frame:
        """Create the state of a new or resized camera. Returns `frame`, as a restart if resized."""
        camera, size = frame.camera, frame.size
        is_resized = camera in self._frame_sizes
        self._remove_camera(camera)
        if min(size) >= MIN_FRAME_SIDE:
            if size not in self._solvers:
                config = PyramidConfig.from_preset(self.preset, size)
                self._solvers[size] = FlowSolver(config, self.device)
            solver = self._solvers[size]
            solver.add_camera(camera)
            self._camera_states[camera] = CameraState(
                solver, CutDetector(), GapCompensator(), SlowMotionDetector(solver.config)
            )
            self._apply_mask(camera)
        self._frame_sizes[camera] = size
        return frame.replace(restart=True) if is_resized else frame

    def _apply_mask(self, camera: str) -> None:
        state, mask = self._camera_states[camera], self._masks.get(camera)
        state.solver.set_mask(camera, mask)
        state.slow_motion_detector.set_mask(mask)

    def _remove_camera(self, camera: str) -> None:
        self._frame_sizes.pop(camera, None)
        if state := self._camera_states.pop(camera, None):
            state.solver.remove_camera(camera)
            if not state.solver.camera_count:
                del self._solvers[state.solver.config.frame_size]


def _create_zero_motion(frame: Frame, *, restart: bool, discontinuity: bool = False) -> Motion:
    shape = (*frame.size, 2)
    return Motion(
        restart=restart, discontinuity=discontinuity, field=lambda: np.zeros(shape, np.float32)
    )
