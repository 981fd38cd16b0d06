"""A device's learning state, as immutable named snapshots.

A request names the snapshot to start from and the reply names the new one. The server alone records which it
accepted, so a lost reply, a repeated request and a losing trial leave no trace.
"""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fewfed.common.errors import DamagedError
from fewfed.common.files import FORMAT, check_format, write_atomically
from fewfed.common.protocol.payload import Arrays, Payload


class Snapshots:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "snapshots"

    def load(self, name: str | None, epoch: int) -> Arrays:
        """Empty if the store has changed under it, or another run has deleted it. All of it can be remade."""
        if name is not None and not name.isalnum():
            raise ValueError(f"{name!r} is not a snapshot's name")
        if name is None or not (self._folder / name).exists():
            return {}
        stored = Payload.from_bytes(self._content(self._folder / name))
        check_format(stored.fields["format"], self._folder / name)
        return stored.arrays if stored.fields.get("epoch", 0) == epoch else {}

    def save(self, arrays: Arrays, epoch: int) -> str:
        content = Payload({"format": FORMAT, "epoch": epoch}, arrays).to_bytes()
        write_atomically(self._folder / (name := _name_of(content)), content)
        return name

    def keep_only(self, names: Collection[str]) -> None:
        for path in self._folder.glob("*"):
            if path.name not in names:
                path.unlink()

    def verify(self) -> None:
        for path in self._folder.glob("[!.]*"):
            with suppress(FileNotFoundError):  # a run has moved on
                self._content(path)

    def _content(self, path: Path) -> bytes:
        if _name_of(content := path.read_bytes()) != path.name:
            raise DamagedError(
                f"{path} is damaged. Delete it, and the device makes its pseudo labels and the like afresh."
            )
        return content


def _name_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
