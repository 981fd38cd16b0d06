"""A store that follows its owner's file."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
from helpers import classifier_of, write_pictures, write_rows

from fewfed import InputError
from fewfed.client.settings import DeviceSettings
from fewfed.client.storage.intake import row_id, take_answers
from fewfed.client.storage.local_data import LocalData
from fewfed.client.storage.store import Labels, Store
from fewfed.common.backends.torch import batches
from fewfed.common.data.examples import Example, tag_of
from fewfed.common.models.bundle import DESCRIPTION
from fewfed.common.models.cache import Entry, FeatureCache
from fewfed.common.models.features import Features
from fewfed.common.recipe.schema import Task

TASK = Task(inputs="text", kind="text", labels={"fruit": "fruit", "animal": "animal"})


@pytest.fixture
def clock(monkeypatch):
    """It moves only when something sleeps."""
    now = [1e9]
    clock = SimpleNamespace(time=lambda: now[0], sleep=lambda seconds: now.append(now.pop() + seconds))
    for module in ("datafile", "local_data"):
        monkeypatch.setattr(f"fewfed.client.storage.{module}.time", clock, raising=False)
    return clock


@pytest.fixture
def held(tmp_path, clock):
    (data := tmp_path / "owner" / "data").parent.mkdir()
    settings = DeviceSettings(name="a", folder=tmp_path, board="pi4", progress_file=tmp_path / "p", data=data)
    with (
        closing(Store(tmp_path / "device")) as store,
        closing(FeatureCache(tmp_path / "device", 10**8)) as cache,
    ):
        yield LocalData(settings, store, cache)


def saved(held, *rows):
    write_rows(held.settings.data, [["text", "label"], *rows])
    held.adopt(TASK)
    gold = held.store.gold()
    return {
        at: (held.store.inputs(at, ["text"])[0], gold.get(at))
        for at in sorted([*gold, *held.store.pool().tolist()])
    }


def test_rows_keep_their_ids_as_the_file_changes(held):
    saved(held, ["fig", ""], ["cat", "Animal"], ["fig", ""], ["owl", "fruit"])
    assert saved(held, ["red", "colour"], ["owl", ""], ["fig", "fruit"], ["cat", "animal"]) == {
        1: ("fig", "fruit"),
        2: ("cat", "animal"),
        4: ("owl", None),
        5: ("red", "colour"),
    }
    assert Labels.of(held.store, TASK).unknown == 1
    renamed = Task(inputs="text", labels={"plant": "a", "colour": "b"}, renamed={"Fruit": "plant"})
    assert Labels.of(held.store, renamed).gold == {1: "plant", 5: "colour"}


def test_a_deleted_row_leaves_the_store_and_the_cache(held, tiny_model, tmp_path):
    saved(held, ["fig", ""], ["a secret owl", ""])
    features = Features(classifier_of(tiny_model), [("fig",), ("a secret owl",)], cache=held.cache)
    list(features.outputs(cache_outputs=True))
    kept, gone = (batches.prepared(features, at).frozen for at in (0, 1))
    epoch = held.store.epoch
    saved(held, ["fig", ""])
    on_disk = b"".join(path.read_bytes() for path in (tmp_path / "device").iterdir())
    assert kept in on_disk and gone[:64] not in on_disk and b"secret" not in on_disk
    assert held.store.epoch > epoch


def test_an_answer_outlives_a_half_saved_file_and_fits_no_other_row(held):
    saved(held, ["fig", ""], ["cat", ""])
    answers = {row_id(2, ("cat",)): "animal", row_id(1, ("owl",)): "animal", row_id(9, ("cat",)): "fruit"}
    assert take_answers(held.store, TASK, answers) == 1
    assert saved(held, ["fig", ""]) == {1: ("fig", None)}
    assert saved(held, ["fig", ""], ["cat", ""]) == {1: ("fig", None), 2: ("cat", "animal")}


def test_an_answer_waits_for_a_row_that_is_away_and_the_row_has_its_id_again(held):
    saved(held, ["fig", ""], ["cat", ""])
    assert saved(held, ["fig", ""], ["owl", ""]).keys() == {1, 3}
    assert take_answers(held.store, TASK, {row_id(2, ("cat",)): "animal", row_id(2, ("hen",)): "x"}) == 1
    assert saved(held, ["cat", ""], ["cat", ""], ["fig", ""]) == {
        1: ("fig", None),
        2: ("cat", "animal"),
        4: ("cat", "animal"),
    }


@pytest.mark.parametrize("content", [None, "", "\n", "text,label\n", "folder"])
def test_a_missing_or_empty_file_is_a_fault_and_nothing_is_lost(held, clock, caplog, content):
    before = saved(held, ["fig", ""], ["cat", "animal"])
    held.cache.put([Entry(b"key", b"value", tag_of(("cat",)))])
    (data := held.settings.data).unlink()
    if content is not None:
        data.mkdir() if content == "folder" else data.write_text(content)
    for _ in range(2):
        assert (fault := held.fault()) and str(data) not in fault
        clock.sleep(86400)
    assert held.store.sizes() == (2, 1) and caplog.text.count(str(data)) == 1
    data.rmdir() if content == "folder" else None
    assert saved(held, ["fig", ""], ["cat", "animal"]) == before
    assert held.fault() is None and held.cache.get([b"key"])


def test_a_run_uses_the_stored_rows_of_a_missing_file_but_not_under_other_columns(held):
    saved(held, ["fig", ""])
    held.settings.data.unlink()
    held.adopt(TASK)
    with pytest.raises(InputError, match="data file is missing"):
        held.adopt(TASK.model_copy(update={"inputs": ["body"]}))
    assert (held.task, held.store.inputs(1, ["text"])) == (TASK, ("fig",))


def test_a_file_that_is_cut_for_a_moment_loses_nothing(held, clock):
    before = saved(held, *(rows := [["fig", ""], ["cat", ""], ["owl", ""]]))
    held.cache.put([Entry(b"key", b"value", tag_of(("owl",)))])
    for _ in range(3):
        write_rows(held.settings.data, [["text", "label"], rows[0]])
        held.refresh(), clock.sleep(30), held.refresh()
        assert held.store.sizes() == (3, 0)
        assert saved(held, *rows) == before and held.cache.get([b"key"])
        clock.sleep(600)


def test_a_deleted_row_goes_from_a_file_that_never_stops_changing(held, clock):
    saved(held, ["fig", ""], ["secret", ""])
    for count in range(1, 4):
        write_rows(held.settings.data, [["text"], ["fig"], *([f"new {at}"] for at in range(count))])
        held.refresh(), clock.sleep(30)
    assert held.store.pool().tolist() == [1, 3, 4, 5]


def test_a_device_that_is_only_fed_is_at_no_fault_until_it_has_had_a_file(held, tmp_path):
    kit = replace(held, settings=held.settings.model_copy(update={"data": tmp_path / "data.csv"}))
    kit.adopt(TASK)
    assert kit.fault() is None and held.fault()
    saved(kit, ["fig", ""])
    kit.settings.data.unlink()
    assert kit.fault()


def test_a_model_can_serve_if_the_rows_have_its_columns(held):
    def reads(**changes):
        return not held.unreadable_by(TASK.model_copy(update=changes))

    write_rows(held.settings.data, [["text", "title"], ["fig", "a"]])
    assert reads(inputs=["title"]) and not reads(inputs=["body"])
    held.adopt(TASK)
    assert reads() and reads(inputs=["title"]) and not reads(inputs=["body"])
    assert not reads(kind="numbers") and not reads(length=7)
    held.store.add(["text"], [Example(("fed",))])
    assert reads(inputs=["Text"]) and not reads(inputs=["title"])


@pytest.mark.parametrize(
    ("content", "message"),
    [("a secret,b\nc,d\n", "its data has no column 'text'"), ('text\nfig\n"a secret', "cannot be read")],
)
def test_a_bad_file_changes_nothing_and_is_not_quoted_to_the_server(held, content, message):
    saved(held, ["cat", ""])
    held.settings.data.write_text(content)
    with pytest.raises(InputError, match=message) as raised:
        held.adopt(TASK)
    assert "secret" not in str(raised.value) and held.store.inputs(1, ["text"]) == ("cat",)


def test_fed_rows_hold_a_device_to_its_columns(held):
    saved(held, ["cat", ""])
    held.store.add(["text"], [Example(("fig",))])
    with pytest.raises(InputError, match="stored with other columns"):
        held.adopt(TASK.model_copy(update={"inputs": ["label"], "label_column": "text"}))


def test_a_task_cannot_lead_a_device_to_other_files(held, tmp_path):
    write_pictures(tmp_path / "private", 1), write_pictures(tmp_path / "owner", 1)
    cells = ["across/0.png", "../private/across/0.png", tmp_path / "private/across/0.png"]
    write_rows(held.settings.data, [["text"], *zip(cells)])
    held.adopt(TASK.model_copy(update={"kind": "image"}))
    assert held.store.sizes() == (1, 0)


def test_a_picture_is_labelled_by_moving_it(held):
    folder, task = write_pictures(held.settings.data, 2), Task(inputs="image", kind="image")
    shutil.move(folder / "across/0.png", folder)
    held.adopt(task)
    assert list(held.store.gold().values()) == ["blots"] and held.store.sizes() == (2, 1)
    shutil.move(folder / "0.png", folder / "across")
    held.adopt(task)
    assert held.store.gold() == {1: "across", 2: "blots"} and held.store.sizes() == (2, 2)


def test_a_picture_that_a_table_names_is_taken_when_it_comes(held):
    folder, task = write_pictures(held.settings.data.parent, 2), TASK.model_copy(update={"kind": "image"})
    write_rows(held.settings.data, [["text"], ["across/0.png"], ["late/1.png"]])
    held.adopt(task)
    assert held.store.sizes() == (1, 0)
    (folder / "blots").rename(folder / "late")
    held.refresh()
    assert held.store.sizes() == (2, 0)


def test_scoring_a_model_never_changes_the_task(held):
    saved(held, ["cat", ""])
    held.admit(TASK.model_copy(update={"labels": {"a": ["a"], "b": ["b"]}}))
    with pytest.raises(InputError, match="other columns"):
        held.admit(TASK.model_copy(update={"inputs": ["label"], "label_column": "text"}))
    assert (held.task, held.store.inputs(1, ["text"])) == (TASK, ("cat",))


def test_a_store_that_has_lost_its_task_takes_the_served_models(held):
    (description := held.settings.folder / "served" / "model" / DESCRIPTION).parent.mkdir(parents=True)
    (held.settings.folder / "served" / "served.json").write_text('{"level": null}')
    description.write_text("{")
    assert held.task is None
    under = {"name": "tiny", "revision": None, "fingerprint": "0"}
    model = {"format": 1, "task": TASK.model_dump(mode="json"), "pretrained": under, "tune": {}}
    description.write_text(json.dumps(model))
    assert held.require_task() == TASK
    assert "other columns" in held.unreadable_by(Task(inputs="title", labels=TASK.labels))
    held.adopt(TASK)
    assert held.store.note("task")


def test_only_a_changed_or_emptied_label_counts_as_a_correction(held):
    tokens = []
    for labels in [
        ("fruit", ""),
        ("Fruit", "fruit"),
        ("fruit", "animal"),
        ("fruit", "animal"),
        ("", "animal"),
    ]:
        saved(held, *zip(["fig", "cat"], labels, strict=True))
        tokens.append(held.store.correction)
    take_answers(held.store, TASK, {row_id(2, ("cat",)): "fruit"})
    assert tokens[:2] == [None, None] and tokens[2] == tokens[3]
    assert len({*tokens, held.store.correction}) == 4
    held.store.verify()
