"""The mean and spread of numeric inputs."""

from typing import Annotated

import numpy as np

from fewfed.common.protocol.message import Array, Reply, Request, Scope, Sizes
from fewfed.common.protocol.model import NONE
from fewfed.common.stats.spread import BASE, DIGITS


class ChannelSums(Reply):
    """Of the values that are not missing, as `exact_sums` gives them. Sensors' ranges may differ vastly."""

    counts: Annotated[np.ndarray, Array("channels", dtype=np.float64, least=0, compared=False)] = NONE
    sums: Annotated[
        np.ndarray, Array(DIGITS, "channels", dtype=np.float64, least=-BASE, most=BASE, compared=False)
    ] = NONE
    squares: Annotated[
        np.ndarray, Array(2 * DIGITS, "channels", dtype=np.float64, least=0, most=BASE, compared=False)
    ] = NONE


class Scale(Request[ChannelSums]):
    verb, reply = "scale", ChannelSums

    def sizes(self, scope: Scope) -> Sizes:
        return {"channels": scope.model.input_scale.shape[1]}
