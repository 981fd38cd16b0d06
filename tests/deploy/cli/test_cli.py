import csv
import json
import subprocess
import sys
from importlib.metadata import version

import pytest
from helpers import lines_of

from fewfed.common.errors import RunError
from fewfed.common.recipe.reading import presets
from fewfed.deploy.device.folder import DeviceFolder
from fewfed.deploy.device.up import settings_for
from fewfed.deploy.fleet import enrolment
from fewfed.deploy.workflows.smoke import check_contributions
from fewfed.server.fleet.folder import FleetFolder
from fewfed.server.run.folder import RunFolder


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("data.train=absent.csv", "absent.csv"),
        ("tune.layer=2", "'tune.layers'"),
        ("task.label_column=text_class", "no column 'text_class'"),
        ("task.template={body} {mask}", "no column 'body'"),
        ("task.template={text}", "has no {mask}"),
        ("task.labels.fruit=kiwi", "'kiwi' of class 'fruit' is not in the model's vocabulary"),
        ("model=./absent", "has no config.json"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_writes_nothing(cli, recipe, tmp_path, override, cause):
    status, out, error = cli("run", recipe, "--out", tmp_path / "run", "--set", override)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert cause in error
    assert not (tmp_path / "run").exists()


def test_the_version_needs_no_command(cli):
    assert cli("--version") == (0, f"fewfed {version('fewfed')}\n", "")


def test_run_then_predict(cli, recipe, tmp_path):
    status, out, error = cli("run", recipe, "--out", tmp_path / "run", "--engine", "inline")
    assert status == 0
    assert "zero-shot" in out and "(modelled)" in out and f"predict {tmp_path / 'run'} --input" in out
    assert "round  2" in error

    (tmp_path / "new.csv").write_text("id;Text\n-1;=cat()\n007;red, blue\n")
    status, out, _ = cli("predict", tmp_path / "run", "--input", tmp_path / "new.csv")
    header, *rows = csv.reader(out.splitlines())
    assert header == ["id", "Text", "prediction", "confidence", "unfamiliar"]
    assert [row[:2] for row in rows] == [["-1", "'=cat()"], ["007", "red, blue"]]
    assert cli("predict", tmp_path, "--input", tmp_path / "new.csv")[0] == 2
    assert (
        cli("predict", tmp_path / "run", "--input", tmp_path / "new.csv", "--output", tmp_path / "new.csv")[0]
        == 2
    )


def test_an_interrupted_run_prints_a_command_that_resumes_it(cli, recipe, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("fewfed.client.update.loop.train", interrupt)
        status, _, error = cli(
            "run", recipe, "--out", tmp_path / "run", "--engine", "inline", "--set", "seed=5"
        )
    assert status == 1
    status, out, _ = cli(*error.splitlines()[-1].split()[1:], "--json")
    assert (status, json.loads(out)["rounds"]) == (0, 2)


def test_smoke_fails_if_a_device_did(run, tmp_path):
    run()
    folder = RunFolder(tmp_path / "run")
    check_contributions(folder, 2)
    with pytest.raises(RunError, match="2 of 3"):
        check_contributions(folder, 3)
    lines = lines_of(folder.path)
    lines[0]["devices"][1]["excluded"] = "no reply"
    folder.rounds.write_text("".join(json.dumps(line) + "\n" for line in lines))
    with pytest.raises(RunError, match="device-2 failed in round 1"):
        check_contributions(folder, 2)


@pytest.mark.parametrize(
    ("module", "heavy"), [("deploy.cli.main", "numpy"), ("client.app", "torch"), ("client.worker", "pyarrow")]
)
def test_light_entry_points_stay_light(module, heavy):
    script = f"import sys, fewfed.{module}; sys.exit({heavy!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def imported_by(commands, *modules):
    """Every module that a new process holds, once it has imported those and run these."""
    script = f"""
import contextlib, importlib, json, sys
from fewfed.deploy.cli.main import main
from fewfed.deploy.doctor import examination
examination.machine_findings = examination.link_findings = lambda *_, **__: []
for words, status in {[([*map(str, words)], status) for words, status in commands]!r}:
    sys.argv = ["fewfed", *words]
    try:
        main()
    except SystemExit as end:
        assert end.code == status, words
for name in {modules!r}:
    importlib.import_module(name)
print(json.dumps(list(sys.modules)))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    return set(json.loads(printed.splitlines()[-1]))


def test_a_device_imports_nothing_of_the_server(tmp_path):
    device = DeviceFolder(tmp_path / "d")
    device.write_settings(settings_for(device, None, "a", "pi4"))
    (tmp_path / "other.txt").touch()
    commands = [
        (["device", "up", tmp_path, "--superlink", "127.0.0.1:1", "--insecure", "--name", "a"], 2),
        (["device", "feed", device.path, "--input", tmp_path / "other.txt"], 2),
        (["device", "predict", device.path, "--input", tmp_path / "other.txt"], 2),
        (["device", "suggest", device.path, "--count", 1], 2),
        (["device", "erase", device.path, "--yes"], 0),
        (["doctor", device.path], 0),
    ]
    found = imported_by(
        commands, "fewfed.client.worker", "fewfed.client.app", "fewfed.deploy.workflows.predict"
    )
    assert "fewfed.deploy.device.up" in found and not found & {"fewfed.server", "fewfed.strategies"}


def test_commands_that_use_no_model_import_no_torch(tmp_path):
    enrolment.create(fleet := FleetFolder(tmp_path / "fleet"), "127.0.0.1:1", None, None)
    found = imported_by([(["--help"], 0), (["presets"], 0), (["fleet", "status", fleet.path], 0)])
    assert "fewfed.deploy.fleet.status" in found and not found & {"torch", "transformers", "datasets"}


def test_presets_lists_the_methods_to_use_apart_from_the_baselines(cli):
    tables = [[line.split()[0] for line in table.splitlines()] for table in cli("presets")[1].split("\n\n")]
    (_, *to_use), (_, *research), (_, *baselines) = tables
    assert sorted(to_use + research + baselines) == sorted(presets())
    assert "auto" in to_use and "fl2" in research and "fedcon" in baselines
    assert json.loads(cli("presets", "--json")[1]) == {name: each["use"] for name, each in presets().items()}


def test_a_row_with_values_only_in_a_constant_column_gets_no_prediction(cli, tmp_path):
    rows = "".join(f"{at % 2 * 5 + at / 100},7,{'ab'[at % 2]}\n" for at in range(40))
    (tmp_path / "train.csv").write_text(f"x,flat,label\n{rows}")
    (tmp_path / "new.csv").write_text("x,flat\n5,7\n,7\n")
    recipe = (
        'method = "fedavg"\nmodel = "mlp"\nrounds = 1\ndata.train = "train.csv"\ntask.inputs = ["x", "flat"]'
    )
    (tmp_path / "recipe.toml").write_text(recipe)
    assert cli("run", tmp_path / "recipe.toml", "--out", tmp_path / "run", "--engine", "inline")[0] == 0
    _, out, errors = cli("predict", tmp_path / "run", "--input", tmp_path / "new.csv")
    assert [bool(row["prediction"]) for row in csv.DictReader(out.splitlines())] == [True, False]
    assert "never varied" in errors
