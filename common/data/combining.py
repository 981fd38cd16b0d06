"""Several files as one set of rows, without their rows of totals or the rows that they share."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from fewfed.common.data.cells import MissingColumnError
from fewfed.common.data.examples import Inputs
from fewfed.common.data.inputs import stored_examples
from fewfed.common.data.numbers import numbers_in
from fewfed.common.data.readings import span_columns
from fewfed.common.data.table import Table, read_table
from fewfed.common.errors import InputError
from fewfed.common.recipe.schema import Task

Place = tuple[int, int]  # a table, and a row of it
_TITLE = re.compile(r"(grand )?(totals?|sum|average|mean):?", re.IGNORECASE)


def read_tables(
    sources: Sequence[str], needed: Sequence[str], label: str | None, encoding: str, split: str = "train"
) -> list[Table]:
    """Each has rows, and the `needed` columns. At least one has the `label` column."""
    sources, tables, lacking = [sources] if isinstance(sources, str) else sources, [], 0
    for source in sources:
        read = partial(read_table, source, encoding=encoding, hub_split=split)
        try:
            table = read([*needed, label] if label else needed)
        except MissingColumnError as error:
            if error.column != label and len(sources) > 1:  # a log's labels may be in a file of spans
                with suppress(InputError):
                    if span_columns(table := read([label] if label else [])):
                        tables.append(table)
                        continue
            if error.column != label or (lacking := lacking + 1) == len(sources):
                raise
            table = read(needed)
        if not table.rows:
            raise InputError(f"{table.source} has a header and no rows. Add some, or check the path.")
        tables.append(_without_totals(table))
    return tables


def with_labels(tables: Sequence[Table], label: str) -> list[Table]:
    """A pool may lack that column. Among several files it is named, in case the name was misspelt."""
    labelled = []
    for table in tables:
        if len(tables) > 1 and not table.has(label):
            note = f"{table.source} has no column {label!r}, so its rows are unlabelled."
            table = replace(table, notes=(*table.notes, note))
        labelled.append(table.with_column(label))
    return labelled


def _without_totals(table: Table) -> Table:
    """A spreadsheet's last rows of totals would pass for examples, and upset every column's scale."""
    source, rows, numbers = table.source, table.rows, table.numbers
    for end in range(max(5, len(rows) - 3), len(rows)):
        if all(_totals(row, rows[:end]) for row in rows[end:]):
            notes = (f"Skipped {source}, row {at}, which totals the rows above it." for at in numbers[end:])
            return replace(table.only(range(end)), notes=(*table.notes, *notes))
    return table


def _totals(last: list[str], rows: Sequence[list[str]]) -> bool:
    """Every number in such a row is the sum of its column or, beside a title, the mean."""
    signs = titled = int(any(_TITLE.fullmatch(cell.strip()) for cell in last))
    for at, cell in enumerate(last):
        if len(own := numbers_in([cell.strip()])[0] or []) > 1:
            return False
        if own and own[0] and not math.isnan(own[0]):
            read = numbers_in([row[at].strip() for row in (*rows, last)])
            *values, total = [each[0] for each in read if each and not math.isnan(each[0])] or own
            wanted = [sum(values), *[sum(values) / max(1, len(values))] * titled]
            if not any(math.isclose(each, total, rel_tol=0.005) for each in wanted):
                return False
            signs += 1
    return signs >= 2


def places_in(tables: Sequence[Table]) -> list[Place]:
    return [(at, row) for at, table in enumerate(tables) for row in range(len(table.rows))]


def without_duplicates(tables: Sequence[Table], task: Task) -> list[Place]:
    """Every row but those that a labelled row of another file replaces: one in each, unlabelled or alike."""
    if len(tables) == 1:
        return places_in(tables)
    alike = defaultdict[tuple[int, Inputs, str | None], list[int]](list)
    labelled = []
    for at, table in enumerate(tables):
        for row, example in stored_examples(table, task)[0].items():
            inputs = tuple(" ".join(cell.split()) for cell in example.inputs)
            alike[at, inputs, example.label].append(row)
            labelled += [(at, row, inputs, example.label)] * (example.label is not None)
    replaced = set[Place]()
    for at, row, inputs, label in labelled:
        for other in () if (at, row) in replaced else set(range(len(tables))) - {at}:
            labelled_alike = alike.get((other, inputs, label)) if other > at else None
            if copies := labelled_alike or alike.get((other, inputs, None)):
                replaced.add((other, copies.pop()))
    return [place for place in places_in(tables) if place not in replaced]
