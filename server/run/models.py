"""The server's models: one, one for each level, or one for each member of an ensemble."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from fewfed.common.models.encoder import Encoder
from fewfed.common.models.ref import ModelRef
from fewfed.common.models.saved import build_encoder
from fewfed.common.models.source import Source
from fewfed.common.protocol.payload import LEVEL, Arrays
from fewfed.common.recipe.schema import Recipe
from fewfed.strategies.life.layers import Level

_TYPICAL_TOKENS = 64


@dataclass(frozen=True)
class Models:
    main: Encoder  # the deepest that is trained
    lower: dict[int, Encoder]  # the others that are, by depth
    levels: list[Level]  # of every depth
    others: list[Encoder]  # the members that follow `main`

    @classmethod
    def of(cls, source: Source, recipe: Recipe) -> "Models":
        main = build_encoder(source, recipe.task, recipe.tune, recipe.seed)
        each = {
            depth: main if depth == main.tune.depth else build_encoder(source, main.task, main.tune.at(depth))
            for depth in recipe.levels.depths
        }
        led = dict(pairwise(each)) if recipe.levels.rule == "life" else {}
        levels = [_level(each[depth], each.get(led.get(depth, 0)), recipe.update.batch) for depth in each]
        others = [build_encoder(member, recipe.task, recipe.tune) for member in source.others]
        return cls(main, {depth: each[depth] for depth in recipe.levels.trained[1:]}, levels, others)

    @property
    def members(self) -> list[Encoder]:
        """Each has its own task, which is prompted only if it reads the template."""
        return [self.main, *self.others]

    @property
    def every(self) -> list[Encoder]:
        return [*self.members, *self.lower.values()]

    @property
    def ref(self) -> ModelRef:
        return _ref(self.main)

    @property
    def refs(self) -> list[ModelRef]:
        return list(map(_ref, self.members))

    def __getitem__(self, ref: ModelRef) -> Encoder:
        return {_ref(each): each for each in self.every}[ref]

    def loaded(self) -> Arrays:
        model = self.main.loaded() | {f"{LEVEL}{depth}": each.weights() for depth, each in self.lower.items()}
        return model | {f"member{at}.weights": each.weights() for at, each in enumerate(self.others, 1)}


def _ref(encoder: Encoder) -> ModelRef:
    source = encoder.source
    return ModelRef(fingerprint=source.fingerprint, depth=encoder.tune.depth, backend=source.backend)


def _level(classifier: Any, led: Encoder | None, batch: int) -> Level:
    """Of a text model. Any of its devices may be elected, and then also holds the one that it leads."""
    sizes = {name: tensor.numel() for name, tensor in classifier.trainable.items()}
    needed = classifier.worker_bytes(batch) + (led.frozen_bytes + led.weights().nbytes if led else 0)
    return Level(classifier.tune.depth, sizes, needed, classifier.training_flops(_TYPICAL_TOKENS))
