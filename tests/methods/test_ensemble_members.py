import gc
import json
import shutil

import pytest

import fewfed
from fewfed.client.approved_models import ApprovedModels
from fewfed.client.settings import DeviceSettings
from fewfed.common.errors import InputError, RefusalError
from fewfed.common.models.bundle import bundle_of, read_members, read_task, unbundle
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.model import TrainedModel
from fewfed.common.models.saved import Members
from fewfed.common.recipe.reading import build_recipe
from fewfed.deploy.simulation.tiny import write_model, write_project
from tests.helpers import plant, read_rows

MODULES = [{"path": "", "type": "Transformer"}, {"path": "pooling", "type": "Pooling"}]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ensemble")
    sentences = write_model(folder / "sentences", "bert", hidden_size=48)
    plant(sentences, {"modules.json": json.dumps(MODULES), "pooling/config.json": "{}"})
    return write_project(folder, model=["sentences", "tiny-model"], backend=["onnx", "torch"])


@pytest.fixture(scope="module")
def trained(project):
    fewfed.run(project, out := project.parent / "run", engine="inline", quiet=True)
    return out


@pytest.fixture(scope="module")
def rows(project):
    return [{"text": text, "label": label} for text, label in read_rows(project.parent / "test.csv")]


def test_only_the_masked_member_reads_the_template_and_each_has_a_head(trained):
    assert read_task(trained).prompted
    assert Members(trained).each(
        lambda encoder, model: (encoder.task.prompted, encoder.source.backend[:4], "head_weight" in model)
    ) == [(False, "onnx", True), (True, "torc", True)]


def test_predictions_are_those_that_the_run_scored(trained, rows):
    answers, summary = fewfed.load(trained).predict(rows), json.loads((trained / "summary.json").read_text())
    assert sum(row["prediction"] == row["label"] for row in answers) / len(rows) == summary["accuracy"] > 0.8


def test_the_split_does_not_change_the_predictions(project, trained, rows, tmp_path):
    skewed = ["split.devices=6", "split.class_skew=0.1"]
    fewfed.run(project, tmp_path / "run", engine="inline", overrides=skewed, quiet=True)
    ours, theirs = (fewfed.load(each).predict(rows) for each in (tmp_path / "run", trained))
    for key in ("prediction", "unfamiliar"):
        assert [row[key] for row in ours] == [row[key] for row in theirs]
    assert sum(row["unfamiliar"] for row in ours) < 0.15 * len(rows)


def test_a_device_serves_with_one_member_in_memory_at_a_time(project, trained, rows, tmp_path, monkeypatch):
    def approving(*names):
        own = {"approved": [str(project.parent / name) for name in names], "progress_file": tmp_path / "p"}
        return ApprovedModels(DeviceSettings(name="a", folder=tmp_path, board="pi4", **own))

    def encoders():
        return sum(Encoder in type(each).__mro__ for each in gc.get_objects())

    bundle, wanted = bundle_of(trained), fewfed.load(trained).predict(rows)
    assert str(project.parent) not in str(bundle.fields)
    with pytest.raises(RefusalError, match="has not approved this tiny-model"):
        approving("sentences").under(bundle)
    unbundle(bundle, approving("sentences", "tiny-model").under(bundle), tmp_path / "served")
    gc.collect()
    before, alive, built = encoders(), [], Encoder.__init__
    monkeypatch.setattr(Encoder, "__init__", lambda *own: (alive.append(encoders() - before), built(*own))[1])
    model = TrainedModel(tmp_path / "served")
    assert model.predict(rows) == model.predict(rows) == wanted
    assert alive == [1, 1, 1]


def test_a_run_can_start_from_a_member_or_from_the_ensemble(project, trained, rows, tmp_path):
    def run(out, *overrides, start_from):
        fewfed.run(
            project, tmp_path / out, engine="inline", overrides=overrides, quiet=True, start_from=start_from
        )
        return tmp_path / out

    one = run(
        "one", f"model={project.parent / 'tiny-model'}", "backend=torch", "rounds=0", start_from=trained
    )
    both = run("both", start_from=one)
    assert [len(read_members(each)) for each in (one, both)] == [1, 2]
    ours, theirs = (fewfed.load(each).predict(rows) for each in (both, trained))
    assert [row["prediction"] for row in ours] == [row["prediction"] for row in theirs]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"method": "fedavg"}, "trains one model"),
        ({"model": ["a/b", "a/b"]}, "name each once"),
        ({"model": ["a/b", "mlp"]}, "no built-in network"),
        ({"backend": ["onnx"]}, "one for each model"),
        ({"revision": "main"}, "belongs to one model"),
        ({"model": []}, "model cannot be"),
    ],
)
def test_an_ensemble_that_makes_no_sense_is_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        build_recipe({"model": ["a/b", "c/d"]} | keys)


def test_a_copy_is_no_second_member(project, tmp_path):
    members = [
        project.parent / "tiny-model",
        shutil.copytree(project.parent / "tiny-model", tmp_path / "copy"),
    ]
    with pytest.raises(InputError, match="are the same model"):
        fewfed.run(project, tmp_path / "run", engine="inline", overrides=[f"model={list(map(str, members))}"])
