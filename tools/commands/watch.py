"""`flowprofile watch`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flowprofile.nodes.config.settings import DEFAULT_PUBLISH_ADDRESS, DEFAULTS, Settings
from flowprofile.stream.errors import InputError
from flowprofile.tools.console import options
from flowprofile.tools.console.process import exit_on_sigterm


def watch(
    address: Annotated[str, Argument(help="Where a run publishes.")] = DEFAULT_PUBLISH_ADDRESS,
    topic: Annotated[
        list[str] | None,
        Option(metavar="PREFIX", help="Only these messages, such as fpi/ or mkr/door/."),
    ] = None,
    out: options.Out = None,
    out_max_gb: options.OutMaxGb = None,
    jsonl: options.Jsonl = False,
    key: Annotated[
        Path | None, Option(metavar="FILE", help="This subscriber's NAME.key_secret.")
    ] = None,
    latest: Annotated[
        bool, Option("--latest", help="When behind, skip to the newest of each topic.")
    ] = False,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", min=0, help="Fail after this long with no message.")
    ] = None,
) -> None:
    """Follow a run, and print or save what it publishes.

    It waits for a run that has not started, and ends when all that run's cameras have.
    """
    if out_max_gb is not None and not out:
        raise InputError("--out-max-gb does nothing without --out")
    exit_on_sigterm()
    from flowprofile.nodes import Subscriber
    from flowprofile.tools.watcher import Watcher

    max_gb = DEFAULTS["out_max_gb"] if out_max_gb is None else out_max_gb
    settings = Settings(out=out, out_max_gb=max_gb)
    watcher = Watcher(settings, topics=topic or [], jsonl=jsonl)
    topics = watcher.subscriptions
    with Subscriber(address, topic=topics, key=key, latest=latest, timeout_s=timeout) as messages:
        watcher.handle_messages(messages)
