"""Stored files: written whole or not at all, and marked with a format version."""

import os
from pathlib import Path

from fewfed.common.errors import InputError

FORMAT = 1


def write_atomically(path: Path, content: bytes) -> None:
    """A crash or power cut leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def check_format(found: int, path: Path) -> None:
    if found > FORMAT:
        raise InputError(f"{path} has format {found}, and this fewfed reads up to {FORMAT}. Upgrade fewfed.")


def located(path: str, folder: Path) -> Path:
    """`path` as typed, relative to `folder`. Only `~/` means home: a file's name may start with a tilde."""
    return Path(path).expanduser() if path.startswith("~/") else folder / path
