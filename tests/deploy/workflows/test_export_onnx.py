"""ONNX exports of every kind, in an interpreter that can import neither fewfed nor torch."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from helpers import write_image_model, write_pictures

import fewfed
from fewfed.common.backends.onnx.prepare import prepare
from fewfed.common.models.saved import build_encoder, save_model
from fewfed.common.models.source import ensemble, find_model
from fewfed.common.portable import onnx_model
from fewfed.common.portable.model import Member, Model
from fewfed.common.recipe.schema import Task, Tune
from fewfed.deploy.simulation.tiny import TOPICS, write_model
from fewfed.deploy.workflows.export import export

BARE = """
import json, os, sys
sys.modules |= dict.fromkeys(["fewfed", "torch", "transformers", "safetensors", "onnx", "pydantic"])
jobs = json.load(sys.stdin)
sys.path.append(next(iter(jobs)))
from classifier.model import Model
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
print(json.dumps({folder: Model(folder, threads=1).predict(rows) for folder, rows in jobs.items()}))
"""
LABELS = {topic: topic for topic in TOPICS}
PROMPT = {"template": "{text} it is {mask} .", "labels": LABELS}
PLAIN = {"inputs": ["text"], "labels": LABELS}
IMAGE = {"kind": "image", "inputs": ["image"], "labels": LABELS}
TEXTS = [
    {"text": text, "more": more}
    for text, more in [
        ("cat owl", "fig"),
        (" ", None),
        ("<mask> fig", ""),
        ("red " * 300, "a hen"),
        ("é", "dog"),
    ]
]


def save(run, source, task, *, projected=False, **tune):
    """With random weights and random heads, so that leaving any part out would show."""
    random, whole = np.random.default_rng(0), {}
    encoders = [build_encoder(each, Task(**task), Tune(**tune)) for each in (source, *source.others)]
    for at, encoder in enumerate(encoders):
        classes, width, model = encoder.task.outputs, encoder.feature_width, encoder.loaded()
        shapes = {
            "head_weight": (classes, 5 if projected else width),
            "head_bias": classes,
            "prompt_weight": 1,
        }
        shapes |= {"head_centre": width, "head_projection": (width, 5)} if projected else {}
        model |= {name: random.normal(0.1, 0.1, shape) for name, shape in shapes.items()}
        for name in sorted({"weights", "statistics", "input_scale"} & set(model)):
            model[name] = model[name] + random.normal(0, 0.03, model[name].shape)
        whole |= {f"member{at}." * bool(at) + name: array.astype(np.float32) for name, array in model.items()}
    save_model(run / "model", encoders[0], whole)
    return run


def assert_agree(runs, tmp_path):
    jobs, expected = {}, {}
    for run, rows in runs.items():
        export(run, out := tmp_path / "out" / run.name, format="onnx")
        onnx.checker.check_model(out / "model.onnx")
        assert str(tmp_path).encode() not in b"".join(path.read_bytes() for path in out.rglob("*.*"))
        jobs[str(out)], expected[str(out)] = rows, fewfed.load(run).predict(rows)
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    output = subprocess.check_output(
        [sys.executable, "-c", BARE], input=json.dumps(jobs), text=True, cwd=tmp_path, env=environment
    )
    for folder, answers in json.loads(output).items():
        assert [row["prediction"] is None for row in answers].count(True) == 1, folder
        for key in ("prediction", "confidence"):
            wanted = [row[key] for row in expected[folder]]
            assert [row[key] for row in answers] == pytest.approx(wanted, abs=1e-4), folder


def assert_near_in_transformers(run, rows):
    """As near as int8 is to fp32."""
    export(run, run / "stock")
    ours, theirs = (
        [row["confidence"] for row in model.predict(rows)]
        for model in (fewfed.load(run), Model(run / "stock"))
    )
    assert theirs == pytest.approx(ours, abs=0.02), run


@pytest.mark.slow
def test_tuned_text_models(tiny_model, tmp_path):
    roberta = find_model(str(tiny_model))
    bert, electra = (find_model(str(write_model(tmp_path / name, name))) for name in ("bert", "electra"))
    runs = [
        save(tmp_path / "prompt", roberta, PROMPT, rule="all", layers="all"),
        save(tmp_path / "lora", bert, PROMPT, rule="lora", projected=True),
        save(tmp_path / "level", roberta, PLAIN, depth=2),
        save(tmp_path / "pair", bert, PLAIN | {"inputs": ["text", "more"]}),
        save(tmp_path / "score", roberta, {"inputs": ["text"], "range": [1, 5]}),
        save(tmp_path / "other", electra, PROMPT),
    ]
    assert_agree(dict.fromkeys(runs, TEXTS), tmp_path)


@pytest.fixture
def light(tmp_path):
    """A model on its int8 graph."""

    def light(folder, **form):
        source = find_model(str(folder))
        return source.on(prepare(source, tmp_path / "graphs", **form))

    return light


@pytest.mark.slow
def test_models_on_the_light_path(light, tiny_model, tmp_path):
    pictures = [{"image": str(path)} for path in write_pictures(tmp_path / "images", 3).glob("*/*")]
    vit, bert = write_image_model(tmp_path / "vit", "vit"), write_model(tmp_path / "bert", "bert")
    runs = {
        save(tmp_path / "plain", light(tiny_model), PLAIN, projected=True): TEXTS,
        save(tmp_path / "pair", light(bert), PLAIN | {"inputs": ["text", "more"]}): TEXTS,
        save(tmp_path / "prompt", light(tiny_model, masked=True, depth=2), PROMPT, depth=2): TEXTS,
        save(tmp_path / "image", light(vit), IMAGE): [*pictures, {"image": None}],
    }
    assert_agree(runs, tmp_path)
    for run, rows in runs.items():
        assert_near_in_transformers(run, rows)
        assert "int8" in (run / "stock/README.md").read_text()


def test_an_ensemble_is_one_graph_whatever_runs_its_members(light, tiny_model, tmp_path):
    bert, electra = (write_model(tmp_path / name, name) for name in ("bert", "electra"))
    members = replace(light(bert), prompt=False), light(tiny_model, masked=True), find_model(str(electra))
    run = save(tmp_path / "run", ensemble(members), PROMPT, rule="head")
    assert_agree({run: TEXTS}, tmp_path)
    assert [path.name for path in (tmp_path / "out").rglob("*.onnx")] == ["model.onnx"]
    assert_near_in_transformers(run, TEXTS)


@pytest.mark.slow
def test_a_run_of_an_ensemble_with_weights_too_large_for_one_file(run, tmp_path, monkeypatch):
    monkeypatch.setattr("fewfed.deploy.workflows.export_onnx._LARGEST_FILE", 0)
    models = [str(tmp_path / "tiny-model"), str(write_model(tmp_path / "bert", "bert"))]
    run("method=moments", f"model={models}", "task.prompt=false", "task.names=true")
    assert_agree({tmp_path / "run": TEXTS}, tmp_path)
    assert (tmp_path / "out/run/model.onnx_data").exists()


def test_a_light_model_without_its_pretrained_files_has_only_the_graph(light, tmp_path):
    run = save(tmp_path / "run", light(write_model(tmp_path / "model")), PLAIN)
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(fewfed.InputError, match="--format onnx"):
        export(run, tmp_path / "out")
    export(run, tmp_path / "out", format="onnx")


def test_tokenizers_with_another_interface_is_named(light, tiny_model, tmp_path, monkeypatch):
    export(save(tmp_path / "run", light(tiny_model), PLAIN), tmp_path / "out", format="onnx")
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(ImportError, match="tokenizers<1"):
        onnx_model.Model(tmp_path / "out")
    assert "tokenizers<1" in (tmp_path / "out/README.md").read_text()


@pytest.mark.slow
def test_images(tmp_path):
    rows = [{"image": str(path)} for path in write_pictures(tmp_path / "images", 4).glob("*/*")] + [
        {"image": ""}
    ]
    names = {
        family: str(write_image_model(tmp_path / family, family)) for family in ("vit", "dinov2", "resnet")
    }
    runs = [
        save(tmp_path / "runs" / key, find_model(name), IMAGE, rule="all")
        for key, name in (names | {"lenet": "lenet", "wide": "wrn-28-2"}).items()
    ]
    assert_agree(dict.fromkeys(runs, rows), tmp_path)


def test_numbers(tmp_path):
    task = {
        "kind": "numbers",
        "inputs": ["x", "mode"],
        "categories": {"mode": ["on", "off"]},
        "labels": LABELS,
    }
    table = [{"x": x, "mode": mode} for x, mode in [(1.5, "ON"), (None, "off"), ("-2", "new"), ("", "new")]]
    series = [row | {"x": row["x"] and (float(row["x"]) * np.sin(range(16))).tolist()} for row in table]
    runs = {}
    for name, rows, more in [
        ("linear", table, {}),
        ("mlp", table, {"scale": "log"}),
        ("kernel", table, {}),
        ("cnn1d", series, {"length": 16}),
        ("summary", series, {"length": 16}),
    ]:
        runs[save(tmp_path / name, find_model(name), task | more, rule="all")] = rows
    assert_agree(runs, tmp_path)


def test_the_graph_alone_gives_probabilities_or_a_value(cli, tmp_path):
    for name, answers in {"probabilities": {"labels": LABELS}, "value": {"range": [10, 30]}}.items():
        run = save(tmp_path / name, find_model("mlp"), {"kind": "numbers", "inputs": ["x"]} | answers)
        assert cli("export", run, "--out", run / "out", "--format", "onnx")[0] == 0
        [feeds] = [each([2.0]) for each in onnx_model.Model(run / "out").preprocessors]
        [found] = onnx_model.onnxruntime.InferenceSession(run / "out/model.onnx").run([name], feeds)
        [answer] = fewfed.load(run).predict([{"x": 2.0}])
        assert found.max() == pytest.approx(answer["confidence"] or answer["prediction"], abs=1e-4)
        assert f"`{name}`" in (run / "out/README.md").read_text()


def test_a_trace_that_holds_for_one_length_only_is_refused(tiny_model, tmp_path, monkeypatch):
    pooled = Member._pooled
    monkeypatch.setattr(Member, "_pooled", lambda self, ids, types: pooled(self, ids, types) / len(types))
    run = save(tmp_path / "run", find_model(str(tiny_model)), PLAIN)
    with pytest.raises(fewfed.InputError, match="--format transformers"):
        export(run, tmp_path / "out", format="onnx")
    assert not (tmp_path / "out").exists()
