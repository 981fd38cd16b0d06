"""FeS's correction to a prompt, from per-class sums: centred logits, and nearness to the classes' means."""

import numpy as np

from fewfed.common.protocol.fes import CentreSums
from fewfed.common.protocol.model import NONE
from fewfed.common.protocol.payload import Arrays
from fewfed.common.stats.sketch import whitened

_PROTOTYPE_WEIGHT = 1.5  # how far they separate the classes, where the prompt's separation is 1
_WHITENED_WEIGHT = 3.0
_RIDGE = 10.0  # directions with less variance than this, in features' worth, are hardly discounted
_VARIANCE_FLOOR = 0.1  # of the mean variance
_LEAST_COUNT = 1e-4  # of a class, below which its summed features are mostly rounding


def head_of(sums: CentreSums, sketch: np.ndarray = NONE) -> Arrays:
    """The `sketch` is of the standardised scatter within classes.

    Means are taken within each class first, so a skewed sample of devices hardly moves the result.
    """
    logits, seen = sums.logits / np.maximum(sums.counts, 1e-9)[:, None], sums.counts > _LEAST_COUNT
    means, variance = class_spread(sums)
    if seen.sum() < 2:
        return {}
    centre = logits[seen].mean(axis=0)
    logits[~seen], means[~seen] = centre, means[seen].mean(axis=0)  # such a class is left to the prompt
    spread = means - means.mean(axis=0)
    weight, reach = spread / variance, _PROTOTYPE_WEIGHT
    if sketch.size:
        scale, sketch = variance**0.5, sketch / sums.counts.sum()
        weight, reach = whitened(spread / scale, sketch, _RIDGE) / scale, _WHITENED_WEIGHT
    separation = max((weight * spread).sum(axis=1).mean(), 1e-12)

    # The share of that separation which the true classes show: near 0 if the clusters are something else.
    gold = max(sums.gold_counts.sum(), 1)
    gold_spread = sums.gold_features - np.outer(sums.gold_counts, sums.gold_features.sum(axis=0) / gold)
    trust = np.clip((weight * gold_spread).sum() / gold / separation, 0, 1)

    weight *= reach * trust**2 * max(np.diag(logits - centre).mean(), 0) / separation
    midpoints = (means + means.mean(axis=0)) / 2
    return {"head_weight": weight, "head_bias": -centre - (weight * midpoints).sum(axis=1)}


def class_spread(sums: CentreSums) -> tuple[np.ndarray, np.ndarray]:
    """Each class's mean features, and each feature's variance about them."""
    counts = np.maximum(sums.counts, 1e-9)[:, None]
    means = sums.features / counts
    variance = np.maximum(sums.squares - (counts * means**2).sum(axis=0), 0) / counts.sum()
    return means, variance + _VARIANCE_FLOOR * variance.mean() + 1e-12
