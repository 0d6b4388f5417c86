"""Flags that several commands share. None stands for "not given"."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from flowprofile.nodes.config import settings
from flowprofile.nodes.config.services import DEFAULT_WEB_ADDRESS

# What follows --web is its value only if it looks like an address. A number under 80 is a camera.
_WEB_VALUE = re.compile(r"[^/\\]*:[^/\\]*|[89]\d|\d{3,}|\d+(\.\d+){3}|localhost|off")


def format_help_with_default(text: str, setting: str) -> str:
    """A flag's help `text`, followed by the default of `setting`."""
    return f"{text}  [default: {settings.DEFAULTS[setting]}]"


def create_settings(**flags: Any) -> settings.Settings:
    """Validate the flags. One that is None takes its default."""
    return settings.Settings(**{name: value for name, value in flags.items() if value is not None})


def insert_default_web_address(arguments: list[str]) -> list[str]:
    """Give a bare `--web` its default, since Typer has no option whose value is optional."""
    return [
        f"--web={DEFAULT_WEB_ADDRESS}"
        if argument == "--web" and not _is_address(following)
        else argument
        for argument, following in zip(arguments, [*arguments[1:], ""], strict=True)
    ]


def _is_address(text: str) -> bool:
    return bool(_WEB_VALUE.fullmatch(text)) and text[0] != "-" and not os.path.lexists(text)


Window = Annotated[
    str | None,
    Option(
        metavar="SPAN",
        help=format_help_with_default("Frames in a summary, or seconds as 2.5s.", "window"),
    ),
]
Stride = Annotated[
    str | None,
    Option(
        metavar="SPAN",
        help=format_help_with_default("Frames or seconds between summaries.", "stride"),
    ),
]
Width = Annotated[
    int | None, Option(help=format_help_with_default("Analysis width; never enlarges.", "width"))
]
Method = Annotated[
    settings.Method | None, Option(help=format_help_with_default("How to pool.", "method"))
]
R = Annotated[int | None, Option("-r", help=format_help_with_default("Top frames in an FPI.", "r"))]
Flow = Annotated[
    settings.Preset | None, Option(help=format_help_with_default("Optical flow preset.", "flow"))
]
Device = Annotated[
    settings.DeviceChoice | None,
    Option(help=format_help_with_default("Where the kernels run.", "device")),
]
Out = Annotated[
    str | None, Option("-o", "--out", metavar="DIR", help="Save each summary here as a PNG.")
]
OutMaxGb = Annotated[
    float | None,
    Option(
        help=format_help_with_default(
            "Past this size, delete the oldest live images.", "out_max_gb"
        )
    ),
]
Jsonl = Annotated[bool, Option("--jsonl", help="Print every header as a line of JSON.")]
Jobs = Annotated[
    int | None, Option(min=1, max=1024, metavar="N", help="Cores to use.  [default: all]")
]
Cluster = Annotated[
    str | None, Option(metavar="ADDRESS", help="Spread the work over the Ray cluster at HOST:PORT.")
]
Keys = Annotated[Path | None, Option(metavar="DIR", help="A directory made by flowprofile keys.")]
Web = Annotated[
    str | None,
    Option(
        metavar="[HOST:PORT]", help=f"Serve the dashboard, on {DEFAULT_WEB_ADDRESS} by default."
    ),
]
WebTokenEnv = Annotated[
    str | None, Option(metavar="NAME", help="The variable that holds the dashboard's token.")
]
WebTokenFile = Annotated[str | None, Option(metavar="FILE", help="The file that holds that token.")]
