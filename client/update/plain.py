"""The plain loss, and the interface of every loss."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from fewfed.client.update.context import Labelled, TrainContext
from fewfed.common.protocol.payload import Arrays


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
