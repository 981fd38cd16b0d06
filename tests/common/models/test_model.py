import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import TEXTS, classifier_of

import fewfed
from fewfed.common.models.features import Features
from fewfed.common.models.saved import save_model
from fewfed.common.portable.head import softmax
from fewfed.common.stats.measures import number_scores, scores
from fewfed.deploy.simulation.tiny import write_model

ROWS = [{"text": text} for (text,) in TEXTS if text]


def test_every_trained_tensor_survives_saving_in_a_new_process(tiny_model, tmp_path):
    expected, random = {}, np.random.default_rng(0)
    for name, task in {"bias": {}, "lora": {}, "all": {}, "head": {"prompt": False}}.items():
        classifier = classifier_of(tiny_model, {"rule": name.replace("head", "bias")}, **task)
        weights = classifier.weights()
        model = {
            "weights": weights + random.normal(0, 0.1, len(weights)).astype(np.float32),
            "head_bias": np.arange(3.0),
        }
        classifier.load(model)
        expected[name] = softmax(Features(classifier, [text for text in TEXTS if text[0]]).logits(model)).max(
            1
        )
        save_model(tmp_path / name / "model", classifier, model)
    answers = f"{{name: fewfed.load(name).predict({ROWS}) for name in {list(expected)}}}"
    script = f"import fewfed, json; print(json.dumps({answers}))"
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    for name, confidences in expected.items():
        assert [row["confidence"] for row in loaded[name]] == pytest.approx(confidences, abs=1e-6)


def test_a_moved_run_predicts_what_its_summary_scored(run, tmp_path):
    summary = run("rounds=4", "update.rate=0.03")
    model = fewfed.load((tmp_path / "run").rename(tmp_path / "moved"))
    rows = [
        dict(zip(["Text", "label"], line.split(","), strict=True))
        for line in (tmp_path / "test.csv").read_text().splitlines()[1:]
    ]
    answers = model.predict(rows)
    assert list(answers[0]) == ["Text", "label", "prediction", "confidence", "unfamiliar"]
    assert np.mean([row["prediction"] == row["label"] for row in answers]) == summary["accuracy"]
    assert model.predict([]) == []
    with pytest.raises(fewfed.InputError, match="no column 'text'"):
        model.predict([{"body": "a"}])
    assert model.predict([{"text": "a"}, {"body": "a"}])[1]["prediction"] is None


def test_a_changed_pretrained_model_is_noticed(run, tmp_path):
    run("rounds=0")
    write_model(tmp_path / "tiny-model", initializer_range=0.2)
    with pytest.raises(fewfed.InputError, match="has changed"):
        fewfed.load(tmp_path / "run")


def test_scores_by_hand():
    probabilities = np.array([[0.95, 0.05, 0], [0.95, 0.05, 0], [0.35, 0.65, 0], [0.35, 0.65, 0]])
    found = scores(probabilities, np.array([0, 1, 1, 1]))
    assert found.pop("confusion") == [[0, 0, 1], [1, 0, 1], [1, 1, 2]] and found.pop("f1") is None
    assert found.pop("set_aside") == [
        {"share": 0, "below": 0, "accuracy": 0.75},
        {"share": 0.5, "below": 0.95, "accuracy": 0.5},
    ]
    expected = {"accuracy": 0.75, "macro_f1": (2 / 3 + 4 / 5) / 2, "calibration_error": (0.9 + 0.7) / 4}
    assert found == pytest.approx(expected | {"matthews": 2 / 12**0.5})


def test_the_measures_of_glue_by_hand():
    found = scores(np.eye(2)[[0, 0, 0, 1, 1, 0]], np.array([0, 0, 1, 1, 1, 0]))
    assert [found["matthews"], found["f1"]] == pytest.approx([6 / 72**0.5, 6 / 7])
    assert scores(np.eye(3)[[0, 0, 0]], np.arange(3))["matthews"] == 0
    found = number_scores(np.array([1.0, 2, 2, 7]), np.array([1.0, 2, 3, 4]))
    assert found == pytest.approx({"pearson": 9 / 110**0.5, "spearman": 0.9**0.5, "mean_error": 1})
