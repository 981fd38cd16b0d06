"""The default method, end to end on engine inline."""

import csv
from contextlib import closing

import pytest
from helpers import lines_of, write_pictures

import fewfed
from fewfed.client.storage.store import Store
from fewfed.common.data.examples import Example
from fewfed.common.flower.grid import InlineGrid
from fewfed.common.recipe.reading import read_recipe
from fewfed.deploy.simulation.tiny import TOPICS
from fewfed.deploy.workflows.dataset import load_dataset
from fewfed.server.run.job import Joining


def test_a_file_and_its_columns_are_enough(recipe, tmp_path):
    recipe.write_text(
        'model = "tiny-model"\n[task]\ninputs = ["text"]\n[data]\ntrain = "train.csv"\ntest = "test.csv"'
    )
    summary = fewfed.run(recipe, tmp_path / "run", engine="inline", quiet=True)
    low, high = summary["estimated_accuracy_interval"]
    assert (summary["method"], summary["zero_shot_accuracy"]) == ("auto", None)
    assert summary["accuracy"] > 0.8 and low < summary["estimated_accuracy"] <= high
    assert {line["stage"] for line in lines_of(tmp_path / "run")} == {"moments", "teaching"}
    assert fewfed.load(tmp_path / "run").classes == ["animal", "colour", "fruit"]


@pytest.mark.parametrize(
    ("task", "train", "model"),
    [
        ('inputs = "text"', "train.csv", "e5-small-v2"),
        ('template = "{text} {mask}"', "train.csv", "roberta-base"),
        ('inputs = "image"', "pictures", "dinov2-small"),
    ],
)
def test_the_default_model_suits_the_task(recipe, task, train, model):
    write_pictures(recipe.with_name("pictures"), 6)
    recipe.write_text(f'[task]\n{task}\n[data]\ntrain = "{train}"')
    assert load_dataset(read_recipe(recipe)).recipe.model.endswith(model)


def test_moments_reads_each_text_once_and_does_not_mind_the_split(run, tmp_path):
    rows = list(csv.DictReader((tmp_path / "test.csv").read_text().splitlines()))
    splits = {
        "one": ["split.devices=1"],
        "many": ["split.devices=20", "split.class_skew=0.1"],
        "server": ["split.labels_at=server"],
    }
    confidences = []
    for out, split in splits.items():
        assert run("method=moments", "precision=fp32", *split, out=out)["accuracy"] > 0.7
        assert [line["flops"] > 0 for line in lines_of(tmp_path / out)] == [True] + [False] * 5
        confidences.append([row["confidence"] for row in fewfed.load(tmp_path / out).predict(rows)])
    assert confidences[1] == pytest.approx(confidences[0], abs=1e-3)
    assert confidences[2] == pytest.approx(confidences[0], abs=1e-3)


def test_with_no_gold_labels_there_is_a_model_and_no_estimate(run):
    summary = run("method=auto", "split.labels=0")
    assert summary["estimated_accuracy"] is summary["gold_only_accuracy"] is summary["tuning_kept"] is None
    assert summary["devices_contributed"] == 2


@pytest.mark.parametrize("settings", [["method=fedavg"], ["method=auto", "task.prompt=false"]], ids=str)
def test_with_nothing_to_learn_from_the_run_is_refused(run, settings):
    with pytest.raises(fewfed.InputError, match="No row has a label"):
        run("split.labels=0", *settings)


def test_a_late_device_and_late_rows_are_folded_in(run, tmp_path, monkeypatch):
    rounds = tmp_path / "run" / "rounds.jsonl"
    added = []

    def node_ids(grid):
        if not rounds.read_text():
            return list(grid.nodes)[:1]
        if not added:
            with closing(Store(tmp_path / "run" / "checkpoint" / "work" / "devices" / "device-1")) as store:
                added.extend([Example(("cat dog owl hen",), "animal")] * 240)
                store.add(["text"], added)
        return list(grid.nodes)

    monkeypatch.setattr(InlineGrid, "get_node_ids", node_ids)
    monkeypatch.setattr("fewfed.deploy.engines.engine.Engine.joining", lambda *_: Joining(awaited=1))
    summary = run("method=moments")
    assert [len(line["devices"]) for line in lines_of(tmp_path / "run")][:2] == [1, 2]
    assert summary["class_shares"][1] == pytest.approx((240 + 40) / 360, abs=0.1)


def test_a_hundred_classes_with_names_of_several_words(run, recipe, tmp_path):
    words = [
        "apple",
        "pear",
        "plum",
        "fig",
        "lime",
        "cat",
        "dog",
        "owl",
        "fox",
        "hen",
        "red",
        "blue",
        "green",
        "pink",
        "grey",
    ]
    names = [f"{first} {second}" for at, first in enumerate(words) for second in words[:at]][:100]
    for file, fillers in {"train.csv": ["the", "a", "one", "some"], "test.csv": ["very"]}.items():
        (tmp_path / file).write_text(
            "text,label\n"
            + "".join(f"{filler} {name} {name},{name}\n" for name in names for filler in fillers)
        )
    recipe.write_text(
        recipe.read_text().replace('fruit = "fruit"\nanimal = "animal"\ncolour = "colour"\n', "")
    )
    assert run("method=moments", "split.labels=200", "split.balanced=true")["accuracy"] > 0.5


def test_a_text_with_no_input_is_neither_learnt_nor_answered(run, tmp_path):
    before = run("method=moments", out="before")
    for name in ("train.csv", "test.csv"):
        with (tmp_path / name).open("a") as file:
            file.write(f" ,{next(iter(TOPICS))}\n" * 5)
    after = run("method=moments")
    assert [after[key] for key in ("model_sha256", "accuracy")] == [
        before["model_sha256"],
        before["accuracy"],
    ]
    answers = fewfed.load(tmp_path / "run").predict([{"text": "cat"}, {"text": " "}, {"txet": "cat"}])
    assert [(row["prediction"], row["confidence"]) == (None, None) for row in answers] == [False, True, True]
