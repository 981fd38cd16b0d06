"""From a task and a model's files to the classifier that suits them."""

import torch

from fewfed.common.backends.torch.classifier import Classifier
from fewfed.common.backends.torch.scratch import ImageNetwork, NumberNetwork
from fewfed.common.models.source import Source
from fewfed.common.recipe.schema import Task, Tune


def build_classifier(source: Source, task: Task, tune: Tune, seed: int = 0) -> Classifier:
    """It leaves torch's random numbers as they were, since training may be waiting for its turn."""
    with torch.random.fork_rng():
        if task.kind == "numbers":
            return NumberNetwork(source, task, tune, seed)
        if not source.pretrained:
            return ImageNetwork(source, task, tune, seed)
        # Late, since the built-in networks need no transformers.
        from fewfed.common.backends.torch.image.pretrained import ImageClassifier
        from fewfed.common.backends.torch.text.classifier import TextClassifier

        return (ImageClassifier if task.kind == "image" else TextClassifier)(source, task, tune)
