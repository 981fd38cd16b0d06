"""What the release stored still opens. fixtures/write_format_1.py says what the archive holds."""

import csv
import json
import tarfile
from pathlib import Path

import pytest

import fewfed
from fewfed.client.storage.intake import sorted_rows, take_answers
from fewfed.common.data.table import read_table
from fewfed.deploy.device.folder import DeviceFolder


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).parent / "fixtures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in [*tmp_path.rglob("*.json"), *tmp_path.rglob("*.toml")]:
        path.write_text(path.read_text().replace("@ROOT@", str(tmp_path)))
    return tmp_path


def assert_as_released(root, name, predict, tolerance=1e-4):
    expected = json.loads((root / "expected.json").read_text())[name]
    inputs = [{key: row[key] for key in row.keys() - {"prediction", "confidence"}} for row in expected]
    for now, then in zip(predict(inputs), expected, strict=True):
        assert now["prediction"] == then["prediction"]
        assert float(now["confidence"]) == pytest.approx(then["confidence"], abs=tolerance)


@pytest.mark.parametrize("name", ["auto", "life", "life@2", "pairs", "images", "numbers"])
def test_a_finished_run_predicts_the_same_and_has_a_report(stored, cli, name):
    run, _, level = name.partition("@")
    model = fewfed.load(stored / "runs" / run, level=int(level) if level else None)
    assert_as_released(stored, f"runs/{name}", model.predict)
    assert cli("report", stored / "runs" / run)[0] == 0


@pytest.mark.parametrize("name", ["moments", "fes", "ode", "combined", "pairs"])
def test_an_unfinished_run_resumes_to_the_model_that_it_would_have_had(stored, name):
    run = stored / "cut" / name
    summary = fewfed.run(run / "recipe.toml", run, engine="inline", resume=True, quiet=True)
    assert summary["devices_contributed"] > 0
    assert_as_released(stored, f"cut/{name}", fewfed.load(run).predict, 2e-3)


def test_a_run_that_took_in_an_empty_text_resumes_with_the_rows_that_it_stored(stored):
    run, data = stored / "cut/moments", stored / "train.csv"
    header, _, *rows = data.read_text().splitlines()
    data.write_text("\n".join([header, ",fruit", *rows]))
    fewfed.run(run / "recipe.toml", run, engine="inline", resume=True, quiet=True)
    assert_as_released(stored, "cut/moments", fewfed.load(run).predict, 2e-3)


@pytest.mark.parametrize(("name", "recipe"), [("auto", "recipe"), ("numbers", "numbers/recipe")])
def test_a_new_run_starts_from_it(stored, name, recipe):
    summary = fewfed.run(
        stored / f"{recipe}.toml",
        stored / "next",
        engine="inline",
        overrides=["method=fedavg", "rounds=1"],
        start_from=stored / "runs" / name,
        quiet=True,
    )
    assert summary["devices_contributed"] > 0


def test_a_device_keeps_its_rows_its_labels_their_ids_and_its_model(stored, cli):
    device = stored / "north/device"
    status, out, _ = cli("device", "predict", device, "--input", stored / "new.csv")
    assert status == 0
    assert_as_released(stored, "north/device/served", lambda _: csv.DictReader(out.splitlines()))
    with DeviceFolder(device).local_data() as local_data:
        local_data.refresh()
        assert local_data.store.sizes() == (41, 2)
        table = read_table(str(stored / "unfed.csv"), ["text"])
        _, answers, _ = sorted_rows(table, local_data.task, range(2))
        assert take_answers(local_data.store, local_data.task, answers) == 2


def test_a_fleet_keeps_its_devices_and_its_published_model(stored, cli):
    status = json.loads(cli("fleet", "status", stored / "fleet", "--json")[1])
    [device], [publication] = status["devices"], status["publications"]
    assert (device["name"], device["served"]) == ("north", publication["id"])
    model = fewfed.load(stored / "fleet/models" / publication["id"])
    assert_as_released(stored, "north/device/served", model.predict)
