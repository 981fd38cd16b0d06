"""Every check that applies to a folder: a device's, a fleet's, or none."""

import os
from contextlib import suppress
from pathlib import Path

from fewfed.common.errors import InputError
from fewfed.deploy.device.folder import DeviceFolder
from fewfed.deploy.doctor.device import device_findings
from fewfed.deploy.doctor.link import link_findings
from fewfed.deploy.doctor.machine import Finding, machine_findings


def examine(folder: Path | None) -> list[Finding]:
    installed = Path(os.environ.get("FEWFED_DEVICE", "/var/lib/fewfed"))  # a kit's command sets it
    folder = folder or (installed if installed.exists() else None)
    if folder is None:
        return list(machine_findings(Path.cwd()))
    if os.access(folder / "fleet.json", os.R_OK):
        from fewfed.deploy.doctor.fleet import fleet_findings  # which a device should not load
        from fewfed.server.fleet.folder import FleetFolder

        return [*machine_findings(folder), *fleet_findings(FleetFolder(folder))]
    device = DeviceFolder(folder.resolve())
    if not (os.access(device.settings, os.F_OK) or device.uplink):
        raise InputError(f"{folder} is neither a device's folder nor a fleet's. Give one, or none.")
    kit = uplink = None
    with suppress(InputError):  # it is among the findings
        kit, uplink = device.kit, device.uplink
    machine = machine_findings(folder, board=kit.board if kit else None)
    return [*machine, *device_findings(device), *(link_findings(uplink) if uplink else ())]
