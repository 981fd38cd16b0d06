import numpy as np
import pytest
import torch
from helpers import TEXTS, classifier_of
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fewfed.client.handlers.ode import arrivals
from fewfed.client.stream.policy import BufferPolicy, StreamState, survivors
from fewfed.client.stream.rules import outliers
from fewfed.client.stream.scoring import SampleScorer
from fewfed.common.backends.torch import batches
from fewfed.common.backends.torch.build import build_classifier
from fewfed.common.models.features import Features
from fewfed.common.models.source import find_model
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.recipe import schema
from fewfed.common.recipe.reading import build_recipe

TASK = {"inputs": ["x", "y"], "kind": "numbers", "length": 8, "labels": {name: name for name in "abc"}}
SERIES = [tuple(map(str, row)) for row in np.random.default_rng(0).standard_normal((200, 2, 8)).tolist()]
ARRIVALS = st.lists(st.tuples(st.integers(0, 2), st.integers(-5, 5), st.booleans()), min_size=1, max_size=30)
QUOTAS = st.lists(st.integers(0, 3), min_size=3, max_size=3).map(np.array)


def network(name):
    return build_classifier(find_model(name), schema.Task(**TASK), schema.Tune(rule="all"))


@given(ARRIVALS, QUOTAS, st.integers(1, 7))
def test_each_queue_holds_its_highest_values_however_they_were_batched(stream, quotas, batch):
    labels, scores, _ = map(np.array, zip(*stream, strict=True))
    held = np.empty(0, int)
    for start in range(0, len(labels), batch):
        held = np.concatenate([held, np.arange(len(labels))[start : start + batch]])
        held = held[survivors(labels[held], scores[held], held >= 0, quotas.sum(), quotas)]
    for label, quota in enumerate(quotas):
        best = sorted(scores[labels == label], reverse=True)[:quota]
        assert sorted(scores[held][labels[held] == label], reverse=True) == best


@given(ARRIVALS, st.none() | QUOTAS, st.integers(1, 9))
def test_a_buffer_never_overflows_or_drops_gold_for_a_pseudo_label(stream, quotas, capacity):
    labels, scores, gold = map(np.array, zip(*stream, strict=True))
    kept = survivors(labels, scores, gold, capacity, quotas)
    assert len(set(kept)) == len(kept) <= capacity
    assert gold[kept].all() or gold[kept].sum() == gold.sum()


@pytest.mark.parametrize(
    ("name", "head_only"), [("linear", False), ("mlp", True), ("cnn1d", False), ("text", False)]
)
def test_values_and_the_summed_gradient_are_autograds(tiny_model, name, head_only):
    classifier = classifier_of(tiny_model) if name == "text" else network(name)
    features, labels = Features(classifier, TEXTS if name == "text" else SERIES[:4]), np.array([0, 2, 1, 2])
    valued = [
        tensor for key, tensor in classifier.trainable.items() if key.startswith("head") or not head_only
    ]
    direction = np.random.default_rng(0).standard_normal(sum(tensor.numel() for tensor in valued), np.float32)
    ours = SampleScorer(classifier, {}, direction, head_only)(features, labels, summed=True)

    classifier.in_eval_mode, gradients = True, []
    for at, label in enumerate(labels):
        loss = functional.cross_entropy(
            classifier(*batches.batch(features, [batches.prepared(features, at)]))[0], torch.tensor([label])
        )
        gradients.append(torch.cat([each.flatten() for each in torch.autograd.grad(loss, valued)]).numpy())
    assert ours.values == pytest.approx(np.array(gradients) @ direction, abs=1e-4)
    assert ours.gradient == pytest.approx(np.sum(gradients, axis=0), abs=1e-4)
    if name == "linear":
        assert ours.norms == pytest.approx(np.linalg.norm(gradients, axis=1), abs=1e-4)


def judge_of(*overrides):
    classifier = network("linear")
    recipe = build_recipe(
        {"method": "reservoir", "model": "linear", "task": TASK, "data": {"train": "-"}}, overrides
    )
    policy = BufferPolicy(
        "a",
        ClientConfig.of(recipe, ""),
        classifier,
        lambda ids: Features(classifier, [SERIES[at] for at in ids]),
    )
    return policy, StreamState(received=classifier.loaded())


def test_a_reservoir_is_uniform_and_a_queue_keeps_the_latest():
    def kept(*overrides):
        policy, stream = judge_of(*overrides)
        for ids in np.split(np.arange(200), [3, 150]):
            stream = policy.admit(stream, ids, ids % 3)
        return stream.ids

    assert kept("keep.rule=fifo").tolist() == list(range(190, 200))
    quarters = np.bincount(np.concatenate([kept(f"seed={seed}") for seed in range(40)]) // 50)
    assert quarters.min() > 75


def test_discarded_arrivals_count_toward_the_gradient_and_velocities():
    policy, stream = judge_of("keep.rule=valuable")
    stream = policy.inform(stream, stream.received | {"quotas": np.array([2, 0, 0])})
    ids = np.arange(30)
    stream = StreamState.among(policy.admit(stream, ids, ids % 3).arrays())
    stream, report = stream.reported(5, 3)
    expected = policy.scorer(stream)(policy.examples(ids), ids % 3, summed=True).gradient / 30
    assert stream.labels.tolist() == [0, 0] and report.velocities.tolist() == [2, 2, 2]
    assert report.gradient == pytest.approx(expected)
    assert not stream.reported(6, 3)[1].gradient.any()


def test_an_unlabelled_arrival_needs_a_sure_prediction():
    ids = np.arange(8)
    for threshold, stored in [(0.1, 8), (1.0, 0)]:
        policy, stream = judge_of(f"label.threshold={threshold}")
        stream = policy.admit(stream, ids, np.full(8, -1))
        assert (len(stream.ids), stream.gold.any()) == (stored, False)


def test_outliers_are_judged_against_the_last_fifty():
    recent = np.concatenate([np.full(30, 1000), np.arange(49)])
    assert [bool(outliers(np.array([score]), recent, 0.9)[0]) for score in (44.5, 45.5)] == [False, True]


def test_fractional_velocities_deliver_each_example_once_a_period():
    def by_round(clock, seen):
        batches = arrivals(np.zeros(7, int), seen, clock, schema.Stream(period=5), 0)
        return [at for batch in batches for at in batch.tolist()]

    assert [len(by_round(clock, 0)) for clock in range(1, 6)] == [1, 2, 4, 5, 7]
    twice = by_round(10, 0)
    assert sorted(twice[:7]) == sorted(twice[7:]) == list(range(7)) and twice[:7] != twice[7:]
    assert by_round(10, 4) == twice[4:]
