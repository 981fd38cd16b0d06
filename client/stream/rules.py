"""ODE's rule for what to store, and its baselines, each as a score. The highest scores stay."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fewfed.client.stream.appraisal import Appraisal

WINDOW = 50  # arrivals that an outlier is judged against


@dataclass(frozen=True)
class Rule:
    score: Callable[[Appraisal], np.ndarray] | None = None  # renewed with each model; None: it needs no model
    random: bool = False  # the highest of uniform keys are a uniform sample
    outlier_quantile: float | None = None


RULES = {
    "valuable": Rule(lambda appraisal: appraisal.values),
    "reservoir": Rule(random=True),
    "fifo": Rule(),  # equal scores, so the newest stay
    "all": Rule(),
    "loss": Rule(lambda appraisal: appraisal.losses),
    "gradient-norm": Rule(lambda appraisal: appraisal.norms),
    "fedbalancer": Rule(lambda appraisal: appraisal.losses, outlier_quantile=0.9),
    "sld": Rule(lambda appraisal: appraisal.norms, outlier_quantile=0.5),
}


def outliers(scores: np.ndarray, recent: np.ndarray, quantile: float) -> np.ndarray:
    """Whether each score is above that quantile of the window that ends with it."""
    history = np.concatenate([np.full(WINDOW, np.nan), recent, scores])
    windows = sliding_window_view(history, WINDOW)[-len(scores) :]
    return (windows < scores[:, None]).sum(axis=1) > quantile * np.isfinite(windows).sum(axis=1)
