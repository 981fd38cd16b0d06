"""`fewfed init`: a recipe from a look at the data."""

import math
import os
import re
import statistics
from pathlib import Path
from typing import Any

import tomli_w

from fewfed.common.data.cells import LABEL_COLUMNS, spelling
from fewfed.common.data.examples import classes_in
from fewfed.common.data.inputs import kind_of, length_of
from fewfed.common.data.numbers import has_decimal_commas, values_in
from fewfed.common.data.table import Table, read_table
from fewfed.common.errors import InputError, listed
from fewfed.common.recipe.reading import HUB_PREFIX
from fewfed.common.recipe.schema import MOST_CLASSES
from fewfed.deploy.pages import render

_MOST_GUESSED_CLASSES = 50
_SENTENCE_WORDS = 3
_SENTIMENTS = {"positive": "great", "negative": "terrible", "neutral": "okay", "good": "good", "bad": "bad"}


def write_recipe(source: str, out: Path, label: str | None, encoding: str, *, on_fleet: bool) -> str:
    """Returns a sentence on what was found."""
    if out.exists():
        raise InputError(f"{out} exists. Name another file, or delete it.")
    table = read_table(source, [label] if label else [], encoding=encoding)
    if not table.numbers:
        raise InputError(f"{source} has a header and no rows. Add some, with a few dozen labelled.")
    label = table.header[table.place(label)] if label else _label_column(table)
    columns = [name for name in table.columns_but([label]) if _filled(table, name)]
    columns = [
        name for name in columns if not re.fullmatch(r"(.* )?(id|index)|unnamed.*", spelling(name))
    ] or columns
    if not columns:
        raise InputError(f"{source} has nothing but the labels in {label!r}. Add the column to classify.")
    kind, columns = _inputs(table, columns)
    task = {"label_column": label, "kind": kind, "inputs": columns, **_answers(table, label)}
    if kind == "text" and "labels" in task:
        task |= _prompt(columns, list(task["labels"]))
    network = ("cnn1d" if length_of(table, columns) >= 8 else "mlp") if kind == "numbers" else None
    path = (
        source
        if source.startswith(HUB_PREFIX)
        else os.path.relpath(Path(source).resolve(), out.resolve().parent)
    )
    text = render(
        "recipe.toml", toml=_toml, task=task, network=network, path=path, encoding=encoding, on_fleet=on_fleet
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(text, "utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Give --out another file.") from None
    answers = f"the classes {listed(task['labels'])}" if "labels" in task else "a number"
    return (
        f"Of {len(table.rows):,} rows, {len(_filled(table, label)):,} have a label in {label!r}: "
        f"{answers}. The model reads {listed(columns)} as {kind}."
    )


def _filled(table: Table, column: str) -> list[str]:
    return [cell.strip() for cell in table.column(column) if cell.strip()]


def _label_column(table: Table) -> str:
    """One with a usual name; else the only one of few values; else the only such one with gaps."""
    if named := next((name for name in LABEL_COLUMNS if table.has(name)), None):
        return table.header[table.place(named)]
    cells = {name: _filled(table, name) for name in table.columns_but([])}
    few = [
        name
        for name, own in cells.items()
        if 2 <= len(classes_in(own)) <= min(_MOST_GUESSED_CLASSES, len(own) / 2)
    ]
    for candidates in (few, [name for name in few if len(cells[name]) < len(table.rows)]):
        if len(candidates) == 1:
            _require_a_header(table, candidates[0])
            return candidates[0]
    raise InputError(
        f"Cannot tell which of {listed(few or cells)} in {table.source} holds the labels. "
        "Name it with --label."
    )


def _require_a_header(table: Table, label: str) -> None:
    """A title with a comma in it looks like one, and the real header then like a class of one row."""
    first, *rest = (cell.strip() for cell in table.column(label))
    if first and len(classes_in([first, *rest])) > len(classes_in(rest)):
        raise InputError(
            f"{table.source}: row {table.numbers[0]} could be the header, since no other row has {first!r}. "
            "Name the column of labels with --label."
        )


def _inputs(table: Table, columns: list[str]) -> tuple[str, list[str]]:
    """An image; else the columns of sentences; else the numbers; else all."""
    kinds = {name: kind_of(table, [name]) for name in columns}
    images, texts, numbers = (
        [name for name in columns if kinds[name] == kind] for kind in ("image", "text", "numbers")
    )
    sentences = [
        name
        for name in texts
        if statistics.mean(len(cell.split()) for cell in _filled(table, name)) >= _SENTENCE_WORDS
    ]
    if images:
        return "image", images[:1]
    if sentences or not numbers:
        return "text", sentences or texts
    longest = max(length_of(table, [name]) for name in numbers)
    return "numbers", [name for name in numbers if length_of(table, [name]) == longest]


def _answers(table: Table, label: str) -> dict[str, Any]:
    cells = _filled(table, label)
    classes = classes_in(cells)
    labelled = Table(table.source, [label], [[cell] for cell in cells], [])
    if len(classes) > max(20, len(cells) / 3) and kind_of(labelled, [label]) == "numbers":
        commas = bool(has_decimal_commas(cells))
        values = [value for cell in cells for value in values_in(cell, commas) if not math.isnan(value)]
        return {"range": [min(values), max(values)]}
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise InputError(
            f"A classifier needs 2 to {MOST_CLASSES} classes, "
            f"and {label!r} in {table.source} has {len(classes)}. "
            "Label a few rows of each class, or name the right column with --label."
        )
    return {"labels": {name: name for name in classes}}


def _prompt(columns: list[str], classes: list[str]) -> dict[str, Any]:
    """None, unless the classes are words and the columns' names can stand in a template."""
    words = {name: " ".join(re.findall(r"[^\W\d_]{2,}", name.casefold())) for name in classes}
    plain = all(re.fullmatch(r"\w[\w -]*", name) and name.casefold() != "mask" for name in columns)
    if (
        not plain
        or "" in words.values()
        or len({frozenset(each.split()) for each in words.values()}) < len(classes)
    ):
        return {}
    slots = " ".join(f"{{{name}}}" for name in columns)
    if set(words.values()) <= _SENTIMENTS.keys():
        return {
            "template": f"{slots} It was {{mask}}.",
            "labels": {name: _SENTIMENTS[word] for name, word in words.items()},
        }
    return {"template": f"{slots} This is about {{mask}}.", "labels": words}


def _toml(key: str, value: Any) -> str:
    return tomli_w.dumps({key: value}).strip()
