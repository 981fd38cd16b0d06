"""What a model that has not fitted a labelled row makes of it.

The model is ridge regression, whose leave-one-out predictions have a closed form.
"""

from collections.abc import Sequence

import numpy as np

from fewfed.common.portable.head import softmax
from fewfed.common.stats.moments import unit_rows

_PENALTIES = 1.0, 0.1  # on rows of length 1: one for scarce labels, and one for plentiful ones
_MISTAKES = 0.1  # the share of labels that weighing the experts takes to be random
_RESTRAINT = 0.5  # on the weights of experts whose logits have a spread of 1
_STEPS = 100
_MOST_CELLS = 200_000  # of rows by classes, on which experts are weighed


def held_out_probabilities(
    features: np.ndarray, labels: np.ndarray, classes: int, priors: Sequence[np.ndarray] = ()
) -> np.ndarray:
    """[rows, classes], each from the other rows' labels. One less its own label's is its doubt.

    Each of `priors` is [rows, classes] logits that owe nothing to these labels.
    """
    experts = [*_left_out(features, np.eye(classes)[labels]), *priors]
    logits = np.stack([each - each.mean(axis=1, keepdims=True) for each in experts])
    logits /= logits.std(axis=(1, 2), keepdims=True) + 1e-9
    some = slice(None, None, 1 + logits[0].size // _MOST_CELLS)
    return softmax(np.tensordot(_weights(logits[:, some], labels[some]), logits, axes=1))


def held_out_values(features: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The same of numbers."""
    guesses = [each[:, 0] for each in _left_out(features, values[:, None])]
    return min(guesses, key=lambda each: abs(each - values).sum())


def name_logits(features: np.ndarray, names: np.ndarray) -> np.ndarray:
    """A prior: how near each row is to each of the classes' embedded `names` [classes, width]."""
    return _scaled(features) @ unit_rows((names - names.mean(axis=0)) / _spread(features)).T


def _scaled(features: np.ndarray) -> np.ndarray:
    return unit_rows((features - features.mean(axis=0, dtype=float)) / _spread(features))


def _spread(features: np.ndarray) -> np.ndarray:
    spread = features.std(axis=0, dtype=float)
    return np.maximum(spread, 1e-6 * spread.max() + 1e-30)


def _left_out(features: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
    """For each penalty. Copies of a row with one label count once, or each would vouch for the others."""
    whole = np.hstack([(rows := _scaled(features)).round(3) + 0.0, targets])
    _, firsts, places = np.unique(whole, axis=0, return_index=True, return_inverse=True)
    rows, targets, count = rows[firsts], targets[firsts], len(firsts)
    if count < 2:
        return [targets[places.ravel()]]
    directions, sizes, _ = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
    centred, guesses = targets - targets.mean(axis=0), []
    for penalty in _PENALTIES:
        kept = directions * (sizes**2 / (sizes**2 + penalty))
        leverage = 1 / count + (kept * directions).sum(axis=1, keepdims=True)
        residuals = (centred - kept @ (directions.T @ centred)) / (1 - leverage)
        guesses.append((targets - residuals)[places.ravel()])
    return guesses


def _weights(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Of experts [experts, rows, classes], by expectation and maximisation. None is negative."""
    weights, rows = np.full(len(logits), 1 / len(logits)), np.arange(len(labels))
    for _ in range(_STEPS):
        probabilities = softmax(np.tensordot(weights, logits, axes=1))
        own = (1 - _MISTAKES) * probabilities[rows, labels]
        sound = own / (own + _MISTAKES / logits.shape[-1])
        apart = logits - (logits * probabilities).sum(axis=-1, keepdims=True)
        slope = apart[:, rows, labels] @ sound - _RESTRAINT * weights
        flat = (apart * np.sqrt(probabilities * sound[:, None])).reshape(len(logits), -1)
        curvature = flat @ flat.T + _RESTRAINT * np.eye(len(logits))
        free = (weights > 0) | (slope > 0)
        step = np.linalg.solve(curvature[free][:, free], slope[free])
        weights[free] = np.maximum(weights[free] + step.clip(-0.5, 0.5), 0)
        if abs(step).max(initial=0) < 1e-3:
            break
    return weights
