"""Whole runs on vectors and series, on engine inline."""

import json
import re

import numpy as np
import pytest
import tomli_w
from helpers import lines_of, write_number_project, write_rows

import fewfed
from fewfed.common.portable.model import Model
from fewfed.deploy.workflows.export import export

pytestmark = pytest.mark.slow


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
        [
            "method=ode",
            "keep.rule=valuable",
            "keep.weights=class",
            "keep.gradient=head",
            "stream.order=class",
            "stream.period=5",
        ],
        ["method=ode", "keep.rule=valuable", "keep.gradient=exact"],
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
        (["model=cnn1d"], "reads lists of at least 8 values"),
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


def write_readings(folder, inputs=("noise", "mode", "firmware", "unused", "site")):
    """Only `mode` tells the class. `firmware` and `site` are constant, and `unused` is empty."""
    noise = np.random.default_rng(0).standard_normal(90).round(2)
    modes = [("eco", "fine"), (" ECO", "fine"), ("Boost", "hot")] * 30
    rows = [[value, mode, 3.1, "", "north", label] for value, (mode, label) in zip(noise, modes, strict=True)]
    rows[4][0] = "ERR"
    header = ["noise", "mode", "firmware", "unused", "site", "label"]
    write_rows(folder / "train.csv", [header, *rows, ["NA", "", "", "", "", "hot"]])
    words = {"mode": ["eco", "boost", "idle"], "site": ["north", "south"]}
    task = {"kind": "numbers", "inputs": inputs, "categories": {k: words[k] for k in words if k in inputs}}
    recipe = {"model": "mlp", "threads": 1, "task": task, "data": {"train": "train.csv", "test": "train.csv"}}
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe | {"split": {"devices": 2}}))


@pytest.mark.parametrize(
    "settings",
    [["method=fedavg"], ["method=fedavg", "task.scale=log"], ["method=ode"], ["method=auto", "model=linear"]],
    ids=str,
)
def test_words_are_inputs_and_what_training_never_varied_has_no_effect(run, tmp_path, settings):
    write_readings(tmp_path)
    assert run(*settings)["accuracy"] == 1
    usual = {"noise": 0.125, "mode": "boost ", "firmware": 3.1, "unused": None, "site": "north"}
    changes = [{}, {"firmware": 2024}, {"unused": -1e6}, {"site": "south"}, {"site": "new"}]
    missing = [{"mode": "turbo"}, {"mode": ""}, {"noise": "ERR"}, {"noise": None}]
    nothing = [dict.fromkeys(usual) | {"mode": "turbo"}, {"nosie": 1}]
    rows = [usual | change for change in changes + missing] + nothing
    export(tmp_path / "run", tmp_path / "exported")
    with pytest.warns(UserWarning, match="'noise': 'ERR'"):
        exported = Model(tmp_path / "exported").predict(rows)
    ours = fewfed.load(tmp_path / "run").predict(rows)
    for answers in (ours, exported):
        assert [row["prediction"] for row in answers[:5] + answers[-2:]] == ["hot"] * 5 + [None] * 2
        sure = [row["confidence"] for row in answers]
        assert sure == pytest.approx([sure[0]] * 5 + [sure[5]] * 2 + [sure[7]] * 2 + [None] * 2)
        assert sure == pytest.approx([row["confidence"] for row in ours], abs=1e-5)


def test_a_table_of_categories_alone(run, tmp_path):
    write_readings(tmp_path, ["mode"])
    assert run("method=fedavg")["accuracy"] == 1


def test_a_constant_column_has_no_effect_on_a_series_or_after_a_run_in_which_it_varied(run, tmp_path):
    write_number_project(tmp_path, length=16)
    settings = "model=cnn1d", "method=fedavg", "rounds=1", 'task.inputs=["tiny", "huge"]'
    run(*settings, out="first")
    rows = [json.loads(line) for line in (tmp_path / "train.jsonl").read_text().splitlines()]
    (tmp_path / "train.jsonl").write_text("\n".join(json.dumps(row | {"huge": [3.1] * 16}) for row in rows))
    run(*settings, start_from=tmp_path / "first")
    same, other = fewfed.load(tmp_path / "run").predict([rows[0] | {"huge": [n] * 16} for n in (3.1, 2024)])
    assert same["confidence"] == pytest.approx(other["confidence"])


def test_predict_names_bad_cells_and_counts_the_rows_that_it_leaves_empty(run, cli, tmp_path):
    write_readings(tmp_path, ["noise", "mode"])
    run("method=fedavg")
    (tmp_path / "new.csv").write_text("id,noise,mode\n1,ERR,eco\n2,NA,\n3,0.5\n4,,\n5,0.5,boost\n")
    status, output, errors = cli("predict", tmp_path / "run", "--input", tmp_path / "new.csv")
    assert [line.split(",")[3] for line in output.splitlines()[1:]] == ["fine", "", "", "", "hot"]
    assert status == 0 and "row 2, column 'noise': 'ERR'" in errors
    assert re.search("2 rows .* no input .* rows 3, 5", errors) and re.search("1 row .* fewer .* 4", errors)
