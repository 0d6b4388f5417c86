"""`bench` and `doctor` report what they measured. No timing is asserted."""

import re
from functools import partial

import pytest
from aiohttp import ClientWebSocketResponse

from flowprofile.stream import FlowprofileError, read_frames
from flowprofile.stream.compute import get_device
from flowprofile.tools.commands import bench as bench_command
from flowprofile.tools.commands.doctor import doctor
from flowprofile.tools.validation import bench_algorithms, bench_commands, bench_pipeline
from flowprofile.tools.validation.bench_harness import (
    BenchmarkInputs,
    VideoFormat,
    create_cost_row,
    create_speedup_row,
    measure_min_times,
)
from support.clips import generate_moving_square, write_clip


def test_speedup_and_cost_ratios_have_correct_direction():
    expected = ("job", "1 ms", "baseline: 3 ms", "3.00× faster")
    assert create_speedup_row("job", 0.001, "baseline", 0.003) == expected
    assert create_speedup_row("job", 1, "baseline", 1.66).ratio == "1.66× faster"  # not 1.7
    assert create_cost_row("job", 3, "base", 2) == ("job", "3 s", "base: 2 s", "1.50× its cost")


def test_interleaves_jobs_and_returns_minimum_time_of_each():
    durations_s, elapsed_s = iter([9, 5, 2, 7, 3, 6]), [0]

    def run_job():
        elapsed_s[0] += next(durations_s)

    assert measure_min_times(run_job, run_job, clock=lambda: elapsed_s[0]) == [2, 5]


def test_every_part_has_a_benchmark():
    assert tuple(bench_command._load_benchmarks()) == bench_command.PARTS


@pytest.mark.slow
def test_times_user_clip_against_baselines(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(bench_pipeline, "PIPELINE_REPEAT_COUNT", 1)
    monkeypatch.setattr(bench_commands, "REPEAT_COUNT", 1)
    measure_once = partial(measure_min_times, repeat_count=1)
    monkeypatch.setattr(bench_algorithms, "measure_min_times", measure_once)
    clip = write_clip(tmp_path / "door: 1.mp4", generate_moving_square(64), fps=10)
    bench_command.bench(clip, only=["pipeline", "mkr", "pool", "start"], frames=64)
    output = capsys.readouterr().out
    assert re.search(r"pipeline, door: 1.mp4 .* ms +expert's script: .* faster", output)
    assert re.search(r"\d+ such cameras +at 10 fps", output)
    assert all(text in output for text in ("online MKR", "MB at most", "start to first summary"))


@pytest.mark.slow
def test_dashboard_viewer_gets_responses_during_run_with_all_outputs(tmp_path, monkeypatch):
    requests, send_json = [], ClientWebSocketResponse.send_json

    def record_request(websocket, request):
        requests.append(request)
        return send_json(websocket, request)

    monkeypatch.setattr(ClientWebSocketResponse, "send_json", record_request)
    clip = write_clip(tmp_path / "door.mp4", generate_moving_square(75))
    scenarios = dict(bench_commands.create_scenarios(clip, tmp_path, combine_outputs=True))
    scenario = scenarios["run, with every output"]
    scenario.commands[0].append("--realtime")
    del scenario.commands[1:]  # a `watch` that starts late would wait for the camera to return
    bench_commands.run_scenario(scenario, camera="door")
    assert requests[:2] == [["door"], ["door"]]  # the second is sent only after a response
    assert list(tmp_path.glob("*/run/**/*.png"))


def test_looped_clip_has_requested_size_and_length(tmp_path):
    inputs = BenchmarkInputs(tmp_path, None, frame_count=64)
    frames = list(read_frames(inputs.create_looped_clip(VideoFormat(64, 48, 10**5), 450)))
    assert (len(frames), frames[-1].size, frames[-1].time_s) == (450, (48, 64), 449 / 25)


def test_error_names_unknown_part():
    with pytest.raises(FlowprofileError, match="'flo'"):
        bench_command.bench(only=["flo"])


def test_doctor_reports_device_that_auto_selects(capsys):
    doctor()
    output = capsys.readouterr().out
    assert re.search(r"decoders +h264, hevc", output)
    expected = "auto takes it" if get_device("auto").name == "cuda" else "auto takes the CPU"
    assert expected in output
