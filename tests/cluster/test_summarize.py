"""`flowprofile summarize --cluster`."""

import shutil
import signal

import pytest

from support.command import run_flowprofile
from support.waiting import wait_until

pytestmark = pytest.mark.slow


OPTIONS = ["--window", "32", "--device", "cpu"]


def read_files(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


def test_output_equals_local_run_despite_worker_loss(cluster, clip, tmp_path):
    clips, local_directory, remote_directory = (
        tmp_path / "clips",
        tmp_path / "local_directory",
        tmp_path / "remote_directory",
    )
    clips.mkdir()
    for number in range(4):
        shutil.copy(clip, clips / f"{number}.mp4")
    (clips / "broken.mp4").write_bytes(b"no video")
    local = run_flowprofile("summarize", clips, "-o", local_directory, *OPTIONS)

    failing_worker = cluster.workers[0]
    with cluster.start_command("summarize", clips, "-o", remote_directory, *OPTIONS) as run:
        wait_until(
            lambda: failing_worker.has_open_file(clips) and any(remote_directory.rglob("*.png")),
            description="a job in progress",
        )
        failing_worker.kill()
        (
            next(remote_directory.rglob("*.png")).parent / ".0123456789abcdef.part"
        ).touch()  # as a kill can leave
        assert run.wait_for_exit() == local.returncode == 1

    assert run.stderr_lines[-1] == local.stderr.splitlines(keepends=True)[-1]
    assert not run.stdout_lines
    assert len(read_files(local_directory)) == 4 * 50 + 1
    assert read_files(remote_directory) == read_files(local_directory)


def test_killing_command_ends_its_jobs(cluster, clip, tmp_path):
    def list_jobs():
        return [job for worker in cluster.workers for job in worker.list_processes("ray::_run_job")]

    with cluster.start_command("summarize", clip, "-o", tmp_path, "--stride", "1") as run:
        wait_until(
            lambda: list_jobs() and any(tmp_path.rglob("*.png")), description="a job in progress"
        )
        run.wait_for_exit(signal.SIGKILL)
    wait_until(lambda: not list_jobs(), description="the job to end")


def test_error_names_path_that_workers_cannot_read(cluster, clip, tmp_path):
    unshared_path = shutil.copy(clip, cluster.private_directory)
    for source, output_directory, expected_path in [
        (unshared_path, tmp_path, unshared_path),
        (clip, cluster.private_directory / "out", cluster.private_directory / "out"),
    ]:
        with cluster.start_command("summarize", source, "-o", output_directory) as run:
            assert run.wait_for_exit() == 1
        assert run.stderr_lines[-1].endswith(
            f"cannot see {expected_path}: mount it there on every worker\n"
        )
        assert [path.name for path in output_directory.iterdir()] == ["manifest.jsonl"]
