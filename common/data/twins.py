"""Several files as one set of rows, where a row that was labelled in one may also stand in another."""

from collections import defaultdict
from collections.abc import Sequence

from fewfed.common.data.examples import Inputs
from fewfed.common.data.inputs import stored_examples
from fewfed.common.data.table import Table
from fewfed.common.recipe.schema import Task

Place = tuple[int, int]  # a table, and a row of it


def places_in(tables: Sequence[Table]) -> list[Place]:
    return [(at, row) for at, table in enumerate(tables) for row in range(len(table.rows))]


def without_twins(tables: Sequence[Table], task: Task) -> list[Place]:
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
            if twins := labelled_alike or alike.get((other, inputs, None)):
                replaced.add((other, twins.pop()))
    return [place for place in places_in(tables) if place not in replaced]
