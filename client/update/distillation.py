"""Learning from labels and from a teacher's logits at once."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn import functional

from fewfed.client.update.context import Labelled, TrainContext
from fewfed.client.update.plain import Plain, errors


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
