"""A real Ray cluster: each host has its own network, processes and mounts, and no route out.

All hosts are in one user namespace, so it needs no privileges.
"""

import json
import os
import re
import secrets
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from .command import BackgroundCommand
from .waiting import wait_until

BIN_DIRECTORY = Path(sys.executable).parent
HEAD_IP = "192.0.2.1"
HEAD_ADDRESS = f"{HEAD_IP}:6379"
UNSHARE_OPTIONS = ["--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
RAY_START_COMMAND = [
    BIN_DIRECTORY / "ray",
    "start",
    "--block",
    "--disable-usage-stats",
    "--include-log-monitor=false",
    "--object-store-memory=80000000",
    "--num-gpus=0",
]


def write_config(path, cameras, **settings):
    lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    lines += ["[cameras]", *(f'{name} = "{source}"' for name, source in cameras.items())]
    path.write_text("\n".join(lines))
    return path


def get_status(run, camera):
    return (run.get_headers("status", camera) or [{"state": None, "worker": None, "frames": 0}])[-1]


class Host:
    """Its first process is a shell. When that is killed, so is all that runs on the host."""

    def __init__(self, address, unshare_command, environment, log):
        self.address, self._log = address, log
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", *unshare_command, *UNSHARE_OPTIONS, "sh"],
                env=environment,
                text=True,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
        self.pid = self._process.pid
        self.run("ip link set lo up")

    @property
    def is_alive(self):
        return self._process.poll() is None

    def run(self, line):
        self._process.stdin.write(f"{line} >&2; echo $?\n")
        self._process.stdin.flush()
        assert self._process.stdout.readline() == "0\n", f"{line}: {self._log.read_text()}"

    def start_ray(self, *arguments):
        command = shlex.join(
            map(str, [*RAY_START_COMMAND, f"--node-ip-address={self.address}", *arguments])
        )
        self.run(f"({command} >&2 &)")

    def wait_for_ray(self):
        pattern = "Ray runtime started|Traceback"
        wait_until(lambda: re.search(pattern, self._log.read_text()), description=self._log)
        assert "Ray runtime started" in (log := self._log.read_text()), log

    def list_processes(self, title):
        matches = []
        for process in psutil.Process(self.pid).children(recursive=True):
            with suppress(psutil.Error):
                matches += [process] if " ".join(process.cmdline()).startswith(title) else []
        return matches

    def has_open_file(self, directory):
        with suppress(psutil.Error):
            files = [file for job in self.list_processes("ray::") for file in job.open_files()]
            return any(Path(file.path).is_relative_to(directory) for file in files)

    def kill(self):
        self._process.kill()
        self._process.communicate()


class Cluster:
    """A head that runs no job. Workers see `private_directory` as empty."""

    def __init__(self, *, private_directory):
        self.private_directory = private_directory
        # Ray's Unix sockets are in this directory, so its path must be short.
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")
        self.directory = Path(self._temporary_directory.name)
        inherited = {
            key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")
        }
        self.environment = inherited | {
            "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
            "HOME": str(self.directory),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_worker_niceness": "0",  # here the workers share their cores with other programs
        }
        self.hosts = []
        self.head = self._add_host(["unshare", "--user", "--map-root-user"])
        self.wrapper = ["nsenter", f"--target={self.head.pid}", "--user", "--net"]
        self.wrapper += ["--preserve-credentials"]
        self.head.run(
            "ip link add name lan type bridge && ip link set lan address 02:00:00:00:00:01"
        )
        self.head.run(f"ip address add {HEAD_IP}/24 dev lan && ip link set lan up")
        options = ["--num-cpus=0", "--include-dashboard=false", "--no-monitor"]
        self.head.start_ray("--head", f"--temp-dir={self.directory}", *options)

    @property
    def workers(self):
        return [host for host in self.hosts[1:] if host.is_alive]

    def start_command(self, *arguments, joins_cluster=True):
        """A flowprofile command on the head."""
        arguments += ("--cluster", HEAD_ADDRESS) if joins_cluster else ()
        return BackgroundCommand(*arguments, wrapper=self.wrapper, env=self.environment)

    def start_separate_groups(self, cameras, directory):
        """A run with `--jsonl` of live cameras, each a group of its own. Two fit on a worker."""
        live = {"realtime": True, "loop": True, "group_size": 1, "camera_cpus": 0.5}
        return self.start_command(
            "run", write_config(directory / "run.toml", cameras, **live), "--jsonl"
        )

    def start_python(self, *arguments):
        command = [*self.wrapper, sys.executable, *arguments]
        return subprocess.Popen(command, env=self.environment, text=True, stdout=subprocess.PIPE)

    def add_worker(self):
        """A host of one CPU. It joins asynchronously; see `wait_for_ray`."""
        self.head.wait_for_ray()
        host = self._add_host([*self.wrapper, "unshare"])
        link = f"to{host.pid}"
        peer = f"peer name eth0 netns {host.pid}"
        self.run_ip_command(f"link add name {link} master lan up type veth {peer}")
        host.run(f"ip address add {host.address}/24 dev eth0 && ip link set eth0 up")
        host.run(f"mount -t tmpfs none {shlex.quote(str(self.private_directory))}")
        (host_directory := self.directory / host.address).mkdir()  # hides the head's files
        host.run(f"mount --bind {host_directory} {self.directory}")
        host.start_ray(f"--address={HEAD_ADDRESS}", "--num-cpus=1")
        return host

    def cut_power(self, host):
        """Simulate a power failure: the host's peers get no FIN or RST."""
        self.run_ip_command(f"link set to{host.pid} down")
        host.kill()

    def run_ip_command(self, line):
        subprocess.run([*self.wrapper, "ip", *line.split()], check=True, env=self.environment)

    def close(self):
        for host in reversed(self.hosts):
            if host.is_alive:
                host.kill()
        self._temporary_directory.cleanup()

    def _add_host(self, unshare_command):
        number = len(self.hosts) + 1
        log = self.directory / f"host{number}.log"
        self.hosts.append(Host(f"192.0.2.{number}", unshare_command, self.environment, log))
        return self.hosts[-1]
