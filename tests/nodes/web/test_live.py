import json
import socket
from urllib.parse import urlsplit

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from flowprofile.nodes import Message, Pipeline, Settings
from flowprofile.nodes.web import live, routes
from flowprofile.nodes.web.live import FPI_INTERVAL_TICKS, MAX_SIDE_PX, CameraView
from flowprofile.stream import Frame
from flowprofile.stream.errors import FlowprofileError
from support.dashboard import (
    BACKGROUND,
    PERIOD_FRAMES,
    LiveClient,
    draw_moving_square,
    draw_static_square,
    fetch,
    read_metric,
    run_dashboard,
    wait_for_frames,
)
from support.history import MessageFeeder, open_history_node
from support.pipelines import make_message
from support.waiting import wait_until


def decode_jpeg(jpeg):
    return cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)


def create_flow_message(pixels):
    return Message(make_message("flow").header, frame=Frame(pixels))


def create_summary_message():
    arrays = {"image": draw_moving_square(0), "profile": np.ones(2), "indices": np.arange(2)}
    return make_message(arrays=arrays, first=0, top=[1], method="fpi", still=False)


@pytest.mark.slow
def test_viewer_receives_every_part():
    with (
        run_dashboard({"press": draw_moving_square, "wall": draw_static_square}) as run,
        LiveClient(run.web_url) as viewer,
    ):
        state, _ = viewer.wait_for_part(
            "press", "state", lambda fields: fields.get("period_s") and fields["fps"]
        )
        assert state["period_s"] == pytest.approx(PERIOD_FRAMES / 25, rel=0.1)
        assert state["cycles"] > 1
        assert np.allclose(
            decode_jpeg(viewer.wait_for_part("press", "live")[1])[5, 5], BACKGROUND, atol=6
        )
        fpi, jpeg = viewer.wait_for_part("press", "fpi")
        assert decode_jpeg(jpeg).shape == (120, 160, 3)
        assert fpi["top"] == [fpi["indices"][np.argmax(fpi["profile"])]]
        assert np.shape(viewer.wait_for_part("press", "helix")[0]["points"])[1] == 3

        assert {part for camera, part in viewer.parts if camera == "wall"} == {"areas", "state"}
        state, _ = viewer.wait_for_part("wall", "state", lambda fields: fields.get("no_rhythm"))
        assert (state["period_s"], state["no_rhythm"]) == (None, "nothing moves")


@pytest.mark.slow
def test_cycle_count_includes_previous_runs(tmp_path):
    with open_history_node(tmp_path) as node:
        for time_s, cycles in enumerate([0, 7]):
            MessageFeeder(node).send_activity(time_s, cycles=cycles)
    with (
        run_dashboard({"door": draw_static_square}, store=tmp_path) as run,
        LiveClient(run.web_url) as viewer,
    ):
        assert (
            viewer.wait_for_part("door", "state", lambda fields: fields.get("embedded"))[0][
                "cycles"
            ]
            == 7
        )


@pytest.mark.slow
def test_nothing_is_encoded_without_requests():
    with run_dashboard({"press": draw_moving_square}) as run:
        url = run.web_url

        def get_work_state():
            return read_metric(
                url, "web_pictures_total"
            ), "mkr/press/" in run._graph.bus.subscribed_topics

        wait_for_frames(url, "press", 50)
        assert get_work_state() == (0, False)
        with LiveClient(url) as viewer:
            viewer.wait_for_part("press", "helix")
            image_count, _ = get_work_state()
            assert image_count > 0
            wait_for_frames(url, "press", 150)  # it stays connected, but has stopped asking
            assert get_work_state() == (image_count, False)
            assert read_metric(url, "web_viewers") == 1
        wait_until(lambda: read_metric(url, "web_viewers") == 0)


def test_images_are_rate_limited_and_encoded_once():
    view = CameraView(Settings().get_camera("door"))
    for tick in range(4 * FPI_INTERVAL_TICKS):
        part_ids = set()
        for _viewer in range(5):
            view.update_frame(create_flow_message(draw_moving_square(tick)))
            view.handle_message(create_summary_message())
            part_ids.add(id(view.get_parts(tick, is_visible=True)["live"]))
        assert len(part_ids) == 1
    assert view.encoded_image_count == 4 * FPI_INTERVAL_TICKS + 4


def test_large_image_is_downscaled_and_unchanged_one_is_cached():
    view = CameraView(Settings().get_camera("door"))
    view.update_frame(create_flow_message(np.zeros((1920, 1080), np.uint8)))
    jpegs = [view.get_parts(tick, is_visible=True)["live"].jpeg for tick in range(3)]
    assert decode_jpeg(jpegs[0]).shape == (MAX_SIDE_PX, 360, 3)
    assert view.encoded_image_count == 1


@pytest.mark.slow
def test_stalled_viewer_blocks_no_other():
    noise = np.random.default_rng(0).integers(0, 256, (360, 640, 3), np.uint8)
    with run_dashboard({"door": lambda index: noise}) as run, socket.socket() as stalled_socket:
        stalled_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled_socket.connect(("127.0.0.1", urlsplit(run.web_url).port))
        stalled_socket.sendall(
            b"GET /api/live HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\n"
            b"Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
            b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
        )
        assert b" 101 " in stalled_socket.recv(1024)
        stalled_socket.sendall(b'\x81\x88\0\0\0\0["door"]' * 1000)
        with LiveClient(run.web_url) as viewer:
            viewer.wait_for_part("door", "fpi", lambda fields: fields["last"] > 100)
            assert read_metric(run.web_url, "web_viewers") == 2
        assert read_metric(run.web_url, "dropped_frames_total", camera="door") == 0
        run.stop()
        wait_until(lambda: not run._graph.web._server._thread.is_alive())


@pytest.mark.slow
def test_malformed_requests_and_excess_viewers_are_rejected(monkeypatch, caplog):
    monkeypatch.setattr(live, "MAX_VIEWER_COUNT", 1)
    with run_dashboard({"door": draw_static_square}) as run:
        for request in ("{", '{"a": 1}', "[1]"):
            with LiveClient(run.web_url) as viewer:
                assert fetch(run.web_url, "/api/live").status == 503
                viewer.request_parts("no such camera")
                viewer.send(request)
                assert viewer.receive().type.name == "CLOSE"
            wait_until(lambda: read_metric(run.web_url, "web_viewers") == 0)
    assert not caplog.records


@pytest.mark.slow
def test_reload_updates_cameras_and_zones(square_clip):
    settings = Settings(cameras={"a": square_clip}, web=0, realtime=True, loop=True)
    zone = [[0, 0], [1, 0], [1, 1]]
    with Pipeline(settings) as run, LiveClient(run.web_url) as viewer:
        viewer.wait_for_part("a", "live")
        run.reload(replace(settings, cameras={"b": square_clip}, zones={"z": zone}))
        assert viewer.wait_for_part("b", "areas")[0] == {"zones": [["z", zone]], "masks": []}
        wait_until(lambda: viewer.request_parts("a") is not None and viewer.cameras == ["b"])
        with pytest.raises(FlowprofileError, match="web cannot change"):
            run.reload(replace(settings, web=1))


@pytest.mark.slow
def test_nodes_in_processes_are_displayed(square_clip):
    settings = Settings(
        cameras={"a": square_clip}, web=0, realtime=True, loop=True, nodes={"flow": "process"}
    )
    with Pipeline(settings) as run, LiveClient(run.web_url) as viewer:
        assert viewer.wait_for_part("a", "live") and viewer.wait_for_part("a", "helix")
    with pytest.raises(FlowprofileError, match="needs history to be a thread"):
        Pipeline(replace(settings, nodes={"history": "process"})).__enter__()


@pytest.mark.slow
def test_metrics_and_health(monkeypatch):
    name = "Tür {1} & 'x'"
    with run_dashboard({name: draw_moving_square}) as run:
        url = run.web_url
        wait_for_frames(url, name, 10)
        for metric_name in ("dropped_frames_total", "reconnects_total", "lag_seconds", "warnings"):
            assert read_metric(url, metric_name, camera=name) == 0
        assert read_metric(url, "camera_online", camera=name) == 1
        for node, counts in run.counts().items():
            assert 0 < read_metric(url, "node_busy_seconds_total", node=node) >= counts.busy_s
            assert read_metric(url, "node_messages_total", node=node) >= counts.received

        health = fetch(url, "/healthz")
        assert json.loads(health.data) == {"status": "ok", "cameras": 1, "online": 1}
        monkeypatch.setattr(routes, "STALL_TIMEOUT_S", 0)
        assert (health.status, fetch(url, "/healthz").status) == (200, 503)
