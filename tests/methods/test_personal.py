"""FedPA, meta-learning, `adapt` and `suggest`, in whole runs."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
from helpers import lines_of, write_number_project, write_picture_project

import fewfed
from fewfed.common.data.examples import Example
from fewfed.common.data.table import read_table
from fewfed.common.recipe.reading import read_recipe
from fewfed.deploy.cli.models import adapt_text
from fewfed.deploy.cli.tables import csv_text
from fewfed.deploy.workflows.adapt import adapt, support_and_query
from fewfed.deploy.workflows.dataset import load_dataset

pytestmark = pytest.mark.slow


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.fixture
def numbers(tmp_path):
    """The test file has two new owners, who swap the names of two classes."""
    recipe, swapped = write_number_project(tmp_path), {"a": "b", "b": "a", "c": "c"}
    rows = [
        row | {"user": 7 + row["user"] % 2, "label": swapped[row["label"]]}
        for row in read(tmp_path / "test.jsonl")
    ]
    write(tmp_path / "owners.jsonl", rows)
    return lambda *keys, out="run": fewfed.run(
        recipe, tmp_path / out, engine="inline", overrides=keys, quiet=True
    )


@pytest.mark.parametrize("method", ["fedpa", "fedadam"])
def test_it_learns(numbers, method):
    assert numbers(f"method={method}", "rounds=6")["accuracy"] > 0.85


@pytest.mark.parametrize("tune", ["bias", "lora", "all"])
def test_fedpa_is_fedavg_until_it_has_burnt_in_and_uploads_no_more(run, tmp_path, tune):
    for delta in ("last", "posterior"):
        run(
            "method=fedpa",
            "rounds=3",
            "update.burn_in_rounds=1",
            f"update.delta={delta}",
            f"tune.rule={tune}",
            out=delta,
        )
    plain, corrected = lines_of(tmp_path / "last"), lines_of(tmp_path / "posterior")
    assert [ours["loss"] == theirs["loss"] for ours, theirs in zip(corrected, plain, strict=True)] == [
        True,
        True,
        False,
    ]
    assert corrected[-1]["bytes_up"] == pytest.approx(plain[-1]["bytes_up"], abs=8)  # the loss's digits


def test_reptile_at_rate_one_is_fedavg_with_equal_weights(run):
    reptile = run("method=reptile", "merge.rate=1", out="reptile")
    assert reptile["model_sha256"] == run("merge.weights=uniform")["model_sha256"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["method=fedpa", "update.gold_epochs=1"], "no epoch is left"),
        (["method=fedpa", "update.schedule=linear"], "steady rate"),
        (["method=protonet", "task.prompt=true"], "no prompt"),
        (["split.pick=centres", "split.balanced=true"], "without seeing labels"),
    ],
)
def test_refusals(run, settings, message):
    with pytest.raises(fewfed.InputError, match=message):
        run(*settings)


@pytest.mark.parametrize("method", ["reptile", "maml", "protonet"])
def test_unseen_owners_gain_by_adapting(numbers, tmp_path, method):
    settings = [
        f"method={method}",
        "rounds=6",
        "personal.epochs=40",
        f"data.test={tmp_path / 'owners.jsonl'}",
    ]
    figures = numbers(*settings)["unseen_owners"]
    assert figures["owners"] == 2 and figures["accuracy"] < 0.5 < 0.8 < figures["personal_accuracy"]


def test_owners_who_trained_are_not_unseen(numbers):
    assert numbers("method=reptile", "rounds=1")["unseen_owners"] is None


def test_the_query_comes_later_and_touches_no_support_row():
    rows = [Example((str(at),), label) for at, label in enumerate("aaaaabbbba")]
    support, query = ([int(row.inputs[0]) for row in part] for part in support_and_query(rows, 2))
    assert (support, query) == ([0, 1, 5, 6], [3, 8, 9])


@pytest.mark.parametrize("method", ["fedavg", "moments"])
def test_adapt_says_whether_it_helped_and_predict_takes_the_result(numbers, tmp_path, method):
    numbers(f"method={method}", "rounds=6")
    helped = adapt(tmp_path / "run", str(tmp_path / "owners.jsonl"), tmp_path / "mine", "utf-8")
    assert helped.held_out == 90 and helped.clear and helped.personal_accuracy > 0.85
    assert "It helped" in adapt_text(helped, Path("run"), Path("mine"))
    shutil.rmtree(tmp_path / "run")
    assert fewfed.load(tmp_path / "mine").predict([{"tiny": 0, "huge": 5e6}])[0]["prediction"] == "b"

    easy = write(tmp_path / "easy.jsonl", [{"tiny": 0, "huge": 5e6 + at, "label": "b"} for at in range(4)])
    assert not adapt(tmp_path / "mine", easy, tmp_path / "again", "utf-8").helped
    with pytest.raises(fewfed.InputError, match="already exists"):
        adapt(tmp_path / "mine", easy, tmp_path / "again", "utf-8")


def test_with_two_labels_of_every_class_a_model_that_does_no_worse_is_kept(numbers, tmp_path):
    numbers("method=moments")
    rows = read(tmp_path / "test.jsonl")
    for count, adapted in {1: False, 3: True}.items():
        own = [[row for row in rows if row["label"] == name] for name in "abc"]
        mine = write(tmp_path / "mine.jsonl", [*own[0][:count], *own[1][:3], *own[2][:3]])
        result = adapt(tmp_path / "run", mine, out := tmp_path / f"mine-{count}", "utf-8")
        assert (result.adapted, result.helped, result.unseen_classes) == (adapted, False, [])
        assert ("no harm" in adapt_text(result, Path("run"), Path("mine"))) == adapted
        assert (fewfed.load(out).predict(rows) != fewfed.load(tmp_path / "run").predict(rows)) == adapted


def test_where_classes_lack_labels_a_gain_that_may_be_chance_is_not_kept(run, tmp_path):
    run("method=moments")
    rows = [{"text": text, "label": "animal"} for text in ["apple pear", "fig lime", "cat", "dog owl"] * 3]
    summary = adapt(tmp_path / "run", write(tmp_path / "mine.jsonl", rows), tmp_path / "mine", "utf-8")
    assert summary.personal_accuracy > summary.accuracy and not summary.adapted
    assert set(summary.unseen_classes) == {"fruit", "colour"}
    assert "keep using run" in adapt_text(summary, Path("run"), Path("mine"))
    before, after = (fewfed.load(tmp_path / name).predict(rows) for name in ("run", "mine"))
    assert before == [row | {"confidence": pytest.approx(row["confidence"])} for row in after]


def test_a_closed_form_head_can_be_adapted(run, tmp_path):
    run("method=moments")
    texts = ["apple pear", "fig lime", "plum", "pear fig", "lime plum", "apple fig", "pear", "plum apple"]
    rows = [{"text": text, "label": "animal"} for text in texts]
    assert (
        adapt(tmp_path / "run", write(tmp_path / "mine.jsonl", rows), tmp_path / "mine", "utf-8").labels == 8
    )
    before, after = (fewfed.load(tmp_path / name).predict(rows[:1])[0] for name in ("run", "mine"))
    assert (before["prediction"], after["prediction"]) == ("fruit", "animal")


def test_a_device_keeps_its_personal_model_and_sends_only_counts(numbers, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)  # keep the emulated devices' folders
    summary = numbers("method=fedavg", "rounds=2", "personal.on_devices=true")
    assert summary["model_sha256"] == numbers("method=fedavg", "rounds=2", out="plain")["model_sha256"]
    assert (summary["personal_models"]["devices"], summary["personal_models"]["held_out"]) == (6, 360)
    assert lines_of(tmp_path / "run")[-1]["bytes_up"] < 6 * 200
    personal = fewfed.load(tmp_path / "run" / "checkpoint" / "work" / "devices" / "0" / "personal")
    assert personal.predict([{"tiny": 0.003, "huge": 5e6}])[0]["prediction"] == "b"


@pytest.mark.parametrize("rule", ["centres", "entropy"])
def test_suggestions_from_no_labels_are_valid_input_once_filled_in(cli, run, tmp_path, rule):
    run("method=moments", "split.labels=0")
    texts = ["=cat, dog", "-fig", "red\nblue", "-fig", ""]
    pool = write(
        tmp_path / "pool.jsonl", [{"text": text} for text in texts] + [{"text": "owl", "label": "animal"}]
    )
    printed = cli("suggest", tmp_path / "run", "--input", pool, "--count", 9, "--rule", rule)[1]
    header, *rows = csv.reader(io.StringIO(printed))
    assert header == ["text", "label"]
    assert sorted(rows) == [["'-fig", ""], ["'=cat, dog", ""], ["red\nblue", ""]]
    (tmp_path / "filled.csv").write_text(csv_text([header, *([text, "fruit"] for text, _ in rows)]))
    dataset = load_dataset(read_recipe(tmp_path / "recipe.toml", [f"data.server={tmp_path / 'filled.csv'}"]))
    assert {example.inputs[0] for example in dataset.shares["server"]} == set(texts[:3])


def test_suggest_needs_no_label_column_and_keeps_the_encoding(cli, run, tmp_path):
    (tmp_path / "bare.csv").write_text("text,@id\napple pear green café,1\n", "cp1252")
    run(
        "rounds=0",
        "split.labels=0",
        "split.devices=1",
        "data.encoding=cp1252",
        f"data.train={tmp_path / 'bare.csv'}",
    )
    files = "--input", tmp_path / "bare.csv", "--output", tmp_path / "out.csv"
    cli("suggest", tmp_path / "run", *files, "--count", 1, "--encoding", "cp1252")
    table = read_table(str(tmp_path / "out.csv"), ["text", "@id", "label"], encoding="cp1252")
    assert table.rows == [["apple pear green café", "1", ""]]


def test_suggested_images_are_found_from_any_folder(cli, tmp_path, monkeypatch):
    settings = ["method=fedavg", "rounds=0"]
    fewfed.run(
        write_picture_project(tmp_path), tmp_path / "run", engine="inline", overrides=settings, quiet=True
    )
    monkeypatch.chdir(tmp_path)
    rows = list(
        csv.DictReader(io.StringIO(cli("suggest", tmp_path / "run", "--input", "test/down", "--count", 2)[1]))
    )
    assert [Path(row["image"]).parent for row in rows] == [tmp_path / "test" / "down"] * 2


def test_a_recipe_picks_gold_rows_without_their_labels(recipe, tmp_path):
    def gold(*settings):
        shares = load_dataset(read_recipe(recipe, ["split.labels=6", *settings])).shares.values()
        return {example.inputs for share in shares for example in share if example.label}

    picked = gold("split.pick=centres")
    assert len(picked) == 6 and picked != gold()
    (tmp_path / "train.csv").write_text((tmp_path / "train.csv").read_text().replace(",fruit", ",animal"))
    assert gold("split.pick=centres") == picked
