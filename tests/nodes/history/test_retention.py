"""The age and size limits of a store."""

import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from flowprofile.nodes import History
from flowprofile.nodes.history import retention
from flowprofile.nodes.history.records import Span, StoredEvent
from flowprofile.nodes.history.store import Store
from support.history import NOON_S, MessageFeeder, open_history_node, read_stored_events

DAY_S = 86_400


class FakeClocks:
    def __init__(self):
        self.wall_s, self.monotonic_s = NOON_S, 100.0

    def advance(self, days):
        self.wall_s += days * DAY_S
        self.monotonic_s += days * DAY_S

    def step_wall_clock(self, days):
        self.wall_s += days * DAY_S


@pytest.fixture
def clocks(monkeypatch):
    clocks = FakeClocks()
    fake = SimpleNamespace(time=lambda: clocks.wall_s, monotonic=lambda: clocks.monotonic_s)
    monkeypatch.setattr(retention, "time", fake)
    return clocks


def add_event(store, event_id, time_s, *, is_open=False):
    event = StoredEvent(event_id, "door", "all", "activity", time_s, None if is_open else time_s)
    jpegs = [] if is_open else [(event, b"image")]
    store.save([event], jpegs, [Span("door", time_s, time_s, 1)], {"door": 1})
    store.write_pending_images()


def apply_retention(store):
    while store.retention.delete_expired():
        pass
    return {event.id for event in read_stored_events(store.directory)}


def test_age_limit_spares_open_events_and_cycle_totals(tmp_path, clocks):
    with closing(Store(tmp_path)) as store:
        add_event(store, "old", clocks.wall_s)
        add_event(store, "open", clocks.wall_s + 1, is_open=True)
        clocks.advance(89)
        add_event(store, "new", clocks.wall_s)
        assert apply_retention(store) == {"old", "open", "new"}
        clocks.advance(2)
        assert apply_retention(store) == {"open", "new"}
    assert [path.name[-7:] for path in tmp_path.glob("images/door/*/*")] == ["new.jpg"]
    assert len([*tmp_path.glob("images/door/*")]) == 1
    with History.open(tmp_path) as history:
        assert (len(history.spans("door")), history.cycles("door")) == (1, 3)


@pytest.mark.parametrize("days", [400, -400, 20_000])
@pytest.mark.parametrize("restart", [False, True])
def test_clock_step_neither_triggers_nor_prevents_deletion(tmp_path, clocks, days, restart):
    store = Store(tmp_path)
    add_event(store, "before", clocks.wall_s)
    clocks.advance(10)
    assert apply_retention(store) == {"before"}
    clocks.step_wall_clock(days)
    if restart:
        store.close()
        store = Store(tmp_path)
    add_event(store, "after", clocks.wall_s)
    clocks.advance(65)
    assert apply_retention(store) == {"before", "after"}
    clocks.advance(20)
    assert apply_retention(store) == {"after"}
    store.close()


def test_alternating_wrong_dates_delete_nothing_recent(tmp_path, clocks):
    with closing(Store(tmp_path)) as store:
        add_event(store, "recent", clocks.wall_s)
    for days in [-20_000, 20_000] * 15:
        clocks.step_wall_clock(days)
        with closing(Store(tmp_path)) as store:
            assert apply_retention(store) == {"recent"}


def test_downtime_between_runs_counts_as_age(tmp_path, clocks):
    with closing(Store(tmp_path)) as store:
        store.set_limits(10, None)
        add_event(store, "first", clocks.wall_s)
    for day in range(12):
        with closing(Store(tmp_path)) as store:
            clocks.advance(0.3)
            assert bool(apply_retention(store)) == (day < 10)
        clocks.step_wall_clock(0.7)


def write_noise_events(directory, count, **settings):
    noise = np.random.default_rng(0).integers(0, 256, (180, 320, 3), np.uint8)
    with open_history_node(directory, **settings) as node:
        return [
            MessageFeeder(node).send_event(index, index + 1, image=noise) for index in range(count)
        ]


def test_size_limit_deletes_oldest_and_persists_across_runs(tmp_path):
    for settings in ({"store_max_gb": 0.002}, {}):
        ids = write_noise_events(tmp_path, 60, **settings)
        remaining_ids = [event.id for event in read_stored_events(tmp_path)]
        assert remaining_ids == ids[-len(remaining_ids) :]
        assert {path.stem[-16:] for path in tmp_path.rglob("*.jpg")} == set(remaining_ids)
        assert (
            1.2e6
            < sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
            <= 2e6
        )


def test_run_without_limits_keeps_stored_limits(tmp_path, clocks):
    with open_history_node(tmp_path, store_days=365) as node:
        MessageFeeder(node).send_event(0, 1)
    with open_history_node(tmp_path):
        clocks.advance(300)
    assert read_stored_events(tmp_path)


def test_only_unmodified_listed_images_are_deleted(tmp_path):
    directory, outside = tmp_path / "store", tmp_path / "outside.jpg"
    write_noise_events(directory, 4)
    edited, copied, missing, _ = sorted(directory.rglob("*.jpg"))
    edited.write_bytes(b"cropped")
    missing.unlink()
    foreign_paths = [
        copied.with_name("000000Z_0123456789abcdef.jpg"),
        directory / "notes.jpg",
        outside,
    ]
    for path in foreign_paths:
        path.write_bytes(copied.read_bytes())
    with closing(Store(directory)) as store:
        store.database.execute(
            "UPDATE events SET image = 'images/../../outside.jpg' WHERE rowid = 3"
        )
        store.set_limits(None, 1)
        assert not apply_retention(store)
    assert set(tmp_path.rglob("*.jpg")) == {edited, *foreign_paths}


def test_retention_uses_system_clocks(tmp_path):
    with open_history_node(tmp_path, store_days=1e-9) as node:
        MessageFeeder(node, origin_s=time.time() - 60).send_event(0, 1)
    assert not read_stored_events(tmp_path)
