"""LIFE as a strategy for any Flower app."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from flwr.app import Array, ArrayRecord

from fewfed.common.protocol.life import Distil
from fewfed.common.protocol.model import Parameters
from fewfed.common.recipe.schema import Levels
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.core.exchange import Query
from fewfed.strategies.flower.adapter import WAIT_S, Nodes, StageStrategy, flat, shaped
from fewfed.strategies.life import life
from fewfed.strategies.life.layers import Level
from fewfed.strategies.life.stage import Places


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
        levels = [
            Level(at, {name: math.prod(each.shape) for name, each in models[at].items()}) for at in depths
        ]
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
