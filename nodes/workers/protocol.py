"""The messages between the coordinator and a worker, and the interface of a launcher.

A launcher carries only the `ConnectionInfo`. The worker then calls the coordinator over CURVE: each
`WorkerReport`, followed by its packed messages, gets a `CoordinatorCommand` as the reply. So the
launcher never has a source or a password.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import msgspec

from flowprofile.nodes.config.settings import CameraSettings, Settings
from flowprofile.nodes.config.validators import read_password
from flowprofile.nodes.transport.keys import ClientKey
from flowprofile.stream.video.source import Source

if TYPE_CHECKING:
    from flowprofile.nodes.graph import Graph
    from flowprofile.nodes.runtime.subscription import LocalSubscription

HEARTBEAT_INTERVAL_S = 0.25  # between the reports of a worker that has no messages


class ConnectionInfo(msgspec.Struct, frozen=True):
    """How a worker reaches the coordinator. `key` is generated for this run."""

    launch_id: str = msgspec.field(name="id")  # new each time that a group is launched
    address: str
    key: ClientKey

    def __repr__(self) -> str:
        return f"ConnectionInfo({self.launch_id!r})"  # Ray logs arguments, so omit the key


class ResumePoint(NamedTuple):
    """The newest values that a camera has published, from which a new worker continues."""

    last: int
    time_s: float
    cycles: float


class Assignment(msgspec.Struct):
    settings: dict[str, Any]  # keyword arguments for `Settings`
    passwords: dict[str, str]  # by the environment variable that `settings` names
    resume_points: dict[str, ResumePoint] = msgspec.field(name="progress")  # by camera


class WorkerReport(msgspec.Struct, kw_only=True):
    """A worker's heartbeat.

    Attributes:
        session: new each time that the worker's process starts.
        node_id, node_address: of the worker's machine.
        unreadable_sources: by camera, the error message for a file that the worker cannot read.
        is_dropping: live messages were recently dropped, because replies came too slowly.
        is_final: the worker's pipeline has ended, with `error` if it failed.
    """

    launch_id: str = msgspec.field(name="ticket")
    session: str
    node_id: str = msgspec.field(name="node")
    node_address: str = msgspec.field(name="worker")
    unreadable_sources: dict[str, str] = msgspec.field(default_factory=dict, name="unseen")
    is_dropping: bool = msgspec.field(default=False, name="behind")
    is_final: bool = msgspec.field(default=False, name="last")
    error: str | None = None


class CoordinatorCommand(msgspec.Struct, kw_only=True):
    """The reply to a report. None means unchanged."""

    assignment: Assignment | None = None
    topics: tuple[str, ...] | None = None
    stop: bool = False


class WorkerPipeline(Protocol):
    """What a worker uses of `Pipeline`, which imports this package and so passes its own class."""

    on_graph_built: Callable[[Graph], None] | None

    def __enter__(self) -> object: ...

    def __exit__(self, exception_type: object, /, *details: object) -> None: ...

    def add_subscription(self, subscription: LocalSubscription) -> None: ...

    def reload(self, settings: Settings) -> None: ...

    def wait(self, timeout_s: float | None = None) -> bool: ...

    def stop(self) -> None: ...


type PipelineFactory = Callable[[Settings], WorkerPipeline]  # must be picklable


class WorkerHandle(Protocol):
    """A launched worker. Its launcher restarts the process if that dies."""

    def terminate(self) -> None:
        """Kill the worker, or cancel its launch."""

    def poll_failure(self) -> str | None:
        """Return the cause if the launcher has given up on the worker."""


class Launcher(Protocol):
    """Starts workers on a set of machines, each known by a node id."""

    def connect(self) -> AbstractContextManager[str]:
        """Give the IP address at which workers reach this machine. Its exit ends all workers."""

    def launch_worker(
        self,
        connection: ConnectionInfo,
        *,
        cpus: float,
        gpus: float,
        excluded_node_ids: Collection[str],
    ) -> WorkerHandle:
        """Run `run_worker` as soon as a machine has those resources free. It does not block."""

    @property
    def suspect_node_ids(self) -> set[str]:
        """The machines with an unanswered probe."""

    def probe_node(self, node_id: str) -> None:
        """Make the machine suspect until it responds or the launcher declares it dead."""

    def poll_probes(self) -> set[str]:
        """Return the machines that have responded since the previous call."""


def create_assignment(
    settings: Settings, cameras: Iterable[CameraSettings], resume_points: dict[str, ResumePoint]
) -> Assignment:
    """Read the passwords and make the paths absolute here, so that a worker needs no set-up."""
    tables, passwords = {}, {}
    for camera in cameras:
        table = msgspec.structs.asdict(camera)
        table.update(password_env=None, password_file=None)
        source = Source(table["source"])
        if source.kind != "url":
            table["source"] = str(Path(source.get_addresses()[0]).absolute())
        if (password := read_password(camera.password_env, camera.password_file)) is not None:
            table["password_env"] = f"FLOWPROFILE_PASSWORD_{camera.name.encode().hex()}"
            passwords[table["password_env"]] = password
        tables[table.pop("name")] = table
    run_settings = {
        "device": "cuda" if settings.device == "cuda" else "cpu",
        "classifier": settings.classifier and str(Path(settings.classifier).absolute()),
        "publish_fields": settings.publish_fields,
    }
    return Assignment(run_settings | {"cameras": tables}, passwords, resume_points)
