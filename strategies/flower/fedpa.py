"""FedPA as a strategy for any Flower app, and its client's half as one function."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from fewfed.common.recipe.schema import Merge, Update
from fewfed.common.stats.posterior import posterior_delta
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.fedavg import Gold
from fewfed.strategies.flower.adapter import WAIT_S, Nodes, StageStrategy

Weights = Sequence[np.ndarray]


class FedPA(StageStrategy):
    """Federated posterior averaging. Each node answers with `posterior_update`, and its `num-examples`.

    The arguments mean what the recipe's keys do: `round.devices`, `update.gold_epochs`, those of `[update]`,
    and `merge.optimiser`, `merge.rate` and `merge.momentum`.
    """

    def __init__(
        self,
        *,
        devices: int = 10,
        epochs: int = 5,
        burn_in_rounds: int = 0,
        burn_in_epochs: int = 1,
        shrinkage: float = 0.1,
        shrinkage_unit: Literal["spread", "absolute"] = "spread",
        optimiser: Literal["sgd", "adam", "adagrad"] = "sgd",
        rate: float | None = None,
        momentum: float = 0.0,
        seed: int = 0,
        min_available_nodes: int = 1,
        wait_s: float = WAIT_S,
        fraction_evaluate: float = 1.0,
    ) -> None:
        if epochs <= burn_in_epochs:
            raise ValueError(f"{epochs} epochs leave none to sample. Raise epochs above burn_in_epochs.")
        merging = {"optimiser": optimiser, "momentum": momentum} | ({"rate": rate} if rate else {})
        merge = Merge.model_validate(merging)
        update = Update(burn_in_epochs=burn_in_epochs, shrinkage=shrinkage, shrinkage_unit=shrinkage_unit)
        super().__init__(
            Gold(2**31, Averaging(devices, epochs, seed, merge, "gold", posterior_from=burn_in_rounds)),
            Nodes(min_available_nodes, wait_s, fraction_evaluate),
            update.model_dump(include={"burn_in_epochs", "shrinkage", "shrinkage_unit"}),
        )


def posterior_update(
    received: Weights, epoch: Callable[[], Iterable[Weights]], config: Mapping[str, Any]
) -> list[np.ndarray]:
    """Train, and return the arrays to reply with. `config` is the message's.

    `epoch()` goes on training from where it stopped, at a constant rate, and yields the weights after each
    step, shaped like `received`. They may be views that the next step overwrites.
    """
    start = last = _flat(received)
    sampling, samples = config.get("delta") == "posterior", []
    for number in range(config["epochs"]):
        total, steps = np.zeros_like(start), 0
        for weights in epoch():
            last = _flat(weights)
            total, steps = total + last, steps + 1
        if sampling and steps and number >= config["burn_in_epochs"]:
            samples.append(total / steps)
    if samples:
        relative = config["shrinkage_unit"] == "spread"
        last = start - posterior_delta(start, samples, config["shrinkage"], relative=relative)
    parts = np.split(last, np.cumsum([array.size for array in received])[:-1])
    return [part.reshape(like.shape).astype(like.dtype) for part, like in zip(parts, received, strict=True)]


def _flat(weights: Weights) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in weights], dtype=float)
