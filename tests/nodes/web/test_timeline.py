import json
import time
import tomllib
from urllib.parse import urlencode

import pytest

from flowprofile.nodes import Settings
from flowprofile.nodes.web.timeline import PAGE_SIZE
from support.dashboard import fetch, run_dashboard
from support.history import MessageFeeder, create_test_image, is_jpeg_of, open_history_node

pytestmark = pytest.mark.slow

ORIGIN_S = time.time() - 7200
TRIANGLE = [[0.1, 0.1], [0.9, 0.1], [0.5, 0.9]]
WHOLE = [[0, 0], [1, 0], [1, 1], [0, 1]]
CAMERAS = {
    "door": {},
    "Hof.süd 'A' [1]": {},
    "press": {"zones": {"ram": TRIANGLE}, "rhythm_zone": "ram"},
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """The door has an event every 100 s from two hours ago, and the yard has one stall."""
    directory = tmp_path_factory.mktemp("store")
    with open_history_node(directory) as node:
        door, yard = (MessageFeeder(node, name, origin_s=ORIGIN_S) for name in ("door", "yard"))
        for index in range(60):
            door.send_activity(100 * index)
            door.send_event(100 * index, 100 * index + 10, zone=("step", "path")[index % 2])
        yard.send_event(250, 260, type="stall", image=create_test_image(7))
    masks = {"clock": [[0, 0], [0.1, 0], [0, 0.1]]}
    with run_dashboard({}, store=directory, cameras=CAMERAS, masks=masks) as pipeline:
        yield pipeline.web_url


def fetch_json(url, path, **query):
    return json.loads(fetch(url, f"/api/{path}?{urlencode(query)}").data)


def fetch_start_times(url, **query):
    """Of all pages, in seconds from the origin."""
    page = fetch_json(url, "events", **query)
    start_times_s = [round(event["start_s"] - ORIGIN_S) for event in page["events"]]
    if not page["more"]:
        return start_times_s
    assert len(start_times_s) == PAGE_SIZE
    last = page["events"][-1]
    return start_times_s + fetch_start_times(
        url, **query | {"before_s": last["start_s"], "before_id": last["id"]}
    )


def post_drawing(url, camera, *shapes):
    keys = "kind", "name", "points"
    drawing = {
        "camera": camera,
        "shapes": [dict(zip(keys, shape, strict=True)) for shape in shapes],
    }
    return fetch(url, "/api/toml", body=json.dumps(drawing))


def test_events_are_filtered_and_paged(url):
    assert fetch_start_times(url, camera="door") == list(range(5900, -1, -100))
    assert fetch_start_times(url, zone="path") == list(range(5900, 0, -200))
    assert fetch_start_times(url, type="stall") == [250]
    assert fetch_start_times(url, since_s=ORIGIN_S + 205, until_s=ORIGIN_S + 399) == [300, 250, 200]
    assert fetch_start_times(url, last_s=time.time() - ORIGIN_S - 5720) == [5900, 5800]
    assert fetch_start_times(url, camera="' OR 1=1 --") == []


def test_overview_counts_only_filtered_events(url):
    assert sum(fetch_json(url, "overview")["counts"]) == 61
    overview = fetch_json(
        url, "overview", zone="step", since_s=ORIGIN_S - 50, until_s=ORIGIN_S + 9550
    )
    assert overview["counts"] == [1, 0] * 30 + [0] * 36
    assert ["door", ["path", "step"]] in overview["zones"]
    assert fetch_json(url, "overview", since_s=5, until_s=5)["counts"] == []


def test_images_and_csv_are_served(url):
    (stall,) = fetch_json(url, "events", camera="yard")["events"]
    for size in ("image", "thumbnail"):
        assert is_jpeg_of(
            fetch(url, f"/api/events/{stall['id']}/{size}").data, create_test_image(7)
        )
        assert fetch(url, f"/api/events/..%2F..%2Fx/{size}").status == 404
    _heading, row = fetch(url, "/api/events.csv?camera=yard").data.decode().splitlines()
    assert stall["id"] in row


@pytest.mark.parametrize("query", ["since_s=soon", "last_s=nan", "until_s=1e999", "cam=door"])
def test_invalid_query_parameter_is_named(url, query):
    response = fetch(url, f"/api/overview?{query}")
    assert response.status == 400
    assert query.partition("=")[0] in response.data.decode()


def test_drawing_round_trips_through_toml(url):
    camera, names = "Hof.süd 'A' [1]", ["a.b", "7", "Tor = ☃", "x'y"]
    response = post_drawing(url, camera, *(("zone", name, TRIANGLE) for name in names))
    table = tomllib.loads(response.data.decode())
    loaded = Settings(**table, masks={"shared": TRIANGLE}).get_camera(camera)
    assert list(loaded.zones.items()) == [(name, tuple(map(tuple, TRIANGLE))) for name in names]
    assert loaded.masks == {}  # the shared mask was deleted from the drawing


@pytest.mark.parametrize(
    ("camera", "shapes", "cause"),
    [
        ("door", [("zone", 'a"\n[x]', TRIANGLE)], "cannot be a name"),
        ("door", [("zone", "a", TRIANGLE)] * 2, "two zones are named"),
        ("door", [("zone", "a", [[0, 0], [0.5, 0.5], [1, 1]])], "collinear"),
        ("door", [("mask", "a", WHOLE)], "cover all"),
        ("door", [("wall", "a", WHOLE)], "kind"),
        ("press", [("zone", "renamed", TRIANGLE)], "rhythm_zone"),
        ("nowhere", [], "no such camera"),
    ],
)
def test_invalid_drawing_reports_its_cause(url, camera, shapes, cause):
    response = post_drawing(url, camera, *shapes)
    assert response.status in (400, 404)
    assert cause in response.data.decode()
