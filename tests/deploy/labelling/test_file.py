"""Labelling files of each kind, without a browser."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import DAMAGES, read_rows, wait_until, write_pictures, write_rows

from fewfed.common.errors import InputError
from fewfed.common.recipe.reading import read_recipe
from fewfed.deploy.labelling.file import FileRows
from fewfed.deploy.labelling.labels import Mark
from fewfed.deploy.labelling.session import CHECK_EVERY, Session
from fewfed.deploy.labelling.views import Views
from fewfed.deploy.workflows.dataset import load_dataset

CLASSES = ["=low", "mid, or so", "none"]


def write_points(path, count=240, labelled=0):
    """The largest of three readings is the class."""
    random = np.random.default_rng(0)
    truth = random.integers(3, size=count)
    points = (6 * np.eye(3)[truth] + random.standard_normal((count, 3))).round(3).tolist()
    labels = [["low", "mid", "high"][own] if at < labelled else "NA" for at, own in enumerate(truth)]
    rows = [[*point, ["north", "south"][at % 2], labels[at]] for at, point in enumerate(points)]
    return write_rows(path, [row[: 4 + bool(labelled)] for row in [["a", "b", "c", "site", "label"], *rows]])


def class_of(row, classes=CLASSES):
    return classes[np.argmax([json.loads(cell) for cell in row.inputs[:3]])]


def opened(path, **options):
    return settled(Session(FileRows(str(path), **options)))


def settled(session):
    while session.learner.step(session.labels):
        pass
    return session


def answer(session, count, truth=class_of):
    for _ in range(count):
        key, row, origin = session.next_row("tab")
        session.label(key, truth(row), origin, new=True)
    return settled(session)


def trained(session, cli):
    """By the page's own commands. Gives the rows with their predictions."""
    train, predict = (shlex.split(step.command)[1:] for step in session.finish("fewfed"))
    assert cli(*train, "--engine", "inline")[0] == 0 and cli(*predict)[0] == 0
    return read_rows(session.rows.folder / "predictions.csv")


@pytest.fixture
def data(tmp_path):
    return write_points(tmp_path / "it's $my data.csv")


def test_a_table_with_no_labels_becomes_a_model_and_stays_as_it_was(data, cli):
    before, session = data.read_bytes(), opened(data)
    assert session.labels.classes == ()  # the sites are not taken for labels
    status = Views(answer(session, 24)).status()
    assert 24 // CHECK_EVERY <= status["checks"][0] < 12
    assert status["estimate"]["low"] < 0.7 < status["estimate"]["accuracy"]
    key, row, _ = session.next_row("tab")
    assert session.guesses(key, 1)[0][0] == class_of(row)
    rows = trained(session, cli)
    hits = [row[4].lstrip("'") == CLASSES[np.argmax(np.array(row[:3], float))] for row in rows]
    assert np.mean(hits) > 0.95 and data.read_bytes() == before
    assert {row[4] for row in read_rows(session.rows.folder / "labelled.csv")} == {"", "'=low", *CLASSES[1:]}


def test_only_random_rows_score_the_head_and_wrong_labels_get_a_second_look(data):
    session = answer(opened(data), 40)
    picked = [key for key in session.learner.order if key in session.labels.marks][-3:]
    for key in picked:
        wrong = CLASSES[CLASSES.index(session.labels.given[key]) - 1]
        session.rows.write(session.labels.with_mark(key, Mark(wrong, "chosen")))
        session.refresh()
    views = Views(settled(session))
    assert views.status()["estimate"]["accuracy"] == 1
    doubted = views.listing("doubtful", "")["rows"]
    assert {int(row["key"]) for row in doubted} == set(picked)
    first = doubted[0]
    assert first["suggested"] == class_of(session.rows.get([int(first["key"])])[int(first["key"])])
    session.label(int(first["key"]), first["label"], was=first["label"])
    assert views.status()["doubtful"] == 2 == Views(settled(session)).status()["doubtful"]


def test_a_picked_row_scores_the_head_if_the_draw_would_have_reached_it(data):
    session = opened(data)
    for at in (0, 1, 2, 3, 5, 6, 7, 100, 101):
        [(key, row)] = session.rows.get([session.learner.order[at]]).items()
        session.label(key, class_of(row), "random" if at == 6 else "chosen", new=True)
    assert settled(session).learner.fitted.checks == 6


def test_it_says_when_labels_have_stopped_helping_and_not_while_they_do(data):
    session = answer(opened(data), 30)
    assert not session.learner.fitted.idle_labels
    assert answer(session, 30).learner.fitted.idle_labels == 20
    for key, row in session.rows.get(session.learner.order).items():  # a class that the first labels lacked
        if key not in session.labels.marks and json.loads(row.inputs[0])[0] > 6.5:
            session.label(key, "very low", new=True)
    assert not settled(session).learner.fitted.idle_labels


def test_labels_stay_with_their_rows_when_the_file_is_sorted_cut_and_grown(data):
    first = answer(opened(data), 12)
    given = {
        row.inputs: first.labels.given[key] for key, row in first.rows.get([*first.labels.given]).items()
    }
    header, *rows = (line.split(",") for line in data.read_text().splitlines())
    gone = next(row for row in rows if f"[{row[0]}]" == next(iter(given))[0])
    write_rows(
        data, [[*row[::-1], "x"] for row in [header, [9, 9, 9, "north"], *sorted(rows)] if row != gone]
    )
    second = opened(data)
    found = second.rows.get([*second.labels.given])
    assert {row.inputs: second.labels.given[key] for key, row in found.items()} == dict([*given.items()][1:])
    assert "The rows of 1 label have changed or gone" in second.rows.notes[-1]
    answer(second, 1)
    write_rows(data, [header, *rows])
    assert len(opened(data).labels.given) == 13
    with pytest.raises(InputError, match="Leave --label and --inputs out"):
        opened(data, inputs=["a"])


def test_a_files_own_labels_are_kept_and_can_be_changed_merged_and_restored(tmp_path):
    data = write_points(tmp_path / "data.csv", labelled=30)
    session = opened(data, classes=["low", "Other"])
    before = session.labels
    assert set(before.classes) == {"low", "Other", "mid", "high"} and len(before.given) == 30
    merge = session.rename("mid", "HIGH")
    assert session.labels.counts["high"] == before.counts["high"] + before.counts["mid"]
    session.undo(merge)
    assert session.labels == before
    session.rename("low", "NA"), session.remove_class("other")
    again = opened(data, classes=["low", "Other"])
    assert set(again.labels.classes) == {"NA", "mid", "high"} and len(again.labels.given) == 30
    again.finish("fewfed")
    [rows] = load_dataset(read_recipe(again.rows.folder / "recipe.toml")).shares.values()
    assert sum(row.label == "NA" for row in rows) == before.counts["low"]
    assert sum(row.label is None for row in rows) == 210


def test_a_label_edited_in_the_file_replaces_the_pages_earlier_one(tmp_path):
    data = write_points(tmp_path / "data.csv", count=40, labelled=20)
    rows, session = read_rows(data), Session(FileRows(str(data)))
    keys = {row: key for key, row in session.rows.keys.items()}
    for row in (0, 1, 2, 3, 30, 31):
        session.label(keys[row], "page", was=session.labels.given.get(keys[row]), new=True)
    session.label(keys[32], None)

    def after(edits):
        edited = [[*cells[:4], edits.get(at, cells[4])] for at, cells in enumerate(rows)]
        again = FileRows(str(write_rows(data, [["a", "b", "c", "site", "label"], *reversed(edited)])))
        return [again.read().given.get(keys[row]) for row in (0, 1, 2, 3, 30, 31, 32)], again.notes

    assert after({0: rows[0][4].upper()}) == (["page"] * 6 + [None], [])
    labels, [note] = after({0: "file", 1: "", 2: "page", 30: "file", 32: "file"})
    assert labels == ["file", None, "page", "page", "file", "page", "file"] and "3 labels" in note
    assert after({})[0] == [*(cells[4] for cells in rows[:3]), "page", None, "page", None]


def test_two_processes_lose_nothing_and_neither_overwrites_the_other(data):
    one, two = opened(data, classes=["a", "b"]), opened(data)
    keys = one.learner.order
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit([one, two][at % 2].label, key, "ab"[at % 2]) for at, key in enumerate(keys[:20])]
    assert one.refresh().given == {key: "ab"[at % 2] for at, key in enumerate(keys[:20])}
    with pytest.raises(InputError, match="labelled 'a' in another tab"):
        two.label(keys[0], "b")
    two.rename("a", "c")
    for action in (lambda: one.label(keys[30], "a"), lambda: one.undo(jobs[0].result())):
        with pytest.raises(InputError, match="another tab"):
            action()
    assert one.refresh().counts == {"b": 10, "c": 10}
    assert one.next_row("left")[0] != one.next_row("right")[0]


def test_finishing_again_replaces_its_own_files_but_not_edited_ones(data):
    session = opened(data)
    with pytest.raises(InputError, match="two classes"):
        session.finish("fewfed")
    answer(session, 8).finish("fewfed")
    (recipe := session.rows.folder / "recipe.toml").write_text(edited := f"seed = 3\n{recipe.read_text()}")
    (session.rows.folder / "run").mkdir()
    command = answer(session, 2).finish("fewfed")[0].command
    assert "recipe-2.toml" in command and "run-2" in command and recipe.read_text() == edited
    assert sum(bool(row[-1]) for row in read_rows(session.rows.folder / "labelled.csv")) == 10


@pytest.mark.parametrize("damage", DAMAGES.values())
def test_damaged_labels_are_named_and_left_alone(data, damage, cli):
    damage(path := answer(opened(data), 3).rows.folder / "labels.json")
    content, (status, _, error) = path.read_bytes(), cli("label", data)
    assert status == 2 and "labels.json is damaged" in error and path.read_bytes() == content


def test_bad_folders_and_names_get_a_remedy(data, cli):
    (taken := data.with_name("taken")).touch()
    status, _, error = cli("label", data, "--out", taken)
    assert status == 2 and "Give --out another folder" in error
    for name in (" ", "x" * 101, "[a, b]"):
        with pytest.raises(InputError, match=r"Give the class a name|Leave the brackets out"):
            opened(data).add_class(name)


def test_a_raw_log_is_labelled_as_plotted_windows_and_its_model_reads_logs(tmp_path, cli):
    times = np.arange(128 * 60) / 50
    fast = np.arange(len(times)) // 640 % 2
    values = np.sin(times * np.where(fast, 20, 5)) * (1 + 2 * fast)
    log = write_rows(tmp_path / "log.csv", [["time", "x"], *zip(times, values.round(4), strict=True)])
    session = opened(log)
    [plot] = Views(session).row(*session.next_row("tab"))["plots"]
    assert len(session.rows.keys) == 60 and len(plot["points"]) == 128 and plot["high"] > 2.5
    answer(session, 10, lambda row: "fast" if max(json.loads(row.inputs[0])) > 2 else "slow")
    assert [row[2] for row in trained(session, cli)[:12:10]] == ["slow", "fast"]

    picks = tmp_path / "picks.csv"
    assert cli("suggest", log, "--count", 6, "--output", picks)[0] == 0
    rows = [[*row[:3], "fast" if max(json.loads(row[2])) > 2 else "slow"] for row in read_rows(picks)]
    write_rows(picks, [picks.read_text().splitlines()[0].split(","), *rows])
    assert cli("init", log, picks, "--out", tmp_path / "log.toml")[0] == 0
    [share] = load_dataset(read_recipe(tmp_path / "log.toml")).shares.values()
    assert len(share) == 60 and sum(bool(row.label) for row in share) == 6


def test_pictures_can_be_labelled_even_if_the_model_fails(tmp_path):
    folder = write_pictures(tmp_path / "photos", 9)
    for path in folder.glob("*/[3-9].png"):
        path.rename(folder / path.name)
    (folder / "broken.png").write_text("no picture")
    session = Session(FileRows(str(folder), model=str(tmp_path)))
    with session.learning():
        wait_until(lambda: session.ready)
        assert "config.json" in session.fault
        while found := session.next_row("tab"):
            assert Views(session).row(*found)["image"].startswith("data:image/png;base64,")
            session.label(found[0], "down", found[2])
    assert session.labels.counts == {"across": 1, "blots": 1, "down": 7}
    assert len(session.learner.unusable) == 1
    session.finish("fewfed")
    [rows] = load_dataset(read_recipe(tmp_path / "photos.labels/recipe.toml")).shares.values()
    assert sum(row.label == "down" for row in rows) == 7


def test_init_points_to_the_page_where_it_takes_a_full_column_for_the_labels(data, cli):
    output = cli("init", data, "--out", data.with_suffix(".toml"))[1]
    assert "If 'site' is not what you want to predict" in output and "fewfed label" in output
    output = cli("init", data, "--out", data.with_suffix(".2.toml"), "--encoding", "cp1252")[1]
    assert output.count("data.csv' --encoding cp1252") == 2


@pytest.mark.parametrize("column", [[], ["label"]])
def test_init_points_to_both_ways_and_the_spreadsheets_works(tmp_path, cli, column):
    points = [[*row[:3], *[""] * len(column)] for row in read_rows(write_points(tmp_path / "points.csv"))]
    data, picks = write_rows(tmp_path / "data.csv", [[*"abc", *column], *points]), tmp_path / "picks.csv"
    status, _, error = cli("init", data, "--out", tmp_path / "recipe.toml")
    assert status == 2 and f"fewfed label {data}" in error and f"fewfed suggest {data}" in error
    assert cli("suggest", data, "--count", 3, "--output", picks)[0] == 0
    assert cli("suggest", "--input", data, "--count", 3)[1] == picks.read_text()
    rows = [[*row[:3], "xyz"[np.argmax(np.array(row[:3], float))]] for row in read_rows(picks)]
    assert {row[3] for row in rows} == {*"xyz"}
    write_rows(picks, [[*"abc", "label"], *rows])
    assert cli("init", data, picks, "--out", tmp_path / "recipe.toml")[0] == 0


def test_suggest_says_which_column_it_takes_for_labels_and_has_the_options_that_it_advises(data, cli):
    rows = [[*row[:3], row[3] * (at < 30)] for at, row in enumerate(read_rows(data))]
    rows[2][3] = "nroth"
    write_rows(data, [[*"abc", "site"], *rows])
    command = ["suggest", data, "--count", 3]
    status, _, error = cli(*command)
    assert status == 2 and "--classes=north,nroth,south" in error
    status, out, error = cli(*command, "--classes=north,nroth,south")
    assert status == 0 and out.startswith("a,b,c,site\n") and "'site' is taken for the labels" in error
    status, out, error = cli(*command, "--label", "kind", "--inputs", "a,b")
    assert status == 0 and out.startswith("a,b,c,site,kind\n") and "is taken" not in error
    assert "Leave them out" in cli("suggest", data.parent, "--input", data, "--label", "kind")[2]
