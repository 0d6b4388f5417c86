"""Text for standard output: messages as JSON or plain lines, timestamps and plurals."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flowprofile.nodes.core.message import Message
from flowprofile.nodes.transport.wire import encode_json


def format_json_line(message: Message, path: Path | None) -> bytes:
    """The header, with a summary's `profile` and the `path` of its image."""
    header = dict(message.header)
    if "profile" in message.arrays:
        header["profile"] = message.arrays["profile"]
    return add_json_path(encode_json(header) + b"\n", path)


def add_json_path(line: bytes, path: Path | None) -> bytes:
    """`line`, a JSON object, with `path` as its last field."""
    if path is None:
        return line
    text = os.fsencode(path).decode(errors="replace")
    return line.removesuffix(b"}\n") + b',"path":' + encode_json(text) + b"}\n"


def format_plain_line(message: Message, path: Path | None) -> bytes:
    header = message.header
    try:
        details = _format_details(header)
    except KeyError, TypeError, ValueError:  # a user's node can send this kind with other fields
        details = ""
    line = (
        f"{format_timestamp(header['time_s']):>9}  {message.camera}  {message.kind:<6}  {details}"
    )
    return replace_control_characters(f"{line}  {path or ''}".rstrip()).encode() + b"\n"


def format_timestamp(time_s: float) -> str:
    """1:02.5, or 1:01:02.5 past an hour."""
    minutes, seconds = divmod(round(time_s, 1), 60)
    hours, minutes = divmod(int(minutes), 60)
    return f"{hours}:{minutes:02}:{seconds:04.1f}" if hours else f"{minutes}:{seconds:04.1f}"


def replace_control_characters(text: str) -> str:
    """`text` with a question mark for each character that is not printable."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _format_details(header: Mapping[str, Any]) -> str:
    match header["kind"]:
        case "fpi":
            top = "still" if header["still"] else f"top {', '.join(map(str, header['top']))}"
            return f"frames {header['first']} to {header['last']}, {top}"
        case "mkr" if header["period_s"] is None:
            return f"no rhythm, {header['cycles']:.1f} cycles"
        case "mkr":
            return f"period {header['period_s']:.2f} s, {header['cycles']:.1f} cycles"
        case "label" if header["label"] is None:
            return f"none: {header['reason']}"
        case "label":
            return f"{header['label']}, score {header['score']:.2f}"
        case "event" if header["state"] == "start":
            return (
                f"{header['type']} in {header['zone']} since {format_timestamp(header['start_s'])}"
            )
        case "event":
            interval = (
                f"from {format_timestamp(header['start_s'])} to {format_timestamp(header['end_s'])}"
            )
            label = f": {header['label']}" if header.get("label") else ""
            return f"{header['type']} in {header['zone']} {interval}, {header['reason']}{label}"
        case "activity":
            zones = header["zones"].items()
            return ", ".join(f"{name} {zone['level']:.1%}" for name, zone in zones)
        case "flow":
            return f"energy {header['energy']:.4g}, {header['moving']:.1%} moving"
        case "status":
            return "; ".join([header["state"], *get_status_notes(header)])
    return ""


def get_status_notes(status: Mapping[str, Any]) -> list[str]:
    """The `reason` and `warnings` of a status header."""
    return [note for note in (status.get("reason"), *status.get("warnings", ())) if note]


def pluralize(count: int, noun: str) -> str:
    """`count` followed by `noun` in the matching number: 1 summary, 2 summaries."""
    return f"{count} {inflect_noun(count, noun)}"


def inflect_noun(count: int, noun: str) -> str:
    """The singular `noun` if `count` is 1, and otherwise its plural."""
    if count == 1:
        return noun
    return f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
