"""ODE's storage plan: which classes each device stores, and how many of each."""

import numpy as np


def quotas_of(velocities: np.ndarray, capacity: int, holders: int, most_classes: int) -> np.ndarray:
    """[devices, classes], from arrivals per round of the same shape.

    Rarest first, each class goes to the `holders` devices that see it fastest. Devices with room for more
    classes then take their own fastest. A device's capacity is split evenly, with the rest to its fastest.
    """
    room, seen = min(most_classes, capacity), velocities > 0
    assigned = np.zeros_like(seen)
    for label in np.argsort(seen.sum(axis=0), kind="stable"):
        fastest = np.argsort(-velocities[:, label], kind="stable")
        able = fastest[seen[fastest, label] & (assigned[fastest].sum(axis=1) < room)]
        assigned[able[:holders], label] = True
    quotas = np.zeros(velocities.shape, np.int64)
    for device, own in enumerate(np.argsort(-velocities, axis=1, kind="stable")):
        spare = own[seen[device, own] & ~assigned[device, own]]
        assigned[device, spare[: room - assigned[device].sum()]] = True
        if len(labels := own[assigned[device, own]]):
            each, rest = divmod(capacity, len(labels))
            quotas[device, labels] = each + (np.arange(len(labels)) < rest)
    return quotas


def class_weights_of(velocities: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """The paper's gamma: a class's share of arrivals over its share of storage; 0 if nobody stores it."""
    arriving, stored = velocities.sum(axis=0) * quotas.sum(), quotas.sum(axis=0) * velocities.sum()
    return np.divide(arriving, stored, out=np.zeros(len(stored)), where=stored > 0)
