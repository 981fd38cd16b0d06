"""The faults that `device up` has found, for the worker to tell the server of."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fewfed.common.files import Subpath, write_atomically


@dataclass(frozen=True)
class NotedFaults:
    """They are written for the server, so they hold no path and nothing from the data."""

    path: Path  # the device's folder
    _file = Subpath("faults.json")

    def read(self) -> list[str]:
        with suppress(OSError, ValueError):
            return json.loads(self._file.read_bytes())
        return []

    def write(self, faults: list[str]) -> None:
        with suppress(OSError):  # a device goes on serving from a disk that is full or has become read-only
            if not faults:
                self._file.unlink(missing_ok=True)
            elif faults != self.read():
                write_atomically(self._file, json.dumps(faults).encode())
