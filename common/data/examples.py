"""From a table to examples, with labels matched to classes however they were typed."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from fewfed.common.data.cells import unguarded
from fewfed.common.data.table import Table
from fewfed.common.errors import InputError, listed, suggest
from fewfed.common.recipe.schema import Task
from fewfed.common.seeds import seed_of

Inputs = tuple[str, ...]  # the cells that the model reads, in the order of the task's columns

FOLDS = 8
HELD_OUT_FOLDS = 2  # the first so many are the validation fold


@dataclass(frozen=True)
class Example:
    inputs: Inputs
    label: str | None = None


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
    key = " ".join(unicodedata.normalize("NFKC", unguarded(label)).split()).casefold()
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", key)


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
    if len(known) < len(classes):
        twins = [
            name for name in classes if sum(label_key(name) == label_key(other) for other in classes) > 1
        ]
        raise InputError(f"The classes {listed(twins)} are one name. Keep one in [task.labels].")
    known = {label_key(old): new for old, new in task.renamed.items()} | known
    return cache(lambda label: known.get(label_key(label)))


def labels_of(table: Table, task: Task, *, keep_unknown: bool = False) -> list[str | None]:
    """`keep_unknown` leaves a label that is no class as it was typed."""
    class_of, classes, label_column = class_finder(task), task.classes, task.label_column
    labels = []
    for number, cell in zip(table.numbers, table.column(label_column), strict=True):
        unknown = bool(label_key(cell)) and class_of(cell) is None
        if unknown and not keep_unknown:
            raise InputError(
                f"{table.source}, row {number}: unknown label {cell.strip()[:60]!r}. "
                f"{suggest(cell, classes)} Correct the cell, empty it, or add the class to [task.labels]."
            )
        labels.append(unguarded(cell).strip() if unknown else class_of(cell))
    return labels
