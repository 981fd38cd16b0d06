"""From a task and a model's files to the classifier that suits them."""

from fewfed.common.backends.torch.classifier import Classifier
from fewfed.common.models.source import Source
from fewfed.common.recipe.schema import NETWORKS, Task, Tune


def build_classifier(source: Source, task: Task, tune: Tune, seed: int = 0) -> Classifier:
    """`seed` initialises a built-in network. Imports are late, since those networks need no transformers."""
    if task.kind == "numbers":
        from fewfed.common.backends.torch.numbers import NumberNetwork

        return NumberNetwork(source, task, tune, seed)
    if source.name in NETWORKS:
        from fewfed.common.backends.torch.image.scratch import ImageNetwork

        return ImageNetwork(source, task, tune, seed)
    if task.kind == "image":
        from fewfed.common.backends.torch.image.pretrained import ImageClassifier

        return ImageClassifier(source, task, tune)
    from fewfed.common.backends.torch.text.classifier import TextClassifier

    return TextClassifier(source, task, tune)


def sentence_encoder(source: Source, task: Task) -> Classifier:
    """A model whose features are one vector for the task's columns."""
    return build_classifier(source, task.model_copy(update={"prompt": False}), Tune(rule="head"))
