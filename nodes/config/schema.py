"""Structs that convert and validate their fields, whether set from Python, a flag or a file."""

import difflib
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from numbers import Integral, Real
from typing import Any, Literal, get_origin

import msgspec
from msgspec import inspect
from msgspec.structs import force_setattr

from flowprofile.nodes.core.errors import SettingsError
from flowprofile.stream.errors import FlowprofileError
from flowprofile.stream.redaction import redact_credentials


class _ValidatingMeta(msgspec.StructMeta):
    """Rejects unknown keywords, and applies derived defaults, before `__init__` runs."""

    def __call__(cls, *arguments: Any, **values: Any) -> Any:
        check_keys(values, cls.__struct_fields__)
        return super().__call__(*arguments, **cls.derive_defaults(values) | values)  # type: ignore[attr-defined]


class ValidatedStruct(msgspec.Struct, frozen=True, kw_only=True, metaclass=_ValidatingMeta):
    """Converts each field to its annotated type, as "64" to 64. Its `repr` redacts credentials."""

    @classmethod
    def derive_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Return defaults that depend on the constructor's `values`, by field name."""
        return {}

    def __post_init__(self) -> None:
        for name, annotation in _get_field_types(type(self)).items():
            force_setattr(self, name, _convert_value(name, getattr(self, name), annotation))

    def __rich_repr__(self) -> list[tuple[str, Any]]:  # type: ignore[override]
        return [(name, _redact_value(getattr(self, name))) for name in self.__struct_fields__]

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.__rich_repr__())
        return f"{type(self).__name__}({fields})"


def check_keys(keys: Iterable[str], known_keys: Collection[str]) -> None:
    """Raise `SettingsError` for the first unknown key, and suggest the closest known one."""
    for key in keys:
        if key not in known_keys:
            redacted = redact_credentials(str(key))[:60]
            word = redacted.lower().replace("-", "_")
            # Prefer a key that contains the word, or is its plural.
            candidates = [name for name in known_keys if word in (*name.split("_"), name[:-1])]
            (closest,) = difflib.get_close_matches(word, candidates or known_keys, n=1, cutoff=0)
            raise SettingsError(f"unknown setting {redacted!r}; did you mean {closest!r}?")


@contextmanager
def error_context(prefix: str = "") -> Iterator[None]:
    """Re-raise any `FlowprofileError` as a `SettingsError` whose message starts with `prefix`."""
    try:
        yield
    except FlowprofileError as error:
        raise SettingsError(f"{prefix}: {error}" if prefix else str(error)) from None


@cache
def _get_field_types(struct: type[ValidatedStruct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(struct)}


def _convert_value(name: str, value: Any, annotation: Any) -> Any:
    if isinstance(value, str):
        value = value.lower() if get_origin(annotation) is Literal else value
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, Real) and not isinstance(value, bool):  # includes NumPy scalars
        value = int(value) if isinstance(value, Integral) else float(value)
    try:
        return msgspec.convert(value, annotation, strict=False)
    except msgspec.ValidationError:
        may_be_secret = "password" in name or isinstance(value, dict | list)
        actual = "" if may_be_secret else f", not {_redact_value(value)!r:.60}"
        expected = _describe_type(inspect.type_info(annotation))
        raise SettingsError(f"{name} must be {expected}{actual}") from None


def _describe_type(type_info: inspect.Type) -> str:
    match type_info:
        case inspect.Metadata(extra_json_schema={"description": description}):
            return str(description)
        case inspect.UnionType(types=members):
            return " or ".join(
                _describe_type(member)
                for member in members
                if not isinstance(member, inspect.NoneType)
            )
        case inspect.LiteralType(values=values):
            return f"one of {', '.join(map(str, values))}"
        case inspect.IntType(ge=low, le=high):
            return f"a whole number from {low} to {high}"
        case inspect.FloatType(gt=low, le=high):
            return f"a number above {low} and up to {high:,.0f}"
        case inspect.BoolType():
            return "true or false"
        case inspect.DictType():
            return "a table, by name"
    return "a non-empty string"


def _redact_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redact_value(item) for key, item in value.items()}
    return redact_credentials(value) if isinstance(value, str) else value
