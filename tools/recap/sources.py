"""Opens the input of a recap: a history, or a video that is analyzed into a temporary history."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from flowprofile.nodes.config.settings import Settings
from flowprofile.nodes.config.validators import sanitize_name
from flowprofile.nodes.history.database import FILE_NAME
from flowprofile.nodes.history.reader import History
from flowprofile.nodes.history.records import Filter
from flowprofile.stream.errors import InputError
from flowprofile.stream.paths import path_exists
from flowprofile.stream.video.source import Source

from .report import RecapQuery
from .times import format_local_time, parse_time

NO_LIMIT = 1e6  # as `store_days` and `store_max_gb`
MAX_LISTED_NAMES = 8


def is_history(location: str) -> bool:
    """Return False for a video or a directory of image frames, and True for any other directory."""
    path = Path(location).expanduser()
    if path.name == FILE_NAME or path_exists(path / FILE_NAME):
        return True
    if path.is_dir():
        from flowprofile.stream.video.image_directory import list_images

        return not list_images(path)
    Source(location).validate()
    return False


@contextmanager
def open_history(
    location: str, *, since: str | None, until: str | None, camera: str | None, zone: str | None
) -> Iterator[RecapQuery]:
    """Open a history for the values of `--since`, `--until`, `--camera` and `--zone`."""
    now_s = time.time()
    since_s = None if since is None else parse_time(since, "--since", now_s)
    until_s = None if until is None else parse_time(until, "--until", now_s, after_s=since_s)
    if since_s is not None and until_s is not None and since_s >= until_s:
        raise InputError(
            f"--since ({format_local_time(since_s)}) must come before "
            f"--until ({format_local_time(until_s)})"
        )
    directory = Path(location).expanduser()
    directory = directory.parent if directory.name == FILE_NAME else directory
    with History.open(directory) as history:
        selected_cameras = _select_cameras(history.zones(), camera, zone)
        extents = _get_camera_extents(history, camera)
        cameras = [name for name in selected_cameras if name in extents]
        if not extents:
            raise InputError(f"{directory}: nothing has been recorded yet, or none of it is left")
        first_s, last_s = min(map(min, extents.values())), max(map(max, extents.values()))
        # A requested range extends to now, so that a camera that has failed shows as unobserved.
        latest_s = last_s if since_s is None and until_s is None else max(last_s, now_s)
        start_s = first_s if since_s is None else since_s
        end_s = latest_s if until_s is None else min(until_s, latest_s)
        if start_s > end_s:
            raise InputError(
                f"the history runs only from {format_local_time(first_s)} "
                f"to {format_local_time(last_s)}"
            )
        filter = Filter(camera, zone, since_s=since_s, until_s=until_s)
        title = camera or directory.resolve().name
        yield RecapQuery(title, history, filter, cameras, start_s, max(end_s, start_s + 1e-3))


@contextmanager
def analyze_video(location: str, settings: Settings) -> Iterator[RecapQuery]:
    """Run the pipeline on a recording, and yield a query on its temporary history."""
    from flowprofile.nodes import Pipeline
    from flowprofile.stream.video.reader import probe
    from flowprofile.tools.console.progress import create_progress_bar

    source = Source(location)
    if source.live:
        raise InputError(
            f"{source} is live: record it with run --store DIR, and recap that directory"
        )
    name, duration_s = sanitize_name(source.name), probe(source).duration_s
    with tempfile.TemporaryDirectory(prefix="flowprofile-") as directory:
        limits = {"store_days": NO_LIMIT, "store_max_gb": NO_LIMIT}
        pipeline = Pipeline(replace(settings, cameras={name: location}, store=directory, **limits))
        messages = pipeline.subscribe("activity/")
        with create_progress_bar() as progress, pipeline:
            task = progress.add_task(name, total=duration_s)
            for message in messages:
                progress.update(task, completed=message.header["time_s"])
        with History.open(directory) as history:
            first_s, last_s = history.extent() or (0.0, 0.0)
            last_s, title = max(last_s, first_s + 1e-3), Path(location).name
            yield RecapQuery(title, history, Filter(), [name], first_s, last_s, is_video=True)


def _get_camera_extents(history: History, camera: str | None) -> dict[str, list[float]]:
    """The first and last times of the spans and of the outages, for `camera` or for each one."""
    names = list(history.zones()) if camera is None else [camera]
    outages = {outage.camera: outage[1:] for outage in history.get_outage_extents()}
    extents = {name: [*(history.extent(name) or ()), *outages.get(name, ())] for name in names}
    return {name: times_s for name, times_s in extents.items() if times_s}


def _select_cameras(zones: dict[str, list[str]], camera: str | None, zone: str | None) -> list[str]:
    if camera is not None and camera not in zones:
        raise InputError(
            f"the history has no camera {camera!r:.60}; it has {_format_names([*zones])}"
        )
    cameras = list(zones) if camera is None else [camera]
    known_zones = sorted({name for camera_name in cameras for name in zones[camera_name]})
    if zone is not None and zone not in known_zones:
        raise InputError(
            f"no event is in a zone {zone!r:.60}; the zones are: {_format_names(known_zones)}"
        )
    return [name for name in cameras if zone is None or zone in zones[name]]


def _format_names(names: list[str]) -> str:
    suffix = " and more" if len(names) > MAX_LISTED_NAMES else ""
    return (", ".join(names[:MAX_LISTED_NAMES]) or "none") + suffix
