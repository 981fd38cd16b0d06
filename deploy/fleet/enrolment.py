"""Making a fleet, and saying which devices belong to it."""

import re
from collections.abc import Sequence
from pathlib import Path

from fewfed.common.boards import BOARDS
from fewfed.common.data.lines import check_encoding
from fewfed.common.errors import InputError, suggest
from fewfed.common.files import new_folder
from fewfed.common.flower.commands import LOOPBACK
from fewfed.common.flower.control import Control
from fewfed.common.flower.credentials import new_node_key
from fewfed.common.protocol.payload import SERVER
from fewfed.deploy.fleet import authority
from fewfed.deploy.kit.packing import write_kit
from fewfed.deploy.names import approved, check_device, host_and_port
from fewfed.server.fleet.folder import Enrolled, FleetFolder, Settings


def create(folder: FleetFolder, address: str, listen: str | None, control_port: int | None) -> None:
    listen = listen or _listening_for(address)
    control_port = control_port or host_and_port(listen)[1] % 65535 + 1
    _require_two_ports(listen, control_port)
    with new_folder(folder.path) as path:
        path.chmod(0o700)
        authority.issue(draft := FleetFolder(path), host_and_port(address)[0])
        draft.save(Settings(address=address, listen=listen, control_port=control_port))
    folder.path.chmod(0o700)


def renew(folder: FleetFolder, address: str | None = None) -> None:
    settings = folder.settings
    if address:
        moved, follows = _listening_for(address), settings.listen == _listening_for(settings.address)
        settings.address, settings.listen = address, moved if follows else settings.listen
        _require_two_ports(settings.listen, settings.control_port)
        folder.save(settings)
    authority.issue(folder, host_and_port(settings.address)[0])


def add(
    folder: FleetFolder,
    name: str,
    board: str,
    out: Path,
    data: str | None,
    encoding: str | None,
    models: Sequence[str],
    *,
    offline: bool,
    light: bool | None = None,
    allow_clear: bool = False,
) -> bool:
    """Write a kit, and say whether it has a key. An enrolled device has its own, of which we keep no copy."""
    check_device(name, board)
    if name == SERVER:
        raise InputError(f"The name {SERVER!r} is kept for the server's own labels. Choose another.")
    if light is False and BOARDS[board].light:
        raise InputError(f"A {board} has too little memory for torch. Leave --full out.")
    if out.exists():
        raise InputError(f"{out} exists, and may hold a device's only key. Name another file.")
    if data and not data.startswith("/"):
        raise InputError(f"--data {data} is a path on the device. Write it in full, as in /srv/notes.csv.")
    check_encoding(encoding or "utf-8")
    with folder.lock("records"):
        known, key = folder.enrolled().get(name), None
        record = known or Enrolled(name=name, board=board, public_key="", revoked=True)
        if record.revoked:
            key, record.public_key = new_node_key()
        record.board, record.revoked = board, False
        record.data, record.encoding = data or record.data, encoding or record.encoding
        record.models = list(map(approved, models)) or record.models
        record.light = BOARDS[board].light or (record.light if light is None else light)
        if offline and not (record.models or record.light):
            raise InputError(
                "A device with no internet cannot fetch a model. Name yours, as in "
                "--model intfloat/e5-small-v2, or --model mlp for a built-in network."
            )
        write_kit(out, record, folder, key, offline=offline, allow_clear=allow_clear)
        folder.save(record)
    _tell_superlink(folder)
    return key is not None


def revoke(folder: FleetFolder, name: str) -> None:
    with folder.lock("records"):
        if (record := folder.enrolled().get(name)) is None:
            hint = suggest(name, folder.enrolled()) if folder.enrolled() else "It has none yet."
            raise InputError(f"{folder.path} has no device {name!r}. {hint}")
        record.former_nodes += filter(None, [record.node])
        record.node, record.revoked = None, True
        folder.save(record)
    _tell_superlink(folder)


def control_of(folder: FleetFolder) -> Control:
    return Control(folder.settings.control_port, folder.authority)


def is_pending(folder: FleetFolder) -> bool:
    """Whether the SuperLink has yet to hear of a key, or of its revocation."""
    return any(each.former_nodes or not (each.node or each.revoked) for each in folder.enrolled().values())


def reconcile(folder: FleetFolder) -> None:
    """Make the running SuperLink's keys those of the folder's records."""
    control = control_of(folder)
    with folder.lock("records"):
        nodes = control.nodes()
        for record in folder.enrolled().values():
            for node in nodes.intersection(record.former_nodes):
                control.unregister(node)
            record.former_nodes = []
            if not record.revoked and record.node not in nodes:
                record.node = control.register(record.public_key)
            folder.save(record)


def _tell_superlink(folder: FleetFolder) -> None:
    """If it is down, `fleet up` tells it on starting."""
    if folder.is_held("up") and control_of(folder).is_up and is_pending(folder):
        reconcile(folder)


def _require_two_ports(listen: str, control_port: int) -> None:
    if host_and_port(listen)[1] == control_port:
        raise InputError(
            f"Port {control_port} is the control port, so it cannot be the devices' port. Choose another."
        )


def _listening_for(address: str) -> str:
    """On every interface, unless devices dial loopback."""
    host, port = host_and_port(address)
    if re.fullmatch(r"127(\.\d+){3}|::1", host):
        return address
    return f"{LOOPBACK if host == 'localhost' else '[::]' if ':' in host else '0.0.0.0'}:{port}"
