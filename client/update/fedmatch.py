"""FedMatch's client loss, reconstructed: agreement with peers, on weights that are `sigma + psi`."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from fewfed.client.update.lesson import Labelled, Lesson
from fewfed.client.update.plain import Plain
from fewfed.common.messages import Arrays
from fewfed.common.models.features import Features

_SPARSITY = 1e-6  # the L1 penalty's weight, where the L2 penalty's is 1


class FedMatch(Plain):
    """The server's labels train `sigma` and devices train `psi`, so here every change is to `psi`."""

    applies_to_gold = False

    def __init__(self, lesson: Lesson) -> None:
        super().__init__(lesson)
        self._sigma = lesson.classifier.tensors(lesson.received["sigma"])
        self._peers = [lesson.classifier.tensors(peer) for peer in lesson.received.get("peers", [])]

    def backward(self, examples: Sequence[Labelled]) -> float:
        lesson, total = self.lesson, 0.0
        for span in lesson.spans(examples):
            strong = lesson.whole(span)
            labels, losses = strong.labels, torch.zeros_like(strong.weights)
            if self._peers:
                weak = lesson.whole(span, "weak").batch
                opinions = torch.stack([lesson.outputs(weak, peer)[0].detach() for peer in self._peers])
                own = lesson.outputs(weak)[0].log_softmax(dim=1)
                theirs = opinions.softmax(dim=2)
                losses = functional.kl_div(own.expand_as(theirs), theirs, reduction="none").sum(2).mean(0)
                # The device's own label breaks ties.
                votes = functional.one_hot(opinions.argmax(dim=2), own.shape[1]).sum(0)
                labels = (votes + 1.5 * functional.one_hot(strong.labels, own.shape[1])).argmax(dim=1)
            logits, _ = lesson.outputs(strong.batch)
            losses = losses + functional.cross_entropy(logits, labels, reduction="none")
            (losses.sum() / len(examples)).backward()
            total += losses.sum().item()
        for name, tensor in lesson.classifier.trainable.items():
            psi = tensor - self._sigma[name]
            penalty = (self._sigma[name] - psi).square().sum() + _SPARSITY * psi.abs().sum()
            (lesson.update.pull * penalty).backward()
        return total

    def shared(self) -> Arrays:
        """The model's output on fixed noise, by which the server finds its peers."""
        classifier = self.lesson.classifier
        [block] = Features(classifier, [classifier.noise()]).outputs()
        return {"signature": block.logits[0].numpy()}
