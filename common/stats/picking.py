"""Which unlabelled examples are most worth a label."""

import numpy as np

from fewfed.common.portable.head import softmax
from fewfed.common.stats.moments import unit_rows

_COMPONENTS = 128
_STEPS, _STARTS = 30, 4


def spread_out(features: np.ndarray) -> np.ndarray:
    """Unit vectors of the main components of the standardised features, with the largest damped."""
    standard = (features - features.mean(axis=0)) / np.maximum(features.std(axis=0), 1e-6)
    variances, directions = np.linalg.eigh(standard.T @ standard)
    main = np.flatnonzero(variances > 1e-6 * variances[-1])[-_COMPONENTS:]
    return unit_rows(standard @ (directions[:, main] / variances[main] ** 0.25))


def doubt(logits: np.ndarray) -> np.ndarray:
    """Each row's entropy, which is never quite 0."""
    probabilities = softmax(logits)
    return 1e-12 - (probabilities * np.log(np.maximum(probabilities, 1e-300))).sum(axis=1)


def nearest_centres(
    points: np.ndarray, weights: np.ndarray, known: np.ndarray, count: int, random: np.random.Generator
) -> list[int]:
    """The point nearest to each of `count` centres of weighted k-means, those of the largest clusters first.

    The `known` points, which have labels already, are centres that do not move.
    """
    count = min(count, len(points))
    tries = (_clustered(points, weights, known, count, random) for _ in range(_STARTS))
    distances = min(tries, key=lambda each: weights @ each.min(axis=1))
    sizes = np.bincount(distances.argmin(axis=1), minlength=len(known) + count)[len(known) :]
    chosen: list[int] = []
    for centre in len(known) + np.argsort(-sizes, kind="stable"):
        distances[chosen, centre] = np.inf
        chosen.append(int(distances[:, centre].argmin()))
    return chosen


def by_entropy(points: np.ndarray, logits: np.ndarray, count: int, random: np.random.Generator) -> list[int]:
    """The published rule: a cluster per class, equal shares of `count`, and within each by entropy."""
    count, clusters = min(count, len(points)), min(logits.shape[1], len(points))
    members = _clustered(points, np.ones(len(points)), points[:0], clusters, random).argmin(axis=1)
    sizes = np.bincount(members, minlength=clusters)
    shares = np.minimum(sizes, count // clusters)
    while shares.sum() < count:
        shares[random.choice(np.flatnonzero(shares < sizes))] += 1
    entropy, chosen = doubt(logits), []
    for cluster in np.flatnonzero(shares):
        rows = np.flatnonzero(members == cluster)
        odds = entropy[rows] / entropy[rows].sum()
        chosen += random.choice(rows, shares[cluster], replace=False, p=odds).tolist()
    return chosen


def _clustered(
    points: np.ndarray, weights: np.ndarray, fixed: np.ndarray, count: int, random: np.random.Generator
) -> np.ndarray:
    """Squared distances [points, centres] after k-means from a greedy k-means++ start. `fixed` come first."""
    centres = np.concatenate([fixed, _seeds(points, weights, fixed, count, random)])
    members = np.empty(0, int)
    for _ in range(_STEPS):
        distances = _distances(points, centres)
        if np.array_equal(members, members := distances.argmin(axis=1)):
            break
        for centre in np.unique(members[members >= len(fixed)]):
            own = members == centre
            centres[centre] = np.average(points[own], axis=0, weights=weights[own])
    return distances


def _seeds(
    points: np.ndarray, weights: np.ndarray, fixed: np.ndarray, count: int, random: np.random.Generator
) -> np.ndarray:
    nearest = _distances(points, fixed).min(axis=1, initial=4.0)  # unit vectors are no further apart
    seeds = []
    for _ in range(count):
        odds = weights * (nearest + 1e-12)
        candidates = random.choice(len(points), 2 + int(np.log(count)), p=odds / odds.sum())
        outcomes = np.minimum(nearest[:, None], _distances(points, points[candidates]))
        best = (weights @ outcomes).argmin()
        nearest = outcomes[:, best]
        seeds.append(candidates[best])
    return points[seeds]


def _distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return np.maximum((points**2).sum(axis=1)[:, None] - 2 * points @ centres.T + (centres**2).sum(axis=1), 0)
