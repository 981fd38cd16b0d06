"""(FL)²'s sharpness-aware consistency: sure predictions should survive the worst nearby weights."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fewfed.client.update.context import Labelled, Weights
from fewfed.client.update.plain import Plain

_FLOOR = 0.01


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
