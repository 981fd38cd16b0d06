"""The sums that standardise numeric inputs."""

import numpy as np

from fewfed.client.context import RequestContext
from fewfed.common.protocol.scaling import ChannelSums, Scale
from fewfed.common.stats.spread import exact_sums, pooled, spread_sums

_AT_ONCE = 256


def scale(request: Scale, context: RequestContext) -> ChannelSums:
    """Of a replayed stream's whole share, since none of it has arrived yet."""
    whole, channels = context.unbuffered(), context.encoder.loaded()["input_scale"].shape[1]
    total = context.live.take_spread(context.setup.task) if context.live else np.zeros((3, channels))
    for examples in (whole.gold.examples, whole.pool.examples):
        for start in range(0, len(examples), _AT_ONCE):
            values = context.encoder.unscaled(examples[start : start + _AT_ONCE], logs=request.logs)
            total = pooled([total, spread_sums(values)])
    context.snapshot = whole.snapshot
    counts, sums, squares = exact_sums(total)
    return ChannelSums(counts=counts, sums=sums, squares=squares)
