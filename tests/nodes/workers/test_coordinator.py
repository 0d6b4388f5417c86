"""The coordinator's backpressure, with a REQ socket instead of each worker."""

import math
from contextlib import ExitStack, closing
from types import SimpleNamespace

import zmq

from flowprofile.nodes.transport.sockets import Client, Server
from flowprofile.nodes.transport.wire import encode_json
from flowprofile.nodes.workers.coordinator import CoordinatorNode
from flowprofile.nodes.workers.protocol import CoordinatorCommand, WorkerReport
from support.pipelines import ANY_PORT
from support.waiting import wait_until


def test_congested_file_pauses_only_its_group(monkeypatch):
    congested_cameras = {"file", "live"}
    node = CoordinatorNode(None, {}, congested_cameras.__contains__)
    groups = [
        SimpleNamespace(launch_id=name, cameras={name: SimpleNamespace(live=live)}, report_age_s=9)
        for name, live in (("file", False), ("live", True))
    ]
    node._scheduler, node._last_check_s = SimpleNamespace(groups=groups), math.inf
    monkeypatch.setattr(node, "_handle_report", lambda *_: CoordinatorCommand())
    with ExitStack() as stack:
        node._server = stack.enter_context(closing(Server(zmq.ROUTER, ANY_PORT)))
        clients = {}
        for name in ("file", "live"):
            clients[name] = stack.enter_context(closing(Client(zmq.REQ, node._server.address)))
            report = WorkerReport(launch_id=name, session="", node_id="", node_address="")
            clients[name].send_request([encode_json(report)])
        wait_until(lambda: node.tick() or (clients["live"].poll(0) and groups[0].report_age_s == 0))
        node.tick()
        assert not clients["file"].poll(0.05)
        congested_cameras.clear()
        wait_until(lambda: node.tick() or clients["file"].poll(0))
