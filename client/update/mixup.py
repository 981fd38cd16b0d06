"""SemiFL's loss: cross-entropy, and Mixup of weak views with other pseudo-labelled examples."""

from collections.abc import Sequence

from torch.nn import functional

from fewfed.client.update.context import Labelled
from fewfed.client.update.plain import Plain

_CONCENTRATION = 0.75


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
