"""One view of a fleet, for `fewfed fleet status`, the dashboard and the metrics. It only reads."""

import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from fewfed.common.errors import InputError
from fewfed.common.protocol.payload import PROTOCOL
from fewfed.deploy.fleet.alerts import Alert, device_alerts, drift_alert, fleet_alerts
from fewfed.deploy.fleet.authority import expiry
from fewfed.deploy.fleet.devices import DeviceStatus, device_status, troubles_of
from fewfed.server.fleet import statistics
from fewfed.server.fleet.folder import FleetFolder, Period, Publication, Report, RunEntry
from fewfed.server.fleet.runs import Progress, progress_of, runs_of
from fewfed.server.run.folder import RunFolder

Item = TypeVar("Item")


@dataclass(frozen=True)
class Published:
    id: str
    run: str
    at: float
    masked: bool  # whether its run was
    reason: str | None  # why it was published
    skill: float | None  # its kappa on the gold labels then
    accuracy: float | None
    estimated_accuracy: float | None
    serving: int  # devices, by what they last said
    command: str | None  # that goes back to it, unless it is in force


@dataclass(frozen=True)
class RunStatus:
    id: str
    name: str
    method: str
    state: str
    began_at: float
    ended_at: float | None
    reason: str | None  # why it failed, or why its model was or was not published
    published: bool | None  # by the run itself
    rounds: int | None
    devices_contributed: int | None
    accuracy: float | None
    estimated_accuracy: float | None
    masked: bool | None
    epsilon: float | None
    path: str | None  # None once its folder is gone, or holds another run
    command: str | None  # that publishes it, if it has never been


@dataclass(frozen=True)
class FleetStatus:
    up: bool
    at: float  # when this was read
    address: str
    version: str
    protocol: int
    certificate_expires: str
    alerts: list[Alert]
    blind_spots: list[str]  # what is not being watched
    publications: list[Published]  # the last is in force
    progress: Progress | None  # of the run under way
    runs: list[RunStatus]  # oldest first
    devices: list[DeviceStatus]
    periods: list[Period]  # of serving statistics, oldest first


def status_of(folder: FleetFolder) -> FleetStatus:
    address, up, reports = folder.settings.address, folder.is_held("service"), folder.reports()
    now, expires, damage = time.time(), expiry(folder), dict[str, Alert]()

    def history(read: Callable[[FleetFolder], list[Item]]) -> list[Item]:
        """The fleet works without it, so its damage should hide nothing else."""
        try:
            return read(folder)
        except InputError as error:
            damage[str(error)] = Alert("damaged", str(error), "")
            return []

    pods = {name: number for number, pod in enumerate(folder.pods(), 1) for name in pod}
    enrolled = [(each, reports.devices.get(name) or Report()) for name, each in folder.enrolled().items()]
    devices = [device_status(each, report, pods.get(each.name), now, up=up) for each, report in enrolled]
    troubles = (
        (device.name, *trouble)
        for device, (_, report) in zip(devices, enrolled, strict=True)
        for trouble in troubles_of(device, report)
    )
    runs, periods, publications = history(runs_of), history(statistics.periods), folder.history().publications
    drift, blind_spots = history(statistics.drift_alerts), history(statistics.blind_spots)
    return FleetStatus(
        up=up,
        at=now,
        address=address,
        version=version("fewfed"),
        protocol=PROTOCOL,
        certificate_expires=expires.date().isoformat(),
        alerts=[
            *fleet_alerts(folder, now, reports.at, expires, up=up),
            *damage.values(),
            *map(drift_alert, drift),
            *device_alerts(troubles if up else ()),
        ],
        blind_spots=blind_spots,
        publications=[_published(folder, each, publications[-1], devices) for each in publications],
        progress=progress_of(runs[-1], reports.awaited) if runs and runs[-1].state == "running" else None,
        runs=_runs(folder, runs, {each.id for each in publications}),
        devices=devices,
        periods=periods,
    )


def _published(
    folder: FleetFolder, each: Publication, in_force: Publication, devices: list[DeviceStatus]
) -> Published:
    earlier = each.id != in_force.id and folder.model(each.id).exists()
    return Published(
        **each.model_dump(exclude={"levels"}, include=set(Published.__annotations__)),
        serving=sum(device.served == each.id and device.state != "revoked" for device in devices),
        command=_publishing(folder, folder.model(each.id)) if earlier else None,
    )


def _runs(folder: FleetFolder, entries: list[RunEntry], published: set[str]) -> list[RunStatus]:
    runs, latest = [], {each.path: each for each in entries}
    for each in entries:
        kept = latest[each.path] is each and RunFolder(each.path).recipe.exists()
        waits = kept and each.model and each.model not in published
        runs.append(
            RunStatus(
                **each.model_dump(exclude={"path"}, include=set(RunStatus.__annotations__)),
                name=each.path.name,
                path=str(each.path) if kept else None,
                command=_publishing(folder, each.path) if waits else None,
            )
        )
    return runs


def _publishing(folder: FleetFolder, model: Path) -> str:
    return shlex.join(["fewfed", "fleet", "publish", str(folder.path), str(model)])
