"""MAML (Finn et al., ICML 2017): weights that do well on a query after a few steps on its support."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor
from torch.autograd import grad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fewfed.client.update.context import Labelled, Part, Weights, episode_of
from fewfed.client.update.plain import Plain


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
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
            with training.classifier.eval_mode():
                adapted = descended(
                    start, inner, update.inner_steps, update.inner_rate, second_order=update.second_order
                )
            outer = loss(training.whole(query), adapted)
            outer.backward()
        return outer.item() * len(examples)
