"""`fewfed device feed`: send a file or standard input to the running worker, in memory that does not grow."""

import json
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from fewfed.client.held.intake import MOST_BYTES
from fewfed.common.data.cells import spelling
from fewfed.common.data.examples import Example
from fewfed.common.data.inputs import stored_examples
from fewfed.common.data.lines import is_pipe
from fewfed.common.data.numbers import has_decimal_commas
from fewfed.common.data.table import read_records, table_of_records
from fewfed.common.errors import InputError, RunError
from fewfed.common.link import calling
from fewfed.common.recipe.schema import Task
from fewfed.deploy.board.folder import DeviceFolder

Record = tuple[int, dict[str, Any]]
_BATCH = 256
_PATIENCE_S = 3600  # for one batch to be judged


@dataclass
class Fed:
    judged: int = 0
    labelled: int = 0
    stored: int = 0


def feed(folder: DeviceFolder, source: str, encoding: str, say: Callable[[str], None]) -> Fed:
    """A file is checked whole before a row of it is sent."""
    own, fed = folder.read_settings().own, Fed()
    assert own is not None
    try:
        with calling(folder.socket, "Feed", _PATIENCE_S) as call:
            fed.stored = json.loads(call(b"[]"))["stored"]
            witness: dict[str, str] = {}
            if not is_pipe(source):
                for _, record in read_records(source, own.task.columns, encoding):
                    _observe(witness, record, own.task)
                for _ in _examples(source, own.task, encoding, witness, lambda _: None):
                    pass
            for examples in _examples(source, own.task, encoding, witness, say):
                for request, sent in _requests(examples, own.task):
                    fed.stored = json.loads(call(request))["stored"]
                    fed.judged += len(sent)
                    fed.labelled += sum(example.label is not None for example in sent)
    except InputError as error:
        raise InputError(f"{error} {_so_far(fed)}") from None
    except ConnectionError as error:
        raise RunError(
            f"Cannot feed {folder.path}: {error}. {_so_far(fed)} Start it with `fewfed device up`, "
            f"or see {folder.logs}."
        ) from None
    return fed


def _so_far(fed: Fed) -> str:
    return f"Rows taken before it: {fed.judged:,}." if fed.judged else "No row was taken."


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


def _examples(
    source: str, task: Task, encoding: str, witness: dict[str, str], say: Callable[[str], None]
) -> Iterator[list[Example]]:
    """The `witness` row joins each batch, so that a row is read the same wherever the batches fall."""
    records = read_records(source, task.columns, encoding)
    for batch in _as_they_come(records) if is_pipe(source) else _evenly(records):
        table = table_of_records(source, [*batch, (0, witness)], task.columns)
        usable, faults = stored_examples(table, task, range(len(batch)))
        for fault in faults:
            say(f"Skipped {fault}")
        for _, record in batch if is_pipe(source) else ():
            _observe(witness, record, task)
        yield list(usable.values())


def _requests(examples: list[Example], task: Task) -> Iterator[tuple[bytes, list[Example]]]:
    names = [*task.columns, task.label_column]
    request = json.dumps([dict(zip(names, [*each.inputs, each.label], strict=True)) for each in examples])
    if len(request) <= MOST_BYTES or len(examples) == 1:
        yield request.encode(), examples
    else:
        yield from _requests(examples[: len(examples) // 2], task)
        yield from _requests(examples[len(examples) // 2 :], task)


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
