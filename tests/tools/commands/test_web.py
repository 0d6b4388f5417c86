import json
import os
import secrets
import signal
import subprocess
import sys

import pytest

from flowprofile.tools.console.options import insert_default_web_address
from support.clips import generate_moving_square, write_clip
from support.command import BackgroundCommand, run_flowprofile
from support.dashboard import LiveClient, fetch
from support.waiting import wait_until


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("web") / "door.mp4", generate_moving_square(50))


@pytest.mark.parametrize(
    "after", ["", "--store", "--publish=tcp:1", "0", "a.mp4", "rtsp://host:554", r"C:\a.mp4"]
)
def test_web_flag_without_value_gets_default_address(after):
    rest = after.split()
    assert insert_default_web_address(["run", "--web", *rest]) == [
        "run",
        "--web=127.0.0.1:8080",
        *rest,
    ]


@pytest.mark.parametrize("value", ["80", "9000", ":1", "0.0.0.0", "[::1]:1", "pi.local:x", "off"])
def test_web_flag_consumes_address_like_value(value):
    assert insert_default_web_address(["--web", value, "a.mp4"]) == ["--web", value, "a.mp4"]


@pytest.mark.slow
def test_run_requires_token_beyond_loopback(clip):
    refused = run_flowprofile("run", clip, "--web", "0.0.0.0:0")
    assert refused.returncode == 1
    assert "needs a token" in refused.stderr
    assert len(refused.stderr.splitlines()) == 1

    token = secrets.token_hex(16)
    live = "--realtime", "--loop", "--publish=off", "--jsonl"
    web = "--web", "0.0.0.0:0", "--web-token-env", "TOKEN"
    with BackgroundCommand("run", clip, *live, *web, env=os.environ | {"TOKEN": token}) as run:
        url = run.wait_for_stderr("Dashboard on http://127.0.0.1:").split()[-1]
        assert fetch(url, "/metrics").status == 401
        with LiveClient(url, headers={"Authorization": f"Bearer {token}"}) as viewer:
            viewer.wait_for_part("door", "live")
            assert run.wait_for_exit(signal.SIGTERM) == 0
    assert token not in "".join(run.stdout_lines + run.stderr_lines)
    assert "Traceback" not in "".join(run.stderr_lines)


@pytest.mark.slow
def test_missing_extra_prints_one_line(clip):
    code = "import sys; sys.modules['aiohttp'] = None; import flowprofile.tools.cli as c; c.main()"
    command = [sys.executable, "-c", code, "run", "--web", clip]
    (line,) = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert 'pip install ".[web]"' in line


@pytest.mark.slow
def test_demo_is_live_and_has_events_without_store(tmp_path):
    with BackgroundCommand("demo", "--web", ":0", cwd=tmp_path) as demo:
        url = demo.wait_for_stderr("Dashboard on").split()[-1]
        with LiveClient(url) as viewer:
            state, _ = viewer.wait_for_part("demo", "state", lambda fields: fields.get("period_s"))
        assert state["period_s"] == pytest.approx(1.6, rel=0.15)
        wait_until(lambda: json.loads(fetch(url, "/api/events?zone=floor").data)["events"])
        assert demo.wait_for_exit(signal.SIGINT) == 130
    assert not list(tmp_path.iterdir())
