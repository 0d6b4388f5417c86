"""A camera's end never overtakes its frames, however its messages are batched."""

import time

from flowprofile.nodes import Pipeline, Settings
from flowprofile.nodes.capture.sequencer import FrameSequencer
from flowprofile.nodes.core.message import STATE
from flowprofile.nodes.runtime.message_queue import MessageQueue
from support.pipelines import CollectorNode, assert_messages_equal

LAST_BATCH_INDEX = 96
PREEMPTION_S = 0.2


def collect_flow(clip):
    collector = CollectorNode()
    with Pipeline(Settings(cameras={"a": clip}), nodes=[collector]):
        pass
    return collector.get_messages("flow")


def test_a_batch_that_starts_with_a_state_gives_the_same_flow(square_clip, monkeypatch):
    """A decoder in another process sends all that it has queued as one batch."""
    expected = collect_flow(square_clip)
    add, flush, put = FrameSequencer.add_frame, FrameSequencer.flush, MessageQueue.put
    is_deferred = False

    def add_and_defer(sequencer, frame):
        nonlocal is_deferred
        if frame.index == LAST_BATCH_INDEX:
            flush(sequencer)
            is_deferred = True
            sequencer.report_state("online")
        add(sequencer, frame)

    def flush_unless_deferred(sequencer):
        states = [message.header.get("report", {}).get("state") for message in sequencer._pending]
        if not is_deferred or "ended" in states:
            flush(sequencer)

    def put_and_sleep(queue, messages, *, wait):
        put(queue, messages, wait=wait)
        if messages[0].kind == STATE:
            time.sleep(PREEMPTION_S)

    monkeypatch.setattr(FrameSequencer, "add_frame", add_and_defer)
    monkeypatch.setattr(FrameSequencer, "flush", flush_unless_deferred)
    monkeypatch.setattr(MessageQueue, "put", put_and_sleep)
    assert_messages_equal(collect_flow(square_clip), expected)
