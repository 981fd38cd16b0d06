"""A file or a pipe as small tables, in memory that does not grow."""

import queue
import threading
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from fewfed.common.data.cells import spelling
from fewfed.common.data.lines import is_pipe
from fewfed.common.data.numbers import has_decimal_commas
from fewfed.common.data.table import Table, read_records, table_of_records
from fewfed.common.recipe.schema import Task

Record = tuple[int, dict[str, Any]]
_BATCH = 256


def batches(source: str, task: Task, encoding: str) -> Iterator[tuple[Table, range]]:
    """Tables, and their rows that count. A last row stands witness for the rest of the file, so that a row
    is read the same wherever the batches fall.
    """
    witness: dict[str, str] = {}
    piped = is_pipe(source)
    for _, record in () if piped else read_records(source, task.columns, encoding):
        _observe(witness, record, task)
    records = read_records(source, task.columns, encoding)
    for batch in _as_they_come(records) if piped else _evenly(records):
        yield table_of_records(source, [*batch, (0, witness)], task.columns), range(len(batch))
        for _, record in batch if piped else ():
            _observe(witness, record, task)


def _observe(witness: dict[str, str], record: Mapping[str, Any], task: Task) -> None:
    """Keep, of each column met so far, the cell that says most about its commas."""

    def telling(cell: str) -> int:
        return 2 if has_decimal_commas([cell]) else int("." in cell or cell.count(",") > 1)

    for key, value in record.items():
        name = spelling(key)
        known = witness.setdefault(name, "")
        numeric = task.range if name == spelling(task.label_column) else task.kind == "numbers"
        if numeric and isinstance(value, str) and telling(value.strip()) > telling(known):
            witness[name] = value.strip()


def _evenly(records: Iterator[Record]) -> Iterator[list[Record]]:
    while batch := list(islice(records, _BATCH)):
        yield batch


def _as_they_come(records: Iterator[Record]) -> Iterator[list[Record]]:
    """Whatever has arrived, so that a slow producer's row is not kept waiting for a full batch."""
    waiting: queue.Queue[Record | Exception | None] = queue.Queue(_BATCH)

    def read() -> None:
        try:
            for record in records:
                waiting.put(record)
            waiting.put(None)
        except Exception as error:  # raised again below, after the rows before it
            waiting.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        items = [waiting.get(), *(waiting.get() for _ in range(min(_BATCH - 1, waiting.qsize())))]
        if batch := [item for item in items if isinstance(item, tuple)]:
            yield batch
        if isinstance(items[-1], Exception):
            raise items[-1]
        if items[-1] is None:
            return
