"""A device's examples, on disk."""

import json
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import overload

import numpy as np

from fewfed.common.data.examples import Example, Inputs
from fewfed.common.files import FORMAT, check_format


class Store:
    """An example with a label is gold; the others are the pool. Ids follow the order of arrival."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, path = folder, folder / "examples.db"
        self._database = sqlite3.connect(path, timeout=60)
        version = self._database.execute("PRAGMA user_version").fetchone()[0]
        check_format(version, path)
        if not version:
            self._database.executescript(
                f"""BEGIN;
                CREATE TABLE examples (id INTEGER PRIMARY KEY AUTOINCREMENT, cells TEXT NOT NULL, label TEXT);
                CREATE INDEX by_label ON examples (label);
                CREATE TABLE notes (name TEXT PRIMARY KEY, content BLOB NOT NULL);
                PRAGMA user_version = {FORMAT};
                COMMIT;"""
            )

    def add(self, columns: Sequence[str], examples: Iterable[Example]) -> None:
        with self._database:
            self._insert(columns, ((None, example) for example in examples))

    def swap(
        self,
        columns: Sequence[str],
        new: Mapping[int, Example],
        gone: Iterable[int],
        notes: Mapping[str, bytes],
    ) -> None:
        """Change a stream's buffer and the notes on it, all or nothing."""
        with self._database:
            self._database.executemany("DELETE FROM examples WHERE id = ?", ([each] for each in gone))
            self._insert(columns, new.items())
            self._database.executemany("REPLACE INTO notes VALUES (?, ?)", notes.items())

    def note(self, name: str) -> bytes | None:
        found = self._database.execute("SELECT content FROM notes WHERE name = ?", [name]).fetchone()
        return found and found[0]

    def _insert(self, columns: Sequence[str], examples: Iterable[tuple[int | None, Example]]) -> None:
        rows = (
            (at, json.dumps(dict(zip(columns, row.inputs, strict=True))), row.label) for at, row in examples
        )
        self._database.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows)

    def counts(self) -> dict[str, int]:
        total, gold = self._database.execute("SELECT count(*), count(label) FROM examples").fetchone()
        return {"gold": gold, "pool": total - gold}

    def gold(self) -> dict[int, str]:
        return dict(self._database.execute("SELECT id, label FROM examples WHERE label NOTNULL ORDER BY id"))

    def pool(self) -> np.ndarray:
        rows = self._database.execute("SELECT id FROM examples WHERE label ISNULL ORDER BY id")
        return np.fromiter((row[0] for row in rows), np.int64)

    def inputs(self, example_id: int, columns: Sequence[str]) -> Inputs:
        [cells] = self._database.execute("SELECT cells FROM examples WHERE id = ?", [example_id]).fetchone()
        return tuple(map(json.loads(cells).__getitem__, columns))

    def close(self) -> None:
        self._database.close()


class StoredTexts(Sequence[Inputs]):
    """Some of a store's examples, read only when asked for."""

    def __init__(self, store: Store, ids: np.ndarray, columns: Sequence[str]) -> None:
        self._store, self._ids, self._columns = store, ids, columns

    def __len__(self) -> int:
        return len(self._ids)

    @overload
    def __getitem__(self, at: int) -> Inputs: ...
    @overload
    def __getitem__(self, at: slice) -> list[Inputs]: ...
    def __getitem__(self, at: int | slice) -> Inputs | list[Inputs]:
        if isinstance(at, slice):
            return [self._store.inputs(example_id, self._columns) for example_id in self._ids[at].tolist()]
        return self._store.inputs(int(self._ids[at]), self._columns)
