"""Frames and pipeline runs for the tests of event detection."""

import numpy as np
import pytest

from flowprofile.nodes import Pipeline, Settings
from flowprofile.stream import Frame

from .pipelines import CollectorNode

LEFT_ZONE = [[0, 0], [0.49, 0], [0.49, 1], [0, 1]]
RIGHT_ZONE = [[0.51, 0], [1, 0], [1, 1], [0.51, 1]]


def create_frames(images, fps):
    return [Frame(image, index / fps, index=index) for index, image in enumerate(images)]


def get_received_indices(burst_frames, count):
    """Return 60% of `count` indices. Frames are lost in bursts of about `burst_frames`."""
    rng = np.random.default_rng(burst_frames)
    if burst_frames == 1:
        return np.flatnonzero(rng.random(count) > 0.4)
    lengths = burst_frames * rng.uniform(0.5, 1.5, (count, 2)) * [1.5, 1]
    return np.flatnonzero(np.repeat([True, False] * count, lengths.ravel().astype(int))[:count])


def assert_intervals(events, expected_intervals, tolerance_s=0.7):
    """Compare the (start_s, end_s) of each `Event` with `expected_intervals`."""
    actual = [(event.start.time_s, event.end.time_s) for event in events]
    assert actual == [pytest.approx(interval, abs=tolerance_s) for interval in expected_intervals]


def run_pipeline(frames, **settings) -> CollectorNode:
    """Push `frames` through a pipeline, and return the node that collected its messages."""
    collector = CollectorNode()
    with Pipeline(Settings(**settings), nodes=[collector]) as pipeline:
        for frame in frames:
            pipeline.push(frame)
    return collector


def get_events(collector: CollectorNode, event_type, state="end"):
    """Return the headers of the matching `event` messages."""
    headers = (message.header for message in collector.get_messages("event"))
    return [
        header for header in headers if (header["type"], header["state"]) == (event_type, state)
    ]


def get_intervals(collector, event_type):
    """Return the approximate (start_s, end_s) of each completed event."""
    events = get_events(collector, event_type)
    return [pytest.approx((event["start_s"], event["end_s"]), abs=0.5) for event in events]
