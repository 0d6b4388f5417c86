"""Builds `Settings` from a TOML file with overrides, or from a list of sources."""

import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flowprofile.nodes.core.errors import SettingsError
from flowprofile.stream.redaction import redact_credentials
from flowprofile.stream.video.source import Source

from .schema import error_context
from .services import get_default_mqtt_name
from .settings import PASSWORD_KEYS, PATH_KEYS, Settings
from .validators import make_unique_names

BACKSLASH_HINT = "text with a backslash goes in 'single quotes'"
# The likely cause of a TOML syntax error, by a pattern that matches the offending line.
SYNTAX_HINTS = {
    r"[^\S \t]": "the line holds a non-breaking or other odd space",
    r"[“”‘’„]": "the line holds curly quotes; type straight ones",
    r'"[^"]*\\': BACKSLASH_HINT,
    r"=\s*\d+,\d": "a number is written as 2.5 or 1000, with no comma",
    r"=\s*(?!(true|false|[\d.]+)\s*(#|$))[^\s'\"{\[]": 'text goes in quotes, as in window = "2.5s"',
}


def load_settings(path: str | os.PathLike[str], **overrides: Any) -> Settings:
    """Read a TOML file. Paths in it are relative to the file.

    Each of `overrides` replaces that setting at the top level and in every camera's table.
    """
    Settings(**overrides)  # so that an invalid override is not reported as an error in the file
    directory = Path(path).absolute().parent
    overridden_keys = overrides.keys() | (PASSWORD_KEYS if PASSWORD_KEYS & overrides.keys() else ())

    def resolve_table(table: dict[str, Any]) -> dict[str, Any]:
        return {
            key: _resolve_path(key, table[key], directory)
            for key in table
            if key not in overridden_keys
        }

    with error_context(redact_credentials(os.fspath(path))):
        table = _read_toml(Path(path))
        cameras = table.get("cameras", {})
        if not isinstance(cameras, dict) or "source" in table or "source" in cameras:
            raise SettingsError("each camera is a table headed [cameras.NAME], with a source")
        for name, entry in cameras.items():
            cameras[name] = resolve_table(entry if isinstance(entry, dict) else {"source": entry})
        values = resolve_table(table) | overrides
        if values.get("mqtt"):
            values.setdefault("mqtt_name", get_default_mqtt_name(Path(path).stem))
        return Settings(**values)


def create_settings_for_sources(sources: Iterable[str], **options: Any) -> Settings:
    """Create settings with one camera for each of `sources`, named after the source."""
    sources = list(sources)
    names = make_unique_names(Source(source).name for source in sources)
    return Settings(cameras=dict(zip(names, sources, strict=True)), **options)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise SettingsError(error.strerror) from None
    except UnicodeError:
        raise SettingsError("it is not UTF-8 text; save it again as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        # The message omits the line, which may contain a password.
        line = text.split("\n")[error.lineno - 1]
        hints = (f"; {hint}" for pattern, hint in SYNTAX_HINTS.items() if re.search(pattern, line))
        raise SettingsError(f"{error}{next(hints, '')}") from None


def _resolve_path(key: str, value: Any, directory: Path) -> Any:
    """Resolve `value` against `directory` if the setting `key` is a path."""
    if key not in ("source", *PATH_KEYS) or not isinstance(value, str) or not value.strip():
        return value
    if key == "source" and ("://" in value or value.isdecimal()):
        return value
    if re.search(r"[\0-\x1f]", value):  # TOML parses the \t of "D:\temp" as a tab
        raise SettingsError(f"{key} holds a control character; {BACKSLASH_HINT}")
    return str(directory / os.path.expanduser(value))  # noqa: PTH111 (it never raises)
