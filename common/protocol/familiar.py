"""How a model learns which rows are usual. A row's class is its label, or else the one that it is given."""

from typing import Annotated

import numpy as np

from fewfed.common.protocol.message import Array, Reply, Request
from fewfed.common.protocol.model import NONE

EDGES = np.geomspace(1e-3, 1e3, 1400)  # the upper ends of the bins of distance, which are 1% wide


class RawClassSums(Reply):
    counts: Annotated[np.ndarray, Array("classes", counts_rows=True, compared=False)] = NONE
    sums: Annotated[np.ndarray, Array("classes", "width", dtype=np.float64)] = NONE
    zeros: Annotated[np.ndarray, Array("width", least=0, compared=False)] = NONE  # rows, by feature


class SumByClass(Request[RawClassSums]):
    """Of all the encoder's features, since what is odd about a row lies outside the head's few components."""

    verb, phase, reply = "usual", "sums", RawClassSums


class Histogram(Reply):
    counts: Annotated[np.ndarray, Array(len(EDGES), counts_rows=True, compared=False)] = NONE


class CountDistances(Request[Histogram]):
    """Of each row from the model's usual rows, as if it had not been among them."""

    verb, phase, reply = "distances", "sums", Histogram

    counts: list[float]  # of the rows that were summed, by class
