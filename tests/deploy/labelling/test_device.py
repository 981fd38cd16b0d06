"""The page on a device's own rows."""

import os
import subprocess
from contextlib import ExitStack

import httpx
import pytest
from helpers import FEWFED, read_rows, wait_until, write_rows

from fewfed.client.device import Device
from fewfed.client.labelling import LabellingApi
from fewfed.client.model_cache import ModelCache
from fewfed.client.storage.local_data import erase
from fewfed.common.errors import InputError
from fewfed.common.models.choice import graph_for
from fewfed.common.recipe.schema import Task
from fewfed.deploy.device.folder import DeviceFolder
from fewfed.deploy.device.label import DeviceRows
from fewfed.deploy.device.up import settings_for
from fewfed.deploy.labelling.session import Session
from fewfed.deploy.processes.group import worker_command
from fewfed.deploy.simulation.tiny import TOPICS, write_texts

NOT_IN_A_LIGHT_KIT = ["torch", "transformers", "huggingface_hub", "pyarrow", "onnx", "peft"]


def device_with(path, rows, task, models=()):
    """As a first run leaves it."""
    folder, data = DeviceFolder(path / "d"), write_rows(path / "rows.csv", rows)
    settings = settings_for(folder, None, "hall", "pi4", data, models)
    folder.write_settings(settings.model_copy(update={"identity": "one", "threads": 1}))
    with folder.local_data() as local_data:
        local_data.adopt(task)
    return folder


def gold_of(folder):
    with folder.local_data() as local_data:
        local_data.refresh()
        return local_data.store.gold()


def test_labels_go_to_the_store_and_respect_the_data_file_and_the_fleet(tmp_path):
    rows = [["x", "label"], [0, "low"], *([at, ""] for at in [1, 1, *range(2, 20)])]
    task = Task(inputs=["x"], kind="numbers", length=1, labels={"low": "low", "high": "high"})
    folder = device_with(tmp_path, rows, task)
    api = LabellingApi(Device(folder.read_settings(), ModelCache(), None))
    session = Session(DeviceRows(folder, "hall", api.answer))
    with pytest.raises(InputError, match="in the device's data file"):
        session.label(1, "high", was="low")
    with pytest.raises(InputError, match="whole fleet"):
        session.rename("low", "small")
    session.undo(session.label(2, "high"))  # and its twin
    assert gold_of(folder) == {1: "low"}

    session.label(20, "huge", "random", new=True), session.label(19, None)
    assert "First add 'huge'" in session.finish("fewfed")[0].text
    session.rename("huge", "high")
    write_rows(tmp_path / "rows.csv", [*rows, [99, ""]])
    assert gold_of(folder) == {1: "low", 20: "high"}
    assert Session(DeviceRows(folder, "hall", api.answer)).labels == session.labels
    while session.learner.step(session.labels):
        pass
    assert session.guesses(20, 1)[0][0] == "high" and session.rows.search(["17"], 5) == [19]

    erase(folder.path)
    with pytest.raises(InputError, match="erased"):
        session.label(5, "low")


@pytest.mark.system
def test_a_light_device_serves_the_page_through_its_worker(tmp_path_factory, tiny_model, cli):
    path = tmp_path_factory.mktemp("page")
    truth = dict(read_rows(write_texts(path / "texts.csv", 60)))
    task = Task(template="{text} it is {mask}", kind="text", labels={topic: topic for topic in TOPICS})
    graph = str(graph_for(str(tiny_model)).folder)
    folder = device_with(path, [["text"], *([text] for text in truth)], task, [graph])
    status, _, error = cli("device", "label", folder.path)
    assert status == 2 and "fewfed device up" in error

    (path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({NOT_IN_A_LIGHT_KIT}))"
    )
    with ExitStack() as stack:

        def start(command):
            light = os.environ | {"PYTHONPATH": str(path)}
            process = stack.enter_context(
                subprocess.Popen(command, env=light, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(process.kill)
            return process

        start(worker_command(folder.settings, folder.socket))
        wait_until(folder.socket.exists)
        page = start([FEWFED, "device", "label", folder.path])
        url = httpx.URL(page.stdout.readline().strip())
        client = httpx.Client(base_url=url.join("/api"), params=url.params, trust_env=False, timeout=120)
        stack.enter_context(client)
        wait_until(lambda: client.get("status").json()["status"]["ready"])
        given = {}
        for _ in range(9):
            row = client.post("next", json={"tab": "one"}).json()["row"]
            given[int(row["key"])] = label = truth[row["texts"][0][1]]
            client.post("label", json={"key": row["key"], "label": label}).raise_for_status()
        wait_until(lambda: not client.get("status").json()["status"]["fitting"])
        last = client.post("next", json={"tab": "one"}).json()
        assert last["row"]["guesses"] and last["status"]["fault"] is None
        page.terminate()
        assert page.wait(120) == 0
    assert gold_of(folder) == given
