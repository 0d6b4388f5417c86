import signal
import threading

from flowprofile.nodes.core.concurrency import Backoff, ChangeNotifier, WakeupEvent
from support.pipelines import start_thread
from support.waiting import TIMEOUT_S, wait_until


def test_backoff_doubles_up_to_the_maximum_and_resets():
    backoff = Backoff(0.25, 1.5)
    assert [backoff.get_next_delay() for _ in range(5)] == [0.25, 0.5, 1.0, 1.5, 1.5]
    backoff.reset()
    assert backoff.get_next_delay() == 0.25


def test_backoff_clamps_to_changed_limits():
    backoff = Backoff(30, 900)
    assert backoff.get_next_delay() == 30
    backoff.initial_s, backoff.max_s = 0.25, 1.5
    assert backoff.get_next_delay() == 1.5


def test_wakeup_before_the_wait_is_not_lost():
    wakeup = WakeupEvent()
    wakeup.set()
    thread = start_thread(wakeup.wait)
    wait_until(lambda: not thread.is_alive())


def test_notifier_returns_false_on_timeout():
    assert not ChangeNotifier().wait_for(lambda: False, 0.001)
    assert ChangeNotifier().wait_for(lambda: True, 0)


def test_waiting_main_thread_handles_a_signal_that_another_thread_received():
    notifier, is_waiting, received = ChangeNotifier(), threading.Event(), []

    def handle_signal(number, frame):
        received.append(number)
        notifier.notify_all()

    def has_received():
        is_waiting.set()
        return received

    previous_handler = signal.signal(signal.SIGUSR1, handle_signal)
    try:
        start_thread(lambda: is_waiting.wait() and signal.raise_signal(signal.SIGUSR1))
        assert notifier.wait_for(has_received, TIMEOUT_S * 10)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
