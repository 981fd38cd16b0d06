"""How `adapt` chooses its way, and what it does with an ensemble."""

import csv

import numpy as np
import pytest
from helpers import read_rows

import fewfed
from fewfed.client.personal import brier_scores
from fewfed.common.models.bundle import read_members
from fewfed.common.portable.head import softmax
from fewfed.common.stats.logistic import correction
from fewfed.deploy.simulation.tiny import write_model, write_project
from fewfed.deploy.workflows.adapt import adapt


def test_a_surer_right_answer_scores_better_and_a_diverged_one_worst():
    logits = np.array([[9, 0], [0, 0], [0, 9], [np.inf, 0], [np.nan, 0]])
    np.testing.assert_allclose(brier_scores(logits, np.zeros(5, int)), [0, 0.5, 2, 2, 2], atol=1e-3)


def test_the_correction_is_the_penalised_optimum_and_shrinks_to_the_fleets_head():
    random = np.random.default_rng(0)
    labels, features = (
        np.arange(12) % 3,
        [random.normal(size=(12, 30)), 1e6 + 1e3 * random.normal(size=(12, 2))],
    )
    truth = np.eye(3)[labels]
    logits = truth + 0.3 * random.normal(size=(12, 3))
    trust, weights, bias = correction(logits, features, labels, 0.3)
    errors = truth - softmax(trust * logits + bias + sum(map(np.inner, features, weights)))
    for own, weight in zip(features, weights, strict=True):
        gradient = errors.T @ (own - own.mean(axis=0)) / (2 * own.var(axis=0).sum())
        np.testing.assert_allclose(gradient, 0.3 * weight, rtol=1e-3)
    trust, weights, bias = correction(logits, features, labels, 1e9)
    assert trust == 1 and abs(bias + sum(map(np.inner, features, weights))).max() < 1e-6


def test_a_class_without_labels_keeps_its_rows_while_two_others_are_swapped():
    features = np.repeat([[1.0, 0], [-1, 0], [3, 3]], 5, axis=0)
    logits, labels = np.repeat([[1.0, -1, -9], [-1, 1, -9], [-9, -9, 9]], 5, axis=0), np.repeat([1, 0, 2], 5)
    trust, [weight], bias = correction(logits[:10], [features[:10]], labels[:10], 0.3)
    assert ((trust * logits + features @ weight.T + bias).argmax(axis=1) == labels).all()


@pytest.mark.slow
def test_an_ensemble_adapts_whole_and_is_left_as_it_was_without_evidence(tmp_path):
    write_model(tmp_path / "second", "bert", hidden_size=48)
    recipe = write_project(tmp_path, model=["tiny-model", "second"], backend="torch")
    fewfed.run(recipe, run := tmp_path / "run", engine="inline", quiet=True)
    swap = {"fruit": "animal", "animal": "fruit", "colour": "colour"}
    rows = [(text, swap[label]) for text, label in read_rows(tmp_path / "test.csv")]
    for name, own in {"many": rows[:40], "few": read_rows(tmp_path / "test.csv")[:4]}.items():
        with (tmp_path / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *own])
        result = adapt(run, str(tmp_path / f"{name}.csv"), tmp_path / name, "utf-8")
        assert result.adapted == (name == "many") and read_members(tmp_path / name) == read_members(run)
    later = [{"text": text, "label": label} for text, label in rows[40:]]
    answers = fewfed.load(tmp_path / "many").predict(later)
    assert np.mean([row["prediction"] == row["label"] for row in answers]) > 0.8
    assert fewfed.load(tmp_path / "few").predict(later) == fewfed.load(run).predict(later)
