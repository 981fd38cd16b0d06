"""A bounded cache of bytes on disk. It is safe to delete, it mends itself, and processes may share it."""

import logging
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from fewfed.common.database import check_structure, querying, shred
from fewfed.common.errors import DamagedError

log = logging.getLogger(__name__)
_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS entries (
    age INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB UNIQUE, value BLOB, example INTEGER
);
CREATE INDEX IF NOT EXISTS by_example ON entries (example);
"""
_HAS_CHECKSUMS = "SELECT count(*) FROM pragma_table_info('entries') WHERE name = 'checksum'"
_COPIED_AT_ONCE = 64
_ZEROED = bytes(16)


class Entry(NamedTuple):
    key: bytes
    value: bytes
    example: int = 0  # the tag of the one that it was derived from

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.value, zlib.crc32(b"%b %d" % (self.key, self.example)))


class FeatureCache:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder, self._limit_bytes = folder, limit_bytes
        self.path = folder / "cache-2.db"
        self._connection: sqlite3.Connection | None = None
        self._inherited: int | None = None  # the age of the newest entry that an earlier process stored

    @property
    def _database(self) -> sqlite3.Connection:
        if self._connection is None:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            with FileLock(self._folder / "lock"):  # SQLite does not wait its turn to change journal mode
                self._connection = sqlite3.connect(self.path, timeout=120)
                self._connection.executescript(_SCHEMA)
                if not self._value(_HAS_CHECKSUMS):
                    self._connection.execute("ALTER TABLE entries ADD checksum INTEGER")
            if self._inherited is None:
                self._inherited = self._value("SELECT coalesce(max(age), 0) FROM entries")
        return self._connection

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        return {each.key: each.value for each in self._found(f"key IN ({','.join('?' * len(keys))})", keys)}

    def put(self, entries: Sequence[Entry], *, urgent: bool = False) -> None:
        """Store all or none, evicting the oldest entries for room. A full disk stores none.

        Only an urgent entry evicts what this process stored. Otherwise each pass over a pool larger than
        the cache would evict exactly what the next pass needs first.
        """
        size = sum(len(entry.value) for entry in entries)
        if size > self._limit_bytes:
            return
        with suppress(sqlite3.OperationalError), self._mending(), self._database:
            newest_to_evict = 2**62 if urgent else self._inherited
            while self.size_bytes + size > self._limit_bytes:
                evict = "DELETE FROM entries WHERE age = (SELECT min(age) FROM entries) AND age <= ?"
                if not self._database.execute(evict, [newest_to_evict]).rowcount:
                    return
            rows = ((*entry, entry.checksum) for entry in entries)
            self._database.executemany("INSERT OR IGNORE INTO entries VALUES (NULL, ?, ?, ?, ?)", rows)

    def copy_from(self, other: "FeatureCache", examples: Iterable[int]) -> None:
        """What `other` has of the examples with these tags."""
        found = (entry for tag in examples for entry in other._found("example = ?", [tag]))
        while entries := list(islice(found, _COPIED_AT_ONCE)):
            self.put(entries)

    def forget(self, examples: Iterable[int]) -> None:
        """All that was derived from the examples with these tags is overwritten on disk."""
        with self._mending():
            self._delete("example", examples)
            self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def mend(self) -> bool:
        """Read all of it, and say whether any was damaged."""
        with self._mending():
            check_structure(self._database)
            ages = self._database.execute("SELECT age FROM entries").fetchall()
            return sum(len(self._found("age = ?", age)) for age in ages) < len(ages)
        return True

    def erase(self) -> None:
        self.close()
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(self._folder / "lock"):
            shred(Path(f"{self.path}-wal"))
            Path(f"{self.path}-shm").unlink(missing_ok=True)
            shred(self.path)
        self._inherited = 0

    @property
    def size_bytes(self) -> int:
        pages = self._value("PRAGMA page_count") - self._value("PRAGMA freelist_count")
        return pages * self._value("PRAGMA page_size")

    def close(self) -> None:
        """The next use opens it again."""
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _found(self, condition: str, values: Sequence[object]) -> list[Entry]:
        """A damaged entry is deleted, so that it can be stored afresh."""
        sound, damaged = [], []
        with self._mending():
            query = f"SELECT age, checksum, key, value, example FROM entries WHERE {condition}"
            for age, checksum, *parts in self._database.execute(query, values).fetchall():
                if _is_sound(entry := Entry(*parts), checksum):
                    sound.append(entry)
                else:
                    damaged.append(age)
            if damaged:
                self._delete("age", damaged)
        return sound

    def _delete(self, column: str, values: Iterable[int]) -> None:
        self._database.execute("PRAGMA secure_delete = ON")
        with self._database:
            self._database.executemany(f"DELETE FROM entries WHERE {column} = ?", ([each] for each in values))

    @contextmanager
    def _mending(self) -> Iterator[None]:
        try:
            with querying(self.path, "It is being rebuilt."):
                yield
        except DamagedError as error:
            log.warning("%s", error)
            self.erase()

    def _value(self, query: str) -> int:
        return self._database.execute(query).fetchone()[0]


def _is_sound(entry: Entry, checksum: int | None) -> bool:
    """An entry from before checksums is trusted unless it has a run of zeros, as a power cut leaves."""
    if tuple(map(type, entry)) != (bytes, bytes, int):
        return False
    return _ZEROED not in entry.value if checksum is None else checksum == entry.checksum
