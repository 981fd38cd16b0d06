"""A bounded cache of bytes on disk. It is safe to delete, and processes may share it."""

import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import Path

from filelock import FileLock

_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS entries (age INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB UNIQUE, value BLOB);
"""


class Cache:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder, self._limit_bytes = folder, limit_bytes
        self._connection: sqlite3.Connection | None = None
        self._inherited: int | None = None  # the age of the newest entry that an earlier process stored

    @property
    def _database(self) -> sqlite3.Connection:
        if self._connection is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(self._folder / "cache-1.db", timeout=120)
            with FileLock(self._folder / "lock"):  # SQLite does not wait its turn to change journal mode
                self._connection.executescript(_SCHEMA)
            if self._inherited is None:
                self._inherited = self._value("SELECT coalesce(max(age), 0) FROM entries")
        return self._connection

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        query = f"SELECT key, value FROM entries WHERE key IN ({','.join('?' * len(keys))})"
        return dict(self._database.execute(query, keys))

    def put(self, entries: Mapping[bytes, bytes], *, urgent: bool = False) -> None:
        """Store all or none, evicting the oldest entries for room.

        Only an urgent entry evicts what this process stored. Otherwise each pass over a pool larger than
        the cache would evict exactly what the next pass needs first.
        """
        size = sum(map(len, entries.values()))
        if size > self._limit_bytes:
            return
        with self._database:
            newest_to_evict = 2**62 if urgent else self._inherited
            while self.size_bytes + size > self._limit_bytes:
                evict = "DELETE FROM entries WHERE age = (SELECT min(age) FROM entries) AND age <= ?"
                if not self._database.execute(evict, [newest_to_evict]).rowcount:
                    return
            self._database.executemany(
                "INSERT OR IGNORE INTO entries (key, value) VALUES (?, ?)", entries.items()
            )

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
