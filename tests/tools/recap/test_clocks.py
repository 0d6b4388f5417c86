"""`recap` under clock steps, dropped frames, cameras that never connect, and summer time."""

import csv
import signal
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from flowprofile.nodes import History
from flowprofile.nodes.history import node as node_module
from flowprofile.tools.commands.recap import recap
from flowprofile.tools.recap import times
from flowprofile.tools.recap.sources import open_history
from flowprofile.tools.synthetic.rtsp import find_free_port
from support.command import BackgroundCommand, run_flowprofile
from support.history import NOON_S, MessageFeeder, open_history_node, read_stored_events

CYCLES_PER_MINUTE = 37
LOCK_DELAY_S = 5
SUMMER_TIME_END_S = datetime(2026, 10, 25, 1, tzinfo=UTC).timestamp()
ZONES = {"all": {"level": 0.0, "active": False}}


def simulate_machine(feed, duration_s, *, stopped=(), unknown=(), steps=None, end=True):
    """Send a report each second. A rhythm is found `LOCK_DELAY_S` late, and is back-dated.

    `stopped` and `unknown` hold the ends of such seconds. `steps` maps a time to a clock step.
    """
    rhythm, cycles, uncounted_s = None, 0.0, 0
    for time_s in range(duration_s + 1):
        feed.origin_s += (steps or {}).get(time_s, 0)
        if time_s in stopped or time_s in unknown:
            if rhythm:
                feed.end_event(
                    rhythm, time_s - 1, reason="stopped" if time_s in stopped else "unobserved"
                )
            rhythm, uncounted_s = None, 0
        elif time_s:
            uncounted_s += 1
            if not rhythm and uncounted_s == LOCK_DELAY_S:
                rhythm = feed.start_event(time_s - LOCK_DELAY_S, type="rhythm", period_s=1.6)
            if rhythm:
                cycles, uncounted_s = cycles + uncounted_s * CYCLES_PER_MINUTE / 60, 0
        observed = bool(rhythm) or time_s in stopped
        feed.send("activity", time_s, zones=ZONES, cycles=cycles, rhythm_observed=observed)
    if rhythm and end:
        feed.end_event(rhythm, duration_s, reason="shutdown")


def read_reports(directory, since=None, until=None, camera=None):
    with open_history(str(directory), since=since, until=until, camera=camera, zone=None) as query:
        return query.build_reports(0)


def format_utc(time_s):
    return datetime.fromtimestamp(time_s, UTC).isoformat()


@pytest.mark.parametrize("step_s", [3600, 45, 8, -8, -45, -120, -3600])
def test_clock_step_changes_no_total_and_no_rate(tmp_path, step_s):
    with open_history_node(tmp_path) as node:
        simulate_machine(MessageFeeder(node), 400, steps={205: step_s})
    [report] = read_reports(tmp_path)
    assert report.stops == []
    assert report.running_s == pytest.approx(400, abs=0.01)
    assert report.cycles == pytest.approx(400 * CYCLES_PER_MINUTE / 60)
    assert report.cycles_per_minute.max() == pytest.approx(CYCLES_PER_MINUTE, rel=0.01)


@pytest.mark.parametrize("step_s", [3600, -150, -3600])
def test_stop_before_clock_step_keeps_its_times(tmp_path, step_s):
    with open_history_node(tmp_path) as node:
        simulate_machine(MessageFeeder(node), 400, stopped=range(101, 131), steps={205: step_s})
    [report] = read_reports(tmp_path)
    assert report.stops == [(NOON_S + 100, NOON_S + 130, 30)]


def test_range_before_clock_step_is_running(tmp_path):
    with open_history_node(tmp_path) as node:
        simulate_machine(MessageFeeder(node), 400, steps={205: 3600})
    [report] = read_reports(tmp_path, format_utc(NOON_S + 30), format_utc(NOON_S + 150))
    assert (report.stops, report.running_s) == ([], 120)
    assert report.cycles == pytest.approx(2 * CYCLES_PER_MINUTE)


def test_clock_drift_invents_no_stop(tmp_path):
    with open_history_node(tmp_path) as node:
        simulate_machine(MessageFeeder(node), 3000, steps=dict.fromkeys(range(1, 3000), 0.01))
    [report] = read_reports(tmp_path)
    assert report.stops == [] and report.unobserved.total_s == 0


@pytest.mark.parametrize("step_s", [3600, -3600])
def test_interrupted_event_keeps_its_length_across_clock_step(tmp_path, step_s):
    with open_history_node(tmp_path) as node:
        simulate_machine(MessageFeeder(node), 100, steps={50: step_s}, end=False)
    assert read_reports(tmp_path)[0].running_s == 100
    with open_history_node(tmp_path):
        pass
    [event] = read_stored_events(tmp_path)
    assert (event.reason, event.end_s - event.start_s) == ("interrupted", 100)


def test_clock_set_back_between_runs_hides_no_stop(tmp_path):
    for origin_s, stopped in ((NOON_S, range(101, 131)), (NOON_S + 60, ())):
        with open_history_node(tmp_path) as node:
            simulate_machine(MessageFeeder(node, origin_s=origin_s), 200, stopped=stopped)
    [report] = read_reports(tmp_path)
    assert (report.stops, report.running_s) == ([(NOON_S + 100, NOON_S + 130, 30)], 370)
    assert report.cycles_per_minute.max() == pytest.approx(CYCLES_PER_MINUTE, rel=0.01)


def test_stop_across_backward_step_is_annotated(tmp_path, capsys, berlin):
    with open_history_node(tmp_path) as node:
        simulate_machine(MessageFeeder(node), 400, stopped=range(101, 221), steps={150: -3600})
    recap(str(tmp_path), out=[tmp_path / "r.csv"])
    assert "14:01:40 to 13:03:40 (the clock was set back), 2 min\n" in capsys.readouterr().out


def test_unknown_time_is_unobserved_and_no_stop(tmp_path):
    unknown = {*range(41, 101), *range(108, 176), *range(281, 301)}
    with open_history_node(tmp_path) as node:
        simulate_machine(MessageFeeder(node), 400, unknown=unknown, stopped=range(301, 331))
    [report] = read_reports(tmp_path)
    assert report.stops == [(NOON_S + 300, NOON_S + 330, 30)]
    assert report.unobserved.total_s == len(unknown)
    assert report.running_s == 400 - 30 - len(unknown)
    assert report.cycles_per_minute.max() == pytest.approx(CYCLES_PER_MINUTE, rel=0.01)


def test_cycles_counted_across_a_gap_do_not_raise_the_rate(tmp_path):
    with open_history_node(tmp_path) as node:
        feed = MessageFeeder(node)
        for time_s in range(113):
            if time_s % 20 <= 12:
                feed.send_activity(time_s, cycles=time_s * CYCLES_PER_MINUTE / 60)
        feed.send_event(0, 112, type="rhythm")
    [report] = read_reports(tmp_path)
    assert (report.stops, report.running_s, report.unobserved.total_s) == ([], 72, 40)
    assert report.cycles == pytest.approx(72 * CYCLES_PER_MINUTE / 60)
    assert report.cycles_per_minute.max() == pytest.approx(CYCLES_PER_MINUTE, rel=0.01)


def test_unknown_rhythm_leaves_activity_camera_observed(tmp_path):
    with open_history_node(tmp_path) as node:
        simulate_machine(MessageFeeder(node), 100, unknown=range(101))
    [report] = read_reports(tmp_path)
    assert not report.is_machine and report.unobserved.total_s == 0


def test_camera_with_rhythm_disabled_has_no_stops(tmp_path):
    with open_history_node(tmp_path) as node:
        simulate_machine(MessageFeeder(node), 2000)
    with open_history_node(tmp_path, rhythm=False) as node:
        simulate_machine(MessageFeeder(node, origin_s=NOON_S + 2000), 500, unknown=range(501))
    for since, is_machine in ((None, True), (format_utc(NOON_S + 2100), False)):
        [report] = read_reports(tmp_path, since, format_utc(NOON_S + 2500))
        assert (report.is_machine, report.stops) == (is_machine, [])
        assert report.unobserved.total_s == 0


def test_outages_extend_the_range_but_connection_time_does_not(tmp_path, monkeypatch):
    def send_status(camera, state, time_s):
        monkeypatch.setattr(node_module, "time", SimpleNamespace(time=lambda: NOON_S + time_s))
        MessageFeeder(node, camera).send("status", 0, state=state, live=True, frames=0)

    with open_history_node(tmp_path, cameras={"ignored": {"events": False}}) as node:
        for time_s in range(100):
            send_status("door", "connecting" if time_s < 10 else "online", time_s)
            send_status("gate", "offline" if time_s else "connecting", time_s)
            send_status("ignored", "offline", time_s)
        MessageFeeder(node, "door").send_activity(*range(10, 100))
    actual = {report.camera: report.unobserved.total_s for report in read_reports(tmp_path)}
    assert actual == {"door": 10, "gate": 99}
    assert read_reports(tmp_path, camera="door")[0].unobserved.total_s == 0
    assert read_reports(tmp_path, camera="gate")[0].unobserved.total_s == 99
    with open_history_node(tmp_path, store_days=1e-9):
        pass
    with History.open(tmp_path) as history:
        assert history.get_outage_extents() == []


@pytest.mark.slow
def test_camera_that_never_connected_is_listed(tmp_path):
    settings = f'[cameras.gate]\nsource = "rtsp://127.0.0.1:{find_free_port()}/gate"\n'
    (tmp_path / "run.toml").write_text(settings)
    arguments = ("run", "run.toml", "--store", "store", "--publish", "off", "--jsonl")
    with BackgroundCommand(*arguments, cwd=tmp_path) as run:
        run.wait_until(lambda: len(run.get_headers("status")) >= 3)
        run.wait_for_exit(signal.SIGTERM)
    line = run_flowprofile("recap", "store", cwd=tmp_path).stdout.splitlines()[1]
    assert line.startswith("gate: 0 events, ") and line.endswith(" unobserved")
    assert ", 0 s" not in line


def test_times_across_end_of_summer_time_name_their_zone(tmp_path, capsys, berlin):
    with open_history_node(tmp_path) as node:
        feed = MessageFeeder(node, origin_s=SUMMER_TIME_END_S - 1200)
        simulate_machine(feed, 2400, stopped=range(601, 1801))
        feed.send_event(600, 1800, type="stall")
    recap(str(tmp_path), out=[tmp_path / "r.html", tmp_path / "r.csv"])
    heading, _, stop, *_ = capsys.readouterr().out.splitlines()
    assert heading == "2026-10-25 02:40 CEST to 02:20 CET"
    assert stop == "  stopped 02:50:00 CEST to 02:10:00 CET, 20 min"
    page = (tmp_path / "r.html").read_text()
    assert "02:50:00 CEST to 02:10:00 CET" in page and "<b>02:10:00 CET</b>" in page
    with (tmp_path / "r.csv").open(encoding="utf-8-sig") as file:
        [stall] = [row for row in csv.DictReader(file) if row["type"] == "stall"]
    assert stall["start_local"] == "2026-10-25 02:50:00+02:00"
    assert stall["end_local"] == "2026-10-25 02:10:00+01:00"


@pytest.mark.parametrize(
    ("change_s", "expected"),
    [
        (SUMMER_TIME_END_S, ["02:50 CEST", "02:55 CEST", "02:00 CET", "02:05 CET"]),
        (datetime(2026, 3, 29, 1, tzinfo=UTC).timestamp(), ["01:50", "01:55", "03:00", "03:05"]),
    ],
)
def test_ticks_cover_both_sides_of_an_offset_change(berlin, change_s, expected):
    ticks = times.compute_ticks(change_s - 600, change_s + 599, is_video=False)
    assert ticks == [(change_s + 300 * index, text) for index, text in enumerate(expected, -2)]
