"""Benchmarks of optical flow, pooling and MKR in isolation."""

import tracemalloc
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from flowprofile.stream import Frame, Motion, OnlineMKR, OpticalFlow, SlidingPool, read_frames
from flowprofile.stream.errors import InputError
from flowprofile.stream.flow.pyramid import PresetName
from flowprofile.tools.synthetic.writer import FPS

from .baselines import NO_ARRAY, SpectralEmbedder
from .bench_harness import (
    BenchmarkInputs,
    BenchmarkRow,
    create_cost_row,
    create_speedup_row,
    measure_min_times,
)

DIS_BASELINES: dict[PresetName, tuple[str, int]] = {
    "fast": ("DIS ultrafast", cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST),
    "balanced": ("DIS fast", cv2.DISOPTICAL_FLOW_PRESET_FAST),
    "fine": ("DIS medium", cv2.DISOPTICAL_FLOW_PRESET_MEDIUM),
}
UNKNOWN_FLOW_THRESHOLD = 1e8  # Middlebury marks pixels without ground truth by larger values


class FlowPair(NamedTuple):
    first: np.ndarray  # (H, W) uint8
    second: np.ndarray  # (H, W) uint8
    true_field: np.ndarray  # (H, W, 2) float32


def bench_flow(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Compare each preset with the corresponding DIS preset, in time and in endpoint error.

    Both produce the full-size field. `OpticalFlow` also converts RGB to gray and computes energy.
    """
    images = inputs.images[:64]
    grays = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in images]
    datasets = {"warped frames": list(_generate_warped_pairs(grays[::16]))}
    if inputs.middlebury_directory:
        datasets["Middlebury"] = _load_middlebury(inputs.middlebury_directory)
    for preset, (dis_name, dis_preset) in DIS_BASELINES.items():
        flow, dis = OpticalFlow(preset, device="cpu"), cv2.DISOpticalFlow.create(dis_preset)
        flow_s, dis_s = measure_min_times(
            partial(_run_flow, flow, images), partial(_run_dis, dis, grays)
        )
        yield create_speedup_row(
            f"flow {preset}", flow_s / len(grays), dis_name, dis_s / (len(grays) - 1)
        )
        for dataset_name, pairs in datasets.items():
            errors = [_compute_endpoint_errors(flow, dis_preset, pair) for pair in pairs]
            error, dis_error = np.mean(errors, axis=0)
            yield BenchmarkRow(
                f"  error on {dataset_name}",
                f"{error:.2f} px",
                f"{dis_name}: {dis_error:.2f} px",
                f"{error / dis_error:.2f}× its error",
            )


def bench_pooling(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Compare the time per frame of a long sliding window with a short one, and measure memory."""
    stride, long_window = 250, min(15_000, FPS * inputs.frame_count)
    images, frame_count = inputs.images[:16], 2 * long_window

    def run_pool(window: int) -> None:
        pool = SlidingPool(window, stride, device="cpu")
        for index, image in enumerate(islice(cycle(images), frame_count)):
            # Decreasing energies are the worst case: the top frame of every stride is retained.
            pool.push(Frame(image, adopt=True), Motion(frame_count - index))

    long_s, short_s = measure_min_times(partial(run_pool, long_window), partial(run_pool, stride))
    name = f"FPI, window of {long_window:,}"
    yield create_cost_row(name, long_s / frame_count, f"window of {stride}", short_s / frame_count)
    tracemalloc.start()
    run_pool(long_window)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    yield BenchmarkRow("", f"{peak_bytes / 1e6:.0f} MB at most")


def bench_mkr(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Compare `OnlineMKR` with scikit-learn. Neither side's time includes conversion to gray."""
    flow, frame_count = OpticalFlow(device="cpu"), 2 * inputs.frame_count
    frames = [Frame(image, adopt=True) for image in inputs.images]
    frames_with_motion = list(zip(frames, flow.push_batch(frames), strict=True))
    grays = [frame.gray for frame in frames]

    def run_mkr() -> None:
        mkr = OnlineMKR(256, device="cpu")
        for index, (frame, motion) in enumerate(islice(cycle(frames_with_motion), frame_count)):
            state = mkr.push(frame.replace(time_s=index / FPS), motion)
            if state and index % 8 == 7:
                state.embedding  # noqa: B018 - lazy; evaluated as often as in a pipeline

    def run_baseline() -> None:
        embedder = SpectralEmbedder()
        for gray in islice(cycle(grays), frame_count):
            embedder.push(gray)

    mkr_s, baseline_s = measure_min_times(run_mkr, run_baseline)
    name = "online MKR, window of 256"
    yield create_speedup_row(name, mkr_s / frame_count, "scikit-learn", baseline_s / frame_count)


def _run_flow(flow: OpticalFlow, images: list[np.ndarray]) -> None:
    for image in images:
        flow.push(Frame(image, adopt=True)).field  # noqa: B018 - evaluates the lazy property


def _run_dis(dis: cv2.DISOpticalFlow, grays: list[np.ndarray]) -> None:
    for first, second in pairwise(grays):
        dis.calc(first, second, NO_ARRAY)


def _compute_endpoint_errors(flow: OpticalFlow, dis_preset: int, pair: FlowPair) -> list[float]:
    """Return the mean endpoint errors of `flow` and of DIS, in pixels."""
    fields = (
        flow.push_batch([Frame(pair.first, restart=True), Frame(pair.second)])[1].field,
        cv2.DISOpticalFlow.create(dis_preset).calc(pair.first, pair.second, NO_ARRAY),
    )
    is_known = (np.abs(pair.true_field) < UNKNOWN_FLOW_THRESHOLD).all(axis=2)
    return [np.linalg.norm(field - pair.true_field, axis=2)[is_known].mean() for field in fields]


def _generate_warped_pairs(grays: list[np.ndarray]) -> Iterator[FlowPair]:
    """Warp each image by a smooth random field, and yield it clean, noisy and at low contrast."""
    rng = np.random.default_rng(0)
    for gray in grays:
        knots = (rng.normal(0, 2, (3, 4, 2)) + rng.uniform(-5, 5, 2)).astype(np.float32)
        field = cv2.resize(knots, gray.shape[::-1], interpolation=cv2.INTER_CUBIC)
        positions = field + np.moveaxis(np.indices(gray.shape, np.float32)[::-1], 0, 2)
        warped = cv2.remap(
            gray, positions, NO_ARRAY, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
        )
        for contrast, noise in ((1, 0), (1, 6), (0.25, 1.5)):
            pair = (np.array([warped, gray]) - 128.0) * contrast + 128
            first, second = np.clip(rng.normal(pair, noise).round(), 0, 255).astype(np.uint8)
            yield FlowPair(first, second, field)


def _load_middlebury(directory: Path) -> list[FlowPair]:
    pairs = []
    for path in sorted(directory.glob("*/flow10.flo")):
        first, second = (next(read_frames(path.with_name(f"frame{n}.png"))) for n in (10, 11))
        pairs.append(FlowPair(first.gray, second.gray, cv2.readOpticalFlow(str(path))))
    if not pairs:
        raise InputError(f"{directory}: no NAME/flow10.flo beside frame10.png and frame11.png")
    return pairs
