"""`flowprofile recap`: totals, moments, output files and time options."""

import base64
import csv
import re
import time
from datetime import datetime
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from flowprofile.stream.errors import FlowprofileError
from flowprofile.tools.commands.recap import recap
from flowprofile.tools.recap import times
from flowprofile.tools.recap.intervals import IntervalSet
from flowprofile.tools.recap.sources import open_history
from flowprofile.tools.synthetic.camera import SyntheticCamera
from flowprofile.tools.validation import check_shift
from support.command import run_flowprofile
from support.history import NOON_S, MessageFeeder, create_test_image, is_jpeg_of, open_history_node

HOSTILE_LABEL = "<script>alert(1)</script> $x^{$ 庭"


def build_reports(directory, moments=12, **overrides):
    options = {"since": None, "until": None, "camera": None, "zone": None, **overrides}
    with open_history(str(directory), **options) as query:
        return query.build_reports(moments)


def send_shift_messages(shift, seconds, feed):
    """The messages of a run that sees these seconds of the shift."""
    rhythm, cycles, previous_s = None, 0.0, seconds[0]
    for time_s in seconds:
        is_after_gap, paused = time_s - previous_s > 1, shift.is_paused[time_s * check_shift.FPS]
        if rhythm and (is_after_gap or paused):
            feed.end_event(rhythm, previous_s, reason="offline" if is_after_gap else "stopped")
            rhythm = None
        if is_after_gap:
            feed.segment = str(time_s)
        else:
            cycles += (
                shift.phases[time_s * check_shift.FPS] - shift.phases[previous_s * check_shift.FPS]
            )
        if not (rhythm or paused):  # after an outage it is found a little late
            rhythm = feed.start_event(
                time_s + 4 * is_after_gap, type="rhythm", period_s=check_shift.PERIOD_S
            )
        feed.send_activity(time_s, cycles=cycles)
        previous_s = time_s
    feed.end_event(rhythm, previous_s, reason="shutdown")


@pytest.fixture(scope="module")
def shift(tmp_path_factory):
    shift, directory = check_shift.SyntheticShift(), tmp_path_factory.mktemp("shift")
    seconds = np.flatnonzero(~shift.is_offline[:: check_shift.FPS])
    for run in (seconds[seconds < shift.restart_s], seconds[seconds > shift.restart_s]):
        with open_history_node(directory) as node:
            send_shift_messages(
                shift, run.tolist(), MessageFeeder(node, "press", origin_s=check_shift.START_S)
            )
    return shift, str(directory)


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    """Ten minutes with five visits, of which the third is in two zones, and somebody waving."""
    directory = tmp_path_factory.mktemp("yard")
    with open_history_node(directory) as node:
        feed = MessageFeeder(node, "a&b")
        for second in range(601):
            feed.send_activity(second, level=0.25 * (300 < second <= 309))
        for index, strength in enumerate([0.1, 0.4, 0.5, 0.2, 0.3], 1):
            label = {"label": HOSTILE_LABEL, "score": 0.9} if index == 3 else {}
            start_s, image = 100 * index, create_test_image(index)
            feed.send_event(start_s, start_s + 9, strength=strength, image=image, **label)
        feed.send_event(301, 309, zone="gate", strength=0.45)
        feed.send_event(20, 26, type="rhythm", cycles=6)
    return directory


@pytest.mark.slow
def test_eight_hour_shift_passes_its_check(shift):
    assert [row for row in check_shift.evaluate_history(*shift) if not row.passed] == []


@pytest.mark.slow
def test_shift_check_fails_on_partial_history(shift, tmp_path):
    with open_history_node(tmp_path) as node:
        send_shift_messages(
            shift[0], list(range(3600)), MessageFeeder(node, "press", origin_s=check_shift.START_S)
        )
    assert not any(row.passed for row in check_shift.evaluate_history(shift[0], str(tmp_path)))


@pytest.mark.parametrize(("since", "until", "stops"), [(10.5, 52.25, 1), (245, 260, 1), (0, 9, 0)])
@pytest.mark.slow
def test_partial_range_matches_ground_truth(shift, since, until, stops):
    shift, directory = shift
    times_text = [
        datetime.fromtimestamp(check_shift.START_S + 60 * minutes).isoformat()
        for minutes in (since, until)
    ]
    [report] = build_reports(directory, since=times_text[0], until=times_text[1])
    turns = np.interp([60 * since, 60 * until], shift.times_s, shift.phases)
    assert report.cycles == pytest.approx(turns[1] - turns[0], abs=0.5)
    assert len(report.stops) == stops and report.unobserved.total_s == 0
    assert report.running_s + sum(stop.observed_s for stop in report.stops) == 60 * (until - since)


def test_stop_across_outage_is_one_stop_with_observed_duration(tmp_path):
    with open_history_node(tmp_path) as node:
        feed = MessageFeeder(node)
        feed.send_activity(*range(201), *range(500, 701))
        feed.send_event(0, 100, type="rhythm")
        feed.send_event(600, 700, type="rhythm")
    [report] = build_reports(tmp_path)
    assert report.stops == [(NOON_S + 100, NOON_S + 600, 200)]
    assert report.unobserved.total_s == 300


def test_strongest_moments_are_distinct_and_ordered(yard):
    [report] = build_reports(yard, moments=4)
    assert [event.start_s - NOON_S for event in report.moments] == [20, 200, 300, 500]
    assert (report.event_count, report.active_s, report.is_machine) == (6, 45, False)
    assert report.motion[100:103] == pytest.approx(0.25, abs=0.01)
    assert report.motion.sum() == pytest.approx(report.motion[100:103].sum())
    assert [event.zone for event in build_reports(yard, zone="gate")[0].moments] == ["gate"]


def test_time_since_last_record_is_unobserved(yard):
    [report] = build_reports(yard, since="2h")
    assert report.event_count == 0 and report.unobserved.total_s == pytest.approx(7200)


def test_file_dated_in_the_future_leaves_no_camera_unobserved(tmp_path):
    with open_history_node(tmp_path) as node:
        MessageFeeder(node, "door", origin_s=time.time() - 60).send_activity(*range(61))
        MessageFeeder(node, "film", live=False).send_activity(*range(3601))
    door, film = build_reports(tmp_path)
    assert door.unobserved.total_s < 600
    assert film.unobserved.pairs.max() <= time.time()


@pytest.mark.slow
def test_html_sheet_and_csv_have_expected_content(yard, tmp_path, capsys, berlin):
    page, sheet, table = paths = [tmp_path / f"r.{suffix}" for suffix in ("html", "JPG", "csv")]
    recap(str(yard), out=paths)
    assert capsys.readouterr().out.splitlines()[:2] == [
        "2026-06-01 14:00 to 14:10 CEST",
        "a&b: 6 events, 45 s active, 0 s unobserved",
    ]
    text = page.read_text(encoding="utf-8")
    assert "<script" not in text and "&lt;script&gt;" in text and "<h2>a&amp;b</h2>" in text
    assert "14:05:00" in text
    assert all(url.startswith(("#", "data:")) for url in re.findall('(?:src|href)="(.*?)"', text))
    jpegs = [*map(base64.b64decode, re.findall('base64,(.*?)"', text))]
    assert len(jpegs) == 6 and all(
        map(is_jpeg_of, jpegs, map(create_test_image, range(6)), strict=True)
    )
    assert cv2.imread(str(sheet)).shape[1] == 1600
    assert len(table.read_text(encoding="utf-8").splitlines()) == 8


@pytest.mark.slow
def test_machine_page_shows_stops_and_outages(shift, tmp_path, capsys):
    recap(shift[1], out=[tmp_path / "r.html", tmp_path / "r.png"])
    assert "6 stops" in (printed := capsys.readouterr().out) and printed.count("  stopped") == 6
    text = (tmp_path / "r.html").read_text()
    assert (text.count('class="stop" style'), text.count('class="unobserved" style')) == (6, 4)


@pytest.mark.parametrize(
    ("options", "error_pattern"),
    [
        ({"camera": "nope"}, "no camera 'nope'; it has a&b"),
        ({"zone": "nope"}, "the zones are: all, gate"),
        ({"since": "1/2/2026"}, "--since is a time such as"),
        ({"since": "1h", "until": "2h"}, "must come before"),
        ({"until": "2020-01-01"}, "runs only from 2026-0"),
        ({"width": 320}, "for a video"),
    ],
)
def test_invalid_option_is_rejected_and_writes_nothing(yard, tmp_path, options, error_pattern):
    with pytest.raises(FlowprofileError, match=error_pattern):
        recap(str(yard), out=[tmp_path / "r.html"], **options)
    assert not [*tmp_path.iterdir()]


def test_invalid_source_or_output_is_rejected(tmp_path):
    out = [tmp_path / "r.html"]
    for source, paths, error_pattern in [
        (tmp_path, out, "holds no history"),
        (tmp_path / "typo", out, "typo"),
        ("rtsp://127.0.0.1:9/a", out, "is live"),
        (tmp_path, [tmp_path / "video.mp4"], "ending in .html"),
    ]:
        with pytest.raises(FlowprofileError, match=error_pattern):
            recap(str(source), out=paths)


@pytest.mark.slow
def test_video_and_its_history_give_the_same_totals(tmp_path):
    scene = SyntheticCamera(size=(180, 320))
    (tmp_path / "v.mp4").write_bytes(
        scene.encode(16, scene.create_walker(2, 5), scene.create_walker(10, 13))
    )
    direct = run_flowprofile("recap", "v.mp4", "-o", "v.csv", "-o", "v.html", cwd=tmp_path)
    assert "v: 2 events" in direct.stdout, direct.stderr
    with (tmp_path / "v.csv").open(encoding="utf-8-sig") as file:
        assert [float(row["start_s"]) for row in csv.DictReader(file)] == pytest.approx(
            [2, 10], abs=1
        )
    assert run_flowprofile("run", "v.mp4", "--store", "kept", cwd=tmp_path).returncode == 0
    later = run_flowprofile("recap", "kept", cwd=tmp_path)
    assert later.stdout.splitlines()[1].startswith(direct.stdout.splitlines()[1])
    assert (tmp_path / "flowprofile-recap.html").read_text().count("<img") == 2


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        *[("8h", -8), ("90 min ago", -1.5), ("2d", -48), ("6:00", -8), ("22:00", -16)],
        *[
            ("today", -14),
            ("Yesterday 14:00", -24),
            ("2026-06-01", -14),
            ("2026-06-01  9:30", -4.5),
        ],
        *[("yesterday 24:00", -14), ("today 24:00", 10), ("2026-05-31 24:00", -14), ("24:00", -14)],
        *[("2026-06-01T12:00Z", 0), ("2026-06-01T12:00:00+01:00", -1)],
    ],
)
def test_time_options_are_parsed_as_local(berlin, text, hours):
    assert times.parse_time(text, "--since", NOON_S) == NOON_S + 3600 * hours


def test_time_of_day_for_until_follows_since(berlin):
    night_s = times.parse_time("2026-03-28 22:00", "--since", NOON_S)
    ends_s = [
        times.parse_time(text, "--until", NOON_S, after_s=night_s) for text in ("23:00", "6:00")
    ]
    assert ends_s == [night_s + 3600, night_s + 7 * 3600]  # summer time begins


def test_duration_uses_two_largest_units():
    actual = map(times.format_duration, (0, 2.54, 9.96, 59.6, 61, 3599.6, 3660, 7190, 90_000))
    assert "|".join(actual) == "0 s|2.5 s|10 s|1 min|1 min 1 s|1 h|1 h 1 min|2 h|1 d 1 h"


def test_ticks_stay_round_when_summer_time_ends(berlin):
    since_s = datetime(2026, 10, 24, 22).timestamp()
    ticks = times.compute_ticks(since_s, since_s + 22 * 3600, is_video=False)
    assert [text for _, text in ticks][:3] == ["25 Oct", "03:00", "06:00"]
    assert ticks[1][0] - ticks[0][0] == 4 * 3600


def test_interval_set_matches_integer_sets():
    random = np.random.default_rng(0)
    for count in list(range(8)) * 10:
        pairs = np.cumsum(random.integers([-5, 0], [45, 12], (2, count, 2)), axis=2)
        first, second = (IntervalSet(intervals, 0, 40) for intervals in pairs)
        a, b = (
            {
                second_index
                for pair in intervals
                for second_index in range(*pair)
                if 0 <= second_index < 40
            }
            for intervals in pairs
        )
        assert (first.complement().total_s, first.intersect(second).total_s) == (
            40 - len(a),
            len(a & b),
        )
        assert first.measure_before(range(41)).tolist() == [
            sum(second_index < limit for second_index in a) for limit in range(41)
        ]


def test_totals_are_printed_when_the_output_disk_is_full(yard, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(total=1e9, free=0))
    with pytest.raises(OSError, match=r"the disk is full.*r\.html"):
        recap(str(yard), out=[tmp_path / "r.html"])
    assert "a&b: 6 events" in capsys.readouterr().out
