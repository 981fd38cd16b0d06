"""(FL)²'s aggregation as a strategy for any Flower app."""

from fewfed.common.recipe.schema import Merge
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.fedavg import Gold
from fewfed.strategies.flower.adapter import WAIT_S, Nodes, StageStrategy


class StatusAware(StageStrategy):
    """Learning-status-aware aggregation: a node on whose data the model is unsure counts more.

    Each node adds the metric `status` to its reply: the received model's mean confidence on its examples,
    from 0 to 1. Its share is one less that. `momentum` is the server's.
    """

    def __init__(
        self,
        *,
        devices: int = 10,
        epochs: int = 1,
        momentum: float = 0.5,
        seed: int = 0,
        min_available_nodes: int = 1,
        wait_s: float = WAIT_S,
        fraction_evaluate: float = 1.0,
    ) -> None:
        averaging = Averaging(devices, epochs, seed, Merge(weights="status", momentum=momentum), "gold")
        super().__init__(Gold(2**31, averaging), Nodes(min_available_nodes, wait_s, fraction_evaluate))
