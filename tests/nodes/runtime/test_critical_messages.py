"""A message that no later one supersedes is delivered, even to a slow or restarted node."""

from collections import Counter

import psutil
import pytest

from flowprofile.nodes import Pipeline, Settings
from flowprofile.stream import Frame
from support.models import generate_colored_square, write_model, write_visits
from support.pipelines import CollectorNode
from support.waiting import wait_until

pytestmark = [pytest.mark.onnxruntime, pytest.mark.slow]


class DroppingNode(CollectorNode):
    """Drops every message that is not critical."""

    max_wait_s = -1


@pytest.fixture
def options(tmp_path):
    clip, model = write_visits(tmp_path / "door.mp4", "red"), write_model(tmp_path / "m.onnx")
    return {"cameras": {"door": clip}, "classifier": model, "realtime": True, "loop": True}


def get_field_values(collector, kind, key):
    return [message.header[key] for message in collector.get_messages(kind)]


def test_overloaded_node_still_receives_the_final_label_activity_and_status(options):
    collector, slow = CollectorNode(), DroppingNode()
    with Pipeline(Settings(**options), nodes=[collector, slow]) as pipeline:
        wait_until(
            lambda: (
                "red" in get_field_values(collector, "label", "label")
                and collector.get_messages("event")
            )
        )
        pipeline.stop()
    assert set(get_field_values(slow, "label", "label")) == {None}
    assert get_field_values(slow, "activity", "zones") == [{"all": {"level": 0, "active": False}}]
    assert [
        (message.header["state"], message.header["reason"])
        for message in slow.get_messages("status")
    ] == [("offline", "shutdown")]


def run_with_restart(name, model):
    """Kill the process of node `name` during an event, and return all published messages."""
    collector = CollectorNode()
    settings = Settings(classifier=model, realtime=True, nodes={name: "process"})
    images = enumerate(generate_colored_square("red", 1_000_000))

    def push_and_check_label():
        index, image = next(images)
        pipeline.push(Frame(image, index / 25))
        return index > 50 and collector.get_messages("label") and collector.get_messages("event")

    with Pipeline(settings, nodes=[collector]) as pipeline:
        wait_until(push_and_check_label)
        (child,) = (
            child for child in psutil.Process().children() if name in " ".join(child.cmdline())
        )
        child.kill()
        wait_until(lambda: not child.is_running())  # the pipeline has reaped message
    return collector


def test_restarted_classifier_clears_its_label(options):
    collector = run_with_restart("classifier", options["classifier"])
    assert get_field_values(collector, "label", "reason").count("reloaded") == 1
    assert get_field_values(collector, "label", "label")[-1] is None


def test_restarted_events_node_ends_its_open_events(options):
    collector = run_with_restart("events", options["classifier"])
    assert set(Counter(get_field_values(collector, "event", "id")).values()) == {2}
    assert "offline" in [
        message.header.get("reason") for message in collector.get_messages("event")
    ]
