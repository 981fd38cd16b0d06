"""Read and check all of a recipe's data, and deal it out."""

import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fewfed.common.data.examples import Example, classes_in, inputs_of, label_key
from fewfed.common.data.inputs import kind_of, length_of, stored_examples
from fewfed.common.data.table import Table, read_table
from fewfed.common.errors import InputError, listed
from fewfed.common.messages import SERVER
from fewfed.common.recipe.reading import settled
from fewfed.common.recipe.schema import EVERY_COLUMN, MOST_CLASSES, Recipe, Split, Task
from fewfed.common.seeds import sample
from fewfed.deploy.split import deal


@dataclass(frozen=True)
class Dataset:
    recipe: Recipe  # with what the data decides filled in
    shares: dict[str, list[Example]]  # by holder, hidden labels blanked
    test: list[Example]
    hidden: dict[str, list[int]]  # each share's true classes, -1 if unknown; only ever reported
    skipped: list[str]  # a sentence on each broken file
    unseen: Sequence[list[Example]] = ()  # the test rows of each owner who has no device, in file order

    def digest(self) -> str:
        parts = {**self.shares, "": self.test}
        plain = {name: [(each.inputs, each.label) for each in examples] for name, examples in parts.items()}
        return hashlib.sha256(json.dumps(plain).encode()).hexdigest()


def load_dataset(recipe: Recipe) -> Dataset:
    task, data, split = recipe.task, recipe.data, recipe.split
    if data.train is None:
        raise InputError("The recipe lacks 'data.train'. Add it, or reach real devices with --fleet.")
    named = [column for column in task.columns if column != EVERY_COLUMN]
    needed = [*named, task.label_column]
    # Devices need no label column where the labels are elsewhere or there are to be none.
    labels_optional = data.server is not None or split.labels == 0 or recipe.rounds == 0
    train = _filled(read_table(data.train, named if labels_optional else needed, encoding=data.encoding))
    train = train.with_column(task.label_column)
    server = _filled(read_table(data.server, needed, encoding=data.encoding)) if data.server else None
    recipe = _settled(recipe, train, server)
    task, skipped = recipe.task, []

    def examples(table: Table, most: int | None = None, purpose: str = "") -> dict[int, Example]:
        usable, faults = _examples(table, task, sample(len(table.rows), most, recipe.seed, purpose))
        skipped.extend(faults)
        return usable

    dealt = examples(train, split.rows, "rows")
    owners = train.column(split.by) if split.by else None
    rows, owners = list(dealt.values()), owners and [owners[row] for row in dealt]
    shares = deal(
        rows, split, recipe.seed, owners, partial(_picked, recipe) if split.pick != "random" else None
    )
    if server:
        shares[SERVER] = [*shares.get(SERVER, []), *examples(server).values()]
    _require_a_teacher(recipe, shares)
    test, faults = _test_rows(recipe)
    numbers = {name: number for number, name in enumerate(task.classes)}
    truth = {example.inputs: numbers.get(example.label or "", -1) for example in dealt.values()}
    hidden = {name: [truth.get(example.inputs, -1) for example in share] for name, share in shares.items()}
    return Dataset(recipe, shares, test, hidden, skipped + faults, _unseen(recipe, owners or []))


def _picked(recipe: Recipe, examples: Sequence[Example], count: int) -> list[int]:
    from fewfed.deploy.commands.suggest import picked_gold  # which needs torch

    return picked_gold(recipe, examples, count)


def _unseen(recipe: Recipe, members: Collection[str]) -> list[list[Example]]:
    data, by = recipe.data, recipe.split.by
    if not (recipe.personal.shots and by and data.test):
        return []
    table = read_table(data.test, recipe.task.columns, encoding=data.encoding, hub_split="test").with_column(
        by
    )
    owners, known = list(map(label_key, table.column(by))), {"", *map(label_key, members)}
    strangers = [row for row, owner in enumerate(owners) if owner not in known]
    groups: dict[str, list[Example]] = {}
    for row, example in stored_examples(table, recipe.task, strangers)[0].items():
        groups.setdefault(owners[row], []).append(example)
    return list(groups.values())


def fleet_dataset(recipe: Recipe) -> Dataset:
    """For real devices, which hold their own data."""
    if recipe.data.train or recipe.split != Split():
        raise InputError("Real devices hold their own data. Remove data.train and [split] from the recipe.")
    data, shares, skipped = recipe.data, {}, list[str]()
    if data.server:
        named = [column for column in recipe.task.columns if column != EVERY_COLUMN]
        server = _filled(read_table(data.server, [*named, recipe.task.label_column], encoding=data.encoding))
        recipe = _settled(recipe, server, None)
        usable, skipped = _examples(server, recipe.task, list(range(len(server.rows))))
        shares[SERVER] = list(usable.values())
    else:
        recipe = spelt_out(recipe)
    test, faults = _test_rows(recipe)
    return Dataset(recipe, shares, test, {}, skipped + faults)


def spelt_out(recipe: Recipe) -> Recipe:
    """Settled with no data to look at."""
    task = recipe.task
    lacking = {
        "the classes, under [task.labels]": len(task.labels) < 2 and not task.range,
        "the columns, in task.inputs": EVERY_COLUMN in task.columns,
        'task.kind: "text", "image" or "numbers"': not (task.kind or task.template),
    }
    if wanted := next((what for what, lacks in lacking.items() if lacks), None):
        raise InputError(f"With no data to look at, the recipe must give {wanted}. Add that.")
    length = task.length or (1 if task.kind == "numbers" else None)
    return settled(recipe, kind=task.kind or "text", length=length, labels=_labels(task, []))


def _test_rows(recipe: Recipe) -> tuple[list[Example], list[str]]:
    task, data = recipe.task, recipe.data
    if not data.test:
        return [], []
    needed = [*task.columns, task.label_column]
    table = _filled(read_table(data.test, needed, encoding=data.encoding, hub_split="test"))
    _require_labels(table, task.label_column)
    usable, faults = _examples(table, task, sample(len(table.rows), data.test_rows, recipe.seed, "test"))
    return list(usable.values()), faults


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
    if task.range:
        return {}
    renamed = {label_key(old): new for old, new in task.renamed.items()}
    cells = (cell for table in tables for cell in table.column(task.label_column))
    cells = (renamed.get(label_key(cell), cell) for cell in cells)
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
    usable, faults = stored_examples(table, task, rows)
    if not any(map(any, inputs_of(table, task.columns))):
        raise InputError(f"{table.source} has nothing under {listed(task.columns)}. Name the right column.")
    if not usable:
        raise InputError(f"No image could be read. {faults[0]} Paths are relative to {table.folder}.")
    return usable, faults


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
    if recipe.needs_labels and not any(row.label for rows in shares.values() for row in rows):
        raise InputError(
            "No row has a label, so there is nothing to learn from. Label some rows, "
            'or use method "auto" with a template.'
        )
