"""A path in a directory without search permission is not reported as missing."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from flowprofile.nodes.history.reader import History
from flowprofile.nodes.transport.keys import load_server_keys, make_keys
from flowprofile.stream import FlowprofileError
from flowprofile.stream.classify.onnx_model import check_model_file
from flowprofile.stream.video.source import Source
from flowprofile.tools.recap.sources import is_history
from flowprofile.tools.training.readers import read_clip_set, read_text

NOBODY_UID = 65534
READERS = {
    "history": History.open,
    "recap": lambda path: is_history(str(path)),
    "video": lambda path: Source(path).validate(),
    "model": check_model_file,
    "training set": lambda path: read_clip_set(path, path),
    "labels": read_text,
}


@contextmanager
def drop_root_privileges():
    user_id = os.geteuid()
    os.seteuid(user_id or NOBODY_UID)
    try:
        yield
    finally:
        os.seteuid(user_id)


@pytest.mark.parametrize("read_path", READERS.values(), ids=READERS)
def test_error_names_permission(read_path):
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "inside")).mkdir()
        path.parent.chmod(0)
        with (
            drop_root_privileges(),
            pytest.raises((OSError, FlowprofileError), match="Permission denied"),
        ):
            read_path(path)


def test_unreadable_client_directory_raises_permission_error():
    with drop_root_privileges(), tempfile.TemporaryDirectory() as directory:
        make_keys(directory, ["laptop"])
        Path(directory, "allowed").chmod(0)
        with pytest.raises(PermissionError):
            load_server_keys(directory)
