"""ProtoNets (Snell et al., NeurIPS 2017): an example belongs to the nearest of its owner's class means."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fewfed.client.update.context import Labelled, episode_of
from fewfed.client.update.plain import Plain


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
