"""From a table to examples, with labels matched to classes however they were typed."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fewfed.common.data.cells import unguarded
from fewfed.common.data.table import Table
from fewfed.common.errors import InputError, listed, suggest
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


def labels_of(table: Table, label_column: str, classes: Sequence[str]) -> list[str | None]:
    known = {label_key(name): name for name in classes}
    if len(known) < len(classes):
        twins = [
            name for name in classes if sum(label_key(name) == label_key(other) for other in classes) > 1
        ]
        raise InputError(f"The classes {listed(twins)} are one name. Keep one in [task.labels].")
    labels = []
    for number, cell in zip(table.numbers, table.column(label_column), strict=True):
        key = label_key(cell)
        if key and key not in known:
            raise InputError(
                f"{table.source}, row {number}: unknown label {cell.strip()[:60]!r}. "
                f"{suggest(cell, classes)} Correct the cell, empty it, or add the class to [task.labels]."
            )
        labels.append(known.get(key))
    return labels
