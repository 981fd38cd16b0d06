"""The sums by which a model learns which rows are usual."""

import numpy as np

from fewfed.client.context import RequestContext
from fewfed.client.handlers.auto import every_block
from fewfed.common.protocol.familiar import CountDistances, Histogram, RawClassSums, SumByClass
from fewfed.common.stats.familiar import distance_histogram, raw_class_sums


def sum_by_class(request: SumByClass, context: RequestContext) -> RawClassSums:
    classes, width = len(context.setup.task.classes), context.encoder.feature_width
    return raw_class_sums(context.model, every_block(context), classes, width)


def count_distances(request: CountDistances, context: RequestContext) -> Histogram:
    return distance_histogram(context.model, every_block(context), np.array(request.counts))
