"""FedPA, learning-status-aware aggregation and LIFE as strategies for any Flower app."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from flwr.app import Array, ArrayRecord

from fewfed.common.protocol.life import Distil
from fewfed.common.protocol.model import Parameters
from fewfed.common.recipe.schema import Levels, Merge, Update
from fewfed.common.stats.posterior import posterior_delta
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.core.exchange import Query
from fewfed.strategies.fedavg import Gold
from fewfed.strategies.flower.adapter import WAIT_S, Nodes, StageStrategy, flat, shaped
from fewfed.strategies.life import life
from fewfed.strategies.life.layers import Level
from fewfed.strategies.life.stage import Places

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


class Life(StageStrategy):
    """Leader-driven aggregation of `models`, given by depth. Start it from its `initial_arrays`.

    Tensors of one name are shared between levels if the name has a layer's number between dots, counted from
    0, or the word `embeddings`. A round of LIFE takes a Flower round for training and one for each pair of
    levels.

    A node's config has its `level` and a `verb`. For `train` it trains "arrays". For `lead` it trains
    "student", of `student_level`, on a `share` of its examples with "arrays" as the teacher. It replies with
    what it trained, and `num-examples`. The other arguments mean what the keys of a recipe's `[levels]` do.
    """

    def __init__(
        self,
        models: Mapping[int, ArrayRecord],
        *,
        ratios: Sequence[int] = (),
        devices: int = 6,
        share: float = 0.3,
        period: int = 3,
        order: Literal["down", "up"] = "down",
        seed: int = 0,
        min_available_nodes: int = 1,
        wait_s: float = WAIT_S,
        fraction_evaluate: float = 1.0,
    ) -> None:
        depths = sorted(models, reverse=True)
        ratios = list(ratios or [1] * len(depths))
        settings = Levels(depths=depths, ratios=ratios, share=share, period=period, order=order)
        sizes = {at: {name: math.prod(each.shape) for name, each in models[at].items()} for at in depths}
        levels = [Level(at, sizes[at]) for at in depths]
        self._life = life.Life(2**31, Averaging(devices, 1, seed, examples="gold"), settings, levels)
        self._names = {level.depth: list(level.sizes) for level in levels}
        super().__init__(self._life, Nodes(min_available_nodes, wait_s, fraction_evaluate))
        self.initial_arrays = _joined({depth: models[depth] for depth in depths})

    @staticmethod
    def level_of(arrays: ArrayRecord, depth: int) -> ArrayRecord:
        """One level's model, from a result's arrays."""
        prefix = f"{depth}/"
        own = {name.removeprefix(prefix): each for name, each in arrays.items() if name.startswith(prefix)}
        return ArrayRecord(own)

    def _layout_of(self, depth: int | None) -> dict[str, Array]:
        return {name: self._layout[f"{depth}/{name}"] for name in self._names[depth or 0]}

    def _model_in(self, arrays: ArrayRecord) -> Parameters:
        return self._life.parameters({depth: flat(self._layout_of(depth)) for depth in self._names})

    def _arrays_of(self, model: Parameters) -> ArrayRecord:
        models = self._life.models(model)
        return _joined({depth: shaped(own, self._layout_of(depth)) for depth, own in models.items()})

    def _to_evaluate(self, arrays: ArrayRecord, name: str) -> tuple[ArrayRecord, dict[str, int]]:
        depth = self._state.recall(Places).depths[name]
        return self.level_of(arrays, depth), {"level": depth}

    def _content(self, query: Query) -> tuple[dict[str, ArrayRecord], dict[str, int]]:
        records = {"arrays": shaped(query.model.weights, self._layout_of(query.ref.depth))}
        if isinstance(query.request, Distil):
            records["student"] = shaped(query.request.student, self._to_train(query))
        return records, {"level": query.ref.depth or 0}

    def _to_train(self, query: Query) -> Mapping[str, Array]:
        request = query.request
        return self._layout_of(request.student_level if isinstance(request, Distil) else query.ref.depth)


def _joined(models: Mapping[int, ArrayRecord]) -> ArrayRecord:
    return ArrayRecord({f"{depth}/{name}": each for depth in models for name, each in models[depth].items()})
