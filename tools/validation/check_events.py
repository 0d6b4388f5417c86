"""Checks of event detection on real footage, and on synthetic cameras with and without a walker."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from flowprofile.nodes import Pipeline, Settings
from flowprofile.tools.synthetic.camera import Effect, SyntheticCamera

from .metrics import CheckResult

Header = dict[str, Any]
Scenario = Callable[[SyntheticCamera], list[Effect]]

# (first, last) frame in which each visitor of one-by-one-person-detection.mp4 is in view;
# model-labelled.
VISITS = ((62, 198), (232, 445), (505, 698), (748, 865), (925, 1198), (1238, 1360))
VISIT_END_TOLERANCE_FRAMES = 20

SCENARIO_DURATION_S = 12
WALK_START_S = 3
WALK_END_S = 9
CAMERAS = (
    SyntheticCamera(),
    SyntheticCamera((240, 320), 10, noise=5, seed=1),
    SyntheticCamera((480, 640), 15, noise=2, seed=2),
)
EMPTY_SCENARIOS: dict[str, Scenario] = {
    "noise and keyframes": lambda camera: [],
    "light switches": lambda camera: [
        camera.create_light_change(3, 0.35),
        camera.create_light_change(7, 2.5, uniform=False),
    ],
    "a lamp that warms up": lambda camera: [
        camera.create_light_change(3, 2, ramp_s=4, uniform=False)
    ],
    "a switch to infrared": lambda camera: [camera.create_infrared_switch(4)],
    "an unmasked clock": lambda camera: [camera.create_clock_overlay()],
    "a shaking camera": lambda camera: [camera.create_shake(3, 6)],
    "a swaying camera": lambda camera: [camera.create_shake(3, 8, frequency_hz=0.5)],
}
WALKER_SCENARIOS: dict[str, Scenario] = {
    "a walker 24 pixels tall, at 6 pixels a second": lambda camera: [
        camera.create_walker(WALK_START_S, WALK_END_S, speed=6, height=24)
    ],
    "a walker seen by a shaking camera": lambda camera: [
        camera.create_walker(WALK_START_S, WALK_END_S),
        camera.create_shake(1, 3),
    ],
    "a walker who has switched on the light": lambda camera: [
        camera.create_walker(WALK_START_S, WALK_END_S),
        camera.create_light_change(0, 0.3),
        camera.create_light_change(2.5, 3),
    ],
}


def run_checks(data_directory: Path) -> Iterator[CheckResult]:
    yield from check_real_footage(data_directory)
    total = len(CAMERAS)
    for name, scenario in EMPTY_SCENARIOS.items():
        count = sum(len(run_scenario(camera, scenario)) for camera in CAMERAS)
        yield CheckResult(f"events from {name}, {total} cameras", str(count), "0", count == 0)
    for name, scenario in WALKER_SCENARIOS.items():
        count = sum(matches_walk(run_scenario(camera, scenario)) for camera in CAMERAS)
        actual = f"{count} of {total}"
        yield CheckResult(f"one event for {name}", actual, f"all {total}", count == total)


def check_real_footage(data_directory: Path) -> Iterator[CheckResult]:
    spans = _detect_frame_spans(data_directory / "cdnet" / "fall.mp4")
    actual = ", ".join(f"frames {first} to {final}" for first, final in spans) or "none"
    passed = len(spans) == 1 and 440 <= spans[0][0] <= 465 and 550 <= spans[0][1] <= 575
    yield CheckResult("events under a swaying tree (fall)", actual, "one, over 465 to 550", passed)

    spans = _detect_frame_spans(data_directory / "intel" / "one-by-one-person-detection.mp4")
    covered_count = sum(
        any(
            first <= visit_first and visit_last <= final < visit_last + VISIT_END_TOLERANCE_FRAMES
            for first, final in spans
        )
        for visit_first, visit_last in VISITS
    )
    yield CheckResult(
        "visits covered (one-by-one)",
        f"{covered_count}, in {len(spans)} events",
        f"{len(VISITS)}, in {len(VISITS)} events",
        covered_count == len(spans) == len(VISITS),
    )


def run_scenario(camera: SyntheticCamera, scenario: Scenario) -> list[Header]:
    """Encode `scenario` as H.264, and return the events that are detected in it."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "scenario.mp4"
        path.write_bytes(camera.encode(SCENARIO_DURATION_S, *scenario(camera)))
        return _detect_events(path)


def matches_walk(events: list[Header]) -> bool:
    """Return whether there is exactly one event, with both ends within 1 s of the walk's."""
    if len(events) != 1:
        return False
    return abs(events[0]["start_s"] - WALK_START_S) < 1 and abs(events[0]["end_s"] - WALK_END_S) < 1


def _detect_events(path: Path) -> list[Header]:
    """Return the `end` header of each event, with the default settings."""
    pipeline = Pipeline(Settings(cameras={"camera": path}))
    messages = pipeline.subscribe("event/")
    with pipeline:
        return [message.header for message in messages if message.header["state"] == "end"]


def _detect_frame_spans(path: Path) -> list[tuple[int, int]]:
    return [(event["first"], event["final"]) for event in _detect_events(path)]
