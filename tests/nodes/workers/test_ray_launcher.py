"""Cluster errors that need no running cluster. The other tests are in tests/cluster."""

import subprocess
import sys

import pytest

from flowprofile.nodes import Pipeline, Settings
from flowprofile.nodes.core.errors import ClusterError, SettingsError
from support.clips import generate_moving_square, write_clip
from support.command import run_flowprofile


@pytest.fixture
def clip(tmp_path):
    return write_clip(tmp_path / "clip.mp4", generate_moving_square(4))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"publish_frames": True}, "publish_frames does not go with cluster"),
        ({"processes": True}, "processes does not go with cluster"),
        ({"cameras": {"usb": 0}}, "camera 'usb': on a cluster, a source is a URL or"),
        ({"cameras": {"pushed": {"r": 2}}}, "camera 'pushed'"),
        ({"group_size": 0}, "group_size must be a whole number from 1"),
    ],
)
def test_settings_reject_options_that_cluster_lacks(options, cause):
    with pytest.raises(SettingsError, match=cause):
        Settings(cluster="head:6379", **options)


@pytest.mark.ray
@pytest.mark.slow
def test_grpc_keepalive_expires_within_90_s():
    code = (
        "from flowprofile.nodes.workers.ray_launcher import import_ray;"
        "config = import_ray()._config;"
        "print(config.grpc_client_keepalive_time_ms() + config.grpc_client_keepalive_timeout_ms())"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code])) <= 90_000


@pytest.mark.parametrize("address", ["head", "ray://head:10001", "head:99999"])
@pytest.mark.ray
@pytest.mark.slow
def test_cluster_address_must_be_host_and_port(clip, address):
    settings = Settings(cameras={"a": clip}, cluster=address)
    with (
        pytest.raises(ClusterError, match="HOST:PORT of a Ray head"),
        Pipeline(settings) as pipeline,
    ):
        pipeline.wait()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["-o", "one.png"], "takes a directory"), (["-o", "x", "--jobs", 2], "--jobs")],
)
@pytest.mark.ray
@pytest.mark.slow
def test_summarize_rejects_options_that_cluster_lacks(clip, arguments, cause):
    result = run_flowprofile("summarize", clip, *arguments, "--cluster", "head", cwd=clip.parent)
    assert result.returncode == 1 and cause in result.stderr


@pytest.mark.parametrize("command", [["run"], ["summarize", "-o", "out"]])
@pytest.mark.slow
def test_missing_extra_prints_one_line(clip, command):
    code = "import sys; sys.modules['ray'] = None; from flowprofile.tools.cli import main; main()"
    arguments = [sys.executable, "-c", code, *command, clip, "--cluster", "head"]
    result = subprocess.run(arguments, capture_output=True, text=True, cwd=clip.parent)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1 and 'pip install ".[cluster]"' in result.stderr
