"""A model adapted to one owner's labels, and whether that helps on labels that it has not seen."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from itertools import compress
from operator import add

import numpy as np

from fewfed.common.data.examples import Example
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.features import Features
from fewfed.common.models.saved import logits_of
from fewfed.common.portable.head import apply_head
from fewfed.common.progress import ProgressCallback
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Personal, Update
from fewfed.common.stats.logistic import correction

FEWEST_LABELS = 4
_FOLDS = 4
_ENOUGH_HELD_OUT = 100  # after so many, further folds cost more than they tell


@dataclass(frozen=True)
class Comparison:
    held_out: int = 0
    before: int = 0  # of those, right under the run's model
    after: int = 0
    changed: int = 0  # right under one of the two alone

    def __add__(self, other: "Comparison") -> "Comparison":
        return Comparison(*map(add, astuple(self), astuple(other)))

    @property
    def clear(self) -> bool:
        """Whether the difference is two standard errors or more."""
        return (self.after - self.before) ** 2 >= 4 * self.changed > 0

    @property
    def helped(self) -> bool:
        return self.clear and self.after > self.before


@dataclass(frozen=True)
class Personaliser:
    """It adapts the closed-form head alone, in numpy."""

    encoder: Encoder
    model: Arrays
    trained: Update  # as the run was, which decides how it adapts
    settings: Personal
    precision: str
    cache: FeatureCache
    callback: ProgressCallback = field(default_factory=ProgressCallback)

    def loosened(self) -> "Personaliser":
        """The one to use: by gradients, if the encoder has weights."""
        if not self.encoder.shapes:
            return self
        from fewfed.client.update.personal import Tuner

        return Tuner(**vars(replace(self, encoder=self.encoder.for_training()))).loosened()

    def adapted(self, examples: Sequence[Example]) -> Arrays:
        model, blocks = self.model, list(self._features(examples).outputs(cache_outputs=True))
        features = np.concatenate([block.features for block in blocks])
        logits = apply_head(model, np.concatenate([block.logits for block in blocks]), features)
        if "head_projection" in model:  # the head's weights act on the projected features
            basis = {name: model[name] for name in ("head_centre", "head_projection")}
            width = basis["head_projection"].shape[1]
            features = apply_head(basis | {"head_weight": np.eye(width)}, np.zeros(width), features)
        trust, weight, bias = correction(logits, features.astype(float), np.array(self._labels(examples)))
        return model | {
            "prompt_weight": trust * model.get("prompt_weight", np.ones(1)),
            "head_weight": trust * model.get("head_weight", 0) + weight,
            "head_bias": trust * model.get("head_bias", 0) + bias,
        }

    def chosen(self, examples: Sequence[Example]) -> tuple[Arrays, Comparison]:
        """The adapted model if held-out labels clearly favour it, and otherwise the run's own."""
        # A row's twin in another fold would vouch for it.
        distinct = list({example.inputs: example for example in examples}.values())
        comparison = self.cross_validated(distinct) if len(distinct) >= FEWEST_LABELS else Comparison()
        return self.adapted(examples) if comparison.helped else self.model, comparison

    def tried(self, support: Sequence[Example], query: Sequence[Example]) -> Comparison:
        before, after = (self._hits(model, query) for model in (self.model, self.adapted(support)))
        return Comparison(len(query), int(before.sum()), int(after.sum()), int((before != after).sum()))

    def cross_validated(self, examples: Sequence[Example]) -> Comparison:
        """A fold is a stretch of each class in the order given, since neighbouring rows may be near twins."""
        labels, folds = np.array(self._labels(examples)), np.zeros(len(examples), int)
        for turn, label in enumerate(np.unique(labels)):
            members = labels == label
            folds[members] = (np.arange(members.sum()) * _FOLDS // members.sum() + turn) % _FOLDS
        total = Comparison()
        for fold in np.unique(folds):
            support, query = (list(compress(examples, side)) for side in (folds != fold, folds == fold))
            if total.held_out < _ENOUGH_HELD_OUT:
                total += self.tried(support, query)
        return total

    def _hits(self, model: Arrays, examples: Sequence[Example]) -> np.ndarray:
        self.encoder.load(model)
        logits = logits_of(self._features(examples), model, cache_outputs=not self.encoder.shapes)
        return logits.argmax(axis=1) == self._labels(examples)

    def _features(self, examples: Sequence[Example]) -> Features:
        inputs = [example.inputs for example in examples]
        return Features(self.encoder, inputs, self.precision, self.cache, self.callback, shared_cache=True)

    def _labels(self, examples: Sequence[Example]) -> list[int]:
        return [self.encoder.task.classes.index(str(example.label)) for example in examples]
