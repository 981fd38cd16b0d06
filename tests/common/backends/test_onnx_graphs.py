import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
import transformers
from tokenizers import processors

from fewfed.common.backends.onnx import prepare as preparing
from fewfed.common.backends.onnx.encoder import build_encoder
from fewfed.common.backends.onnx.graph import quantised
from fewfed.common.backends.onnx.prepare import PRECISIONS, centred_cosine, prepare
from fewfed.common.backends.onnx.prepared import GRAPH, MANIFEST, TOKENIZER, open_prepared, write_manifest
from fewfed.common.backends.onnx.session import Session
from fewfed.common.backends.torch.build import build_classifier
from fewfed.common.data.pictures import stored_picture
from fewfed.common.errors import DamagedError, InputError
from fewfed.common.models.source import find_model, locate
from fewfed.common.recipe.schema import Task, Tune
from fewfed.deploy.simulation.tiny import TOPICS, write_model
from tests.helpers import DAMAGES, TEXTS, plant, write_image_model, write_pictures

FAMILIES = ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet"]
PLAIN = Task(inputs=["text"], labels={topic: topic for topic in TOPICS})
PROMPTED = Task(template="{text} it is {mask} .", labels={topic: topic for topic in TOPICS})
ROWS = [*TEXTS, ("cat fig red " * 40,)]


def source_of(prepared):
    return locate(str(prepared.folder))


def stirred(folder):
    """New models have no biases and plain norms, which would hide a graph that lost them."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    random = torch.Generator().manual_seed(0)
    for tensor in tensors.values():
        if tensor.ndim == 1:
            tensor += 0.2 * torch.rand(tensor.shape, generator=random)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def model_of(folder, family="bert", **config):
    narrow = {"hidden_dim": 64} if family == "distilbert" else {}
    return find_model(str(stirred(write_model(folder / "model", family, **narrow | config))))


def both(source, cache, task, rows=ROWS, depth=None, precision="fp32"):
    """The prepared model, its features and logits, and torch's."""
    prepared = prepare(source, cache, masked=task.prompted, depth=depth, precision=precision)
    tune = Tune(layers="all", depth=depth)
    ours, theirs = build_encoder(source_of(prepared), task, tune), build_classifier(source, task, tune)
    found, wanted = ours.embed(rows, "auto"), theirs.embed(rows, "fp32")
    assert ours.feature_width == theirs.feature_width
    assert ours.work.flops == pytest.approx(theirs.work.flops, rel=0.3 * task.prompted + 0.01)
    return prepared, *found, *wanted


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    return prepare(model_of(folder), folder)


@pytest.fixture
def copy(original, tmp_path):
    return replace(original, folder=shutil.copytree(original.folder, tmp_path / "copy"))


@pytest.mark.parametrize("task", [PLAIN, PROMPTED], ids=["plain", "prompted"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_text_graph_gives_what_torch_gives(tmp_path, family, task):
    source = model_of(tmp_path, family, tie_word_embeddings=family != "xlm-roberta")
    _, features, logits, wanted, wanted_logits = both(source, tmp_path, task)
    np.testing.assert_allclose(features, wanted, atol=1e-4)
    if task.prompted:
        np.testing.assert_allclose(logits, wanted_logits, atol=1e-4)


@pytest.mark.parametrize("precision", PRECISIONS[:-1])
def test_each_quantised_graph_is_close_and_smaller(tmp_path, precision):
    source = model_of(tmp_path, hidden_size=128, intermediate_size=160, initializer_range=0.05)
    prepared, features, logits, wanted, wanted_logits = both(source, tmp_path, PROMPTED, precision=precision)
    assert (prepared.manifest.precision, prepared.manifest.note) == (precision, None)
    assert centred_cosine(features, wanted) > 0.99
    np.testing.assert_allclose(logits, wanted_logits, atol=0.05)
    assert prepared.files[0].stat().st_size < (source.folder / "model.safetensors").stat().st_size / 2


@pytest.mark.parametrize("pooling", ["cls", "max", "lasttoken"])
def test_a_graph_follows_the_declared_reading(tmp_path, pooling):
    folder = model_of(tmp_path).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.save_pretrained(folder)
    kinds = {"": "Transformer", "pool": "Pooling", "dense": "Dense", "unit": "Normalize"}
    files = {
        "modules.json": [{"path": path, "type": kind} for path, kind in kinds.items()],
        "pool/config.json": {"pooling_mode": pooling},
        "dense/config.json": {},
        "config_sentence_transformers.json": {"prompts": {"classification": "about : "}},
    }
    plant(folder, {name: json.dumps(content) for name, content in files.items()})
    dense = {f"linear.{name}": tensor for name, tensor in torch.nn.Linear(32, 12).state_dict().items()}
    safetensors.torch.save_file(dense, folder / "dense/model.safetensors")
    source, pairs = find_model(str(folder)), [("red cat", "one fig"), ("owl", "")]
    _, features, _, wanted, _ = both(
        source, tmp_path, Task(inputs=["a", "b"], labels=PLAIN.labels), pairs, depth=2
    )
    assert features.shape == (2, 12)
    np.testing.assert_allclose(features, wanted, atol=1e-4)


@pytest.mark.parametrize("family", ["vit", "dinov2", "resnet"])
def test_an_image_graph_gives_what_torch_gives(tmp_path, family):
    source = find_model(str(stirred(write_image_model(tmp_path / "model", family))))
    task = Task(inputs=["image"], kind="image", labels=PLAIN.labels)
    paths = sorted(write_pictures(tmp_path / "pictures", 6).rglob("*.png"))
    rows = [(stored_picture(str(path), tmp_path),) for path in paths]
    _, features, _, wanted, _ = both(source, tmp_path, task, rows)
    np.testing.assert_allclose(features, wanted, atol=1e-4)
    prepared, features, *_ = both(source, tmp_path, task, rows, precision="int8")
    assert centred_cosine(features, wanted) > 0.98
    assert prepared.manifest.precision == ("fp32" if family == "resnet" else "int8")


def test_features_depend_on_neither_neighbours_nor_threads(original):
    encoder = build_encoder(source_of(original), PLAIN, Tune())
    together = encoder.embed(ROWS, "auto")[0]
    encoder.use_threads(2)
    alone = [encoder.embed([row], "auto")[0][0] for row in reversed(ROWS)]
    np.testing.assert_array_equal(alone, together[::-1])


def test_a_graph_serves_only_the_task_and_weights_that_it_was_prepared_for(original):
    source = source_of(original)
    with pytest.raises(InputError, match="for text input, not text input under a prompt"):
        build_encoder(source, PROMPTED, Tune())
    with pytest.raises(InputError, match="not text input at depth 2"):
        build_encoder(source, PLAIN, Tune(depth=2))
    with pytest.raises(InputError, match="tuned weights"):
        build_encoder(source, PLAIN, Tune()).load({"weights": np.ones(3)})


def test_weights_cannot_saturate_a_processor_without_vnni():
    weight = np.random.default_rng(0).uniform(-1, 1, (500, 64)).astype(np.float32)
    weight[0] = 0
    levels, scales = quantised(weight)
    assert 255 * abs(levels.astype(int).reshape(500, -1, 2).sum(axis=2)).max() < 2**15
    np.testing.assert_allclose(levels * scales[:, None], weight, atol=1 / 127)


def test_a_model_with_an_outlying_channel_falls_back_and_says_so(tmp_path):
    folder = model_of(tmp_path).folder
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["bert.embeddings.LayerNorm.bias"][0] = 500
    for part in ("query", "key", "value"):
        tensors[f"bert.encoder.layer.0.attention.self.{part}.weight"][:, 0] = 0
    tensors["bert.encoder.layer.0.attention.output.dense.bias"][0] = -500
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    source = find_model(str(folder))
    prepared, features, _, wanted, _ = both(source, tmp_path, PLAIN, precision="int8")
    assert prepared.manifest.drifted[0] == "int8"
    assert f"runs in {prepared.manifest.precision}, since its features drift" in prepared.manifest.note
    assert centred_cosine(features, wanted) > 0.98


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("electra", {}, "the architecture electra"),
        ("bert", {"hidden_act": "silu"}, "the activation silu"),
        ("bert", {"is_decoder": True}, "layers that differ"),
    ],
)
def test_a_model_that_no_graph_matches_is_refused(tmp_path, family, config, cause):
    with pytest.raises(InputError, match=f"has {cause}.*Run it on torch"):
        prepare(model_of(tmp_path, family, **config), tmp_path / "cache")
    assert not list((tmp_path / "cache").iterdir())


def test_preparing_gives_the_same_bytes_and_is_cached(tmp_path, original, monkeypatch):
    source = model_of(tmp_path)
    again = prepare(source, tmp_path)
    assert [path.read_bytes() for path in again.files] == [path.read_bytes() for path in original.files]
    changed = replace(source, reading=replace(source.reading, prefix="a "))
    others = [prepare(source, tmp_path, precision="fp32"), prepare(changed, tmp_path)]
    assert (
        len({build_encoder(source_of(each), PLAIN, Tune()).cache_space("auto") for each in [again, *others]})
        == 3
    )
    DAMAGES["zeroed"](again.folder / GRAPH)
    assert prepare(source, tmp_path) == again
    monkeypatch.delattr(preparing, "_write")
    assert prepare(source, tmp_path) == again


@pytest.mark.parametrize("damage", [*DAMAGES.values(), lambda path: path.unlink()])
@pytest.mark.parametrize("file", [GRAPH, TOKENIZER, MANIFEST])
def test_a_damaged_file_is_refused(copy, file, damage):
    damage(copy.folder / file)
    with pytest.raises(DamagedError, match="prepare or copy the model again"):
        Session(copy.folder, copy.fingerprint)


def test_a_substitute_with_its_own_fingerprint_is_refused(copy):
    write_manifest(copy.folder, replace(copy.manifest, positions=8))
    with pytest.raises(DamagedError, match=f"not the expected {copy.fingerprint}"):
        Session(copy.folder, copy.fingerprint)


def test_a_graph_that_changes_before_its_first_row_is_refused(copy):
    encoder = build_encoder(source_of(copy), PLAIN, Tune())
    DAMAGES["zeroed"](copy.folder / GRAPH)
    with pytest.raises(DamagedError, match="have changed"):
        encoder.embed(ROWS, "auto")


def _node(*arguments, **settings):
    return lambda model: model.graph.node.append(onnx.helper.make_node(*arguments, [], ["x"], **settings))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_node("Add", domain="org.example"), "the operator 'org.example.Add'"),
        (_node("EPContext", domain="com.microsoft"), "the operator 'com.microsoft.EPContext'"),
        (_node("Add", body=onnx.GraphProto(name="inner")), "field 6"),
        (_node("Add", value=onnx.TensorProto(name="inner")), "field 5"),
        (lambda model: model.functions.add(name="Add"), "field 25"),
        (lambda model: model.graph.sparse_initializer.add(), "field 15"),
        (
            lambda model: model.graph.initializer[-1].external_data.add(key="location", value="w"),
            "outside file",
        ),
    ],
)
def test_a_graph_that_could_do_more_than_compute_is_refused_even_if_approved(copy, change, cause):
    change(model := onnx.load(copy.folder / GRAPH))
    (copy.folder / GRAPH).write_bytes(model.SerializeToString())
    write_manifest(copy.folder, copy.manifest)
    with pytest.raises(InputError, match=cause):
        Session(copy.folder, open_prepared(copy.folder, None).fingerprint)


def test_running_needs_no_torch_and_sends_no_telemetry(original):
    script = """if True:
        import os, pathlib, sys
        os.environ.pop("ORT_DISABLE_TELEMETRY", None)
        from fewfed.common.backends.onnx.session import Session, Tokens
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
        session = Session(pathlib.Path(sys.argv[1]), sys.argv[2])
        session.tokenizer(), session.text(Tokens([0, 9, 2], None))
        from fewfed.common.backends.onnx.encoder import Task, Tune, build_encoder
        from fewfed.common.models.source import locate
        build_encoder(locate(sys.argv[1]), Task(inputs=["text"]), Tune()).embed([("cat",)], "auto")
        assert not {"torch", "transformers", "onnx"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script, original.folder, original.fingerprint], check=True)
