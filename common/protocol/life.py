"""The levels' messages: sums for their heads, a leader's work, and the test of tuning."""

from typing import Annotated

import numpy as np

from fewfed.common.protocol.auto import FeatureMoments, SumClasses
from fewfed.common.protocol.fedavg import Training, Update
from fewfed.common.protocol.message import Array, NotNegative, Record, Reply, Request, Scope, Sizes
from fewfed.common.protocol.model import NONE, Parameters
from fewfed.common.protocol.ode import StreamRequest

RELAYED_EXAMPLES = 256  # of one leader's, so that a turn's cost has a bound


class AtDepth(Record):
    """About the features of `depth`, though the request's model is that of the device's own level."""

    depth: int
    depths: list[int]  # that one pass through its model gives, beginning with its own
    shallower: np.ndarray = NONE  # the weights at `depth`, if that is not among them


class LevelMoments(AtDepth, FeatureMoments):
    verb = "level_moments"


class LevelSums(AtDepth, SumClasses):
    """On a device of a deeper level, the pool's soft labels are those of its own model."""

    verb, phase = "level_sums", "sums"


class Tallied(Reply):
    # ``[features, 1]`` by gold or soft label, of arrivals that no earlier reply has covered
    rows: Annotated[np.ndarray, Array("depths", "classes", "row", dtype=np.float64, compared=False)] = NONE


class Tally(StreamRequest[Tallied]):
    """Keep a uniform sample of the stream and, if the model has a head, add every arrival to its sums."""

    verb, reply = "tally", Tallied

    tallied: np.ndarray  # the depths, as in `AtDepth`

    def sizes(self, scope: Scope) -> Sizes:
        return super().sizes(scope) | {"depths": len(self.tallied), "row": scope.width + 1}


class Gains(Reply):
    """How much lower the Brier score is on held-out gold labels, by class."""

    counts: Annotated[np.ndarray, Array("classes", counts_rows=True)] = NONE
    sums: Annotated[np.ndarray, Array("classes", compared=False)] = NONE
    squares: NotNegative = 0


class Compare(Request[Gains]):
    verb, phase, reply = "compare", "score", Gains

    before: np.ndarray  # weights, under the same head


class Distil(Training[Update]):
    """Train `student` on a `share` of the device's labels, with the request's model as the teacher.

    The student's head, if it has one in closed form, is among that model's arrays.
    """

    verb = "lead"

    student: np.ndarray
    student_level: int
    share: float
    distillation: float
    temperature: float
    variants: int | None = None  # of each example, in a turn of the relay

    def start(self, model: Parameters) -> np.ndarray:
        return self.student
