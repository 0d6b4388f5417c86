"""Parsers and validators for single values: names, polygons, durations and secrets."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from flowprofile.nodes.core.errors import SettingsError
from flowprofile.stream.errors import InputError
from flowprofile.stream.redaction import redact_credentials
from flowprofile.stream.timing import parse_seconds

from .schema import error_context

Points = tuple[tuple[float, float], ...]  # (x, y) as fractions of the frame's width and height

MAX_NAME_BYTES = 100
NAME_SUFFIX_BYTES = 8  # reserved for the "-2" that makes a name unique
# Path and topic separators, characters that Windows forbids in file names, and MQTT wildcards.
FORBIDDEN_NAME_CHARACTERS = '/\\:*?"<>|#+'
MAX_POLYGON_COUNT = 64  # zones, or masks, for each camera
MAX_POINT_COUNT = 1000  # for each polygon
DURATION_UNITS = ("", "s", "m", "min", "h")

_FORBIDDEN_PATTERN = re.compile(f"[{re.escape(FORBIDDEN_NAME_CHARACTERS)}]")


def sanitize_name(text: str, *, reserved_bytes: int = 0) -> str:
    """Convert `text` to a name that is valid as a topic level and as a directory name.

    Args:
        reserved_bytes: how much of `MAX_NAME_BYTES` to leave for a suffix.
    """
    printable = "".join(character if character.isprintable() else "-" for character in text[:1000])
    encoded = _FORBIDDEN_PATTERN.sub("-", printable).encode()[: MAX_NAME_BYTES - reserved_bytes]
    return encoded.decode(errors="ignore").strip(". ") or "camera"


def check_name(name: str) -> str:
    """Return `name`, or raise `InputError` if `sanitize_name` would change it."""
    if not isinstance(name, str) or sanitize_name(name) != name:
        raise InputError(
            f"{redact_credentials(str(name))[:60]!r} cannot be a name: it needs 1 to "
            f"{MAX_NAME_BYTES} bytes of printable text, with none of {FORBIDDEN_NAME_CHARACTERS} "
            "and no dot or space at either end"
        )
    return name


def make_unique_names(texts: Iterable[str]) -> list[str]:
    """Sanitize `texts`, and append -2, -3 and so on to names that are equal ignoring case."""
    names = [sanitize_name(text, reserved_bytes=NAME_SUFFIX_BYTES) for text in texts]
    used_keys = {name.casefold() for name in names}
    counts: dict[str, int] = {}
    for index, name in enumerate(names):
        key = name.casefold()
        counts[key] = counts.get(key, 0) + 1
        if counts[key] > 1:
            while f"{key}-{counts[key]}" in used_keys:
                counts[key] += 1
            names[index] = f"{name}-{counts[key]}"
            used_keys.add(names[index].casefold())
    return names


def check_case_insensitive_uniqueness(names: Iterable[str], kind: str) -> None:
    """Reject two names of a `kind` ("camera", "zone" or "mask") that differ only in case."""
    names_by_key: dict[str, str] = {}
    for name in names:
        if (first_name := names_by_key.setdefault(name.casefold(), name)) != name:
            raise SettingsError(f"{kind}s {first_name!r} and {name!r} differ only in case")


def parse_polygons(table: Mapping[str, Any], kind: str) -> dict[str, Points]:
    """Validate a table of polygons by name. `kind` is "zone" or "mask", for error messages."""
    if len(table) > MAX_POLYGON_COUNT:
        raise SettingsError(f"a camera has at most {MAX_POLYGON_COUNT} {kind}s, not {len(table)}")
    polygons = {}
    for name, points in table.items():
        with error_context(kind):
            check_name(name)
        with error_context(f"{kind} {name!r}"):
            polygons[name] = _parse_polygon(points)
    check_case_insensitive_uniqueness(polygons, kind)
    return polygons


def check_zones(
    zones: Mapping[str, Points], masks: Mapping[str, Points], rhythm_zone: str | None
) -> None:
    """Reject a `rhythm_zone` that is not in `zones`, and `masks` that cover a whole zone."""
    if rhythm_zone and rhythm_zone not in zones:
        known = ", ".join(map(repr, zones)) or "it has none"
        raise SettingsError(f"rhythm_zone {rhythm_zone!r:.60} is not one of its zones ({known})")
    if masks:
        from flowprofile.stream.activity.polygons import rasterize_polygons  # loads OpenCV

        unmasked = ~rasterize_polygons(masks.values())
        if not unmasked.any():
            raise SettingsError("the masks cover all of the frame")
        for name, polygon in zones.items():
            if not (rasterize_polygons([polygon]) & unmasked).any():
                raise SettingsError(f"the masks cover all of zone {name!r}")


def parse_positive_seconds(value: float | str, name: str) -> float:
    """Convert 90, "90s", "1.5min" or "2h" to seconds. `name` is the setting, for the error."""
    if not (seconds := parse_seconds(str(value), DURATION_UNITS)):
        raise SettingsError(f'{name} is a time above 0, such as 30, "30s" or "5min"')
    return seconds


def read_password(variable: str | None, file: str | None, *, key: str = "password") -> str | None:
    """Read a secret from the environment `variable` or from `file`, if either is given.

    They are the values of the settings `{key}_env` and `{key}_file`. Errors omit both values,
    since a user may have put the secret itself there.
    """
    if variable:
        if not (password := os.environ.get(variable)):
            raise SettingsError(f"the variable that {key}_env names is not set")
        return password
    if file:
        try:
            return Path(file).read_text(encoding="utf-8-sig").rstrip("\n")
        except OSError as error:
            raise SettingsError(f"{key}_file: {error.strerror}") from None
        except UnicodeError:
            raise SettingsError(f"{key}_file is not UTF-8 text; save it as UTF-8") from None
    return None


def _parse_polygon(value: Any) -> Points:
    try:
        if not 3 <= len(value) <= MAX_POINT_COUNT or any(isinstance(item, str) for item in value):
            raise ValueError
        points = tuple((float(x), float(y)) for x, y in value)
    except TypeError, ValueError, OverflowError:
        raise SettingsError(
            f"a polygon is a list of 3 to {MAX_POINT_COUNT} points, "
            "such as [[0, 0], [0.5, 0], [0.5, 1]]"
        ) from None
    for x, y in points:
        if not (0 <= x <= 1 and 0 <= y <= 1):
            raise SettingsError(
                f"[{x:g}, {y:g}] is outside the frame: coordinates are fractions of its width and "
                "height, from 0 to 1, not pixels"
            )
    origin, *vertices = (complex(*point) for point in points)
    axis = max((vertex - origin for vertex in vertices), key=abs)
    cross_products = (((vertex - origin) * axis.conjugate()).imag for vertex in vertices)
    if all(abs(product) < 1e-9 for product in cross_products):
        raise SettingsError(f"the polygon has zero area: all {len(points)} points are collinear")
    return points
