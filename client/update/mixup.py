"""SemiFL's loss: cross-entropy, and Mixup of weak views with other pseudo-labelled examples."""

from collections.abc import Sequence

from torch.nn import functional

from fewfed.client.update.lesson import Labelled
from fewfed.client.update.plain import Plain

_CONCENTRATION = 0.75


class Mixup(Plain):
    applies_to_gold = False

    def backward(self, examples: Sequence[Labelled]) -> float:
        lesson = self.lesson
        share = float(lesson.random.beta(_CONCENTRATION, _CONCENTRATION))
        for part in lesson.parts(examples, "weak"):
            drawn = lesson.random.integers(len(lesson.examples), size=len(part.labels))
            other = lesson.whole([lesson.examples[at] for at in drawn], "weak")
            with lesson.precision():
                outputs = lesson.classifier.mixed(part.batch, other.batch, share)
            first, second = (
                functional.cross_entropy(lesson.headed(*outputs), each.labels, reduction="sum")
                for each in (part, other)
            )
            (second.lerp(first, share) / len(examples)).backward()
        return super().backward(examples)
