"""Find the damaged files in a device's folder or a fleet's. Each sentence names one, and the remedy."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key, load_ssh_private_key

from fewfed.client.storage.served import Served
from fewfed.client.storage.snapshots import Snapshots
from fewfed.client.storage.store import Store
from fewfed.common.database import check_structure, querying
from fewfed.common.errors import DamagedError, InputError
from fewfed.common.files import reading
from fewfed.common.models.bundle import read_description, read_tensors
from fewfed.deploy.device.folder import DeviceFolder, Uplink
from fewfed.server.fleet.folder import FleetFolder

Check = Callable[[], object]
_NEW_KIT = "Write the device a new kit with `fewfed fleet add`, and install it."


def require_sound(damage: Iterable[str]) -> None:
    if found := "\n".join(damage):
        raise DamagedError(found)


def store_damage(folder: Path) -> Iterator[str]:
    """Of a real device or an emulated one."""
    return _failures([partial(_verify_store, folder), Snapshots(folder).verify])


def credential_damage(uplink: Uplink) -> Iterator[str]:
    yield from _unparsed(uplink.authority, x509.load_pem_x509_certificates, _NEW_KIT)
    yield from _unparsed(uplink.key, partial(load_ssh_private_key, password=None), f"Revoke it. {_NEW_KIT}")


def device_damage(device: DeviceFolder) -> Iterator[str]:
    checks: list[Check] = [
        lambda: require_sound(credential_damage(uplink) if (uplink := device.uplink) else ()),
        lambda: device.owner,
        Served(device.path).verified_task,
    ]
    if (personal := device.path / "personal" / "model").is_dir() and any(personal.iterdir()):
        checks += [partial(read, personal.parent) for read in (read_description, read_tensors)]
    if device.settings.exists():
        checks.append(device.read_settings)
        yield from store_damage(device.path)
    yield from dict.fromkeys(_failures(checks))


def fleet_damage(fleet: FleetFolder, *, everything: bool = False) -> Iterator[str]:
    """Of what it cannot be up without or, with `everything`, also of the status and the published model."""
    certificate, key = x509.load_pem_x509_certificate, partial(load_pem_private_key, password=None)
    yield from _unparsed(fleet.authority, certificate, "Copy it back from a device's folder or a backup.")
    yield from _unparsed(fleet.certificate, certificate, "Run `fewfed fleet renew`.")
    yield from _unparsed(fleet.path / "server.key", key, "Delete it, and run `fewfed fleet renew`.")
    checks: list[Check] = [lambda: fleet.settings, fleet.enrolled, fleet.history]
    checks.append(partial(_verify_state, fleet.database))
    if everything:
        yield from _unparsed(fleet.path / "ca.key", key, "Restore it from a backup, or make a new fleet.")
        checks += [fleet.reports, lambda: (published := fleet.published()) and fleet.bundle(published.id)]
    yield from dict.fromkeys(_failures(checks))


def _failures(checks: Iterable[Check]) -> Iterator[str]:
    for check in checks:
        try:
            check()
        except InputError as error:
            yield str(error)


def _unparsed(path: Path | None, parse: Callable[[bytes], object], remedy: str) -> Iterator[str]:
    def check() -> None:
        if path:
            with reading(path, remedy):
                parse(path.read_bytes())

    return _failures([check])


def _verify_store(folder: Path) -> None:
    with closing(Store(folder)) as store:
        store.verify()


def _verify_state(path: Path) -> None:
    """The SuperLink's. An empty one is sound, since every device is registered again from its record."""
    if path.exists():
        remedy = "Stop the fleet and delete it. `fewfed fleet up` then registers every device again."
        with querying(path, remedy), closing(sqlite3.connect(path, timeout=60)) as database:
            check_structure(database)
