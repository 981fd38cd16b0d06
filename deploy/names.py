"""Checks on the addresses, devices and models that people name."""

import re
from pathlib import Path

from fewfed.common.boards import BOARDS
from fewfed.common.errors import InputError, suggest
from fewfed.common.files import located
from fewfed.common.recipe.schema import NETWORKS


def host_and_port(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:([a-zA-Z0-9][a-zA-Z0-9.-]*)|\[([0-9a-fA-F:]+)\]):([0-9]{1,5})", address)
    if not found or not 0 < int(found[3]) < 65536:
        raise InputError(f"{address!r} is not an address. Write HOST:PORT, as in 10.0.0.5:9092.")
    return found[1] or found[2], int(found[3])


def check_device(name: str, board: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,62}", name):
        raise InputError(f"A device cannot be called {name!r}. Use letters, digits and hyphens.")
    if board not in BOARDS:
        raise InputError(f"Unknown board {board!r}. {suggest(board, BOARDS)}")


def approved(model: str) -> str:
    """A folder by its whole path, so that a later kit finds it again; otherwise the name."""
    folder = located(model, Path.cwd())
    is_folder = model not in NETWORKS and (folder.is_dir() or model.startswith((".", "~", "/")))
    return str(folder.resolve()) if is_folder else model
