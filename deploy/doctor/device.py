"""Checks of a device's folder."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_ssh_private_key

from fewfed.client.budget import Budget
from fewfed.client.masking import Masker
from fewfed.client.storage.datafile import DataFile, filed_examples
from fewfed.client.storage.local_data import LocalData, is_unused
from fewfed.client.storage.served import Served
from fewfed.client.storage.snapshots import Snapshots
from fewfed.client.storage.store import Store
from fewfed.common.errors import InputError
from fewfed.common.models.bundle import read_description, read_tensors
from fewfed.common.protocol.consent import Consent
from fewfed.deploy.device.folder import DeviceFolder, Uplink
from fewfed.deploy.doctor.damage import Check, failures, require_sound, unparsed
from fewfed.deploy.doctor.machine import Finding, fault, note

_NEW_KIT = "Write the device a new kit with `fewfed fleet add`, and install it."


def device_findings(device: DeviceFolder) -> Iterator[Finding]:
    if damage := list(device_damage(device)):
        yield from (fault("files", found) for found in damage)
    elif device.settings.exists():
        yield Finding("files", "none is damaged")
        with device.local_data() as local_data:
            yield from _storage_findings(local_data, device)
    elif data := device.data_path():
        yield _data_finding(device, data, DataFile(data, "utf-8").stamps, filed=False)


def device_damage(device: DeviceFolder, *, store: bool = True) -> Iterator[str]:
    checks: list[Check] = [
        lambda: require_sound(credential_damage(uplink) if (uplink := device.uplink) else ()),
        lambda: device.owner,
        Served(device.path).verified_task,
        lambda: Budget(device.path, Consent()).spent,
    ]
    if (personal := device.path / "personal" / "model").is_dir() and any(personal.iterdir()):
        checks += [partial(read, personal.parent) for read in (read_description, read_tensors)]
    if (device.path / "masks.db").exists():
        checks.append(lambda: Masker(device.path, Consent()).public_key)
    if device.settings.exists():
        checks.append(device.read_settings)
        yield from store_damage(device.path) if store else ()
    yield from dict.fromkeys(failures(checks))


def store_damage(folder: Path) -> Iterator[str]:
    """Of a real device or an emulated one."""
    return failures([partial(_verify_store, folder), Snapshots(folder).verify])


def credential_damage(uplink: Uplink) -> Iterator[str]:
    yield from unparsed(uplink.authority, x509.load_pem_x509_certificates, _NEW_KIT)
    yield from unparsed(uplink.key, partial(load_ssh_private_key, password=None), f"Revoke it. {_NEW_KIT}")


def _verify_store(folder: Path) -> None:
    with closing(Store(folder)) as store:
        store.verify()


def _storage_findings(local_data: LocalData, device: DeviceFolder) -> Iterator[Finding]:
    if local_data.cache.path.exists() and local_data.cache.mend():
        yield note("cache", f"{local_data.cache.path} was damaged, and what it lost will be made again")
    if data := local_data.settings.data:
        yield _data_finding(device, data, local_data.refresh, filed=filed_examples(local_data.store) > 0)
    if (task := Served(device.path).verified_task()) and (reason := local_data.unreadable_by(task)):
        remedy = "Publish one that was trained on these rows."
        yield fault("model", f"the served one cannot predict: {reason}", remedy)


def _data_finding(device: DeviceFolder, data: Path, read: Callable[[], object], *, filed: bool) -> Finding:
    remedy = (
        f"Put the rows there, where this user can read them, or set data in {device.path / 'owner.toml'}."
    )
    if is_unused(data, device.path) and not filed:
        return note("data", f"{data} is missing, so the device has only rows that are fed", remedy)
    if os.access(data, os.F_OK) and not os.access(data, os.R_OK):
        return fault("data", f"{data} is unreadable", remedy)
    try:
        read()
    except (InputError, OSError, sqlite3.Error) as error:
        return fault("data", str(data), str(error))
    return Finding("data", str(data))
