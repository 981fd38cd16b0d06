"""What kind of input a table's cells are, and those cells as a model stores them."""

from collections.abc import Iterable, Sequence

from fewfed.common.data.examples import Inputs, inputs_of
from fewfed.common.data.pictures import SUFFIXES, BrokenPictureError, is_embedded, stored_picture
from fewfed.common.data.table import Table
from fewfed.common.errors import InputError, listed
from fewfed.common.recipe.schema import Kind, Task

_GLANCE = 200  # rows


def kind_of(table: Table, columns: Sequence[str]) -> Kind:
    def mostly_pictures(column: str) -> bool:
        cells = [cell.strip() for cell in table.column(column)[:_GLANCE] if cell.strip()]
        pictures = sum(is_embedded(cell) or cell[-5:].casefold().endswith(SUFFIXES) for cell in cells)
        return 2 * pictures > len(cells)

    return "image" if any(map(mostly_pictures, columns)) else "text"


def stored_inputs(
    table: Table, task: Task, rows: Iterable[int] | None = None
) -> tuple[dict[int, Inputs], list[str]]:
    """The usable ones among these rows, by position, and a sentence on each of the others."""
    cells = inputs_of(table, task.columns)
    rows = range(len(cells)) if rows is None else rows
    if task.kind != "image":
        if task.kind == "text" and any(is_embedded(cell) for row in cells[:_GLANCE] for cell in row):
            raise InputError(
                f"{table.source} holds images under {listed(task.columns)}, and the model reads text. "
                'Give inputs = ["image"] and no template.'
            )
        return {row: cells[row] for row in rows}, []
    usable: dict[int, Inputs] = {}
    faults = []
    for row in rows:
        [cell] = cells[row]
        try:
            usable[row] = (stored_picture(cell, table.folder),)
        except BrokenPictureError as error:
            name = f"row {table.numbers[row]}" if is_embedded(cell) or not cell else repr(cell[:200])
            faults.append(f"{table.source}, {name}: {error}.")
    return usable, faults
