"""A store that follows its owner's file."""

import shutil
from contextlib import closing

import pytest
from helpers import classifier_of, write_pictures, write_rows

from fewfed import InputError
from fewfed.client.held.holdings import Holdings
from fewfed.client.held.intake import row_id, take_answers
from fewfed.client.held.labels import Labels
from fewfed.client.held.store import Store
from fewfed.client.settings import DeviceSettings
from fewfed.common.data.examples import Example
from fewfed.common.models.cache import Cache
from fewfed.common.models.features import Features
from fewfed.common.recipe.schema import Task

TASK = Task(inputs="text", kind="text", labels={"fruit": "fruit", "animal": "animal"})


@pytest.fixture
def held(tmp_path):
    (data := tmp_path / "owner" / "data").parent.mkdir()
    settings = DeviceSettings(name="a", folder=tmp_path, board="pi4", progress_file=tmp_path / "p", data=data)
    with closing(Store(tmp_path / "device")) as store, closing(Cache(tmp_path / "device", 10**8)) as cache:
        yield Holdings(settings, store, cache)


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
    list(features.outputs(remember=True))
    kept, gone = (features.prepared(at).frozen for at in (0, 1))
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
    assert saved(held, ["fig", ""], ["cat", ""]) == {1: ("fig", None), 3: ("cat", "animal")}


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
    assert list(held.store.gold().values()) == ["blots", "across"] and held.store.sizes() == (2, 2)


def test_scoring_a_model_never_changes_the_task(held):
    saved(held, ["cat", ""])
    held.admit(TASK.model_copy(update={"labels": {"a": ["a"], "b": ["b"]}}))
    with pytest.raises(InputError, match="other columns"):
        held.admit(TASK.model_copy(update={"inputs": ["label"], "label_column": "text"}))
    assert (held.task, held.store.inputs(1, ["text"])) == (TASK, ("cat",))
