"""Every file of a device and a fleet is cut, emptied and zeroed. Its reader and `doctor` name it."""

import json
import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock
from helpers import DAMAGES, write_number_project

import fewfed
from fewfed import InputError
from fewfed.client.device import Device
from fewfed.client.local_api import LocalApi
from fewfed.client.model_cache import ModelCache
from fewfed.client.storage.served import Served
from fewfed.client.storage.snapshots import Snapshots
from fewfed.common.flower.credentials import new_node_key
from fewfed.common.flower.grid import InlineGrid
from fewfed.common.models.bundle import bundle_of, read_task
from fewfed.common.models.cache import Entry
from fewfed.common.models.source import find_model
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.serving import Describe
from fewfed.common.protocol.worker_socket import serve
from fewfed.deploy.cli.main import finding_text
from fewfed.deploy.device.folder import DeviceFolder, Uplink
from fewfed.deploy.device.up import settings_for
from fewfed.deploy.device.up import up as start
from fewfed.deploy.doctor.checkup import Checkup
from fewfed.deploy.doctor.examination import examine
from fewfed.deploy.doctor.machine import fault
from fewfed.deploy.fleet import enrolment
from fewfed.server.fleet import publishing
from fewfed.server.fleet.folder import Enrolled, FleetFolder, Reports
from fewfed.server.fleet.service import FleetService

OWNER = "# Mine.\n# Keep the board cool.\n[limits]\ncpu_share = 0.5\ndaily_energy_j = 900.0\n"
KIT = 'format = 1\nname = "a"\nboard = "pi4"\nsuperlink = "127.0.0.1:1"\nmodels = ["mlp"]\n'
PREDICT, SUGGEST = "device predict {0}/d --input {0}/rows.csv", "device suggest {0}/d --count 2"
STATUS = "fleet status {0}/fleet"
READERS = {  # None: only `device up`, `fleet up` or a run reads it
    "d/examples.db": SUGGEST,
    "d/device.json": PREDICT,
    "d/kit.toml": "device up {0}/d",
    "d/uplink.json": "device up {0}/d",
    "d/owner.toml": "device up {0}/d",
    "d/ca.crt": None,
    "d/node.key": None,
    "d/snapshots/*": None,
    "d/models/*/served.json": PREDICT,
    "d/models/*/model/model.json": PREDICT,
    "d/models/*/model/trained.safetensors": PREDICT,
    "d/personal/model/model.json": "predict {0}/d/personal --input {0}/rows.csv",
    "d/personal/model/trained.safetensors": "predict {0}/d/personal --input {0}/rows.csv",
    "fleet/fleet.json": STATUS,
    "fleet/devices/a.json": STATUS,
    "fleet/published.json": STATUS,
    "fleet/status.json": STATUS,
    "fleet/server.crt": STATUS,
    "fleet/ca.crt": "fleet renew {0}/fleet",
    "fleet/ca.key": "fleet renew {0}/fleet",
    "fleet/server.key": "fleet renew {0}/fleet",
    "fleet/state.db": None,
    "fleet/models/*/model/model.json": None,
    "fleet/models/*/model/trained.safetensors": None,
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbers")
    fewfed.run(
        write_number_project(folder), folder / "run", engine="inline", overrides=["rounds=1"], quiet=True
    )
    return folder / "run"


@pytest.fixture
def root(trained, tmp_path_factory, monkeypatch):
    """A fleet that has published, and a device of its that has been fed. Nothing is started or dialled."""
    root = tmp_path_factory.mktemp("r")
    for name in ("examination.machine_findings", "examination.link_findings", "fleet.link_findings"):
        monkeypatch.setattr(f"fewfed.deploy.doctor.{name}", lambda *_, **__: [])
    monkeypatch.setattr("fewfed.deploy.device.up.up", lambda *_: None)
    enrolment.create(fleet := FleetFolder(root / "fleet"), "127.0.0.1:1", None, None)
    key, public = new_node_key()
    fleet.save(Enrolled(name="a", board="pi4", public_key=public)), fleet.save(Reports())
    publishing.publish(fleet, trained)
    with closing(sqlite3.connect(fleet.database)) as database, database:
        database.execute("CREATE TABLE node (key TEXT UNIQUE)")
        database.executemany("INSERT INTO node VALUES (?)", ([f"{public}{at}"] for at in range(200)))

    (device := DeviceFolder(root / "d")).path.mkdir()
    for name, content in {"kit.toml": KIT, "owner.toml": OWNER, "node.key": key.decode()}.items():
        (device.path / name).write_text(content)
    shutil.copy(fleet.authority, device.path)
    device.write_settings(settings_for(device, None, "a", "pi4").model_copy(update={"identity": "a"}))
    device.write_uplink(Uplink(address="127.0.0.1:1"))
    with device.local_data() as local_data:
        local_data.adopt(read_task(trained))
        local_data.cache.put([Entry(b"key", b"derived" * 3000)])
    local_api_of(device).feed(json.dumps([{"tiny": 777123, "huge": at} for at in range(300)]).encode())
    Snapshots(device.path).save({"ids": np.arange(1, 99)}, 0)
    Served(device.path).switch(bundle_of(trained), find_model("mlp"), None)
    shutil.copytree(trained / "model", device.path / "personal/model")
    (root / "rows.csv").write_text("tiny,huge\n0,5000000\n")
    return root


def local_api_of(device):
    return LocalApi(Device(device.read_settings(), ModelCache(), None))


def faults(folder):
    return "\n".join(finding_text(each) for each in examine(folder) if each.state == "fault")


@pytest.mark.parametrize("name", READERS)
def test_damage_is_named(root, cli, name):
    [path], folder = root.glob(name), root / name.partition("/")[0]
    if path.name == "uplink.json":
        (folder / "kit.toml").unlink()
    whole = path.read_bytes()
    assert not faults(folder)
    for kind, damage in DAMAGES.items():
        path.write_bytes(whole)
        damage(path)
        if (path.name, kind) == ("state.db", "emptied"):  # its devices are registered again
            continue
        assert path.name in faults(folder), kind
        if READERS[name]:
            status, _, errors = cli(*READERS[name].format(root).split())
            assert status == 2 and path.name in errors, kind


def test_a_deleted_store_is_not_rebuilt_until_the_owner_says_so(root, cli):
    (root / "d/examples.db").unlink()
    assert "examples.db is missing" in faults(root / "d") and "device erase" in faults(root / "d")
    assert cli("device", "erase", root / "d", "--yes")[0] == 0
    assert not faults(root / "d")


@pytest.mark.parametrize("name", ["kit.toml", "owner.toml", "ca.crt", "node.key", "served/served.json"])
def test_a_deleted_file_is_named(root, name):
    (root / "d/kit.env").touch(), (path := root / "d" / name).unlink()
    assert path.name in faults(root / "d")


@pytest.mark.parametrize("up", [False, True])
def test_erasing_leaves_no_row_and_a_device_that_works(root, cli, up):
    local_api = local_api_of(device := DeviceFolder(root / "d"))
    server = serve(device.socket, None, {"Erase": local_api.erase})
    with FileLock(device.lock if up else root / "other.lock"):
        assert cli("device", "erase", device.path, "--yes")[0] == 0
    server.stop(0).wait()
    left = b"".join(path.read_bytes() for path in device.path.rglob("*") if path.is_file())
    assert b"777123" not in left and b"derived" not in left
    assert not [*device.path.glob("snapshots/*"), *device.path.glob("personal/model/*")]
    assert json.loads(local_api.feed(b'[{"tiny": 1, "huge": 2}]'))["stored"] == 1
    assert cli(*PREDICT.format(root).split())[0] == 0


def test_feed_fails_if_it_had_to_drop_a_label(root, cli):
    device = DeviceFolder(root / "d")
    server = serve(device.socket, None, {"Feed": local_api_of(device).feed})
    (root / "labels.csv").write_text("tiny,huge,label,row_id\n1,2,a,row-999-abcdef\n")
    status, _, errors = cli("device", "feed", device.path, "--input", root / "labels.csv")
    server.stop(0).wait()
    assert status == 1 and "not taken" in errors


def test_a_limit_is_lifted_only_by_a_line_that_says_so(root):
    device, path = DeviceFolder(root / "d"), root / "d/owner.toml"
    path.unlink()
    with pytest.raises(
        InputError, match=r"owner\.toml has lost.*= 900.*cpu_share = 1.0; daily_energy_j = inf"
    ):
        settings_for(device, None, "a", "pi4")
    path.write_text("[limits]\ncpu_share = 1.0\ndaily_energy_j = inf")
    device.write_settings(settings := settings_for(device, None, "a", "pi4"))
    assert (settings.limits.cpu_share, settings.limits.daily_energy_j) == (1, None)
    path.unlink()
    assert settings_for(device, None, "a", "pi4").limits == settings.limits


def test_an_emptied_owners_file_lifts_no_limit_though_the_settings_are_gone(root):
    (device := DeviceFolder(root / "d")).settings.unlink(), (device.path / "owner.toml").write_text("")
    with pytest.raises(InputError, match=r"owner\.toml is empty"):
        settings_for(device, None, "a", "pi4")


def test_a_device_names_its_damaged_store_as_it_starts(root, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("fewfed.deploy.device.up.ProcessGroup", interrupt)
    device, said = DeviceFolder(root / "d"), []
    (device.path / "examples.db").write_bytes(b"")
    with pytest.raises(KeyboardInterrupt):
        start(device, settings_for(device, None, "a", "pi4"), device.uplink, said.append)
    assert "examples.db is damaged" in said[0]


def test_a_device_that_is_up_tells_the_server_of_its_faults_and_of_no_path(root, monkeypatch):
    device = DeviceFolder(root / "d")
    worker, disk = Device(device.read_settings(), ModelCache(), None), SimpleNamespace(free=9e9)
    monkeypatch.setattr("shutil.disk_usage", lambda _: disk)
    monkeypatch.setattr("fewfed.deploy.doctor.checkup.library_findings", lambda: [fault("torch", str(root))])

    def told(worker_status=None):
        Checkup(device).look(worker_status)
        return Payload.from_bytes(worker.answer(Describe().payload().to_bytes())).fields["faults"]

    assert told() == [] and told(-9) == [] and told(-4) == ["torch does not work on it"]
    (device.path / "owner.toml").write_text("a secret = ")
    DAMAGES["cut"](device.path / "personal/model/trained.safetensors")
    disk.free = 1e8
    assert told() == [
        "its disk is nearly full",
        "its owner.toml is damaged or wrong",
        "one of its stored files is damaged",
    ]


def test_a_disk_that_has_become_read_only_stops_no_device(root, monkeypatch):
    refused = []

    def unlink(path, **_):
        refused.append(path.name)
        raise OSError("Read-only file system")

    with monkeypatch.context() as patch:
        patch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=9e9))
        patch.setattr("pathlib.Path.unlink", unlink)
        Checkup(DeviceFolder(root / "d")).look()
    assert refused == ["faults.json"]


def test_a_question_aside_leaves_the_meter_for_the_run(root):
    worker = Device(DeviceFolder(root / "d").read_settings(), ModelCache(), None)
    with worker.meter.phase("keep"):
        pass
    replies = [worker.answer(Describe(aside=aside).payload().to_bytes()) for aside in (True, None, None)]
    assert [[*Payload.from_bytes(each).fields["phases"]] for each in replies] == [[], ["keep"], []]


def test_what_can_be_remade_is(root, trained):
    fleet = FleetFolder(root / "fleet")
    DAMAGES["cut"](root / "d/cache/cache-2.db")
    assert [each.check for each in examine(root / "d") if "cache-2.db" in each.found] == ["cache"]
    assert "cache" not in [each.check for each in examine(root / "d")]
    DAMAGES["cut"](fleet.path / "status.json"), DAMAGES["zeroed"](next(fleet.path.rglob("*.safetensors")))
    FleetService(fleet, InlineGrid([])).tick(), publishing.publish(fleet, trained)
    assert not faults(fleet.path)
