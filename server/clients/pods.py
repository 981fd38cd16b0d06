"""Pods: fixed groups of devices that mask together, and count whole or not at all."""

import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence

from pydantic import BaseModel, Field

from fewfed.common.protocol.description import Description
from fewfed.common.protocol.masks import Masking

Pod = dict[str, str]  # each member's public key, by name
Devices = Mapping[str, Description]
_REACH = 8  # neighbours each way on the ring


def new_token() -> str:
    return secrets.token_hex(16)


class Cohort(BaseModel):
    """What a run's checkpoint holds of its pods. None of it is secret."""

    run: str = Field(default_factory=new_token)  # within which a device accepts only one pod
    pods: list[Pod] = []
    masked: bool = False  # whether no device has been asked for its own numbers
    clear: list[str] = []  # that have had no pod, and so could be subtracted from any that they joined
    blamed: list[str] = []  # for the run's having stopped
    left_out: list[str] = []  # by regrouping


def intact(pod: Pod, devices: Devices, levels: Mapping[str, int]) -> bool:
    """Whether a pod of an earlier run can serve again."""
    if not all(name in devices and devices[name].key == key for name, key in pod.items()):
        return False
    return len(set(map(levels.get, pod))) == 1 and _agreed(pod, devices) and _full(pod, devices)


def dealt(pods: Sequence[Pod], devices: Devices, levels: Mapping[str, int], *, fixed: bool) -> list[Pod]:
    """With new pods, each within a level, for the devices that have none. `fixed` ones cannot grow.

    Masks hide a sum over labels only among those who hold some, so they are dealt first, and together.
    """
    pods = [dict(pod) for pod in pods]
    seated, closed = members(pods), len(pods) if fixed else 0
    keys = {name: said.key for name, said in sorted(devices.items()) if said.key and name not in seated}
    for level in dict.fromkeys(map(levels.get, keys)):
        own = {name: key for name, key in keys.items() if levels.get(name) == level}
        pinned = any(devices[name].consent.pod_mates for name in own)  # which outranks labels
        gold = {name: key for name, key in own.items() if devices[name].gold and not pinned}
        labelled = _grouped(gold, devices)
        others = _grouped({name: own[name] for name in own.keys() - members(labelled)}, devices)
        pods += labelled + others
        for name in sorted(own.keys() - members(labelled + others)):
            able = [pod for pod in pods[closed:] if levels.get(min(pod)) == level]
            _enlarge(able, name, own[name], devices)
    return pods


def members(pods: Iterable[Pod]) -> set[str]:
    return {name for pod in pods for name in pod}


def maskings_of(run: str, pods: Sequence[Pod], summands: int) -> dict[str, Masking]:
    """By name, under a fresh nonce. Neighbours lie on a shuffled ring, so up to 17 devices all are."""
    nonce, maskings = new_token(), {}
    ring = [(name, pod) for pod in pods for name in pod]
    secrets.SystemRandom().shuffle(ring)
    for at, (name, pod) in enumerate(ring):
        near = (ring[(at + step) % len(ring)] for step in range(-_REACH, _REACH + 1))
        keys = sorted({theirs[other] for other, theirs in near if theirs is not pod})
        own = [*pod.values()]
        maskings[name] = Masking(run=run, nonce=nonce, pod=own, neighbours=keys, summands=summands)
    return maskings


def _grouped(keys: Pod, devices: Devices) -> list[Pod]:
    """The owners who ask most are served first. Those left over enlarge these pods, if they can."""
    consents = {name: devices[name].consent for name in keys if devices[name].gold + devices[name].pool}
    waiting = sorted(consents, key=lambda name: (not consents[name].pod_mates, -consents[name].min_pod, name))
    pods, left = [], []
    while waiting:
        first = waiting.pop(0)
        pod = {first: keys[first]}
        for name in waiting:
            if _full(pod, devices):
                break
            if _agreed(pod | {name: keys[name]}, devices):
                pod[name] = keys[name]
        if _full(pod, devices):
            pods.append(pod)
            waiting = [name for name in waiting if name not in pod]
        else:
            left.append(first)
    for name in left:
        _enlarge(pods, name, keys[name], devices)
    return pods


def _enlarge(pods: Sequence[Pod], name: str, key: str, devices: Devices) -> None:
    able = [pod for pod in pods if _agreed(pod | {name: key}, devices) and _full([*pod, name], devices)]
    if able and name not in members(pods):
        min(able, key=len)[name] = key


def _agreed(pod: Pod, devices: Devices) -> bool:
    return all(devices[name].consent.accepts(pod[mate]) for name in pod for mate in pod if mate != name)


def _full(pod: Collection[str], devices: Devices) -> bool:
    """A device with no examples adds zeros, which hide nobody."""
    holders = sum(bool(devices[name].gold + devices[name].pool) for name in pod)
    return all(holders >= devices[name].consent.min_pod for name in pod)
