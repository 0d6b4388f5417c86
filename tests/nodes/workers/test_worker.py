"""The batching of a worker's messages."""

import pytest

from flowprofile.nodes.transport.wire import unpack_message
from flowprofile.nodes.workers import worker
from support.pipelines import make_message


@pytest.mark.parametrize(("kind", "count"), [("event", 1), ("label", 1), ("flow", 32)])
def test_critical_message_or_half_full_queue_skips_batch_delay(kind, count, monkeypatch):
    monkeypatch.setattr(worker, "BATCH_DELAY_S", 3600)
    uplink = worker.Uplink()
    uplink.set_topics([f"{kind}/"])
    kinds = ["mkr", kind] * count
    uplink.put([make_message(name, reason="still") for name in kinds], wait=False)
    assert [unpack_message(part).kind for part in uplink.take_batch(3600)] == [kind] * count
