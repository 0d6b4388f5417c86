import pytest

from support.clips import generate_moving_square, write_clip


@pytest.fixture(scope="session")
def square_clip(tmp_path_factory):
    """100 frames, so that the last stride of 8 is partial."""
    return write_clip(tmp_path_factory.mktemp("clips") / "square.mp4", generate_moving_square(100))
