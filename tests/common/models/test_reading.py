"""Models are read as their makers declare. The oracle is transformers itself."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from helpers import plant, write_image_model
from PIL import Image
from tokenizers import Tokenizer, processors

from fewfed.client.approved_models import ApprovedModels
from fewfed.client.settings import DeviceSettings
from fewfed.common.backends.torch.build import build_classifier
from fewfed.common.data.pictures import pixels_of, stored_picture
from fewfed.common.errors import InputError
from fewfed.common.models.features import EXACT, Features
from fewfed.common.models.saved import save_model
from fewfed.common.models.source import Source, find_model, model_files, weights_id
from fewfed.common.portable.head import softmax
from fewfed.common.portable.model import Model
from fewfed.common.portable.reading import Reading
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.recipe.reading import build_recipe
from fewfed.common.recipe.schema import Task, Tune
from fewfed.deploy.simulation.tiny import write_model
from fewfed.deploy.workflows.earlier import sources_of
from fewfed.deploy.workflows.export import export
from fewfed.server.run.job import Job

LABELS = {"a": ["a"], "b": ["b"]}
TEXTS = ["apple pear fig", "the cat is a very good cat"]


def encoder(folder, pooling="mean_tokens", after=(), family="bert", **files):
    write_model(folder, family)
    names = {"": "Transformer", "1_Pooling": "Pooling"} | {f"2_{kind}": kind for kind in after}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in names.items()]
    files |= {"modules": modules, "1_Pooling/config": {f"pooling_mode_{pooling}": True}}
    return plant(folder, {f"{name}.json": json.dumps(content) for name, content in files.items()})


def features_of(folder, rows, columns=("text",)):
    classifier = build_classifier(find_model(str(folder)), Task(inputs=[*columns], labels=LABELS), Tune())
    return torch.tensor(classifier.embed(rows, EXACT)[0])


@torch.no_grad()
def states_of(folder, *texts, **options):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt", **options)
    return transformers.AutoModel.from_pretrained(folder)(**tokens).last_hidden_state[0]


def job_of(source, **keys):
    recipe = build_recipe({"model": source.name, "task": {"inputs": "text"}, "data": {"train": "-"}})
    empty = {"encoder": None, "holders": [], "test": [], "hidden": {}, "data_digest": "", "began_at": 0}
    return Job(recipe=recipe, source=source, joining={"real": True}, **empty, **keys)


def library_of(folder, *approved):
    return ApprovedModels(
        DeviceSettings(name="a", folder=folder, board="pi4", progress_file=folder, approved=approved)
    )


@pytest.mark.parametrize("family", ["bert", "electra"])  # the fast path, and the slow one
@pytest.mark.parametrize(
    ("mode", "pool"),
    [("cls_token", lambda x: x[0]), ("max_tokens", lambda x: x.amax(0)), ("lasttoken", lambda x: x[-1])],
)
def test_pooling(tmp_path, family, mode, pool):
    ours = features_of(encoder(tmp_path, mode, family=family), [(text,) for text in TEXTS])
    assert torch.allclose(ours, torch.stack([pool(states_of(tmp_path, text)) for text in TEXTS]), atol=1e-4)


def test_a_prompt_a_length_a_dense_layer_and_normalisation_reach_the_export(tmp_path):
    folder = encoder(
        tmp_path / "model",
        after=["Dense", "Normalize"],
        sentence_bert_config={"max_seq_length": 8, "do_lower_case": True},
        config_sentence_transformers={"prompts": {"query": "bad ", "Classification": "about : "}},
        **{"2_Dense/config": {"activation_function": "torch.nn.modules.activation.Tanh"}},
    )
    dense = torch.nn.ModuleDict({"linear": torch.nn.Linear(32, 8)})
    safetensors.torch.save_file(dense.state_dict(), folder / "2_Dense" / "model.safetensors")
    expected = dense.linear(states_of(folder, f"about : {TEXTS[1]}", truncation=True, max_length=8).mean(0))
    rows = [(TEXTS[1].upper(),)]
    assert torch.allclose(
        features_of(folder, rows)[0], expected.tanh() / expected.tanh().norm() * 8**0.5, atol=1e-4
    )
    source = find_model(str(folder))
    assert folder / "2_Dense" / "model.safetensors" in model_files(source)

    classifier = build_classifier(source, Task(inputs=["text"], labels=LABELS), Tune())
    torch.nn.init.normal_(classifier.head.weight, std=0.2)
    save_model(tmp_path / "run" / "model", classifier, classifier.loaded())
    export(tmp_path / "run", tmp_path / "out")
    [answer] = Model(tmp_path / "out").predict([{"text": rows[0][0]}])
    assert answer["confidence"] == pytest.approx(
        softmax(Features(classifier, rows).logits({})).max(), abs=1e-4
    )


@pytest.mark.parametrize(
    ("family", "pair"),
    [
        ("bert", "<s> $A </s> $B:1 </s>:1"),
        ("electra", "<s> $A </s> $B:1 </s>:1"),
        ("roberta", "<s> $A </s> </s> $B </s>"),
    ],
)
def test_pairs_follow_the_tokenizers_template(tmp_path, family, pair):
    tokenizer = Tokenizer.from_file(path := str(write_model(tmp_path, family) / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", pair, [("<s>", 0), ("</s>", 2)])
    tokenizer.save(path)
    expected = states_of(tmp_path, *TEXTS, return_token_type_ids=True).mean(0)
    assert torch.allclose(features_of(tmp_path, [tuple(TEXTS)], ["x", "y"])[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"pooling": "weightedmean_tokens"}, "weightedmean"),
        ({"after": ["LSTM"]}, "LSTM"),
        ({"after": ["Dense"]}, "2_Dense/config.json"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, keys, named):
    with pytest.raises(InputError, match=named):
        find_model(str(encoder(tmp_path, **keys)))


@pytest.mark.parametrize(
    ("family", "processor", "settings"),
    [
        ("dinov2", "Bit", {"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}}),
        ("resnet", "ConvNext", {"size": 224, "crop_pct": 0.875, "resample": 3}),
        ("vit", "ViT", {"size": 384}),
    ],
)
def test_pictures_are_framed_as_by_the_models_processor(tmp_path, family, processor, settings):
    settings |= {"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}
    plant(write_image_model(tmp_path, family), {"preprocessor_config.json": json.dumps(settings)})
    coarse = np.random.default_rng(0).integers(256, size=(10, 16, 3), dtype=np.uint8)
    (photo := Image.fromarray(coarse).resize((800, 500))).save(tmp_path / "a.png")
    theirs = getattr(transformers, f"{processor}ImageProcessorPil")(**settings)(photo)["pixel_values"][0]
    ours = pixels_of(stored_picture("a.png", tmp_path), theirs.shape[1], find_model(str(tmp_path)).reading)
    assert abs(ours - 255 * np.asarray(theirs).transpose(1, 2, 0)).mean() < 3


@pytest.mark.parametrize("file", ["tokenizer_config", "preprocessor_config", "1_Pooling/config"])
def test_the_fingerprint_covers_what_decides_the_features(tmp_path, file):
    before = find_model(str(encoder(tmp_path))).fingerprint
    assert find_model(str(plant(tmp_path, {"notes.txt": "mine"}))).fingerprint == before
    after = find_model(str(plant(tmp_path, {f"{file}.json": '{"pooling_mode": "cls"}'}))).fingerprint
    assert after != before and weights_id(after) == weights_id(before)


def test_a_kits_copy_is_read_as_the_request_says(tmp_path):
    source = find_model(str(encoder(tmp_path / "e5-small-v2")))
    copy = shutil.copytree(source.folder, tmp_path / "kit", ignore=shutil.ignore_patterns("1_Pooling"))
    message = job_of(source).setup.model_dump_json()
    found = library_of(tmp_path, str(copy)).model_of(ClientConfig.model_validate(json.loads(message)))
    assert (found.folder, found.reading.prefix) == (copy, "query: ") and str(tmp_path) not in message


def test_a_device_fetches_the_servers_revision(tmp_path):
    source = Source("owner/model", "0a" * 20, tmp_path, "f.g")
    approved_models = library_of(tmp_path, source.name)
    approved_models._find = lambda *asked: {(source.name, source.revision): source}[asked]
    assert approved_models.model_of(job_of(source).setup) == source


def test_an_unfinished_run_of_format_1_keeps_its_reading(tmp_path):
    source = find_model(str(encoder(tmp_path / "model", "cls_token")))
    stored = json.loads(job_of(source).model_dump_json())
    del stored["source"]["reading"], stored["layouts"]
    stored["source"]["fingerprint"] = weights_id(source.fingerprint)
    job = Job.model_validate_json(json.dumps(stored))
    assert sources_of(job.recipe, job, None) == (job.source, None) and job.source.reading == Reading()
    assert library_of(tmp_path, source.name).model_of(job.setup) == job.source


def test_an_old_torch_refuses_pickled_weights_at_joining(tmp_path, monkeypatch):
    (write_model(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    approved_models, setup = library_of(tmp_path, str(tmp_path)), job_of(find_model(str(tmp_path))).setup
    approved_models.model_of(setup)
    monkeypatch.setattr("fewfed.client.approved_models.version", lambda _: "2.5.1+cpu")
    with pytest.raises(InputError, match="save_pretrained"):
        approved_models.model_of(setup)
