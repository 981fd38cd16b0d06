"""A saved model's files: their tensors' names, their verification, and format 1."""

import json
import re
import shutil

import numpy as np
import pytest
import safetensors.numpy
from helpers import classifier_of, plant, write_image_model
from torch import nn

from fewfed.client.meters.meter import Meter
from fewfed.client.model_cache import ModelCache
from fewfed.common.backends.torch.build import build_classifier
from fewfed.common.backends.torch.image import pretrained
from fewfed.common.errors import DamagedError, InputError
from fewfed.common.models.bundle import bundle_id, bundle_of, model_sha256, read_tensors, unbundle
from fewfed.common.models.ref import ModelRef
from fewfed.common.models.saved import load_model, save_model
from fewfed.common.models.source import find_model, weights_id
from fewfed.common.portable.reading import Reading
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.recipe.reading import build_recipe
from fewfed.common.recipe.schema import Task, Tune
from fewfed.deploy.workflows.earlier import sources_of

TASK = Task(inputs=["image"], kind="image", labels={"a": ["a"], "b": ["b"]})
# As transformers 5.5 calls the parts of a layer.
OLDER = {
    "attention.q_proj": "attention.attention.query",
    "attention.k_proj": "attention.attention.key",
    "attention.v_proj": "attention.attention.value",
    "attention.o_proj": "attention.output.dense",
}
OLDER_VIT = OLDER | {"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense", "layers": "encoder.layer"}


def rename_parts(monkeypatch, renamed):
    """Models list their tensors as another version of transformers would."""

    def named_parameters(self):
        for name, tensor in nn.Module.named_parameters(self):
            yield re.sub("|".join(renamed), lambda part: renamed[part[0]], name), tensor

    monkeypatch.setattr(pretrained.ImageClassifier, "named_parameters", named_parameters)


def saved(run, classifier):
    model = {"weights": np.random.default_rng(0).random(classifier.weights().size, np.float32)}
    model |= {"head_bias": np.arange(1.0, classifier.task.outputs + 1)}
    save_model(run / "model", classifier, model)
    return model


def as_format_1(run, classifier, model):
    description = json.loads((run / "model" / "model.json").read_bytes()) | {"format": 1}
    del description["pretrained"]["reading"], description["pretrained"]["backend"]
    description["pretrained"]["fingerprint"] = weights_id(classifier.source.fingerprint)
    plant(run, {"model/model.json": json.dumps(description)})
    tensors = dict(zip(classifier.trainable, classifier.named(model["weights"]).values(), strict=True))
    tensors["head_bias"] = model["head_bias"]
    safetensors.numpy.save_file(tensors, run / "model" / "trained.safetensors")


@pytest.mark.parametrize(("family", "renamed"), [("dinov2", OLDER), ("vit", OLDER_VIT)])
def test_versions_of_transformers_agree_on_vectors_and_files(tmp_path, monkeypatch, family, renamed):
    source = find_model(str(write_image_model(tmp_path / "base", family)))
    server = build_classifier(source, TASK, Tune(rule="all"))
    assert list(server.trainable) == sorted(server.trainable)  # the order in checkpoints of format 1
    model = saved(tmp_path / "new", server)
    with monkeypatch.context() as older:
        rename_parts(older, renamed)
        board = build_classifier(source, TASK, Tune(rule="all"))
        assert np.array_equal(board.weights(), server.weights()) and board.layout == server.layout
        assert np.array_equal(load_model(tmp_path / "new")[1]["weights"], model["weights"])
    as_format_1(tmp_path / "new", board, model)
    assert np.array_equal(load_model(tmp_path / "new")[1]["weights"], model["weights"])


def test_an_unknown_layout_is_refused(tmp_path, monkeypatch):
    source = find_model(str(write_image_model(tmp_path / "base", "vit")))
    saved(tmp_path, server := build_classifier(source, TASK, Tune()))
    setup = ClientConfig.of(build_recipe({"task": {"inputs": "text"}}), "").model_copy(
        update={"layouts": [server.layout], "task": TASK, "tune": Tune()}
    )
    asked = ModelRef.of(setup), source, setup, Meter(int, None)
    ModelCache().get(*asked)
    rename_parts(monkeypatch, {"q_proj": "asking"})
    with pytest.raises(InputError, match="version of transformers"):
        ModelCache().get(*asked)
    with pytest.raises(InputError, match=r"trained\.safetensors lacks"):
        load_model(tmp_path)


def zeroed(content):
    return content[:-60] + bytes(20) + content[-40:]


@pytest.mark.parametrize("file", ["model.json", "trained.safetensors"])
@pytest.mark.parametrize("damage", [lambda content: content[:-30], lambda _: b"", zeroed])
@pytest.mark.parametrize("version", [1, 2])
def test_a_damaged_file_is_named(tmp_path, tiny_model, file, damage, version):
    model = saved(tmp_path, classifier := classifier_of(tiny_model))
    if version == 1:
        as_format_1(tmp_path, classifier, model)
        plant(tmp_path, {"summary.json": json.dumps({"model_sha256": model_sha256(model)})})
    read_tensors(tmp_path)
    path = tmp_path / "model" / file
    path.write_bytes(damage(path.read_bytes()))
    for read in (load_model, bundle_of):
        with pytest.raises(DamagedError, match=re.escape(file)):
            read(tmp_path)


def test_a_save_cut_between_the_two_files(tmp_path, tiny_model):
    """It is harmless within a run, and noticed between two models."""
    classifier = classifier_of(tiny_model)
    saved(tmp_path / "run", classifier)
    save_model(tmp_path / "later" / "model", classifier, classifier.loaded())
    saved(tmp_path / "other", classifier_of(tiny_model, template="{text} is {mask}"))
    shutil.copy(tmp_path / "later/model/trained.safetensors", tmp_path / "run/model")
    assert np.array_equal(load_model(tmp_path / "run")[1]["weights"], classifier.weights())
    shutil.copy(tmp_path / "other/model/trained.safetensors", tmp_path / "run/model")
    with pytest.raises(DamagedError, match="do not belong together"):
        load_model(tmp_path / "run")


def test_format_1_keeps_its_reading_when_published_or_continued(tmp_path, tiny_model):
    run, classifier = tmp_path / "run", classifier_of(tiny_model)
    as_format_1(run, classifier, saved(run, classifier))
    old = load_model(run)[0].source
    assert old.reading == Reading() != classifier.source.reading
    unbundle(bundle := bundle_of(run), classifier.source, tmp_path / "served")
    assert load_model(tmp_path / "served")[0].source == old and str(tiny_model) not in str(bundle.fields)
    assert bundle_id(bundle_of(tmp_path / "served")) == bundle_id(bundle)
    recipe = build_recipe({"model": str(tiny_model), "task": {"inputs": "text"}})
    assert sources_of(recipe, None, run) == (old, None)


def test_a_model_that_will_not_load_is_named_without_its_path(tmp_path, tiny_model):
    folder = plant(shutil.copytree(tiny_model, tmp_path / "mine"), {"config.json": "{}"})
    with pytest.raises(InputError, match="Cannot load mine") as refusal:
        classifier_of(folder)
    assert str(tmp_path) not in str(refusal.value)
