"""A device's examples, on disk."""

import json
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from fewfed.common.data.examples import Example, Inputs
from fewfed.common.files import check_format
from fewfed.common.lazy import LazyMap

_VERSION = 2  # version 1 lacks the last three tables
_SCHEMA = f"""BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS examples (id INTEGER PRIMARY KEY AUTOINCREMENT, cells TEXT NOT NULL, label TEXT);
CREATE INDEX IF NOT EXISTS by_label ON examples (label);
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, content BLOB NOT NULL);
-- The examples that came from the owner's data file, and the reading of it that last found each.
CREATE TABLE IF NOT EXISTS filed (
    id INTEGER PRIMARY KEY, key INTEGER, reading INTEGER, tag INTEGER, path TEXT
);
CREATE INDEX IF NOT EXISTS by_key ON filed (key, reading);
-- Labels given to suggested rows. They outlive a row, which may only be missing while its file is saved.
CREATE TABLE IF NOT EXISTS answers (tag INTEGER PRIMARY KEY, label TEXT NOT NULL);
-- A stream's arrivals of classes that no run has had yet.
CREATE TABLE IF NOT EXISTS waiting (id INTEGER PRIMARY KEY AUTOINCREMENT, cells TEXT NOT NULL, label TEXT);
PRAGMA user_version = {_VERSION};
COMMIT;"""


class Store:
    """An example with a label is gold; the others are the pool. Ids follow the order of arrival."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, path = folder, folder / "examples.db"
        self.database = sqlite3.connect(path, timeout=60)
        version = self.database.execute("PRAGMA user_version").fetchone()[0]
        check_format(version, path, _VERSION)
        if version < _VERSION:
            self.database.executescript(_SCHEMA)
        self.database.execute("PRAGMA secure_delete = ON")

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

    def note(self, name: str) -> bytes | None:
        found = self.database.execute("SELECT content FROM notes WHERE name = ?", [name]).fetchone()
        return found and found[0]

    def set_note(self, name: str, content: bytes) -> None:
        with self.database:
            self.database.execute("REPLACE INTO notes VALUES (?, ?)", [name, content])

    def _insert(
        self, columns: Sequence[str], examples: Iterable[tuple[int | None, Example]], table: str = "examples"
    ) -> None:
        rows = ((at, cells_of(columns, row.inputs), row.label) for at, row in examples)
        self.database.executemany(f"INSERT INTO {table} VALUES (?, ?, ?)", rows)

    def waiting(self, columns: Sequence[str]) -> list[Example]:
        rows = self.database.execute("SELECT cells, label FROM waiting ORDER BY id")
        return [Example(_inputs_in(cells, columns), label) for cells, label in rows]

    def answer(self, example_id: int, tag: int, label: str) -> None:
        """Give a stored example its gold label. Call it inside a transaction."""
        self.database.execute("UPDATE examples SET label = ? WHERE id = ?", [label, example_id])
        self.database.execute("REPLACE INTO answers VALUES (?, ?)", [tag, label])
        self.outdate_snapshots()

    @property
    def epoch(self) -> int:
        """Rises when a stored example is deleted or relabelled, which a snapshot would not know of."""
        return int(self.note("epoch") or 0)

    def outdate_snapshots(self) -> None:
        self.database.execute("REPLACE INTO notes VALUES ('epoch', ?)", [b"%d" % (self.epoch + 1)])

    def sizes(self) -> tuple[int, int]:
        """How many examples it has, and how many of them have a label."""
        return self.database.execute("SELECT count(*), count(label) FROM examples").fetchone()

    def gold(self) -> dict[int, str]:
        return dict(self.database.execute("SELECT id, label FROM examples WHERE label NOTNULL ORDER BY id"))

    def pool(self) -> np.ndarray:
        rows = self.database.execute("SELECT id FROM examples WHERE label ISNULL ORDER BY id")
        return np.fromiter((row[0] for row in rows), np.int64)

    def inputs(self, example_id: int, columns: Sequence[str]) -> Inputs:
        found = self.database.execute("SELECT cells FROM examples WHERE id = ?", [example_id]).fetchone()
        if found is None:
            raise KeyError(example_id)
        return _inputs_in(found[0], columns)

    def texts(self, ids: np.ndarray, columns: Sequence[str]) -> Sequence[Inputs]:
        """Each is read only when asked for."""
        return LazyMap(lambda example_id: self.inputs(int(example_id), columns), ids)

    def close(self) -> None:
        self.database.close()


def cells_of(columns: Sequence[str], inputs: Inputs) -> str:
    return json.dumps(dict(zip(columns, inputs, strict=True)))


def _inputs_in(cells: str, columns: Sequence[str]) -> Inputs:
    return tuple(map(json.loads(cells).__getitem__, columns))
