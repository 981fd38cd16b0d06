"""Read and check all of a recipe's data, and deal it out."""

import hashlib
import json
from dataclasses import astuple, dataclass

from fewfed.common.data.examples import Example, classes_in, examples_of
from fewfed.common.data.table import Table, read_table
from fewfed.common.errors import InputError, listed
from fewfed.common.messages import SERVER
from fewfed.common.recipe.schema import MOST_CLASSES, Recipe
from fewfed.deploy.split import deal, sample


@dataclass(frozen=True)
class Dataset:
    recipe: Recipe  # with its classes filled in
    shares: dict[str, list[Example]]  # by holder, hidden labels blanked
    test: list[Example]

    def digest(self) -> str:
        parts = {**self.shares, "": self.test}
        plain = {name: [astuple(example) for example in examples] for name, examples in parts.items()}
        return hashlib.sha256(json.dumps(plain).encode()).hexdigest()


def load_dataset(recipe: Recipe) -> Dataset:
    task, data, split = recipe.task, recipe.data, recipe.split
    needed = [*task.columns, task.label_column]
    # Devices need no label column where the labels are elsewhere or there are to be none.
    labels_optional = data.server is not None or split.labels == 0
    train = read_table(data.train, task.columns if labels_optional else needed, encoding=data.encoding)
    if not train.has(task.label_column):
        rows = [[*row, ""] for row in train.rows]
        train = Table(train.source, [*train.header, task.label_column], rows, train.numbers)
    server = read_table(data.server, needed, encoding=data.encoding) if data.server else None

    if not task.labels:
        cells = [cell for table in (train, server) if table for cell in table.column(task.label_column)]
        task = task.model_copy(
            update={"labels": {name: [name.replace("_", " ")] for name in classes_in(cells)}}
        )
    if not 2 <= len(task.classes) <= MOST_CLASSES:
        raise InputError(
            f"A classifier needs 2 to {MOST_CLASSES} classes, and this recipe has {len(task.classes)} "
            f"({listed(task.classes, most=3) or 'no labels'}). "
            "Check task.label_column, or list them in [task.labels]."
        )

    def examples(table: Table) -> list[Example]:
        if not table.rows:
            raise InputError(f"{table.source} has a header and no rows. Add some, or check the path.")
        read = examples_of(table, task.columns, task.label_column, task.classes)
        if not any(any(example.inputs) for example in read):
            raise InputError(
                f"{table.source} has no text under {listed(task.columns)}. Name the right column."
            )
        return read

    shares = deal(examples(train), split, recipe.seed, train.column(split.by) if split.by else None)
    if server:
        shares[SERVER] = shares.get(SERVER, []) + examples(server)
    teaches_itself = task.prompted and recipe.stages != ["gold"]
    if (
        recipe.rounds
        and not teaches_itself
        and not any(row.label for share in shares.values() for row in share)
    ):
        raise InputError(
            "No row has a label, so there is nothing to learn from. Label some rows, "
            'or use method "auto" with a template.'
        )
    test = []
    if data.test:
        table = read_table(data.test, needed, encoding=data.encoding, hub_split="test")
        test = examples(table)
        if blank := [number for number, row in zip(table.numbers, test, strict=True) if row.label is None]:
            raise InputError(
                f"{data.test}, row {blank[0]} has no label. Label or remove every such test row."
            )
        test = [test[row] for row in sample(len(test), data.test_rows, recipe.seed, "test")]
    return Dataset(recipe.changed(task=task), shares, test)
