import pytest
import typer

from flowprofile.tools.commands.check import check
from flowprofile.tools.validation import check_embedding
from flowprofile.tools.validation.metrics import CheckResult
from support.command import run_flowprofile


def test_missed_target_exits_with_1(tmp_path, monkeypatch, capsys):
    results = [CheckResult("first", "1", "2", False), CheckResult("second", "2", "2", True)]
    monkeypatch.setattr(check_embedding, "run_checks", lambda data_directory: results)
    with pytest.raises(typer.Exit) as raised:
        check(tmp_path, only="embedding")
    assert raised.value.exit_code == 1
    assert "| first | 1 | 2 | MISSED |\n| second | 2 | 2 | ok |" in capsys.readouterr().out


@pytest.mark.slow
def test_error_names_missing_data_set(tmp_path):
    result = run_flowprofile("check", tmp_path, "--only", "embedding")
    assert result.returncode == 1
    assert "COIL20.mat: No such file" in result.stderr
