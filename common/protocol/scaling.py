"""The mean and spread of numeric inputs."""

from functools import partial
from typing import Annotated

import numpy as np

from fewfed.common.protocol.message import Array, Reply, Request, Scope, Sizes
from fewfed.common.protocol.model import NONE
from fewfed.common.stats.spread import BASE, DIGITS

_Column = partial(Array, dtype=np.float64, compared=False, bits=0)  # sensors' ranges may differ vastly


class ChannelSums(Reply):
    """Of the values that are not missing, as `exact_sums` gives them."""

    counts: Annotated[np.ndarray, _Column("channels", least=0)] = NONE
    sums: Annotated[np.ndarray, _Column(DIGITS, "channels", least=-BASE, most=BASE)] = NONE
    squares: Annotated[np.ndarray, _Column(2 * DIGITS, "channels", least=0, most=BASE)] = NONE


class Scale(Request[ChannelSums]):
    verb, reply = "scale", ChannelSums

    logs: bool = False  # for the model's `input_logs`, which come before its `input_scale`

    def sizes(self, scope: Scope) -> Sizes:
        return {"channels": scope.model.input_scale.shape[1]}
