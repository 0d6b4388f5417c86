"""Reading labelled clips. These tests do not need PyTorch."""

import shutil

import pytest

from flowprofile.stream.errors import InputError
from flowprofile.tools.training.readers import read_clip_set, read_ucf101_splits

ROWS = [
    ("clips/a 1.mp4", "café", "7"),
    ("clips/é2.mp4", "café", "8"),
    ("clips/b1.mp4", "run, fast", "7"),
    ("clips/b2.mp4", "run, fast", "9"),
]


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def format_table(header="path,label,group", row_format='{},"{}",{}', newline="\n", rows=ROWS):
    return newline.join([*filter(None, [header]), *(row_format.format(*row) for row in rows), ""])


@pytest.fixture
def read_table(tmp_path):
    create_files(tmp_path, *(path for path, _, _ in ROWS))

    def read_table(content):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_clip_set(tmp_path / "t.csv", tmp_path)

    return read_table


TABLE_VARIANTS = {
    "plain": format_table(),
    "CSV UTF-8": format_table(newline="\r\n").encode("utf-8-sig"),
    "German CSV": format_table("Path;Label;Group;;", "{};{};{},00;;", "\r\n").encode("cp1252"),
    "Unicode text": format_table("path\tlabel\tgroup", "{}\t{}\t0{}", "\r\n").encode("utf-16"),
    "old Mac lines": format_table(newline="\r"),
    "title": "sep=,\nMy clips,,\n,,\n" + format_table() + ",,\n,,\n",
    "other columns": format_table("note,Group,File name,CLASS", 'x,{2},{0},"{1}"'),
    "spaces": format_table("path , label , group", ' {} , " {}\xa0", {} '),
    "backslashes": format_table().replace("/", "\\"),
    "no header": format_table(""),
    "decomposed accents": format_table().replace("é", "e\u0301"),
    "full-width digits": format_table().replace("7", "７", 1),
    "concatenated": format_table() + format_table(rows=ROWS[::-1]),
    "mixed case": format_table() + format_table("").replace("café", "CAFÉ", 1),
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variants_give_same_entries(tmp_path, read_table, variant):
    actual = read_table(TABLE_VARIANTS[variant]).entries
    assert actual == sorted((tmp_path / path, label, group) for path, label, group in ROWS)


@pytest.mark.parametrize(
    "content, message",
    [
        (format_table() + "gone.mp4,café,1\nlost.mp4,café,1", r"'gone.mp4' \(line 6\), 'lost.mp4'"),
        (format_table() + "clips/b1.mp4,,7", "line 6: no label"),
        (format_table() + "clips/b1.mp4,café,7", "b1.mp4 is labelled both"),
        (format_table() + "clips/a 1.mp4,café,8", "in both group"),
        (format_table("path,label,label"), "two columns are called 'label'"),
        (format_table("path,label,group,note", rows=ROWS[:3]) + 'a,b,1,"oh\nc,d,2', "never closed"),
        (format_table("what,ever"), "no header row"),
        (format_table(rows=ROWS[:2]), "there are 1: café"),
        (format_table(row_format="{},{},{}"), "line 4: more cells than the header"),
        ("", "no header row"),
        (b"PK\3\4\x14\0\6\0\x08\0\0\0!\0\x81\x8d", "save it as CSV"),
    ],
)
def test_error_names_cause_of_invalid_table(read_table, content, message):
    with pytest.raises(InputError, match=message):
        read_table(content)


def test_rejects_class_with_single_group(read_table):
    with pytest.raises(InputError, match=r"two or more groups.*only one of 'café'"):
        read_table(format_table().replace(",8", ",7")).check_splittable()


def test_one_error_names_all_unreadable_clips(read_table):
    with pytest.raises(InputError, match=r"a 1\.mp4.*b1\.mp4"):
        read_table(format_table()).check_readable()


def test_labels_csv_in_directory_supplies_groups(tmp_path, read_table):
    (tmp_path / "labels.csv").write_text(format_table(), encoding="utf-8")
    assert read_clip_set(tmp_path, tmp_path).groups.tolist() == [0, 0, 1, 2]


def test_identical_files_share_a_group(tmp_path):
    create_files(
        tmp_path, "a/1.mp4", "a/deep/2.MOV", "b/1.mp4", "b/2.mp4", "b/notes.txt", "b/._1.mp4"
    )
    shutil.copy(tmp_path / "b/1.mp4", tmp_path / "b/3.mp4")
    clips = read_clip_set(tmp_path, tmp_path)
    assert (clips.classes, clips.labels.tolist()) == (["a", "b"], [0, 0, 1, 1, 1])
    assert clips.groups.tolist() == [0, 1, 2, 3, 2]


@pytest.mark.parametrize(
    "names, message",
    [
        (["a/1.mp4", "b/1.mp4", "2.mp4"], "2.mp4 has no class"),
        (["train/a/1.mp4", "val/a/1.mp4"], "train and val, which are not classes"),
        (["notes.txt"], "no directories of clips"),
    ],
)
def test_rejects_unsupported_directory_layout(tmp_path, names, message):
    create_files(tmp_path, *names)
    with pytest.raises(InputError, match=message):
        read_clip_set(tmp_path, tmp_path)


def test_ucf101_splits_define_folds(tmp_path):
    names = [f"{c}/v_{c}_g0{group}_c0{n}.avi" for c in "AB" for group in (1, 2) for n in (1, 2)]
    create_files(tmp_path, *names)
    for split in (1, 2):
        test_names = [name for name in names if f"g0{split}" in name]
        train_list = "".join(f"{name} 1\r\n" for name in names if name not in test_names)
        (tmp_path / f"trainlist0{split}.txt").write_bytes(train_list.encode())
        (tmp_path / f"testlist0{split}.txt").write_bytes("\r\n".join(test_names).encode())
    clips, folds = read_ucf101_splits(tmp_path, tmp_path)
    assert (clips.classes, clips.groups.tolist()) == (["A", "B"], [0, 0, 1, 1, 2, 2, 3, 3])
    first, second = [0, 1, 4, 5], [2, 3, 6, 7]
    assert [[*map(list, fold)] for fold in folds] == [[second, first], [first, second]]
    (tmp_path / "testlist02.txt").write_text(names[0])
    with pytest.raises(InputError, match=r"in both trainlist02\.txt and its test list"):
        read_ucf101_splits(tmp_path, tmp_path)


@pytest.mark.slow
def test_weizmann_has_ten_actions_by_nine_people(tmp_path, data):
    clips = read_clip_set(data / "weizmann", tmp_path)
    assert (len(clips.paths), len(clips.classes), len(set(clips.groups))) == (93, 10, 9)
