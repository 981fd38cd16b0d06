"""Every check that applies to a folder: a device's, a fleet's, or none."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from fewfed.client.storage.datafile import DataFile, filed_examples
from fewfed.client.storage.local_data import LocalData, is_unused
from fewfed.client.storage.served import Served
from fewfed.common.errors import InputError
from fewfed.deploy.device.folder import DeviceFolder, Uplink
from fewfed.deploy.doctor.damage import device_damage, fleet_damage
from fewfed.deploy.doctor.finding import Finding
from fewfed.deploy.doctor.link import link_findings
from fewfed.deploy.doctor.machine import machine_findings
from fewfed.deploy.fleet.authority import expiry
from fewfed.deploy.fleet.status import faults_of
from fewfed.server.fleet.folder import FleetFolder

_INSTALLED = Path("/var/lib/fewfed")


def examine(folder: Path | None) -> list[Finding]:
    folder = folder or (_INSTALLED if _INSTALLED.exists() else None)
    if folder is None:
        return list(machine_findings(Path.cwd()))
    if os.access(folder / "fleet.json", os.R_OK):
        return [*machine_findings(folder), *fleet_findings(FleetFolder(folder))]
    device = DeviceFolder(folder.resolve())
    if not (os.access(device.settings, os.F_OK) or device.uplink):
        raise InputError(f"{folder} is neither a device's folder nor a fleet's. Give one, or none.")
    kit = uplink = None
    with suppress(InputError):  # it is among the findings
        kit, uplink = device.kit, device.uplink
    return [
        *machine_findings(folder, board=kit.board if kit else None),
        *device_findings(device),
        *(link_findings(uplink) if uplink else ()),
    ]


def fleet_findings(fleet: FleetFolder) -> Iterator[Finding]:
    if damage := list(fleet_damage(fleet, everything=True)):
        yield from (Finding("files", found, "fault") for found in damage)
        return
    if expiry(fleet) < datetime.now(UTC):
        yield Finding(
            "certificate", f"it expired on {expiry(fleet).date()}", "fault", "Run `fewfed fleet renew`."
        )
    yield from link_findings(Uplink(address=fleet.settings.address, authority=fleet.authority))
    for name, report in fleet.reports().devices.items():
        check = "version" if report.said and report.said.other_version else "device"
        for fault in faults_of(report) if name in fleet.roster().values() else ():
            yield Finding(check, f"{name} {fault}", "fault")


def device_findings(device: DeviceFolder) -> Iterator[Finding]:
    if damage := list(device_damage(device)):
        yield from (Finding("files", found, "fault") for found in damage)
    elif device.settings.exists():
        yield Finding("files", "none is damaged")
        with device.local_data() as local_data:
            yield from _held_findings(local_data, device)
    elif data := device.data_path():
        yield _data_finding(device, data, DataFile(data, "utf-8").stamps, filed=False)


def _held_findings(local_data: LocalData, device: DeviceFolder) -> Iterator[Finding]:
    if local_data.cache.path.exists() and local_data.cache.mend():
        yield Finding(
            "cache", f"{local_data.cache.path} was damaged, and what it lost will be made again", "note"
        )
    if data := local_data.settings.data:
        yield _data_finding(device, data, local_data.refresh, filed=filed_examples(local_data.store) > 0)
    if (task := Served(device.path).verified_task()) and (reason := local_data.unreadable_by(task)):
        remedy = "Publish one that was trained on these rows."
        yield Finding("model", f"the served one cannot predict: {reason}", "fault", remedy)


def _data_finding(device: DeviceFolder, data: Path, read: Callable[[], object], *, filed: bool) -> Finding:
    remedy = (
        f"Put the rows there, where this user can read them, or set data in {device.path / 'owner.toml'}."
    )
    if is_unused(data, device.path) and not filed:
        return Finding("data", f"{data} is missing, so the device has only rows that are fed", "note", remedy)
    if os.access(data, os.F_OK) and not os.access(data, os.R_OK):
        return Finding("data", f"{data} is unreadable", "fault", remedy)
    try:
        read()
    except (InputError, OSError, sqlite3.Error) as error:
        return Finding("data", str(data), "fault", str(error))
    return Finding("data", str(data))
