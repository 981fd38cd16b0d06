"""Raw logs, as `init` recognises them and as they are cut."""

import json
import random
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from helpers import write_rows

from fewfed import InputError
from fewfed.common.data.combining import read_tables
from fewfed.common.data.logs import as_windows
from fewfed.common.data.windows import continued, read_for, windowed
from fewfed.common.recipe.schema import Task

HEADER = ["time", "x", "label"]
WINDOW = {"length": 8, "step": 4, "time": "time", "gap_s": 2.5, "interval_s": 1}
MIDNIGHT = datetime(2025, 3, 31, 23, 59, 50, tzinfo=UTC)


def task_of(**keys):
    return Task.model_validate({"inputs": "x", "labels": {"a": "a", "b": "b"}, "window": WINDOW | keys})


def reading(at):
    """It tells which reading it is."""
    return round(random.Random(at).gauss(), 9)


def places(table):
    place = {reading(at): at for at in range(240)}
    return [[place.get(value) for value in json.loads(cell)] for cell in table.column("x")]


def firsts(table):
    assert all(own == list(range(own[0], own[0] + len(own))) for own in places(table))
    return [own[0] for own in places(table)]


def log(count=120, time=lambda at: at):
    return [[time(at), reading(at), "ab"[2 * at // count]] for at in range(count)]


@pytest.fixture
def saved(tmp_path):
    def saved(rows, header=HEADER, name="log.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(tmp_path / name, [header, *rows])
        return str(tmp_path / name)

    return saved


def recognised(*sources):
    tables, keys = as_windows(read_tables(sources, [], None, "utf-8"), "label", [])
    return tables[0], keys.get("window")


def test_no_window_spans_a_gap_a_device_or_a_change_of_label(saved):
    rows = [[at + 10 * (at >= 11), reading(at), "A" if at % 2 else "a", at // 41] for at in range(60)]
    rows[20:30] = [[time, x, "b", device] for time, x, _, device in rows[20:30]]
    path = saved(rows, [*HEADER, "device"])
    assert firsts(read_for(task_of(by="device"), path, "utf-8")) == [0, 11, 20, 30, 41, 49]
    predicted = read_for(task_of(by="device"), path, "utf-8", overlap=True)
    assert firsts(predicted) == [0, 11, 20, 30, 41, 45, 49]
    assert predicted.rows[1][:3] == ["21", "28", "0"]


def moment(at):
    return MIDNIGHT + timedelta(seconds=at / 5)


@pytest.mark.parametrize(
    "time",
    [
        lambda at: moment(at).timestamp(),
        lambda at: round(moment(at).timestamp() * 1000) + at * 7 % 50,
        lambda at: round(moment(at).timestamp() * 1e9),
        lambda at: moment(at).isoformat(),
        lambda at: f"{moment(at):%d/%m/%Y %H:%M:%S.%f}",
        lambda at: f"{moment(at):%d.%m.%y %H:%M:%S,%f}",
        lambda at: f"{moment(at):%m/%d/%Y %I:%M:%S.%f %p}",
        lambda at: f"{moment(at):%d %b %Y %H:%M:%S.%f +0100}",
    ],
)
def test_times_in_any_spelling_and_order_give_the_same_windows(saved, time):
    rows = log(time=time)
    random.Random(0).shuffle(rows)
    table, window = recognised(saved(rows))
    assert firsts(table) == [0, 16, 32, 60, 76, 92]
    assert (window["length"], window["step"]) == (16, 8)
    assert window["interval_s"] == pytest.approx(0.2, 0.01)
    assert not any("month first" in note for note in table.notes)


def test_a_date_and_a_clock_of_whole_seconds(saved):
    rows = [[f"{moment(at):%d/%m/%Y}", f"{moment(at):%H:%M:%S}", *row[1:]] for at, row in enumerate(log())]
    table, window = recognised(saved(rows, ["Date", *HEADER]))
    assert (window["time"], firsts(table)) == (["Date", "time"], [0, 16, 32, 60, 76, 92])


def test_an_ambiguous_date_is_named(saved):
    table, _ = recognised(saved(log(time=lambda at: f"03/04/2025 08:{at // 60:02}:{at % 60:02}")))
    assert any("day or the month first" in note for note in table.notes)


@pytest.mark.parametrize("column", ["device_id", "wrist"])
def test_interleaved_devices_are_parted(saved, column):
    rows = sorted(
        [at % 120, reading(at), "ab"[at // 60 % 2], ["left", "right"][at // 120]] for at in range(240)
    )
    table, window = recognised(saved(rows, [*HEADER, column]))
    assert (window["by"], sorted(firsts(table))) == (
        [column],
        [0, 16, 32, 60, 76, 92, 120, 136, 152, 180, 196, 212],
    )


def test_a_clock_that_starts_again_starts_a_recording(saved):
    assert firsts(recognised(saved(log(time=lambda at: at % 20 * 16)))[0]) == [0, 20, 40, 60, 80, 100]


def test_independent_rows_are_left_as_they_are(saved):
    noise = np.random.default_rng(0).normal(size=200)
    mixed = [[1700000000 + at, x, "ab"[int(x > 1)]] for at, x in enumerate(noise)]
    by_class = [[1700000000 + 60 * at, x + at // 100, "ab"[at // 100]] for at, x in enumerate(noise)]
    assert recognised(saved(mixed))[1] is recognised(saved(by_class))[1] is None
    drifting = [[time, round(np.sin(time / 400), 3), label] for time, _, label in by_class]
    assert recognised(saved(drifting))[1]["length"] == 32


def test_a_class_that_would_have_no_window_is_named(saved):
    table, window = recognised(saved([*log(), [120, 0.5, "rare"]]))
    assert (window, len(table.rows)) == (None, 121)
    assert "'rare' are too few or short" in table.notes[0]


def test_each_short_recording_is_one_series(saved, tmp_path):
    for at in range(4):
        saved([[reading(20 * at + step)] for step in range(20)], ["x"], f"takes/{'ab'[at // 2]}/{at}.csv")
    table, window = recognised(str(tmp_path / "takes"))
    assert (window["length"], firsts(table), table.column("label")) == (20, [0, 20, 40, 60], list("aabb"))


@pytest.mark.parametrize("in_folder", [False, True])
def test_a_file_of_spans_labels_the_log(saved, tmp_path, in_folder):
    readings = saved([row[:2] for row in log()], HEADER[:2], "data/log.csv")
    spans = saved([[34, 60, "b"], [10, 34, "a"]], ["Start time", "End time", "label"], "data/spans.csv")
    sources = [str(tmp_path / "data")] if in_folder else [readings, spans]
    [table] = windowed(read_tables(sources, ["x"], "label", "utf-8"), task_of())
    assert table.rows == recognised(*sources)[0].rows
    labelled = {at: label for at, label in zip(firsts(table), table.column("label"), strict=True) if label}
    assert labelled == {10: "a", 18: "a", 26: "a", 34: "b", 42: "b", 50: "b"}


def test_a_span_labels_only_the_file_that_it_names(saved, tmp_path):
    for name in ("one", "two"):
        saved([row[:2] for row in log(16)], HEADER[:2], f"data/{name}.csv")
    saved([[0, 7, "a", "two.csv"]], ["start", "end", "label", "file"], "data/spans.csv")
    assert read_for(task_of(), str(tmp_path / "data"), "utf-8").column("label") == ["", "", "a", ""]


@pytest.mark.parametrize(
    ("spans", "said"),
    [
        ([[0, 30, "a"], [20, 50, "b"]], "row 3 gives 'b'"),
        ([[5000, 6000, "a"]], "No reading"),
        ([[9, 2, "a"]], "later end"),
    ],
)
def test_spans_that_cannot_be_right_are_refused(saved, spans, said):
    sources = [
        saved([row[:2] for row in log()], HEADER[:2]),
        saved(spans, ["start", "end", "label"], "s.csv"),
    ]
    with pytest.raises(InputError, match=said):
        recognised(*sources)


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (log(time=lambda at: at / 2), "every 0.5 s"),
        (log(time=lambda at: at * 1000), "every 1e"),
        (log(6), "no window"),
        (log(time=lambda _: "noon"), "not a time"),
    ],
)
def test_a_log_that_the_model_cannot_read_is_refused(saved, rows, said):
    with pytest.raises(InputError, match=said):
        read_for(task_of(), saved(rows), "utf-8")


def test_a_bad_reading_is_named_and_its_window_stays(saved):
    rows = log(16)
    rows[2][1] = "ERR"
    table = read_for(task_of(), saved(rows), "utf-8")
    assert places(table)[0] == [0, 1, None, 3, 4, 5, 6, 7]
    assert "row 4, column 'x'" in table.notes[0]


@pytest.mark.parametrize("size", [1, 3, 50])
def test_readings_fed_in_parts_give_the_windows_of_the_whole(saved, size):
    rows = [[at % 70 + 9 * (at % 70 > 20), reading(at), "ab"[at // 45 % 2]] for at in range(140)]
    rows[3], rows[4] = rows[4], rows[3]
    waiting, found = [], []
    for at in range(0, len(rows), size):
        part = [dict(zip(HEADER, row, strict=True)) for row in rows[at : at + size]]
        table, waiting = continued(waiting, part, task_of())
        found += firsts(table)
    assert sorted(found) == sorted(firsts(read_for(task_of(), saved(rows), "utf-8")))
    assert len(waiting) < 16
