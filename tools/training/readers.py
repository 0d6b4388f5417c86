"""Reads labels: CSV tables, class directories, Weizmann, UCF101 splits and label lists."""

import csv
import io
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np

from flowprofile.stream.errors import InputError, require_extra
from flowprofile.stream.learn.cross_validation import Fold
from flowprofile.stream.paths import path_exists
from flowprofile.tools.summaries.inputs import InputScan

from .clip_set import ClipEntry, ClipSet, fold_name, format_list, normalize_name

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 50_000_000
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
TABLE_FILE_NAME = "labels.csv"
COLUMN_ALIASES = {  # in order of preference
    "path": ("path", "filepath", "videopath", "file", "filename", "video", "clip"),
    "label": ("label", "class", "action", "category"),
    "group": ("group", "groups", "groupid", "subject", "person"),
}
DELIMITERS = ",;\t|"
MAX_HEADER_SEARCH_ROWS = 50
SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
WEIZMANN_FPS = 25

TableRow = tuple[int, list[str]]  # (line number, cells)


def read_clip_set(path: Path, temporary_directory: Path) -> ClipSet:
    """Read a table, a directory with a table, the Weizmann set or a directory of classes.

    The Weizmann masks are converted to video files in `temporary_directory`.
    """
    if not path_exists(path):
        raise InputError(f"{path}: no such directory or table")
    if not path.is_dir():
        return ClipSet(_read_table(path))
    if (table_path := path / TABLE_FILE_NAME).is_file():  # first, since only it has the groups
        log.info("Reading labels and groups from %s", table_path)
        return ClipSet(_read_table(table_path))
    if path.resolve().name == "weizmann" and (path / "mask.mat").is_file():
        return ClipSet(_convert_weizmann(path.resolve().parent, temporary_directory))
    return ClipSet(_read_class_directories(path))


def read_ucf101_splits(video_directory: Path, split_directory: Path) -> tuple[ClipSet, list[Fold]]:
    """Return the clips of each trainlistNN.txt and testlistNN.txt, and one fold for each pair."""
    train_paths = sorted(split_directory.glob("trainlist*.txt"))
    if not train_paths:
        raise InputError(f"{split_directory} has no trainlist01.txt")
    splits = [
        (
            _read_ucf101_list(video_directory, path),
            _read_ucf101_list(video_directory, path.with_name(path.name.replace("train", "test"))),
        )
        for path in train_paths
    ]
    clips = ClipSet(entry for train, test in splits for entry in train + test)
    indices = {path.resolve(): index for index, path in enumerate(clips.paths)}

    def get_indices(entries: list[ClipEntry]) -> np.ndarray:
        return np.unique([indices[entry.path.resolve()] for entry in entries])

    folds = [Fold(get_indices(train), get_indices(test)) for train, test in splits]
    for path, fold in zip(train_paths, folds, strict=True):
        if len(overlap := np.intersect1d(fold.train, fold.test)):
            raise InputError(f"{clips.paths[overlap[0]]} is in both {path.name} and its test list")
    return clips, folds


def read_label_list(path: Path) -> tuple[str, ...]:
    """Read one label per line, a single line of delimited labels, or a JSON list."""
    text = read_text(path).strip()
    if text.startswith(("[", "{")):
        try:
            labels = msgspec.json.decode(text, type=list[str])
        except msgspec.MsgspecError:
            raise InputError(f"{path}: expected one label per line, or a JSON list") from None
    else:
        labels = lines if len(lines := text.splitlines()) > 1 else re.split("[,;\t]", text)
    return tuple(filter(None, map(normalize_name, labels)))


def read_text(path: Path) -> str:
    """Read a file in any of `ENCODINGS`, which are those that editors and spreadsheets write."""
    require_extra("reading labels", "classify", "charset_normalizer")
    from charset_normalizer import from_bytes

    if not (path_exists(path) and path.is_file()):
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_TEXT_BYTES // 10**6} MB for a list of labels"
        )
    match = from_bytes(path.read_bytes(), cp_isolation=ENCODINGS, threshold=1).best()
    if match is None or "\0" in str(match):
        raise InputError(f"{path} is not text: in a spreadsheet, save it as CSV UTF-8")
    return str(match)


def _read_class_directories(root: Path) -> list[ClipEntry]:
    inputs = InputScan([str(root)])
    if inputs.failures:
        raise InputError(inputs.failures[0].reason)
    entries = []
    for path in (Path(clip.source) for clip in inputs.clips):
        parts = path.relative_to(os.path.abspath(root)).parts  # noqa: PTH100 (keeps symlinks)
        if len(parts) < 2:
            raise InputError(
                f"{path} has no class: put each clip in a directory named after its class"
            )
        label = os.fsencode(parts[0]).decode(errors="replace")
        entries.append(ClipEntry(path, normalize_name(label)))
    if not entries:
        raise InputError(f"{root} has no directories of clips, and no {TABLE_FILE_NAME}")
    labels = {entry.label for entry in entries}
    if {label.lower() for label in labels} <= SPLIT_NAMES:
        raise InputError(
            f"{root} contains {' and '.join(sorted(labels))}, which are not classes: "
            "give the directory that has one subdirectory for each class"
        )
    if empty_names := [
        path.name
        for path in root.glob("[!._]*/")
        if path.is_dir() and normalize_name(path.name) not in labels
    ]:
        log.warning("No clips in %s", ", ".join(sorted(empty_names)))
    return entries


def _convert_weizmann(data_directory: Path, output_directory: Path) -> list[ClipEntry]:
    """Write the silhouettes as lossless clips. The group is the person."""
    from flowprofile.tools.datasets import load_weizmann_masks
    from flowprofile.tools.synthetic.writer import write_video

    entries = []
    for index, (name, masks) in enumerate(load_weizmann_masks(data_directory).items()):
        person, _, action = name.partition("_")
        # wave1 and wave2 are two actions, whereas run1 and run2 are two recordings of one.
        label = action if action.startswith("wave") else action.rstrip("12")
        path = output_directory / f"{index:03d}.mkv"
        write_video(path, masks, fps=WEIZMANN_FPS, codec="ffv1", pixel_format="gray")
        entries.append(ClipEntry(path, label, person))
    return entries


def _read_ucf101_list(video_directory: Path, path: Path) -> list[ClipEntry]:
    """Each line is CLASS/v_CLASS_gNN_cNN.avi, followed in a training list by a class number."""
    names = [re.sub(r"\s+\d+$", "", line.strip()) for line in read_text(path).splitlines()]
    names = [name.replace("\\", "/") for name in names if name]
    if not names:
        raise InputError(f"{path} is empty")
    if missing := [name for name in names if not path_exists(video_directory / name)]:
        raise InputError(
            f"{path} lists files that are not in {video_directory}: {format_list(missing)}"
        )
    return [
        ClipEntry(video_directory / name, name.partition("/")[0], re.sub(r"_c\d+\.\w+$", "", name))
        for name in names
    ]


def _read_table(path: Path) -> list[ClipEntry]:
    """Read a CSV file of path, label and optional group.

    Paths are relative to the file. Rows above the header and other columns are ignored.
    """
    text = read_text(path)
    try:
        columns, rows = _detect_table_layout(text, path)
    except csv.Error as error:
        raise InputError(f"{path} is not a table: {error}") from None
    if rows and text.count('"') % 2 and any("\n" in cell for cell in rows[-1][1]):
        raise InputError(f"{path}: a quotation mark is never closed, so the last rows are one cell")
    entries, missing = [], []
    for line_number, cells in rows:
        values = {
            name: cells[index] if index < len(cells) else "" for name, index in columns.items()
        }
        if not any(values.values()) or _find_columns(cells) == columns:  # or a repeated header
            continue
        label = normalize_name(values["label"])
        if not (values["path"] and label):
            column = "label" if values["path"] else "path"
            raise InputError(f"{path}, line {line_number}: no {column}")
        if clip_path := _find_clip(values["path"], path.parent):
            entries.append(ClipEntry(clip_path, label, _normalize_group(values.get("group", ""))))
        else:
            missing.append(f"{values['path']!r} (line {line_number})")
    if missing:
        raise InputError(
            f"{path}: cannot find {format_list(missing)}; paths are relative to the table"
        )
    if 0 < (ungrouped_count := sum(not entry.group for entry in entries)) < len(entries):
        log.warning("%d clips have no group, so each is held out by itself", ungrouped_count)
    return entries


def _detect_table_layout(text: str, path: Path) -> tuple[dict[str, int], list[TableRow]]:
    """Detect the delimiter and the header. Return the column indices and the data rows."""
    for delimiter in DELIMITERS:
        rows = _parse_rows(text, delimiter)
        for line_number, header in islice(rows, MAX_HEADER_SEARCH_ROWS):
            columns = _find_columns(header)
            if "path" not in columns or "label" not in columns:
                continue
            names = [*map(_normalize_heading, header)]
            for index in columns.values():
                if names.count(names[index]) > 1:
                    raise InputError(
                        f"{path}, line {line_number}: two columns are called {header[index]!r}"
                    )
            data_rows = list(rows)
            if overlong := [number for number, cells in data_rows if any(cells[len(header) :])]:
                raise InputError(
                    f"{path}, line {overlong[0]}: more cells than the header has; "
                    f"quote any text that contains {delimiter!r}"
                )
            return columns, data_rows
    for delimiter in DELIMITERS:  # without a header, the first cell must be an existing clip
        _, cells = next(_parse_rows(text, delimiter), (0, []))
        has_column_count = 2 <= len(cells) <= len(COLUMN_ALIASES)
        if has_column_count and cells[0] and _find_clip(cells[0], path.parent):
            columns = {name: index for index, name in enumerate(COLUMN_ALIASES)}
            return columns, list(_parse_rows(text, delimiter))
    raise InputError(f"{path} has no header row with the columns path, label and optionally group")


def _parse_rows(text: str, delimiter: str) -> Iterator[TableRow]:
    """Yield the rows that are neither blank nor a # comment."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and not (cells[0].startswith("#") and not any(cells[1:])):
            yield reader.line_num, cells


def _find_columns(cells: list[str]) -> dict[str, int]:
    """Return the index of each column of `COLUMN_ALIASES` that `cells` has a heading for."""
    headings = [*map(_normalize_heading, cells)]
    matches = {
        column: [headings.index(alias) for alias in aliases if alias in headings]
        for column, aliases in COLUMN_ALIASES.items()
    }
    return {column: indices[0] for column, indices in matches.items() if indices}


def _normalize_heading(heading: str) -> str:
    return re.sub(r"\(.*\)|[\W_]", "", fold_name(heading))


def _find_clip(cell: str, directory: Path) -> Path | None:
    """Try `cell` as written, then without Windows' quotes and backslashes, then in macOS's NFD."""
    normalized = normalize_name(cell).strip('"').replace("\\", "/")
    for name in (cell, normalized, unicodedata.normalize("NFD", normalized)):
        try:
            if path_exists(path := directory / Path(name).expanduser()):
                return path.absolute()
        except RuntimeError:  # ~NAME of an unknown user
            continue
    return None


def _normalize_group(cell: str) -> str:
    """A spreadsheet may write the number 7 as 07 or 7.00."""
    return re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", fold_name(normalize_name(cell)))
