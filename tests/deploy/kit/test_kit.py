"""Kits, their installer, and `doctor` on a server of our own."""

import json
import os
import platform
import re
import shutil
import socket
import ssl
import subprocess
import sys
import tarfile
import threading
from contextlib import suppress
from datetime import timedelta

import pytest
from helpers import ROOT, plant

from fewfed import InputError
from fewfed.common.models.source import find_model
from fewfed.common.recipe.reading import read_recipe
from fewfed.deploy.device.folder import DeviceFolder, Uplink
from fewfed.deploy.doctor.link import link_findings
from fewfed.deploy.doctor.machine import library_finding, machine_findings
from fewfed.deploy.fleet import authority, enrolment
from fewfed.deploy.workflows.dataset import fleet_dataset
from fewfed.server.fleet.folder import FleetFolder


@pytest.fixture
def fleet(tmp_path):
    enrolment.create(folder := FleetFolder(tmp_path / "fleet"), "127.0.0.1:9092", None, None)
    return folder


def unpacked(fleet, name, out, data=None):
    enrolment.add(
        fleet, name, "pi4", kit := fleet.path.parent / f"{out}.tar.gz", data, None, [], offline=False
    )
    with tarfile.open(kit) as archive:
        archive.extractall(fleet.path.parent / out, filter="tar")
    return fleet.path.parent / out / "fewfed-kit"


def install(kit, prefix, *options):
    return subprocess.run([kit / "install.sh", "--prefix", prefix, *options], capture_output=True, text=True)


def test_keys_are_their_owners_alone_and_the_server_keeps_no_devices(fleet, tmp_path):
    kit = unpacked(fleet, "a", "kit")
    private = [
        fleet.path,
        fleet.path / "ca.key",
        fleet.path / "server.key",
        tmp_path / "kit.tar.gz",
        kit / "node.key",
    ]
    assert [path.stat().st_mode & 0o77 for path in private] == [0] * 5
    assert not any(
        b"OPENSSH PRIVATE" in path.read_bytes() for path in fleet.path.rglob("*") if path.is_file()
    )
    assert not [path for path in kit.rglob("*.key") if path.name != "node.key"]


def test_an_installer_runs_again_upgrades_and_refuses_what_would_lose_a_device(fleet, tmp_path):
    data, prefix, ours = (
        '/srv/my "notes"; $(touch x).csv',
        tmp_path / "a prefix",
        ["--environment", sys.prefix],
    )
    first, newer, other = (
        unpacked(fleet, "a", "first", data),
        unpacked(fleet, "a", "newer"),
        unpacked(fleet, "b", "other"),
    )
    assert "no key is installed" in install(newer, prefix, *ours).stderr and not prefix.exists()
    assert install(first, prefix, *ours).returncode == 0
    (prefix / "device/owner.toml").write_text("limits.cpu_share = 0.5")
    assert install(newer, prefix, *ours).returncode == 0
    assert "another device's" in install(other, prefix, *ours).stderr
    device = DeviceFolder(prefix / "device")
    assert (str(device.data_path()), device.owner.limits.cpu_share) == (data, 0.5)
    assert device.uplink.key.read_bytes() == (first / "node.key").read_bytes()
    assert "doctor" in subprocess.check_output([prefix / "fewfed", "--help"], text=True)


def test_a_kit_that_is_unpacked_over_an_older_one_installs_only_its_own_files(fleet, tmp_path):
    plant(tmp_path / "env/bin", {"flower-supernode": "", "python": "#!/bin/sh"})
    prefix, ours = tmp_path / "prefix", ["--environment", tmp_path / "env"]
    first = unpacked(fleet, "a", "first")
    assert install(first, prefix, *ours).returncode == 0
    stale = {"node.key": "another device's", "code/fewfed-0.0.1.dist-info/METADATA": "", "code/gone.py": ""}
    plant(tmp_path / "newer/fewfed-kit", stale)
    assert install(unpacked(fleet, "a", "newer"), prefix, *ours).returncode == 0
    assert (prefix / "device/node.key").read_bytes() == (first / "node.key").read_bytes()
    installed, own = (
        {path.relative_to(each) for path in each.rglob("*")} for each in (prefix / "code", first / "code")
    )
    assert installed == own


@pytest.mark.skipif(platform.machine() == "aarch64", reason="this system would suit")
def test_an_unsuitable_system_is_refused_before_anything_changes(fleet, tmp_path):
    assert "64-bit ARM" in install(unpacked(fleet, "a", "kit"), tmp_path / "prefix").stderr
    assert not (tmp_path / "prefix").exists()


def test_a_revoked_device_gets_a_new_key_and_a_kit_is_never_overwritten(fleet, tmp_path):
    old = unpacked(fleet, "a", "old") / "node.key"
    enrolment.revoke(fleet, "a")
    assert (unpacked(fleet, "a", "new") / "node.key").read_bytes() != old.read_bytes()
    for name, out, message in [
        ("b", "new", "only key"),
        ("../b", "x", "cannot be called"),
        ("server", "x", "kept for"),
    ]:
        with pytest.raises(InputError, match=message):
            unpacked(fleet, name, out)
    assert list(fleet.enrolled()) == ["a"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_the_units_verify(tmp_path):
    units = [*ROOT.glob("deploy/kit/files/**/*.service"), *ROOT.glob("examples/systemd/*")]
    for unit in units:  # their programs must exist
        text = unit.read_text().replace("/opt/fewfed/fewfed", sys.executable)
        (tmp_path / unit.name).write_text(text.replace("/opt/fewfed-server/bin/fewfed", sys.executable))
    done = subprocess.run(
        ["systemd-analyze", "verify", *(tmp_path / unit.name for unit in units)],
        capture_output=True,
        text=True,
    )
    assert (len(units), done.returncode) == (5, 0) and "fewfed" not in done.stderr


def examined(fleet, trusted):
    """What doctor finds on a TLS server that has the fleet's certificate."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(fleet.certificate, fleet.path / "server.key")
    with context.wrap_socket(socket.create_server(("127.0.0.1", 0)), server_side=True) as server:

        def greet():
            with suppress(OSError):
                server.accept()[0].close()

        (thread := threading.Thread(target=greet)).start()
        *_, last = link_findings(Uplink(address=f"localhost:{server.getsockname()[1]}", authority=trusted))
        thread.join()
    return last.check, last.state


def test_doctor_names_what_is_wrong_with_a_certificate(fleet, tmp_path, monkeypatch):
    trusted = shutil.copy(fleet.authority, tmp_path)  # as a device has it, through every renewal
    assert examined(fleet, trusted) == ("server name", "fault")
    enrolment.renew(fleet, "localhost:9092")
    assert examined(fleet, trusted) == ("certificate", "ok")
    enrolment.create(other := FleetFolder(tmp_path / "other"), "localhost:9092", None, None)
    assert examined(other, trusted) == ("authority", "fault")
    authority.issue(fleet, "localhost", days=-1)
    assert examined(fleet, trusted) == ("certificate", "fault")
    monkeypatch.setattr(authority, "timedelta", lambda days: timedelta(days + 30))  # we are a month behind
    enrolment.renew(fleet)
    assert examined(fleet, trusted) == ("clock", "fault")


def test_doctor_advises_on_an_illegal_instruction_and_on_a_tx2(tmp_path):
    assert "2.6.0" in library_finding("torch", ["sh", "-c", "ulimit -c 0; kill -ILL $$"]).remedy
    findings = {each.check: each for each in machine_findings(tmp_path, tmp_path, "tx2")}
    assert "on its CPU" in findings["board"].found and "GFLOP/s" in findings["onnxruntime"].found
    assert "modelled" in findings["sensor"].found


def test_what_would_fail_later_is_refused_now(fleet, tmp_path):
    for encoding, offline, message in [("latin-99", False, "Unknown encoding"), (None, True, "--model")]:
        with pytest.raises(InputError, match=message):
            enrolment.add(fleet, "a", "pi4", tmp_path / "kit", None, encoding, [], offline=offline)
    with pytest.raises(InputError, match="control port"):
        enrolment.renew(fleet, "127.0.0.1:9093")
    assert (fleet.enrolled(), fleet.settings.address) == ({}, "127.0.0.1:9092")


def test_a_tx2_is_not_given_weights_that_it_cannot_load(fleet, tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    with pytest.raises(InputError, match="save_pretrained, which writes safetensors"):
        enrolment.add(fleet, "a", "tx2", tmp_path / "kit", None, None, [str(model)], offline=False)
    assert enrolment.add(fleet, "a", "pi4", tmp_path / "kit", None, None, [str(model)], offline=False)


def test_a_packed_model_keeps_its_subfolders(fleet, tmp_path, tiny_model):
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = json.dumps([{"path": at, "type": f"sentence_transformers.models.{kinds[at]}"} for at in kinds])
    files = {"modules.json": modules, "1_Pooling/config.json": '{"pooling_mode_cls_token": true}'}
    model = plant(shutil.copytree(tiny_model, tmp_path / "model"), files)
    enrolment.add(fleet, "a", "pi4", tmp_path / "kit", None, None, [str(model)], offline=False)
    with tarfile.open(tmp_path / "kit") as archive:
        archive.extractall(tmp_path, filter="tar")
    [packed] = (tmp_path / "fewfed-kit/pretrained").iterdir()
    assert find_model(str(packed)).fingerprint == find_model(str(model)).fingerprint


def on_stub_system(root, script, *arguments, **stubs):
    """Run shell text with its system folders under `root`. Commands that need root only log to `calls`."""
    logged = ["chown", "getent", "runuser", "sync", "systemctl", "useradd", "usermod"]
    stubs = {name: f'echo {name} "$@" >>"{root}/calls"' for name in logged} | {"id": "echo 0"} | stubs
    plant(root / "stubs", {name: f"#!/bin/sh\n{body}\n" for name, body in stubs.items()})
    for folder in ("etc/systemd/system", "usr/local/bin", "tmp"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    script = re.sub(r"(?<=[\s='])/(?=boot/|etc/|opt/|root/|tmp\b|usr/local/|var/lib/)", f"{root}/", script)
    variables = os.environ | {"PATH": f"{root}/stubs:{os.environ['PATH']}"}
    return subprocess.run(["sh", "-ec", script, *arguments], env=variables, cwd=root).returncode


def test_the_service_and_doctor_see_the_same_sensor_and_data(fleet, tmp_path):
    installer = unpacked(fleet, "a", "kit") / "install.sh"
    plant(tmp_path / "env/bin", {"flower-supernode": "", "python": "#!/bin/sh"})
    assert not on_stub_system(tmp_path, installer.read_text(), installer, "--environment", tmp_path / "env")
    assert re.search("usermod .* video fewfed.*runuser .* doctor", (tmp_path / "calls").read_text(), re.S)
    unit = (tmp_path / "etc/systemd/system/fewfed-device.service").read_text()
    assert not re.search("^PrivateTmp", unit, re.M)


def test_a_first_boot_keeps_the_kit_until_its_installer_has_succeeded(fleet, tmp_path):
    kit = unpacked(fleet, "a", "kit")
    assert not (kit / "first-boot/meta-data").exists()  # the image's own must stay
    (boot := tmp_path / "boot/firmware").mkdir(parents=True)
    shutil.copy(tmp_path / "kit.tar.gz", boot / "fewfed-kit.tar.gz")
    assert not on_stub_system(tmp_path, (kit / "first-boot/user-data").read_text().partition("- |")[2])
    assert not list(boot.iterdir()) and "enable fewfed-install" in (tmp_path / "calls").read_text()
    unit = (tmp_path / "etc/systemd/system/fewfed-install.service").read_text()
    assert "Restart=on-failure" in unit
    for status in (1, 0):
        waiting = plant(tmp_path / "root/first-boot/fewfed-kit", {"install.sh": f"#!/bin/sh\nexit {status}"})
        assert on_stub_system(tmp_path, re.search("ExecStart=(.*)", unit)[1]) == status
        assert (waiting / "node.key").exists() == bool(status)


def test_a_container_runs_its_images_code_and_the_server_has_a_recipe(fleet, tmp_path):
    compose = (ROOT / "examples/docker/compose.yaml").read_text()
    script = compose.rpartition("- |")[2].partition("    volumes:")[0]
    unpacked(fleet, "device-1", "kit")
    (tmp_path / "kits").mkdir()
    shutil.copy(tmp_path / "kit.tar.gz", tmp_path / "kits/device-1.tar.gz")
    plant(tmp_path / "opt/env/bin", {"flower-supernode": "", "python": "#!/bin/sh"})
    assert on_stub_system(tmp_path, script, fewfed="exit 7") == 7
    recipe = read_recipe(ROOT / "examples/docker" / re.search(r'"\./(\w+\.toml):', compose)[1])
    assert fleet_dataset(recipe).recipe.task.names
