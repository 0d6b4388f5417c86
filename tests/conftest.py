"""Fixtures for every layer: the device under test, and the directory of real footage."""

import signal
import time
from pathlib import Path

import pytest

from flowprofile.stream import FlowprofileError
from flowprofile.stream.compute import get_device

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every command that the tests start.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Runs a test once on each device."""
    try:
        return get_device(request.param)
    except FlowprofileError as error:
        if request.config.getoption("--require-gpu"):
            pytest.fail(str(error))
        pytest.skip("no GPU")


@pytest.fixture(scope="session")
def data():
    if not DATA_DIRECTORY.is_dir():
        pytest.skip("the real footage in ../shared/data is absent")
    return DATA_DIRECTORY


@pytest.fixture
def berlin():
    """Local time is an hour ahead of UTC, and two in summer."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()
