"""Whom a run on real devices is waiting for, as a file that the fleet's status reads."""

import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError


class Waiting(BaseModel):
    names: list[str] = []
    since: float = 0

    @classmethod
    def read(cls, path: Path) -> "Waiting":
        with suppress(OSError, ValidationError):  # it is gone, or is being written
            return cls.model_validate_json(path.read_bytes())
        return cls()


class WaitingFile:
    def __init__(self, path: Path, roster: Mapping[int, str]) -> None:
        self._path, self._roster, self._last = path, roster, Waiting()

    def note(self, nodes: Collection[int]) -> None:
        """A wait goes on, with its first time, for as long as some of the same devices are awaited."""
        names, last = sorted(self._roster[node] for node in nodes if node in self._roster), self._last
        if names != last.names:
            self._last = Waiting(names=names, since=last.since if {*names} & {*last.names} else time.time())
            with suppress(OSError):  # a full disk is for the writers that matter to report
                self._path.write_text(self._last.model_dump_json(), "utf-8")
