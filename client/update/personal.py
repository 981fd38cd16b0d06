"""Adapting to one owner by gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from fewfed.client.personal import Personaliser, Way
from fewfed.client.update import loop
from fewfed.client.update.context import Labelled, TrainContext
from fewfed.client.update.meta import prototype_head
from fewfed.common.backends.torch.build import build_classifier
from fewfed.common.backends.torch.classifier import Classifier
from fewfed.common.data.examples import Example
from fewfed.common.models.features import Features
from fewfed.common.portable.familiar import without_usual
from fewfed.common.protocol.payload import HEAD, Arrays
from fewfed.common.recipe.schema import Tune, Update
from fewfed.common.seeds import generator

_RATE_UNDER_A_HEAD = 1e-3  # which magnifies every change in the features
_RATE_OF_A_SMALL_NETWORK = 1e-3


@dataclass(frozen=True)
class Tuner(Personaliser):
    encoder: Classifier

    def loosened(self) -> "Tuner":
        """A closed-form head leaves nothing to train: add a linear one, or free a prompt's top biases."""
        held = self.encoder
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
        return replace(self, encoder=classifier, model=self.model | {"weights": weights})

    def ways(self) -> list[Way]:
        """Only this one, if the run learnt to adapt by it or the recipe gives it a rate."""
        prescribed = self.trained.loss in ("maml", "protonet") or self.settings.rate
        return [self._tuned] if prescribed else [*super().ways(), self._tuned]

    def _tuned(self, examples: Sequence[Example]) -> Arrays:
        """Batch norm keeps the federation's statistics, which a few examples would only distort."""
        features, labels = self._features(examples), self._labels(examples)
        self.encoder.load(self.model)
        if self.trained.loss == "protonet" and len(set(labels)) == len(self.encoder.task.classes):
            return self._by_prototypes(features, labels)
        labelled = [Labelled(features, at, label) for at, label in enumerate(labels)]
        update = self._update(features)
        training = TrainContext(self.encoder, labelled, update, generator("personal"), self.model)
        with self.encoder.eval_mode():
            return without_usual(self.model) | loop.train(training, self.callback).shared

    def _update(self, features: Features) -> Update:
        epochs, rate = self.settings.epochs, self.settings.rate
        if self.trained.loss == "maml":
            steps = Update(optimiser="sgd", schedule="constant", momentum=0, decay=0, clip=self.trained.clip)
            rate = self.trained.inner_rate
            return steps.model_copy(update={"rate": rate, "batch": len(features), "epochs": epochs})
        if "head_weight" in self.model and self.encoder.tune.rule in ("bias", "plan"):
            rate = rate or (None if self.encoder.tune.full_layers else _RATE_UNDER_A_HEAD)
        if self.encoder.tune.rule == "head":  # a step moves a logit by about 1, whatever the features
            rate = rate or 1 / (1 + abs(next(features.outputs()).features).sum(axis=1).mean().item())
        if not self.encoder.source.pretrained:
            rate = rate or _RATE_OF_A_SMALL_NETWORK
        return Update(rate=rate, batch=8, epochs=epochs)

    def _by_prototypes(self, features: Features, labels: list[int]) -> Arrays:
        vectors = torch.tensor(np.concatenate([block.features for block in features.outputs()], dtype=float))
        weight, bias = prototype_head(vectors, torch.tensor(labels), len(self.encoder.task.classes))
        head = {"head_weight": weight.numpy(), "head_bias": bias.numpy(), "prompt_weight": np.zeros(1)}
        return {name: array for name, array in self.model.items() if name not in HEAD} | head
