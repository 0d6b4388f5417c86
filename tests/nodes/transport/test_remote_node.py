"""Nodes in child processes, and nodes served at an address as on another host."""

import pickle
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import zmq

from flowprofile.nodes import Pipeline, Settings
from flowprofile.nodes.core.errors import AddressError, NodeError
from flowprofile.nodes.transport import remote_node
from flowprofile.nodes.transport.keys import make_keys
from flowprofile.nodes.transport.sockets import Client, Server
from support.pipelines import (
    BrightnessNode,
    CollectorNode,
    FailingNode,
    assert_messages_equal,
    find_free_address,
)
from support.waiting import wait_until

pytestmark = pytest.mark.slow


def list_node_processes(name="", parent_pid=None):
    """The running processes of the nodes whose name starts with `name`."""
    return [
        process
        for process in psutil.Process(parent_pid).children()
        if process.status() != psutil.STATUS_ZOMBIE
        and f"transport.node_process {name}" in " ".join(process.cmdline())
    ]


def run_pipeline(**settings):
    collector = CollectorNode()
    with Pipeline(Settings(**settings), nodes=[BrightnessNode(), collector]):
        process_count = len(list_node_processes())
    return collector, process_count


def run_pipeline_in_new_interpreter(**settings):
    """Use a new interpreter: freshly compiled kernels round differently from cached ones."""
    run_pipeline(**settings)  # fills the kernel cache
    script = (
        "import pickle, sys; sys.path[:], settings = pickle.load(sys.stdin.buffer);"
        "from support.pipelines import BrightnessNode, CollectorNode;"
        "from flowprofile.nodes import Pipeline, Settings; collector = CollectorNode()\n"
        "with Pipeline(Settings(**settings), nodes=[BrightnessNode(), collector]): pass\n"
        "pickle.dump(collector.messages, sys.stdout.buffer)"
    )
    arguments, collector = pickle.dumps((sys.path, settings)), CollectorNode()
    collector.messages = pickle.loads(
        subprocess.check_output([sys.executable, "-c", script], input=arguments)
    )
    return collector


def test_process_results_equal_thread_results(square_clip):
    camera_settings = {"source": square_clip, "stride": "0.5s", "method": "weighted"}
    settings = {
        "cameras": {"a": square_clip, "b": camera_settings},
        "publish_frames": True,
        "publish_fields": True,
    }
    expected = run_pipeline_in_new_interpreter(**settings)
    actual, process_count = run_pipeline(
        **settings, processes=True, nodes={"brightness": "process"}
    )
    assert process_count >= 4 and not list_node_processes()
    for camera in "ab":
        for kind in ("frame", "flow", "fpi", "mkr", "light"):
            assert_messages_equal(
                actual.get_messages(kind, camera), expected.get_messages(kind, camera)
            )
    assert len(actual.get_messages("farewell")) == 2


def test_results_over_tcp_with_keys_equal_thread_results(square_clip, tmp_path):
    address, (key,), cameras = find_free_address(), make_keys(tmp_path), {"a": square_clip}
    script = (
        "import sys; from flowprofile.nodes import serve;"
        "from flowprofile.nodes.analysis.fpi import FpiNode;"
        "serve(FpiNode, sys.argv[1], keys=sys.argv[2])"
    )
    with subprocess.Popen([sys.executable, "-c", script, address, tmp_path]) as server:
        try:
            expected, _ = run_pipeline(cameras=cameras)
            wait_until(psutil.Process(server.pid).net_connections)
            for _ in range(2):
                actual, _ = run_pipeline(cameras=cameras, nodes={"fpi": address}, node_key=key)
                assert_messages_equal(actual.get_messages("fpi"), expected.get_messages("fpi"))
            with pytest.raises(AddressError, match="needs a key"):
                run_pipeline(cameras=cameras, nodes={"fpi": address})
        finally:
            server.kill()


def test_reports_refusal_before_first_request(tmp_path, monkeypatch):
    def create_refused_client(*arguments, **options):
        client = Client(*arguments, **options)
        wait_until(lambda: not client.socket.poll(0, zmq.POLLOUT))
        return client

    make_keys(tmp_path)
    monkeypatch.setattr(remote_node, "Client", create_refused_client)
    server = Server(zmq.REP, find_free_address(), keys=tmp_path)
    with closing(server), pytest.raises(AddressError, match="needs a key"):
        run_pipeline(nodes={"fpi": server.address})


def test_non_loopback_node_requires_key(monkeypatch):
    monkeypatch.setattr(remote_node, "Client", lambda *_, **__: pytest.fail("it tried to connect"))
    with pytest.raises(AddressError, match="node_key"):
        run_pipeline(nodes={"flow": "tcp://elsewhere.invalid:6000"})


def test_error_names_unreachable_node(monkeypatch, tmp_path):
    monkeypatch.setattr(remote_node, "CONNECT_TIMEOUT_S", 0.1)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NodeError, match="the mkr node at ipc://absent does not answer"):
        run_pipeline(nodes={"mkr": "ipc://absent"})


def test_exception_in_child_process_fails_run_with_cause(square_clip):
    settings = Settings(cameras={"a": square_clip}, nodes={"faulty": "process"})
    with pytest.raises(NodeError) as raised, Pipeline(settings, nodes=[FailingNode("handle")]):
        pass
    assert str(raised.value) == "the faulty node failed: ZeroDivisionError: on purpose"
    assert not list_node_processes()


def test_killed_node_fails_run_with_file(square_clip):
    settings = Settings(cameras={"a": square_clip}, loop=True, nodes={"fpi": "process"})
    with pytest.raises(NodeError, match="fpi node's process died"), Pipeline(settings) as pipeline:
        list_node_processes("fpi")[0].kill()
        pipeline.wait()


@pytest.mark.parametrize("name", ["decoder", "flow"])
def test_killed_node_restarts_with_live_camera(square_clip, name):
    collector = CollectorNode()
    settings = Settings(
        cameras={"a": square_clip}, loop=True, realtime=True, nodes={name: "process"}
    )
    with Pipeline(settings, nodes=[collector]):
        wait_until(lambda: collector.get_messages("fpi"))
        (first,) = list_node_processes(name)
        first.kill()
        wait_until(lambda: set(list_node_processes(name)) - {first})
        before = collector.get_messages("flow")[-1].header
        wait_until(lambda: collector.get_messages("fpi")[-1].header["first"] > before["last"])
    assert collector.get_messages("fpi")[-1].header["segment"] != before["segment"]
    assert collector.get_frame_indices("flow") == sorted(set(collector.get_frame_indices("flow")))
    assert not list_node_processes()


def test_suspended_process_does_not_block_stop(square_clip):
    settings = Settings(cameras={"a": square_clip}, loop=True, nodes={"fpi": "process"})
    with Pipeline(settings) as pipeline:
        list_node_processes("fpi")[0].suspend()
        wait_until(lambda: pipeline.counts()["fpi"].waiting)
        pipeline.stop()
    wait_until(lambda: not list_node_processes())


def test_child_exits_when_parent_is_killed():
    script = (
        "import sys; from flowprofile.nodes import Pipeline, Settings\n"
        "with Pipeline(Settings(nodes={'fpi': 'process'})): print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        parent.stdout.readline()
        (child,) = list_node_processes(parent_pid=parent.pid)
        (socket,) = {connection.laddr for connection in child.net_connections("unix")} - {""}
        parent.kill()
        assert parent.stdout.read() == b""  # the child held this pipe open too
    assert not Path(socket).parent.exists()
