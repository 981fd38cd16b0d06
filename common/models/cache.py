"""A bounded cache of bytes on disk. It is safe to delete, and processes may share it."""

import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS entries (
    age INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB UNIQUE, value BLOB, example INTEGER
);
CREATE INDEX IF NOT EXISTS by_example ON entries (example);
"""
_COPIED_AT_ONCE = 64


class Entry(NamedTuple):
    key: bytes
    value: bytes
    example: int = 0  # the tag of the one that it was derived from


class Cache:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder, self._limit_bytes = folder, limit_bytes
        self._connection: sqlite3.Connection | None = None
        self._inherited: int | None = None  # the age of the newest entry that an earlier process stored

    @property
    def _database(self) -> sqlite3.Connection:
        if self._connection is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(self._folder / "cache-2.db", timeout=120)
            with FileLock(self._folder / "lock"):  # SQLite does not wait its turn to change journal mode
                self._connection.executescript(_SCHEMA)
            if self._inherited is None:
                self._inherited = self._value("SELECT coalesce(max(age), 0) FROM entries")
        return self._connection

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        query = f"SELECT key, value FROM entries WHERE key IN ({','.join('?' * len(keys))})"
        return dict(self._database.execute(query, keys))

    def put(self, entries: Sequence[Entry], *, urgent: bool = False) -> None:
        """Store all or none, evicting the oldest entries for room. A full disk stores none.

        Only an urgent entry evicts what this process stored. Otherwise each pass over a pool larger than
        the cache would evict exactly what the next pass needs first.
        """
        size = sum(len(entry.value) for entry in entries)
        if size > self._limit_bytes:
            return
        with suppress(sqlite3.OperationalError), self._database:
            newest_to_evict = 2**62 if urgent else self._inherited
            while self.size_bytes + size > self._limit_bytes:
                evict = "DELETE FROM entries WHERE age = (SELECT min(age) FROM entries) AND age <= ?"
                if not self._database.execute(evict, [newest_to_evict]).rowcount:
                    return
            self._database.executemany("INSERT OR IGNORE INTO entries VALUES (NULL, ?, ?, ?)", entries)

    def copy_from(self, other: "Cache", examples: Iterable[int]) -> None:
        """What `other` has of the examples with these tags."""
        query = "SELECT key, value, example FROM entries WHERE example = ?"
        found = (Entry(*row) for tag in examples for row in other._database.execute(query, [tag]))
        while entries := list(islice(found, _COPIED_AT_ONCE)):
            self.put(entries)

    def forget(self, examples: Iterable[int]) -> None:
        """All that was derived from the examples with these tags is overwritten on disk."""
        self._database.execute("PRAGMA secure_delete = ON")
        with self._database:
            self._database.executemany("DELETE FROM entries WHERE example = ?", ([tag] for tag in examples))
        self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    @property
    def size_bytes(self) -> int:
        pages = self._value("PRAGMA page_count") - self._value("PRAGMA freelist_count")
        return pages * self._value("PRAGMA page_size")

    def close(self) -> None:
        """The next use opens it again."""
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _value(self, query: str) -> int:
        return self._database.execute(query).fetchone()[0]
