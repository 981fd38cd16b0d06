"""FedMatch's client loss, reconstructed: agreement with peers, on weights that are `sigma + psi`."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from fewfed.client.update.context import Labelled, TrainContext
from fewfed.client.update.plain import Plain
from fewfed.common.models.features import Features
from fewfed.common.protocol.payload import Arrays

_SPARSITY = 1e-6  # the L1 penalty's weight, where the L2 penalty's is 1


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
