import json
import shutil
import subprocess
import sys

import pytest

import fewfed
from fewfed.client.approved_models import ApprovedModels
from fewfed.client.settings import DeviceSettings
from fewfed.common.backends.onnx.prepared import GRAPH
from fewfed.common.errors import InputError, RefusalError
from fewfed.common.models import source as sources
from fewfed.common.models.bundle import bundle_of, graphs_in, read_members, unbundle
from fewfed.common.models.choice import graph_for
from fewfed.common.recipe.reading import LIGHT_MODEL, build_recipe, following, read_recipe, settled
from fewfed.deploy.simulation.tiny import write_model, write_project
from fewfed.deploy.workflows.earlier import continuing
from tests.helpers import DAMAGES, lines_of

ROWS = [{"text": text} for text in ("apple pear fig", "cat dog owl", "red blue pink")]
MPNET = "sentence-transformers/all-mpnet-base-v2"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("light"), method="auto", backend="onnx")


@pytest.fixture(scope="module")
def trained(project):
    fewfed.run(project, out := project.parent / "run", engine="inline", quiet=True)
    return out


def approving(folder, *models):
    approved = list(map(str, models))
    return ApprovedModels(
        DeviceSettings(name="a", folder=folder, board="pi4", approved=approved, progress_file=folder / "p")
    )


@pytest.mark.parametrize(
    ("keys", "model", "backend"),
    [
        ({}, LIGHT_MODEL, "onnx"),
        ({"method": "moments", "backend": "torch"}, LIGHT_MODEL, "torch"),
        ({"method": "fedavg"}, MPNET, "auto"),
        ({"model": LIGHT_MODEL}, LIGHT_MODEL, "auto"),
        ({"task": {"template": "{text} {mask}"}}, "FacebookAI/roberta-base", "auto"),
    ],
)
def test_only_a_recipe_that_names_no_model_takes_the_light_path_unasked(keys, model, backend):
    recipe = settled(build_recipe(keys), kind="text")
    assert (recipe.model, recipe.backend) == (model, backend)
    assert bool(recipe.task.names) == (model == LIGHT_MODEL and "model" not in keys)


def test_a_method_that_needs_gradients_runs_on_torch():
    assert build_recipe({"method": "fedavg", "backend": "onnx"}).backends == ["torch"]


def test_a_run_keeps_the_default_model_of_the_run_that_it_continues():
    unnamed = build_recipe({})
    stored = settled(build_recipe({"model": MPNET}), kind="text")
    assert settled(continuing(unnamed, stored, None), kind="text") == stored
    assert following(unnamed, MPNET).model == MPNET
    assert following(build_recipe({"method": "fedavg"}), LIGHT_MODEL).model == LIGHT_MODEL


def test_auto_tunes_nothing_on_the_light_path_and_says_so(project, trained, cli, tmp_path):
    assert {line["stage"] for line in lines_of(trained)} == {"moments"}
    assert json.loads((trained / "summary.json").read_text())["accuracy"] > 0.8
    status, *said = cli("run", project, "--out", tmp_path / "next", "--engine", "inline", "--from", trained)
    assert status == 0 and "tunes nothing" in " ".join("".join(said).split())
    assert fewfed.load(tmp_path / "next").predict(ROWS) == fewfed.load(trained).predict(ROWS)


def test_a_saved_model_carries_its_graph(trained, tmp_path, monkeypatch):
    wanted, moved = fewfed.load(trained).predict(ROWS), shutil.copytree(trained, tmp_path / "moved")
    monkeypatch.setenv(sources.CACHE_VARIABLE, str(tmp_path / "empty"))
    description = moved / "model" / "model.json"
    before = description.read_text()
    description.write_text(before.replace(read_members(moved)[0].name, "/nowhere"))
    assert fewfed.load(moved).predict(ROWS) == wanted
    DAMAGES["zeroed"](graphs_in(moved)[0] / GRAPH)
    with pytest.raises(InputError, match="Delete its folder"):
        fewfed.load(moved)
    shutil.rmtree(graphs_in(moved)[0])
    description.write_text(before)
    assert fewfed.load(moved).predict(ROWS) == wanted


def test_a_full_device_prepares_its_own_graph_from_what_its_owner_approved(project, trained, tmp_path):
    bundle = bundle_of(trained)
    source = approving(tmp_path, project.parent / "tiny-model").under(bundle)
    assert source.folder.parent == tmp_path / "graphs"
    unbundle(bundle, source, tmp_path / "served")
    assert fewfed.load(tmp_path / "served").predict(ROWS) == fewfed.load(trained).predict(ROWS)
    with pytest.raises(RefusalError, match="has not approved"):
        approving(tmp_path, "someone/else").under(bundle)
    bundle.fields["model"]["pretrained"]["backend"] = "onnx:../graph"
    with pytest.raises(RefusalError, match="cannot prepare"):
        approving(tmp_path, project.parent / "tiny-model").under(bundle)


def test_a_light_device_runs_only_the_graphs_in_its_kit(project, trained, tmp_path, monkeypatch):
    kit = shutil.copytree(graph_for(str(project.parent / "tiny-model")).folder, tmp_path / "kit")
    monkeypatch.setitem(sys.modules, "torch", None)
    device, bundle = approving(tmp_path, kit), bundle_of(trained)
    assert device.under(bundle).folder == kit
    for backend, cause in {"onnx:fp32": "its kit has no", "torch": "cannot train by gradients"}.items():
        bundle.fields["model"]["pretrained"]["backend"] = backend
        with pytest.raises(RefusalError, match=cause):
            device.under(bundle)


def test_one_light_device_puts_the_run_on_the_light_path_or_is_named(project, tmp_path):
    mixed = ['split.board=["pi4","zero2"]', "backend=auto"]
    fewfed.run(project, tmp_path / "run", engine="inline", overrides=mixed, quiet=True)
    assert read_recipe(tmp_path / "run" / "recipe.toml").backend == "onnx"
    for more, cause in {"method=fedavg": "trains by gradients", "backend=torch": "asks for torch"}.items():
        with pytest.raises(InputError, match=f"{cause}.*no torch: '[^']*'\\."):
            fewfed.run(project, tmp_path / "other", engine="inline", overrides=[*mixed, more], quiet=True)
    assert not (tmp_path / "other").exists()


_FIRST_RUN = """
import sys, fewfed
try:
    fewfed.run(*sys.argv[1:3], engine="inline", overrides=sys.argv[3:], quiet=True)
except fewfed.InputError as error:
    print(error)
assert "torch" not in sys.modules
"""


@pytest.mark.slow
@pytest.mark.parametrize(("family", "said"), [("roberta", ""), ("electra", "has the architecture electra")])
def test_preparing_a_graph_leaves_no_torch_behind(project, tmp_path, family, said):
    model = write_model(tmp_path / "model", family, num_hidden_layers=1)
    command = [sys.executable, "-c", _FIRST_RUN, project, tmp_path / "run", f"model={model}"]
    assert said in subprocess.check_output(command, text=True)
    assert (tmp_path / "run" / "summary.json").exists() == (not said)


_WITHOUT_TORCH = """
import json, sys
sys.modules.update(torch=None, transformers=None, onnx=None)  # importing any of them fails
from pathlib import Path

import fewfed
from fewfed.client.device import Device
from fewfed.client.local_api import LocalApi
from fewfed.client.model_cache import ModelCache
from fewfed.client.settings import DeviceSettings
from fewfed.common.models.bundle import bundle_of, graphs_in
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.serving import Publish
from fewfed.deploy.cli.main import main
from fewfed.deploy.workflows.adapt import adapt

recipe, out, rows = Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])
fewfed.run(recipe, out, engine="inline", overrides=["split.devices=5", "split.class_skew=0.1"], quiet=True)
(folder := out.parent / "device").mkdir()
own = {"identity": "a", "approved": list(map(str, graphs_in(out))), "progress_file": folder / "progress"}
device = Device(DeviceSettings(name="a", folder=folder, board="pi4", **own), ModelCache(), None)
bundle = bundle_of(out)
said = Payload.from_bytes(device.answer(Publish(**bundle.fields).payload(bundle.arrays).to_bytes())).fields
with device.turns.taken():  # as during a pass
    served = json.loads(LocalApi(device).predict(json.dumps(rows).encode()))
print(json.dumps([said, served, fewfed.load(out).predict(rows)]))
merged = (recipe.parent / "test.csv").read_text().replace(",fruit", ",animal")
(mine := out.parent / "mine.csv").write_text(merged)
assert adapt(out, str(mine), out.parent / "mine", "utf-8").helped
sys.argv = ["fewfed", "predict", str(out), "--input", str(recipe.parent / "test.csv")]
main()
"""


@pytest.mark.slow
def test_running_predicting_serving_and_adapting_need_no_torch(project, trained, tmp_path):
    command = [sys.executable, "-c", _WITHOUT_TORCH, project, tmp_path / "run", json.dumps(ROWS)]
    first, *predicted = subprocess.check_output(command, text=True, timeout=300).splitlines()
    said, served, loaded = json.loads(first)
    assert said["light"] and said["served"] and len(predicted) == 61
    for answers in (served, loaded):
        for ours, wanted in zip(answers, fewfed.load(trained).predict(ROWS), strict=True):
            assert ours["prediction"] == wanted["prediction"]
            assert ours["confidence"] == pytest.approx(wanted["confidence"], abs=1e-3)
