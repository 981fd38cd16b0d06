"""`fewfed device up`: keep a worker, a SuperNode and its executor running."""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

from filelock import FileLock

from fewfed.client.masking import Masker
from fewfed.client.meters.health import NotedFaults
from fewfed.client.settings import DeviceSettings
from fewfed.client.storage.local_data import mismatch
from fewfed.common.errors import DamagedError, InputError
from fewfed.common.files import acquired, writing
from fewfed.common.flower import commands as flower
from fewfed.common.flower.credentials import loopback_credentials
from fewfed.common.models.source import ensemble, find_model, weights_id
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.protocol.worker_socket import SOCKET_VARIABLE
from fewfed.common.recipe.reading import DEFAULT_MODELS
from fewfed.common.recipe.schema import Recipe
from fewfed.deploy.device.folder import DeviceFolder, Uplink
from fewfed.deploy.doctor.checkup import Checkup
from fewfed.deploy.doctor.damage import require_sound
from fewfed.deploy.doctor.device import credential_damage, store_damage
from fewfed.deploy.names import check_device
from fewfed.deploy.processes.group import ProcessGroup, Supervisor, environment, reserve_port, worker_command
from fewfed.deploy.workflows.dataset import spelt_out

_LONGEST_SOCKET_PATH = 100  # bytes; the kernel allows few more


def settings_for(
    folder: DeviceFolder,
    recipe: Recipe | None,
    name: str,
    board: str,
    data: Path | None = None,
    models: Sequence[str] = (),
) -> DeviceSettings:
    """With a recipe, the device knows its task before any run, and loads only that recipe's model."""
    check_device(name, board)
    if len(bytes(folder.socket)) > _LONGEST_SOCKET_PATH:
        raise InputError(f"The path {folder.path} is too long to hold a socket. Choose a shorter one.")
    kit, owner = folder.kit, folder.owner
    models = models or (kit.models if kit else [] if recipe else DEFAULT_MODELS)
    settings = DeviceSettings(
        name=name,
        folder=folder.path,
        board=board,
        approved=[str(folder.path / each) if each.startswith("./") else each for each in models],
        threads=owner.threads,
        progress_file=folder.path / "progress",
        data=folder.data_path(str(data) if data else None),
        encoding=owner.encoding or (kit.encoding if kit else "utf-8"),
        limits=owner.limits,
        consent=owner.consent,
    )
    if recipe is None:
        return settings
    if recipe.stream.capacity and (recipe.keep.rule == "all" or recipe.keep.gradient == "exact"):
        raise InputError("Unlimited storage and the exact gradient exist only in emulation. Remove them.")
    if recipe.stream.capacity and data:
        raise InputError(
            "A stream is fed, and has no data file. Leave --data out, and use `fewfed device feed`."
        )
    recipe = spelt_out(recipe)
    model = ensemble(find_model(name, recipe.revision) for name in recipe.models)
    encoder = find_model(recipe.keep.encoder) if recipe.keep.encoder else None
    own = {
        "model": model,
        "encoder": encoder,
        "threads": owner.threads or recipe.threads,
        "cache_limit_bytes": recipe.cache.limit_bytes,
        "own": ClientConfig.of(recipe, model.fingerprint, encoder.fingerprint if encoder else None),
        "data": None if recipe.stream.capacity else settings.data,
    }
    return settings.model_copy(update=own)


def up(
    folder: DeviceFolder, settings: DeviceSettings, uplink: Uplink, say: Callable[[str], None]
) -> NoReturn:
    with ExitStack() as stack:
        _claim(folder, settings, stack)
        require_sound(credential_damage(uplink))
        for damage in store_damage(folder.path):  # it starts all the same, so that the fleet hears of it
            say(damage)
        with suppress(DamagedError):  # the fleet hears of that too
            say(f"Its key, for other owners' pod_mates: {Masker(folder.path, settings.consent).public_key}")
        folder.write_uplink(uplink)
        group, port = stack.enter_context(ProcessGroup(folder.logs)), reserve_port(stack)
        variables = flower.SMALL_PIECES | environment(group.scratch) | {SOCKET_VARIABLE: str(folder.socket)}
        supervisor = Supervisor(group, variables, say)
        stack.callback(supervisor.stop, "supernode")
        supervisor.start("worker", worker_command(folder.settings, folder.socket))
        group.wait(folder.socket.exists, "the worker")
        credentials = loopback_credentials(folder.path / "loopback")
        node = flower.supernode_command(uplink.address, port, credentials, uplink.authority, uplink.key)
        supervisor.start("supernode", node)
        say(
            f"{settings.name} is up and dials {uplink.address}. If it does not join, "
            f"run `fewfed doctor {folder.path}`."
        )
        checkup = Checkup(folder)
        while True:
            time.sleep(0.5)
            checkup.look(group.children["worker"].poll())
            supervisor.look()


def _claim(folder: DeviceFolder, settings: DeviceSettings, stack: ExitStack) -> None:
    """Lock the folder, and refuse settings that its stored examples would not fit."""
    with writing(folder.path, "Give another folder."):
        folder.path.mkdir(parents=True, exist_ok=True)
        known = folder.settings.exists() or folder.kit or (folder.path / "examples.db").exists()
        if not known and set(folder.path.iterdir()) - {folder.lock, folder.path / "owner.toml"}:
            raise InputError(f"{folder.path} is not a device's folder. Give a new or empty one.")
        folder.path.chmod(0o700)  # whoever can reach the socket can feed the device
        busy = f"A device is already up in {folder.path}. Stop it, or give another folder."
        stack.enter_context(acquired(FileLock(folder.lock), busy))
    before = folder.read_settings() if folder.settings.exists() else None
    if before and (change := _change(before, settings)):
        raise InputError(
            f"The examples in {folder.path} were stored with another {change}. "
            "Restore the recipe, or give a new folder."
        )
    identity = before.identity if before else secrets.token_hex(8)
    folder.write_settings(settings.model_copy(update={"identity": identity}))
    if settings.own and not (before and before.own == settings.own):
        with folder.local_data() as local_data:
            local_data.adopt(settings.own.task)
    folder.logs.mkdir(exist_ok=True)
    folder.socket.unlink(missing_ok=True)
    NotedFaults(folder.path).write([])


def _change(before: DeviceSettings, now: DeviceSettings) -> str | None:
    if before.own and now.own and (key := mismatch(before.own.task, now.own.task)):
        return f"task: it had other {key}"
    if before.live != now.live:
        return "method: only one of the two has a stream"
    if now.live and before.own and now.own:
        return "model" if weights_id(before.own.fingerprint) != weights_id(now.own.fingerprint) else None
    return None
