"""A file or a pipe as small tables, in memory that does not grow."""

import queue
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from fewfed.common.data.cells import spelling
from fewfed.common.data.lines import is_pipe
from fewfed.common.data.table import Table, read_records, table_of_records
from fewfed.common.portable.numbers import decimal_mark
from fewfed.common.recipe.schema import Task

Record = tuple[int, dict[str, Any]]
_BATCH = 256


def batches(source: str, task: Task, encoding: str) -> Iterator[tuple[Table, range]]:
    """Tables, and their rows that count. Two last rows sum up the rest of the file, so that a row
    is read the same wherever the batches fall.
    """
    evidence: dict[str, dict[str, str]] = {".": {}, ",": {}}
    notes: list[str] = []
    piped, told = is_pipe(source), 0
    for _, record in () if piped else read_records(source, task.columns, encoding, notes):
        _observe(evidence, record, task)
    records = read_records(source, task.columns, encoding, notes if piped else [])
    for batch in _as_they_come(records) if piped else iter(lambda: list(islice(records, _BATCH)), []):
        table = table_of_records(source, [*batch, *((0, row) for row in evidence.values())], task.columns)
        new = tuple(notes[told:])
        told += len(new)
        yield replace(table, notes=new), range(len(batch))
        for _, record in batch if piped else ():
            _observe(evidence, record, task)


def _observe(evidence: dict[str, dict[str, str]], record: Mapping[str, Any], task: Task) -> None:
    """Keep every column met so far and, for each decimal mark, a cell of it that proves the mark."""
    label = spelling(task.label_column)
    for key, value in record.items():
        name = spelling(key)
        evidence["."].setdefault(name, "")
        numeric = task.range if name == label else task.kind == "numbers"
        if numeric and isinstance(value, str) and (mark := decimal_mark(value.strip())):
            evidence[mark][name] = value.strip()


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
