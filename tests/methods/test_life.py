"""Whole runs with levels, and with a number as the label, on engine inline."""

import csv
import io
from contextlib import closing

import numpy as np
import pytest
import torch
from helpers import TEXTS, classifier_of, lines_of

import fewfed
from fewfed.client.update.context import Labelled, TrainContext
from fewfed.client.update.losses import Distillation, disagreement
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.features import Features
from fewfed.common.models.saved import load_model
from fewfed.common.recipe.schema import Update
from fewfed.deploy.cli.progress import Terminal
from fewfed.deploy.cli.tables import predictions_csv
from fewfed.deploy.simulation.tiny import TOPICS, write_project
from fewfed.deploy.workflows.predict import predict as classify

pytestmark = pytest.mark.slow
PUBLISHED = "stages=['levels']"  # with no closed-form heads, which would hide whether tuning learns


@pytest.fixture
def recipe(tmp_path):
    levels = {"depths": [3, 2, 1], "ratios": [1, 1, 1], "period": 2}
    keys = {"levels": levels, "split": {"devices": 6}, "tune": {}, "update": {"rate": 0.03, "gold_epochs": 2}}
    return write_project(tmp_path, method="life", rounds=4, **keys)


@pytest.mark.parametrize(
    "settings",
    [[], ["tune.rule=lora"], ["tune.rule=all", "update.rate=0.01"], ["method=inclusivefl"]],
    ids=str,
)
def test_every_level_learns_and_predicts_as_it_was_scored(run, tmp_path, settings):
    summary, rows = run(PUBLISHED, *settings), list(csv.DictReader((tmp_path / "test.csv").open()))
    assert list(summary["levels"]) == ["3", "2", "1"]
    assert summary["accuracy"] == summary["levels"]["3"]["accuracy"]
    for depth, level in summary["levels"].items():
        answers = fewfed.load(tmp_path / "run", level=int(depth)).predict(rows)
        assert level["accuracy"] == sum(row["prediction"] == row["label"] for row in answers) / 60 > 0.5
    assert sum(level["flops"] for level in summary["levels"].values()) == summary["flops"]


@pytest.mark.parametrize(
    ("method", "depth", "devices"), [("all-small", "1", 6), ("all-large", "3", 6), ("strong-only", "3", 2)]
)
def test_baselines_of_one_model(run, method, depth, devices):
    levels = run(f"method={method}", "rounds=1")["levels"]
    assert {name: level["devices"] for name, level in levels.items()} == {depth: devices}


def test_leading_leaves_the_teacher_alone(run, tmp_path):
    led, apart = (
        run(PUBLISHED, "levels.period=0", f"levels.share={share}", out=str(share)) for share in (0.5, 0)
    )
    assert lines_of(tmp_path / "0.5")[0]["leaders"] == {"2": ["device-1"], "1": ["device-3"]}
    deepest = [load_model(tmp_path / name)[1]["weights"] for name in ("0.5", "0")]
    assert np.array_equal(*deepest) and led["model_sha256"] != apart["model_sha256"]


def test_variants_are_learnt_from_and_never_cached(run, tmp_path):
    def cached(count):
        with closing(FeatureCache(tmp_path / f"cache-{count}", 10**9)) as cache:
            return cache.size_bytes

    for count in "02":
        run(
            PUBLISHED,
            "tune.layers=1",
            f"levels.variants={count}",
            f"cache.folder={tmp_path}/cache-{count}",
            out=count,
        )
    assert cached(0) == cached(2) > 0
    without, varied = (load_model(tmp_path / name, level=1)[1]["weights"] for name in "02")
    assert not np.array_equal(without, varied)


def test_boards_get_the_levels_that_they_can_train(run, tmp_path):
    run("levels.ratios=[]", 'split.board=["pi5", "pi4"]', "levels.example_s=2e-4", "rounds=1")
    placed = {(each["board"], each["level"]) for each in lines_of(tmp_path / "run")[0]["devices"]}
    assert placed == {("pi5", 3), ("pi4", 1)}


def test_a_level_is_the_bottom_of_the_model_and_holds_no_more(tiny_model):
    cut = classifier_of(tiny_model, {"depth": 2}, prompt=False)
    assert not any(".layer.2." in name for name, _ in cut.named_parameters())
    plain = classifier_of(tiny_model, {"layers": 1}, prompt=False)
    [block] = Features(cut, TEXTS).outputs()
    assert plain.cut == 2 and np.allclose(
        block.features, list(plain.vectors(Features(plain, TEXTS))), atol=1e-5
    )


def test_mistakes(run, tmp_path):
    with pytest.raises(fewfed.InputError, match="has 3 layers, not 4"):
        run("levels.depths=[4, 2, 1]")
    with pytest.raises(fewfed.InputError, match="deepest first"):
        run("levels.depths=[1, 2, 3]")
    with pytest.raises(fewfed.RunError, match="No device with labels is at level 3"):
        run("levels.ratios=[]", "split.board=pi4", "levels.example_s=1e-9", out="weak")
    run("rounds=0")
    with pytest.raises(fewfed.InputError, match="Choose one of 3, 2, 1"):
        fewfed.load(tmp_path / "run", level=8)


def test_distillation_costs_nothing_where_the_logits_agree():
    logits = torch.tensor([[0.0, 2 * np.log(3)]])
    assert disagreement(logits + 5, logits, 2).item() == pytest.approx(0, abs=1e-6)
    expected = 4 * (0.25 * np.log(0.5) + 0.75 * np.log(1.5))
    assert disagreement(0 * logits, logits, 2).item() == pytest.approx(expected, abs=1e-6)
    assert disagreement(torch.ones(1, 1), torch.full((1, 1), 4.0), 2).item() == 9


def test_the_label_of_a_variant_does_not_count(tiny_model):
    classifier = classifier_of(tiny_model, prompt=False)

    def gradient(label, weight):
        example = Labelled(Features(classifier, TEXTS), 0, label, weight, taught=np.array([3.0, 0, 0]))
        training = TrainContext(classifier, [example], Update(), np.random.default_rng(0))
        classifier.zero_grad()
        Distillation(training, 0.5, 2).backward([example])
        return classifier.head.bias.grad.tolist()

    assert gradient(0, 0) == gradient(1, 0) and gradient(0, 1) != gradient(1, 1)


def test_a_pair_of_texts_predicts_a_number(recipe, run, tmp_path):
    prices = dict(zip(TOPICS, ["100", "150,5", "300"], strict=True))
    for name in ("train.csv", "test.csv"):
        rows = list(csv.reader((tmp_path / name).open()))[1:]
        (tmp_path / name).write_text(
            "a;b;label\n" + "".join(f"{text};it is;{prices[label]}\n" for text, label in rows)
        )
    head, _, rest = recipe.read_text().partition("[task]")
    recipe.write_text(
        f'{head}[task]\ninputs = ["a", "b"]\nrange = [100, 300]\n{rest[rest.index("[data]") :]}'
    )
    with pytest.raises(fewfed.InputError, match=r"row \d+, column 'label': 300 is outside task.range"):
        run("task.range=[100, 200]")
    summary = run()
    assert summary["accuracy"] is None and min(level["pearson"] for level in summary["levels"].values()) > 0.7
    rows = list(
        csv.DictReader(
            io.StringIO(
                predictions_csv(
                    classify(tmp_path / "run", str(tmp_path / "test.csv"), "utf-8", observer=Terminal())
                )
            )
        )
    )
    errors = [abs(float(row["prediction"]) - float(row["label"].replace(",", "."))) for row in rows]
    assert np.mean(errors) == pytest.approx(summary["mean_error"], abs=0.01) and not rows[0]["confidence"]
