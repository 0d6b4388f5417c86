"""`History` queries against a linear search, and the CSV export."""

import csv
import io
import itertools
import random

import numpy as np
import pytest

from flowprofile.nodes import Filter, History
from flowprofile.nodes.history import export
from flowprofile.nodes.history.records import Span, StoredEvent
from flowprofile.nodes.history.store import Store
from support.history import MessageFeeder, open_history_node

LAST_OBSERVED_S = 950


@pytest.fixture(scope="module")
def populated_history():
    rng, events = random.Random(0), []
    for index in range(400):
        start_s = rng.randrange(90) * 10.0  # many start together
        end_s = None if index % 50 == 0 else start_s + rng.choice([1, 5, 400])
        identity = [
            rng.choice(choices) for choices in ("ab", ["all", "it's"], ["activity", "rhythm"])
        ]
        events.append(StoredEvent(f"{index:x}", *identity, start_s, end_s, None, rng.random()))
    store = Store(None)
    store.save(events, [], [Span("a", 900, LAST_OBSERVED_S), Span("b", 890, LAST_OBSERVED_S)])
    yield History(store.database), sorted(events, key=lambda event: (event.start_s, event.id))
    store.close()


def matches_filter(event, event_filter):
    return (
        all(
            required in (None, value)
            for required, value in zip(event_filter[:3], event[1:4], strict=True)
        )
        and (
            event_filter.since_s is None or (event.end_s or LAST_OBSERVED_S) >= event_filter.since_s
        )
        and (event_filter.until_s is None or event.start_s < event_filter.until_s)
    )


def test_pagination_matches_linear_search_for_every_filter(populated_history):
    history, events = populated_history
    choices = ([None, "a"], [None, "it's"], [None, "rhythm"], [None, 305, 960], [None, 500])
    for event_filter in itertools.starmap(Filter, itertools.product(*choices)):
        expected, actual, before = (
            [event for event in events if matches_filter(event, event_filter)],
            [],
            None,
        )
        while page := history.events(event_filter, limit=17, before=before):
            actual, before = actual + page, (page[-1].start_s, page[-1].id)
        assert actual == expected[::-1]
        assert (
            history.strongest(event_filter)
            == sorted(expected, key=lambda event: -event.strength)[:12]
        )
        intervals = [(event.start_s, event.end_s or LAST_OBSERVED_S) for event in expected]
        assert sorted(history.get_intervals(event_filter)) == sorted(intervals)


def test_counts_zones_and_extent(populated_history):
    history, events = populated_history
    starts_s = [event.start_s for event in events if event.camera == "b" and event.start_s < 800]
    expected = np.histogram(starts_s, 7, (100, 800))[0].tolist()
    assert history.counts(Filter("b", since_s=100, until_s=800), bins=7) == expected
    assert history.zones() == {"a": ["all", "it's"], "b": ["all", "it's"]}
    assert [*map(history.extent, (None, "a", "c"))] == [
        (890, LAST_OBSERVED_S),
        (900, LAST_OBSERVED_S),
        None,
    ]


@pytest.mark.parametrize("text", ["", "../history.sqlite3", "' OR 1 --", "\ud800", "a\0"])
def test_malformed_id_or_filter_matches_nothing(populated_history, text):
    history, _ = populated_history
    assert history.image(text) is history.thumbnail(text) is None
    assert history.events(Filter(text, text)) == []


def read_csv_rows(history, **options):
    text = b"".join(export.generate_csv_chunks(history, **options)).decode("utf-8-sig")
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_csv_lists_every_event_in_order(populated_history, monkeypatch):
    monkeypatch.setattr(export, "PAGE_SIZE", 7)
    history, events = populated_history
    assert [row["id"] for row in read_csv_rows(history)] == [event.id for event in events]
    assert float(read_csv_rows(history, origin_s=events[-1].start_s)[-1]["start_s"]) == 0


def test_csv_has_local_and_utc_times(tmp_path, berlin):
    with open_history_node(tmp_path) as node:
        MessageFeeder(node, "Tür").send_event(1.25, 4, zone="-1", label='=cmd|"a,b"\n', score=0.5)
    with History.open(tmp_path) as history:
        [row] = read_csv_rows(history)
    assert row["start_local"] == "2026-06-01 14:00:01"
    assert row["start_utc"] == "2026-06-01T12:00:01.250Z"
    assert (row["camera"], row["zone"], row["label"]) == ("Tür", "'-1", '\'=cmd|"a,b"\n')
    assert row["duration_s"] == "2.75" and (tmp_path / row["image"]).is_file()


@pytest.mark.parametrize(
    "text", ["=1+1", "+a", "-a", "@a", " =a", "＝a", "007", "1e5", "1-2", "5%", "Mar 1", "TRUE"]
)
def test_formula_or_convertible_cell_is_escaped(text):
    assert export.escape_cell(text) == f"'{text}"


def test_plain_text_is_escaped_only_at_formula_after_separator():
    for text in ("door", "cam-1", "2nd floor", "market 2", "may", "a=b", "庭"):
        assert export.escape_cell(text) == text
    assert export.escape_cell("a;=b\t@c") == "a;'=b\t'@c"
