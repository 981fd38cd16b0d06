"""Read and check all of a recipe's data, and deal it out."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fewfed.common.data.examples import Example, classes_in, examples_of
from fewfed.common.data.inputs import kind_of, length_of, stored_inputs
from fewfed.common.data.table import Table, read_table
from fewfed.common.errors import InputError, listed
from fewfed.common.messages import SERVER
from fewfed.common.recipe.reading import settled
from fewfed.common.recipe.schema import EVERY_COLUMN, MOST_CLASSES, Recipe, Task
from fewfed.deploy.split import deal, sample


@dataclass(frozen=True)
class Dataset:
    recipe: Recipe  # with what the data decides filled in
    shares: dict[str, list[Example]]  # by holder, hidden labels blanked
    test: list[Example]
    hidden: dict[str, list[int]]  # each share's true classes, -1 if unknown; only ever reported
    skipped: list[str]  # a sentence on each broken file

    def digest(self) -> str:
        parts = {**self.shares, "": self.test}
        plain = {name: [(each.inputs, each.label) for each in examples] for name, examples in parts.items()}
        return hashlib.sha256(json.dumps(plain).encode()).hexdigest()


def load_dataset(recipe: Recipe) -> Dataset:
    task, data, split = recipe.task, recipe.data, recipe.split
    named = [column for column in task.columns if column != EVERY_COLUMN]
    needed = [*named, task.label_column]
    # Devices need no label column where the labels are elsewhere or there are to be none.
    labels_optional = data.server is not None or split.labels == 0
    train = _filled(read_table(data.train, named if labels_optional else needed, encoding=data.encoding))
    if not train.has(task.label_column):
        rows = [[*row, ""] for row in train.rows]
        train = Table(train.source, [*train.header, task.label_column], rows, train.numbers)
    server = _filled(read_table(data.server, needed, encoding=data.encoding)) if data.server else None
    recipe = _settled(recipe, train, server)
    task, skipped = recipe.task, []

    def examples(table: Table, most: int | None = None, purpose: str = "") -> dict[int, Example]:
        usable, faults = _examples(table, task, sample(len(table.rows), most, recipe.seed, purpose))
        skipped.extend(faults)
        return usable

    dealt = examples(train, split.rows, "rows")
    owners = train.column(split.by) if split.by else None
    shares = deal(list(dealt.values()), split, recipe.seed, owners and [owners[row] for row in dealt])
    if server:
        shares[SERVER] = [*shares.get(SERVER, []), *examples(server).values()]
    _require_a_teacher(recipe, shares)
    test = {}
    if data.test:
        table = _filled(read_table(data.test, needed, encoding=data.encoding, hub_split="test"))
        _require_labels(table, task.label_column)
        test = examples(table, data.test_rows, "test")
    numbers = {name: number for number, name in enumerate(task.classes)}
    truth = {example.inputs: numbers.get(example.label or "", -1) for example in dealt.values()}
    hidden = {name: [truth.get(example.inputs, -1) for example in share] for name, share in shares.items()}
    return Dataset(recipe, shares, list(test.values()), hidden, skipped)


def _filled(table: Table) -> Table:
    if not table.rows:
        raise InputError(f"{table.source} has a header and no rows. Add some, or check the path.")
    return table


def _settled(recipe: Recipe, train: Table, server: Table | None) -> Recipe:
    task, inputs = recipe.task, recipe.task.inputs
    if inputs and EVERY_COLUMN in inputs:
        inputs = sorted(train.columns_but([task.label_column, recipe.split.by or ""]), key=str.casefold)
    kind = task.kind or ("text" if task.template else kind_of(train, inputs or []))
    length = task.length or (length_of(train, inputs or []) if kind == "numbers" else None)
    labels = _labels(task, filter(None, [train, server]))
    return settled(recipe, inputs=inputs, kind=kind, length=length, labels=labels)


def _labels(task: Task, tables: Iterable[Table]) -> dict[str, list[str]]:
    cells = (cell for table in tables for cell in table.column(task.label_column))
    labels = task.labels or {name: [name.replace("_", " ")] for name in classes_in(cells)}
    if not 2 <= len(labels) <= MOST_CLASSES:
        raise InputError(
            f"A classifier needs 2 to {MOST_CLASSES} classes, and this recipe has {len(labels)} "
            f"({listed(labels, most=3) or 'no labels'}). "
            "Check task.label_column, or list them in [task.labels]."
        )
    return labels


def _examples(table: Table, task: Task, rows: list[int]) -> tuple[dict[int, Example], list[str]]:
    """Every row's label is checked, but only these rows' images are opened."""
    read = examples_of(table, task.columns, task.label_column, task.classes)
    if not any(any(example.inputs) for example in read):
        raise InputError(f"{table.source} has nothing under {listed(task.columns)}. Name the right column.")
    usable, faults = stored_inputs(table, task, rows)
    if not usable:
        raise InputError(f"No image could be read. {faults[0]} Paths are relative to {table.folder}.")
    return {row: Example(inputs, read[row].label) for row, inputs in usable.items()}, faults


def _require_labels(test: Table, column: str) -> None:
    for number, row, label in zip(test.numbers, test.rows, test.column(column), strict=True):
        if label.strip():
            continue
        if Path(test.source).is_dir():
            raise InputError(
                f"{test.folder / row[0]} has no label. Move it into its class's folder, or away."
            )
        raise InputError(f"{test.source}, row {number} has no label. Label or remove every such test row.")


def _require_a_teacher(recipe: Recipe, shares: dict[str, list[Example]]) -> None:
    teaches_itself = recipe.task.prompted and recipe.stages != ["gold"]
    if (
        (recipe.rounds or "moments" in recipe.stages)
        and not teaches_itself
        and not any(row.label for rows in shares.values() for row in rows)
    ):
        raise InputError(
            "No row has a label, so there is nothing to learn from. Label some rows, "
            'or use method "auto" with a template.'
        )
