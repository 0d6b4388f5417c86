"""Assigns cameras to groups, launches a worker for each, and replaces the workers that are lost."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from flowprofile.nodes.capture.sequencer import get_source_options
from flowprofile.nodes.config.settings import CameraSettings, Settings
from flowprofile.nodes.core.message import STATE, Message
from flowprofile.stream.frame import create_segment_id

from .checkpoint import CameraCheckpoint
from .protocol import ConnectionInfo, Launcher, WorkerHandle, WorkerReport

log = logging.getLogger(__name__)

HEARTBEAT_TIMEOUT_S = 6.0  # without a report, until a worker counts as lost
FAILURE_POLL_DELAY_S = 1.0  # without a report, until the launcher is asked about the worker
LAUNCH_TIMEOUT_S = 10.0  # without a first report, until the group's cameras show as waiting
RETRY_DELAY_S = 15.0  # after a group has failed


class Group:
    """The cameras of one worker, and the coordinator's state for that worker.

    Attributes:
        cameras: by name, those that have not ended.
        worker, launch_id: of the current launch. None and "" if there is none.
        resource_text: what the launch requested, such as "1 CPU".
        excluded_node_ids: the machines that the launch may not use.
        report: the newest from the current session, if there is one.
        past_sessions: the sessions of this launch that a restart has replaced.
        report_age_s: the time since `report`, or since the launch or its termination.
        has_assignment, topics: whether the session has the current settings, and what it sends.
    """

    def __init__(self, cameras: Iterable[CameraSettings]) -> None:
        self.cameras = {camera.name: camera for camera in cameras}
        self.worker: WorkerHandle | None = None
        self.launch_id = self.resource_text = ""
        self.excluded_node_ids: set[str] = set()
        self.report: WorkerReport | None = None
        self.past_sessions: set[str] = set()
        self.report_age_s = 0.0
        self.has_assignment = False
        self.topics: tuple[str, ...] | None = None

    def terminate_worker(self) -> None:
        if self.worker:
            self.worker.terminate()
        self.worker = self.report = None
        self.launch_id, self.report_age_s = "", 0.0
        self.past_sessions.clear()


class GroupScheduler:
    """Keeps each camera in a group with a worker, and reports the cameras' states through `send`.

    Args:
        checkpoints: by camera. One is added for each new camera.
    """

    def __init__(
        self,
        launcher: Launcher,
        connection: ConnectionInfo,
        checkpoints: dict[str, CameraCheckpoint],
        send: Callable[..., None],
    ) -> None:
        self.groups: list[Group] = []
        self._launcher, self._connection = launcher, connection
        self._checkpoints, self._send = checkpoints, send
        self._ended_sources: dict[str, list[Any]] = {}  # the source options of each ended camera
        self._logged_states: dict[str, tuple[str, str | None]] = {}  # (state, reason) by camera

    def configure(self, settings: Settings) -> None:
        """Keep the cameras of running groups there, and form new groups of the others.

        A camera that has ended restarts only if its source options have changed.
        """
        self._settings = settings
        unassigned = {
            camera.name: camera
            for camera in settings.sources
            if get_source_options(camera) != self._ended_sources.get(camera.name)
        }
        ended_names = self._ended_sources.keys() & (settings.cameras.keys() - unassigned.keys())
        self._ended_sources = {name: self._ended_sources[name] for name in ended_names}
        for group in self.groups:
            for name in group.cameras.keys() - unassigned.keys():
                self._send(*self._checkpoints[name].build_termination_messages("shutdown"))
            running = group.cameras if group.report else ()
            group.cameras = {name: unassigned.pop(name) for name in running if name in unassigned}
            group.has_assignment = False
            if not group.cameras:
                group.terminate_worker()  # first, so that the new groups can use its resources
        for cameras in _split_into_groups([*unassigned.values()], settings.group_size):
            for camera in cameras:
                self._checkpoints.setdefault(camera.name, CameraCheckpoint(camera.name))
            self.groups.append(group := Group(cameras))
            self._launch_worker(group)

    def check_heartbeats(self, elapsed_s: float) -> None:
        """Advance each group's timer by `elapsed_s`, and handle the timeouts. Call periodically."""
        recovered_ids = self._launcher.poll_probes()
        for group in list(self.groups):
            previous_age_s = group.report_age_s
            group.report_age_s += elapsed_s
            if not group.cameras:
                group.terminate_worker()
                self.groups.remove(group)
            elif not group.worker:
                if group.report_age_s > RETRY_DELAY_S:
                    self._launch_worker(group)
            elif not group.report and (
                # An excluded machine has recovered, or the launch may be on a newly suspect one.
                group.excluded_node_ids & recovered_ids
                or self._launcher.suspect_node_ids - group.excluded_node_ids
            ):
                self._launch_worker(group)
            elif group.report_age_s > FAILURE_POLL_DELAY_S and (
                failure := group.worker.poll_failure()
            ):
                self.fail_group(group, failure)
            elif group.report_age_s > HEARTBEAT_TIMEOUT_S and group.report:
                self._launcher.probe_node(group.report.node_id)
                self.handle_worker_loss(
                    group, f"worker {group.report.node_address} has gone silent"
                )
                self._launch_worker(group)
            elif group.report_age_s > LAUNCH_TIMEOUT_S >= previous_age_s:
                reason = f"waiting for a worker with {group.resource_text} free"
                for camera in list(group.cameras.values()):
                    self.send_state(group, camera, "offline", reason)

    def fail_group(self, group: Group, reason: str) -> None:
        """End the group's files. Its live cameras are relaunched after `RETRY_DELAY_S`."""
        self.handle_worker_loss(group, reason, is_failure=True)
        group.terminate_worker()

    def fail_camera(self, group: Group, name: str, reason: str) -> None:
        """Move one camera to a group of its own, which fails. The other cameras continue."""
        self.groups.append(failed_group := Group([group.cameras.pop(name)]))
        self.fail_group(failed_group, reason)

    def handle_worker_loss(self, group: Group, reason: str, *, is_failure: bool = False) -> None:
        """End the open events, and each partly read file, which would be counted twice."""
        for name, camera in list(group.cameras.items()):
            checkpoint = self._checkpoints[name]
            self._send(*checkpoint.build_termination_messages("offline"))
            is_restartable = camera.loop or checkpoint.position["last"] < 0
            will_retry = camera.live or (is_restartable and not is_failure)
            self.send_state(group, camera, "offline" if will_retry else "ended", reason)

    def send_state(
        self, group: Group, camera: CameraSettings, state: str, reason: str | None, **fields: Any
    ) -> None:
        """Send the camera's state to the status node, and log a change. "ended" ungroups it."""
        name = camera.name
        previous = self._logged_states.get(name, ("", None))
        self._logged_states[name] = state, reason
        if state == "ended":
            del group.cameras[name]
            self._ended_sources[name] = get_source_options(camera)
            if reason and any(running_group.cameras for running_group in self.groups):
                log.error("%s: %s", name, reason)  # the run raises its own error only at its end
        elif state == "offline" and previous != (state, reason):
            log.warning("%s is offline: %s", name, reason)
        elif state == "connecting" and previous[0] == "offline":
            self._logged_states[name] = previous
        elif state == "online" and previous[0] == "offline":
            log.info("%s is online", name)
        report = {"state": state, "reason": reason, **fields}
        header = {"kind": STATE, **self._checkpoints[name].position, "report": report}
        self._send(Message(header, live=camera.live))

    def _launch_worker(self, group: Group) -> None:
        """Replace the group's worker, on any machine that is not suspect."""
        if not (camera_count := len(group.cameras)):
            return
        group.terminate_worker()
        settings = self._settings
        cpus = _round_resource(settings.camera_cpus * camera_count)
        gpus = (
            _round_resource(settings.camera_gpus * camera_count) if settings.device == "cuda" else 0
        )
        group.resource_text = f"{cpus:g} CPU" + (f" and {gpus:g} GPU" if gpus else "")
        group.launch_id = create_segment_id()
        group.excluded_node_ids = set(self._launcher.suspect_node_ids)
        group.worker = self._launcher.launch_worker(
            msgspec.structs.replace(self._connection, launch_id=group.launch_id),
            cpus=cpus,
            gpus=gpus,
            excluded_node_ids=group.excluded_node_ids,
        )


def _split_into_groups(
    cameras: Sequence[CameraSettings], max_size: int
) -> Iterator[list[CameraSettings]]:
    """Files and live cameras never share a group, because a file uses all available CPU time."""
    for is_live in (True, False):
        matching = [camera for camera in cameras if camera.live == is_live]
        for start in range(0, len(matching), max_size):
            yield matching[start : start + max_size]


def _round_resource(amount: float) -> float:
    """A reservation is a fraction of one core or GPU, or else a whole number of them."""
    return round(amount, 4) if amount <= 1 else math.ceil(round(amount, 4))
