"""`fewfed device up`: keep a worker and a SuperNode running."""

import re
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from filelock import FileLock, Timeout

from fewfed.client.settings import DeviceSettings, mismatch
from fewfed.common import flower
from fewfed.common.boards import BOARDS
from fewfed.common.errors import InputError, suggest
from fewfed.common.link import SOCKET_VARIABLE
from fewfed.common.models.source import find_model
from fewfed.common.recipe.schema import Recipe
from fewfed.common.recipe.setup import Setup
from fewfed.deploy.board.folder import DeviceFolder
from fewfed.deploy.dataset import spelt_out
from fewfed.deploy.engines.processes import ProcessGroup
from fewfed.deploy.engines.running import environment, reserve_port, wait, worker_command

_LONGEST_SOCKET_PATH = 100  # bytes; the kernel allows few more
_RESTART_S = 10  # at the soonest, after the last start


@dataclass(frozen=True)
class Uplink:
    address: str
    authority: Path | None
    key: Path | None


def settings_for(folder: DeviceFolder, recipe: Recipe, name: str, board: str) -> DeviceSettings:
    """The recipe's model is the only one that this device will load."""
    if not re.fullmatch(r"\w[\w.-]{0,62}", name):
        raise InputError(f"A device cannot be called {name!r}. Give --name letters, digits and hyphens.")
    if board not in BOARDS:
        raise InputError(f"Unknown board {board!r}. {suggest(board, BOARDS)}")
    if len(bytes(folder.socket)) > _LONGEST_SOCKET_PATH:
        raise InputError(f"The path {folder.path} is too long to hold a socket. Choose a shorter one.")
    if recipe.stream.capacity and (recipe.keep.rule == "all" or recipe.keep.gradient == "exact"):
        raise InputError("Unlimited storage and the exact gradient exist only in emulation. Remove them.")
    recipe = spelt_out(recipe)
    model = find_model(recipe.model)
    encoder = find_model(recipe.keep.encoder) if recipe.keep.encoder else None
    return DeviceSettings(
        name=name,
        folder=folder.path,
        model=model,
        encoder=encoder,
        board=board,
        threads=recipe.threads,
        cache_folder=None,
        cache_limit_bytes=recipe.cache.limit_bytes,
        progress_file=folder.path / "progress",
        own=Setup.of(recipe, model.fingerprint, encoder.fingerprint if encoder else None),
    )


def up(
    folder: DeviceFolder, settings: DeviceSettings, uplink: Uplink, say: Callable[[str], None]
) -> NoReturn:
    with ExitStack() as stack:
        _claim(folder, settings, stack)
        group = stack.enter_context(ProcessGroup(folder.logs))
        node = flower.supernode_command(uplink.address, reserve_port(stack), uplink.authority, uplink.key)
        commands = {"worker": worker_command(folder.settings, folder.socket), "supernode": node}
        variables = environment(group.scratch) | {SOCKET_VARIABLE: str(folder.socket)}
        group.start("worker", commands["worker"], variables)
        wait(folder.socket.exists, group, "the worker")
        group.start("supernode", node, variables)
        say(f"{settings.name} is up and dials {uplink.address}. Logs: {folder.logs}")
        started = dict.fromkeys(commands, time.monotonic())
        while True:
            time.sleep(0.5)
            for name, command in commands.items():
                status = group.children[name].poll()
                if status is not None and time.monotonic() > started[name] + _RESTART_S:
                    say(f"The {name} ended with status {status}, and is restarted. See {group.log(name)}.")
                    group.start(name, command, variables)
                    started[name] = time.monotonic()


def _claim(folder: DeviceFolder, settings: DeviceSettings, stack: ExitStack) -> None:
    """Lock the folder, and refuse settings that its stored examples would not fit."""
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        if not folder.settings.exists() and set(folder.path.iterdir()) - {folder.lock}:
            raise InputError(f"{folder.path} is not a device's folder. Give a new or empty one.")
        folder.path.chmod(0o700)  # whoever can reach the socket can feed the device
        stack.enter_context(FileLock(folder.lock, timeout=2))
    except Timeout:
        raise InputError(
            f"A device is already up in {folder.path}. Stop it, or give another folder."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder.path}: {error.strerror}. Give another folder.") from None
    before = folder.read_settings() if folder.settings.exists() else None
    if before and (change := _change(before, settings)):
        raise InputError(
            f"The examples in {folder.path} were stored with another {change}. "
            "Restore the recipe, or give a new folder."
        )
    identity = before.identity if before else secrets.token_hex(8)
    folder.write_settings(settings.model_copy(update={"identity": identity}))
    folder.logs.mkdir(exist_ok=True)
    folder.socket.unlink(missing_ok=True)


def _change(before: DeviceSettings, now: DeviceSettings) -> str | None:
    assert before.own and now.own
    if key := mismatch(before.own.task, now.own.task):
        return f"task: its {key} changed"
    if before.live != now.live:
        return "method: only one of the two has a stream"
    return "model" if now.live and before.model.fingerprint != now.model.fingerprint else None
