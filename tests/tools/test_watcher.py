import numpy as np
import pytest

from flowprofile.nodes import Message, Settings
from flowprofile.tools.watcher import Watcher


def create_message(kind, camera="door", **fields):
    arrays = {"image": np.zeros((4, 4, 3), np.uint8)} if kind == "fpi" else {}
    return Message({"kind": kind, "camera": camera, "last": 7, "time_s": 62.5, **fields}, arrays)


@pytest.mark.parametrize(("live", "expected"), [(True, ["live"]), (False, ["file"] * 2)])
def test_summaries_before_first_status_use_its_live_flag(tmp_path, live, expected):
    messages = [
        create_message("fpi", still=True),
        create_message("fpi"),
        create_message("status", live=live),
    ]
    Watcher(Settings(out=tmp_path), topics=["fpi/"], jsonl=True).handle_messages(messages)
    names = [path.name for path in tmp_path.glob("door/*")]
    assert ["live" if name.startswith("live_") else "file" for name in names] == expected


def test_plain_lines_show_status_changes_and_replace_control_characters(capfd):
    messages = [
        create_message("status", state="online", fps=24),
        create_message("status", state="online", fps=25),
        create_message("flow", energy=1, moving=1),
        create_message("mkr", period_s=1.6, cycles=3),
        create_message("mkr", camera="\x1b[2J", period_s="soon"),
        create_message("status", state="offline", reason="refused"),
    ]
    Watcher(Settings(), topics=[], jsonl=False).handle_messages(messages)
    assert capfd.readouterr().out.splitlines() == [
        "   1:02.5  door  status  online",
        "   1:02.5  door  mkr     period 1.60 s, 3.0 cycles",
        "   1:02.5  ?[2J  mkr",
        "   1:02.5  door  status  offline; refused",
    ]
