"""FeS's messages: pseudo labelling, and the sums that correct the model before it."""

from typing import Annotated

import numpy as np

from fewfed.common.protocol.message import Array, Reply, Request, Scope, Sizes
from fewfed.common.protocol.model import NONE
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
