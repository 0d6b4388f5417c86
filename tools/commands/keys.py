"""`flowprofile keys`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument


def keys(
    directory: Annotated[Path, Argument(help="The directory of keys.")] = Path("keys"),
    clients: Annotated[
        list[str] | None, Argument(help="A name for each subscriber.", show_default="client")
    ] = None,
) -> None:
    """Make the CURVE keys for publishing beyond this machine.

    Run it again with new names to add subscribers. No key is ever replaced.
    """
    from flowprofile.nodes.transport.keys import make_keys

    files = make_keys(directory, clients or ["client"])
    print(
        f"Publish with:  flowprofile run ... --publish ADDRESS --keys {shlex.quote(str(directory))}"
    )
    for file in files:
        print(f"Move {file} to its subscriber, and run there:")
        print(f"    flowprofile watch ADDRESS --key {shlex.quote(file.name)}")
    print(f"To revoke a key, delete its file in {directory / 'allowed'} and restart the run.")
