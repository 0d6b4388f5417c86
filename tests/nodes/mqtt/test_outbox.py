from flowprofile.nodes.mqtt import outbox
from flowprofile.nodes.mqtt.outbox import Outbox


def test_outbox_keeps_pulses_and_newest_unexpired_events(monkeypatch):
    queue = Outbox()
    for index in range(10_000):
        queue.set_switch("motion", b"OFF" if index % 2 else b"ON")
        queue.set_retained("level", b"%d" % index)
        queue.add_transient("event", b"%d" % index)
    assert len(queue) == 3 + outbox.MAX_TRANSIENT_COUNT
    assert [queue.pop_message().payload for _ in range(4)] == [b"ON", b"OFF", b"9999", b"9744"]
    monkeypatch.setattr(outbox, "MAX_TRANSIENT_AGE_S", 0)
    assert queue.pop_message() is None
    assert queue.dropped_count == 9999
