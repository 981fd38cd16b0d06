"""An encoder with no torch and no weights serves everything but training by gradients."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import write_rows
from word_counts import BACKEND, WordCounts, on_word_counts

import fewfed
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.features import Features
from fewfed.common.models.saved import BACKENDS, save_model
from fewfed.common.recipe.schema import Task, Tune

TASK = Task(inputs=["text"], labels={"a": "a", "b": "b"})
ROWS = [(f"word {at}",) for at in range(40)]


@pytest.fixture
def encoder(tiny_model):
    return WordCounts(on_word_counts(str(tiny_model)), TASK, Tune(rule="head"))


def test_a_cached_pass_costs_nothing_and_no_other_back_end_or_precision_reads_it(encoder, tmp_path):
    cache = FeatureCache(tmp_path, 10**9)

    def work(encoder, precision):
        before = encoder.work.flops
        blocks = list(Features(encoder, ROWS, precision, cache).outputs(cache_outputs=True))
        assert np.array_equal(np.vstack([block.features for block in blocks]), other.embed(ROWS, "")[0])
        assert not any(block.logits.any() for block in blocks)
        return encoder.work.flops - before

    other = WordCounts(encoder.source, TASK, encoder.tune)
    renamed = WordCounts(on_word_counts(encoder.source.name, backend="another"), TASK, encoder.tune)
    assert [work(encoder, "fp32"), work(encoder, "fp32")] == [80, 0]
    assert [work(encoder, "bf16"), work(renamed, "fp32")] == [80, 80]


def test_a_saved_model_names_its_back_end(encoder, tmp_path, monkeypatch):
    head = {"head_weight": np.vstack(encoder.embed([("left",), ("right",)], "")[0])}
    save_model(tmp_path / "model", encoder, encoder.loaded() | head)
    with pytest.raises(fewfed.InputError, match="runs on 'word-counts'"):
        fewfed.load(tmp_path)
    monkeypatch.setitem(BACKENDS, BACKEND, "word_counts:WordCounts")
    answers = fewfed.load(tmp_path).predict([{"text": "right"}, {"text": "left"}])
    assert [row["prediction"] for row in answers] == ["b", "a"]
    assert answers[0]["confidence"] == pytest.approx(np.e / (1 + np.e))


_WITHOUT_TORCH = """
import json, sys
sys.modules.update(torch=None, transformers=None)  # importing either fails

import fewfed, word_counts
import fewfed.client.worker, fewfed.common.models.choice as sources
from fewfed.common.models.saved import BACKENDS
from fewfed.deploy.cli.main import main

BACKENDS[word_counts.BACKEND] = "word_counts:WordCounts"
sources.find_model = word_counts.on_word_counts
recipe, out, test = sys.argv[1:]
overrides = ["method=moments", "task.prompt=false"]
summary = fewfed.run(recipe, out, engine="inline", overrides=overrides, quiet=True)
[answer] = fewfed.load(out).predict([{"text": "apple pear"}])
print(json.dumps([summary["accuracy"], summary["devices_contributed"], answer["prediction"]]))
sys.argv = ["fewfed", "suggest", out, "--input", test, "--count", "3"]
main()
"""


def test_devices_the_server_and_serving_need_no_torch(recipe, tmp_path):
    rows = write_rows(tmp_path / "rows.csv", [["text"], *ROWS])
    command = [sys.executable, "-c", _WITHOUT_TORCH, recipe, tmp_path / "run", rows]
    figures, *suggested = subprocess.check_output(
        command, cwd=Path(__file__).parents[2], text=True
    ).splitlines()
    accuracy, devices, prediction = json.loads(figures)
    assert accuracy > 0.9 and devices == 2 and prediction == "fruit"
    assert len(suggested) == 1 + 3
