"""Stored files: written whole or not at all, and marked with a format version."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fewfed.common.errors import InputError

FORMAT = 1


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """A crash or power cut leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)  # on a full disk, it holds room that others need


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A private draft, which becomes `path` only once it is whole."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists. Name a new or empty folder.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".draft-", dir=path if path.exists() else path.parent
        ) as scratch:
            (draft := Path(scratch) / "new").mkdir()
            yield draft
            if path.exists():  # it may be a mount, or the working directory
                for entry in list(draft.iterdir()):
                    shutil.move(entry, path)
            else:
                draft.rename(path)
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Name another folder.") from None


def check_format(found: int, path: Path, newest: int = FORMAT) -> None:
    if found > newest:
        raise InputError(f"{path} has format {found}, and this fewfed reads up to {newest}. Upgrade fewfed.")


def located(path: str, folder: Path) -> Path:
    """`path` as typed, relative to `folder`. Only `~/` means home: a file's name may start with a tilde."""
    return Path(path).expanduser() if path.startswith("~/") else folder / path
