"""Which rows are usual for a finished model: the arrays that `common.portable.familiar` reads."""

import math
from collections.abc import Iterable

import numpy as np

from fewfed.common.portable.familiar import FALSE_ALARMS, LIMIT
from fewfed.common.protocol.auto import FeatureMoments, MomentSums
from fewfed.common.protocol.familiar import EDGES, CountDistances, RawClassSums, SumByClass
from fewfed.common.protocol.payload import Arrays
from fewfed.common.stats.moments import covariance_of, standardising
from fewfed.strategies.core.exchange import Steps, ask_sum
from fewfed.strategies.core.state import State

_FEWEST_ROWS = 3
_RIDGE = 0.3  # of the mean variance within a class. More tells near topics apart, and less tells nonsense.
_LEAST_VARIANCE = 0.01  # within a class, of a standardised feature
_HARDLY_EVER = 0.005
_MISSING_AS = 4  # standard deviations
_AXES = 32


def surveyed(
    state: State, names: Iterable[str], raw: MomentSums | None = None, about: State | None = None
) -> Steps[State]:
    """Two exchanges: class sums, then a histogram of distances. `about` has the model to ask under.

    The features' moments are asked for too, unless `raw` has those of the same rows.
    """
    about = about or state
    total = yield from ask_sum(about.but(clients=state.clients), SumByClass(), names)
    state, names, by_class = state.accepting(total.senders), list(total.senders), total.sums
    if by_class.counts.sum() < _FEWEST_ROWS:
        return state
    if raw is None or not _same_rows(raw, by_class):
        again = yield from ask_sum(about.but(clients=state.clients), FeatureMoments(), names)
        state, names, raw = state.accepting(again.senders), list(again.senders), again.sums
    if raw.count < _FEWEST_ROWS:
        return state
    usual = described(raw, by_class)
    about = about.but(clients=state.clients, model=about.model.but(**usual))
    found = yield from ask_sum(about, CountDistances(counts=by_class.counts.tolist()), names)
    if found.sums.counts.any():
        usual[LIMIT] = np.array([_limit(found.sums.counts)])
    return state.accepting(found.senders).but(model=state.model.but(**usual))


def described(raw: MomentSums, by_class: RawClassSums) -> Arrays:
    """All but the limit. `usual_axes` and `usual_shares` are what drift is measured against."""
    centre, scale, shares = raw.sum / raw.count, standardising(raw), by_class.counts / by_class.counts.sum()
    means = by_class.sums[shares > 0] / by_class.counts[shares > 0, None]
    apart = (means - shares[shares > 0] @ means) * scale
    total = covariance_of(raw) * scale * scale[:, None]
    sizes, directions = np.linalg.eigh(total - apart.T * shares[shares > 0] @ apart)
    variance = max(sizes.clip(0).sum() / max(np.count_nonzero(scale), 1), _LEAST_VARIANCE)
    spreads = np.sqrt((sizes.clip(0) + _RIDGE * variance) * len(centre))
    whitening = np.ascontiguousarray(scale[:, None] * directions / spreads, np.float32)
    present = by_class.zeros < _HARDLY_EVER * by_class.counts.sum()
    return {
        "usual_centre": centre,
        "usual_whitening": whitening,
        "usual_means": (means - centre) @ whitening,
        "usual_charges": present * (scale > 0) * _MISSING_AS**2 / (_RIDGE * len(centre)),
        "usual_axes": np.ascontiguousarray(scale[:, None] * _whitened_axes(total), np.float32),
        "usual_shares": shares,
    }


def _whitened_axes(covariance: np.ndarray) -> np.ndarray:
    sizes, directions = (each[..., ::-1][..., :_AXES] for each in np.linalg.eigh(covariance))
    kept = sizes > 1e-6 * sizes[0]
    return directions[:, kept] / np.sqrt(sizes[kept])


def _limit(counts: np.ndarray) -> float:
    """A new row is as likely to take any rank among the old ones, so the rank counts it too."""
    rows = round(counts.sum())
    rank = min(rows, math.ceil((rows + 1) * (1 - FALSE_ALARMS)))
    return EDGES[np.searchsorted(counts.cumsum(), rank - 0.5)]


def _same_rows(raw: MomentSums, by_class: RawClassSums) -> bool:
    counted = round(raw.count) == round(by_class.counts.sum())
    return counted and np.allclose(raw.sum, by_class.sums.sum(axis=0), rtol=1e-6, atol=1e-3)
