"""`manifest.jsonl`: a line of options, then a line for each clip whose images are all saved."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

import msgspec
from filelock import lock_descriptor

from flowprofile.nodes.core.filesystem import check_writable_directory, write_atomic
from flowprofile.stream.errors import InputError
from flowprofile.stream.offline import SummaryOptions

from .images import is_summary

MANIFEST_FILE_NAME = "manifest.jsonl"
FORMAT_VERSION = 1


class Clip(msgspec.Struct, frozen=True):
    """A video or a directory of frames.

    Attributes:
        source: its absolute path.
        name: its output path, relative to the output directory and with no suffix.
    """

    source: str
    name: str
    size_bytes: int
    modified_ns: int

    @property
    def fingerprint(self) -> tuple[int, int]:
        """Changes when the clip is modified, but not when it is moved."""
        return self.size_bytes, self.modified_ns


class ImageRecord(msgspec.Struct, frozen=True):
    """A saved summary. `path` is relative to the output directory; the rest is as in `Summary`."""

    path: str
    first: int
    last: int
    time_s: float | None
    top: list[int]
    still: bool


class CompletedClip(Clip, frozen=True):
    images: list[ImageRecord]


class ClipFailure(msgspec.Struct, frozen=True):
    """An input with no summary. `reason` is one line that names it. The manifest omits it."""

    source: str
    reason: str


class _Header(msgspec.Struct):
    format: int
    settings: SummaryOptions


def read_manifest(path: Path) -> tuple[SummaryOptions, dict[str, CompletedClip]]:
    """Return the options, and the completed clips by name. A truncated last line is ignored."""
    lines = [line for line in path.read_bytes().splitlines(keepends=True) if line.strip()]
    clips = {}
    line_number = 1
    try:
        header = json.loads(lines[0])
        if header["format"] != FORMAT_VERSION:
            raise InputError(
                f"{path} has format {header['format']}; this version reads {FORMAT_VERSION}"
            )
        options = msgspec.convert(header, _Header).settings
        for line_number, line in enumerate(lines[1:], 2):  # noqa: B007 - the error message reads it
            if line.endswith(b"\n"):
                clip = msgspec.convert(json.loads(line), CompletedClip)
                clips[clip.name] = clip
    except InputError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path}, line {line_number}: not a manifest of summaries") from error
    return options, clips


class Manifest:
    """Locks an output directory, and appends each clip as it completes, so a killed run resumes."""

    def __init__(self, directory: Path, options: SummaryOptions) -> None:
        self.directory = directory
        self.options = options
        self.clips: dict[str, CompletedClip] = {}
        self._path = directory / MANIFEST_FILE_NAME

    def __enter__(self) -> Self:
        check_writable_directory(self.directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            stack.enter_context(_lock_directory(self.directory))
            if self._path.exists():
                self._load_clips()
            self._rewrite_file()
            stack.callback(self._rewrite_file)
            self._file = stack.enter_context(self._path.open("ab", buffering=0))
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def revalidate_clip(self, clip: Clip) -> bool:
        """Whether `clip` is unchanged and all of its images exist. If not, its entry is removed."""
        entry = self.clips.pop(clip.name, None)
        if entry is None or entry.fingerprint != clip.fingerprint:
            return False
        if not all(is_summary(self.directory / image.path, self.options) for image in entry.images):
            return False
        self.clips[clip.name] = msgspec.structs.replace(entry, source=clip.source)
        return True

    def add_clip(self, clip: CompletedClip) -> None:
        self.clips[clip.name] = clip
        self._file.write(_encode_line(clip))

    def _load_clips(self) -> None:
        old_options, clips = read_manifest(self._path)
        if old_options == self.options:
            self.clips = clips
        elif any(is_summary(path, old_options) for path in self.directory.rglob("*.png")):
            changes = _describe_changes(old_options, self.options)
            raise InputError(
                f"{self.directory} holds images made with {changes}: choose another -o"
            )

    def _rewrite_file(self) -> None:
        """Sort the clips by name, so that the file does not depend on the order of completion."""
        clips = (self.clips[name] for name in sorted(self.clips))
        records = [_Header(FORMAT_VERSION, self.options), *clips]
        write_atomic(self._path, b"".join(map(_encode_line, records)), replace=True)


def _describe_changes(old_options: SummaryOptions, new_options: SummaryOptions) -> str:
    old, new = msgspec.to_builtins(old_options), msgspec.to_builtins(new_options)
    changed_keys = (key for key in old if old[key] != new[key])
    return "; ".join(f"{key} {old[key] or 'off'}, not {new[key] or 'off'}" for key in changed_keys)


def _encode_line(record: msgspec.Struct) -> bytes:
    # Unlike msgspec, `json` can write a file name that is not valid Unicode.
    return json.dumps(msgspec.to_builtins(record)).encode() + b"\n"


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Lock the directory's own descriptor, which leaves no lock file among the images."""
    if sys.platform == "win32":  # a directory cannot be opened there
        yield
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            if not lock_descriptor(descriptor, blocking=False):
                raise InputError(f"another summarize is writing to {directory}")
        yield
    finally:
        os.close(descriptor)
