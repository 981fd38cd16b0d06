"""Read and check all of a recipe's data, and deal it out."""

import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from fewfed.common.data.cells import MissingColumnError
from fewfed.common.data.classes import find_classes, holds_labels
from fewfed.common.data.combining import Place, places_in, read_tables, with_labels, without_duplicates
from fewfed.common.data.examples import Example, is_unlabelled, label_key
from fewfed.common.data.inputs import stored_examples
from fewfed.common.data.pictures import thumbnail_of
from fewfed.common.data.roles import describe
from fewfed.common.data.table import Table
from fewfed.common.data.windows import windowed
from fewfed.common.errors import InputError, listed
from fewfed.common.protocol.payload import SERVER
from fewfed.common.recipe.reading import settled
from fewfed.common.recipe.schema import EVERY_COLUMN, MOST_CLASSES, Files, Recipe, Split, Task
from fewfed.common.seeds import sample
from fewfed.deploy.simulation.split import deal
from fewfed.deploy.workflows.suggest import picked_gold


@dataclass(frozen=True)
class Dataset:
    recipe: Recipe  # with what the data decides filled in
    shares: dict[str, list[Example]]  # by device, hidden labels blanked
    test: list[Example]
    hidden: dict[str, list[int]]  # each share's true classes, -1 if unknown; only ever reported
    skipped: list[str]  # a sentence on each broken file
    unseen: Sequence[list[Example]] = ()  # the test rows of each owner who has no device, in file order
    notes: Sequence[str] = ()  # sentences on what was left out, or read as no label

    def digest(self) -> str:
        parts = {**self.shares, "": self.test}
        plain = {
            name: [([*map(thumbnail_of, each.inputs)], each.label) for each in examples]
            for name, examples in parts.items()
        }
        return hashlib.sha256(json.dumps(plain).encode()).hexdigest()


def load_dataset(recipe: Recipe) -> Dataset:
    data, split = recipe.data, recipe.split
    if data.train is None:
        raise InputError("The recipe lacks 'data.train'. Add it, or reach real devices with --fleet.")
    # Devices need no label column where the labels are elsewhere or there are to be none.
    train = _tables(recipe, data.train, labelled=not (data.server or split.labels == 0 or recipe.rounds == 0))
    server = _tables(recipe, data.server or [])
    recipe, notes = _settled(recipe, train, server)
    dealt, skipped = _examples(train, recipe, split.rows, "rows")
    columns = [table.column(split.by) for table in train if split.by]
    owners = [columns[at][row] for at, row in dealt] if columns else None
    pick = partial(picked_gold, recipe) if split.pick != "random" else None
    shares = deal(list(dealt.values()), split, recipe.seed, owners, pick)
    notes += [note for table in train for note in table.notes]
    dataset = _completed(Dataset(recipe, shares, [], {}, skipped, notes=notes), server, owners or [])
    if recipe.needs_labels and not any(row.label for rows in dataset.shares.values() for row in rows):
        raise InputError(
            "No row has a label, so there is nothing to learn from. Label some rows. For text, "
            'method "auto" can also start from a template, or from task.names = true and classes that '
            "[task.labels] describes in words."
        )
    numbers = {name: number for number, name in enumerate(recipe.task.classes)}
    truth = {example.inputs: numbers.get(example.label or "", -1) for example in dealt.values()}
    hidden = {name: [truth.get(row.inputs, -1) for row in rows] for name, rows in dataset.shares.items()}
    return replace(dataset, hidden=hidden)


def _completed(dataset: Dataset, server: Sequence[Table], owners: Collection[str] | None = None) -> Dataset:
    """With the server's rows and the test rows."""
    recipe, shares, data = dataset.recipe, dataset.shares, dataset.recipe.data
    own, skipped = _examples(server, recipe)
    tests = _tests(recipe)
    test, faults = _examples(tests, recipe, data.test_rows, "test")
    return replace(
        dataset,
        shares=shares | {SERVER: [*shares.get(SERVER, []), *own.values()]} if server else shares,
        test=list(test.values()),
        skipped=dataset.skipped + skipped + faults,
        unseen=() if owners is None else _unseen(recipe, tests, owners),
        notes=[*dataset.notes, *(note for table in (*server, *tests) for note in table.notes)],
    )


def _unseen(recipe: Recipe, tests: Sequence[Table], members: Collection[str]) -> list[list[Example]]:
    if not (recipe.personal.shots and (by := recipe.split.by)):
        return []
    known, groups = {"", *map(label_key, members)}, dict[str, list[Example]]()
    for table in tests:
        owners = list(map(label_key, table.with_column(by).column(by)))
        unseen = [row for row, owner in enumerate(owners) if owner not in known]
        for row, example in stored_examples(table, recipe.task, unseen)[0].items():
            groups.setdefault(owners[row], []).append(example)
    return list(groups.values())


def fleet_dataset(recipe: Recipe) -> Dataset:
    """For real devices, which hold their own data."""
    if recipe.data.train or recipe.split != Split():
        raise InputError("Real devices hold their own data. Remove data.train and [split] from the recipe.")
    server = _tables(recipe, recipe.data.server or [])
    recipe, notes = _settled(recipe, server, []) if server else (spelt_out(recipe), [])
    return _completed(Dataset(recipe, {}, [], {}, [], notes=notes), server)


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
    if len(task.labels) > MOST_CLASSES:
        raise InputError(f"A classifier has at most {MOST_CLASSES} classes. Remove some from [task.labels].")
    return settled(recipe, kind=task.kind or "text", length=length)


def _tables(recipe: Recipe, sources: Files, *, labelled: bool = True) -> list[Table]:
    named, label = [name for name in recipe.task.columns if name != EVERY_COLUMN], recipe.task.label_column
    try:
        tables = read_tables(sources, named, label if labelled else None, recipe.data.encoding)
    except MissingColumnError:
        if not (recipe.task.names and recipe.task.classes):  # which make a model without labels
            raise
        tables = read_tables(sources, named, None, recipe.data.encoding)
        if holds_labels(tables, recipe.task.classes):  # under another name
            raise
    return with_labels(windowed(tables, recipe.task, by=recipe.split.by), label)


def _tests(recipe: Recipe) -> list[Table]:
    """Every row has a label. A log is seldom labelled throughout, so its other windows are left out."""
    task, data, label = recipe.task, recipe.data, recipe.task.label_column
    if not task.window:
        tests = read_tables(data.test or [], [*task.columns, label], None, data.encoding, "test")
        for table in tests:
            _require_labels(table, task)
        return tests
    logs = read_tables(data.test or [], task.columns, label, data.encoding, "test")
    unlabelled = is_unlabelled(task)
    tests = with_labels(windowed(logs, task, by=recipe.split.by), label)
    tests = [
        each.only([at for at, cell in enumerate(each.column(label)) if not unlabelled(cell)])
        for each in tests
    ]
    if tests and not any(table.rows for table in tests):
        raise InputError(f"No window of {tests[0].source} has a label. Label longer stretches of it.")
    return tests


def _settled(recipe: Recipe, train: Sequence[Table], server: Sequence[Table]) -> tuple[Recipe, list[str]]:
    """With what the recipe leaves to the data, and sentences on what was made of it."""
    task, keys, notes = recipe.task, dict[str, Any](), []
    label, choose = task.label_column, EVERY_COLUMN in task.columns
    named = [name for name in (*task.columns, *task.categories) if name != EVERY_COLUMN]
    keys["kind"] = kind = task.kind or ("text" if task.template else "numbers" if task.categories else None)
    if choose or kind in (None, "numbers"):
        found = describe(train, label, named=named, choose=choose, kind=kind, owner=recipe.split.by)
        given = task.model_dump(include={"length", "categories"}, exclude_unset=True, exclude_none=True)
        keys = found.task | given
        words = any(not (each.numeric or each.why) for each in found.columns[1:])
        if words and keys["kind"] == "numbers" and not (kind or choose):  # with no network to read them
            keys = {"kind": "text"}
        if choose:
            notes += [f"Left out the column {each.name!r}: {each.why}." for each in found.columns if each.why]
    if not task.range:
        classes, keys["unlabelled"] = find_classes([*train, *server], task)
        keys["labels"] = task.labels or {name: [name.replace("_", " ")] for name in classes}
        if keys["unlabelled"] != task.unlabelled:
            notes.append(f"Read as no label: {listed(keys['unlabelled'])}. List any class in [task.labels].")
    return settled(recipe, **keys), notes


def _examples(
    tables: Sequence[Table], recipe: Recipe, most: int | None = None, purpose: str = ""
) -> tuple[dict[Place, Example], list[str]]:
    """Of a sample of the rows. Every row's label is checked, but only the sample's images are opened."""
    task = recipe.task
    places = places_in(tables) if purpose == "test" else without_duplicates(tables, task)
    places = [places[each] for each in sample(len(places), most, recipe.seed, purpose)]
    usable, skipped = dict[Place, Example](), []
    for at, table in enumerate(tables):
        rows = [row for own, row in places if own == at]
        examples, faults = stored_examples(table, task, rows)
        if rows and not examples:
            paths = f" Paths are relative to {table.folder}." * (task.kind == "image")
            raise InputError(f"No row of {table.source} can be used. Skipped {faults[-1]}{paths}")
        usable |= {(at, row): example for row, example in examples.items()}
        skipped += faults
    return usable, skipped


def _require_labels(test: Table, task: Task) -> None:
    unlabelled = is_unlabelled(task)
    for at, (row, label) in enumerate(zip(test.rows, test.column(task.label_column), strict=True)):
        if unlabelled(label) and Path(test.source).is_dir():
            raise InputError(f"{test.folder / row[0]} has no label. Move it to its class's folder, or away.")
        if unlabelled(label) and any(row):
            raise InputError(f"{test.where(at)} has no label. Label or remove every such test row.")
