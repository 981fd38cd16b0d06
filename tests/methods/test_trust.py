"""Unfamiliar rows, runners-up, the audit and a model's mistakes, through the commands."""

import csv
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import write_rows

import fewfed
from fewfed.common.data.examples import Example
from fewfed.common.models.bundle import read_tensors
from fewfed.common.portable import model as stock
from fewfed.common.portable import onnx_model
from fewfed.deploy.workflows.audit import _surely_new
from fewfed.deploy.workflows.export import export
from fewfed.deploy.workflows.init import write_recipe
from fewfed.server.run.folder import RunFolder

CLASSES, COLUMNS, PLANTED = ["low", "middle", "high"], ["a", "b", "c", "d"], [0, 1, 2]
NINES = dict.fromkeys(COLUMNS, 9999)


def table(count, seed):
    random = np.random.default_rng(seed)
    values = 20 + 4 * (np.arange(count) % 3)[:, None] + random.normal(size=(count, 4))
    return [[*row, CLASSES[at % 3]] for at, row in enumerate(values.round(3).tolist())]


def records(rows):
    return [dict(zip(COLUMNS, row, strict=False)) for row in rows]


def flags(model, rows):
    return [row["unfamiliar"] for row in model.predict(rows)]


def train(folder, out, *overrides):
    recipe, overrides = folder / "recipe.toml", [f"data.test={folder / 'test.csv'}", *overrides]
    return fewfed.run(recipe, folder / out, engine="inline", overrides=overrides, quiet=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A table, of whose 45 labels the first three are wrong."""
    folder, rows = tmp_path_factory.mktemp("trust"), table(300, 0)
    for at, row in enumerate(rows):
        row[-1] = CLASSES[(at + 1) % 3] if at in PLANTED else row[-1] if at < 45 else ""
    write_rows(folder / "train.csv", [[*COLUMNS, "label"], *rows])
    test = table(30, 1)
    test[3][-1] = test[6][-1] = "high"
    write_rows(folder / "test.csv", [[*COLUMNS, "label"], *test])
    write_recipe([str(folder / "train.csv")], folder / "recipe.toml")
    train(folder, "run", "split.devices=1")
    return folder


def test_a_row_of_nines_is_flagged_and_few_others_are_however_the_rows_are_split(folder):
    rows = [NINES, {}, *records(table(400, 2))]
    nines, empty, *usual = found = flags(fewfed.load(folder / "run"), rows)
    assert (nines, empty) == (True, None) and 0 < np.mean(usual) < 0.08
    assert train(folder, "ten", "split.devices=10", "split.class_skew=0.1")["masked"]
    assert flags(fewfed.load(folder / "ten"), rows) == found


def test_both_exports_flag_the_same_rows(folder, tmp_path):
    rows = [NINES, {"a": 20, "b": None, "c": None, "d": None}, *records(table(100, 2))]
    for format, kind in {"onnx": onnx_model.Model, "transformers": stock.Model}.items():
        export(folder / "run", tmp_path / format, format=format)
        assert flags(kind(tmp_path / format), rows) == flags(fewfed.load(folder / "run"), rows)


@pytest.mark.slow
def test_a_model_whose_tuning_is_kept_describes_its_tuned_features(run, tmp_path, monkeypatch):
    def clear_gain(_):
        yield from ()
        return SimpleNamespace(count=99, mean=1, error=0)

    monkeypatch.setattr("fewfed.strategies.auto.teaching.held_out_gain", clear_gain)
    settings = ["method=auto", "rounds=1", "split.labels=60", "update.rate=0.03", "precision=fp32"]
    assert run(*settings)["tuning_kept"]
    rows = csv.DictReader((tmp_path / "train.csv").read_text().splitlines())
    found = fewfed.load(tmp_path / "run").predictions(rows, keep_features=True)
    centre = np.mean([each.features for _, each in found], axis=0)
    assert read_tensors(tmp_path / "run")["usual_centre"] == pytest.approx(centre, abs=5e-3)
    assert sum(each.unfamiliar for _, each in found) < 0.05 * len(found)


def test_predict_gives_the_flag_and_then_the_runners_up(folder, cli, tmp_path):
    rows = [[*COLUMNS, "unfamiliar"], [24] * 4 + ["mine"], [9999] * 4 + [""], [""] * 4 + ["x"]]
    command = ["predict", folder / "run", "--input", write_rows(tmp_path / "new.csv", rows), "--top"]
    header, usual, nines, empty = csv.reader(cli(*command, 9)[1].splitlines())
    added = "prediction confidence unfamiliar prediction_2 confidence_2 prediction_3 confidence_3"
    assert header[4:] == ["input_unfamiliar", *added.split()]
    assert (usual[5], usual[7], nines[7], empty[5:]) == ("middle", "false", "true", [""] * 7)
    confidences = [float(usual[at]) for at in (6, 9, 11)]
    assert sum(confidences) == pytest.approx(1, abs=1e-3) and confidences == sorted(confidences)[::-1]
    assert {usual[8], usual[10]} == {"low", "high"} and cli(*command, 0)[0] == 2
    assert list(fewfed.load(folder / "run").predict([NINES], top=2)[0])[4:] == added.split()[:5]


def test_no_two_columns_share_a_name_however_often_a_file_has_been_classified(folder, cli, tmp_path):
    rows = [[*COLUMNS, "input_prediction", "prediction"], [24] * 4 + ["first", "second"]]
    out = cli("predict", folder / "run", "--input", write_rows(tmp_path / "new.csv", rows))[1]
    [row] = csv.DictReader(out.splitlines())
    assert [row[f"{'input_' * times}prediction"] for times in range(3)] == ["middle", "first", "second"]


def test_a_stuck_sensor_is_flagged_at_a_level_that_is_usual(tmp_path):
    def window(at):
        wave = np.sin(np.arange(32) * (0.3 + at % 2) + random.uniform(0, 6)) * random.uniform(0.01, 1)
        return {name: (wave + random.normal(0, 0.02, 32)).tolist() for name in "xy"}

    random = np.random.default_rng(0)
    lines = (json.dumps(window(at) | {"label": "ab"[at % 2]}) for at in range(120))
    (tmp_path / "train.jsonl").write_text("\n".join(lines))
    write_recipe([str(tmp_path / "train.jsonl")], tmp_path / "recipe.toml")
    fewfed.run(tmp_path / "recipe.toml", tmp_path / "run", engine="inline", overrides=["split.devices=1"])
    model, rows = fewfed.load(tmp_path / "run"), list(map(window, range(40)))
    assert np.mean(flags(model, rows)) < 0.15
    assert all(flags(model, [row | {"y": [0.001] * 32} for row in rows]))


@pytest.mark.parametrize("network", [False, True])
def test_the_audit_finds_wrong_labels_that_the_run_has_fitted(folder, cli, network):
    run = folder / ("network" if network else "run")
    if network:  # which also cannot tell what is unfamiliar
        train(folder, "network", "method=fedavg", "model=mlp", "rounds=2", "split.devices=1")
        assert flags(fewfed.load(run), [NINES]) == [None]
    status, out, _ = cli("audit", run, "--input", folder / "train.csv")
    header, *rows = csv.reader(out.splitlines())
    assert (status, header, len(rows)) == (0, [*COLUMNS, "label", "suggested", "doubt"], 45)
    planted = {(str(row[0]), row[-1]) for row in table(300, 0)[:3]}
    assert {(row[0], row[-2]) for row in rows[:3]} == planted
    assert (doubts := [float(row[-1]) for row in rows]) == sorted(doubts, reverse=True)


def test_the_audit_of_a_few_new_rows_uses_the_model_and_puts_a_misspelt_label_first(folder, cli, tmp_path):
    rows = table(6, 3)
    rows[4][-1], rows[2][-1] = "midle", "low"
    command = ["audit", folder / "run", "--input", tmp_path / "few.csv", "--output", tmp_path / "out.csv"]
    write_rows(tmp_path / "few.csv", [[*COLUMNS, "label"], *rows])
    assert cli(*command)[0] == cli(*command)[0] == 0
    found = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [(row["label"], row["suggested"]) for row in found[:2]] == [("midle", "middle"), ("low", "high")]
    (tmp_path / "out.csv").write_text("corrected by a person")
    assert cli(*command)[0] == 2
    write_rows(tmp_path / "few.csv", [[*COLUMNS, "label"], [1, 2, 3, 4, ""]])
    assert "Label some" in cli(*command[:4])[2]


def test_the_audit_takes_no_row_for_new_if_an_earlier_run_may_have_fitted_it(folder, cli, tmp_path):
    old = shutil.copytree(folder / "run", tmp_path / "old")
    (old / "fitted.safetensors").unlink()  # as in format 1
    for earlier, known in {folder / "run": True, old: False}.items():
        mine, later = tmp_path / f"mine-{known}", tmp_path / f"later-{known}"
        assert cli("adapt", earlier, "--input", folder / "test.csv", "--out", mine)[0] == 0
        settings = ["--set", "split.devices=1", "--engine", "inline"]
        assert cli("run", folder / "recipe.toml", "--out", later, "--from", earlier, *settings)[0] == 0
        for run in (mine, later):
            assert _surely_new(RunFolder(run), [Example(("unseen",))]).tolist() == [known]


def test_evaluate_shows_confusions_wrong_rows_and_what_setting_aside_gains(folder, cli, tmp_path):
    command = ["evaluate", folder / "run", "--input", folder / "test.csv"]
    found = json.loads(text := cli(*command, "--json", "--output", tmp_path / "wrong.csv")[1])
    assert found["confused"] == [{"class": "high", "taken_for": "low", "rows": 2}]
    assert {each["row"] for each in found["wrong"]} == {5, 8}
    assert found["set_aside"][0] == {"share": 0, "below": 0, "accuracy": pytest.approx(28 / 30)}
    cell = str(table(30, 1)[3][0])
    assert cell not in text and cell in (tmp_path / "wrong.csv").read_text()
    assert all(each in cli(*command)[1] for each in (cell, "Most confused"))
    between = [[*[value] * 4, CLASSES[0]] for value in np.linspace(21, 23, 21).tolist()]  # some are unsure
    write_rows(unsure := tmp_path / "unsure.csv", [[*COLUMNS, "label"], *between])
    assert "Least sure set aside" in cli("evaluate", folder / "run", "--input", unsure)[1]


def test_a_report_holds_rows_only_when_asked_and_then_as_text(folder, cli, tmp_path):
    rows = table(30, 1)
    rows[3][-1] = "<b>odd</b>"
    source, cell = write_rows(tmp_path / "own.csv", [[*COLUMNS, "label"], *rows]), str(rows[3][0])
    assert "holds rows" in cli("report", folder / "run", "--input", source)[1]
    usual, own = ((folder / "run" / name).read_text() for name in ("report.html", "report-with-rows.html"))
    assert "Accuracy of the rest" in usual and cell not in usual
    assert cell in own and "&lt;b&gt;odd" in own and "<b>odd" not in own


def test_of_150_classes_the_weakest_and_the_most_confused_come_first(folder, cli, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    confusion = [[at, at, 9] for at in range(150)] + [[77, 140, 30]]
    many = {"classes": [f"intent {at}" for at in range(150)], "confusion": confusion}
    (run / "summary.json").write_text(json.dumps(json.loads((run / "summary.json").read_text()) | many))
    assert cli("report", run)[0] == 0
    shown, _, rest = (run / "report.html").read_text().partition("The other 138")
    assert shown.count("<td>intent ") == 12 and "<td>intent 77<" in shown
    assert '<td>intent 77</td><td class="words">intent 140</td><td>30</td>' in rest


def test_the_wrong_rows_of_a_number_are_ranked_by_how_far_off_they_are(cli, tmp_path):
    for name, seed in {"train": 0, "test": 1}.items():
        rows = [[*row[:4], 5 if seed and at == 8 else row[0]] for at, row in enumerate(table(60, seed))]
        write_rows(tmp_path / f"{name}.csv", [[*COLUMNS, "label"], *rows])
    keys = 'method = "fedavg"\nmodel = "linear"\ndata.train = "train.csv"\ntask.range = [0, 40]'
    (tmp_path / "recipe.toml").write_text(keys)
    train(tmp_path, "run")
    arguments, out = [tmp_path / "run", "--input", tmp_path / "test.csv"], tmp_path / "wrong.csv"
    assert cli("evaluate", *arguments, "--output", out)[0] == cli("report", *arguments)[0] == 0
    wrong = list(csv.DictReader(out.read_text().splitlines()))
    errors = [abs(float(row["label"]) - float(row["prediction"])) for row in wrong]
    assert len(wrong) == 60 and wrong[0]["label"] == "5" and (np.diff(errors) < 1e-3).all()
    assert wrong[0]["a"] in (tmp_path / "run" / "report-with-rows.html").read_text()
