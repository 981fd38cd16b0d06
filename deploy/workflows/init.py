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

from fewfed.common.data.cells import LABEL_COLUMNS, NO_VALUE, spelling
from fewfed.common.data.classes import find_classes, holds_labels, range_of
from fewfed.common.data.combining import read_tables, with_labels, without_duplicates
from fewfed.common.data.examples import inputs_of
from fewfed.common.data.inputs import stored_inputs, stored_labels
from fewfed.common.data.logs import as_windows
from fewfed.common.data.roles import Column, Description, NoLabelColumnError, describe, label_column
from fewfed.common.data.table import Table
from fewfed.common.errors import InputError, suggest
from fewfed.common.models.choice import is_masked
from fewfed.common.models.coverage import MOST_UNREADABLE, MULTILINGUAL_ENCODER, refusal, unreadable_share
from fewfed.common.models.source import find_files
from fewfed.common.pages import render
from fewfed.common.recipe.reading import HUB_PREFIX, LIGHT_MODEL, build_recipe, settled
from fewfed.common.recipe.schema import CLOSED_FORM, NETWORKS, Recipe, Task
from fewfed.deploy.workflows.sizes import SIZES, Cost, cost_of, models_of
from fewfed.strategies.auto.names import in_words

_SENTIMENTS = {"positive": "great", "negative": "terrible", "neutral": "okay", "good": "good", "bad": "bad"}
_USUAL_MARKS = ["NA", "N/A", "NaN", "null"]
_NAMES_ALONE = "With no label, a run goes by the classes' names alone, and cannot tell how well it does."
_NEEDS_LABELS = "A run needs labels here, a few of each class."


@dataclass(frozen=True)
class Findings:
    task: Task
    description: Description
    counts: Counter[str | None]  # of the rows, by label
    twins: int  # rows that another file has with a label
    notes: list[str]
    size: str
    costs: list[Cost]  # of each size, where there is a choice


@dataclass(frozen=True)
class Draft:
    task: dict[str, Any]
    models: list[str]
    method: str
    costs: list[Cost]
    on_fleet: bool

    @property
    def recipe(self) -> Recipe:
        """As `run` will read it, so that what `run` would refuse is refused here."""
        model = self.models if len(self.models) > 1 else "".join(self.models)
        table = {"method": self.method, "model": model, "task": self.task}
        recipe = build_recipe(table | ({"backend": "onnx"} if self.costs else {}))
        return settled(recipe, kind=self.task["kind"])

    def content(self, out: Path, sources: Sequence[str], encoding: str, left_out: Sequence[Column]) -> bytes:
        """Of a file at `out`."""
        models = [f"./{_relative(name, out)}" if Path(name).is_absolute() else name for name in self.models]
        paths = [_relative(source, out) for source in sources]
        text = render(
            "recipe.toml",
            toml=lambda key, value: tomli_w.dumps({key: value}).strip(),
            task=self.task,
            method=self.method,
            model=models[0] if len(models) == 1 else models,
            light=bool(self.costs),
            network=any(name in NETWORKS and name not in CLOSED_FORM for name in models),
            left_out=[(repr(column.name), column.role) for column in left_out],
            path=paths if len(paths) > 1 else paths[0],
            encoding=encoding,
            on_fleet=self.on_fleet,
        )
        try:
            return text.encode()
        except UnicodeEncodeError:
            raise InputError("A recipe is UTF-8, and a path or name given here is not. Rename it.") from None


def write_recipe(
    sources: Sequence[str],
    out: Path,
    label: str | None = None,
    encoding: str = "utf-8",
    *,
    on_fleet: bool = False,
    model: str | None = None,
    size: str | None = None,
    classes: str | None = None,
    inputs: str | None = None,
) -> Findings:
    """`classes` and `inputs` are names with commas between."""
    if out.exists():
        raise InputError(f"{out} exists. Name another file, or delete it.")
    if size not in (None, *SIZES):
        raise InputError(f"There is no size {size!r}. {suggest(size or '', SIZES)}")
    if size and model:
        raise InputError("A size stands for a model. Give either --size or --model.")
    named, model = names_in(inputs), model_named(model)
    tables = read_tables(sources, named, label, encoding)
    guessed, label = not (label or classes), label or _label_column(tables, names_in(classes), encoding)
    tables, found, task = described(tables, label, named, model)
    task |= _answers(tables, task["label_column"], names_in(classes), encoding)
    if on_fleet and "labels" in task:  # devices' files are not here to be looked at
        taken = set(map(spelling, [*task["labels"], *task["unlabelled"]]))
        task["unlabelled"] += [mark for mark in _USUAL_MARKS if spelling(mark) not in taken]
    notes = [note for table in tables for note in table.notes]
    draft = drafted(tables, task, notes, model=model, size=size, on_fleet=on_fleet)
    recipe = draft.recipe
    counts, twins = _checked_rows(tables, recipe.task, notes)
    if counts.total() == counts[None] and not on_fleet:
        notes.append(
            f"{_NEEDS_LABELS if recipe.needs_labels else _NAMES_ALONE} {_ways_to_label(tables, encoding)}"
        )
    if guessed and not counts[None] and spelling(label) not in LABEL_COLUMNS:
        notes.append(f"If {label!r} is not what you want to predict: {_ways_to_label(tables, encoding)}")
    content = draft.content(out, sources, encoding, [column for column in found.columns if column.why])
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Give --out another file.") from None
    return Findings(recipe.task, found, counts, twins, notes, size or SIZES[0], draft.costs)


def model_named(option: str | None) -> str | None:
    return build_recipe({"model": option}).models[0] if option else None


def described(
    tables: Sequence[Table], label: str, named: Sequence[str], model: str | None
) -> tuple[list[Table], Description, dict[str, Any]]:
    """The tables as a model reads them, their columns, and the task's keys but for its answers."""
    label = next((table.header[table.place(label)] for table in tables if table.has(label)), label)
    if spelling(label) in map(spelling, named):
        raise InputError(f"{label!r} holds the labels. Leave it out of --inputs, or give another --label.")
    tables, window = as_windows(tables, label, named)
    tables = with_labels(tables, label)
    found = describe(tables, label, named=named, choose=not named, kind=NETWORKS.get(model or ""))
    return tables, found, {"label_column": label, **found.task, **window}


def drafted(
    tables: Sequence[Table],
    task: dict[str, Any],
    notes: list[str],
    *,
    model: str | None,
    size: str | None = None,
    on_fleet: bool = False,
) -> Draft:
    """Chooses the models and the method, and adds to `notes`."""
    models, costs = [model] if model else [], list[Cost]()
    if task["kind"] == "text":
        models, task, costs = _for_text(tables, task, model, size or SIZES[0], notes)
    elif task["kind"] == "numbers":
        plain, series = ("mlp", "cnn1d") if "range" in task else CLOSED_FORM
        models = [model := model or (series if task["length"] >= 8 else plain)]
    if size and not costs:
        notes.append("Only classes of text have a choice of --size, so this is the usual model.")
    method = "fedavg" if "range" in task or (model in NETWORKS and not on_fleet) else "auto"
    method = "fl2" if method == "auto" and model in NETWORKS else method
    return Draft(task, models, "moments" if model in CLOSED_FORM else method, costs, on_fleet)


def names_in(option: str | None) -> list[str]:
    """A name that holds a comma is in double quotes, as in CSV."""
    [names] = csv.reader([re.sub(r"[\r\n]", " ", option or "")], skipinitialspace=True)
    return [name.strip() for name in names if name.strip()]


def _label_column(tables: Sequence[Table], classes: list[str], encoding: str) -> str:
    """Given the classes, the files need have none: a column that holds no class is not guessed to be it."""
    if not classes or holds_labels(tables, classes):
        try:
            return label_column(tables)
        except NoLabelColumnError as error:
            if not error.candidates:
                return Task().label_column
            raise InputError(
                f"{error} Or does it have no labels? {_ways_to_label(tables, encoding)}"
            ) from None
    return usual_label_column(tables)


def usual_label_column(tables: Sequence[Table]) -> str:
    """One whose name leaves no doubt, or else the name for a new one."""
    sure = set(LABEL_COLUMNS) - {"category"}  # which is as often an input
    usual = (name for table in tables for name in table.header if spelling(name) in sure)
    return next(usual, Task().label_column)


def _ways_to_label(tables: Sequence[Table], encoding: str) -> str:
    data = shlex.join([tables[0].source, *encoding_option(encoding)])
    return (
        f"Label some rows in a page with `fewfed label {data}`, or in a spreadsheet: "
        f"`fewfed suggest {data} --output picked.csv` picks them, and init takes both files."
    )


def encoding_option(encoding: str) -> list[str]:
    return [] if encoding == "utf-8" else ["--encoding", encoding]


def option_text(flag: str, names: Sequence[str]) -> str:
    quoted = ('"{}"'.format(name.replace('"', '""')) if re.search('[,"]', name) else name for name in names)
    return f"{flag}={shlex.quote(','.join(quoted))}" if len(names) <= 30 else f"{flag} with all their names"


def _answers(tables: Sequence[Table], label: str, classes: list[str], encoding: str) -> dict[str, Any]:
    cells = [cell for table in tables for cell in table.column(label)]
    if not classes and all(NO_VALUE.fullmatch(cell.strip()) for cell in set(cells)):
        raise InputError(
            f"{tables[0].source} has no labels. {_ways_to_label(tables, encoding)} Or give --classes, for a "
            "model of text that goes by their names alone. If a column has labels, name it with --label."
        )
    if not classes and (numbers := range_of(cells)):
        return numbers
    task = Task(label_column=label, labels={name: [name] for name in classes})
    classes, marks = find_classes(tables, task, lambda names: f"give {option_text('--classes', names)}")
    return {"labels": {name: name for name in classes}, "unlabelled": marks}


def _for_text(
    tables: Sequence[Table], task: dict[str, Any], model: str | None, size: str, notes: list[str]
) -> tuple[list[str], dict[str, Any], list[Cost]]:
    """Models that can read the text, the task with their priors, and what each size would cost."""
    classes = list(task.get("labels", []))
    texts = [" ".join(row) for table in tables for row in inputs_of(table, task["inputs"])]
    prompt = _prompt(task["inputs"], classes)
    names = {"names": True} if classes else {}
    if model:
        masked = _is_masked(model)
        if (share := _unreadable(model, texts, notes)) > MOST_UNREADABLE:
            raise InputError(refusal(model, share, prompted=masked and bool(prompt)))
        return [model], task | (prompt if masked else names), []
    share = 0 if all(map(str.isascii, texts)) else _unreadable(LIGHT_MODEL, texts, notes)
    if foreign := share > MOST_UNREADABLE:
        notes.append(f"{LIGHT_MODEL} cannot read {share:.0%} of this text, so the model is multilingual.")
    if not classes:  # a number is learnt by gradients, whose default model the recipe need not name
        return [MULTILINGUAL_ENCODER] * foreign, task, []
    choices = {each: models_of(each, multilingual=foreign, prompted=bool(prompt)) for each in SIZES}
    costs = [cost_of(each, models, texts) for each, models in choices.items()]
    return choices[size], task | names | (prompt if len(choices[size]) > 1 else {}), costs


def _unreadable(model: str, texts: Sequence[str], notes: list[str]) -> float:
    try:
        return unreadable_share(model, texts)
    except InputError:
        notes.append(f"{model} could not be fetched, so `run` will check whether it can read this text.")
        return 0


def _is_masked(model: str) -> bool:
    folder = find_files(model, None, ["config.json", "modules.json"])
    if not (folder / "config.json").is_file():
        raise InputError(f"{model} has no config.json. Give --model a Hub name, or a model's folder.")
    return is_masked(folder)


def _prompt(columns: list[str], classes: list[str]) -> dict[str, Any]:
    """None, unless the classes are words and the columns' names can stand in a template."""
    words = {name: " ".join(re.findall(r"[^\W\d_]{2,}", in_words(name).casefold())) for name in classes}
    plain = all(re.fullmatch(r"\w[\w -]*", name) and name.casefold() != "mask" for name in columns)
    distinct = {frozenset(each.split()) for each in words.values() if each}
    if not (plain and classes) or len(distinct) < len(classes):
        return {}
    slots = " ".join(f"{{{name}}}" for name in columns)
    if set(words.values()) <= _SENTIMENTS.keys():
        words = {name: _SENTIMENTS[word] for name, word in words.items()}
        return {"template": f"{slots} It was {{mask}}.", "labels": words}
    return {"template": f"{slots} This is about {{mask}}.", "labels": words}


def _checked_rows(tables: Sequence[Table], task: Task, notes: list[str]) -> tuple[Counter[str | None], int]:
    """The rows by label, and how many are twins. It reads as `run` will, but not every long series."""
    labels, rows = [stored_labels(table, task) for table in tables], without_duplicates(tables, task)
    for table in tables if task.kind != "image" else ():
        checked = range(len(table.rows))[: 200 if (task.length or 1) > 1 else None]
        notes += [f"Skipped {fault}" for fault in stored_inputs(table, task, checked)[1]]
    twins = sum(len(table.rows) for table in tables) - len(rows)
    return Counter(labels[at][row] for at, row in rows), twins


def _relative(source: str, out: Path) -> str:
    if source.startswith(HUB_PREFIX):
        return source
    return os.path.relpath(Path(source).resolve(), out.resolve().parent)
