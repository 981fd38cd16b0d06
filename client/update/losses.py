"""The losses of local training, but for those of `meta`. `Plain` is the interface of every loss.

Sharpness is (FL)²'s consistency: sure predictions should survive the worst nearby weights. Its baselines are
SemiFL's Mixup, and FedMatch and FedCon, which are reconstructed. Distillation learns from a teacher too.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fewfed.client.update.context import Labelled, TrainContext, Weights
from fewfed.common.models.features import Features
from fewfed.common.protocol.payload import Arrays

_FLOOR = 0.01  # of a weight's scale in `perturbation`
_SPARSITY = 1e-6  # the L1 penalty's weight, where the L2 penalty's is 1
_TARGET_DECAY = 0.999
_CONCENTRATION = 0.75  # of Mixup's beta distribution


def errors(logits: Tensor, labels: Tensor) -> Tensor:
    """Of each example: cross-entropy, or the squared error where labels are numbers."""
    if labels.is_floating_point():
        return (logits[:, 0] - labels).square()
    return functional.cross_entropy(logits, labels, reduction="none")


class Plain:
    applies_to_gold = True  # if not, training on gold labels alone is plain

    def __init__(self, training: TrainContext) -> None:
        self.training = training
        self.private: list[nn.Parameter] = []  # trained beside the model, and never sent

    def backward(self, examples: Sequence[Labelled]) -> float:
        """Add one batch's gradient to the trainable tensors, and return its summed loss."""
        total = 0.0
        for part in self.training.parts(examples):
            losses = errors(self.training.outputs(part.batch)[0], part.labels)
            (losses @ part.weights / len(examples)).backward()
            total += losses.sum().item()
        return total

    def local_state(self) -> Arrays:
        """What the device keeps for when it next trains."""
        return {}

    def shared(self) -> Arrays:
        """What it sends beside its weights."""
        return {}


def disagreement(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Of each example: `temperature^2 KL(teacher || student)`, or the squared gap between two numbers."""
    if student.shape[1] == 1:
        return (student - teacher).square()[:, 0]
    own, taught = ((logits / temperature).log_softmax(dim=1) for logits in (student, teacher))
    return temperature**2 * functional.kl_div(own, taught, reduction="none", log_target=True).sum(dim=1)


class Distillation(Plain):
    """An example whose weight is 0 learns from the teacher alone."""

    def __init__(self, training: TrainContext, weight: float, temperature: float) -> None:
        super().__init__(training)
        self._weight, self._temperature = weight, temperature

    def backward(self, examples: Sequence[Labelled]) -> float:
        total = 0.0
        for span in self.training.spans(examples):
            part = self.training.whole(span)
            logits = self.training.outputs(part.batch)[0]
            taught = logits.new_tensor(np.stack([each.taught for each in span if each.taught is not None]))
            gaps = disagreement(logits, taught, self._temperature)
            losses = gaps.lerp(errors(logits, part.labels), (1 - self._weight) * part.weights)
            (losses.sum() / len(examples)).backward()
            total += losses.sum().item()
        return total


@torch.no_grad()
def perturbation(weights: Weights, gradients: Weights, radius: float) -> dict[str, Tensor]:
    """Adaptive SAM: `radius * T^2 g / ||T g||`, where T is `|w| + 0.01`, or 1 for a bias."""
    scales = {name: 1.0 if name.endswith("bias") else weights[name].abs() + _FLOOR for name in gradients}
    scaled = {name: scales[name] * gradient for name, gradient in gradients.items()}
    norm = torch.stack([each.norm() for each in scaled.values()]).norm()
    return {name: radius / (norm + 1e-16) * scales[name] * each for name, each in scaled.items()}


class Sharpness(Plain):
    """The perturbed pass borrows its weights, and repeats the first pass's view and dropout."""

    applies_to_gold = False

    def backward(self, examples: Sequence[Labelled]) -> float:
        training, trainable = self.training, self.training.classifier.trainable
        if not training.update.radius or not any(example.sure for example in examples):
            return super().backward(examples)
        total, passes = 0.0, []
        ascent = {name: torch.zeros_like(tensor) for name, tensor in trainable.items()}
        for part in training.parts(examples):
            dropout_seed = training.seed_dropout()
            logits, _ = training.outputs(part.batch)
            losses = functional.cross_entropy(logits, part.labels, reduction="none")
            if part.sure.any():
                # Only its direction matters, so the sum serves as well as the mean.
                sure_loss, tensors = losses[part.sure].sum(), list(trainable.values())
                gradients = torch.autograd.grad(sure_loss, tensors, retain_graph=True, materialize_grads=True)
                torch._foreach_add_(list(ascent.values()), gradients)
                passes.append((part, dropout_seed, logits.detach().log_softmax(dim=1)))
            (losses @ part.weights / len(examples)).backward()
            total += losses.sum().item()

        shifts = perturbation(trainable, ascent, training.update.radius)
        for part, dropout_seed, expected in passes:
            training.seed_dropout(dropout_seed)
            shifted = {name: trainable[name] + shifts[name] for name in shifts}
            predicted = training.outputs(part.batch, shifted)[0].log_softmax(dim=1)
            divergence = functional.kl_div(predicted, expected, reduction="none", log_target=True)
            (divergence[part.sure].sum() / len(examples)).backward()
        return total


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
            self._target[name].lerp_(tensor.detach(), 1 - _TARGET_DECAY)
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
            first = functional.cross_entropy(training.headed(*outputs), part.labels, reduction="sum")
            second = functional.cross_entropy(training.headed(*outputs), other.labels, reduction="sum")
            (second.lerp(first, share) / len(examples)).backward()
        return super().backward(examples)
