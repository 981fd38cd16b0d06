"""A leader's work in LIFE."""

import numpy as np

from fewfed.common.protocol.fedavg import Training, Update
from fewfed.common.protocol.model import Parameters

RELAYED_EXAMPLES = 256  # of one leader's, so that a turn's cost has a bound


class Distil(Training[Update]):
    """Train `student` on a `share` of the device's labels, with the request's model as the teacher."""

    verb = "lead"

    student: np.ndarray
    student_level: int
    share: float
    distillation: float
    temperature: float
    variants: int | None = None  # of each example, in a turn of the relay

    def start(self, model: Parameters) -> np.ndarray:
        return self.student
