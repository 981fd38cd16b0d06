"""Stored files: written whole or not at all, marked with a format version, and verified when read."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from filelock import AcquireReturnProxy, BaseFileLock, Timeout

from fewfed.common.errors import DamagedError, InputError

FORMAT = 1


class Subpath:
    """A fixed path in a folder's layout, as in `logs = Subpath("logs")`. The folder has a `path`."""

    def __init__(self, relative: str) -> None:
        self._relative = relative

    def __get__(self, folder: Any, _: object = None) -> Path:
        return folder.path / self._relative


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """A crash or power cut leaves the old file or the new one, and the new one once this has returned."""
    make_folder(path.parent)
    draft = path.with_name(f".{path.name}.draft")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)  # on a full disk, it holds room that others need


def sync(path: Path) -> None:
    """Put a file's bytes, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    """With any missing parents, so that a power cut loses none of them."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A private draft, which becomes `path` only once it is whole."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists. Name a new or empty folder.")
    with writing(path, "Name another folder."):
        make_folder(path.parent)
        home = path if path.exists() else path.parent
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=home) as scratch:
            (draft := Path(scratch) / "new").mkdir()
            yield draft
            for entry in [draft, *draft.rglob("*")]:
                sync(entry)
            if path.exists():  # it may be a mount, or the working directory
                for entry in list(draft.iterdir()):
                    shutil.move(entry, path)
            else:
                draft.rename(path)
            sync(home)


@contextmanager
def writing(folder: Path, remedy: str = "Give --out another folder.") -> Iterator[None]:
    """Around the first writes to a folder that the user has named."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. {remedy}") from None


def acquired(lock: BaseFileLock, refusal: str, timeout_s: float = 2) -> AcquireReturnProxy:
    """For a `with` block. If another process holds the lock, the user is told `refusal`."""
    try:
        return lock.acquire(timeout_s)
    except Timeout:
        raise InputError(refusal) from None


@contextmanager
def reading(path: Path, remedy: str) -> Iterator[None]:
    """Around the parsing of a stored file, so that any failure names the file and gives the remedy."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise DamagedError(f"Cannot read {path}: {error.strerror or 'it is missing'}. {remedy}") from None
    except (ValueError, LookupError, TypeError, AttributeError, safetensors.SafetensorError):
        raise DamagedError(f"{path} is damaged. {remedy}") from None


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """A safetensors file whose header holds a digest of its arrays."""
    ordered = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_atomically(path, safetensors.numpy.save(ordered, {"sha256": _digest(ordered)}))


def read_arrays(path: Path, remedy: str) -> dict[str, np.ndarray]:
    """In name order. The files of format 1 have no digest, so only their structure is checked."""
    with reading(path, remedy):
        content = path.read_bytes()
        arrays = safetensors.numpy.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        if "__metadata__" in header and header["__metadata__"]["sha256"] != _digest(arrays):
            raise ValueError
    return dict(sorted(arrays.items()))


def _digest(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.reshape(-1).data)
    return digest.hexdigest()


def check_format(found: int, path: Path, newest: int = FORMAT) -> None:
    if found > newest:
        raise InputError(f"{path} has format {found}, and this fewfed reads up to {newest}. Upgrade fewfed.")


def located(path: str, folder: Path) -> Path:
    """`path` as typed, relative to `folder`. Only `~/` means home: a file's name may start with a tilde."""
    return Path(path).expanduser() if path.startswith("~/") else folder / path
