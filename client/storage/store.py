"""A device's examples, on disk."""

import fcntl
import json
import os
import shlex
import sqlite3
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fewfed.common.data.examples import END, START, Example, Inputs, class_finder, is_reserved, is_unlabelled
from fewfed.common.database import check_structure, querying, shred
from fewfed.common.errors import DamagedError
from fewfed.common.files import check_format, make_folder, write_atomically
from fewfed.common.lazy import LazyMap
from fewfed.common.recipe.schema import Task

_VERSION = 3  # version 1 has only `examples` and `notes`, and version 2 lacks `absent` and `checksum`
_TABLES = {
    "examples": "id INTEGER PRIMARY KEY AUTOINCREMENT, cells TEXT NOT NULL, label TEXT",
    "notes": "name TEXT PRIMARY KEY, content BLOB NOT NULL",
    # The examples that came from the owner's data file, and the reading of it that last found each.
    "filed": "id INTEGER PRIMARY KEY, key INTEGER, reading INTEGER, tag INTEGER, path TEXT",
    # Labels given to suggested rows. They outlive a row, which may come back.
    "answers": "tag INTEGER PRIMARY KEY, label TEXT NOT NULL",
    # A stream's arrivals of classes that no run has had yet.
    "waiting": "id INTEGER PRIMARY KEY AUTOINCREMENT, cells TEXT NOT NULL, label TEXT",
    # Rows that have left the data file, so that one that comes back has its id again.
    "absent": "id INTEGER PRIMARY KEY, tag INTEGER, since INTEGER",
}
_MARKER = ".examples"  # tells a store that has been lost from one that has yet to be made
_MADE_AFTER_THE_STORE = (_MARKER, "served", "snapshots", "cache")
_verified: dict[Path, tuple[int, ...]] = {}  # each file's stamp when this process last knew it to be sound


class Store:
    """An example with a label is gold; the others are the pool. Ids follow the order of arrival."""

    def __init__(self, folder: Path, *, afresh: bool = False) -> None:
        """`afresh` overwrites whatever is there."""
        make_folder(folder)
        self.folder, self._path = folder, folder / "examples.db"
        self._remedy = _remedy(folder)
        if afresh or not self._path.exists():
            self._create(afresh)
        with ExitStack() as failing, querying(self._path, self._remedy):
            self.database = failing.enter_context(closing(_connect(self._path)))
            version = self.value("PRAGMA user_version")
            check_format(version, self._path, _VERSION)
            if version < _VERSION:
                self._migrate(version)
            if _verified.get(self._path) != self._stamp():
                self.verify()
            failing.pop_all()
        if not (folder / _MARKER).exists():
            write_atomically(folder / _MARKER, b"")

    def verify(self) -> None:
        """Reads all of it, so opening does this only if the file has been changed from outside."""
        _verified.pop(self._path, None)
        stamp = self._stamp()
        with querying(self._path, self._remedy):
            check_structure(self.database)
            if self.database.execute(f"SELECT total = {_total()} FROM checksum").fetchall() != [(1,)]:
                raise sqlite3.DatabaseError
        _verified[self._path] = stamp

    def _create(self, afresh: bool) -> None:
        """Whole or not at all, so that an empty file is always a damaged one."""
        with ExitStack() as stack:
            stack.callback(os.close, lock := os.open(self.folder, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX)
            if afresh:
                shred(Path(f"{self._path}-journal"))
                shred(self._path)
            elif self._path.exists():
                return
            elif any((self.folder / name).exists() for name in _MADE_AFTER_THE_STORE):
                raise DamagedError(f"{self._path} is missing. {self._remedy}")
            database = stack.enter_context(closing(_connect(":memory:")))
            database.executescript(_schema())
            write_atomically(self._path, database.serialize())

    def _migrate(self, version: int) -> None:
        """With no checksum to go by, it looks for the zeros that a power cut leaves."""
        check_structure(self.database)
        zeroed = "SELECT 1 FROM examples WHERE instr(CAST(cells AS BLOB), x'00')"
        if not version or self.value(zeroed) or b"\0" in (self.note("task") or b""):
            raise sqlite3.DatabaseError
        self.database.executescript(_schema())

    def _stamp(self) -> tuple[int, ...]:
        status = self._path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def add(self, columns: Sequence[str], examples: Iterable[Example]) -> None:
        with self.database:
            self._insert(columns, ((None, example) for example in examples))

    def swap(
        self,
        columns: Sequence[str],
        new: Mapping[int, Example],
        gone: Iterable[int],
        notes: Mapping[str, bytes],
        waiting: Iterable[Example] | None = None,
    ) -> None:
        """Change a stream's buffer, the notes on it and any examples that wait, all or nothing."""
        with self.database:
            if waiting is not None:
                self.database.execute("DELETE FROM waiting")
                self._insert(columns, ((None, example) for example in waiting), "waiting")
            self.database.executemany("DELETE FROM examples WHERE id = ?", ([each] for each in gone))
            self._insert(columns, new.items())
            self.database.executemany("REPLACE INTO notes VALUES (?, ?)", notes.items())

    def value(self, query: str, *parameters: object) -> Any:
        """The first value of the first row that it finds, or None."""
        found = self.database.execute(query, parameters).fetchone()
        return found and found[0]

    def note(self, name: str) -> bytes | None:
        return self.value("SELECT content FROM notes WHERE name = ?", name)

    def set_note(self, name: str, content: bytes) -> None:
        with self.database:
            self.database.execute("REPLACE INTO notes VALUES (?, ?)", [name, content])

    def _insert(
        self, columns: Sequence[str], examples: Iterable[tuple[int | None, Example]], table: str = "examples"
    ) -> None:
        rows = ((at, cells_of(columns, row.inputs, row.span), row.label) for at, row in examples)
        self.database.executemany(f"INSERT INTO {table} VALUES (?, ?, ?)", rows)

    def waiting(self, columns: Sequence[str]) -> list[Example]:
        rows = self.database.execute("SELECT cells, label FROM waiting ORDER BY id")
        return [Example(_inputs_in(cells, columns), label) for cells, label in rows]

    @property
    def epoch(self) -> int:
        """Rises when a stored example is deleted or relabelled, which a snapshot would not know of."""
        return int(self.note("epoch") or 0)

    def outdate_snapshots(self) -> None:
        self.database.execute("REPLACE INTO notes VALUES ('epoch', ?)", [b"%d" % (self.epoch + 1)])

    @property
    def correction(self) -> str | None:
        """Drawn afresh whenever a label is changed or emptied, so it says nothing of which, or how many."""
        return note.hex() if (note := self.note("correction")) else None

    def sizes(self) -> tuple[int, int]:
        """How many examples it has, and how many of them have a label."""
        return self.database.execute("SELECT count(*), count(label) FROM examples").fetchone()

    def gold(self) -> dict[int, str]:
        return dict(self.database.execute("SELECT id, label FROM examples WHERE label NOTNULL ORDER BY id"))

    def pool(self) -> np.ndarray:
        rows = self.database.execute("SELECT id FROM examples WHERE label ISNULL ORDER BY id")
        return np.fromiter((row[0] for row in rows), np.int64)

    def sample(self, count: int) -> np.ndarray:
        """The ids of about so many examples, evenly spaced."""
        rows = self.database.execute("SELECT id FROM examples ORDER BY id")
        ids = np.fromiter((row[0] for row in rows), np.int64)
        return ids[:: len(ids) // count + 1]

    def inputs(self, example_id: int, columns: Sequence[str]) -> Inputs:
        if (cells := self.value("SELECT cells FROM examples WHERE id = ?", example_id)) is None:
            raise KeyError(example_id)
        return _inputs_in(cells, columns)

    def span(self, example_id: int) -> list[str]:
        """A window's start and end, which are empty if it came as a series."""
        cells = json.loads(self.value("SELECT cells FROM examples WHERE id = ?", example_id))
        return [cells.get(name, "") for name in (START, END)]

    def texts(self, ids: np.ndarray, columns: Sequence[str]) -> Sequence[Inputs]:
        """Each is read only when asked for."""
        return LazyMap(lambda example_id: self.inputs(int(example_id), columns), ids)

    def close(self) -> None:
        if self.database.total_changes and self._path in _verified and self._path.exists():
            _verified[self._path] = self._stamp()
        self.database.close()


def _remedy(folder: Path) -> str:
    if not (folder / "device.json").exists():  # an emulated device, in a run's folder
        return "Restore it from a backup, or start the run again in a new folder."
    erase = shlex.join(["fewfed", "device", "erase", str(folder)])
    return f"Restore it from a backup, or start afresh with `{erase}` and feed any fed rows again."


def _connect(path: Path | str) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=60)
    database.create_function("crc", -1, lambda *row: zlib.crc32(ascii(row).encode()), deterministic=True)
    # Only EXTRA syncs the journal's deletion, which is the commit. REPLACE fires only recursive triggers.
    database.executescript(
        "PRAGMA synchronous = EXTRA; PRAGMA secure_delete = ON; PRAGMA recursive_triggers = ON"
    )
    return database


def _schema() -> str:
    """It makes a store, or brings one of any earlier version up to date."""
    tables = "".join(f"CREATE TABLE IF NOT EXISTS {table} ({columns});" for table, columns in _TABLES.items())
    triggers = "".join(
        f"CREATE TRIGGER IF NOT EXISTS {table}_{event} AFTER {event} ON {table} "
        f"BEGIN UPDATE checksum SET total = total {change}; END;"
        for table in _TABLES
        for event, change in {
            "insert": f"+ {_crc(table, 'new')}",
            "delete": f"- {_crc(table, 'old')}",
            "update": f"+ {_crc(table, 'new')} - {_crc(table, 'old')}",
        }.items()
    )
    return f"""BEGIN IMMEDIATE; {tables}
        CREATE INDEX IF NOT EXISTS by_label ON examples (label);
        CREATE INDEX IF NOT EXISTS by_key ON filed (key, reading);
        CREATE INDEX IF NOT EXISTS filed_by_tag ON filed (tag);
        CREATE INDEX IF NOT EXISTS absent_by_tag ON absent (tag);
        CREATE TRIGGER IF NOT EXISTS corrected AFTER UPDATE OF label ON examples
            WHEN old.label NOTNULL AND old.label IS NOT new.label
            BEGIN REPLACE INTO notes VALUES ('correction', randomblob(8)); END;
        -- The sum of every other table's rows' CRCs, which triggers keep up to date.
        CREATE TABLE IF NOT EXISTS checksum (id INTEGER PRIMARY KEY, total INTEGER); {triggers}
        REPLACE INTO checksum VALUES (1, {_total()}); PRAGMA user_version = {_VERSION}; COMMIT;"""


def _crc(table: str, row: str) -> str:
    columns = (f"{row}.{column.split()[0]}" for column in _TABLES[table].split(","))
    return f"crc({', '.join(columns)})"


def _total() -> str:
    return " + ".join(f"(SELECT coalesce(sum({_crc(table, table)}), 0) FROM {table})" for table in _TABLES)


def cells_of(columns: Sequence[str], inputs: Inputs, span: Sequence[str] = ()) -> str:
    return json.dumps(dict(zip((START, END), span, strict=False)) | dict(zip(columns, inputs, strict=True)))


def _inputs_in(cells: str, columns: Sequence[str]) -> Inputs:
    return tuple(map(json.loads(cells).__getitem__, columns))


@dataclass(frozen=True)
class Labels:
    """Labels are stored as they were given, so one of an unknown class waits for a run that has it."""

    gold: dict[int, str]  # classes by id, of those that a run may learn from
    reserved: dict[int, str]  # of those that are kept back for publishing
    unknown: int
    pool: int
    blank: list[int]  # ids in the pool that were stored with a label, which to this task means none

    @classmethod
    def of(cls, store: Store, task: Task, reserved_share: float | None = None) -> "Labels":
        class_of, unlabelled, stored = class_finder(task), is_unlabelled(task), store.gold()
        blank = [at for at, label in stored.items() if unlabelled(label)]
        stored = {at: label for at, label in stored.items() if not unlabelled(label)}
        known = {at: name for at, label in stored.items() if (name := class_of(label)) is not None}
        reserved = {
            at: name
            for at, name in known.items()
            if reserved_share and is_reserved(store.inputs(at, task.columns), reserved_share)
        }
        gold = {at: name for at, name in known.items() if at not in reserved}
        return cls(gold, reserved, len(stored) - len(known), store.sizes()[0] - len(stored), blank)

    @property
    def counts(self) -> dict[str, int]:
        return {"gold": len(self.gold), "pool": self.pool}


class HeldStore(Store):
    """As it was when a stage began, since two masked totals that differed by one new row would reveal it.

    New rows and new labels wait for the next stage. A deleted row goes at once.
    """

    def __init__(self, folder: Path, stage: str) -> None:
        super().__init__(folder)
        held = json.loads(self.note("held") or b"{}")
        if held.get("stage") != stage:
            last = self.value("SELECT coalesce(max(id), 0) FROM examples")
            held = {"stage": stage, "last": last, "gold": [*super().gold().items()]}
            self.set_note("held", json.dumps(held).encode())
        self._last, self._gold = held["last"], dict[int, str](held["gold"])

    def gold(self) -> dict[int, str]:
        return {at: self._gold[at] for at in super().gold() if at in self._gold}

    def pool(self) -> np.ndarray:
        labelled_since = np.array([*super().gold().keys() - self._gold.keys()], np.int64)
        ids = np.union1d(super().pool(), labelled_since)
        return ids[ids <= self._last]
