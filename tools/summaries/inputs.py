"""Finds the clips in files and directories, and gives each a unique and stable output name."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, count
from pathlib import Path, PurePath, PurePosixPath

from msgspec.structs import replace

from flowprofile.stream.errors import InputError
from flowprofile.stream.video.image_directory import list_images
from flowprofile.stream.video.source import Source

from .images import is_summary
from .manifest import Clip, ClipFailure

VIDEO_SUFFIX = re.compile(
    r"\.(h?26[45]|3g[2p]|asf|avi|dav|divx|dv|f[4l]v|gif|hevc|ivf|m2ts|m[24]v|mjpe?g|mkv|mod|mov|mp4"
    r"|mpe?g|mts|mxf|nut|og[gv]|ps|qt|rm|rmvb|ts|vob|webm|wmv|y4m)"
)


class InputScan:
    """The clips under `locations`, each named by its relative path.

    Attributes:
        clips: in a deterministic order. Names can collide until `assign_unique_names`.
        failures: the paths that could not be read.
        skipped_suffixes: by suffix, the number of files that are not videos.
    """

    def __init__(self, locations: Sequence[str]) -> None:
        self.clips: list[Clip] = []
        self.failures: list[ClipFailure] = []
        self.skipped_suffixes: Counter[str] = Counter()
        roots = list(dict.fromkeys(map(_parse_location, locations)))
        paths = dict.fromkeys(path for root in roots for path in self._walk_tree(root, frozenset()))
        # A single tree's contents are mirrored. Any other input keeps its own name, and its
        # directory's if the inputs are in several directories.
        is_single_tree = len(roots) == 1 and roots[0] not in paths
        base = roots[0] if is_single_tree else os.path.commonpath([root.parent for root in roots])
        for path in paths:
            try:
                self.clips.append(_create_clip(path, path.relative_to(base)))
            except OSError as error:
                self._record_failure(path, error)

    def _walk_tree(self, path: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
        """Yield each clip at or below `path`. `ancestors` are the resolved directories above it."""
        if not path.is_dir():
            yield path
            return
        if (resolved := path.resolve()) in ancestors:  # a symlink cycle
            return
        try:
            with os.scandir(path) as listing:
                entries = sorted(
                    (entry.name, entry.is_dir()) for entry in listing if entry.name[0] != "."
                )
            clip_paths: list[Path] = []
            skipped_suffixes = []
            for name, is_directory in entries:
                suffix = os.path.splitext(name)[1].lower()  # noqa: PTH122
                if is_directory:
                    clip_paths += self._walk_tree(path / name, ancestors | {resolved})
                elif VIDEO_SUFFIX.fullmatch(suffix):
                    clip_paths.append(path / name)
                else:
                    skipped_suffixes.append(suffix or "with no suffix")
            if not clip_paths and _is_frame_directory(path, is_root=not ancestors):
                yield path
                return
        except OSError as error:
            self._record_failure(path, error)
            return
        self.skipped_suffixes.update(skipped_suffixes)
        yield from clip_paths

    def _record_failure(self, path: Path, error: OSError) -> None:
        self.failures.append(ClipFailure(str(path), f"{Source(path)}: {error.strerror}"))


def assign_unique_names(clips: Sequence[Clip], previous_clips: Collection[Clip]) -> list[Clip]:
    """Resolve name collisions: a.avi and a.mp4 keep their suffixes, and then get -2, -3 and so on.

    A clip among `previous_clips` keeps its name, also if its data set has moved.
    """
    previous_by_source = {_get_source_key(clip): clip for clip in previous_clips}
    previous_by_name = {_fold_name(clip.name): clip for clip in previous_clips}
    used_names = set(previous_by_name)
    name_counts = Counter(_fold_name(clip.name) for clip in clips)
    renamed_clips = []
    for clip in clips:
        full_name = str(PurePosixPath(clip.name).with_name(PurePath(clip.source).name))
        names = [clip.name, full_name] if name_counts[_fold_name(clip.name)] == 1 else [full_name]
        same_name_clips = filter(None, (previous_by_name.get(_fold_name(name)) for name in names))
        previous = previous_by_source.get(_get_source_key(clip)) or next(
            (candidate for candidate in same_name_clips if _is_moved(candidate, clip)), None
        )
        if previous:
            name = previous.name
            previous_by_name.pop(_fold_name(name), None)
        else:
            candidates = chain(names, (f"{full_name}-{number}" for number in count(2)))
            name = next(name for name in candidates if _fold_name(name) not in used_names)
        used_names.add(_fold_name(name))
        renamed_clips.append(replace(clip, name=name))
    return renamed_clips


def _parse_location(location: str) -> Path:
    source = Source(location)
    if source.kind not in ("file", "directory"):
        raise InputError(
            f"{source}: summarize reads files and directories; for this, use run --out"
        )
    return Path(os.path.abspath(source.get_addresses()[0]))  # noqa: PTH100  (symlinks keep their names)


def _is_frame_directory(directory: Path, *, is_root: bool) -> bool:
    """Whether it has numbered images that are not summaries: 2 or more, or 1 if it `is_root`."""
    numbered = [path for path in list_images(directory) if any(map(str.isdigit, path.stem))]
    return len(numbered) >= (1 if is_root else 2) and not is_summary(numbered[0])


def _create_clip(path: Path, relative_path: Path) -> Clip:
    is_directory = path.is_dir()
    stats = [file.stat() for file in (list_images(path) if is_directory else [path])]
    return Clip(
        source=str(path),
        name=(relative_path if is_directory else relative_path.with_suffix("")).as_posix(),
        size_bytes=sum(stat.st_size for stat in stats),
        modified_ns=max(stat.st_mtime_ns for stat in stats),
    )


def _get_source_key(clip: Clip) -> tuple[str, str]:
    """Return the source path and the directory of its output."""
    return clip.source, clip.name.rpartition("/")[0]


def _fold_name(name: str) -> str:
    """Names that are equal in this form are one file on macOS, Windows and FAT file systems."""
    return unicodedata.normalize("NFC", name).casefold()


def _is_moved(old: Clip, new: Clip) -> bool:
    return old.fingerprint == new.fingerprint and not os.path.lexists(old.source)
