"""A raw log, from `init` to a device."""

import json
from contextlib import closing

import numpy as np
import pytest
from helpers import write_rows

import fewfed
from fewfed.client.device import Device
from fewfed.client.local_api import LocalApi
from fewfed.client.model_cache import ModelCache
from fewfed.client.storage.served import Served
from fewfed.client.storage.store import Store
from fewfed.common.protocol.worker_socket import serve
from fewfed.common.recipe.reading import read_recipe
from fewfed.deploy.cli.tables import csv_text, predictions_csv
from fewfed.deploy.device.feed import feed
from fewfed.deploy.device.folder import DeviceFolder
from fewfed.deploy.device.up import settings_for
from fewfed.deploy.workflows.dataset import load_dataset
from fewfed.deploy.workflows.evaluate import on_file
from fewfed.deploy.workflows.init import write_recipe
from fewfed.deploy.workflows.predict import predict
from fewfed.deploy.workflows.suggest import suggest

HEADER = ["timestamp", "x", "y", "label"]


def log(labels, start=1_700_000_000_000, each=100):
    """The classes differ only in their pace, which no single reading shows."""
    noise = np.random.default_rng(start).normal(0, 0.1, (len(labels) * each, 2))
    rows = []
    for at, (x, y) in enumerate(noise):
        pace = 1.5 if (label := labels[at // each]).casefold() == "fast" else 0.3
        values = round(x + np.sin(pace * at), 4), round(y + np.cos(pace * at), 4)
        rows.append([start + 20 * at, *map(float, values), label * label.islower()])
    return rows


def records(rows):
    return [dict(zip(HEADER, row, strict=True)) for row in rows]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    write_rows(folder / "log.csv", [HEADER, *log(["slow", "fast", "SLOW", "FAST"] * 4)])
    write_rows(folder / "new.csv", [HEADER, *log(["fast", "slow", "FAST"], 1_800_000_000_000)])
    write_recipe([str(folder / "log.csv")], folder / "recipe.toml")
    fewfed.run(
        folder / "recipe.toml", folder / "run", engine="inline", overrides=[f"data.test={folder / 'new.csv'}"]
    )
    return folder


def test_predictions_are_of_windows_with_their_start_and_end(folder):
    header, *lines = predictions_csv(predict(folder / "run", str(folder / "new.csv"), "utf-8")).splitlines()
    assert header == "start,end,label,prediction,confidence,unfamiliar"
    assert lines[1].startswith("1800000000640,1800000001900,fast,fast,")
    assert [line.split(",")[3] for line in lines] == ["fast", "fast", "slow", "slow", "fast", "fast"]
    assert json.loads((folder / "run" / "summary.json").read_text())["accuracy"] == 1
    scores = on_file(folder / "run", str(folder / "new.csv"), "utf-8").scores
    assert (scores.rows, scores.accuracy) == (2, 1)
    assert on_file(folder / "run", str(folder / "log.csv"), "utf-8").all_fitted


def test_a_program_and_an_app_predict_from_readings(folder, device, monkeypatch):
    readings, model = records(log(["FAST"], 0)), fewfed.load(folder / "run")
    answers = model.predict(readings)
    assert [(each["start"], each["end"], each["prediction"]) for each in answers] == [
        ("0", "1260", "fast"),
        ("640", "1900", "fast"),
    ]
    assert model.predict([{name: answers[0][name] for name in "xy"}])[0]["prediction"] == "fast"
    with pytest.raises(fewfed.InputError, match="reads 64 readings"):
        model.predict(readings[:63])
    monkeypatch.setattr(Served, "current", lambda _: (folder / "run", None))
    reply = json.loads(api_of(device).predict(json.dumps(readings).encode()))
    assert reply == [
        {key: each[key] for key in ("start", "end", "prediction", "confidence", "unfamiliar")}
        for each in answers
    ]


@pytest.mark.parametrize("devices", [1, 5])
def test_no_reading_is_in_two_examples(folder, devices):
    dataset = load_dataset(read_recipe(folder / "recipe.toml", [f"split.devices={devices}"]))
    examples = [each for share in dataset.shares.values() for each in share]
    readings = [pair for each in examples for pair in zip(*map(json.loads, each.inputs), strict=True)]
    assert (len(examples), len(set(readings))) == (20, 20 * 64)


def test_suggested_windows_come_back_as_labels(folder):
    found = suggest(folder / "run", str(folder / "log.csv"), 2, "centres", "utf-8")
    rows = [
        ["fast" if name == "label" else cell for name, cell in zip(found.header, row, strict=True)]
        for row in found.rows
    ]
    (folder / "batch.csv").write_text(csv_text([found.header, *rows]))
    write_recipe([str(folder / "log.csv"), str(folder / "batch.csv")], folder / "second.toml")
    [examples] = load_dataset(read_recipe(folder / "second.toml")).shares.values()
    assert (len(examples), sum(each.label is not None for each in examples)) == (20, 10)


@pytest.fixture
def device(folder, tmp_path):
    recipe, device = load_dataset(read_recipe(folder / "recipe.toml")).recipe, DeviceFolder(tmp_path / "d")
    device.path.mkdir()
    device.write_settings(
        settings_for(device, recipe, "a", "pi4").model_copy(update={"data": device.path / "data.csv"})
    )
    return device


def api_of(device):
    return LocalApi(Device(device.read_settings(), ModelCache(), None))


def stored(device):
    with closing(Store(device.path)) as store:
        return sorted(
            (store.inputs(at, ["x", "y"]), store.gold().get(at))
            for at in [*store.gold(), *store.pool().tolist()]
        )


@pytest.mark.parametrize("way", ["file", "requests", "command"])
def test_a_device_stores_the_windows_that_emulation_does(folder, device, way):
    rows = log(["slow", "fast", "SLOW", "FAST"] * 4)
    if way == "file":
        write_rows(device.path / "data.csv", [HEADER, *reversed(rows)])
        api_of(device).tidy()
    for at in range(0, len(rows), 70) if way != "file" else ():
        api = api_of(device)  # as after a restart
        if way == "requests":
            api.feed(json.dumps(records(rows[at : at + 70])).encode())
            continue
        write_rows(part := device.path / "part.csv", [HEADER, *rows[at : at + 70]])
        server = serve(device.socket, bytes, {"Feed": api.feed})
        try:
            feed(device, str(part), "utf-8", print)
        finally:
            server.stop(0).wait()
    [examples] = load_dataset(read_recipe(folder / "recipe.toml")).shares.values()
    assert stored(device) == sorted((each.inputs, each.label) for each in examples)
    with closing(Store(device.path)) as store:
        assert store.span(1) == ["1700000000000", "1700000001260"]
