"""A device's daily sums on disk: a small file for each day, model and source.

A sum is overwritten in place and not synced, which is cheap. That survives the
process being killed. A power cut may lose the last seconds, or the day whose file it tears.
"""

import fcntl
import os
import secrets
import struct
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from fewfed.common.database import shred
from fewfed.common.files import sync, write_atomically
from fewfed.common.stats.serving import SOURCES, Source, Sums, day_of

_KEPT_FILES = 180
_UNSENT, _CHECK_BYTES = "unsent", 4
Change = Callable[[list[float]], None]  # adds to a `Sums.vector` in place, which spares building another


class Notes(BaseModel):
    """Losing them is safe: a ticket is never made twice."""

    tickets: dict[Source, str] = {}
    masked_under: tuple[str, str] | None = None  # the run and nonce of the last reply
    # Of one model.
    model: str | None = None
    last_row: int | None = None  # the id up to which stored rows are not new
    labelled: list[int] = []  # the ids of rows whose labels are not new
    files: list[tuple[int, int]] = []  # the length and checksum of each of the last that were classified
    fleet: dict[Source, Sums] = {}  # the fleet's latest totals
    fleet_day: int = 0  # the last day that those can cover


@dataclass(frozen=True)
class Entry:
    path: Path
    day: int
    source: Source
    sent: bool  # or given up, so that it never will be
    sums: Sums


class _OwnSums:
    """A file that this process holds, so that adding to it takes one write. Another takes the next file."""

    def __init__(self, stem: Path, size: int) -> None:
        for number in count():
            self._file = os.open(f"{stem}.{number}.{_UNSENT}", os.O_RDWR | os.O_CREAT, 0o600)
            with suppress(BlockingIOError):
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            os.close(self._file)
        weakref.finalize(self, os.close, self._file)
        self._layout = struct.Struct(f"{size}d")
        before = _vector_in(os.read(self._file, self._layout.size + _CHECK_BYTES))
        self._total = before.tolist() if len(before) == size else [0.0] * size

    def add(self, change: Change) -> None:
        change(self._total)
        content = self._layout.pack(*self._total)
        os.pwrite(self._file, content + _check(content), 0)


class Tally:
    def __init__(self, device: Path, clock: Callable[[], float] = time.time) -> None:
        self._folder, self._clock = device / "statistics", clock
        self._own: dict[tuple[int, str, Source], _OwnSums] = {}  # the last that was added to
        self._adding = threading.Lock()

    @property
    def today(self) -> int:
        return day_of(self._clock())

    def add(self, model: str, source: Source, size: int, change: Change) -> None:
        """Never to a file that has been sent, whatever the clock says."""
        with self._adding:
            if not (own := self._own.get(key := (self.today, model, source))):
                with self.locked():
                    own = _OwnSums(self._folder / ".".join(map(str, key)), size)
                    self._own = {key: own}
                    self._prune()
            own.add(change)

    def let_go(self) -> None:
        """Of the file that it holds, before that is renamed or deleted."""
        self._own = {}

    def entries(self, model: str) -> list[Entry]:
        """Oldest first. Hold the lock, if they are to be sent."""
        found = []
        for source in SOURCES:
            for path in self._folder.glob(f"*.{model}.{source}.*"):
                with suppress(FileNotFoundError):
                    if len(vector := _vector_in(path.read_bytes())):
                        sent = path.suffix != f".{_UNSENT}"
                        found.append(Entry(path, _day_in(path), source, sent, Sums.of(vector)))
        return sorted(found, key=lambda entry: entry.day)

    def mark_sent(self, entries: Sequence[Entry]) -> None:
        """That is on disk once this returns."""
        self.let_go()
        for entry in entries:
            entry.path.rename(entry.path.with_suffix(f".{secrets.token_hex(4)}"))
        sync(self._folder)

    def notes(self, model: str) -> Notes:
        try:
            notes = Notes.model_validate_json((self._folder / "notes").read_bytes())
        except (FileNotFoundError, ValidationError):
            notes = Notes()
        return notes if notes.model == model else Notes(model=model, masked_under=notes.masked_under)

    @contextmanager
    def noting(self, model: str) -> Iterator[Notes]:
        """Under the lock. What the block changes is on disk once it ends."""
        with self.locked():
            before = (notes := self.notes(model)).model_dump_json()
            yield notes
            if (after := notes.model_dump_json()) != before:
                write_atomically(self._folder / "notes", after.encode(), 0o600)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self._folder.mkdir(0o700, exist_ok=True)
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    def erase(self) -> None:
        if self._folder.exists():
            with self.locked():
                for path in self._folder.iterdir():
                    shred(path)

    def _prune(self) -> None:
        """Days that a wrong clock put in the future go too."""
        paths = sorted(self._folder.glob("[0-9]*.*.*.*"), key=lambda path: abs(_day_in(path) - self.today))
        for path in paths[_KEPT_FILES:]:
            shred(path)


def _day_in(path: Path) -> int:
    return int(path.name.partition(".")[0])


def _check(content: bytes) -> bytes:
    """Not a CRC, whose tables have left the processor's cache by the next prediction."""
    return zlib.adler32(content).to_bytes(_CHECK_BYTES)


def _vector_in(stored: bytes) -> np.ndarray:
    """Empty if it is new or torn."""
    content = stored[:-_CHECK_BYTES]
    return np.frombuffer(content if _check(content) == stored[-_CHECK_BYTES:] else b"")
