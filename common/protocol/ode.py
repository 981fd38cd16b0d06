"""ODE's messages, to devices that have a stream."""

from typing import Annotated

import numpy as np

from fewfed.common.protocol.fedavg import Training, Update
from fewfed.common.protocol.message import Array, R, Reply, Request, Rows, Scope, Sizes
from fewfed.common.protocol.model import NONE

FEWEST_ARRIVALS = 8  # that a masked report covers, lest a pod's total be one example
Gradient = Annotated[np.ndarray, Array("gradient", compared=False)]  # it can be next to nothing


class Arrivals(Reply):
    velocities: Annotated[np.ndarray, Array("classes", dtype=np.float64, least=0)] = NONE  # per round
    gradient: Gradient = NONE  # the mean over those since the last report; zeros if there were none


class StreamUpdate(Arrivals, Update):
    pass


class GradientSum(Reply):
    count: Rows = 0
    gradient: Gradient = NONE  # count * the mean


class _Valuing(Request[R]):
    def sizes(self, scope: Scope) -> Sizes:
        last_layer = len(scope.setup.task.classes) * (scope.width + 1)
        size = last_layer if scope.setup.keep.gradient == "head" else scope.model.weights.size
        return super().sizes(scope) | {"gradient": size}


class StreamRequest(_Valuing[R]):
    """The device reports on its arrivals so far, and judges later ones by this model and these arrays."""

    clock: int  # in rounds
    direction: np.ndarray = NONE  # the global gradient
    class_weights: np.ndarray = NONE
    quotas: np.ndarray = NONE  # of this device's storage, by class
    summed: bool = False  # then it gives no velocities, and no gradient of fewer than `FEWEST_ARRIVALS`


class StreamReport(StreamRequest[Arrivals]):
    verb, reply = "listen", Arrivals


class StreamTrain(StreamRequest[StreamUpdate], Training[StreamUpdate]):
    """Report, then train on the buffer."""

    verb, reply = "rehearse", StreamUpdate

    percent: int = 100  # of its pseudo labels

    def most_count(self, rows: int) -> float:
        return 1e9  # its count is of arrivals, which are not stored


class ExactGradient(_Valuing[GradientSum]):
    """Over a sample of the device's whole share, which only an emulated one can know."""

    verb, reply = "foresee", GradientSum
