"""`embed`, on clips whose phase is known."""

import logging
import tracemalloc

import numpy as np
import pytest

from flowprofile.stream import Frame, embed
from flowprofile.stream.errors import InputError
from flowprofile.stream.features import thumbnails
from flowprofile.stream.features.distances import compute_squared_distances
from flowprofile.stream.mkr.solver import solve_mkr
from flowprofile.stream.mkr.subsampling import select_landmarks
from flowprofile.tools.synthetic.scenes import SyntheticScene, overlay_moving_disc, render_machine
from flowprofile.tools.validation.metrics import (
    compute_helix_scores,
    compute_subspace_agreement,
    is_helix,
)
from support.periodic_clips import create_linear_phase, render_blob, render_shape

PHASE = create_linear_phase(150, 24.5)
CLIP = render_blob(PHASE, reciprocating=True)
UINT8_CLIP = np.rint(255 * CLIP).astype(np.uint8)


@pytest.fixture(scope="module")
def reference_embedding():
    return embed(UINT8_CLIP).embedding


def count_revolutions(points):
    return np.unwrap(np.arctan2(points[:, 1], points[:, 0]))[-1] / (2 * np.pi)


def test_periodic_clip_gives_helix_and_rhythm():
    result = embed(Frame(image, index / 50) for index, image in enumerate(UINT8_CLIP))
    assert result.embedding.shape == (150, 3)
    assert is_helix(result.embedding, PHASE)
    assert not is_helix(result.eigenmaps, PHASE)
    assert result.xi_t == result.l_curve.corner
    assert result.cycles == pytest.approx(149 / 24.5, abs=0.3)
    assert result.period_frames == pytest.approx(24.5, rel=0.03)
    assert result.period_s == pytest.approx(0.49, rel=0.03)
    assert np.std(result.phase - PHASE) < 0.3
    assert result.reason is None


def test_explicit_xi_t_overrides_the_corner():
    assert embed(CLIP, xi_t=0.25).xi_t == 0.25
    np.testing.assert_array_equal(embed(CLIP, xi_t=0).embedding, embed(CLIP).eigenmaps)


@pytest.mark.parametrize(
    "clip",
    [
        CLIP,
        255 * CLIP,
        1e-4 * CLIP - 3,
        UINT8_CLIP.astype(np.uint16) << 8,
        UINT8_CLIP.tolist(),
        UINT8_CLIP[..., None],
        np.repeat(UINT8_CLIP[..., None], 3, axis=3),
        np.repeat(CLIP[..., None], 3, axis=3),
        UINT8_CLIP.repeat(8, axis=1).repeat(8, axis=2),
        [image.repeat(1 + index // 75, axis=0) for index, image in enumerate(UINT8_CLIP)],
    ],
    ids=[
        "0..1",
        "0..255",
        "low contrast",
        "16",
        "list",
        "1",
        "rgb",
        "float rgb",
        "large",
        "resized",
    ],
)
def test_embedding_is_independent_of_dtype_range_and_size(clip, reference_embedding):
    assert compute_subspace_agreement(embed(clip).embedding, reference_embedding) > 0.99


def test_frames_are_copied_from_a_reused_buffer():
    def generate_frames():
        buffer = np.empty_like(UINT8_CLIP[0])
        for image in UINT8_CLIP:
            buffer[...] = image
            yield buffer

    np.testing.assert_array_equal(embed(generate_frames()).embedding, embed(UINT8_CLIP).embedding)


def test_helix_is_robust_to_illumination_drift():
    background = np.random.default_rng(0).uniform(0.3, 0.9, CLIP.shape[1:])
    illumination = np.linspace(1, 0.5, len(CLIP))[:, None, None]
    clip = illumination * (background + 0.25 * CLIP)
    assert not is_helix(solve_mkr(compute_squared_distances(clip)).embedding, PHASE)
    assert is_helix(embed(clip).embedding, PHASE)


def test_helix_of_small_machine_is_robust_to_passing_object():
    scene, cycles = SyntheticScene(1, size=(180, 320)), np.arange(300) / 27.3
    images = render_machine(scene, "pendulum", cycles, amplitude=0.12)
    clip = overlay_moving_disc(scene, images, 0.5 + 0.25 * scene.generate_smooth_path(300, 20))
    assert is_helix(embed(clip).embedding, 2 * np.pi * cycles)


def test_subject_crossing_the_image_gives_helix():
    phase = create_linear_phase(100, 15.5)
    y, x = np.mgrid[:72, :128]
    clip = [
        (np.abs(np.abs(x - 14 - index) - (y - 20) * (0.2 + 0.17 * np.cos(angle))) < 2.5)
        & (np.abs(y - 40) < 20)
        for index, angle in enumerate(phase)
    ]
    assert is_helix(embed(clip).embedding, phase)


def test_idle_intervals_do_not_occupy_an_axis():
    phase = np.pad(PHASE, 120, "edge")
    points = embed(render_blob(phase, noise=0.003)).embedding
    assert is_helix(points[120:-120], PHASE)
    assert np.ptp(points[:120], axis=0).max() < 0.5


@pytest.mark.parametrize(("shape", "period"), [("swing", 6), ("press", 7.5), ("press", 9)])
def test_pauses_within_a_short_cycle_are_retained(shape, period):
    cycles = np.arange(200) / period
    assert is_helix(embed(render_shape(shape, cycles)).embedding, 2 * np.pi * cycles)


def test_aperiodic_clip_has_time_axis_and_no_rhythm():
    result = embed(render_blob(np.linspace(0, 3, 80)))
    assert (result.cycles, result.period_frames, result.phase) == (0, None, None)
    assert result.reason
    assert abs(np.corrcoef(result.embedding[:, 2], range(80))[0, 1]) > 0.95


@pytest.mark.parametrize("count", [16, 3000])
@pytest.mark.parametrize("image", [UINT8_CLIP[0], CLIP[0], np.zeros((1, 1))])
def test_identical_frames_give_zero_embedding(image, count):
    result = embed([image] * count)
    np.testing.assert_array_equal(result.embedding, np.zeros((count, 3)))
    assert (result.cycles, result.period_s, result.xi_t) == (0, None, 0.5)


@pytest.mark.slow
def test_subsampling_20000_frames_does_not_alias_a_short_period(caplog):
    phase = create_linear_phase(20_000, 10)
    clip = (255 * render_blob(phase[:1000], side=48)).astype(np.uint8)
    tracemalloc.start()
    try:
        with caplog.at_level(logging.WARNING):
            result = embed(clip[index % 1000] for index in range(20_000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 400e6
    assert "Thinned 20000 frames" in caplog.text
    assert len(result.solved) <= 2048
    assert result.cycles == pytest.approx(2000, abs=1)
    assert count_revolutions(result.embedding) == pytest.approx(2000, abs=1)
    assert is_helix(result.embedding, phase)


def test_slow_motion_in_noise_gives_helix():
    phase = create_linear_phase(2000, 400)
    points = embed(render_blob(phase, reciprocating=True, noise=0.03)).embedding
    assert min(compute_helix_scores(points, phase)) > 0.85


@pytest.mark.parametrize("period", [6, 10, 19.7, 24, 100, 3000, np.inf])
def test_landmarks_preserve_phase_continuity(period):
    cycles = np.arange(20_000) / period
    landmarks = select_landmarks(cycles, 2000)
    assert 1000 < len(landmarks) <= 2000
    assert landmarks[-1] > 19_000
    advance = np.diff(cycles[landmarks])
    assert np.abs(advance - np.rint(advance)).max() <= 2 * max(1 / period, 1 / 12)


@pytest.mark.parametrize(
    ("clip", "options", "message"),
    [
        (UINT8_CLIP[:15], {}, "at least 16 frames, not 15"),
        ([], {}, "at least 16 frames, not 0"),
        ("clip.mp4", {}, "read_frames"),
        (UINT8_CLIP[0], {}, r"shape \(24,\)"),
        (np.zeros((20, 3, 24, 24)), {}, r"shape \(3, 24, 24\)"),
        (np.where(np.arange(150)[:, None, None] == 7, np.nan, CLIP), {}, "frame 7 .* finite"),
        (UINT8_CLIP, {"xi_t": 1.5}, "from 0 to 1"),
        (UINT8_CLIP, {"xi_t": np.nan}, "from 0 to 1"),
    ],
)
def test_invalid_input_is_rejected(clip, options, message):
    with pytest.raises(InputError, match=message):
        embed(clip, **options)


def test_unbounded_iterable_is_rejected(monkeypatch):
    monkeypatch.setattr(thumbnails, "MAX_FRAME_COUNT", 1000)
    with pytest.raises(InputError, match="at most 1,000 frames"):
        embed(UINT8_CLIP[0] for _ in iter(int, 1))
