"""FedCon's losses, reconstructed: an online network and its moving average should agree on two views."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from fewfed.client.update.lesson import Labelled, Lesson
from fewfed.client.update.plain import Plain
from fewfed.common.messages import Arrays

_DECAY = 0.999


class FedCon(Plain):
    """On gold labels: cross-entropy and the gap between predictions. On a pool: the gap between features.

    There the online features go through a private projection, and the classifier's head gets no gradient.
    The moving average starts from the received model.
    """

    def __init__(self, lesson: Lesson) -> None:
        super().__init__(lesson)
        self._target = lesson.classifier.tensors(lesson.classifier.weights())
        if not lesson.gold:
            kept = lesson.memory.get("projection")
            start = torch.eye(lesson.classifier.feature_width) if kept is None else torch.tensor(kept)
            self.private = [nn.Parameter(start.to(lesson.classifier.device))]

    def backward(self, examples: Sequence[Labelled]) -> float:
        lesson, total = self.lesson, 0.0
        for name, tensor in lesson.classifier.trainable.items():
            self._target[name].lerp_(tensor.detach(), 1 - _DECAY)
        for span in lesson.spans(examples):
            part = lesson.whole(span)
            logits, features = lesson.outputs(part.batch)
            target_logits, target_features = lesson.outputs(lesson.whole(span, "weak").batch, self._target)
            if lesson.gold:
                gap = logits.softmax(dim=1) - target_logits.softmax(dim=1)
                loss = gap.square().sum() + functional.cross_entropy(logits, part.labels, reduction="sum")
            else:
                gap = functional.normalize(features @ self.private[0]) - functional.normalize(target_features)
                loss = gap.square().sum()
            (loss / len(examples)).backward()
            total += loss.item()
        return total

    def remembered(self) -> Arrays:
        return {"projection": self.private[0].detach().cpu().numpy()} if self.private else {}
