"""Checks of MKR and MML on COIL-20 and on the Weizmann silhouettes."""

import tracemalloc
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from flowprofile.stream import embed, embed_jointly
from flowprofile.tools.datasets import load_coil20, load_weizmann_masks

from .metrics import (
    CheckResult,
    compute_pose_error,
    estimate_signal_phase,
    is_helix,
    measure_arm_height,
    measure_leg_spread,
)

PERIODIC_ACTIONS = ("walk", "run", "wave2", "jack")


def run_checks(data_directory: Path) -> Iterator[CheckResult]:
    yield from check_rotating_objects(data_directory)
    yield from check_actions(data_directory)
    yield from check_joint_embedding(data_directory)
    yield from check_long_clip(data_directory)


def check_rotating_objects(data_directory: Path) -> Iterator[CheckResult]:
    """Embed three noisy rotations of each COIL-20 object, with and without the temporal graph."""
    noise = np.random.default_rng(0).normal(0, 0.02, (20, 216, 32, 32))
    results = [embed(clip) for clip in np.tile(load_coil20(data_directory), (1, 3, 1, 1)) + noise]
    phase = np.radians(5 * np.arange(216))
    helix_count = sum(is_helix(result.embedding, phase) for result in results)
    name = "COIL-20 turned three times: a helix"
    yield CheckResult(name, f"{helix_count} of 20", "17 or more", helix_count >= 17)

    helix_count = sum(is_helix(result.eigenmaps, phase) for result in results)
    yield CheckResult("The same with ξt = 0", f"{helix_count} of 20", "none", helix_count == 0)

    correct_count = sum(abs(result.cycles - 3) <= 0.5 for result in results)
    wrong_count = sum(result.cycles > 0 for result in results) - correct_count
    yield CheckResult(
        "COIL-20 turned three times: the count",
        f"{correct_count} of 20, {wrong_count} miscounted",
        "17 or more, none",
        correct_count >= 17 and wrong_count == 0,
    )


def check_actions(data_directory: Path) -> Iterator[CheckResult]:
    """Embed each periodic Weizmann clip. The true phase is measured on the centered masks."""
    centered_clips = _load_actions(data_directory, PERIODIC_ACTIONS)
    phases = {name: _measure_true_phase(name, masks) for name, masks in centered_clips.items()}
    crossing_clips = _load_actions(data_directory, ["walk"], centered=False)
    for check_name, clips, min_count in (
        ("Weizmann walk, run, wave2 and jack, centred: a helix", centered_clips, 35),
        ("Weizmann walkers who cross the picture: a helix", crossing_clips, 8),
    ):
        count = sum(is_helix(embed(masks).embedding, phases[name]) for name, masks in clips.items())
        actual = f"{count} of {len(clips)}"
        yield CheckResult(check_name, actual, f"{min_count} or more", count >= min_count)


def check_joint_embedding(data_directory: Path) -> Iterator[CheckResult]:
    """Align the walkers with MML, after permuting each clip's pixels so that none correspond."""
    clips = _load_actions(data_directory, ["walk"])
    rng = np.random.default_rng(0)
    joint = embed_jointly([_shuffle_pixels(masks, rng) for masks in clips.values()])
    phases = [_measure_true_phase(name, masks) for name, masks in clips.items()]
    error = compute_pose_error(joint.embeddings, phases)
    name = "MML on the Weizmann walkers, pixels shuffled: pose error"
    yield CheckResult(name, f"{error:.1f}° (match {joint.match:.2f})", "15° or less", error <= 15)


def check_long_clip(data_directory: Path) -> Iterator[CheckResult]:
    """Embed a period of 9 frames, which uniform subsampling by 9 or 10 would alias."""
    poses = [cv2.resize(pose, (64, 36)) for pose in load_coil20(data_directory)[0, ::8]]
    rng = np.random.default_rng(0)
    images = (np.uint8(240 * poses[i % 9] + rng.integers(0, 8, (36, 64))) for i in range(20_000))
    tracemalloc.start()
    try:
        result = embed(images)
        peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()
    phase = 2 * np.pi * np.arange(20_000) / 9
    is_correct = is_helix(result.embedding, phase) and abs(result.cycles - 19_999 / 9) < 1
    yield CheckResult(
        "20,000 frames of 2222.1 cycles: a helix, and the count",
        f"{result.cycles:.1f} cycles, {peak_mb:.0f} MB allocated",
        "within 1, under 2 GB",
        is_correct and peak_mb < 2000,
    )


def _load_actions(
    data_directory: Path, actions: Sequence[str], *, centered: bool = True
) -> dict[str, np.ndarray]:
    return {
        name: masks
        for name, masks in load_weizmann_masks(data_directory, centered=centered).items()
        if name.partition("_")[2].startswith(tuple(actions))
    }


def _measure_true_phase(name: str, masks: np.ndarray) -> np.ndarray:
    signal = measure_arm_height(masks) if "wave" in name else measure_leg_spread(masks)
    return estimate_signal_phase(signal)


def _shuffle_pixels(masks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return (n, 32, 32) thumbnails, all with the same random permutation of their pixels."""
    images = np.array([cv2.resize(mask, (32, 32), interpolation=cv2.INTER_AREA) for mask in masks])
    return images.reshape(len(images), -1)[:, rng.permutation(32 * 32)].reshape(images.shape)
