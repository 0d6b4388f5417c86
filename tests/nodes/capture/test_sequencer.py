import numpy as np
import pytest

from flowprofile.nodes import Settings
from flowprofile.nodes.capture.sequencer import FrameSequencer, PushSource
from flowprofile.stream import Frame, read_frames
from support.clips import generate_moving_square, write_clip

PIXELS = np.zeros((4, 4), np.uint8)


def create_push_source(**options):
    """Return a `PushSource`, and the list that receives its frames."""
    frames = []

    def collect_frames(*messages):
        frames.extend(message.frame for message in messages if message.frame)

    return PushSource(Settings(**options).get_camera("a"), collect_frames), frames


@pytest.mark.parametrize(("fps", "max_fps"), [(25, 2), (25, 10), (30, 4), (25, 24), (25, 25)])
def test_pushed_and_decoded_input_keep_the_same_frames(tmp_path, fps, max_fps):
    images = list(generate_moving_square(12 * fps, width=32, height=24, side=8))
    clip = write_clip(tmp_path / "a.mp4", images, fps=fps)
    expected = [frame.index for frame in read_frames(clip, max_fps=max_fps)]
    source, frames = create_push_source(max_fps=max_fps)
    for index, image in enumerate(images):
        source.push_frame(Frame(image, index / fps))
    assert [frame.index for frame in frames] == expected
    assert len(expected) == 12 * max_fps


def test_new_max_fps_applies_to_next_pushed_frame():
    source, frames = create_push_source(max_fps=1)
    for index in range(8):
        if index == 4:
            source.settings = Settings().get_camera("a")
        source.push_frame(Frame(PIXELS, index / 25))
    assert [frame.index for frame in frames] == [0, 4, 5, 6, 7]


def test_segment_changes_at_restart_and_at_index_reset():
    messages = []
    sequencer = FrameSequencer("a", lambda *batch: messages.extend(batch), [], live=False)
    for index, restart in [(0, False), (1, False), (2, True), (3, False), (0, False)]:
        sequencer.add_frame(Frame(PIXELS, index, index=index, restart=restart))
    sequencer.flush()
    segments = [message.frame.segment for message in messages]
    assert segments == [message.header["segment"] for message in messages]
    assert [segments.index(segment) for segment in segments] == [0, 0, 2, 2, 4]
    assert [message.frame.index for message in messages] == [0, 1, 2, 3, 4]
    assert [message.frame.time_s for message in messages] == [0, 1, 2, 3, 3]


@pytest.mark.parametrize("width", [64, 128])
def test_pushed_frame_keeps_damaged_flag(width):
    source, frames = create_push_source(width=64)
    source.push_frame(Frame(np.zeros((64, width), np.uint8), 0, damaged=True))
    assert [(frame.size[1], frame.damaged) for frame in frames] == [(64, True)]
