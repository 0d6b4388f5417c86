"""Every use of Ray: the connection, the launcher of workers, and the executor of `summarize`.

Ray is imported only by `import_ray`. A node here is Ray's term for a machine, not a pipeline node.
"""

import logging
import os
import socket
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from functools import cache
from typing import Any

from flowprofile.nodes.core.addresses import parse_address
from flowprofile.nodes.core.errors import ClusterError
from flowprofile.stream.errors import FlowprofileError, require_extra
from flowprofile.stream.redaction import redact_credentials

from .protocol import ConnectionInfo, PipelineFactory

CONNECT_TIMEOUT_S = 5.0
MAX_JOB_RETRIES = 10  # for a job whose worker dies
MAX_ERROR_LENGTH = 300  # characters


@cache
def import_ray() -> Any:
    """Return the `ray` module, with defaults in the environment, or raise `MissingExtraError`."""
    require_extra("--cluster", "cluster", "ray", load=False)
    # Ray would treat SIGTERM as a crash, and print a stack trace.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    # A job on a machine that has lost power is retried only after gRPC's keepalive timeout, which
    # defaults to 7 minutes. A much shorter one fails: a gRPC server disconnects on frequent pings.
    os.environ.setdefault("RAY_grpc_client_keepalive_time_ms", "65000")
    os.environ.setdefault("RAY_grpc_client_keepalive_timeout_ms", "20000")
    import ray

    return ray


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Join the cluster at HOST:PORT. The block's exit, or a kill, ends its actors and tasks."""
    ray = import_ray()
    if ray.is_initialized():  # the caller's own program is a Ray job
        yield
        return
    _check_reachable(address)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError:
        raise ClusterError(
            f"the cluster at {address} needs its token: set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN"
        ) from None
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise ClusterError(
            f"cannot join the cluster at {address} from this machine, which must be one of its "
            f"nodes: {_describe_error(error)}"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def get_node_address() -> str:
    """Return this machine's IP address in the cluster."""
    return import_ray().util.get_node_ip_address()


class CameraGroup:
    """The Ray actor of one worker. After restarting it, Ray calls `run` again."""

    def run(self, connection: ConnectionInfo, create_pipeline: PipelineFactory) -> None:
        from .worker import run_worker  # loads the graph, which a `RayExecutor` job does not need

        node_id = import_ray().get_runtime_context().get_node_id()
        run_worker(connection, create_pipeline, node_id=node_id, node_address=get_node_address())


class RayLauncher:
    """A `Launcher` that runs each worker as a Ray actor on the cluster at `address`.

    Ray takes a minute to detect a machine that has lost power or its network, and places actors
    there meanwhile. A probe, which is a task pinned to that machine, lets the caller exclude it.
    """

    def __init__(self, address: str, create_pipeline: PipelineFactory) -> None:
        self._address = address
        self._create_pipeline = create_pipeline
        self._ray = import_ray()
        self._actor_class = self._ray.remote(CameraGroup)
        self._probe_task = self._ray.remote(num_cpus=0)(lambda: None)
        self._probes: dict[str, Any] = {}  # each pending probe's object reference, by node id

    @contextmanager
    def connect(self) -> Iterator[str]:
        with connect_to_cluster(self._address):
            yield get_node_address()

    def launch_worker(
        self,
        connection: ConnectionInfo,
        *,
        cpus: float,
        gpus: float,
        excluded_node_ids: Collection[str],
    ) -> _ActorHandle:
        excluded = ",".join(excluded_node_ids)
        actor = self._actor_class.options(
            num_cpus=cpus,
            num_gpus=gpus,
            max_restarts=-1,  # unlimited
            max_task_retries=-1,
            scheduling_strategy="SPREAD",
            label_selector={"ray.io/node-id": f"!in({excluded})"} if excluded else None,
        ).remote()
        return _ActorHandle(actor, actor.run.remote(connection, self._create_pipeline))

    @property
    def suspect_node_ids(self) -> set[str]:
        return set(self._probes)

    def probe_node(self, node_id: str) -> None:
        if node_id not in self._probes:
            strategies = self._ray.util.scheduling_strategies
            affinity = strategies.NodeAffinitySchedulingStrategy(node_id, soft=False)
            self._probes[node_id] = self._probe_task.options(scheduling_strategy=affinity).remote()

    def poll_probes(self) -> set[str]:
        """Remove the finished probes, and return the node ids of those that succeeded."""
        responded_ids = set()
        for node_id, probe in list(self._probes.items()):
            if _is_finished(probe):
                del self._probes[node_id]
                if not _get_task_error(probe):
                    responded_ids.add(node_id)
        return responded_ids


class _ActorHandle:
    """The `WorkerHandle` of an actor. `task` is the object reference of its `run` call."""

    def __init__(self, actor: Any, task: Any) -> None:
        self._actor, self._task = actor, task

    def terminate(self) -> None:
        ray = import_ray()
        ray.cancel(self._task)  # otherwise Ray warns that it will retry the call
        ray.kill(self._actor)

    def poll_failure(self) -> str | None:
        return _get_task_error(self._task) if _is_finished(self._task) else None


class RayExecutor(Executor):
    """Runs each job as a Ray task with one core and `gpus`. Use inside `connect_to_cluster`.

    Attributes:
        slot_count: how many jobs the cluster could run concurrently when this was created.
    """

    def __init__(self, *, gpus: float) -> None:
        ray = import_ray()
        self._task = ray.remote(max_retries=MAX_JOB_RETRIES, num_cpus=1, num_gpus=gpus)(_run_job)
        resources = ray.cluster_resources()
        self.slot_count = int(resources.get("CPU", 0))
        if gpus:
            self.slot_count = min(self.slot_count, int(resources.get("GPU", 0) / gpus))

    def submit[Result](self, function: Callable[..., Result], /, *arguments: Any) -> Future[Result]:  # type: ignore[override]
        """A job's `OSError` is raised unchanged, and any other failure as a `ClusterError`."""
        future: Future[Result] = Future()

        def copy_outcome(ray_future: Future[Result]) -> None:
            if (error := ray_future.exception()) is None:
                future.set_result(ray_future.result())
            elif isinstance(cause := getattr(error, "cause", None), OSError):
                future.set_exception(cause)
            else:
                future.set_exception(ClusterError(_describe_error(error)))

        self._task.remote(function, *arguments).future().add_done_callback(copy_outcome)
        return future


def _run_job[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    return function(*arguments)


def _is_finished(task: Any) -> bool:
    return bool(import_ray().wait([task], timeout=0)[0])


def _get_task_error(task: Any) -> str | None:
    """Return why the finished `task` failed, or None if it succeeded."""
    ray = import_ray()
    try:
        ray.get(task)
    except ray.exceptions.RayError as error:
        return _describe_error(error)
    return None


def _describe_error(error: BaseException) -> str:
    """Return the cause of `error` as one line, without the traceback that Ray adds."""
    cause = getattr(error, "cause", None) or error
    if isinstance(cause, FlowprofileError):
        return str(cause)
    if "No module named 'flowprofile" in str(error):
        return "a worker lacks flowprofile: install it on each, in the environment that runs Ray"
    text = " ".join(str(cause).split())[:MAX_ERROR_LENGTH]
    return redact_credentials(f"{type(cause).__name__}: {text}")


def _check_reachable(address: str) -> None:
    """Raise `ClusterError` unless `address` is a HOST:PORT that accepts a TCP connection.

    `ray.init` would retry for minutes, and starts a new cluster for some addresses.
    """
    try:
        head = parse_address(address)
    except ValueError:
        raise ClusterError(
            f"cluster is the HOST:PORT of a Ray head, such as head:6379, "
            f"not {redact_credentials(address)!r}"
        ) from None
    try:
        socket.create_connection(head, CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ClusterError(f"no Ray head answers at {address}: {cause}") from None
