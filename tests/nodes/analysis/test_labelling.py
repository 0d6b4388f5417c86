"""Which label an event receives, and when the labelling node forwards it."""

import time
from functools import partial
from types import SimpleNamespace

import pytest

from flowprofile.nodes import Pipeline, Settings
from flowprofile.nodes.analysis import labelling
from flowprofile.nodes.analysis.labelling import LabellingNode, LabelVoter
from flowprofile.nodes.core.message import UNLABELLED
from flowprofile.stream.classify.onnx_model import OnnxModel
from support.models import write_model, write_visits
from support.pipelines import CollectorNode, make_message

INFERENCE_DELAY_S = 0.2  # per batch, so that the labels lag behind the events


class NodeDriver:
    """Feeds one camera's messages to a `LabellingNode`, and records its output in `sent`."""

    def __init__(self, *, live):
        self.node, self.live, self.sent = LabellingNode(), live, []
        self.node.attach_context(SimpleNamespace(send=self.sent.extend))

    def send_message(self, kind, time_s, **fields):
        self.node.process([make_message(kind, live=self.live, time_s=time_s, **fields)])

    def send_label(self, time_s, label, score=0.5):
        self.send_message("label", time_s, label=label, score=score)

    def send_event(self, start_s, end_s=None):
        fields = {"id": str(start_s), "start_s": start_s, "end_s": end_s}
        self.send_message(UNLABELLED, end_s or start_s, **fields)

    def get_end_labels(self):
        assert {message.kind for message in self.sent} <= {"event"}
        headers = (message.header for message in self.sent)
        return [(header["label"], header["score"]) for header in headers if header["end_s"]]


@pytest.mark.parametrize("history_size", [8, labelling.LABEL_HISTORY_SIZE])
def test_an_event_gets_the_label_with_the_largest_score_sum(monkeypatch, history_size):
    monkeypatch.setattr(labelling, "LabelVoter", partial(LabelVoter, history_size))
    driver = NodeDriver(live=True)
    driver.send_label(1, "before", 1.0)
    driver.send_label(10, "dog")
    driver.send_event(10)
    for time_s in range(11, 60):
        driver.send_label(time_s, "dog" if time_s < 25 else "unknown")
    for time_s in range(60, 69):
        driver.send_label(time_s, "cat" if time_s < 67 else "after", 1.0)
    driver.send_event(10, 66)
    driver.send_label(70, None, None)
    driver.send_event(70, 72)
    assert driver.get_end_labels() == [("dog", 0.5), (None, None)]


def test_a_files_event_end_waits_only_until_its_windows_are_labelled():
    driver = NodeDriver(live=False)
    driver.send_event(1)
    driver.send_event(1, 3)
    driver.send_event(5)
    for time_s in range(1, 5):
        driver.send_message("fpi", time_s, still=time_s > 2)
    driver.send_label(1, "cat", 0.6)
    assert len(driver.sent) == 1
    driver.send_label(2, "dog", 0.9)
    assert driver.get_end_labels() == [("dog", 0.9)]
    assert [message.header["id"] for message in driver.sent] == ["1", "1", "5"]


def test_a_stop_does_not_wait_for_the_model():
    driver = NodeDriver(live=False)
    driver.send_event(1, 3)
    driver.node.tick()
    assert not driver.sent
    driver.node.stopping = True
    driver.node.tick()
    assert driver.get_end_labels() == [(None, None)]


@pytest.mark.slow
@pytest.mark.onnxruntime
@pytest.mark.parametrize("placement", [{}, {"events": "process", "labelling": "process"}])
def test_a_slow_model_labels_every_event_of_a_file(tmp_path, monkeypatch, placement):
    run_model = OnnxModel.__call__

    def run_slowly(*arguments):
        time.sleep(INFERENCE_DELAY_S)
        return run_model(*arguments)

    monkeypatch.setattr(OnnxModel, "__call__", run_slowly)
    cameras = {"yard": write_visits(tmp_path / "a.mp4", "red", "blue")}
    model, collector = write_model(tmp_path / "m.onnx"), CollectorNode()
    with Pipeline(Settings(cameras=cameras, classifier=model, nodes=placement), nodes=[collector]):
        pass
    events = [
        event for event in collector.get_messages("event") if event.header["type"] == "activity"
    ]
    assert [event.header.get("label") for event in events] == [None, "red", None, "blue"]
    assert events[-1].arrays["image"].shape == (96, 128, 3)
