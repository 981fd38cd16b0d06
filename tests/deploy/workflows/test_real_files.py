"""From files as people have them, through `init` or a short recipe, to the examples and the predictions."""

import os
import random
import subprocess
import sys
import tomllib

import pytest
from helpers import write_rows
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fewfed
from fewfed.client.storage.store import Labels, Store
from fewfed.common.data.examples import Example
from fewfed.common.models.coverage import MULTILINGUAL_ENCODER
from fewfed.common.recipe.reading import read_recipe
from fewfed.common.recipe.schema import Task
from fewfed.deploy.cli.results import findings_text
from fewfed.deploy.workflows.dataset import load_dataset
from fewfed.deploy.workflows.init import write_recipe

CHANCE = random.Random(0)
ROWS = 48
MODES = CHANCE.choices(["eco", "boost"], k=ROWS)
READINGS = {
    "temp": [round(CHANCE.gauss(40, 5), 2) for _ in MODES],
    "vib": [round(CHANCE.random(), 2) for _ in MODES],
    "mode": MODES,
    "label": [{"eco": "fine", "boost": "hot"}[mode] if at % 4 else "NA" for at, mode in enumerate(MODES)],
}
TEXTS = {"text": [f"parcel number {at} is late" for at in range(ROWS)], "label": READINGS["label"]}
EXTRAS = {
    "when": [f"2025-04-01 10:{at:02}" for at in range(ROWS)],
    "logged": [1_700_000_000 + 60 * at for at in range(ROWS)],
    "time_s": [at / 50 for at in range(ROWS)],
    "n": range(ROWS),
    "sensor_id": [at % 3 for at in range(ROWS)],
    "ref": [f"{CHANCE.getrandbits(64):x}" for _ in MODES],
    "remark": ["checked by the night shift" * (at == 7) for at in range(ROWS)],
    "firmware": [2.5] * ROWS,
    "plant": ["the old mill by the river"] * ROWS,
}


def write_columns(path, columns):
    return write_rows(path, [list(columns), *zip(*columns.values(), strict=True)])


def initialised(*sources, **options):
    out = sources[0].with_suffix(".toml")
    out.unlink(missing_ok=True)
    return out, findings_text(write_recipe(list(map(str, sources)), out, **options))


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    """What a table's recipe reads and, for numbers, what its model then predicts."""

    def learn(columns):
        folder = tmp_path_factory.mktemp("table")
        recipe, _ = initialised(write_columns(folder / "a.csv", columns))
        dataset = load_dataset(read_recipe(recipe))
        if dataset.recipe.task.kind == "text":
            return dataset.recipe.task, dataset.digest()
        fewfed.run(recipe, folder / "run", engine="inline", overrides=["rounds=2"], quiet=True)
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return [(row["prediction"], row["confidence"]) for row in fewfed.load(folder / "run").predict(rows)]

    return learn, [learn(READINGS), learn(TEXTS)]


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.sets(st.sampled_from(sorted(EXTRAS))), st.randoms(use_true_random=False))
@example(set(EXTRAS), random.Random(1))
def test_idle_columns_and_the_order_of_columns_change_no_prediction(learnt, extras, order):
    learn, expected = learnt
    for plain, result in zip([READINGS, TEXTS], expected, strict=True):
        columns = [*plain.items(), *((name, EXTRAS[name]) for name in sorted(extras))]
        order.shuffle(columns)
        assert learn(dict(columns)) == result


def test_init_says_what_it_did_and_the_model_reads_the_category(tmp_path):
    columns = READINGS | EXTRAS | {"temp": ["ERR", *READINGS["temp"][1:]]}
    recipe, said = initialised(write_columns(tmp_path / "a.csv", columns))
    lines = [" ".join(line.split()) for line in said.splitlines()]
    assert {"mode category input", "when time left out: it holds dates or times"} <= set(lines)
    assert f"hot {READINGS['label'].count('hot')}" in lines
    assert "row 2, column 'temp': 'ERR'" in said
    task = tomllib.loads(recipe.read_text())["task"]
    assert (task["inputs"], task["unlabelled"]) == (["mode", "temp", "vib"], ["NA"])
    assert task["categories"] == {"mode": ["boost", "eco"]}
    fewfed.run(recipe, tmp_path / "run", engine="inline", quiet=True)
    rows = [{"temp": 40, "vib": 0.5, "mode": mode} for mode in ("Eco", "boost")]
    assert [row["prediction"] for row in fewfed.load(tmp_path / "run").predict(rows)] == ["fine", "hot"]


@pytest.mark.parametrize(("columns", "top"), [(READINGS, 'method = "fedavg"\nmodel = "mlp"'), (TEXTS, "")])
def test_a_recipe_with_no_task_reads_what_init_would(tmp_path, columns, top):
    recipe, _ = initialised(write_columns(tmp_path / "a.csv", columns | EXTRAS))
    (tmp_path / "short.toml").write_text(f'{top}\ndata.train = "a.csv"')
    short = load_dataset(read_recipe(tmp_path / "short.toml"))
    assert short.digest() == load_dataset(read_recipe(recipe)).digest()
    assert short.recipe.task.classes == ["fine", "hot"]
    assert "Left out the column 'when': it holds dates or times." in short.notes


def test_a_row_of_totals_is_no_example_and_a_slip_is_no_category(tmp_path):
    columns = READINGS | {"mode": ["eco.", *MODES[1:]]}
    totals = {"temp": round(sum(columns["temp"])), "vib": sum(columns["vib"]), "mode": "", "label": "Total"}
    means = {"temp": totals["temp"] / ROWS, "vib": totals["vib"] / ROWS, "mode": "", "label": "Average"}
    rows = {name: [*columns[name], totals[name], means[name]] for name in columns}
    data = write_columns(tmp_path / "a.csv", rows)
    recipe, said = initialised(data)
    assert "row 50, which totals the rows" in said and "row 2, column 'mode': 'eco.'" in said
    dataset = load_dataset(read_recipe(recipe))
    assert sum(map(len, dataset.shares.values())) == ROWS
    assert dataset.recipe.task.categories == {"mode": ["boost", "eco"]}


def test_the_flags_that_init_offers_work(tmp_path, cli):
    labels = ["-1", "0", "1"] * (ROWS // 3)
    data = write_columns(tmp_path / "a.csv", READINGS | TEXTS | {"label": labels})
    status, _, error = cli("init", data, "--out", tmp_path / "a.toml")
    assert status == 2 and "--classes=0,1,-1. If not, give --classes=0,1." in error
    _, out, _ = cli("init", data, "--out", tmp_path / "a.toml", "--classes=0,1,-1")
    assert "To read the numbers instead, give --inputs=temp,vib,mode." in out
    assert read_recipe(tmp_path / "a.toml").task.classes == ["0", "1", "-1"]
    cli("init", data, "--out", tmp_path / "b.toml", "--classes=0,1", "--inputs=temp,mode", "--model=linear")
    recipe = read_recipe(tmp_path / "b.toml")
    assert (recipe.model, recipe.task.inputs, recipe.task.unlabelled) == ("linear", ["temp", "mode"], ["-1"])


def test_a_labelled_row_replaces_its_twin_in_another_file(tmp_path):
    pool = write_rows(tmp_path / "pool.csv", [["x", "y"], *([f"{at}.50", at % 2] for at in (1, 2, 3, 3, 4))])
    first = write_rows(tmp_path / "first.csv", [["Y", "X", "label"], [1, 1.5, "a"], [1, 3.5, "b"]])
    second = write_rows(tmp_path / "second.csv", [["x", "y", "label"], [1.5, 1, "a"], [9.5, 0, "b"]])
    recipe, said = initialised(pool, first, second)
    assert "Of 6 rows, 3 have a label" in said and "pool.csv has no column 'label'" in said
    dataset = load_dataset(read_recipe(recipe, [f'data.test=["{first}", "{second}"]']))
    [share] = dataset.shares.values()
    assert sorted((each.inputs[0], each.label or "") for each in share) == [
        (f"[{x}]", label)
        for x, label in [(1.5, "a"), (2.5, ""), (3.5, ""), (3.5, "b"), (4.5, ""), (9.5, "b")]
    ]
    assert len(dataset.test) == 4


def test_text_that_the_model_cannot_read(tmp_path, recipe, monkeypatch):
    model = tmp_path / "tiny-model"
    data = write_columns(tmp_path / "a.csv", TEXTS | {"text": [f"พัสดุยังมาไม่ถึง {at}" for at in range(ROWS)]})
    with pytest.raises(fewfed.InputError, match=r"tiny-model cannot read .* such as"):
        initialised(data, model=str(model))
    monkeypatch.setattr("fewfed.common.models.coverage.find_files", lambda *_: model)
    written, said = initialised(data)
    assert read_recipe(written).model == MULTILINGUAL_ENCODER and "multilingual" in said
    written, _ = initialised(tmp_path / "train.csv", model=str(model))
    assert read_recipe(written).model == str(model) and read_recipe(written).task.prompted


def test_a_device_follows_the_recipe_for_labels_that_it_already_stored(tmp_path):
    store = Store(tmp_path / "store.db")
    store.add(["text"], [Example((f"text {label}",), label) for label in ("a", "NA", '["b"]', "c", None)])
    labels = Labels.of(store, Task(inputs=["text"], labels={"a": "a", "b": "b"}, unlabelled=["na"]))
    assert (labels.gold, labels.blank, labels.unknown, labels.pool) == ({1: "a", 3: "b"}, [2], 1, 2)


@pytest.mark.parametrize("locale", [{"LC_ALL": "C", "PYTHONUTF8": "0"}, {"PYTHONIOENCODING": "ascii"}])
def test_accents_under_an_ascii_locale(tmp_path, locale):
    data = write_columns(tmp_path / "données.csv", {"x": READINGS["temp"], "état": ["arrêt", "marche"] * 24})
    command = [sys.executable, "-m", "fewfed.deploy.cli", "init", data, "--label", "état", "--out", "a.toml"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | locale, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert load_dataset(read_recipe(tmp_path / "a.toml")).recipe.task.classes == ["arrêt", "marche"]


@pytest.mark.parametrize(("command", "said"), [(["init"], "Data files"), (["device", "feed"], "own folder")])
def test_help_is_plain_and_describes_the_arguments(cli, command, said):
    _, out, _ = cli(*command, "--help")
    assert "[required]" in out and "\\" not in out and out.count(said) == 1
