"""Chromium, driven by Playwright."""

import shutil
from contextlib import contextmanager
from pathlib import Path

FETCHED_CHROMIUM = Path(__file__).resolve().parents[2] / "build/browser/chromium"
EXECUTABLE_NAMES = ("chromium", "chromium-browser", "google-chrome")
PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}


def find_chromium():
    """Return the browser on PATH, or the one from `make test`. None selects Playwright's own."""
    return next(filter(None, map(shutil.which, (*EXECUTABLE_NAMES, FETCHED_CHROMIUM))), None)


@contextmanager
def launch_chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # No name resolves, so the browser can reach nothing but this machine.
        flags = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=flags)
        try:
            yield browser
        finally:
            browser.close()
