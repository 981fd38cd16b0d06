"""The server's models: one, one for each level, or one for each member of an ensemble."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from fewfed.common.models.encoder import Encoder
from fewfed.common.models.ref import ModelRef
from fewfed.common.models.saved import build_encoder
from fewfed.common.models.source import Source
from fewfed.common.protocol.payload import LEVEL, Arrays
from fewfed.common.recipe.schema import Recipe
from fewfed.strategies.fes.deepening import Deepening
from fewfed.strategies.life.layers import Level, digest

_TYPICAL_TOKENS = 64


@dataclass(frozen=True)
class Models:
    main: Encoder  # the deepest that is trained
    lower: dict[int, Encoder]  # the others that are, by depth
    levels: list[Level]  # of every depth
    others: list[Encoder]  # the members that follow `main`
    deep: Encoder | None = None  # `main` with `tune.most_layers` tuned, if the run may come to that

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
        lower = {depth: each[depth] for depth in recipe.levels.trained[1:]}
        deepens = recipe.may_deepen and main.tuned_depth == recipe.tune.layers  # or all are tuned already
        deep = build_encoder(source, recipe.task, recipe.tune.deepened()) if deepens else None
        deep = deep if deep and deep.weights().size > main.weights().size else None
        return cls(main, lower, levels, others, deep)

    @property
    def members(self) -> list[Encoder]:
        """Each has its own task, which is prompted only if it reads the template."""
        return [self.main, *self.others]

    @property
    def every(self) -> list[Encoder]:
        return [*self.members, *self.lower.values(), *([self.deep] if self.deep else [])]

    @property
    def ref(self) -> ModelRef:
        return _ref(self.main)

    @property
    def refs(self) -> list[ModelRef]:
        return list(map(_ref, self.members))

    def __getitem__(self, ref: ModelRef) -> Encoder:
        if ref.deepened and self.deep:
            return self.deep
        return {_ref(each): each for each in self.every if each is not self.deep}[ref]

    def width_of(self, ref: ModelRef) -> int:
        return self[ref].feature_width

    def ref_of(self, model: Arrays) -> ModelRef:
        """Its weights say whether the run has deepened."""
        deepened = self.deep and model["weights"].size == self.deep.weights().size
        return self.ref.deeper() if deepened else self.ref

    def holder_of(self, model: Arrays) -> Encoder:
        return self[self.ref_of(model)]

    def deepening(self, recipe: Recipe) -> Deepening | None:
        """Call it before the encoders load anything."""
        if not self.deep:
            return None
        weights = self.deep.weights()
        places = self.deep.named(np.arange(weights.size))
        boardless = recipe.data.train and not recipe.split.board  # emulated, with this machine's memory
        classifier = self.deep.for_training()
        rates = [
            np.full(tensor.numel(), recipe.update.rate or classifier.adam_rate(name), np.float32)
            for name, tensor in classifier.trainable.items()
        ]
        return Deepening(
            weights,
            np.concatenate(rates),
            np.concatenate([places[name].ravel() for name in self.main.shapes]),
            0 if boardless else self.deep.worker_bytes(recipe.update.batch),
        )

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
    flops, pretrained = classifier.training_flops(_TYPICAL_TOKENS), digest(classifier.weights())
    return Level(classifier.tune.depth, sizes, needed, flops, pretrained if classifier.fast else b"")
