"""Features where there is no run."""

import numpy as np
from helpers import classifier_of

from fewfed.common.models.embedder import Embedder
from fewfed.strategies.auto.names import embedded_names


def test_the_page_and_a_run_embed_classes_names_alike(tiny_model):
    task = {"prompt": False, "template": None, "inputs": "text", "labels": {"a": "red_apple", "b": "owl"}}
    named, blind = (classifier_of(tiny_model, **task, names=names) for names in (True, False))
    assert np.array_equal(Embedder(named).names_if_used(["red apple", "owl"]), embedded_names(named))
    assert not Embedder(blind).names_if_used(["owl"]).size and len(embedded_names(blind)) == 2
