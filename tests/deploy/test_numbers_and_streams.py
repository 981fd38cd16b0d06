"""Whole runs on vectors and series, on engine inline."""

import json

import pytest
from helpers import lines_of, write_number_project

import fewfed


@pytest.fixture
def recipe(tmp_path):
    return write_number_project(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        ["method=auto", "model=linear", "split.labels=30"],
        ["method=fl2", "split.labels=30", "split.labels_at=server", "rounds=2"],
        ["method=fedavg"],
        ["method=ode"],
        ["method=ode", "keep.weights=class", "keep.gradient=head", "stream.order=class", "stream.period=5"],
        ["method=ode", "keep.gradient=exact"],
        *(["method=reservoir", f"keep.rule={rule}"] for rule in ["fedbalancer", "sld", "all"]),
    ],
    ids=str,
)
def test_it_learns_from_columns_of_any_scale_with_gaps(run, settings):
    assert run(*settings)["accuracy"] > 0.85


def test_the_scale_travels_with_the_model(run, tmp_path):
    run("method=fedavg")
    assert lines_of(tmp_path / "run")[0]["stage"] == "scale"
    rows = [{"tiny": 0.003, "huge": None}, {"tiny": "0", "huge": "5003000"}]
    assert [row["prediction"] for row in fewfed.load(tmp_path / "run").predict(rows)] == ["b", "c"]


def test_series(tmp_path):
    recipe = write_number_project(tmp_path, length=16)
    summary = fewfed.run(
        recipe, tmp_path / "run", engine="inline", overrides=["model=cnn1d", "method=fedavg"]
    )
    assert summary["accuracy"] > 0.85


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model=cnn1d"], "columns of lists"),
        (['model=""', "task.inputs=huge"], "the columns hold numbers"),
        (["method=fedavg", "stream.capacity=5"], 'choose "ode"'),
    ],
)
def test_refusals(run, settings, message):
    with pytest.raises(fewfed.InputError, match=message):
        run(*settings)


def test_a_frozen_body_is_the_same_everywhere_whatever_the_seed(run, tmp_path):
    summary = run("method=moments", "tune.rule=head", "seed=3")
    rows = [json.loads(line) | {7: "any key"} for line in (tmp_path / "test.jsonl").read_text().splitlines()]
    answers = fewfed.load(tmp_path / "run").predict(rows)
    assert sum(row["prediction"] == row["label"] for row in answers) / 90 == summary["accuracy"] > 0.85
