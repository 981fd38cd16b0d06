"""Linear discriminants and class shares from class sums, for all splits at once.

Shapes are as in `common.protocol.auto`. A discriminant is [S, k + 1, C]: ``[f, 1] @ discriminant[s]`` is each
class's Gaussian log-likelihood, up to a constant. Class shares are left out, so scaling leaves them alone.
"""

import math

import numpy as np

from fewfed.common.portable.head import softmax
from fewfed.common.stats.moments import unpack

# Each pair offers one choice for plentiful labels and one for scarce ones.
GOLD_SHRINKAGES = (0.9, 0.3)
TAUGHT_SHRINKAGES = (0.6, 0.15)
_PLENTY = 512  # Of gold labels. Beyond so many, minor components can be trusted more.
_GOLD_WEIGHT = 4.0  # In a class mean, a gold example counts as this many soft-labelled ones.
_SEED_EXAMPLES = 4.0  # The prior's view of a class is worth this many gold examples.
# Soft counts carry the teacher's bias, so even a large pool is worth only so many true labels.
_SOFT_COUNT_WORTH = 100.0
_SOFT_COUNT_WORTH_PER_CLASS = 10.0
# Dirichlet concentrations per class, from very skewed to even, and their prior odds.
_CONCENTRATIONS = np.array([0.5, 2.0, 8.0, 32.0, 512.0])
_CONCENTRATION_ODDS = np.array([1.0, 1.0, 1.0, 1.0, 4.0])
_TINY = 1e-9


def by_split(by_group: np.ndarray) -> np.ndarray:
    """Turn sums per group [G, ...] into sums over what each split may see [S, ...]."""
    groups = len(by_group)
    return np.tensordot(1 - np.eye(groups + 1, groups), by_group, axes=1)


def mean_variance(scatter: np.ndarray, count: float) -> float:
    """The mean square of a projected feature, from the packed scatter of ``count`` examples."""
    return float(unpack(scatter).diagonal().mean() / count)


def gold_discriminants(
    gold: np.ndarray, gold_scatter: np.ndarray, variance: float, seeds: np.ndarray | None
) -> np.ndarray:
    """Discriminants [3, S, k + 1, C] without self-training, from gold sums by split.

    The first two use gold labels alone, one for each of `GOLD_SHRINKAGES`. The third draws each class mean
    toward that of ``seeds``, the soft class sums, which stand in for a class that has no gold label.
    ``variance`` is the mean variance of a feature over all examples.
    """
    scatter = unpack(gold_scatter)
    width = scatter.shape[-1]
    counts = gold[..., -1]
    freedom = (counts.sum(axis=1) - (counts > 0).sum(axis=1))[:, None, None]
    # One imagined example keeps the covariance sensible when no class has two labels.
    within = (_within(scatter, gold) + variance * np.eye(width)) / (freedom + 1)

    means = class_means(gold)[..., :width]
    noise = (counts > 0) / np.maximum(counts, 1)
    plain = [_discriminant(means, within, shrinkage, noise) for shrinkage in _eased(GOLD_SHRINKAGES, gold)]
    seed_means = 0.0 if seeds is None else class_means(seeds)[..., :width]
    weights = counts + _SEED_EXAMPLES
    means = (gold[..., :width] + _SEED_EXAMPLES * seed_means) / weights[..., None]
    return np.stack([*plain, _discriminant(means, within, GOLD_SHRINKAGES[0], counts / weights**2)])


def taught_discriminants(soft: np.ndarray, scatter: np.ndarray, gold: np.ndarray) -> np.ndarray:
    """One step of self-training: discriminants [2, S, k + 1, C], one for each of `TAUGHT_SHRINKAGES`.

    ``soft`` and ``scatter`` must cover the same examples. ``gold`` need not.
    """
    total = unpack(scatter)
    within = _within(total, soft) / soft[-1, :, -1].sum()
    means = class_means(soft + (_GOLD_WEIGHT - 1) * gold)[..., : len(total)]
    noise = np.zeros(means.shape[:2])
    return np.stack([_discriminant(means, within, each, noise) for each in _eased(TAUGHT_SHRINKAGES, gold)])


def prior_offset(soft: np.ndarray, gold: np.ndarray) -> np.ndarray:
    """The prior's own bias [S, C]: the mean of z if all classes were equally common.

    The plain mean of z would also take away the real lead of a common class.
    """
    classes = soft.shape[1]
    return class_means(soft + (_GOLD_WEIGHT - 1) * gold)[..., -classes - 1 : -1].mean(axis=1)


def tempered_counts(soft: np.ndarray, gold: np.ndarray) -> np.ndarray:
    """Soft class counts [S, C], scaled down to the number of true labels that they are worth.

    Shares come from these, not from gold counts, because people often label equally many of each class.
    """
    counts = soft[..., -1]
    total = counts.sum(axis=1, keepdims=True)
    worth = max(_SOFT_COUNT_WORTH, _SOFT_COUNT_WORTH_PER_CLASS * counts.shape[1], gold[-1, :, -1].sum())
    return counts * np.minimum(worth / total, 1)


def log_shares(counts: np.ndarray) -> np.ndarray:
    """Log class shares [S, C] from counts [S, C]: a posterior mean under a mixture of Dirichlet priors.

    Counts that chance explains give nearly even shares, and clearly uneven ones are taken as they are. Raw
    counts are noisy enough to silence a class when the features are weak.
    """
    classes = counts.shape[1]
    log_gamma = np.vectorize(math.lgamma)
    prior = _CONCENTRATIONS[:, None]
    seen = counts[:, None] + prior
    evidence = (log_gamma(seen) - log_gamma(prior)).sum(axis=-1)
    evidence += log_gamma(classes * _CONCENTRATIONS) - log_gamma(seen.sum(axis=-1))
    belief = softmax(evidence + np.log(_CONCENTRATION_ODDS))
    return np.log(np.einsum("sp,spc->sc", belief, seen / seen.sum(axis=-1, keepdims=True)))


def class_means(class_sums: np.ndarray) -> np.ndarray:
    """Mean rows from summed ones. An empty class gets zeros, which for f is the mean of all examples."""
    return class_sums / (class_sums[..., -1:] + _TINY)


def _eased(shrinkages: tuple[float, float], gold: np.ndarray) -> tuple[float, float]:
    heavy, light = shrinkages
    return heavy, light * (_PLENTY / max(_PLENTY, gold[-1, :, -1].sum())) ** 2


def _within(scatter: np.ndarray, class_sums: np.ndarray) -> np.ndarray:
    width = scatter.shape[-1]
    return scatter - class_sums[..., :width].swapaxes(1, 2) @ class_means(class_sums)[..., :width]


def _discriminant(means: np.ndarray, within: np.ndarray, shrinkage: float, noise: np.ndarray) -> np.ndarray:
    """Shrunk LDA. Each class mean has sampling covariance ``noise`` [S, C] times ``within``."""
    width = within.shape[-1]
    level = np.maximum(np.trace(within, axis1=1, axis2=2) / width, 1e-4)[:, None, None]
    precision = np.linalg.inv((1 - shrinkage) * within + shrinkage * level * np.eye(width))
    weight = precision @ means.swapaxes(1, 2)
    # Sampling noise lengthens a mean, which would count against the classes with the fewest labels.
    excess = noise * (precision * within).sum(axis=(1, 2))[:, None]
    bias = (excess - np.einsum("skc,sck->sc", weight, means)) / 2
    return np.concatenate([weight, bias[:, None]], axis=1)
