"""Keep a store the same as its owner's data file or folder."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fewfed.client.held.store import Store, cells_of
from fewfed.common.data.batches import batches
from fewfed.common.data.cells import LABEL_COLUMNS, spelling
from fewfed.common.data.examples import Inputs, inputs_of, tag_of
from fewfed.common.data.inputs import stored_inputs, stored_labels
from fewfed.common.data.pictures import is_embedded, picture_path
from fewfed.common.data.table import Table, files_under
from fewfed.common.models.cache import Cache
from fewfed.common.recipe.schema import Task
from fewfed.common.seeds import seed_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataFile:
    path: Path
    encoding: str

    def sync(self, store: Store, cache: Cache, task: Task) -> None:
        """All or nothing. An unchanged row keeps its id, and one that has gone leaves the cache too."""
        files = list(files_under(self.path)) if self.path.is_dir() else [self.path]
        stamps = [stamp for file in files if (stamp := _stamp(file))]
        signature = b"%d" % seed_of(stamps, self.encoding, task.shape, task.label_column, task.range)
        if store.note("signature") == signature:
            return
        database = store.database
        with database:
            database.execute("BEGIN IMMEDIATE")
            [reading] = database.execute("SELECT coalesce(max(reading), 0) + 1 FROM filed").fetchone()
            unread = ""
            for table, rows in batches(str(self.path), task, self.encoding) if stamps else ():
                self._take(store, task, table, rows, reading)
                unread = "" if table.has(task.label_column) else _likely_labels(table, task)
            database.execute("REPLACE INTO notes VALUES ('unread labels', ?)", [unread.encode()])
            gone = "FROM filed WHERE reading < ?1"
            if database.execute(f"DELETE FROM examples WHERE id IN (SELECT id {gone})", [reading]).rowcount:
                tags = f"SELECT tag {gone} EXCEPT SELECT tag FROM filed WHERE reading = ?1"
                cache.forget(tag for [tag] in database.execute(tags, [reading]))
                database.execute(f"DELETE {gone}", [reading])
                store.outdate_snapshots()
            database.execute("REPLACE INTO notes VALUES ('signature', ?)", [signature])

    def _take(self, store: Store, task: Task, table: Table, rows: range, reading: int) -> None:
        database, labels, new = store.database, stored_labels(table, task, keep_unknown=True), {}
        answer = "coalesce(?1, (SELECT label FROM answers WHERE tag = ?2))"
        for row, cells in zip(rows, inputs_of(table, task.columns), strict=False):
            path = _picture(cells, table, task)
            if path and not Path(os.path.normpath(path)).is_relative_to(table.folder):
                # The server chooses the column, so a cell must not lead it to other files.
                log.warning("Skipped %s, which is outside %s.", path, table.folder)
                continue
            key = seed_of(task.shape, cells, path and _stamp(path))
            query = "SELECT id, tag FROM filed WHERE key = ? AND reading < ?"
            if not (known := database.execute(query, [key, reading]).fetchone()):
                new[row] = key, path and str(path)
                continue
            database.execute("UPDATE filed SET reading = ? WHERE id = ?", [reading, known[0]])
            relabel = f"UPDATE examples SET label = {answer} WHERE id = ?3 AND label IS NOT {answer}"
            if database.execute(relabel, [labels[row], known[1], known[0]]).rowcount:
                store.outdate_snapshots()
        usable, faults = stored_inputs(table, task, new)
        for fault in faults:
            log.warning("Skipped %s", fault)
        for row, inputs in usable.items():
            values = [labels[row], tag := tag_of(inputs), cells_of(task.columns, inputs)]
            added = database.execute(f"INSERT INTO examples VALUES (NULL, ?3, {answer})", values).lastrowid
            database.execute(
                "INSERT INTO filed VALUES (?, ?, ?, ?, ?)", [added, new[row][0], reading, tag, new[row][1]]
            )


def fed_examples(store: Store) -> int:
    """Those that no data file could supply again."""
    return store.sizes()[0] - store.database.execute("SELECT count(*) FROM filed").fetchone()[0]


def picture_file(store: Store, example_id: int) -> str | None:
    return (store.database.execute("SELECT path FROM filed WHERE id = ?", [example_id]).fetchone() or [None])[
        0
    ]


def _likely_labels(table: Table, task: Task) -> str:
    """In our own spelling, so that the server may be told."""
    inputs = set(map(spelling, task.columns))
    return next((name for name in LABEL_COLUMNS if table.has(name) and name not in inputs), "")


def _picture(cells: Inputs, table: Table, task: Task) -> Path | None:
    return (
        picture_path(cells[0], table.folder) if task.kind == "image" and not is_embedded(cells[0]) else None
    )


def _stamp(file: Path) -> tuple[str, int, int] | None:
    """None if there is nothing to read."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        if (status := file.stat()).st_size:
            return str(file), status.st_size, status.st_ctime_ns
    return None
