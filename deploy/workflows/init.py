"""`fewfed init`: a recipe from a look at the data."""

import csv
import os
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from fewfed.common.data.cells import spelling
from fewfed.common.data.classes import find_classes, range_of
from fewfed.common.data.combining import read_tables, with_labels, without_duplicates
from fewfed.common.data.examples import inputs_of
from fewfed.common.data.inputs import stored_inputs, stored_labels
from fewfed.common.data.logs import as_windows
from fewfed.common.data.roles import Description, describe, label_column
from fewfed.common.data.table import Table
from fewfed.common.errors import InputError
from fewfed.common.models.coverage import MOST_UNREADABLE, multilingual, refusal, unreadable_share
from fewfed.common.models.source import find_files
from fewfed.common.pages import render
from fewfed.common.recipe.reading import HUB_PREFIX, build_recipe, settled
from fewfed.common.recipe.schema import CLOSED_FORM, NETWORKS, Recipe, Task

_SENTIMENTS = {"positive": "great", "negative": "terrible", "neutral": "okay", "good": "good", "bad": "bad"}
_USUAL_MARKS = ["NA", "N/A", "NaN", "null"]


@dataclass(frozen=True)
class Findings:
    task: Task
    description: Description
    counts: Counter[str | None]  # of the rows, by label
    twins: int  # rows that another file has with a label
    notes: list[str]


def write_recipe(
    sources: Sequence[str],
    out: Path,
    label: str | None = None,
    encoding: str = "utf-8",
    *,
    on_fleet: bool = False,
    model: str | None = None,
    classes: str | None = None,
    inputs: str | None = None,
) -> Findings:
    """`classes` and `inputs` are names with commas between."""
    if out.exists():
        raise InputError(f"{out} exists. Name another file, or delete it.")
    named, model = _names(inputs), build_recipe({"model": model}).model if model else None
    tables = read_tables(sources, named, label, encoding)
    label = label or label_column(tables)
    label = next(table.header[table.place(label)] for table in tables if table.has(label))
    if spelling(label) in map(spelling, named):
        raise InputError(f"{label!r} holds the labels. Leave it out of --inputs, or give another --label.")
    tables, window = as_windows(tables, label, named)
    tables = with_labels(tables, label)
    found = describe(tables, label, named=named, choose=not named, kind=NETWORKS.get(model or ""))
    task = {"label_column": label, **found.task, **window, **_answers(tables, label, _names(classes))}
    if on_fleet and "labels" in task:  # devices' files are not here to be looked at
        taken = set(map(spelling, [*task["labels"], *task["unlabelled"]]))
        task["unlabelled"] += [mark for mark in _USUAL_MARKS if spelling(mark) not in taken]
    notes = [note for table in tables for note in table.notes]
    if task["kind"] == "text":
        model, task = _for_text(tables, task, model, notes)
    elif task["kind"] == "numbers":
        plain, series = ("mlp", "cnn1d") if "range" in task else CLOSED_FORM
        model = model or (series if task["length"] >= 8 else plain)
    method = "fedavg" if "range" in task or (model in NETWORKS and not on_fleet) else "auto"
    method = "fl2" if method == "auto" and model in NETWORKS else method
    method = "moments" if model in CLOSED_FORM else method
    findings = _findings(tables, _recipe(task, model, method).task, found, notes)
    paths = [_relative(source, out) for source in sources]
    text = render(
        "recipe.toml",
        toml=lambda key, value: tomli_w.dumps({key: value}).strip(),
        task=task,
        method=method,
        model=f"./{_relative(model, out)}" if model and Path(model).is_absolute() else model,
        network=model in NETWORKS and model not in CLOSED_FORM,
        left_out=[(repr(column.name), column.role) for column in found.columns if column.why],
        path=paths if len(paths) > 1 else paths[0],
        encoding=encoding,
        on_fleet=on_fleet,
    )
    try:
        content = text.encode()
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(content)
    except UnicodeEncodeError:
        raise InputError("A recipe is UTF-8, and a path or name given here is not. Rename it.") from None
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Give --out another file.") from None
    return findings


def _names(option: str | None) -> list[str]:
    """A name that holds a comma is in double quotes, as in CSV."""
    [names] = csv.reader([re.sub(r"[\r\n]", " ", option or "")], skipinitialspace=True)
    return [name.strip() for name in names if name.strip()]


def option_text(flag: str, names: Sequence[str]) -> str:
    quoted = ('"{}"'.format(name.replace('"', '""')) if re.search('[,"]', name) else name for name in names)
    return f"{flag}={shlex.quote(','.join(quoted))}" if len(names) <= 30 else f"{flag} with all their names"


def _answers(tables: Sequence[Table], label: str, classes: list[str]) -> dict[str, Any]:
    if not classes and (numbers := range_of([cell for table in tables for cell in table.column(label)])):
        return numbers
    task = Task(label_column=label, labels={name: [name] for name in classes})
    classes, marks = find_classes(tables, task, lambda names: f"give {option_text('--classes', names)}")
    return {"labels": {name: name for name in classes}, "unlabelled": marks}


def _recipe(task: dict[str, Any], model: str | None, method: str = "fedavg") -> Recipe:
    """As `run` will read it, so that what `run` would refuse is refused here."""
    return settled(build_recipe({"method": method, "model": model or "", "task": task}), kind=task["kind"])


def _for_text(
    tables: Sequence[Table], task: dict[str, Any], model: str | None, notes: list[str]
) -> tuple[str | None, dict[str, Any]]:
    """A model that can read the text, and a prompt if it takes one."""
    prompt = _prompt(task["inputs"], list(task.get("labels", []))) if not model or _is_masked(model) else {}
    texts = [" ".join(row) for table in tables for row in inputs_of(table, task["inputs"])]
    if not model and all(map(str.isascii, texts)):
        return model, task | prompt
    usual = _recipe(task | prompt, model).model
    try:
        share = unreadable_share(usual, texts)
    except InputError:
        notes.append(f"{usual} could not be fetched, so `run` will check whether it can read this text.")
        share = 0
    if share <= MOST_UNREADABLE:
        return model, task | prompt
    if model:
        raise InputError(refusal(model, share, prompted=bool(prompt)))
    model = multilingual(prompted=False)  # a prompt would have to be in the text's language
    notes.append(f"{usual} cannot read {share:.0%} of this text, so the model is the multilingual {model}.")
    return model, task


def _is_masked(model: str) -> bool:
    """A sentence encoder's configuration may name a language-model head that its weights lack."""
    folder = find_files(model, None, ["config.json", "modules.json"])
    if not (config := folder / "config.json").is_file():
        raise InputError(f"{model} has no config.json. Give --model a Hub name, or a model's folder.")
    return b"ForMaskedLM" in config.read_bytes() and not (folder / "modules.json").exists()


def _prompt(columns: list[str], classes: list[str]) -> dict[str, Any]:
    """None, unless the classes are words and the columns' names can stand in a template."""
    words = {name: " ".join(re.findall(r"[^\W\d_]{2,}", name.casefold())) for name in classes}
    plain = all(re.fullmatch(r"\w[\w -]*", name) and name.casefold() != "mask" for name in columns)
    distinct = {frozenset(each.split()) for each in words.values() if each}
    if not (plain and classes) or len(distinct) < len(classes):
        return {}
    slots = " ".join(f"{{{name}}}" for name in columns)
    if set(words.values()) <= _SENTIMENTS.keys():
        words = {name: _SENTIMENTS[word] for name, word in words.items()}
        return {"template": f"{slots} It was {{mask}}.", "labels": words}
    return {"template": f"{slots} This is about {{mask}}.", "labels": words}


def _findings(tables: Sequence[Table], task: Task, found: Description, notes: list[str]) -> Findings:
    """Reads every label as `run` will, and every number but those of later series, which take long."""
    labels, rows = [stored_labels(table, task) for table in tables], without_duplicates(tables, task)
    for table in tables if task.kind != "image" else ():
        checked = range(len(table.rows))[: 200 if (task.length or 1) > 1 else None]
        notes += [f"Skipped {fault}" for fault in stored_inputs(table, task, checked)[1]]
    twins = sum(len(table.rows) for table in tables) - len(rows)
    return Findings(task, found, Counter(labels[at][row] for at, row in rows), twins, notes)


def _relative(source: str, out: Path) -> str:
    if source.startswith(HUB_PREFIX):
        return source
    return os.path.relpath(Path(source).resolve(), out.resolve().parent)
