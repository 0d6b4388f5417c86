"""The host side of the GPU path, against a strict fake of CuPy."""

import ctypes
import logging

import numpy as np
import pytest

from flowprofile.stream import Frame, OnlineMKR, OpticalFlow, SlidingPool, selfcheck
from flowprofile.stream.compute import get_device, selection
from flowprofile.stream.flow import lucas_kanade
from support.scenes import generate_panning_clip
from support.strict_cupy import ImplicitTransferError, StrictGpu

CAMERA_COUNT = 6
FRAME_SIZE = (120, 160)
FRAME_BYTES = FRAME_SIZE[0] * FRAME_SIZE[1] * 3


@pytest.fixture
def gpu(monkeypatch):
    return StrictGpu(monkeypatch)


def generate_results(device):
    """Yield the energies, summary images and embeddings of each batch of six cameras."""
    clips = [generate_panning_clip(40, size=FRAME_SIZE, seed=seed) for seed in range(CAMERA_COUNT)]
    flow, pool, mkr = (create(device=device) for create in (OpticalFlow, SlidingPool, OnlineMKR))
    for images in zip(*clips, strict=True):
        frames = [
            Frame(image, camera=str(index), device=device) for index, image in enumerate(images)
        ]
        motions = flow.push_batch(frames)
        yield (
            [motion.energy for motion in motions],
            [result.image.tobytes() for result in pool.push_batch(frames, motions) if result],
            [result.embedding.tobytes() for result in mkr.push_batch(frames, motions) if result],
        )


def test_fake_gpu_rejects_implicit_transfers(gpu):
    array = gpu.zeros(3, np.float32)
    for transfer in (np.asarray, lambda a: float(a[0]), lambda a: a.__setitem__(..., np.ones(3))):
        with pytest.raises(ImplicitTransferError):
            transfer(array)


def test_results_equal_those_of_the_cpu(gpu):
    for actual, expected in zip(generate_results(gpu.device), generate_results("cpu"), strict=True):
        assert actual[0] == pytest.approx(expected[0], rel=1e-4)
        assert actual[2] == expected[2]
        assert len(actual[1]) == len(expected[1])


def test_frames_are_uploaded_once_and_only_summaries_are_downloaded(gpu):
    image_count = sum(len(batch[1]) for batch in generate_results(gpu.device))
    frame_count = 40 * CAMERA_COUNT
    assert gpu.uploads.count(FRAME_BYTES) == frame_count
    assert sum(gpu.uploads) < 1.05 * frame_count * FRAME_BYTES
    assert (
        image_count * FRAME_BYTES
        <= sum(gpu.downloads)
        < image_count * FRAME_BYTES + frame_count * 8000
    )


def test_cameras_share_launches_and_the_flow_replays_as_a_graph(gpu):
    results = generate_results(gpu.device)
    next(results)
    gpu.launch_count = 0
    assert len(list(results)) == gpu.replay_count == 39
    assert gpu.launch_count < 39 * 10


@pytest.mark.slow
def test_correct_device_passes_the_self_check(gpu):
    results = selfcheck.compare_with_cpu(gpu.device)
    assert all(result.passed for result in results)
    names = {result.name for result in results}
    assert names >= {"compute_normal_equations", "quantize_blend", "flow energy"}


@pytest.mark.parametrize(
    ("fault", "reason"), [("wrong", "in smooth_vertically"), ("crash", "no PTX")]
)
@pytest.mark.slow
def test_auto_selects_a_gpu_only_if_it_passes_the_self_check(
    gpu, monkeypatch, caplog, fault, reason
):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: None)
    monkeypatch.setattr(selection, "get_device", {"cuda": gpu.device}.get)
    assert selection._find_validated_gpu() is gpu.device

    def run_faulty_kernel(kernel, shape, arguments):
        get_device("cpu").launch(kernel, shape, *arguments)
        if kernel is lucas_kanade.smooth_vertically:
            if fault == "crash":
                raise RuntimeError("no PTX\nand a long log")
            arguments[0] *= 1.01

    gpu.run_kernel = run_faulty_kernel
    with caplog.at_level(logging.WARNING):
        assert selection._find_validated_gpu() is None
    assert reason in caplog.messages[-1]
