"""The batched flow solver of one frame size: its device arrays and its sequence of launches.

The stages are: build the pyramid, solve the flow from coarse to fine, detect the changed cells,
and solve again over those cells to sum their energy.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowprofile.stream.batching import SlotAllocator, get_luma_batch
from flowprofile.stream.compute import Array, Device, Kernel, Launch
from flowprofile.stream.frame import Frame
from flowprofile.stream.motion import FlowField

from . import energy, lucas_kanade, photometric, pyramid
from .lucas_kanade import PAD
from .pyramid import PyramidConfig

MASKED_ITERATION_COUNT = 2

FrameTableRow = tuple[int, int, int]  # current slot, previous slot, camera index


class FrameStatistics(NamedTuple):
    """One row of the `statistics` array. `photometric` and `energy` define its columns."""

    residual: float
    correlation_distance: float
    warp_improvement: float
    illumination_gain: float
    change_threshold: float
    energy: float
    changed_count: float
    left: float
    right: float
    top: float
    bottom: float


class FlowFieldBatch:
    """The flow fields of one batch. They stay on the device until one is requested."""

    def __init__(
        self, config: PyramidConfig, device: Device, finest_flow: Array, coarse_flow: Array
    ) -> None:
        self._config, self._device = config, device
        self._finest_flow, self._coarse_flow = finest_flow, coarse_flow

    def compute_dense_field(self, index: int) -> FlowField:
        """Return the (H, W, 2) flow of frame `index`, upsampled from the finest solved level."""
        import cv2

        level, (height, width) = self._config.finest_level, self._config.frame_size
        u, v = self._device.download(self._finest_flow[index])[:, PAD:-PAD, PAD:-PAD]
        cells = cv2.merge([u, v]) * np.float32(1 << level)
        cell_side = 2 << level
        field = cv2.resize(cells, None, fx=cell_side, fy=cell_side, interpolation=cv2.INTER_LINEAR)
        bottom_pad, right_pad = height % cell_side, width % cell_side
        if bottom_pad or right_pad:
            field = cv2.copyMakeBorder(field, 0, bottom_pad, 0, right_pad, cv2.BORDER_REPLICATE)
        return np.asarray(field)

    def get_coarse_field(self, index: int) -> FlowField:
        """Return `Motion.coarse` of frame `index`."""
        return self._host_coarse_flow[index]

    @cached_property
    def _host_coarse_flow(self) -> FlowField:
        # A consumer that reads one frame's field reads them all, so one download serves the batch.
        return self._device.download(self._coarse_flow)


class FlowSolver:
    """Computes the flow of all cameras of one frame size, in a workspace that grows on demand."""

    def __init__(self, config: PyramidConfig, device: Device) -> None:
        self.config = config
        self._device = device
        self._camera_allocator, self._pyramid_allocator = SlotAllocator(), SlotAllocator()
        self._camera_indices: dict[str, int] = {}
        self._previous_slots: dict[str, int] = {}  # the pyramid slot of each camera's last frame
        self._workspace = Workspace(config, device, batch_capacity=1, camera_capacity=1)
        self._pyramid_allocator.reserve(self._workspace.slot_count)

    @property
    def camera_count(self) -> int:
        return len(self._camera_indices)

    def add_camera(self, camera: str) -> None:
        """Register `camera`. Call `set_mask` before its first frame."""
        self._camera_indices[camera] = self._camera_allocator.acquire()
        self._ensure_capacity(batch_size=1)

    def remove_camera(self, camera: str) -> None:
        self._camera_allocator.release(self._camera_indices.pop(camera))
        if camera in self._previous_slots:
            self._pyramid_allocator.release(self._previous_slots.pop(camera))

    def set_mask(self, camera: str, mask: NDArray[np.bool_] | None) -> None:
        """Resize `mask` to the frame, and exclude every cell that its true region overlaps."""
        (rows, columns), side = self.config.change_grid_shape, self.config.change_cell_side
        region_mask = np.ones((rows, columns), np.float32)
        if mask is not None:
            import cv2

            resized = cv2.resize(mask.astype(np.float32), self.config.frame_size[::-1])
            cells = resized[: rows * side, : columns * side].reshape(rows, side, columns, side)
            region_mask[cells.any(axis=(1, 3))] = 0
        self._device.write(self._workspace.region_masks[self._camera_indices[camera]], region_mask)

    def solve_batch(self, frames: Sequence[Frame]) -> tuple[list[FrameStatistics], FlowFieldBatch]:
        """Compute the flow to each of `frames` from the previous frame of its camera.

        A camera's first frame, and a `restart` frame, is compared with itself.
        """
        batch_size = len(frames)
        self._ensure_capacity(batch_size)
        config, workspace = self.config, self._workspace
        luma = get_luma_batch(frames, self._device, halved=config.input_level == 1)
        statistics = workspace.run_batch(luma, self._assign_slots(frames))
        finest_flow = workspace.flows[config.finest_level][:batch_size].copy()
        coarse_flow = workspace.coarse_flow[:batch_size].copy()
        return statistics, FlowFieldBatch(config, self._device, finest_flow, coarse_flow)

    def _assign_slots(self, frames: Sequence[Frame]) -> list[FrameTableRow]:
        """Allocate a pyramid slot per frame, and release the slots that the batch supersedes."""
        table, superseded_slots = [], []
        for frame in frames:
            slot = self._pyramid_allocator.acquire()
            previous_slot = self._previous_slots.get(frame.camera, slot)
            if previous_slot != slot:
                superseded_slots.append(previous_slot)
            self._previous_slots[frame.camera] = slot
            camera_index = self._camera_indices[frame.camera]
            table.append((slot, slot if frame.restart else previous_slot, camera_index))
        self._pyramid_allocator.release_all(superseded_slots)
        return table

    def _ensure_capacity(self, batch_size: int) -> None:
        """Replace the workspace if it is too small. Its capacities are powers of two."""
        previous, camera_capacity = self._workspace, self._camera_allocator.capacity
        if batch_size <= previous.batch_capacity and camera_capacity <= previous.camera_capacity:
            return
        batch_capacity = 1 << (max(batch_size, previous.batch_capacity) - 1).bit_length()
        self._workspace = Workspace(
            self.config,
            self._device,
            batch_capacity=batch_capacity,
            camera_capacity=camera_capacity,
        )
        self._workspace.copy_state_from(previous)
        self._pyramid_allocator.reserve(self._workspace.slot_count)


class Workspace:
    """Preallocated device arrays of fixed capacity, and the launches recorded on them.

    There is one pyramid slot for each camera's previous frame, and one for each frame of a batch.
    The kernel modules give each array's shape.
    """

    def __init__(
        self, config: PyramidConfig, device: Device, *, batch_capacity: int, camera_capacity: int
    ) -> None:
        self._config, self._device = config, device
        self.batch_capacity, self.camera_capacity = batch_capacity, camera_capacity
        self.slot_count = batch_capacity + camera_capacity
        zeros, levels = device.xp.zeros, config.solved_levels
        rows, columns = config.change_grid_shape
        self._words = {level: self._allocate_words(level) for level in levels}
        self._noise_levels = zeros(camera_capacity, np.float32)
        self.region_masks = zeros((camera_capacity, rows, columns), np.float32)
        self._statistics = self._allocate_floats(energy.STATISTICS_COLUMN_COUNT)
        self.coarse_flow = self._allocate_floats(rows, columns, 2)
        self.flows = {level: self._allocate_planes(level, 2) for level in levels}
        # The last row holds the batch size, so that one upload carries all that varies.
        self._frame_table = zeros((batch_capacity + 1, 3), np.int32)
        self._host_frame_table = np.zeros((batch_capacity + 1, 3), np.int32)
        self._gain = self._allocate_floats()
        self._samples = self._allocate_floats(
            photometric.SAMPLE_PLANE_COUNT, photometric.SAMPLE_COUNT
        )
        self._input_image = self._allocate_image(config.input_level)
        self._change_mask = self._allocate_floats(rows + 2, columns + 2)
        self._iteration_buffers = {  # terms, solution and row_sums
            level: [self._allocate_planes(level, n) for n in (lucas_kanade.TERM_COUNT, 3, 3)]
            for level in levels
        }
        self._replay_launches = device.record(
            [
                *self._build_pyramid_launches(),
                *self._build_flow_launches(),
                *self._build_change_launches(),
                *self._build_energy_launches(),
            ]
        )

    def run_batch(self, luma: Array, frame_table: list[FrameTableRow]) -> list[FrameStatistics]:
        """Run all stages on `luma`, the (B, h, w) uint8 images of the input level."""
        batch_size = len(frame_table)
        self._host_frame_table[:batch_size] = frame_table
        self._host_frame_table[-1, 0] = batch_size
        self._device.write(self._frame_table, self._host_frame_table)
        self._device.launch(pyramid.load_input_level, luma.shape, self._input_image, luma)
        self._replay_launches(batch_size)
        rows = self._device.download(self._statistics)[:batch_size].tolist()
        return list(map(FrameStatistics._make, rows))

    def copy_state_from(self, smaller: Workspace) -> None:
        """Copy the per-camera state and the pyramids of a workspace that this one replaces."""
        self._noise_levels[: smaller.camera_capacity] = smaller._noise_levels
        self.region_masks[: smaller.camera_capacity] = smaller.region_masks
        for level, words in smaller._words.items():
            self._words[level][: len(words)] = words

    def _build_pyramid_launches(self) -> Iterator[Launch]:
        config, image = self._config, self._input_image
        for level in range(config.input_level, config.coarsest_level + 1):
            height, width = shape = config.get_image_shape(level)
            if level > config.input_level:
                image, finer_image = self._allocate_image(level), image
                yield _bind_kernel(pyramid.downsample_level, shape, image, finer_image)
            if level >= config.finest_level:
                arguments = self._words[level], image, self._frame_table
                yield _bind_kernel(pyramid.pack_words, (height, width // 2), *arguments)

    def _build_flow_launches(self) -> Iterator[Launch]:
        config, ones = self._config, self._device.xp.ones
        for level in config.solved_levels:
            rows, columns = shape = config.get_grid_shape(level)
            flow = self.flows[level]
            if level == config.coarsest_level:
                yield _bind_kernel(lucas_kanade.clear_flow, shape, flow)
            else:
                pair_shape, coarser_flow = (2 * rows, (columns + 1) // 2), self.flows[level + 1]
                yield _bind_kernel(lucas_kanade.upsample_flow, pair_shape, flow, coarser_flow)
            if level >= config.change_level:
                yield self._build_sample_launch(level)
                yield _bind_kernel(photometric.estimate_gain, (1, 1), self._gain, self._samples)
            all_cells = ones((self.batch_capacity, rows, columns), np.float32)
            all_rows = ones((self.batch_capacity, rows), np.float32)
            iteration = self._build_iteration_launches(level, flow, all_cells, all_rows)
            yield from config.get_iteration_count(level) * iteration

    def _build_iteration_launches(
        self, level: int, flow: Array, cell_mask: Array, active_rows: Array
    ) -> list[Launch]:
        config, shape = self._config, self._config.get_grid_shape(level)
        terms, solution, row_sums = self._iteration_buffers[level]
        images = self._words[level], self._frame_table, self._gain
        scale, weight = config.get_residual_scale(level), config.get_regularization_weight(level)
        steps = [
            (lucas_kanade.compute_normal_equations, (terms, flow, cell_mask, *images, scale)),
            (lucas_kanade.solve_normal_equations, (solution, flow, cell_mask, terms, weight)),
            (lucas_kanade.smooth_horizontally, (row_sums, solution)),
            (lucas_kanade.smooth_vertically, (flow, row_sums)),
        ]
        return [_bind_kernel(kernel, shape, active_rows, *arguments) for kernel, arguments in steps]

    def _build_change_launches(self) -> Iterator[Launch]:
        level, shape = self._config.change_level, self._config.change_grid_shape
        statistics, samples, frame_table = self._statistics, self._samples, self._frame_table
        quantile_table = self._device.upload(np.array(photometric.QUANTILE_TABLE, np.float32))
        quantile_count = len(quantile_table)
        quantiles = self._allocate_floats(quantile_count)
        excess = self._allocate_floats(*self._change_mask.shape[1:])
        yield self._build_sample_launch(level)
        yield _bind_kernel(
            photometric.compute_quantiles, (1, quantile_count), quantiles, samples, quantile_table
        )
        yield _bind_kernel(
            photometric.compute_frame_statistics, (1, 1), statistics, quantiles, samples, self._gain
        )
        yield _bind_kernel(
            photometric.update_change_threshold, (1, 1), statistics, self._noise_levels, frame_table
        )
        inputs = self._words[level], frame_table, statistics, self.region_masks
        yield _bind_kernel(energy.compute_excess_change, shape, excess, *inputs)
        yield _bind_kernel(energy.compute_change_mask, shape, self._change_mask, excess, statistics)

    def _build_energy_launches(self) -> Iterator[Launch]:
        config, level, change_mask = self._config, self._config.finest_level, self._change_mask
        fine_shape, level_shift = config.get_grid_shape(level), config.change_level - level
        masked_flow, cell_mask = self._allocate_planes(level, 2), self._allocate_floats(*fine_shape)
        active_rows = self._allocate_floats(fine_shape[0])
        inputs = self.flows[level], change_mask, level_shift
        yield _bind_kernel(energy.init_masked_flow, fine_shape, masked_flow, cell_mask, *inputs)
        yield _bind_kernel(
            energy.mark_active_rows, (fine_shape[0], 1), active_rows, change_mask, level_shift
        )
        iteration = self._build_iteration_launches(level, masked_flow, cell_mask, active_rows)
        yield from MASKED_ITERATION_COUNT * iteration

        rows, _ = shape = config.change_grid_shape
        weights = self._allocate_floats(*shape)
        row_statistics = self._allocate_floats(rows, energy.STATISTICS_COLUMN_COUNT)
        masks = change_mask, self.region_masks, self._frame_table
        yield _bind_kernel(energy.dilate_change_mask, shape, weights, *masks)
        row_inputs = masked_flow, weights, change_mask, 1 << level_shift, float(1 << level)
        yield _bind_kernel(
            energy.reduce_row_energy, (rows, 1), row_statistics, self.coarse_flow, *row_inputs
        )
        yield _bind_kernel(energy.reduce_frame_energy, (1, 1), self._statistics, row_statistics)

    def _build_sample_launch(self, level: int) -> Launch:
        shape = photometric.SAMPLE_ROWS, photometric.SAMPLE_COLUMNS
        inputs = self.flows[level], self._words[level], self._frame_table, self._gain
        return _bind_kernel(photometric.sample_cells, shape, self._samples, *inputs)

    def _allocate_floats(self, *shape: int) -> Array:
        """Return float32 zeros of `shape` for each frame of a batch."""
        return self._device.xp.zeros((self.batch_capacity, *shape), np.float32)

    def _allocate_planes(self, level: int, plane_count: int) -> Array:
        rows, columns = self._config.get_grid_shape(level)
        return self._allocate_floats(plane_count, rows + 2 * PAD, columns + 2 * PAD)

    def _allocate_image(self, level: int) -> Array:
        height, width = self._config.get_image_shape(level)
        shape = (self.batch_capacity, height, width + pyramid.IMAGE_MARGIN)
        return self._device.xp.zeros(shape, np.uint8)

    def _allocate_words(self, level: int) -> Array:
        height, width = self._config.get_image_shape(level)
        return self._device.xp.zeros((self.slot_count, height, 2, width // 2), np.int32)


def _bind_kernel(kernel: Kernel, shape: tuple[int, int], *arguments: Any) -> Launch:
    """Describe a launch of `kernel` over the (rows, columns) of `shape`, for each frame."""
    return Launch(kernel, *shape, arguments)
