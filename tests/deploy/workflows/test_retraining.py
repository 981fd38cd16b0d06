"""`--from` and `evaluate`, on emulated devices."""

from contextlib import closing

import pytest
from helpers import read_rows, write_rows

import fewfed
from fewfed.common.data.examples import tag_of
from fewfed.common.models.bundle import read_tensors
from fewfed.common.models.cache import FeatureCache
from fewfed.deploy.cli.progress import Terminal
from fewfed.deploy.cli.results import scores_text
from fewfed.deploy.simulation.tiny import write_model, write_texts
from fewfed.deploy.workflows.evaluate import on_file


@pytest.mark.parametrize("method", ["moments", "auto"])
def test_only_new_rows_cost_a_pass_however_they_are_dealt(run, tmp_path, method):
    rows = read_rows(tmp_path / "train.csv")
    first = run(f"method={method}", out="first")
    write_rows(
        tmp_path / "train.csv",
        [["text", "label"], *read_rows(write_texts(tmp_path / "new.csv", 12)), *rows[1:]],
    )
    again = run(f"method={method}", "split.devices=3", start_from=tmp_path / "first")
    assert again["flops"] < first["flops"] / 4
    assert again["accuracy"] == pytest.approx(
        run(f"method={method}", "split.devices=3", out="afresh")["accuracy"], abs=0.02
    )
    for name, cached in {"first": True, "run": False}.items():
        with (
            closing(FeatureCache(tmp_path / name / "cache", 0)) as kept,
            closing(FeatureCache(tmp_path / f"{name}-copy", 10**9)) as copy,
        ):
            copy.copy_from(kept, [tag_of((rows[0][0],))])
            assert bool(copy._value("SELECT count(*) FROM entries")) == cached


def test_a_heads_rows_follow_their_classes_through_a_renaming_and_an_addition(run, recipe, tmp_path):
    run("task.prompt=false", out="first")
    recipe.write_text(recipe.read_text().replace('fruit = "fruit"', 'new = "good"\nplant = "fruit"'))
    run("task.prompt=false", "task.renamed.fruit=plant", "rounds=0", start_from=tmp_path / "first")
    before, after = (read_tensors(tmp_path / name) for name in ("first", "run"))
    assert fewfed.load(tmp_path / "run").classes == ["new", "plant", "animal", "colour"]
    assert after["head.weight"][0] == pytest.approx(before["head.weight"].mean(axis=0))
    assert all((after[name][name.startswith("head.") :] == tensor).all() for name, tensor in before.items())


def test_zero_shot_stays_zero_shot_and_another_model_is_refused(run, tmp_path):
    first = run("update.rate=0.03", out="first")
    again = run("rounds=0", start_from=tmp_path / "first")
    assert (
        again["zero_shot_accuracy"] == first["zero_shot_accuracy"] != first["accuracy"] == again["accuracy"]
    )
    with pytest.raises(fewfed.InputError, match="leave --from out"):
        run(
            f"model={write_model(tmp_path / 'other', 'bert')}", out="other-run", start_from=tmp_path / "first"
        )
    assert not (tmp_path / "other-run").exists()


def test_evaluate_agrees_with_the_run_and_drops_no_row_silently(run, tmp_path, capsys):
    summary = run("method=moments")
    found = on_file(tmp_path / "run", str(tmp_path / "test.csv"), "utf-8")
    assert [found.scores.accuracy, found.scores.macro_f1] == pytest.approx(
        [summary["accuracy"], summary["macro_f1"]]
    )
    rows = [
        ["text", "label"],
        *[["cat dog owl hen", "Animal"]] * 8,
        ["cat dog owl hen", "fruit"],
        ["fig", "tree"],
        ["fig", ""],
    ]
    found = on_file(
        tmp_path / "run", str(write_rows(tmp_path / "odd.csv", rows)), "utf-8", observer=Terminal()
    )
    assert found.scores.accuracy_interval == pytest.approx((0.490, 0.943), abs=1e-3)
    assert (found.scores.classes[1]["precision"], found.scores.classes[2]["recall"]) == (8 / 9, None)
    assert found.scores.classes[2]["f1"] is None and found.scores.macro_f1 == pytest.approx(16 / 17 / 2)
    assert "Accuracy 80.0%" in scores_text(found)
    assert (
        capsys.readouterr().err
        == "Left out: 1 row with no label.\nThe model has no class 'tree', so those rows count as wrong.\n"
    )
