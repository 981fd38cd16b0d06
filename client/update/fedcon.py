"""FedCon's losses, reconstructed: an online network and its moving average should agree on two views."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from fewfed.client.update.context import Labelled, TrainContext
from fewfed.client.update.plain import Plain
from fewfed.common.protocol.payload import Arrays

_DECAY = 0.999


class FedCon(Plain):
    """On gold labels: cross-entropy and the gap between predictions. On a pool: the gap between features.

    There the online features go through a private projection, and the classifier's head gets no gradient.
    The moving average starts from the received model.
    """

    def __init__(self, training: TrainContext) -> None:
        super().__init__(training)
        self._target = training.classifier.tensors(training.classifier.weights())
        if not training.gold:
            kept = training.memory.get("projection")
            start = torch.eye(training.classifier.feature_width) if kept is None else torch.tensor(kept)
            self.private = [nn.Parameter(start.to(training.classifier.device))]

    def backward(self, examples: Sequence[Labelled]) -> float:
        training, total = self.training, 0.0
        for name, tensor in training.classifier.trainable.items():
            self._target[name].lerp_(tensor.detach(), 1 - _DECAY)
        for span in training.spans(examples):
            part = training.whole(span)
            logits, features = training.outputs(part.batch)
            weak = training.whole(span, "weak").batch
            target_logits, target_features = training.outputs(weak, self._target)
            if training.gold:
                gap = logits.softmax(dim=1) - target_logits.softmax(dim=1)
                loss = gap.square().sum() + functional.cross_entropy(logits, part.labels, reduction="sum")
            else:
                gap = functional.normalize(features @ self.private[0]) - functional.normalize(target_features)
                loss = gap.square().sum()
            (loss / len(examples)).backward()
            total += loss.item()
        return total

    def local_state(self) -> Arrays:
        return {"projection": self.private[0].detach().cpu().numpy()} if self.private else {}
