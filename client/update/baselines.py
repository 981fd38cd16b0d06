"""The losses of (FL)²'s baselines: SemiFL's Mixup, and FedMatch's and FedCon's, which are reconstructed."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from fewfed.client.update.context import Labelled, TrainContext
from fewfed.client.update.plain import Plain
from fewfed.common.models.features import Features
from fewfed.common.protocol.payload import Arrays

_SPARSITY = 1e-6  # the L1 penalty's weight, where the L2 penalty's is 1
_DECAY = 0.999
_CONCENTRATION = 0.75


class FedMatchLoss(Plain):
    """The server's labels train `sigma` and devices train `psi`, so here every change is to `psi`."""

    applies_to_gold = False

    def __init__(self, training: TrainContext) -> None:
        super().__init__(training)
        self._sigma = training.classifier.tensors(training.received["sigma"])
        self._peers = [training.classifier.tensors(peer) for peer in training.received.get("peers", [])]

    def backward(self, examples: Sequence[Labelled]) -> float:
        training, total = self.training, 0.0
        for span in training.spans(examples):
            strong = training.whole(span)
            labels, losses = strong.labels, torch.zeros_like(strong.weights)
            if self._peers:
                weak = training.whole(span, "weak").batch
                opinions = torch.stack([training.outputs(weak, peer)[0].detach() for peer in self._peers])
                own = training.outputs(weak)[0].log_softmax(dim=1)
                theirs = opinions.softmax(dim=2)
                losses = functional.kl_div(own.expand_as(theirs), theirs, reduction="none").sum(2).mean(0)
                # The device's own label breaks ties.
                votes = functional.one_hot(opinions.argmax(dim=2), own.shape[1]).sum(0)
                labels = (votes + 1.5 * functional.one_hot(strong.labels, own.shape[1])).argmax(dim=1)
            logits, _ = training.outputs(strong.batch)
            losses = losses + functional.cross_entropy(logits, labels, reduction="none")
            (losses.sum() / len(examples)).backward()
            total += losses.sum().item()
        for name, tensor in training.classifier.trainable.items():
            psi = tensor - self._sigma[name]
            penalty = (self._sigma[name] - psi).square().sum() + _SPARSITY * psi.abs().sum()
            (training.update.pull * penalty).backward()
        return total

    def shared(self) -> Arrays:
        """The model's output on fixed noise, by which the server finds its peers."""
        classifier = self.training.classifier
        [block] = Features(classifier, [classifier.noise()]).outputs()
        return {"signature": block.logits[0]}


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


class Mixup(Plain):
    applies_to_gold = False

    def backward(self, examples: Sequence[Labelled]) -> float:
        training = self.training
        share = float(training.random.beta(_CONCENTRATION, _CONCENTRATION))
        for part in training.parts(examples, "weak"):
            drawn = training.random.integers(len(training.examples), size=len(part.labels))
            other = training.whole([training.examples[at] for at in drawn], "weak")
            with training.precision():
                outputs = training.classifier.mixed(part.batch, other.batch, share)
            first, second = (
                functional.cross_entropy(training.headed(*outputs), each.labels, reduction="sum")
                for each in (part, other)
            )
            (second.lerp(first, share) / len(examples)).backward()
        return super().backward(examples)
