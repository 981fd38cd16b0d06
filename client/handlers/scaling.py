"""The sums that standardise numeric inputs."""

import numpy as np

from fewfed.client.context import RequestContext
from fewfed.common.data.numbers import channels_of
from fewfed.common.protocol.scaling import ChannelSums, Scale
from fewfed.common.stats.spread import exact_sums, pooled, spread_sums

_AT_ONCE = 256


def scale(request: Scale, context: RequestContext) -> ChannelSums:
    """Of a replayed stream's whole share, since none of it has arrived yet."""
    whole, channels = context.unbuffered(), channels_of(task := context.setup.task)
    total = context.live.take_spread(task) if context.live else np.zeros((3, channels.shape[0]))
    for examples in (whole.gold.examples, whole.pool.examples):
        for start in range(0, len(examples), _AT_ONCE):
            values = np.hstack([channels.values(each) for each in examples[start : start + _AT_ONCE]])
            total = pooled([total, spread_sums(values)])
    context.snapshot = whole.snapshot
    counts, sums, squares = exact_sums(total)
    return ChannelSums(counts=counts, sums=sums, squares=squares)
