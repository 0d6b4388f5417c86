import io

import av
import numpy as np

from flowprofile.stream import read_frames
from flowprofile.tools.synthetic.writer import encode_mp4, read_packets, write_video

IMAGES = np.random.default_rng(0).integers(256, size=(9, 24, 32), dtype=np.uint8)


def test_lossless_video_keeps_pixels_and_frame_rate(tmp_path):
    path = tmp_path / "clip: 1.mkv"
    write_video(path, IMAGES, fps=10, codec="ffv1", pixel_format="gray")
    frames = list(read_frames(path))
    np.testing.assert_array_equal([frame.gray for frame in frames], IMAGES)
    assert frames[-1].time_s == 0.8


def test_encoder_options_set_keyframe_interval():
    content = encode_mp4([IMAGES[0]] * 9, {"g": 4, "bf": 0})
    with av.open(io.BytesIO(content)) as container:
        packets = read_packets(container)
    assert [index for index, (_, is_keyframe) in enumerate(packets) if is_keyframe] == [0, 4, 8]
