"""How each of a fleet's devices is, from what the fleet service last noted."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from fewfed.server.fleet.folder import Enrolled, Report

Trouble = Literal["offline", "never_joined", "silent", "version", "fault", "model", "resting"]
_SAID = ("version", "protocol", "celsius", "throttling", "resting", "served", "gold", "pool", "key")
_SILENT_S = 300  # a first reading of a large data file can take minutes


@dataclass(frozen=True)
class DeviceStatus:
    name: str
    board: str
    state: Literal["online", "offline", "revoked"]
    seen_at: float | None
    version: str | None
    protocol: int | None
    celsius: float | None
    throttling: list[str] | None
    resting: str | None  # why it sits out
    served: str | None  # a publication's id
    gold: int | None
    pool: int | None
    key: str | None  # for masks
    pod: int | None  # counted from 1
    allow_clear: list[str] | None
    epsilon_spent: float | None  # over all runs
    epsilon: float | None  # its owner's budget
    epsilon_left: float | None
    reported_at: float | None  # when it last said all this
    silent: bool  # whether it is online, and has long left questions unanswered
    fault: str | None  # why it did not take the published model
    faults: list[str]


def device_status(record: Enrolled, report: Report, pod: int | None, now: float, *, up: bool) -> DeviceStatus:
    said, online = report.said, up and report.online and not record.revoked
    own: dict[str, Any] = {key: getattr(said, key, None) for key in _SAID}
    budget, spent = (said.consent.epsilon, said.epsilon_spent) if said else (None, None)
    return DeviceStatus(
        name=record.name,
        board=record.board,
        state="revoked" if record.revoked else "online" if online else "offline",
        seen_at=report.seen_at or None,
        **own,
        pod=pod,
        allow_clear=said.consent.allow_clear if said else None,
        epsilon_spent=spent,
        epsilon=budget,
        epsilon_left=budget and max(0, budget - (spent or 0)),
        reported_at=report.asked_at or None,
        silent=online and now - (report.silent_since or now) > _SILENT_S,
        fault=report.fault,
        faults=[text for _, text in faults_of(report)],
    )


def faults_of(report: Report) -> Iterator[tuple[Trouble, str]]:
    """Each text can follow the device's name."""
    said = report.said
    if said and said.other_version:
        yield "version", said.other_version
        return
    for fault in filter(None, [said.fault, *said.faults] if said else ()):
        yield "fault", f"has a fault: {fault}"
    if report.fault:
        yield "model", f"lacks the published model: {report.fault}"


def troubles_of(device: DeviceStatus, report: Report) -> Iterator[tuple[Trouble, str]]:
    """What needs someone to act. What an offline device last said may no longer hold."""
    if device.state == "offline":
        yield ("offline", "is offline") if device.seen_at else ("never_joined", "has never joined")
    elif device.state == "online":
        if device.silent:
            yield "silent", "is online, and does not answer"
        yield from faults_of(report)
        if device.resting and "budget" not in device.resting:  # which is its owner's wish
            yield "resting", f"sits out, since {device.resting}"
