import re

import numpy as np
import pytest
from PIL import Image

from flowprofile.tools.synthetic.demo_scene import BALL_FRAMES, FRAME_COUNT, PERIOD_FRAMES
from flowprofile.tools.synthetic.writer import FPS
from support.command import run_flowprofile


@pytest.mark.slow
def test_reports_ground_truth_and_saves_figure(tmp_path):
    result = run_flowprofile("demo", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    match = re.search(r"frame (\d+).*period ([\d.]+) s, ([\d.]+) cycles", result.stderr, re.DOTALL)
    assert int(match[1]) in BALL_FRAMES
    assert float(match[2]) == pytest.approx(PERIOD_FRAMES / FPS, rel=0.02)
    assert float(match[3]) == pytest.approx(FRAME_COUNT / PERIOD_FRAMES, abs=1)
    figure = np.asarray(Image.open(tmp_path / "flowprofile-demo.png").convert("L"))
    assert figure.shape == (860, 1280)
    assert {path.suffix for path in tmp_path.iterdir()} == {".mp4", ".png"}
