import numpy as np
import pytest

from flowprofile.tools.synthetic.demo_scene import (
    BALL_FRAMES,
    FRAME_COUNT,
    PERIOD_FRAMES,
    DemoScene,
)


@pytest.mark.parametrize(("width", "height"), [(160, 90), (1920, 1080)])
def test_scene_is_periodic_except_for_ball(width, height):
    scene = DemoScene(width)

    def compute_difference(index, offset):
        return np.abs(scene.draw(index).astype(int) - scene.draw(index + offset)).mean()

    assert scene.draw(0).shape == (height, width, 3)
    assert compute_difference(0, PERIOD_FRAMES) < 0.01
    assert compute_difference(0, PERIOD_FRAMES // 2) > 1
    assert compute_difference(BALL_FRAMES[9], FRAME_COUNT) < 0.01
    assert compute_difference(BALL_FRAMES[9], PERIOD_FRAMES) > 1
