"""From a table to examples, with labels matched to classes however they were typed."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from fewfed.common.data.cells import unguarded
from fewfed.common.data.table import Table
from fewfed.common.errors import InputError, listed, suggest
from fewfed.common.portable.values import word_key
from fewfed.common.recipe.schema import Task
from fewfed.common.seeds import seed_of

Inputs = tuple[str, ...]  # the cells that the model reads, in the order of the task's columns

START, END = "start", "end"  # columns of a table of windows
FOLDS = 8
HELD_OUT_FOLDS = 2  # the first so many are the validation fold
ONE_LABEL = "A row takes one label: keep one, or empty the cell."
_LIST = re.compile(r"""\[[^\[\]]*\]|\{.*\}|c?\((['"].*)?\)""", re.DOTALL)
_QUOTED = re.compile(r""""((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'""")


@dataclass(frozen=True)
class Example:
    inputs: Inputs
    label: str | None = None
    span: tuple[str, ...] = ()  # a window's start and end, by which its owner can label it


def fold_of(inputs: Inputs, seed: int) -> int:
    """From the text itself, so that it is the same wherever the example is, and for its duplicates."""
    return seed_of(seed, "fold", inputs) % FOLDS


def tag_of(inputs: Inputs) -> int:
    """Names an example's content, wherever something derived from it is stored."""
    return seed_of("example", inputs)


def is_reserved(inputs: Inputs, share: float) -> bool:
    """Whether a gold label is kept back from every run on a fleet. No seed changes that."""
    return seed_of("reserved", inputs) < share * 2**63


def label_key(label: str) -> str:
    """Equal for spellings of one class: another letter case, stray spaces, `1` and `1.0`."""
    return word_key(unguarded(label))


def labels_in(cell: str) -> list[str]:
    """A list's items, as JSON, Python, NumPy, R or Label Studio writes them. Any other cell is one label."""
    cell = cell.strip()
    if not _LIST.fullmatch(cell):
        return [cell] if label_key(cell) else []
    with suppress(ValueError, RecursionError):
        value = json.loads(cell)
        if isinstance(value, dict):  # the choices, or a flag for each class
            value = value.get("choices", [name for name, flag in value.items() if flag])
        items = value if isinstance(value, list) else [value]
        return [str(item) for item in items if item not in (None, "")]
    inner = re.sub(r"^'choices':", "", cell.removeprefix("c")[1:-1])
    quoted = [double or single for double, single in _QUOTED.findall(inner)]
    bare = re.split(r"[,;]|(?<=[\d.]) (?=\d)", inner)
    return [item.strip() for item in quoted or bare if item.strip(" []")]


def single_label(cell: str) -> str:
    """A list of one is that label, and a list of none is no label."""
    return cell.strip() if len(items := labels_in(cell)) > 1 else "".join(items)


def classes_in(labels: Iterable[str]) -> list[str]:
    """The classes among `labels`, sorted, each in its commonest spelling."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(label.strip() for label in labels if label.strip()).most_common():
        key = label_key(label)
        spellings.setdefault(key, key if key.lstrip("-").isdigit() else label)
    return [spellings[key] for key in sorted(spellings)]


def inputs_of(table: Table, columns: Sequence[str]) -> list[Inputs]:
    rows = zip(*map(table.column, columns), strict=True)
    return [tuple(unguarded(cell.replace("\N{NO-BREAK SPACE}", " ")).strip() for cell in row) for row in rows]


def class_finder(task: Task) -> Callable[[str], str | None]:
    """From a label, however it is spelt, to its class; None if the task has no such class."""
    if task.range:
        return lambda label: label if re.fullmatch(r"[-+\d.e]+", label) else None
    classes = task.classes
    known = {label_key(name): name for name in classes}
    for name in (name for name in classes if known[label_key(name)] != name):
        both = listed([name, known[label_key(name)]])
        raise InputError(f"The classes {both} are one name. Keep one in [task.labels].")
    # A class may itself be named as a list, which files spell in several ways.
    unwrapped = {key: name for name in classes if (key := label_key(single_label(name)))}
    known = unwrapped | {label_key(old): new for old, new in task.renamed.items()} | known
    return cache(lambda label: known.get(label_key(label)) or known.get(label_key(single_label(label))))


def is_unlabelled(task: Task) -> Callable[[str], bool]:
    """Whether a cell of the label column means that its row has no label."""
    marks, class_of = {"", *map(label_key, task.unlabelled)}, class_finder(task)
    return cache(
        lambda cell: label_key(single_label(cell)) in marks and bool(task.range or not class_of(cell))
    )


def labels_of(table: Table, task: Task, *, keep_unknown: bool = False) -> list[str | None]:
    """`keep_unknown` leaves a label that is no class as it was typed."""
    class_of, unlabelled = class_finder(task), is_unlabelled(task)
    labels = []
    for row, cell in enumerate(table.column(task.label_column)):
        unknown = class_of(cell) is None and not unlabelled(cell)
        if unknown and not keep_unknown:
            place, shown = table.where(row), repr(cell.strip()[:60])
            parts = re.split(r"[,;|#/+&\n]", cell)
            if len(labels_in(cell)) > 1 or (len(parts) > 1 and all(map(class_of, parts))):
                raise InputError(f"{place} has several labels, {shown}. {ONE_LABEL}")
            raise InputError(
                f"{place}: unknown label {shown}. {suggest(cell, task.classes)} "
                "Correct the cell, empty it, or add it to [task.labels] or task.unlabelled."
            )
        labels.append(unguarded(cell).strip() if unknown else class_of(cell))
    return labels
