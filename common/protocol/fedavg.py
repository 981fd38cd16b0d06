"""Local training and its update, or only a gradient."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import numpy as np

from fewfed.common.protocol.message import (
    Array,
    Envelope,
    NotNegative,
    Number,
    Reply,
    Request,
    Rows,
    Scope,
    Sizes,
)
from fewfed.common.protocol.model import NONE, Parameters

_LEAST_DOUBT = 1e-3  # so that devices which are all sure still have shares


class Update(Reply):
    """Weighted by the device itself, so that the sum of updates is an update too."""

    share: NotNegative = 0
    count: NotNegative = 0  # of examples, each by its weight
    loss: Number = 0  # count * the mean loss
    # share * (weights - those sent)
    delta: Annotated[np.ndarray, Array("weights", compared=False, bits=32)] = NONE
    statistics: Annotated[np.ndarray, Array("statistics")] = NONE  # share * two moments about the means sent

    @classmethod
    def of(
        cls,
        request: "Training",
        sent: Parameters,
        trained: Parameters,
        count: float,
        loss: float,
        **more: Any,
    ) -> Self:
        """`sent` came with the request. By `status`, a device where the model is unsure counts more."""
        if not count:
            return cls(**more)
        status = more.get("envelope", Envelope()).status
        doubt = max(_LEAST_DOUBT, 0 if status is None else 1 - status)
        share = {"count": count, "uniform": 1, "status": doubt}[request.weighting]
        if trained.statistics.size:
            shift = trained.statistics[0].astype(float) - sent.statistics[0]
            more["statistics"] = share * np.stack([shift, trained.statistics[1] + shift**2])
        delta = share * (trained.weights.astype(float) - request.start(sent))
        return cls(share=share, count=count, loss=count * loss, delta=delta, **more)

    def trained(self, request: "Training", sent: Parameters) -> Parameters:
        """The inverse of `of`. Of a sum it gives the mean, whose variances include those between devices."""
        start = request.start(sent)
        weights = start + self.delta.astype(float) / self.share
        model = Parameters(weights=weights.astype(np.result_type(start, np.float32)))
        if not self.statistics.size:
            return model
        shift, squares = self.statistics.astype(float) / self.share
        statistics = np.stack([sent.statistics[0] + shift, np.maximum(squares - shift**2, 0)])
        return model.but(statistics=statistics.astype(sent.statistics.dtype))


U = TypeVar("U", bound=Update)


class Training(Request[U]):
    """What every request to train says."""

    reply: ClassVar[type[Update]] = Update

    epochs: int
    examples: Literal["gold", "pool", "all"]  # `pool`: labelled afresh; `all`: that have labels of any kind
    hold_out: bool  # leave the validation fold out
    gold_weight: float
    progress: float  # through the stage's rounds, from 0 to 1
    delta: Literal["posterior"] | None = None  # FedPA's, in place of the last weights
    weighting: Literal["count", "uniform", "status"] = "count"
    class_shares: np.ndarray = NONE  # the fleet's, if the device is to correct for its own

    def start(self, model: Parameters) -> np.ndarray:
        """The weights to train."""
        return model.weights

    def measures(self, model: Parameters) -> bool:
        """Batch norm's statistics. After a pool, those who have gold labels do that."""
        return bool(model.statistics.size) and self.examples != "pool"

    def sizes(self, scope: Scope) -> Sizes:
        statistics = scope.model.statistics.shape if self.measures(scope.model) else 0
        return super().sizes(scope) | {"weights": self.start(scope.model).size, "statistics": statistics}

    def possible(self, reply: U, rows: int) -> bool:
        most_share = reply.count if self.weighting == "count" else 1
        least_share = _LEAST_DOUBT if self.weighting == "status" else most_share
        if not reply.count:
            return not (reply.share or reply.delta.any() or reply.statistics.any())
        return least_share <= reply.share <= most_share and reply.count <= self.most_count(rows) + 1

    def most_count(self, rows: int) -> float:
        return rows * max(1, self.gold_weight)


class Train(Training[Update]):
    verb = "train"


class GoldGradientSum(Reply):
    count: Rows = 0
    loss: NotNegative = 0
    gradient: Annotated[np.ndarray, Array("weights", compared=False, bits=32)] = NONE


class GoldGradient(Request[GoldGradientSum]):
    """Of one of so many `parts` of the gold examples, which are dealt alike for the same `shuffle`."""

    verb, phase, reply = "gradient", "train", GoldGradientSum

    hold_out: bool
    shuffle: int
    part: int
    parts: int

    def sizes(self, scope: Scope) -> Sizes:
        return {"weights": scope.model.weights.size}
