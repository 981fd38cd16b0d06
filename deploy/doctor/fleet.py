"""Checks of a fleet's folder."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fewfed.common.database import check_structure, querying
from fewfed.deploy.device.folder import Uplink
from fewfed.deploy.doctor.damage import Check, failures, unparsed
from fewfed.deploy.doctor.link import link_findings
from fewfed.deploy.doctor.machine import Finding, fault
from fewfed.deploy.fleet.authority import expiry
from fewfed.deploy.fleet.devices import faults_of
from fewfed.server.fleet.folder import FleetFolder


def fleet_findings(fleet: FleetFolder) -> Iterator[Finding]:
    if damage := list(fleet_damage(fleet, everything=True)):
        yield from (fault("files", found) for found in damage)
        return
    if expiry(fleet) < datetime.now(UTC):
        yield fault("certificate", f"it expired on {expiry(fleet).date()}", "Run `fewfed fleet renew`.")
    yield from link_findings(Uplink(address=fleet.settings.address, authority=fleet.authority))
    names = set(fleet.roster().values())
    for name, report in fleet.reports().devices.items():
        for kind, problem in faults_of(report) if name in names else ():
            yield fault("version" if kind == "version" else "device", f"{name} {problem}")


def fleet_damage(fleet: FleetFolder, *, everything: bool = False) -> Iterator[str]:
    """Of what it cannot be up without or, with `everything`, also of the status and the published model."""
    certificate, key = x509.load_pem_x509_certificate, partial(load_pem_private_key, password=None)
    yield from unparsed(fleet.authority, certificate, "Copy it back from a device's folder or a backup.")
    yield from unparsed(fleet.certificate, certificate, "Run `fewfed fleet renew`.")
    yield from unparsed(fleet.path / "server.key", key, "Delete it, and run `fewfed fleet renew`.")
    checks: list[Check] = [lambda: fleet.settings, fleet.enrolled, fleet.history]
    checks.append(partial(_verify_state, fleet.database))
    if everything:
        yield from unparsed(fleet.path / "ca.key", key, "Restore it from a backup, or make a new fleet.")
        checks += [fleet.reports, fleet.pods, fleet.runs, fleet.statistics]
        checks.append(lambda: (published := fleet.published()) and fleet.bundle(published.id))
    yield from dict.fromkeys(failures(checks))


def _verify_state(path: Path) -> None:
    """The SuperLink's. An empty one is sound, since every device is registered again from its record."""
    if path.exists():
        remedy = "Stop the fleet and delete it. `fewfed fleet up` then registers every device again."
        with querying(path, remedy), closing(sqlite3.connect(path, timeout=60)) as database:
            check_structure(database)
