"""A set of clips with class labels and cross-validation groups."""

import hashlib
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flowprofile.stream.errors import FlowprofileError, InputError
from flowprofile.stream.video.reader import probe

MAX_CLASS_COUNT = 1000
MAX_LISTED_ITEMS = 5  # in one error message
ZERO_WIDTH_CHARACTERS = "\ufeff\u200b"


class ClipEntry(NamedTuple):
    """A fold never splits the clips of one `group`. An empty `group` means none."""

    path: Path
    label: str
    group: str = ""


class ClipSet:
    """Validated training data.

    Attributes:
        entries, paths: each clip once, sorted, so that the input order has no effect.
        classes: the distinct labels, sorted. Labels that differ only in case are one class.
        labels: (clips,) indices into `classes`.
        groups: (clips,) group ids.
    """

    def __init__(self, entries: Iterable[ClipEntry]) -> None:
        self.entries = entries = sorted(_deduplicate_entries(list(entries)))
        self.paths = [entry.path for entry in entries]
        self.classes = sorted({entry.label for entry in entries})
        if not 2 <= len(self.classes) <= MAX_CLASS_COUNT:
            actual = f"{len(self.classes)}: {format_list(self.classes)}" if self.classes else "none"
            raise InputError(
                f"training needs 2 to {MAX_CLASS_COUNT} classes, and there are {actual}"
            )
        self.labels = np.searchsorted(self.classes, [entry.label for entry in entries])
        self.groups = _assign_group_ids(entries)

    def check_readable(self) -> None:
        """Raise one error for all unreadable clips. Call it before any long computation."""
        errors = []
        for path in self.paths:
            try:
                probe(path)
            except FlowprofileError as error:
                errors.append(str(error))
        if errors:
            raise InputError(format_list(errors))

    def check_splittable(self, fold_count: int | None = None) -> None:
        """Require `fold_count` groups in total, and two in each class, for cross-validation."""
        if fold_count and fold_count > (group_count := len(set(self.groups))):
            raise InputError(
                f"{fold_count} folds need as many clips or groups, and there are {group_count}"
            )
        label_group_pairs = set(zip(self.labels, self.groups, strict=True))
        group_counts = Counter(label for label, _ in label_group_pairs)
        if single_group_classes := [
            repr(self.classes[label]) for label, count in sorted(group_counts.items()) if count < 2
        ]:
            unit = "groups" if any(entry.group for entry in self.entries) else "different clips"
            raise InputError(
                f"a class needs two or more {unit}, to train on one and test on another; "
                f"there is only one of {format_list(single_group_classes)}"
            )


def format_list(items: Sequence[object]) -> str:
    """Join the first `MAX_LISTED_ITEMS` items, and count the rest."""
    suffix = f" and {len(items) - MAX_LISTED_ITEMS} more" if len(items) > MAX_LISTED_ITEMS else ""
    return ", ".join(map(str, items[:MAX_LISTED_ITEMS])) + suffix


def normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC, without zero-width characters and with whitespace collapsed."""
    visible = "".join(character for character in name if character not in ZERO_WIDTH_CHARACTERS)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def fold_name(name: str) -> str:
    """Return a comparison key that ignores case and character width: NFKC, then case folding."""
    return unicodedata.normalize("NFKC", name).casefold()


def _deduplicate_entries(entries: list[ClipEntry]) -> Iterable[ClipEntry]:
    """Return one entry per file, with each label in its most common spelling."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(entry.label for entry in entries).most_common():
        spellings.setdefault(fold_name(label), label)
    entries_by_path: dict[Path, ClipEntry] = {}
    for entry in entries:
        entry = entry._replace(label=spellings[fold_name(entry.label)])
        first = entries_by_path.setdefault(entry.path.resolve(), entry)
        if first.label != entry.label:
            raise InputError(f"{entry.path} is labelled both {first.label!r} and {entry.label!r}")
        if first.group != entry.group:
            raise InputError(f"{entry.path} is in both group {first.group!r} and {entry.group!r}")
    return entries_by_path.values()


def _assign_group_ids(entries: Sequence[ClipEntry]) -> np.ndarray:
    """Return (clips,) ids. A clip without a group gets its own id.

    Groups that contain identical files are merged by union-find, or a copy would leak from the
    training set into the test set. Only files of equal size are hashed.
    """
    from scipy.cluster.hierarchy import DisjointSet

    keys = [entry.group or entry.path for entry in entries]
    groups = DisjointSet(keys)
    files_by_size = defaultdict(list)
    for entry, key in zip(entries, keys, strict=True):
        if entry.path.is_file():
            files_by_size[entry.path.stat().st_size].append((entry.path, key))
    first_key_by_digest: dict[bytes, object] = {}
    for files in files_by_size.values():
        for path, key in files if len(files) > 1 else ():
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
            groups.merge(key, first_key_by_digest.setdefault(digest, key))
    group_ids: dict[object, int] = {}
    return np.array([group_ids.setdefault(groups[key], len(group_ids)) for key in keys])
