"""The state that a camera keeps when its worker is lost."""

from flowprofile.nodes import Message
from flowprofile.nodes.workers.checkpoint import CameraCheckpoint
from support.pipelines import make_message


def make_door_message(kind, last, arrays=None, **fields):
    position = {"camera": "door", "segment": "s", "last": last, "time_s": last / 10, "wall_s": 9.0}
    return Message({"kind": kind, **position, **fields}, arrays, live=True)


def test_termination_ends_open_events_and_totals_continue():
    checkpoint, counts = (
        CameraCheckpoint("door"),
        {"dropped": 2, "reconnects": 1, "fps": 10.0, "warnings": []},
    )
    counts["size"] = [48, 64]
    zones = {"all": {"level": 0.5, "active": True}}
    for message in [
        make_door_message("event", 5, id="over", state="start", start_s=0.3),
        make_door_message("event", 10, id="open", state="start", start_s=0.8),
        make_door_message("event", 15, id="over", state="end"),
        make_door_message("activity", 20, zones=zones, rhythm=True, cycles=3.0),
        make_door_message("label", 24, label="walk", score=0.9),
        make_door_message("mkr", 32, cycles=3.5),
        make_door_message("status", 30, frames=29, **counts),
    ]:
        checkpoint.record_message(message)

    end, activity, label = (
        message.header for message in checkpoint.build_termination_messages("offline")
    )
    assert (end["id"], end["state"], end["reason"]) == ("open", "end", "offline")
    assert (end["start_s"], end["end_s"], end["final"]) == (0.8, 3.2, 32)
    assert (end["label"], end["score"]) == ("walk", 0.9)
    assert not activity["rhythm"] and not activity["zones"]["all"]["active"]
    assert (activity["cycles"], label["label"], label["reason"]) == (3.5, None, "offline")
    assert activity["reason"] == "offline"
    assert checkpoint.resume_point == (32, 3.2, 3.5)
    assert checkpoint.build_termination_messages("offline") == []
    checkpoint.record_message(make_door_message("status", 40, frames=8, **counts))
    assert [checkpoint.status_fields[key] for key in ("frames", "dropped", "reconnects")] == [
        37,
        4,
        2,
    ]


def test_dropped_messages_add_up_across_workers():
    fields = {"frames": 0, "dropped": 0, "reconnects": 0, "fps": 0, "warnings": []}
    checkpoint = CameraCheckpoint("door")
    for drop_count in (1, 3):
        checkpoint.record_message(
            make_message("status", dropped_messages={"cluster": drop_count}, **fields)
        )
    checkpoint.build_termination_messages("offline")
    checkpoint.record_message(
        make_message("status", dropped_messages={"cluster": 2, "fpi": 1}, **fields)
    )
    assert checkpoint.dropped_messages == {"cluster": 5, "fpi": 1}
