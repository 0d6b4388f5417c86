"""A node in a child process that cannot outlive its parent. This module is its entry point."""

import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

from flowprofile.nodes.core.process import limit_malloc_arenas
from flowprofile.nodes.node import Node
from flowprofile.stream.errors import InputError

from .watchdog import start_parent_watchdog


class NodeProcess:
    """Serves a copy of `node` on `address`, an ipc socket in a directory private to this user.

    The child's stdin carries its pickled arguments and then stays open. Its end-of-file tells the
    child's watchdog that the parent has exited. `node.name` is in the command line only for `ps`.
    """

    def __init__(self, node: Node) -> None:
        if type(node).__module__ == "__main__":
            raise InputError(f"to run the {node.name} node in a process, import it from a module")
        try:
            pickled_node = pickle.dumps(node)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise InputError(f"the {node.name} node cannot move to a process: {error}") from None
        self._directory = tempfile.mkdtemp(prefix="flowprofile-")
        self.address = f"ipc://{self._directory}/node"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, node.name],
            stdin=subprocess.PIPE,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C reaches only the parent, which stops its children
        )
        assert self.process.stdin
        self._parent_pipe = self.process.stdin
        log_level = logging.getLogger("flowprofile").getEffectiveLevel()
        arguments = sys.path, log_level, self._directory, self.address, pickled_node
        with suppress(BrokenPipeError):  # the child has died, which `RemoteNode` detects
            pickle.dump(arguments, self._parent_pipe)
            self._parent_pipe.flush()

    def kill(self) -> None:
        """Send SIGKILL, reap the process, and remove the socket's directory."""
        self.process.kill()
        self.process.wait()
        with suppress(BrokenPipeError):
            self._parent_pipe.close()
        shutil.rmtree(self._directory, ignore_errors=True)


def _run_child() -> None:
    limit_malloc_arenas()
    # A service manager signals every process of the unit. Only the parent handles that.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    sys.path[:], log_level, directory, address, pickled_node = pickle.load(sys.stdin.buffer)
    start_parent_watchdog(sys.stdin.fileno(), lambda: shutil.rmtree(directory, ignore_errors=True))
    logging.basicConfig(format="%(message)s")
    logging.getLogger("flowprofile").setLevel(log_level)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    node = pickle.loads(pickled_node)
    from .rpc import serve  # loads slowly, so only after the watchdog has started

    serve(lambda: node, address)


if __name__ == "__main__":
    _run_child()
