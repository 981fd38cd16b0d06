"""A spreadsheet's last rows of totals, which would pass for an example and upset every column's scale."""

import math
import re
from collections.abc import Sequence

from fewfed.common.data.numbers import numbers_in
from fewfed.common.data.table import Table

_TITLE = re.compile(r"(grand )?(totals?|sum|average|mean):?", re.IGNORECASE)


def without_totals(table: Table) -> Table:
    count = len(table.rows)
    for end in range(max(5, count - 3), count):
        if all(_totals(row, table.rows[:end]) for row in table.rows[end:]):
            skipped = [
                f"Skipped {table.source}, row {at}, which totals the rows above it."
                for at in table.numbers[end:]
            ]
            return Table(
                table.source, table.header, table.rows[:end], table.numbers[:end], (*table.notes, *skipped)
            )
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
