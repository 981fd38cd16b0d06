"""The messages that belong to no run. A saved model's tensors travel with `Publish` and `Assess`."""

from typing import Annotated, Any

import numpy as np

from fewfed.common.protocol.message import Array, Layout, R, Reply, Request
from fewfed.common.protocol.model import NONE
from fewfed.common.protocol.payload import Arrays, Payload
from fewfed.common.recipe.schema import Task
from fewfed.common.stats.measures import CONFIDENCES


class Describe(Request[Reply]):
    """Answered with a `Description`. Every version of fewfed must be able to read both."""

    verb = "describe"

    run: dict[str, Any] | None = None  # a `ClientConfig`, to say whether the device can serve
    version: str | None = None
    protocol: int | None = None
    aside: bool | None = None  # asked during a run and not by it, so the meter is left for the run to read


class FleetRequest(Request[R]):
    model: dict[str, Any]  # a saved model's description
    level: int | None = None

    @property
    def trained_task(self) -> Task:
        return Task.model_validate(self.model["task"])

    def bundle(self, tensors: Arrays) -> Payload:
        return Payload({"model": self.model}, tensors)


class Publish(FleetRequest[Reply]):
    """Serve this model. Answered with a `Description`."""

    verb = "publish"


class Confusions(Reply):
    """Of the gold labels that runs may fit, and of the reserved ones."""

    fitted: Annotated[np.ndarray, Array("confusion", dtype=np.float64, compared=False)] = NONE
    reserved: Annotated[np.ndarray, Array("confusion", dtype=np.float64, compared=False)] = NONE
    sureness: Annotated[np.ndarray, Array(2, len(CONFIDENCES), least=0, compared=False)] = NONE  # of both

    @classmethod
    def layout_for(cls, task: Task) -> Layout:
        return cls.layout({"confusion": 4 if task.range else (len(task.classes) + 1,) * 2})


class Assess(FleetRequest[Confusions]):
    """Score this model on the device's labels, as `task` reads them."""

    verb, reply = "assess", Confusions

    task: Task
    reserved: float | None  # the share of gold labels that no run fits

    def possible(self, reply: Confusions, rows: int) -> bool:
        return bool(self.task.range or min(reply.fitted.min(), reply.reserved.min()) >= 0)
