"""What a column of labels means: its classes or its range, and which cells are no label."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from fewfed.common.data.cells import NO_VALUE
from fewfed.common.data.examples import ONE_LABEL, classes_in, label_key, labels_in, single_label
from fewfed.common.data.numbers import numbers_in
from fewfed.common.data.table import Table
from fewfed.common.errors import InputError, listed
from fewfed.common.recipe.schema import MOST_CLASSES, Task

_EITHER = re.compile(r"none|unknown|missing|unassigned|unsup|to ?do|skip|-1|-100|-99+")  # or a class


def _listed_in_recipe(classes: list[str]) -> str:
    return f"list {listed(classes)} in [task.labels]"


def range_of(cells: Sequence[str]) -> dict[str, Any] | None:
    """A task's keys, if the labels are too many numbers to be classes."""
    counts = Counter(cell for cell in map(single_label, cells) if not NO_VALUE.fullmatch(cell))
    read = dict(zip(counts, numbers_in(list(counts)), strict=True))
    if any(values is None or len(values) != 1 for values in read.values()):
        return None
    numbers = {cell: values[0] for cell, values in read.items() if values and not math.isnan(values[0])}
    negative = [cell for cell, number in numbers.items() if number < 0]
    commonest = [cell for cell, _ in counts.most_common(1)]
    marks = [cell for cell in commonest if negative == [cell] and _EITHER.fullmatch(label_key(cell))]
    kept = {cell: number for cell, number in numbers.items() if cell not in marks}
    if len(set(kept.values())) <= max(20, sum(counts[cell] for cell in kept) / 3):
        return None
    marks += [cell for cell in classes_in(cells) if NO_VALUE.fullmatch(cell)]
    return {"range": [min(kept.values()), max(kept.values())], "unlabelled": marks}


def find_classes(
    tables: Sequence[Table],
    task: Task,
    listing: Callable[[list[str]], str] = _listed_in_recipe,
    fewest: int = 2,
) -> tuple[list[str], list[str]]:
    """The classes, and the labels that mean unlabelled. What the task gives of either stands.

    `listing` words how the user would list some classes.
    """
    renamed = {label_key(old): new for old, new in task.renamed.items()}
    typed, places = Counter[str](), dict[str, str]()
    for table in tables:
        cells = table.column(task.label_column)
        first_rows = dict(zip(reversed(cells), reversed(table.numbers), strict=True))
        for cell, count in Counter(cells).items():
            label = renamed.get(label_key(label := single_label(cell)), label)
            typed[label] += count
            places.setdefault(label_key(label), f"{table.source}, row {first_rows[cell]}")
    names = {label_key(name): name for name in classes_in(typed.elements())}
    counts = Counter[str]()  # in the order of their first rows
    for label, count in typed.items():
        counts[names.get(label_key(label), "")] += count
    flags, taken = _flags(counts.keys() - {""}), set(map(label_key, task.classes))

    def means_unlabelled(name: str) -> bool:
        key = label_key(name)
        if key in taken:
            return False
        if "unlabelled" in task.model_fields_set:
            return key in map(label_key, task.unlabelled)
        if not (NO_VALUE.fullmatch(key) or _EITHER.fullmatch(key)):
            return flags.get(name) == 0
        if taken or (verdict := _is_no_label(name, counts)):
            return True
        if verdict is None:
            others = [each for each in names.values() if each != name and not NO_VALUE.fullmatch(each)]
            raise InputError(
                f"{places[key]}: {name!r} may be a class, or mean that the row has no label. "
                f"If it is a class, {listing([*others, name])}. If not, {listing(others)}."
            )
        return False

    marks = [name for name in names.values() if means_unlabelled(name)]
    classes = task.classes or [name for name in names.values() if name not in marks]
    counts = Counter({name: count for name, count in counts.items() if name and name not in marks})
    for name in () if taken else _combinations(counts, flags):
        raise InputError(
            f"{places[label_key(name)]} has several labels, {name[:60]!r}. {ONE_LABEL} "
            f"If that is the name of one class, {listing(classes)}."
        )
    if not fewest <= len(classes) <= MOST_CLASSES:
        raise InputError(
            f"A classifier needs 2 to {MOST_CLASSES} classes, and {task.label_column!r} has {len(classes)} "
            f"({listed(classes, most=3) or 'no labels'}). Label a few rows of each class, "
            "name the right column with --label or task.label_column, or list the classes."
        )
    for name, meant in () if taken else slips(counts):
        raise InputError(
            f"{places[label_key(name)]}: {name!r} ({counts[name]} of the labels) looks like a slip for "
            f"{meant!r} ({counts[meant]}). Correct it or, if it is a class, {listing(classes)}."
        )
    return classes, task.unlabelled or marks


def _is_no_label(mark: str, counts: Mapping[str, int]) -> bool | None:
    """Of a label that often means that. None if the column cannot tell."""
    key, ways = label_key(mark), [name for name in counts if NO_VALUE.fullmatch(name) and name != mark]
    others = [name for name in counts if name != mark and name not in ways]
    if NO_VALUE.fullmatch(key):
        if not key[0].isalnum() and others and not any(map(str.isalnum, "".join(others))):
            return False  # "-" beside "+"
        codes = all(name.isupper() and len(name) <= 5 for name in others) and 2 in map(len, others)
        return None if mark == "NA" and codes and counts[mark] < sum(counts[n] for n in others) else True
    if len(others) == 1:
        return False
    if key.startswith("-"):
        if any(name.startswith("-") for name in others):
            return False
        if key != "-1" or {name.lstrip("+") for name in others} != {"0", "1"}:
            return True
    if mark == "None" and not any(name[0].isupper() for name in others):
        return True  # as Python writes it
    return False if len(ways) == 1 else None  # the file has its own way to say "no label"


def _flags(labels: Collection[str]) -> dict[str, int]:
    """How many flags each label sets, if the labels are rows of a flag for each class."""
    words = {name: name.casefold().replace("true", "1").replace("false", "0") for name in labels}
    rows = {
        name: re.split(r"[\s,;|]+", re.sub(r"\.0*(?!\d)", "", word).strip("[]() "))
        for name, word in words.items()
        if not NO_VALUE.fullmatch(name)
    }
    alike = len({len(row) for row in rows.values()}) == 1
    if alike and all(len(row) > 1 and set(row) <= {"0", "1"} for row in rows.values()):
        return {name: row.count("1") for name, row in rows.items()}
    return {}


def _combinations(labels: Collection[str], flags: Mapping[str, int]) -> Iterator[str]:
    """Lists, and labels joined from parts that also stand elsewhere. `Sci/Tech` has no such parts."""

    def parts(name: str, separators: str) -> set[str]:
        return set(map(label_key, re.split(separators, name))) - {""}

    alone = set(map(label_key, labels))
    listed_parts = {name: parts(name, r"[#\n]|(?<!\d),|,(?!\d)") for name in labels}
    seen = Counter(part for each in listed_parts.values() for part in each)
    for name, own in listed_parts.items():
        splits = [parts(name, separators) for separators in (r"[,/+&]| and ", r"\s")]
        joined = len(own) > 1 and (bool(own & alone) or all(seen[part] > 1 for part in own))
        joined |= any(len(each) > 1 and each <= alone for each in splits)
        listing = len(labels_in(name)) > 1 or len(parts(name, r"\||(?<!&amp);")) > 1
        if flags[name] > 1 if name in flags else joined or listing:
            yield name


def slips(counts: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """A rare word, and a common one that is a keystroke away. Numbered and lettered words are no slips."""

    def letters(name: str) -> str:
        return re.sub(r"[\W_]", "", label_key(name))[:80]

    def stem(name: str) -> str:
        return letters(re.sub(r"\d+|\b(\w|[ivx]+)\b", "", label_key(name).replace("_", " ")))

    near = defaultdict[str, list[str]](list)  # names that meet when each loses at most a letter
    for name in counts:
        word = letters(name)
        for shorter in dict.fromkeys(word[:at] + word[at + 1 :] for at in range(len(word) + 1)):
            near[shorter].append(name)
    for names in near.values():
        common = max(names, key=counts.__getitem__)
        for name in names:
            rare = counts[name] * 3 <= counts[common] and counts[name] <= max(3, counts[common] / 20)
            numbered = stem(name) == stem(common) and letters(name) != letters(common)
            if rare and not numbered and max(len(stem(name)), len(stem(common))) >= 3:
                yield name, common


def holds_labels(tables: Sequence[Table], classes: Sequence[str]) -> bool:
    """Whether some column's filled cells are mostly these classes."""
    known = set(map(label_key, classes))
    columns = (column for table in tables for column in zip(*table.rows, strict=True))
    filled = ([cell for cell in cells if not NO_VALUE.fullmatch(cell.strip())] for cells in columns)
    return any(2 * sum(label_key(cell) in known for cell in cells) > len(cells) for cells in filled)
