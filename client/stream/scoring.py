"""What a model makes of a batch of examples, with no backward pass for each."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fewfed.common.backends.torch import batches
from fewfed.common.backends.torch.classifier import Batch, Classifier
from fewfed.common.models.features import Features
from fewfed.common.portable.head import apply_head
from fewfed.common.protocol.payload import Arrays

_AT_ONCE = 20  # examples, which bounds the memory of valuing


@dataclass(frozen=True)
class SampleScores:
    labels: np.ndarray  # as given, else as predicted; -1 where that was not sure enough
    losses: np.ndarray
    norms: np.ndarray  # of each gradient at the last layer
    values: np.ndarray  # each gradient's dot product with the direction; zeros without one
    probabilities: np.ndarray  # [examples, classes]
    gradient: np.ndarray  # summed over the labelled examples, if asked for


@dataclass(frozen=True)
class SampleScorer:
    """`classifier` must hold `model`."""

    classifier: Classifier
    model: Arrays
    direction: np.ndarray | None = None
    head_only: bool = False  # gradients are those of the last layer, its bias first
    threshold: float | np.ndarray = np.inf  # the confidence that a pseudo label needs, in all or by class

    def __call__(self, examples: Features, given: np.ndarray, *, summed: bool = False) -> SampleScores:
        """`given` has each example's class, or -1."""
        most_tokens, parts = batches.MOST_TOKEN_LAYERS // self.classifier.tuned_depth, []
        with self.classifier.eval_mode():
            for start in range(0, len(examples), _AT_ONCE):
                positions = range(len(examples))[start : start + _AT_ONCE]
                prepared = [batches.prepared(examples, at) for at in positions]
                for span in batches.in_parts([each.item for each in prepared], most_tokens):
                    batch = batches.batch(examples, prepared[span])
                    parts.append(self._part(batch, given[start:][span], summed))
        *columns, gradients = zip(*parts, strict=True)
        labels, losses, norms, values, probabilities = map(np.concatenate, columns)
        return SampleScores(labels, losses, norms, values, probabilities, np.sum(gradients, axis=0))

    @property
    def _closed_form(self) -> bool:
        return self.head_only or all(name.startswith("head.") for name in self.classifier.trainable)

    def _part(self, batch: Batch, given: np.ndarray, summed: bool) -> list[np.ndarray]:
        with torch.set_grad_enabled(summed and not self._closed_form):
            raw, features = self.classifier(*batch)
            logits = apply_head(self.model, raw, features).float()
        probabilities = logits.detach().softmax(dim=1)
        confidence, guesses = probabilities.max(dim=1)
        needed = torch.tensor(self.threshold).to(probabilities).expand(probabilities.shape[1])[guesses]
        known = torch.tensor(given, device=logits.device)
        labels = torch.where(known >= 0, known, torch.where(confidence >= needed, guesses, -1))
        losses = functional.cross_entropy(logits, labels, reduction="none", ignore_index=-1)
        truth = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
        errors = (probabilities - truth.float()) * truth.any(1, True)
        features = features.detach()

        gradient = torch.empty(0)
        if summed and self._closed_form:
            gradient = torch.cat([errors.sum(dim=0), (errors.T @ features).flatten()])
        elif summed:
            trainable = list(self.classifier.trainable.values())
            each = torch.autograd.grad(losses.sum(), trainable, materialize_grads=True)
            gradient = torch.cat([tensor.flatten() for tensor in each])
        norms = errors.norm(dim=1) * (features.square().sum(dim=1) + 1).sqrt()
        values = (errors * self._movement(batch, features)).sum(dim=1)
        columns = labels, losses, norms, values, probabilities, gradient
        return [each.detach().cpu().numpy() for each in columns]

    @torch.no_grad()
    def _movement(self, batch: Batch, features: Tensor) -> Tensor | float:
        """How the logits change along the direction: in closed form, or by a forward-mode product."""
        classifier, classes = self.classifier, len(self.classifier.task.classes)
        if self.direction is None:
            return 0.0
        if self._closed_form:
            direction = torch.tensor(self.direction, device=features.device)
            return functional.linear(features, direction[classes:].view(classes, -1), direction[:classes])
        with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
            tangents, trainable = classifier.tensors(self.direction), classifier.trainable
            duals = {name: forward_ad.make_dual(trainable[name], tangents[name]) for name in tangents}
            logits = apply_head(self.model, *torch.func.functional_call(classifier, duals, tuple(batch)))
            return forward_ad.unpack_dual(logits).tangent.float()
