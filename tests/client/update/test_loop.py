import numpy as np
import pytest
from helpers import TEXTS, classifier_of

from fewfed.client.update.context import Labelled, TrainContext
from fewfed.client.update.loop import summed_gradient
from fewfed.common.models.features import Features, ProgressCallback
from fewfed.common.recipe.schema import Update


def test_a_summed_gradient_is_the_slope_of_the_summed_loss(tiny_model):
    classifier = classifier_of(tiny_model)
    examples = [Labelled(Features(classifier, TEXTS), at, at % 3) for at in range(4)]
    training = TrainContext(classifier, examples, Update(batch=3), np.random.default_rng(0))
    with classifier.eval_mode():
        here = summed_gradient(training, ProgressCallback())
        step = 1e-3 * here.gradient / np.linalg.norm(here.gradient)
        classifier.load({"weights": classifier.weights() + step})
        rise = summed_gradient(training, ProgressCallback()).loss - here.loss
    assert (here.count, rise) == (4, pytest.approx(step @ here.gradient, rel=0.02))
