"""ODE's rule for what to store, and its baselines, each as a score. The highest scores stay."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

if TYPE_CHECKING:
    from fewfed.client.stream.scoring import SampleScores

WINDOW = 50  # arrivals that an outlier is judged against


@dataclass(frozen=True)
class Rule:
    score: Callable[["SampleScores"], np.ndarray] | None = None  # None: it needs no model
    random: bool = False  # the highest of uniform keys are a uniform sample
    outlier_quantile: float | None = None


VALUABLE = Rule(lambda scored: scored.values)
RESERVOIR = Rule(random=True)
NEWEST = Rule()  # equal scores, so the newest stay
LOSS = Rule(lambda scored: scored.losses)
GRADIENT_NORM = Rule(lambda scored: scored.norms)
FEDBALANCER = Rule(LOSS.score, outlier_quantile=0.9)
SLD = Rule(GRADIENT_NORM.score, outlier_quantile=0.5)


def outliers(scores: np.ndarray, recent: np.ndarray, quantile: float) -> np.ndarray:
    """Whether each score is above that quantile of the window that ends with it."""
    history = np.concatenate([np.full(WINDOW, np.nan), recent, scores])
    windows = sliding_window_view(history, WINDOW)[-len(scores) :]
    return (windows < scores[:, None]).sum(axis=1) > quantile * np.isfinite(windows).sum(axis=1)
