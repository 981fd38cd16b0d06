"""A run's classifiers: one, or one for each level."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from fewfed.common.backends.torch.classifier import Classifier
from fewfed.common.models.kinds import build_classifier
from fewfed.common.protocol.payload import LEVEL, Arrays
from fewfed.common.recipe.schema import Recipe
from fewfed.strategies.life.layers import Level

_TYPICAL_TOKENS = 64


@dataclass(frozen=True)
class Classifiers:
    main: Classifier  # the deepest that is trained
    lower: dict[int, Classifier]  # the others that are, by depth
    levels: list[Level]  # of every depth

    @classmethod
    def around(cls, main: Classifier, recipe: Recipe) -> "Classifiers":
        each = {
            depth: main
            if depth == main.tune.depth
            else build_classifier(main.source, main.task, main.tune.at(depth))
            for depth in recipe.levels.depths
        }
        lower = {depth: each[depth] for depth in recipe.levels.trained[1:]}
        led = dict(pairwise(each)) if recipe.levels.rule == "life" else {}
        levels = [_level(each[depth], each.get(led.get(depth, 0)), recipe.update.batch) for depth in each]
        return cls(main, lower, levels)

    def loaded(self) -> Arrays:
        return self.main.loaded() | {f"{LEVEL}{depth}": each.weights() for depth, each in self.lower.items()}


def _level(classifier: Any, led: Classifier | None, batch: int) -> Level:
    """Any of its devices may be elected, and then also holds the model that it leads."""
    from fewfed.common.backends.torch.text.memory import worker_bytes  # which needs transformers

    sizes = {name: tensor.numel() for name, tensor in classifier.trainable.items()}
    needed = worker_bytes(classifier, batch) + sum(
        tensor.nbytes for tensor in (led.parameters() if led else ())
    )
    return Level(classifier.tune.depth, sizes, needed, classifier.training_flops(_TYPICAL_TOKENS))
