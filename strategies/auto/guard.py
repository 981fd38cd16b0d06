"""The guard: weigh candidate classifiers by how well they predict gold labels that they have not fitted.

A *setting* is a candidate discriminant, a scale for it and a weight for the prior; scores are [M, A, B] over
these. The guard averages settings under their posterior instead of picking the best. The average is still
linear, it moves smoothly with the data, and it stays moderate where the labels cannot tell. Scales are
judged by likelihood, so they also calibrate the confidence.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from fewfed.common.portable.head import softmax
from fewfed.common.stats.measures import Estimate

SCALES = np.array([0.0, 0.06, 0.12, 0.2, 0.3, 0.45, 0.65, 1.0, 1.5, 2.3])
PRIOR_WEIGHTS = np.array([0.0, 0.2, 0.4, 0.7, 1.0, 1.5, 2.2])
DEFAULT_SCALE = 0.5
DEFAULT_PRIOR_WEIGHT = 0.5
UNCHECKED_SCALE = 0.2  # Without gold labels, beside a prompt at full weight.
# Cross-validated predictions share their training labels, so they say less than independent ones would.
_EVIDENCE_WEIGHT = 0.7
_QUARTERS = 4
_BLEND_EVIDENCE = 1.5  # A mean over blends never reaches a single expert, so it is sharpened.
_EVEN_ODDS_LABELS = 8  # A class. With so many, the labels alone are trusted as much as a prior.


@dataclass(frozen=True)
class Mix:
    """Weights for the candidate discriminants [M], and for the prior."""

    scales: np.ndarray
    prior_weight: float


def findings_of(estimate: Estimate | None) -> dict[str, Any]:
    """Under a summary's names."""
    return {
        "estimated_accuracy": estimate and estimate.accuracy,
        "estimated_accuracy_interval": estimate and [estimate.low, estimate.high],
    }


def posterior(log_likelihood: np.ndarray, untaught: int) -> np.ndarray:
    """The probability of each setting. The first ``untaught`` candidates had no self-training.

    Before any evidence, self-training is as likely as none, and moderate weights are likelier than extremes.
    """
    candidates, _, prior_weights = log_likelihood.shape
    family_size = np.where(np.arange(candidates) < untaught, untaught, candidates - untaught)
    log_prior = (
        -np.log(family_size)[:, None, None]
        - np.log((SCALES[:, None] + 0.05) / 0.5) ** 2
        - np.log((PRIOR_WEIGHTS[:prior_weights] + 0.1) / 0.7) ** 2
    )
    return softmax((_EVIDENCE_WEIGHT * log_likelihood + log_prior).ravel()).reshape(log_likelihood.shape)


def blends(experts: int) -> np.ndarray:
    """Every way [settings, experts] to share a weight of one among them, in quarters."""
    shares = combinations_with_replacement(range(experts), _QUARTERS)
    return np.array([np.bincount(each, minlength=experts) for each in shares]) / _QUARTERS


def blend_posterior(log_likelihood: np.ndarray | float, caution: np.ndarray, labels: float) -> np.ndarray:
    """The probability of each blend, given so many ``labels`` a class.

    ``caution`` is a blend's weight on gold labels alone, less that on priors. The more labels there are, the
    less a prior can add and the more it can spoil, so the more evidence it needs.
    """
    return softmax(_BLEND_EVIDENCE * (log_likelihood + caution * np.log(labels / _EVEN_ODDS_LABELS)))


def mean_mix(belief: np.ndarray) -> Mix:
    """The mix whose logits are the mean of all settings' logits under ``belief``."""
    prior_weight = belief.sum(axis=(0, 1)) @ PRIOR_WEIGHTS[: belief.shape[2]]
    return Mix(belief.sum(axis=2) @ SCALES, float(prior_weight))


def estimate_accuracy(belief: np.ndarray, hits: np.ndarray, labels: int) -> Estimate:
    """The mean held-out hit rate under ``belief``, with Wilson's interval.

    Weighing and scoring on the same labels flatters a little; fitting on three quarters of them does the
    opposite.
    """
    return Estimate.of(min(float((belief * hits).sum()) / labels, 1.0), labels)
