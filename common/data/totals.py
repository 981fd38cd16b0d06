"""A spreadsheet's last row of totals, which would pass for an example and upset every column's scale."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from fewfed.common.data.numbers import numbers_in
from fewfed.common.data.table import Table

_TITLE = re.compile(r"(grand )?(totals?|sum|average|mean):?", re.IGNORECASE)


def without_totals(table: Table) -> Table:
    """Every number in such a row is the sum of its column or, beside a title, the mean."""
    *rows, last = table.rows
    titled = any(_TITLE.fullmatch(cell.strip()) for cell in last)

    def sums() -> Iterator[bool]:
        for at, cell in enumerate(last):
            if len(own := numbers_in([cell.strip()])[0] or []) > 1:
                yield False
            elif own and own[0] and not math.isnan(own[0]):
                read = numbers_in([row[at].strip() for row in table.rows])
                *values, total = [each[0] for each in read if each and not math.isnan(each[0])] or own
                wanted = [sum(values), *[sum(values) / max(1, len(values))] * titled]
                yield any(math.isclose(each, total, rel_tol=0.005) for each in wanted)

    found = 0
    for fits in sums() if len(rows) >= 5 else ():
        if not fits:
            return table
        found += 1
    if found + titled < 2:
        return table
    note = f"Skipped {table.source}, row {table.numbers[-1]}, which totals the rows above it."
    return replace(table, rows=rows, numbers=table.numbers[:-1], notes=(*table.notes, note))
