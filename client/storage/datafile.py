"""Keep a store the same as its owner's data file or folder."""

import json
import logging
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fewfed.client.storage.store import Store, cells_of
from fewfed.common.data.batches import batches
from fewfed.common.data.cells import LABEL_COLUMNS, MissingColumnError, spelling
from fewfed.common.data.examples import inputs_of, tag_of
from fewfed.common.data.folders import files_under
from fewfed.common.data.inputs import stored_inputs, stored_labels
from fewfed.common.data.pictures import is_embedded, picture_path
from fewfed.common.data.table import Table, read_records
from fewfed.common.data.windows import NoWindowError, read_for, spans_of
from fewfed.common.errors import InputError
from fewfed.common.models.cache import FeatureCache
from fewfed.common.recipe.schema import Task
from fewfed.common.seeds import seed_of

log = logging.getLogger(__name__)
_ID_KEPT_S = 30 * 86400  # after its row has gone


class NoRowsError(InputError):
    """The data file is missing or empty, as when a job rewrites it or its disk mounts late."""


@dataclass(frozen=True)
class DataFile:
    path: Path
    encoding: str

    def stamps(self) -> list[tuple[str, int, int]]:
        files = list(files_under(self.path)) if self.path.is_dir() else [self.path]
        if not (stamps := [stamp for file in files if (stamp := _stamp(file))]):
            raise self._no_rows()
        return stamps

    def lacks(self, columns: Sequence[str]) -> bool:
        """A file that cannot be read is not known to."""
        try:
            self.stamps()
            next(read_records(str(self.path), columns, self.encoding, []), None)
        except (InputError, OSError) as error:
            return isinstance(error, MissingColumnError)
        return False

    def sync(self, store: Store, cache: FeatureCache, task: Task, settle_s: float) -> float:
        """All or nothing. New rows and labels are taken at once, but the file may be half written.

        So a row leaves the store and the cache only once it has been missing for `settle_s`. Returns the
        seconds until the next would.
        """
        read_as = [task.shape, task.label_column, task.range, *task.unlabelled]
        read_as += [task.window.model_dump()] if task.window else []
        signature = b"%d" % seed_of(self.stamps(), self.encoding, *read_as)
        if _is_read(store, signature) and not store.note("missing"):
            return 0
        with store.database:
            store.database.execute("BEGIN IMMEDIATE")
            if not _is_read(store, signature):
                self._read(store, task)
                store.database.execute("REPLACE INTO notes VALUES ('signature', ?)", [signature])
            return _drop_missing(store, cache, settle_s)

    def _read(self, store: Store, task: Task) -> None:
        database, unread, lost = store.database, "", list[str]()
        reading, inputs = _last_reading(store) + 1, set(map(spelling, task.columns))
        for table, rows in self._tables(task):
            lost += self._take(store, task, table, rows, reading)
            for note in table.notes:
                log.warning("%s", note)
            likely = (name for name in LABEL_COLUMNS if table.has(name) and name not in inputs)
            # In our own spelling, so that the server may be told.
            unread = "" if table.has(task.label_column) else next(likely, "")
        if _last_reading(store) < reading:
            raise self._no_rows()
        database.execute("REPLACE INTO notes VALUES ('unread labels', ?)", [unread.encode()])
        database.execute("REPLACE INTO notes VALUES ('lost pictures', ?)", [json.dumps(lost).encode()])

    def _tables(self, task: Task) -> Iterable[tuple[Table, range]]:
        """A log is read whole, since its rows may be in any order."""
        if not task.window:
            return batches(str(self.path), task, self.encoding)
        try:
            table = read_for(task, str(self.path), self.encoding)
        except NoWindowError as error:  # as when it has just been started again
            raise NoRowsError(str(error)) from None
        return [(table, range(len(table.rows)))]

    def _no_rows(self) -> NoRowsError:
        return NoRowsError(
            f"{self.path} {'has no rows' if self.path.exists() else 'is missing'}, so the device keeps those "
            "that it has. Put the rows there or, to delete them all, run `fewfed device erase`."
        )

    def _take(self, store: Store, task: Task, table: Table, rows: range, reading: int) -> list[str]:
        """Returns the pictures that rows name, and that are not there."""
        database, labels, new = store.database, stored_labels(table, task, keep_unknown=True), {}
        answer = "coalesce(?1, (SELECT label FROM answers WHERE tag = ?2))"
        for row, cells in zip(rows, inputs_of(table, task.columns), strict=False):
            in_file = task.kind == "image" and not is_embedded(cells[0])
            path = picture_path(cells[0], table.folder) if in_file else None
            if path and not Path(os.path.normpath(path)).is_relative_to(table.folder):
                # The server chooses the column, so a cell must not lead it to other files.
                log.warning("Skipped %s, which is outside %s.", path, table.folder)
                continue
            key = seed_of(task.shape, cells, path and _stamp(path))
            query = "SELECT id, tag FROM filed WHERE key = ? AND reading < ?"
            if not (known := database.execute(query, [key, reading]).fetchone()):
                new[row] = key, path
                continue
            database.execute("UPDATE filed SET reading = ? WHERE id = ?", [reading, known[0]])
            relabel = f"UPDATE examples SET label = {answer} WHERE id = ?3 AND label IS NOT {answer}"
            if database.execute(relabel, [labels[row], known[1], known[0]]).rowcount:
                store.outdate_snapshots()
        usable, faults = stored_inputs(table, task, new, storing=True)
        for fault in faults:
            log.warning("Skipped %s", fault)
        spans = spans_of(table, task)
        for row, inputs in usable.items():
            values = [labels[row], tag := tag_of(inputs), cells_of(task.columns, inputs, spans[row])]
            insert = f"REPLACE INTO examples VALUES (?4, ?3, {answer})"
            added = database.execute(insert, [*values, _earlier_id(store, tag, reading)]).lastrowid
            key, path = new[row]
            filed = [added, key, reading, tag, path and str(path)]
            database.execute("REPLACE INTO filed VALUES (?, ?, ?, ?, ?)", filed)
        unusable = (path for row, (_, path) in new.items() if path and row not in usable)
        return [str(path) for path in unusable if not _stamp(path)]


def _is_read(store: Store, signature: bytes) -> bool:
    """The pictures that a table names may come after it, or come back."""
    lost = json.loads(store.note("lost pictures") or "[]")
    return store.note("signature") == signature and not any(_stamp(Path(path)) for path in lost)


def _last_reading(store: Store) -> int:
    return store.value("SELECT coalesce(max(reading), 0) FROM filed")


def _drop_missing(store: Store, cache: FeatureCache, settle_s: float) -> float:
    """The note `missing` has the reading that first lacked rows, and its time."""
    database, last, now = store.database, _last_reading(store), time.time()

    def lacked_rows(reading: int) -> bool:
        return bool(store.value("SELECT 1 FROM filed WHERE reading < ?", reading))

    reading, since = json.loads(store.note("missing") or "[0, 0]")
    if not (settle_s and lacked_rows(reading) and since <= now):
        reading, since = last, now
    if lacked_rows(reading) and now - since >= settle_s:
        gone = "FROM filed WHERE reading < ?1"
        tags = f"SELECT tag {gone} EXCEPT SELECT tag FROM filed WHERE reading >= ?1"
        cache.forget(tag for [tag] in database.execute(tags, [reading]))
        database.execute(f"DELETE FROM examples WHERE id IN (SELECT id {gone})", [reading])
        database.execute("DELETE FROM absent WHERE since < ?", [now - _ID_KEPT_S])
        database.execute(f"INSERT INTO absent SELECT id, tag, ?2 {gone}", [reading, int(now)])
        database.execute(f"DELETE {gone}", [reading])
        store.outdate_snapshots()
        reading, since = last, now
    if not lacked_rows(reading):
        database.execute("DELETE FROM notes WHERE name = 'missing'")
        return 0
    database.execute("REPLACE INTO notes VALUES ('missing', ?)", [json.dumps([reading, since]).encode()])
    return since + settle_s - now


def filed_examples(store: Store) -> int:
    return store.value("SELECT count(*) FROM filed")


def picture_file(store: Store, example_id: int) -> str | None:
    return store.value("SELECT path FROM filed WHERE id = ?", example_id)


def _earlier_id(store: Store, tag: int, reading: int) -> int | None:
    """Of a row that has come back, or a picture whose file has been written again."""
    query = "SELECT id FROM filed WHERE tag = ?1 AND reading < ?2 UNION SELECT id FROM absent WHERE tag = ?1"
    if (earlier := store.value(f"SELECT min(id) FROM ({query})", tag, reading)) is not None:
        store.database.execute("DELETE FROM absent WHERE id = ?", [earlier])
        store.outdate_snapshots()
    return earlier


def _stamp(file: Path) -> tuple[str, int, int] | None:
    """None if there is nothing to read."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        if (status := file.stat()).st_size:
            return str(file), status.st_size, status.st_ctime_ns
    return None
