"""Crash injection: fills DIRECTORY/N with a history whose writer was killed at its Nth I/O call.

It forks, so run it as a separate process.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

from flowprofile.nodes.history.records import Span, StoredEvent
from flowprofile.nodes.history.store import Store

IO_FUNCTION_NAMES = {
    "connect",
    "execute",
    "executescript",
    "open",
    "write",
    "fsync",
    "unlink",
    "rmdir",
}
EVENT_COUNT = 2


def create_jpeg_data(event_id):
    return event_id.encode() * 50_000


def write_history(directory):
    """Each event is over half of the size limit, so retention deletes the previous one."""
    store = Store(directory)
    store.set_limits(None, 650_000)
    store.lock_camera("door")
    for index in range(EVENT_COUNT):
        event = StoredEvent(f"e{index}", "door", "all", "activity", 10.0 * index)
        store.save([event], [], [Span("door", event.start_s, event.start_s + 4, 1)], {"door": 1})
        event = event._replace(end_s=event.start_s + 5, reason="stopped")
        store.save([event], [(event, create_jpeg_data(event.id))])
        (directory / f"finished-{event.id}").mkdir()
        store.write_pending_images()
        store.retention.delete_expired()
    store.close()


def kill_at_step(step):
    steps = itertools.count()

    def profile_hook(frame, event, function):
        is_io_call = event == "c_call" and function.__name__ in IO_FUNCTION_NAMES
        # The lock files hold no data, so a kill among their calls adds no case.
        if is_io_call and "filelock" not in frame.f_code.co_filename and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(profile_hook)


if __name__ == "__main__":
    for step in itertools.count():
        if not (child := os.fork()):
            kill_at_step(step)
            write_history(Path(sys.argv[1], str(step)))
            os._exit(0)
        if not os.WIFSIGNALED(status := os.waitpid(child, 0)[1]):
            sys.exit(os.waitstatus_to_exitcode(status))
