"""The live terminal display of `run`: one row for each camera, with a progress bar for a file."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.constrain import Constrain
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from .camera_stats import CameraStats
from .formatting import format_timestamp, replace_control_characters

MAX_ROW_COUNT = 12
BAR_WIDTH = 16
STATE_STYLES = {"online": "green", "offline": "red", "connecting": "yellow", "ended": "dim"}


@contextmanager
def show_status_display(camera_stats: Mapping[str, CameraStats]) -> Iterator[None]:
    """Log lines appear above the display, and it is cleared on exit."""
    console = Console(stderr=True)
    with Live(
        # Reserve 3 columns for an echoed ^C: if it wrapped, one row would not be cleared.
        get_renderable=lambda: Constrain(_build_table(dict(camera_stats)), console.width - 3),
        console=console,
        redirect_stdout=False,
        transient=True,
    ):
        yield


def _build_table(camera_stats: Mapping[str, CameraStats]) -> Table:
    table = Table.grid(padding=(0, 2))
    names = list(camera_stats)
    if len(names) > MAX_ROW_COUNT:
        names.sort(key=lambda name: _get_sort_key(camera_stats[name]))
    for name in names[:MAX_ROW_COUNT]:
        stats = camera_stats[name]
        state = Text(
            replace_control_characters(stats.format_status()),
            STATE_STYLES.get(stats.status["state"], ""),
        )
        table.add_row(Text(name, "bold"), *_build_progress_cells(stats), state)
    if hidden_names := names[MAX_ROW_COUNT:]:
        state_counts = Counter(camera_stats[name].status["state"] for name in hidden_names)
        totals = ", ".join(f"{count} {state}" for state, count in state_counts.items())
        table.add_row(f"{len(hidden_names)} more", "", "", totals)
    return table


def _build_progress_cells(stats: CameraStats) -> tuple[ProgressBar | str, str]:
    if stats.status.get("live", True):
        return "", format_timestamp(stats.time_s)
    duration_s = stats.status.get("duration_s")
    if not duration_s or stats.time_s > 1.05 * duration_s:  # unknown, misreported or looping
        return ProgressBar(None, width=BAR_WIDTH), format_timestamp(stats.time_s)
    fraction = 1 if stats.status["state"] == "ended" else min(1, stats.time_s / duration_s)
    text = f"{fraction:4.0%} of {format_timestamp(duration_s)}"
    return ProgressBar(1, fraction, width=BAR_WIDTH), text


def _get_sort_key(stats: CameraStats) -> tuple[bool, bool]:
    """Sorts offline cameras and those with warnings first, then online ones."""
    state = stats.status["state"]
    return state != "offline" and not stats.status.get("warnings"), state != "online"
