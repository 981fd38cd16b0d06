"""What the SQLite files of devices and fleets have in common."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fewfed.common.errors import DamagedError

_DAMAGE = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_ZEROS = bytes(1 << 20)


@contextmanager
def querying(path: Path, remedy: str) -> Iterator[None]:
    """Names a damaged database. A full disk or a busy file is no damage, and keeps its own error."""
    try:
        yield
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF not in _DAMAGE:
            raise
        raise DamagedError(f"{path} is damaged. {remedy}") from None


def check_structure(database: sqlite3.Connection) -> None:
    """Of pages and indexes. SQLite keeps no checksum of the values in them."""
    if database.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
        raise sqlite3.DatabaseError


def shred(path: Path) -> None:
    """Overwrite a file on disk, and delete it."""
    with suppress(FileNotFoundError), path.open("r+b") as file:
        for left in range(path.stat().st_size, 0, -len(_ZEROS)):
            file.write(_ZEROS[:left])
        file.flush()
        os.fsync(file.fileno())
    path.unlink(missing_ok=True)
