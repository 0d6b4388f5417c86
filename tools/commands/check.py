"""`flowprofile check`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from flowprofile.stream.errors import InputError

GROUPS = ("embedding", "rhythm", "events", "shift")


def check(
    data: Annotated[Path, Argument(help="The directory of data sets; see docs/methods.md.")],
    only: Annotated[
        str | None, Option(help=f"Run one group: {', '.join(GROUPS)}.", metavar="GROUP")
    ] = None,
) -> None:
    """Measure the methods on public data. Prints a Markdown table, and fails on a missed target."""
    if only is not None and only not in GROUPS:
        raise InputError(f"--only is one of {', '.join(GROUPS)}, not {only!r}")
    if not data.is_dir():
        raise InputError(f"{data} is not a directory")
    from flowprofile.tools.validation import (
        check_embedding,
        check_events,
        check_rhythm,
        check_shift,
    )

    runners = {
        "embedding": check_embedding.run_checks,
        "rhythm": check_rhythm.run_checks,
        "events": check_events.run_checks,
        "shift": check_shift.run_checks,
    }
    print("| check | found | wanted | |\n|---|---|---|---|")
    all_passed = True
    for group in [only] if only else GROUPS:
        for result in runners[group](data):
            status = "ok" if result.passed else "MISSED"
            print(f"| {result.name} | {result.actual} | {result.expected} | {status} |", flush=True)
            all_passed &= result.passed
    if not all_passed:
        raise Exit(1)
