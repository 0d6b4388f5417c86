import av
import cv2
import numpy as np
import pytest

from flowprofile.stream.video.conversion import RgbConverter

LUMA_WEIGHTS = {"601": (0.299, 0.114), "709": (0.2126, 0.0722), "2020": (0.2627, 0.0593)}


def create_uniform_frame(rgb, size, *, matrix, tag, full_range=False, bits=8):
    """Return a 4:2:0 frame of one RGB color (0 to 1), computed from the standard's formulas."""
    red, blue = LUMA_WEIGHTS[matrix]
    luma = np.dot(rgb, (red, 1 - red - blue, blue))
    chroma = np.array([(rgb[2] - luma) / (2 - 2 * blue), (rgb[0] - luma) / (2 - 2 * red)])
    levels = (
        [255 * luma, *(128 + 255 * chroma)]
        if full_range
        else [16 + 219 * luma, *(128 + 224 * chroma)]
    )
    frame = av.VideoFrame(*size, "yuv420p" if bits == 8 else "yuv420p10le")
    frame.colorspace, frame.color_range = tag, 2 if full_range else 1
    for plane, level in zip(frame.planes, levels, strict=True):
        np.frombuffer(plane, np.uint8 if bits == 8 else np.uint16)[:] = round(
            level * 2 ** (bits - 8)
        )
    return frame


@pytest.mark.parametrize("width", [None, 640, 427, 101])
@pytest.mark.parametrize(
    ("size", "matrix", "tag", "full_range", "bits"),
    [
        ((1920, 1080), "709", 1, False, 8),
        ((1920, 1080), "709", 1, True, 8),
        ((1920, 1080), "601", 6, True, 8),
        ((1280, 720), "709", 2, False, 8),  # untagged
        ((720, 576), "601", 2, False, 8),
        ((720, 576), "601", 3, False, 8),  # a reserved number
        ((321, 241), "709", 1, True, 10),
    ],
)
def test_colors_follow_matrix_and_range(size, matrix, tag, full_range, bits, width):
    for color in [(220, 30, 40), (20, 200, 60), (8, 8, 8), (250, 250, 250)]:
        frame = create_uniform_frame(
            np.divide(color, 255), size, matrix=matrix, tag=tag, full_range=full_range, bits=bits
        )
        assert np.abs(RgbConverter(width).convert_frame(frame, 1.0).astype(int) - color).max() <= 3


@pytest.mark.parametrize(("transfer", "white", "gray"), [(16, 0.58, 0.38), (18, 0.75, 0.38)])
def test_hdr_reference_levels_map_to_sdr_levels(transfer, white, gray):
    """BT.2408's signal levels for white paper and for an 18% gray card."""

    def convert_color(rgb):
        frame = create_uniform_frame(rgb, (64, 48), matrix="2020", tag=9, bits=10)
        frame.color_trc, frame.color_primaries = transfer, 9
        return RgbConverter(32).convert_frame(frame, 1.0)[5, 5].astype(int)

    assert convert_color([0] * 3).max() <= 6
    assert convert_color([gray] * 3) == pytest.approx([110] * 3, abs=6)
    assert (convert_color([white] * 3) > 220).all() and (
        convert_color([1] * 3) > convert_color([white] * 3)
    ).all()
    assert convert_color([white, 0, 0])[1:].max() < 6


@pytest.mark.parametrize(
    "size", [(768, 576), (1280, 720), (1920, 1080), (2304, 1296), (2688, 1520), (3840, 2160)]
)
def test_downscaling_is_area_mean(size):
    noise = np.random.default_rng(0).integers(30, 220, size[::-1], np.uint8)
    frame = create_uniform_frame([0.5] * 3, size, matrix="709", tag=1, full_range=True)
    np.frombuffer(frame.planes[0], np.uint8).reshape(size[1], -1)[:, : size[0]] = noise
    actual = RgbConverter(640).convert_frame(frame, 1.0)[:, :, 1].astype(float)
    expected = cv2.resize(
        noise, (640, round(640 * size[1] / size[0])), interpolation=cv2.INTER_AREA
    )
    assert actual.std() < 1.05 * expected.std()  # no aliasing
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.7  # aligned, even on white noise
    if size[0] % 640 == 0:
        assert np.abs(actual - expected).max() <= 1


def test_earlier_output_is_not_overwritten():
    converter = RgbConverter(640)
    dark = converter.convert_frame(
        create_uniform_frame([0.1] * 3, (1280, 720), matrix="709", tag=1), 1.0
    )
    converter.convert_frame(create_uniform_frame([0.9] * 3, (1280, 720), matrix="709", tag=1), 1.0)
    assert dark.max() < 30


@pytest.mark.parametrize(
    "pixel_format", ["nv12", "gray", "gray16le", "yuyv422", "bgra", "monob", "pal8"]
)
@pytest.mark.parametrize("width", [None, 30])
def test_uncommon_pixel_formats_are_converted(pixel_format, width):
    halves = np.zeros((48, 64), np.uint8)
    halves[:, 32:] = 255
    palette = np.repeat(np.arange(256, dtype=np.uint8)[:, None], 4, axis=1)
    frame = av.VideoFrame.from_ndarray((halves, palette), "pal8").reformat(format=pixel_format)
    rgb = RgbConverter(width).convert_frame(frame, 1.0)
    assert rgb.shape[1] == (width or 64) and rgb[:, :10].max() < 4 and rgb[:, -10:].min() > 251


def create_noise_frame(size, pixel_format, *, full_range=False):
    """Return a frame with noise in every plane, which exposes differences in chroma upsampling."""
    frame, rng = av.VideoFrame(*size, pixel_format), np.random.default_rng(0)
    frame.colorspace, frame.color_range = 1, 2 if full_range else 1
    for plane in frame.planes:
        samples = np.frombuffer(plane, np.uint16 if "10" in pixel_format else np.uint8)
        samples[:] = rng.integers(0, 1024 if "10" in pixel_format else 256, len(samples))
    return frame


def get_samples(plane, dtype):
    return np.frombuffer(plane, dtype).reshape(plane.height, -1)


@pytest.mark.parametrize("size", [(640, 360), (720, 480), (1920, 1080)])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(
    ("pixel_format", "planar"),
    [("nv12", "yuv420p"), ("p010le", "yuv420p10le"), ("yuyv422", "yuv422p")],
)
def test_interleaved_formats_match_planar_formats(pixel_format, planar, full_range, size):
    frame, packed = (
        create_noise_frame(size, planar, full_range=full_range),
        av.VideoFrame(*size, pixel_format),
    )
    packed.colorspace, packed.color_range = frame.colorspace, frame.color_range
    dtype, shift = (np.uint16, 6) if pixel_format == "p010le" else (np.uint8, 0)
    y, u, v = (get_samples(plane, dtype)[:, : plane.width] << shift for plane in frame.planes)
    first, last = (get_samples(packed.planes[i], dtype) for i in (0, -1))
    if pixel_format == "yuyv422":
        first = first[:, : 2 * size[0]]
        first[:, ::2], first[:, 1::4], first[:, 3::4] = y, u, v
    else:
        first[:, : size[0]], last[:, : size[0] : 2], last[:, 1 : size[0] : 2] = y, u, v
    assert np.array_equal(
        RgbConverter(640).convert_frame(packed, 1.0), RgbConverter(640).convert_frame(frame, 1.0)
    )


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj422p"])
@pytest.mark.parametrize(("width", "height"), [(64, 47), (63, 47), (2, 1)])
def test_odd_height_matches_rows_of_even_height(pixel_format, width, height):
    even, odd = (
        create_noise_frame((width, height + 1), pixel_format),
        create_noise_frame((width, height), pixel_format),
    )
    for source, target in zip(even.planes, odd.planes, strict=True):
        get_samples(target, np.uint8)[:] = get_samples(source, np.uint8)[: target.height]
    assert np.array_equal(
        RgbConverter(None).convert_frame(odd, 1.0),
        RgbConverter(None).convert_frame(even, 1.0)[:height],
    )
