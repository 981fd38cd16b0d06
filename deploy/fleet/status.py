"""`fewfed fleet status`, from what the fleet service last noted."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Literal

from fewfed.common.protocol.payload import PROTOCOL
from fewfed.deploy.fleet.authority import expiry
from fewfed.server.fleet.folder import Enrolled, FleetFolder, Report

_SAID = ("version", "protocol", "celsius", "throttling", "resting", "served", "gold", "pool", "key")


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
    reported_at: float | None
    fault: str | None  # why it did not take the published model
    faults: list[str]


@dataclass(frozen=True)
class Published:
    id: str
    run: str
    at: float
    masked: bool  # whether its run was


@dataclass(frozen=True)
class FleetStatus:
    up: bool
    address: str
    version: str
    protocol: int
    certificate_expires: str
    publications: list[Published]  # the last is in force
    devices: list[DeviceStatus]


def status_of(folder: FleetFolder) -> FleetStatus:
    address, up, reports = folder.settings.address, folder.is_held("service"), folder.reports().devices
    pods = {name: number for number, pod in enumerate(folder.pods(), 1) for name in pod}
    devices = [
        _device(each, reports.get(name, Report()), up, pods.get(name))
        for name, each in folder.enrolled().items()
    ]
    expires = expiry(folder).date().isoformat()
    publications = [
        Published(each.id, each.run, each.at, each.masked) for each in folder.history().publications
    ]
    return FleetStatus(up, address, version("fewfed"), PROTOCOL, expires, publications, devices)


def _device(record: Enrolled, report: Report, up: bool, pod: int | None) -> DeviceStatus:
    said: dict[str, Any] = {key: getattr(report.said, key, None) for key in _SAID}
    return DeviceStatus(
        name=record.name,
        board=record.board,
        state="revoked" if record.revoked else "online" if up and report.online else "offline",
        seen_at=report.seen_at or None,
        **said,
        pod=pod,
        allow_clear=report.said.consent.allow_clear if report.said else None,
        epsilon_spent=report.said.epsilon_spent if report.said else None,
        epsilon=report.said.consent.epsilon if report.said else None,
        reported_at=report.asked_at or None,
        fault=report.fault,
        faults=faults_of(report),
    )


def faults_of(report: Report) -> list[str]:
    """Each can follow the device's name."""
    said = report.said
    if said and said.other_version:
        return [said.other_version]
    faults = [
        said and said.fault and f"has a fault: {said.fault}",
        report.fault and f"lacks the published model: {report.fault}",
    ]
    return [fault for fault in faults if isinstance(fault, str)]
