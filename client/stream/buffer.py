"""Which examples stay in a buffer. Every rule is a score, so a batch of arrivals is judged at once."""

import numpy as np


def survivors(
    labels: np.ndarray, scores: np.ndarray, gold: np.ndarray, capacity: int, quotas: np.ndarray | None
) -> np.ndarray:
    """Positions to keep, among examples in order of arrival: the highest scores, in each class's own queue.

    Among equals the newest stays. No gold example gives way to a pseudo-labelled one, whatever the quotas.
    """
    ranked = np.lexsort((np.arange(len(scores)), scores, gold))[::-1]
    if quotas is not None:
        places = np.empty(len(ranked), int)
        for label in np.unique(labels):
            members = labels[ranked] == label
            places[members] = np.arange(members.sum())
        within = places < quotas[labels[ranked]]
        queued, surplus = ranked[within], ranked[~within & gold[ranked]]
        pseudo = queued[~gold[queued]]
        surplus = surplus[: len(pseudo)]  # only what pseudo labels would otherwise displace
        ranked = np.concatenate([queued[gold[queued]], surplus, pseudo[: len(pseudo) - len(surplus)]])
    return np.sort(ranked[:capacity])
