"""The unmasked flow field, against known motion and against OpenCV's DIS."""

import cv2
import numpy as np
import pytest

from flowprofile.stream import FlowprofileError, Frame, OpticalFlow, read_frames
from support.scenes import generate_texture, round_to_uint8

DIS_PRESETS = {
    "fast": cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST,
    "balanced": cv2.DISOPTICAL_FLOW_PRESET_FAST,
    "fine": cv2.DISOPTICAL_FLOW_PRESET_MEDIUM,
}
for_each_preset = pytest.mark.parametrize("preset", DIS_PRESETS)


def compute_field(first, second, preset, device):
    flow = OpticalFlow(preset, device=device)
    flow.push(Frame(first))
    return flow.push(Frame(second)).field


def warp_backward(image, field):
    """Return the previous frame, whose flow to `image` is `field`."""
    y, x = np.indices(image.shape, np.float32)
    source_x, source_y = x + field[..., 0], y + field[..., 1]
    return cv2.remap(image, source_x, source_y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)


def compute_endpoint_errors(first, second, ground_truth, preset, device):
    """Return the mean endpoint errors of `OpticalFlow` and of DIS."""
    is_valid = (np.abs(ground_truth) < 1e8).all(axis=2)
    actual = compute_field(first, second, preset, device)
    baseline = cv2.DISOpticalFlow.create(DIS_PRESETS[preset]).calc(first, second, None)
    return [
        np.linalg.norm(field - ground_truth, axis=2)[is_valid].mean()
        for field in (actual, baseline)
    ]


@for_each_preset
@pytest.mark.parametrize("shift", [(0.4, -0.3), (-2.0, 1.5), (11.0, 7.0)])
@pytest.mark.parametrize("size", [(360, 640), (203, 277)])
def test_recovers_a_shift(device, preset, shift, size):
    image = generate_texture(*size)
    ground_truth = np.full((*size, 2), shift, np.float32)
    field = compute_field(
        round_to_uint8(warp_backward(image, ground_truth)), round_to_uint8(image), preset, device
    )
    assert field.shape == ground_truth.shape
    assert field.dtype == np.float32
    assert np.linalg.norm(field - ground_truth, axis=2).mean() < 0.25


@for_each_preset
def test_field_is_invariant_to_a_change_of_gain(device, preset):
    image = generate_texture(240, 320, contrast=30)
    ground_truth = np.full((240, 320, 2), (3, -1), np.float32)
    field = compute_field(
        round_to_uint8(warp_backward(image, ground_truth)),
        round_to_uint8(0.6 * image),
        preset,
        device,
    )
    assert np.linalg.norm(field - ground_truth, axis=2).mean() < 0.3


@for_each_preset
@pytest.mark.parametrize("size", [(1, 1), (3, 500), (4, 4), (5, 7), (500, 9), (33, 47), (95, 97)])
def test_any_size_gives_a_finite_field(device, preset, size):
    first, second = np.random.default_rng(0).integers(0, 256, (2, *size), np.uint8)
    for next_image in (second, np.roll(first, 1, axis=1), np.zeros_like(first)):
        field = compute_field(first, next_image, preset, device)
        assert field.shape == (*size, 2)
        assert np.isfinite(field).all()


def test_lazy_field_stays_valid_after_later_frames(device):
    image = round_to_uint8(generate_texture(120, 160))
    flow = OpticalFlow(device=device)
    motions = [flow.push(Frame(np.roll(image, shift, axis=1))) for shift in (0, 3, 0, 0)]
    assert [round(float(np.median(motion.field[..., 0]))) for motion in motions] == [0, 3, -3, 0]
    assert np.median(motions[1].coarse[..., 0]) == pytest.approx(3, abs=0.3)


def test_error_names_an_unknown_preset():
    with pytest.raises(FlowprofileError, match="'quick'"):
        OpticalFlow("quick")


@for_each_preset
@pytest.mark.slow
def test_middlebury_error_is_no_higher_than_dis(device, data, preset):
    pairs = [
        compute_endpoint_errors(
            *(
                cv2.imread(str(directory / f"frame{index}.png"), cv2.IMREAD_GRAYSCALE)
                for index in (10, 11)
            ),
            cv2.readOpticalFlow(str(directory / "flow10.flo")),
            preset,
            device,
        )
        for directory in sorted((data / "middlebury").iterdir())
    ]
    error, dis_error = np.mean(pairs, axis=0)
    assert len(pairs) == 8
    assert error <= dis_error


@for_each_preset
@pytest.mark.parametrize(("contrast", "noise"), [(1, 0), (1, 8), (0.2, 1)])
@pytest.mark.slow
def test_warped_real_frames_are_within_a_tenth_of_dis(device, data, preset, contrast, noise):
    rng, pairs = np.random.default_rng(7), []
    for clip in sorted([*data.glob("intel/*.mp4"), *data.glob("*/*.avi")]):
        image = 128 + contrast * (next(iter(read_frames(clip, width=640))).gray - np.float32(128))
        knots = rng.normal(0, 2, (3, 4, 2)) + rng.uniform(-4, 4, 2)
        ground_truth = cv2.resize(
            knots.astype(np.float32), image.shape[::-1], None, 0, 0, cv2.INTER_CUBIC
        )
        pair = [
            round_to_uint8(clean_image + rng.normal(0, noise, clean_image.shape))
            for clean_image in (warp_backward(image, ground_truth), image)
        ]
        pairs.append(compute_endpoint_errors(*pair, ground_truth, preset, device))
    error, dis_error = np.mean(pairs, axis=0)
    assert error <= 1.1 * dis_error
