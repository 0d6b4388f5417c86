"""The `flowprofile` command as a user runs it."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

FLOWPROFILE = Path(sys.executable).with_name("flowprofile")
COMMAND_TIMEOUT_S = 240  # enough to compile the kernels on a busy machine


def run_flowprofile(*arguments, wrapper=(), **options):
    """Run to the end, and return the `CompletedProcess`. `wrapper` is a command prefix."""
    command = [*wrapper, FLOWPROFILE, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_S, **options
    )


def parse_headers(jsonl, kind):
    return [header for header in map(json.loads, jsonl.splitlines()) if header["kind"] == kind]


class BackgroundCommand:
    """A command in the background, whose output is collected line by line."""

    def __init__(self, *arguments, wrapper=(), **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*wrapper, FLOWPROFILE, *map(str, arguments)]
        self.process = subprocess.Popen(command, **pipes, **options)
        self.stdout_lines, self.stderr_lines, self._headers = [], [], []
        self._changed = threading.Condition()
        self._readers = [
            threading.Thread(target=self._read_lines, args=pair)
            for pair in [
                (self.process.stdout, self.stdout_lines),
                (self.process.stderr, self.stderr_lines),
            ]
        ]
        self._open_pipe_count = len(self._readers)
        for reader in self._readers:
            reader.start()

    def get_headers(self, kind, camera=None):
        self._headers += map(json.loads, self.stdout_lines[len(self._headers) :])
        return [
            header
            for header in self._headers
            if header["kind"] == kind and camera in (None, header["camera"])
        ]

    def wait_until(self, condition):
        with self._changed:
            self._changed.wait_for(
                lambda: condition() or not self._open_pipe_count, COMMAND_TIMEOUT_S
            )
            result = condition()
        assert result, "".join(self.stderr_lines)
        return result

    def wait_for_stderr(self, text):
        """The first line of standard error that contains `text`."""
        return self.wait_until(
            lambda: next((line for line in self.stderr_lines if text in line), None)
        )

    def wait_for_exit(self, signal=None):
        """Send `signal` if given, read all output, and return the exit code."""
        if signal:
            self.process.send_signal(signal)
        self.wait_until(lambda: not self._open_pipe_count)
        return self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()

    def _read_lines(self, pipe, lines):
        with pipe:
            for line in pipe:
                with self._changed:
                    lines.append(line)
                    self._changed.notify_all()
        with self._changed:
            self._open_pipe_count -= 1
            self._changed.notify_all()


def suspend_process(process):
    """Send SIGSTOP and wait until it takes effect: threads can run on after the signal."""
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
