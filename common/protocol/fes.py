"""FeS's messages: pseudo labelling, and the sums that correct the model before it."""

from typing import Annotated, Self

import numpy as np

from fewfed.common.protocol.message import Array, Reply, Request, Scope, Sizes
from fewfed.common.protocol.model import NONE
from fewfed.common.protocol.validation import ScoreSums
from fewfed.common.stats.sketch import RANK


class PseudoLabel(Request[Reply]):
    """Replace the device's pseudo labels, so that old mistakes do not last."""

    verb = "label"

    percent: int | None = None  # of its pool, in place of the recipe's count


class CentreSums(Reply):
    """Of the pool by predicted class, and of the gold examples by true class."""

    counts: Annotated[np.ndarray, Array("classes", counts_rows=True)] = NONE
    logits: Annotated[np.ndarray, Array("classes", "classes")] = NONE
    features: Annotated[np.ndarray, Array("classes", "width")] = NONE
    squares: Annotated[np.ndarray, Array("width", least=0)] = NONE
    gold_counts: Annotated[np.ndarray, Array("classes", counts_rows=True)] = NONE
    gold_features: Annotated[np.ndarray, Array("classes", "width")] = NONE


class Centre(Request[CentreSums]):
    verb, reply = "centre", CentreSums

    pools: list[str]  # the devices whose pools count; with none, gold examples stand in for them
    hold_out: bool


class LeaveOneOut(Request[ScoreSums]):
    """Count the gold examples that a head gets right, each taken out of these sums over all of them.

    A device does that itself, so the server learns no finer sum than it had.
    """

    verb, phase, reply = "leave_out", "score", ScoreSums

    class_counts: np.ndarray
    class_logits: np.ndarray
    class_features: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, sums: CentreSums) -> Self:
        return cls(
            class_counts=sums.counts,
            class_logits=sums.logits,
            class_features=sums.features,
            squares=sums.squares,
        )

    def without(self, truth: np.ndarray, logits: np.ndarray, features: np.ndarray) -> CentreSums:
        """The sums less one example, whose class `truth` marks."""
        counts = np.maximum(self.class_counts - truth, 0)
        seen = (counts > 0.5)[:, None]  # or what rounding leaves would be a class's mean
        summed = seen * (self.class_features - np.outer(truth, features))
        return CentreSums(
            counts=counts,
            logits=seen * (self.class_logits - np.outer(truth, logits)),
            features=summed,
            squares=self.squares - features**2,
            gold_counts=counts,
            gold_features=summed,
        )

    def possible(self, reply: ScoreSums, rows: int) -> bool:
        return 0 <= reply.sum <= reply.count


class SketchSum(Reply):
    sketch: Annotated[np.ndarray, Array("width", "rank")] = NONE


class Sketch(Request[SketchSum]):
    """Of the same examples' scatter about the classes' `means`, in units of `scale`."""

    verb, reply = "sketch", SketchSum

    pools: list[str]
    hold_out: bool
    means: np.ndarray
    scale: np.ndarray

    def sizes(self, scope: Scope) -> Sizes:
        return {"width": scope.width, "rank": min(scope.width, RANK)}
