"""A model adapted to one owner's labels, and whether that helps on labels that it has not seen."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from itertools import compress
from operator import add

import numpy as np
import torch

from fewfed.client.update import loop
from fewfed.client.update.context import Labelled, TrainContext
from fewfed.client.update.meta import prototype_head
from fewfed.common.backends.torch.build import build_classifier
from fewfed.common.backends.torch.classifier import Classifier
from fewfed.common.data.examples import Example
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.features import Features
from fewfed.common.models.saved import logits_of
from fewfed.common.progress import ProgressCallback
from fewfed.common.protocol.payload import HEAD, Arrays
from fewfed.common.recipe.schema import Personal, Tune, Update
from fewfed.common.seeds import generator

FEWEST_LABELS = 4
_FOLDS = 4
_ENOUGH_HELD_OUT = 100  # after so many, further folds cost more than they tell
_RATE_UNDER_A_HEAD = 1e-3  # which magnifies every change in the features
_RATE_OF_A_SMALL_NETWORK = 3e-3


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
    classifier: Classifier
    model: Arrays
    trained: Update  # as the run was, which decides how it adapts
    settings: Personal
    precision: str
    cache: FeatureCache
    callback: ProgressCallback = field(default_factory=ProgressCallback)

    def loosened(self) -> "Personaliser":
        """A closed-form head leaves nothing to train: add a linear one, or free a prompt's top biases."""
        held = self.classifier
        if not held.task.prompted and self.model.get("prompt_weight") == 0:  # its own head is switched off
            weights = self.model["weights"].copy()
            for name in ("head.weight", "head.bias"):
                held.named(weights)[name][:] = 0
            return replace(self, model=self.model | {"weights": weights, "prompt_weight": np.ones(1)})
        if held.tune.rule != "head" or not held.task.prompted:
            return self
        classifier = build_classifier(held.source, held.task, Tune(rule="bias", layers=4).at(held.tune.depth))
        classifier.work = held.work
        named = classifier.named(classifier.weights()) | held.named(self.model["weights"])
        weights = np.concatenate([array.ravel() for array in named.values()])
        return replace(self, classifier=classifier, model=self.model | {"weights": weights})

    def adapted(self, examples: Sequence[Example]) -> Arrays:
        """Batch norm keeps the federation's statistics, which a few examples would only distort."""
        features, labels = self._features(examples), self._labels(examples)
        self.classifier.load(self.model)
        if self.trained.loss == "protonet" and len(set(labels)) == len(self.classifier.task.classes):
            return self._by_prototypes(features, labels)
        labelled = [Labelled(features, at, label) for at, label in enumerate(labels)]
        update = self._update(features)
        training = TrainContext(self.classifier, labelled, update, generator("personal"), self.model)
        with self.classifier.eval_mode():
            return self.model | loop.train(training, self.callback).shared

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

    def _update(self, features: Features) -> Update:
        epochs, rate = self.settings.epochs, self.settings.rate
        if self.trained.loss == "maml":
            steps = Update(optimiser="sgd", schedule="constant", momentum=0, decay=0, clip=self.trained.clip)
            rate = self.trained.inner_rate
            return steps.model_copy(update={"rate": rate, "batch": len(features), "epochs": epochs})
        if "head_weight" in self.model and self.classifier.tune.rule in ("bias", "plan"):
            rate = rate or (None if self.classifier.tune.full_layers else _RATE_UNDER_A_HEAD)
        if self.classifier.tune.rule == "head":  # a step moves a logit by about 1, whatever the features
            rate = rate or 1 / (1 + abs(next(features.outputs()).features).sum(axis=1).mean().item())
        if not self.classifier.source.pretrained:
            rate = rate or _RATE_OF_A_SMALL_NETWORK
        return Update(rate=rate, batch=8, epochs=epochs)

    def _by_prototypes(self, features: Features, labels: list[int]) -> Arrays:
        vectors = torch.tensor(np.concatenate([block.features for block in features.outputs()], dtype=float))
        weight, bias = prototype_head(vectors, torch.tensor(labels), len(self.classifier.task.classes))
        head = {"head_weight": weight.numpy(), "head_bias": bias.numpy(), "prompt_weight": np.zeros(1)}
        return {name: array for name, array in self.model.items() if name not in HEAD} | head

    def _hits(self, model: Arrays, examples: Sequence[Example]) -> np.ndarray:
        self.classifier.load(model)
        return logits_of(self._features(examples), model).argmax(axis=1) == self._labels(examples)

    def _features(self, examples: Sequence[Example]) -> Features:
        inputs = [example.inputs for example in examples]
        return Features(self.classifier, inputs, self.precision, self.cache, self.callback, shared_cache=True)

    def _labels(self, examples: Sequence[Example]) -> list[int]:
        return [self.classifier.task.classes.index(str(example.label)) for example in examples]
