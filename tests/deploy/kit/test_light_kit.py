"""Kits without torch, and what `doctor` and `--dry-run` make of a light device."""

import json
import re
import socket
import subprocess
import sys
import tarfile
import tomllib

import pytest
from helpers import ROOT

from fewfed import InputError
from fewfed.common.backends.onnx.prepared import open_prepared
from fewfed.common.models.choice import graph_for
from fewfed.common.recipe.reading import read_recipe
from fewfed.deploy.doctor.machine import memory_finding
from fewfed.deploy.fleet import enrolment
from fewfed.deploy.workflows.dataset import fleet_dataset
from fewfed.deploy.workflows.estimate import estimate
from fewfed.server.fleet.folder import FleetFolder

HEAVY = {"torch", "transformers", "peft", "datasets", "pyarrow", "onnx"}


@pytest.fixture
def address():
    """One at which nothing answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield "{}:{}".format(*held.getsockname())


@pytest.fixture
def kit_of(tmp_path, address):
    enrolment.create(fleet := FleetFolder(tmp_path / "fleet"), address, None, None)

    def write(board="pi4", models=("kernel",), **options):
        out = tmp_path / f"{len([*tmp_path.glob('*.tar.gz')])}.tar.gz"
        enrolment.add(fleet, "a", board, out, None, None, models, offline=False, **options)
        with tarfile.open(out) as archive:
            archive.extractall(out.with_suffix(""), filter="tar")
        return out.with_suffix("") / "fewfed-kit"

    return write


def pinned(path):
    return dict(re.findall(r"(?m)^(\S+)==(\S+)", path.read_text()))


@pytest.mark.parametrize("pins", ["arm64", "tx2"])
def test_light_pins_are_a_boards_full_ones_without_the_heavy_packages(pins):
    full, light = (pinned(ROOT / f"deploy/kit/pins/{pins}{kind}.txt") for kind in ("", "-light"))
    assert light.items() < full.items() and "onnxruntime" in light and light["tokenizers"] < "1"
    assert not HEAVY & light.keys() and HEAVY - full.keys() == {"datasets"}


def test_a_light_kit_carries_the_graph_that_a_run_uses_and_not_its_source(kit_of, tiny_model):
    kit = kit_of(models=[str(tiny_model)], light=True)
    [model] = tomllib.loads((kit / "kit.toml").read_text())["models"]
    open_prepared(kit / model, graph_for(str(tiny_model)).fingerprint)
    assert not [*kit.rglob("*.safetensors")] and not HEAVY & pinned(kit / "requirements.txt").keys()
    assert re.search(r"(?m)^uv=uv==\d", (kit / "kit.env").read_text())  # the installer may need a Python


def test_an_upgrade_stays_light_until_it_is_told_and_a_zero_2_always_does(kit_of):
    def has_torch(*board, **options):
        return "torch" in pinned(kit_of(*board, **options) / "requirements.txt")

    kits = [has_torch(), has_torch(light=True), has_torch(), has_torch(light=False), has_torch("zero2")]
    assert kits == [True, False, False, True, False]
    with pytest.raises(InputError, match="too little memory for torch"):
        kit_of("zero2", light=False)
    with pytest.raises(InputError, match="mlp needs torch"):
        kit_of(models=["mlp"])


def test_only_the_flag_lets_a_device_reply_unmasked(kit_of):
    plain, consenting = (
        tomllib.loads((kit_of(allow_clear=each) / "owner.toml").read_text()) for each in (False, True)
    )
    assert "allow_clear" not in plain and consenting == plain | {"allow_clear": ["all"]}


def test_a_light_kits_doctor_examines_its_own_device_and_asks_no_torch(kit_of, address, tmp_path):
    prefix = tmp_path / "prefix"
    subprocess.run(
        [kit_of("zero2") / "install.sh", "--prefix", prefix, "--environment", sys.prefix], check=True
    )
    done = subprocess.run([prefix / "fewfed", "doctor", "--json"], capture_output=True, cwd=tmp_path)
    findings = {each["check"]: each for each in json.loads(done.stdout)}
    assert "light device" in findings["torch"]["found"] and findings["onnxruntime"]["state"] == "ok"
    assert findings["server"]["state"] == "fault" and address in findings["server"]["found"]
    assert memory_finding(0.44e9, light=True).state == "ok"
    assert "--light" in memory_finding(0.44e9, light=False).remedy


@pytest.mark.parametrize("backend", ["onnx", "torch"])
def test_a_dry_run_offers_the_smallest_board_only_a_model_without_torch(tmp_path, tiny_model, backend):
    (recipe := tmp_path / "recipe.toml").write_text(
        f'method = "moments"\nmodel = "{tiny_model}"\nbackend = "{backend}"\n'
        '[task]\ninputs = ["text"]\nkind = "text"\nlabels = { a = "a", b = "b" }\n'
    )
    fits = {each["board"]: each["fits"] for each in estimate(fleet_dataset(read_recipe(recipe)))["devices"]}
    assert fits["pi4"] and fits.get("zero2", False) == (backend == "onnx")
