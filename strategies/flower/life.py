"""LIFE as a strategy for any Flower app."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from flwr.app import ArrayRecord

from fewfed.common.recipe.schema import Levels
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.flower.nodes import WAIT_S, Nodes
from fewfed.strategies.life import life
from fewfed.strategies.life.layers import Level


class Life(life.Life):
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
        self.nodes = Nodes(min_available_nodes, wait_s, fraction_evaluate)
        depths = sorted(models, reverse=True)
        settings = Levels(
            depths=depths, ratios=list(ratios or [1] * len(depths)), share=share, period=period, order=order
        )
        levels = [
            Level(depth, {name: math.prod(each.shape) for name, each in models[depth].items()})
            for depth in depths
        ]
        super().__init__(2**31, Averaging(devices, 1, seed, examples="gold"), settings, levels)
        self.initial_arrays = ArrayRecord(
            {f"{depth}/{name}": each for depth in depths for name, each in models[depth].items()}
        )

    @staticmethod
    def level_of(arrays: ArrayRecord, depth: int) -> ArrayRecord:
        """One level's model, from a result's arrays."""
        prefix = f"{depth}/"
        return ArrayRecord(
            {name.removeprefix(prefix): each for name, each in arrays.items() if name.startswith(prefix)}
        )
