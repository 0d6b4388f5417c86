import time
from types import SimpleNamespace

from flowprofile.nodes.runtime import message_queue
from flowprofile.nodes.runtime.bus import Bus
from flowprofile.nodes.runtime.message_queue import MAX_LIVE_MESSAGES, MessageQueue
from support.pipelines import make_ended_status, make_message, start_thread
from support.waiting import wait_until


def test_full_queue_drops_the_oldest_live_messages_but_no_critical_one():
    queue = MessageQueue(capacity=1, max_wait_s=100)
    event, live = make_message("event", live=True), []
    queue.put([event], wait=True)
    for last in range(MAX_LIVE_MESSAGES + 10):
        live.append(make_message(last=last, live=True))
        queue.put(live[-1:], wait=True)
    assert queue.take() == [event, *live[10:]]
    assert (queue.dropped_count, queue.dropped_frames["door"]) == (10, 0)  # none had a frame


def test_expired_live_message_is_dropped(monkeypatch):
    queue = MessageQueue(capacity=9, max_wait_s=0.01)
    lossless, critical = make_message(), make_ended_status()
    critical.live = True
    queue.put([make_message(live=True), lossless, critical], wait=True)
    later_s = time.monotonic() + 0.02
    monkeypatch.setattr(message_queue, "time", SimpleNamespace(monotonic=lambda: later_s))
    assert queue.take() == [lossless, critical]


def test_lossless_producer_blocks_on_a_full_queue():
    queue = MessageQueue(capacity=2, max_wait_s=1)
    messages = [make_message(last=last) for last in range(9)]
    sender = start_thread(lambda: [queue.put([message], wait=True) for message in messages])
    taken = []
    for _ in range(3):
        wait_until(lambda: len(queue) >= 3)
        assert sender.is_alive()
        taken += queue.take()
    sender.join()
    assert taken == messages


def test_callback_is_ordered_with_the_messages():
    queue = MessageQueue(capacity=9, max_wait_s=100)
    before, after = [make_message(live=True), make_message()], [make_message(live=True)]
    queue.put(before, wait=False)
    queue.put_callback(print)
    queue.put(after, wait=False)
    assert [queue.take() for _ in range(4)] == [before, print, after, []]


def test_bus_matches_prefixes_and_the_empty_prefix_excludes_private_kinds():
    bus, queues = Bus(), {}
    for topic in ("", "fpi/cam1/", "_decoded/"):
        queues[topic] = MessageQueue(capacity=9, max_wait_s=1)
        bus.subscribe(queues[topic], (topic,))
    camera_1, camera_10, private = (
        make_message("fpi", "cam1"),
        make_message("fpi", "cam10"),
        make_message("_decoded"),
    )
    bus.send([camera_1, camera_10, private])
    assert [queue.take() for queue in queues.values()] == [
        [camera_1, camera_10],
        [camera_1],
        [private],
    ]


def test_sender_neither_receives_its_own_message_nor_blocks_on_a_lower_rank():
    bus, first, second = (
        Bus(),
        MessageQueue(capacity=0, max_wait_s=1),
        MessageQueue(capacity=0, max_wait_s=1),
    )
    bus.subscribe(first, ("",))
    bus.subscribe(second, ("",))
    bus.send([make_message()], sender=second)
    assert (len(first), len(second)) == (1, 0)


def test_superseded_status_is_not_counted_as_lost():
    queue = MessageQueue(capacity=9, max_wait_s=-1)
    status = make_message("status", last=5, live=True, state="online")
    queue.put([status, make_message(live=True)], wait=True)
    assert (queue.take(), queue.dropped_messages) == ([], {"door": 1})
