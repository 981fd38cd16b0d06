"""The moment head's messages. Each reply is complete in itself, so a device keeps nothing between them.

Shapes: d raw features, k projected features, C classes, G groups of folds, S = G + 1 splits. Split s < G
hides the gold labels of group s, and the last split hides none. A *row* is ``[f, z, 1]``, so a weighted sum
of rows carries the features, the prompt's logits (zeros without a prompt) and the total weight.
"""

from typing import Annotated

import numpy as np

from fewfed.common.data.examples import FOLDS, HELD_OUT_FOLDS
from fewfed.common.protocol.message import Array, Reply, Request, Rows, Scope, Sizes
from fewfed.common.protocol.model import NONE

GROUPS = FOLDS // HELD_OUT_FOLDS  # Group 0 is the validation fold.
SPLITS = GROUPS + 1


class MomentSums(Reply):
    devices: Annotated[float, Array(least=0, most=1)] = 0  # that have examples
    count: Rows = 0
    labelled: Rows = 0
    sum: Annotated[np.ndarray, Array("width", dtype=np.float64)] = NONE
    scatter: Annotated[np.ndarray, Array("packed", dtype=np.float64)] = NONE  # about zero
    z: Annotated[np.ndarray, Array("classes", dtype=np.float64)] = NONE  # the prompt's logits


class FeatureMoments(Request[MomentSums]):
    """Of the raw features. Only this first request costs a pass over the examples."""

    verb, phase, reply = "moments", "sums", MomentSums

    def sizes(self, scope: Scope) -> Sizes:
        return super().sizes(scope) | {"packed": _triangle(scope.width)}

    def possible(self, reply: MomentSums, rows: int) -> bool:
        return _counts_examples(reply.count, reply.scatter)


class ClassSums(Reply):
    count: Rows = 0
    scatter: Annotated[np.ndarray, Array("packed")] = NONE  # of f
    soft: Annotated[np.ndarray, Array(SPLITS, "classes", "row")] = NONE  # rows, by soft label
    gold: Annotated[np.ndarray, Array(GROUPS, "classes", "row")] = NONE  # rows, by gold label
    gold_scatter: Annotated[np.ndarray, Array(GROUPS, "packed")] = NONE
    # Of gold rows, each under the split that hides it. Entry (m, a, b) has the logits
    # ``scales[a] * candidate m + prompt_weights[b] * (z - offset) + log shares``.
    scored: Rows = 0
    log_likelihood: Annotated[np.ndarray, Array("settings", compared=False)] = NONE
    hits: Annotated[np.ndarray, Array("settings")] = NONE


class SumClasses(Request[ClassSums]):
    """Of the features f = (x - centre) @ projection, with held-out scores if there are `candidates`."""

    verb, reply = "sums", ClassSums

    centre: np.ndarray
    projection: np.ndarray
    unit: bool  # f is scaled to length 1
    teacher: np.ndarray  # [S, k + 1, C], which gives the soft labels
    teacher_prompt_weight: float
    candidates: np.ndarray = NONE  # [M, G, k + 1, C]
    scales: np.ndarray = NONE
    prompt_weights: np.ndarray = NONE
    prompt_offset: np.ndarray = NONE
    log_shares: np.ndarray = NONE

    def sizes(self, scope: Scope) -> Sizes:
        classes, width = len(scope.setup.task.classes), self.projection.shape[1]
        settings = len(self.candidates), len(self.scales), len(self.prompt_weights)
        return {
            "classes": classes,
            "row": width + classes + 1,
            "packed": _triangle(width),
            "settings": settings,
        }

    def possible(self, reply: ClassSums, rows: int) -> bool:
        return _counts_examples(reply.count, reply.soft)


class Teach(Request[Reply]):
    """Label the pool with this model, and note how it does on held-out labels, for `Score` to compare."""

    verb = "teach"

    pools: list[str]  # the devices that label


def _counts_examples(count: float, sums: np.ndarray) -> bool:
    return count % 1 == 0 and bool(count or not sums.any())


def _triangle(size: int) -> int:
    return size * (size + 1) // 2
