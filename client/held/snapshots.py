"""A device's learning state, as immutable named snapshots.

A request names the snapshot to start from and the reply names the new one. The server alone records which it
accepted, so a lost reply, a repeated request and a losing trial leave no trace.
"""

import hashlib
from collections.abc import Collection
from pathlib import Path

from fewfed.common.files import FORMAT, check_format, write_atomically
from fewfed.common.messages import Arrays, Packet


class Snapshots:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "snapshots"

    def load(self, name: str | None) -> Arrays:
        if name is None:
            return {}
        if not name.isalnum():
            raise ValueError(f"{name!r} is not a snapshot's name")
        stored = Packet.from_bytes((self._folder / name).read_bytes())
        check_format(stored.fields["format"], self._folder / name)
        return stored.arrays

    def save(self, arrays: Arrays) -> str:
        content = Packet({"format": FORMAT}, arrays).to_bytes()
        name = hashlib.sha256(content).hexdigest()[:16]
        write_atomically(self._folder / name, content)
        return name

    def keep_only(self, names: Collection[str]) -> None:
        for path in self._folder.glob("*"):
            if path.name not in names:
                path.unlink()
