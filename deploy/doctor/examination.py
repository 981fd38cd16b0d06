"""Every check that applies to a folder: a device's, a fleet's, or none."""

import os
import sqlite3
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from fewfed.common.errors import InputError
from fewfed.deploy.board.folder import DeviceFolder, Uplink
from fewfed.deploy.doctor.finding import Finding
from fewfed.deploy.doctor.link import link_findings
from fewfed.deploy.doctor.machine import machine_findings
from fewfed.deploy.fleet.authority import expiry
from fewfed.server.fleet.folder import FleetFolder

_INSTALLED = Path("/var/lib/fewfed")


def examine(folder: Path | None) -> list[Finding]:
    folder = folder or (_INSTALLED if _INSTALLED.exists() else None)
    if folder is None:
        return list(machine_findings(Path.cwd()))
    if os.access(folder / "fleet.json", os.R_OK):
        return [*machine_findings(folder), *fleet_findings(FleetFolder(folder))]
    device = DeviceFolder(folder.resolve())
    if (uplink := device.uplink) is None:
        raise InputError(f"{folder} is neither a device's folder nor a fleet's. Give one, or none.")
    kit = device.kit
    return [
        *machine_findings(folder, board=kit.board if kit else None),
        *_data_findings(device),
        *link_findings(uplink),
    ]


def fleet_findings(fleet: FleetFolder) -> Iterator[Finding]:
    if expiry(fleet) < datetime.now(UTC):
        yield Finding(
            "certificate", f"it expired on {expiry(fleet).date()}", "fault", "Run `fewfed fleet renew`."
        )
    yield from link_findings(Uplink(address=fleet.settings.address, authority=fleet.authority))
    for name, report in fleet.reports().devices.items():
        if report.said and report.said.version != version("fewfed") and name in fleet.roster().values():
            found = f"{name} runs fewfed {report.said.version} and the server {version('fewfed')}"
            yield Finding(
                "version", found, "fault", "Write it a new kit with `fewfed fleet add`, and install that."
            )


def _data_findings(device: DeviceFolder) -> Iterator[Finding]:
    started = device.settings.exists()
    if (data := device.read_settings().data if started else device.data_path()) is None:
        return
    if not os.access(data, os.R_OK):
        remedy = (
            f"Put the rows there, where this user can read them, or set data in {device.path / 'owner.toml'}."
        )
        yield Finding(
            "data",
            f"{data} is missing or unreadable",
            "note" if data.parent == device.path else "fault",
            remedy,
        )
        return
    try:
        if started:
            with device.holdings() as holdings:
                holdings.refresh()
        yield Finding("data", str(data))
    except (InputError, OSError, sqlite3.Error) as error:
        yield Finding("data", str(data), "fault", str(error))
