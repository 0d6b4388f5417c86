"""Progress bars on standard error. They are disabled unless it is a terminal."""

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)


def create_progress_bar() -> Progress:
    """A Rich `Progress` that does not redirect standard output or parse names as markup."""
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        redirect_stdout=False,
        transient=True,
        disable=not console.is_terminal,
    )
