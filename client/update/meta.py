"""MAML (Finn et al., ICML 2017) and ProtoNets (Snell et al., NeurIPS 2017): support, then query."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd import grad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fewfed.client.update.context import Labelled, Part, Weights, episode_of
from fewfed.client.update.losses import Plain


def descended(
    weights: Weights, loss: Callable[[Weights], Tensor], steps: int, rate: float, *, second_order: bool
) -> Weights:
    """The weights after plain gradient steps, still attached to those they came from."""
    for _ in range(steps):
        tensors = list(weights.values())
        gradients = grad(loss(weights), tensors, create_graph=second_order, materialize_grads=True)
        weights = {name: weights[name] - rate * each for name, each in zip(weights, gradients, strict=True)}
    return weights


class Maml(Plain):
    """The inner steps are in eval mode, as an owner's are, so no batch statistic ties support to query."""

    def backward(self, examples: Sequence[Labelled]) -> float:
        training, update = self.training, self.training.update
        support, query = episode_of(examples, update.shots)
        if not support:
            return super().backward(examples)

        def loss(part: Part, weights: Weights) -> Tensor:
            return functional.cross_entropy(training.outputs(part.batch, weights)[0], part.labels)

        start, inner = training.classifier.trainable, partial(loss, training.whole(support))
        steps, rate = update.inner_steps, update.inner_rate
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
            with training.classifier.eval_mode():
                adapted = descended(start, inner, steps, rate, second_order=update.second_order)
            outer = loss(training.whole(query), adapted)
            outer.backward()
        return outer.item() * len(examples)


def prototype_head(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Weight and bias of minus the squared distance to each class's mean, up to a term that all share.

    A class with no example gets a bias of minus infinity.
    """
    members = functional.one_hot(labels, classes).to(features.dtype)
    counts = members.sum(dim=0)
    means = members.T @ features / counts.clamp(min=1)[:, None]
    return 2 * means, torch.where(counts > 0, -means.square().sum(dim=1), -torch.inf)


class ProtoNet(Plain):
    """The linear head learns beside it without moving the features, so that the unadapted model predicts."""

    def backward(self, examples: Sequence[Labelled]) -> float:
        training, classifier = self.training, self.training.classifier
        support, query = episode_of(examples, training.update.shots)
        part, shown = training.whole([*support, *query]), len(support)
        features = training.outputs(part.batch)[1].float()
        loss = functional.cross_entropy(classifier.head(features.detach()), part.labels)
        weight, bias = prototype_head(features[:shown], part.labels[:shown], len(classifier.task.classes))
        if (known := bias[part.labels[shown:]].isfinite()).any():
            logits = functional.linear(features[shown:][known], weight, bias)
            loss = loss + functional.cross_entropy(logits, part.labels[shown:][known])
        loss.backward()
        return loss.item() * len(examples)
