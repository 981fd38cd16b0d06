import numpy as np
import pytest
import torch
from helpers import TEXTS, classifier_of

from fewfed.client.update.context import Labelled, TrainContext, episode_of
from fewfed.client.update.loop import train
from fewfed.client.update.meta import descended, prototype_head
from fewfed.common.models.features import Features, ProgressCallback
from fewfed.common.recipe.schema import Update
from fewfed.common.stats.posterior import posterior_delta


@pytest.mark.parametrize(("second_order", "gradient"), [(True, -0.75), (False, -1.5)])
def test_mamls_gradient(second_order, gradient):
    start = torch.zeros((), requires_grad=True)
    adapted = descended({"w": start}, lambda at: (at["w"] - 1) ** 2 / 2, 1, 0.5, second_order=second_order)[
        "w"
    ]
    ((adapted - 2) ** 2 / 2).backward()
    assert ((start - adapted).item(), start.grad.item()) == (-0.5, gradient)  # the first is Reptile's delta


def lesson_of(model, **update):
    features = Features(classifier_of(model), TEXTS)
    examples = [Labelled(features, at, at % 2) for at in range(4)]
    return TrainContext(features.encoder, examples, Update(**update), np.random.default_rng(0))


def test_second_order_reaches_through_attention(tiny_model):
    lessons = [
        lesson_of(tiny_model, loss="maml", optimiser="sgd", second_order=each) for each in (True, False)
    ]
    second, first = (train(training, ProgressCallback()).shared["weights"] for training in lessons)
    assert np.isfinite(second).all() and abs(second - first).max() > 1e-5


def test_samples_are_the_means_of_the_epochs_after_burn_in(tiny_model):
    training, iterates = lesson_of(tiny_model, delta="posterior", epochs=4, batch=2, schedule="constant"), []
    received = training.classifier.weights()

    class Recorder(ProgressCallback):
        def advance(self, done, total):
            iterates.append(training.classifier.weights())

    sent = train(training, Recorder()).shared["weights"]
    samples = np.reshape(iterates[2:], (3, 2, -1)).mean(axis=1)
    expected = posterior_delta(received, samples, training.update.shrinkage, relative=True)
    assert received - sent == pytest.approx(expected, abs=1e-6) and abs(expected).max() > 1e-3


def test_one_shot_prototypes_are_nearest_neighbours_and_an_absent_class_is_masked():
    support, query = torch.randn(53, 5, generator=torch.Generator().manual_seed(0)).split([3, 50])
    labels = torch.tensor([3, 0, 1])
    logits = torch.nn.functional.linear(query, *prototype_head(support, labels, 4))
    assert logits.argmax(dim=1).tolist() == labels[torch.cdist(query, support).argmin(dim=1)].tolist()


def test_support_and_query_are_disjoint():
    examples = [Labelled(None, at, label) for at, label in enumerate([0] * 9 + [1] * 3 + [2])]
    support, query = ([each.position for each in part] for part in episode_of(examples, 2))
    assert (support, query) == ([0, 1, 9], [2, 3, 4, 5, 6, 7, 8, 10, 11, 12])
