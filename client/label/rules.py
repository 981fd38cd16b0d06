"""Each labelling rule by name: from probabilities, a count and the settings, to positions and labels."""

from collections.abc import Callable

import numpy as np

from fewfed.client.label.balanced import by_quota
from fewfed.client.label.threshold import class_thresholds, passing
from fewfed.client.label.top import most_confident
from fewfed.common.recipe.schema import Label

RULES: dict[str, Callable[[np.ndarray, int, Label], tuple[np.ndarray, np.ndarray]]] = {
    "top": lambda chances, count, _: most_confident(chances, count),
    "balanced": lambda chances, count, _: by_quota(chances, count),
    "fixed-threshold": lambda chances, _, settings: passing(chances, settings.threshold),
    "adaptive-threshold": lambda chances, *_: passing(chances, class_thresholds(chances)),
}
