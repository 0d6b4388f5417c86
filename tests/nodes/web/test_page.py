"""The page, in Chromium."""

import http.server
import re
import time
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

from flowprofile.nodes import load_settings
from support.browser import PHONE, launch_chromium
from support.dashboard import (
    BACKGROUND,
    TOKEN,
    SenderNode,
    draw_moving_square,
    draw_static_square,
    read_metric,
    run_dashboard,
)
from support.history import MessageFeeder, open_history_node
from support.pipelines import start_thread
from support.waiting import TIMEOUT_S, wait_until

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
NAME = "Tür &amp; 'co' ${x}"
TRIANGLE = [[0.1, 0.1], [0.9, 0.1], [0.5, 0.9]]
PIXELS = "canvas => canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data"
GOLD = [0xA8, 0x6A, 0, 255]

expect.set_options(timeout=TIMEOUT_S * 1000)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def sender():
    return SenderNode()


@pytest.fixture(scope="module")
def url(tmp_path_factory, sender):
    """Two cameras, and 30 events of two hours ago from a third."""
    directory = tmp_path_factory.mktemp("store")
    with open_history_node(directory) as node:
        yard = MessageFeeder(node, "yard", origin_s=time.time() - 7200)
        for index in range(30):
            yard.send_activity(20 * index)
            started = yard.start_event(20 * index, zone="gate" if index else NAME)
            yard.end_event(started, 20 * index + 5, label=MARKUP, score=0.9)
    scenes, cameras = (
        {"press": draw_moving_square, NAME: draw_static_square},
        {"press": {}, NAME: {}},
    )
    cameras[NAME]["zones"] = {NAME: TRIANGLE}
    with run_dashboard(scenes, nodes=[sender], cameras=cameras, store=directory) as pipeline:
        yield pipeline.web_url


@contextmanager
def open_page(browser, url, **options):
    """The page must raise nothing, break no policy and ask no other server."""
    with browser.new_context(**options) as context:
        context.set_default_timeout(TIMEOUT_S * 1000)
        page, errors = context.new_page(), []
        page.on("pageerror", errors.append)
        page.on(
            "console", lambda entry: "Security Policy" in entry.text and errors.append(entry.text)
        )
        page.on("request", lambda request: url in request.url or errors.append(request.url))
        page.goto(url)
        yield page
        assert not errors


def read_pixels(canvas):
    data = canvas.evaluate(f"canvas => [...({PIXELS})(canvas)].join()")
    return np.array(data.split(","), int).reshape(-1, 4)


def test_camera_card_shows_every_part(browser, url, sender):
    with open_page(browser, url) as page:
        press, wall = page.locator(".camera").nth(0), page.locator(".camera").nth(1)
        expect(press.locator(".state")).to_have_text("online")
        expect(press.locator(".rate")).to_have_text(re.compile(r"[1-9]\d*\.\d fps"))
        expect(press.locator(".period")).to_have_text(re.compile(r"0\.[78]\d s"))
        expect(press.locator(".cycles")).to_have_text(re.compile(r"^[1-9]"))
        expect(press.locator(".top-frames")).to_have_text(re.compile(r"top frame \d+"))
        expect(wall.locator(".no-rhythm")).to_have_text("nothing moves")
        assert np.allclose(read_pixels(press.locator(".live"))[0, :3], BACKGROUND, atol=6)
        assert read_pixels(press.locator(".fpi"))[:, :3].std() > 5
        assert (read_pixels(press.locator(".profile")) == GOLD).all(axis=1).any()
        views = set()
        wait_until(
            lambda: views.add(read_pixels(press.locator(".helix")).tobytes()) or len(views) > 3
        )

        expect(wall.locator("h2")).to_have_text(NAME)
        expect(wall.locator(".areas text")).to_have_text(NAME)
        sender.send_message("label", "press", label=MARKUP, score=0.87)
        expect(press.locator(".label")).to_have_text(f"{MARKUP} 87%")
        sender.send_message("label", "press", label=None, score=None)
        expect(press.locator(".label")).to_be_hidden()


def test_timeline_is_filtered_and_paged(browser, url):
    with open_page(browser, url, timezone_id="Asia/Kathmandu") as page:
        events = page.locator(".event")
        page.select_option("[name=camera]", "yard")
        expect(page.locator(".total")).to_contain_text("30")
        page.click(".older")
        expect(events).to_have_count(30)
        expect(page.locator(".older")).to_be_hidden()

        page.select_option("[name=zone]", NAME)
        expect(events.locator(".where")).to_have_text([f"yard · {NAME}"])
        expect(events.locator(".label")).to_have_text(MARKUP)
        expect(events.locator("img")).to_have_js_property("naturalWidth", 64)
        with page.expect_download() as download:
            page.click(".export")
        assert len(download.value.path().read_text("utf-8").splitlines()) == 2
        events.click()
        expect(page.locator("#moment img")).to_have_js_property("naturalWidth", 64)
        page.keyboard.press("Escape")

        page.select_option("[name=span]", "3600")
        expect(events).to_have_count(0)
        page.select_option("[name=span]", "86400")
        page.locator(".bars [title^='1 event']").click()
        expect(page.locator("[name=since]")).to_be_visible()
        page.select_option("[name=type]", "stall")
        expect(events).to_have_count(0)
        page.select_option("[name=type]", "activity")
        expect(events).to_have_count(1)


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desktop", "phone"])
def test_drawing_exports_loadable_settings(browser, url, device, tmp_path):
    mask = [[0.05, 0.7], [0.2, 0.7], [0.2, 0.95], [0.05, 0.95]]
    with open_page(browser, url, **device) as page:
        page.locator(".edit").first.click()
        overlay = page.locator("#editor .areas")
        for kind, corners in (("zone", TRIANGLE), ("mask", mask)):
            page.click(f".add-{kind}")
            box = overlay.bounding_box()
            for x, y in [*corners, corners[0]]:
                press = page.touchscreen.tap if device else page.mouse.click
                press(box["x"] + x * box["width"], box["y"] + y * box["height"])
        name = page.locator(".shapes input").first
        name.fill("a/b")
        expect(page.locator("#editor .problem")).to_contain_text("cannot be a name")
        name.fill(NAME)
        expect(page.locator("textarea")).to_have_value(re.compile(re.escape(NAME)))
        toml = page.input_value("textarea")

        expect(page.locator(".event").first).to_be_visible()
        overflows = "element => element.scrollWidth > element.clientWidth"
        assert not any(
            page.locator(selector).evaluate(overflows) for selector in ("html", "#editor")
        )

    file = tmp_path / "cameras.toml"
    file.write_text(f"[cameras.press]\nsource = 0\n{toml}", encoding="utf-8")
    camera = load_settings(file).get_camera("press")
    assert np.allclose(camera.zones[NAME], TRIANGLE, atol=0.01)
    assert np.allclose(camera.masks["mask1"], mask, atol=0.01)


def test_hidden_page_disconnects(browser, url):
    hide = """hidden => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    with open_page(browser, url) as page:
        expect(page.locator("#link")).to_have_text("connected")
        for hidden in (True, False):
            page.evaluate(hide, hidden)
            wait_until(lambda: read_metric(url, "web_viewers") == (not hidden))  # noqa: B023


def test_token_is_entered_once_and_survives_restart(browser, monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    with run_dashboard({"before": draw_static_square}, web_token_env="TOKEN") as first:
        url = first.web_url
        with open_page(browser, url) as page:
            page.fill("[name=token]", "wrong")
            page.keyboard.press("Enter")
            expect(page.locator("#login .problem")).to_have_text("That is not the token.")
            page.fill("[name=token]", f" {TOKEN} ")
            page.keyboard.press("Enter")
            expect(page.locator(".camera h2")).to_have_text(["before"])
            assert (page.url, page.context.cookies()) == (url, [])

            first.stop()
            expect(page.locator("#link")).to_contain_text("lost")
            with run_dashboard(
                {"after": draw_moving_square}, web=urlsplit(url).netloc, web_token_env="TOKEN"
            ):
                expect(page.locator(".camera h2")).to_have_text(["after"])
                expect(page.locator(".event .type", has_text="rhythm")).to_be_visible()


def test_cross_origin_page_reads_nothing(browser, url, tmp_path):
    read_script = """async ([url, imageUrl]) => {
        const attempt = (target, handler) => new Promise((resolve) => {
            target[handler] = () => resolve(true);
            target.onerror = () => resolve(false);
        });
        return Promise.all([
            fetch(`${url}api/events`).then(() => true, () => false),
            attempt(new WebSocket(`${url.replace("http", "ws")}api/live`), "onopen"),
            attempt(Object.assign(new Image(), { src: imageUrl }), "onload"),
        ]);
    }"""
    with open_page(browser, url) as page:
        event = page.request.get(f"{url}api/events?camera=yard").json()["events"][0]
        targets = [url, f"{url}api/events/{event['id']}/thumbnail"]
        assert page.evaluate(read_script, targets) == [True] * 3

    (tmp_path / "index.html").write_text(f"<iframe src='{url}'></iframe>")
    files = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as other_server:
        start_thread(other_server.serve_forever)
        with browser.new_page() as page:
            page.goto(f"http://127.0.0.1:{other_server.server_port}/")
            assert page.evaluate(read_script, targets) == [False] * 3
            assert page.frames[1].locator("#cameras").count() == 0
        other_server.shutdown()


def test_repeated_hour_names_its_zone_and_zooms_correctly(browser, tmp_path):
    summer_time_end_s = 1_761_440_400  # 2025-10-26 01:00 UTC
    with open_history_node(tmp_path) as node:
        feed = MessageFeeder(node, "yard", origin_s=summer_time_end_s)
        for start_s in (-5400, -1800, 1800, 5400):
            feed.send_event(start_s, start_s + 5)
    with (
        run_dashboard(
            {"press": draw_static_square}, cameras={"press": {}}, store=tmp_path
        ) as pipeline,
        open_page(browser, pipeline.web_url, timezone_id="Europe/Berlin", locale="en-GB") as page,
    ):
        page.select_option("[name=span]", "between")
        page.fill("[name=since]", "2025-10-26T01:00")
        page.fill("[name=until]", "2025-10-26T04:00")
        expected = ["3:30$", "2:30 CET$", "2:30 CEST$", "1:30$"]
        expect(page.locator(".event .when")).to_have_text([re.compile(text) for text in expected])
        page.locator(".bars [title^='1 event'][title$='2:30 CET']").click()
        expect(page.locator(".event .when")).to_have_text([re.compile("2:30 CET$")])
