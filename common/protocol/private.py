"""The one message that a device answers under differential privacy."""

from typing import Annotated

import numpy as np
from pydantic import Field

from fewfed.common.protocol.message import Array, NotNegative, Reply, Request, Scope, Sizes
from fewfed.common.protocol.model import NONE

# Each example adds p ⊗ [f, 1], where p is not negative and neither p nor f is longer than 1. Two such terms
# have squared lengths of at most 2, and a product that is not negative. So they lie at most this far apart.
SENSITIVITY = 2


class NoisySums(Reply):
    sums: Annotated[np.ndarray, Array("groups", "row", dtype=np.float64, compared=False)] = NONE
    variance: NotNegative = 0  # of the noise in each number


class SumPrivately(Request[NoisySums]):
    """Sums of ``[f, 1]``, where f is an example's features without their part along `axis`, at unit length.

    With a teacher they are by gold label, and then, for the rest, by the softmax of ``[f, 1] @ teacher``.
    Without one there is a single sum, and no axis.
    """

    verb, phase, reply = "private", "sums", NoisySums

    rho: Annotated[float, Field(ge=1e-6, le=1e6)]  # the most that it may cost
    axis: np.ndarray = NONE  # [width]
    teacher: np.ndarray = NONE  # [width + 1, classes]

    def sizes(self, scope: Scope) -> Sizes:
        groups = 2 * len(scope.setup.task.classes) if self.teacher.size else 1
        return {"groups": groups, "row": scope.width + 1}
