"""One view of a fleet, for `fewfed fleet status`, the dashboard and the metrics. It only reads."""

import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from pydantic import Field

from fewfed.common.errors import InputError
from fewfed.common.protocol.payload import PROTOCOL
from fewfed.deploy.fleet.alerts import Alert, device_alerts, fleet_alerts
from fewfed.deploy.fleet.authority import expiry
from fewfed.deploy.fleet.devices import DeviceStatus, device_status, troubles_of
from fewfed.server.fleet.folder import (
    FleetFolder,
    Period,
    Publication,
    Report,
    RunEntry,
    RunFacts,
    Statistics,
)
from fewfed.server.fleet.runs import Progress, progress_of, runs_of
from fewfed.server.run.folder import RunFolder

Item = TypeVar("Item")


class Published(Publication):
    levels: dict[str, int] = Field({}, exclude=True)
    private: bool = Field(False, exclude=True)
    serving: int  # devices, by what they last said
    command: str | None  # that goes back to it, unless it is in force


class RunStatus(RunFacts):
    name: str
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

    def history(read: Callable[[FleetFolder], Item], blank: Item) -> Item:
        """The fleet works without it, so its damage should hide nothing else."""
        try:
            return read(folder)
        except InputError as error:
            damage[str(error)] = Alert("damaged", str(error), "")
            return blank

    pods = {name: number for number, pod in enumerate(folder.pods(), 1) for name in pod}
    enrolled = [(each, reports.devices.get(name) or Report()) for name, each in folder.enrolled().items()]
    devices = [device_status(each, report, pods.get(each.name), now, up=up) for each, report in enrolled]
    troubles = (
        (device.name, *trouble)
        for device, (_, report) in zip(devices, enrolled, strict=True)
        for trouble in troubles_of(device, report)
    )
    runs, publications = history(runs_of, list[RunEntry]()), folder.history().publications
    watched = history(FleetFolder.statistics_in_force, Statistics())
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
            *(Alert("drift", each.what, each.advice) for each in watched.alerts),
            *device_alerts(troubles if up else ()),
        ],
        blind_spots=watched.blind_spots,
        publications=[_published(folder, each, publications[-1], devices) for each in publications],
        progress=progress_of(runs[-1], reports.awaited) if runs and runs[-1].state == "running" else None,
        runs=_runs(folder, runs, {each.id for each in publications}),
        devices=devices,
        periods=watched.periods,
    )


def _published(
    folder: FleetFolder, each: Publication, in_force: Publication, devices: list[DeviceStatus]
) -> Published:
    earlier = each.id != in_force.id and folder.model(each.id).exists()
    serving = sum(device.served == each.id and device.state != "revoked" for device in devices)
    command = _publishing(folder, folder.model(each.id)) if earlier else None
    return Published(**dict(each), serving=serving, command=command)


def _runs(folder: FleetFolder, entries: list[RunEntry], published: set[str]) -> list[RunStatus]:
    runs, latest = [], {each.path: each for each in entries}
    for each in entries:
        kept = latest[each.path] is each and RunFolder(each.path).recipe.exists()
        waits = kept and each.model and each.model not in published
        name, path = each.path.name, str(each.path) if kept else None
        command = _publishing(folder, each.path) if waits else None
        runs.append(RunStatus(**each.model_dump(exclude={"path"}), name=name, path=path, command=command))
    return runs


def _publishing(folder: FleetFolder, model: Path) -> str:
    return shlex.join(["fewfed", "fleet", "publish", str(folder.path), str(model)])
