"""What `init` writes for tables and series: fixed features under the moment head."""

import json
import subprocess
import sys
import tomllib

import numpy as np
import pytest

import fewfed
from fewfed.client.storage.served import Served
from fewfed.common.portable.model import Model
from fewfed.common.recipe.reading import read_recipe
from fewfed.deploy.workflows.adapt import adapt
from fewfed.deploy.workflows.export import export
from fewfed.deploy.workflows.init import write_recipe
from fewfed.deploy.workflows.run import launch
from tests.server.fleet.test_service import site  # noqa: F401

pytestmark = pytest.mark.slow

ROWS, TRAIN = 700, 400
TIME = np.arange(32) / 32


def xor(random):
    x, y = random.uniform(-1, 1, (2, ROWS))
    return {"x": 1e-6 * x, "y": 101325 + 5 * y}, x * y > 0


def rings(random):
    ring, angle = random.integers(3, size=ROWS), random.uniform(0, 2 * np.pi, ROWS)
    radius = 1 + ring + random.normal(0, 0.12, ROWS)
    return {"x": radius * np.cos(angle), "y": radius * np.sin(angle)}, ring


def heavy_tails(random):
    kind = random.integers(2, size=ROWS)
    return {"x": 1e-9 * np.exp(3 * random.normal(4 * kind)), "y": random.standard_cauchy(ROWS)}, kind


def one_wild_reading(random):
    kind = random.integers(2, size=ROWS)
    return {"x": np.r_[1e9, random.normal(40 + 20 * kind, 3)[1:]], "y": random.normal(size=ROWS)}, kind


def word_and_number(random):
    mode, x = random.choice(["eco", "boost", "off"], ROWS), random.normal(size=ROWS)
    return {"x": x, "mode": mode}, (mode == "eco") == (x > 0)


def tones(random):
    kind = random.integers(3, size=ROWS)
    waves = np.sin(2 * np.pi * ((3 + 3 * kind[:, None]) * TIME + random.random((ROWS, 1))))
    x = 5 + 1e-3 * random.normal(waves, 0.4)
    gaps = np.where(random.random(x.shape) < 0.05, None, x)
    return {"x": gaps, "y": random.normal(size=x.shape), "mode": random.choice(["eco", "off"], ROWS)}, kind


def ramps(random):
    rising = random.integers(2, size=ROWS)
    return {"x": random.normal(np.where(rising[:, None], TIME, 1 - TIME), 0.2)}, rising


def short_series(random):
    x = random.normal(size=(ROWS, 3))
    return {"x": x}, x[:, 0] > x[:, 2]


def many_channels(random):
    kind = random.integers(2, size=ROWS)
    return {f"c{at}": random.normal(0, 1 + kind[:, None], (ROWS, 8)).round(2) for at in range(40)}, kind


class Project:
    """64 labels among 400 rows, and the recipe that `init` writes for them."""

    def __init__(self, folder, make, **constants):
        columns, labels = make(np.random.default_rng(0))
        cells = zip(*(column.tolist() for column in columns.values()), strict=True)
        rows = [dict(zip(columns, row, strict=True)) | constants for row in cells]
        labels = [f"class {label}" for label in labels]
        self.folder, self.recipe, self.train = folder, folder / "recipe.toml", folder / "train.jsonl"
        self.test, self.answers = rows[TRAIN:], labels[TRAIN:]
        lines = (json.dumps(rows[at] | {"label": labels[at] if at < 64 else None}) for at in range(TRAIN))
        self.train.write_text("\n".join(lines))
        write_recipe([str(self.train)], self.recipe, inputs=",".join(rows[0]))

    def run(self, *overrides, out="run", **options):
        fewfed.run(
            self.recipe, self.folder / out, engine="inline", overrides=overrides, quiet=True, **options
        )
        return fewfed.load(self.folder / out)


def column(rows, key="prediction"):
    return np.array([row[key] for row in rows])


@pytest.mark.parametrize(
    ("make", "model", "least"),
    [
        (xor, "kernel", 0.9),
        (rings, "kernel", 0.95),
        (heavy_tails, "kernel", 0.93),
        (one_wild_reading, "kernel", 0.97),
        (word_and_number, "kernel", 0.88),
        (short_series, "kernel", 0.9),
        (tones, "summary", 0.97),
        (ramps, "summary", 0.97),
        (many_channels, "summary", 0.97),
    ],
)
def test_it_learns_from_few_labels_with_nothing_edited(tmp_path, make, model, least):
    project = Project(tmp_path, make)
    assert tomllib.loads(project.recipe.read_text())["model"] == model
    assert (column(project.run().predict(project.test)) == project.answers).mean() >= least


@pytest.mark.parametrize("make", [xor, tones])
def test_the_split_makes_no_difference(tmp_path, make):
    project = Project(tmp_path, make)
    one = project.run().predict(project.test)
    ten = project.run("split.devices=10", "split.class_skew=0.1", out="ten").predict(project.test)
    assert column(ten, "confidence") == pytest.approx(column(one, "confidence"), abs=1e-3)
    assert (column(ten) == column(one)).all()


@pytest.mark.parametrize(("make", "constant", "other"), [(xor, 0.1, 7), (ramps, [0.1] * 32, TIME.tolist())])
def test_a_constant_column_has_no_effect_here_or_in_an_export(tmp_path, make, constant, other):
    project = Project(tmp_path, make, firmware=constant)
    loaded, rows = project.run("seed=3"), project.test[:20]
    export(tmp_path / "run", tmp_path / "out")
    expected = loaded.predict(rows)
    for model in (loaded, Model(tmp_path / "out")):
        changed = [row | {"firmware": other} for row in rows]
        *answers, empty = model.predict([*changed, dict.fromkeys(rows[0]) | {"firmware": other}])
        assert column(answers, "confidence") == pytest.approx(column(expected, "confidence"), abs=1e-5)
        assert (column(answers) == column(expected)).all() and empty["prediction"] is None


@pytest.mark.parametrize("make", [one_wild_reading, many_channels])
def test_it_adapts_to_an_owner_who_swaps_the_classes(tmp_path, make):
    project = Project(tmp_path, make)
    project.run()
    swapped = [{"class 0": "class 1", "class 1": "class 0"}[name] for name in project.answers]
    own = (json.dumps(row | {"label": name}) for row, name in zip(project.test, swapped[:24], strict=False))
    (tmp_path / "own.jsonl").write_text("\n".join(own))
    assert adapt(tmp_path / "run", str(tmp_path / "own.jsonl"), tmp_path / "mine", "utf-8").helped
    assert (column(fewfed.load(tmp_path / "mine").predict(project.test[24:])) == swapped[24:]).mean() > 0.9


def test_devices_keep_personal_models(tmp_path):
    Project(tmp_path, xor).run("personal.on_devices=true")
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["personal_models"]["held_out"] == 64


def test_a_run_can_follow_another_and_auto_has_nothing_to_tune(tmp_path):
    project = Project(tmp_path, rings)
    first = project.run().predict(project.test)
    assert project.run("method=auto", out="next", start_from=tmp_path / "run").predict(project.test) == first


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("method=fedavg model=kernel", "no weights to train"),
        ("task.scale=none", "always scales"),
        ("model=summary", "lists"),
    ],
)
def test_what_it_cannot_do_is_refused(tmp_path, setting, message):
    with pytest.raises(fewfed.InputError, match=message):
        Project(tmp_path, xor).run(*setting.split())


_WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, transformers=None)  # importing either fails
from fewfed.deploy.cli.main import main

for command in sys.argv[1:]:
    sys.argv = ["fewfed", *command.split()]
    try:
        main()
    except SystemExit as end:
        assert not end.code, command
"""


def test_the_commands_need_no_torch(tmp_path):
    Project(tmp_path, tones)
    commands = [
        "init train.jsonl --out new.toml",
        "run new.toml --dry-run",
        "run new.toml --out run --engine inline",
        "predict run --input train.jsonl --output answers.csv",
        "adapt run --input train.jsonl --out mine",
        "run new.toml --out blank --engine inline --set method=fedavg --set rounds=0",
        "suggest blank --input train.jsonl --count 3",
    ]
    subprocess.run([sys.executable, "-c", _WITHOUT_TORCH, *commands], cwd=tmp_path, check=True)
    assert len((tmp_path / "answers.csv").read_text().splitlines()) == 1 + TRAIN


def test_a_fleet_trains_publishes_and_serves_it(site, tmp_path):  # noqa: F811
    project = Project(tmp_path, rings)
    lines = project.train.read_text().splitlines()
    for name, part in {"labels": lines[:64], "a": lines[64:200], "b": lines[200:]}.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(part))
    devices = [site.add(name, data=tmp_path / f"{name}.jsonl") for name in "ab"]
    write_recipe([str(tmp_path / "labels.jsonl")], tmp_path / "fleet.toml", on_fleet=True)
    summary = launch(read_recipe(tmp_path / "fleet.toml"), tmp_path / "run", site, resume=False)
    assert summary["method"] == "moments" and summary["publication"]["published"]
    for device in devices:
        served = fewfed.load(Served(device.settings.folder).current()[0])
        assert (column(served.predict(project.test)) == project.answers).mean() > 0.8
