"""The one step that describes a table: each column's role, from its values first and its name second."""

import calendar
import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, filterfalse, pairwise
from typing import Any, Literal

from fewfed.common.data.cells import LABEL_COLUMNS, NO_VALUE, TEXT_NAME, spelling
from fewfed.common.data.classes import slips
from fewfed.common.data.examples import classes_in, label_key, single_label
from fewfed.common.data.numbers import numbers_in
from fewfed.common.data.pictures import SUFFIXES, is_embedded
from fewfed.common.data.table import Table
from fewfed.common.errors import InputError, listed
from fewfed.common.recipe.schema import Kind

Role = Literal[
    "label", "text", "number", "category", "series", "image", "time", "identifier", "constant", "note"
]

_SAMPLE = 300  # cells of a column, evenly spaced
_MOST_VALUES = 100_000  # in one example
_MOST_WORDS = 50  # of a category, and of classes in a column that is guessed to hold the labels
_SENTENCE_WORDS = 3
_COUNTS = "it counts or numbers the rows"
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # Thai to Chinese
_WORD = re.compile(f"[{_UNSPACED}]{{1,2}}|[^\\s{_UNSPACED}]+")
_NAMES = "|".join(f"{name[:3]}(?:{name[3:]})?" for name in [*calendar.month_name[1:], *calendar.day_name])
_CALENDAR = rf"(?:{_NAMES.casefold()})\b"  # each name, or its first three letters
_MOMENT = re.compile(
    r"\d\d?[-. ]*[^\W\d]{3,9}[-. ]*(19|20)\d\d[\d :,]*|\d\d\.\d\d\.|"  # a month in any language; no year
    rf"(?=.*(\d:\d\d|\d[-/.] ?\d\d?[-/.] ?\d|\d{{4}}[-/年]w?\d|\d{{8}}t\d|{_CALENDAR}.*\d|\d.*{_CALENDAR}))"
    rf"({_CALENDAR}|[ap]\.?m|utc|gmt|[a-z]{{1,2}}[sde]t\b|(?<=\d)(st|nd|rd|th)|days?|at|[\d\s:/.,+tzw年月日-])++"
)
_COMPACT_DATE = re.compile(r"(19|20)\d\d_?(0[1-9]|1[0-2])_?[0-3]\d_?(\d{4}|\d{6})?")
_WITH_UNIT = re.compile(r"[$€£] ?-?[\d.,]+|-?[\d.,]+ ?[%°$€£][CF]?|-?\d+[.,]\d+ ?[^\W\d][\w/]{0,4}")
# Names, as lower-case words. The first two say so outright, and the next two only of values that fit.
_TIME = re.compile(r"\b(time ?stamp|date ?time|date|datum|unix ?time|zeitstempel)\b|\w at$|^time( m?s)?$")
_IDENTIFIER = re.compile(
    r"\b(id|uid|uuid|guid|idx|serial( n\w+)?$)\b|"
    r"^(unnamed.*|user|subject|participant|patient|device|session|annotator|file( ?name)?|path)$"
)
_CLOCK = re.compile(
    r"\b((up|run)?time|zeit|elapsed|epoch|clock|ticks?|millis|micros)\b|"
    r"^(t|ts|ms|secs?|seconds?|minutes?|hours?|days?|week|month|year)( m?s)?$"
)
_COUNTER = re.compile(
    r"(\b(index|row|line|record|sample|frame|seq|counter|key|pk|no|nr|num|number|ticket|order|run)|\w{3}id|#)$"
)
_PLACE = re.compile(r"\b(place|location|site|address|city|station|room|name|author)$")


@dataclass(frozen=True)
class Column:
    name: str
    role: Role
    why: str = ""  # it is left out; nothing, for an input or the label
    numeric: bool = False
    length: int = 1  # of a series
    words: float = 0  # in a cell, on average, if it could be read as text


@dataclass(frozen=True)
class Description:
    columns: list[Column]
    task: dict[str, Any]  # the inputs, their kind and length, and the words of any categories
    others: list[str]  # the columns that a model of the other kind would read


class NoLabelColumnError(InputError):
    def __init__(self, message: str, candidates: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.candidates = candidates


def label_column(tables: Sequence[Table]) -> str:
    """One with a usual name; else the only one of few values; else the only such one with gaps."""
    names = _names(tables, [])
    named = next((names[name] for name in LABEL_COLUMNS if name in names), None)
    if named and spelling(named) != "category":  # which is as often an input
        return named
    having = {name: [table for table in tables if table.has(name)] for name in names.values()}
    cells = {
        name: _filled(single_label(cell) for table in own for cell in table.column(name))
        for name, own in having.items()
        if _column(name, own).role not in ("time", "identifier")
    }
    few = [name for name, own in cells.items() if 2 <= len(classes_in(own)) <= min(_MOST_WORDS, len(own) / 2)]
    rows = sum(len(table.rows) for table in tables)
    gapped = [name for name in few if len(cells[name]) < rows]
    if named and (named not in few or named in gapped or not gapped):
        return named
    for candidates in () if named else (few, gapped):
        if len(candidates) == 1:
            _require_a_header(having[candidates[0]], candidates[0])
            return candidates[0]
    raise NoLabelColumnError(
        f"Cannot tell which of {listed(few or having)} in {tables[0].source} holds the labels. "
        "Name it with --label.",
        few,
    )


def _names(tables: Sequence[Table], but: Sequence[str]) -> dict[str, str]:
    """By their spelling, each as the first file that has it writes it."""
    return {spelling(name): name for table in reversed(tables) for name in table.columns_but(but)}


def _require_a_header(tables: Sequence[Table], label: str) -> None:
    """A title with a comma in it looks like one, and the real header then like a class of one row."""
    first, *rest = (cell.strip() for table in tables for cell in table.column(label))
    if first and len(classes_in([first, *rest])) > len(classes_in(rest)):
        raise InputError(
            f"{tables[0].source}: row {tables[0].numbers[0]} could be the header, "
            f"since no other row has {first!r}. Name the column of labels with --label."
        )


def describe(
    tables: Sequence[Table],
    label: str,
    *,
    named: Sequence[str] = (),
    choose: bool = True,
    kind: Kind | None = None,
    owner: str | None = None,
) -> Description:
    """The inputs are those `named` and, with `choose`, the best of the rest for a model of that `kind`."""
    source = tables[0].source
    columns = {spelling(column.name): column for column in described_columns(tables, label)}
    for key in _beside_labels(tables, label, [key for key, column in columns.items() if not column.why]):
        columns[key] = replace(columns[key], role="note", why="only labelled rows have it", words=0)
    if (key := spelling(owner or "")) in columns:
        columns[key] = replace(columns[key], role="identifier", why="it names each row's device")
    taken = {name: columns.get(spelling(name)) or _column(name, tables) for name in named}
    if choose:
        kind, best = _best(list(columns.values()), kind)
        # In the order of their names, so that the order of a file's columns changes nothing.
        best, given = sorted(best, key=lambda column: column.name.casefold()), set(map(spelling, named))
        taken |= {column.name: column for column in best if spelling(column.name) not in given}
    if not taken:
        reasons = "".join(f" {each.name!r}: {each.why or each.role}." for each in [*columns.values()][:6])
        raise InputError(
            f"{source} has no column to read{f' as {kind}' if kind else ''} beside the labels in "
            f"{label!r}.{reasons} Add one, or name it with --inputs or task.inputs."
        )
    kind = kind or _kind(taken.values())
    task: dict[str, Any] = {"inputs": list(taken), "kind": kind}
    if kind == "numbers":
        length = statistics.mode([column.length for column in taken.values() if column.numeric] or [1])
        if length * len(taken) > _MOST_VALUES:
            raise InputError(f"{source} has over {_MOST_VALUES:,} values in a row. Cut the series shorter.")
        task |= {"length": length, "categories": _categories(tables, taken)}
    read, shown = set(map(spelling, taken)), [Column(label, "label")]
    reader = "series" if task.get("length", 1) > 1 else {"image": "one image"}.get(kind, kind)
    for key, column in columns.items():
        shown.append(replace(column, why="" if key in read else column.why or f"the model reads {reader}"))
    rest = [column for key, column in columns.items() if key not in read]
    if kind == "numbers":
        others = [column for column in rest if column.words >= _SENTENCE_WORDS and column.role != "category"]
    else:
        others = _best(rest, "numbers")[1] if any(each.numeric and not each.why for each in rest) else []
    return Description(shown, task, [column.name for column in others])


def described_columns(tables: Sequence[Table], label: str) -> list[Column]:
    """Each by its own values, but for the labels."""
    return [_column(name, tables) for name in _names(tables, [label]).values()]


def _beside_labels(tables: Sequence[Table], label: str, names: list[str]) -> list[str]:
    """A class's code or a labeller's remark would give the answer away, and new rows lack it."""

    def empty(name: str) -> Iterator[bool]:
        return (not _filled([cell]) for table in tables for cell in table.with_column(name).column(name))

    if sum(pool := list(empty(label))) < max(10, len(pool) / 2):
        return []
    lacking = [name for name in names if all(compress(empty(name), pool))]
    return lacking if lacking != names else []


def _best(columns: Sequence[Column], kind: Kind | None) -> tuple[Kind | None, list[Column]]:
    """An image; else real text; else the numbers and categories; else whatever text there is."""

    def having(*roles: Role) -> list[Column]:
        return [column for column in columns if column.role in roles and not column.why]

    measures = having("number", "series")
    length = max((column.length for column in measures), default=1)
    readings = [column for column in measures + having("category") if column.length == length]
    wordy = [column for column in columns if column.words >= _SENTENCE_WORDS]
    choices: list[tuple[Kind, list[Column]]] = [
        ("image", sorted(having("image"), key=lambda column: column.name)[:1]),
        ("text", having("text")),
        ("numbers", readings if measures else []),
        ("text", wordy or [column for column in columns if column.role == "note" and column.words]),
        ("numbers", readings if len(readings) > 1 or kind else []),
        ("text", having("category")),
        ("numbers", [column for column in columns if column.why == _COUNTS]),
    ]
    return next(((each, best) for each, best in choices if best and kind in (None, each)), (kind, []))


def _kind(columns: Collection[Column]) -> Kind:
    roles = {column.role for column in columns}
    numbers = "text" not in roles and any(column.numeric for column in columns)
    return "image" if "image" in roles else "numbers" if numbers else "text"


def _categories(tables: Sequence[Table], columns: Mapping[str, Column]) -> dict[str, list[str]]:
    """Of the columns that hold a few words. A slip is not listed, so that it is named as an unknown word."""
    categories = {}
    for name in (name for name, column in columns.items() if not column.numeric and column.role != "time"):
        cells = _filled(cell for table in tables for cell in table.column(name))
        if 0 < len(words := classes_in(cells)) <= _MOST_WORDS:
            counts = Counter(map(label_key, cells))
            slipped = dict(slips({word: counts[label_key(word)] for word in words}))
            categories[name] = [word for word in words if word not in slipped]
    return categories


def _filled(cells: Iterable[str]) -> list[str]:
    return list(filterfalse(NO_VALUE.fullmatch, map(str.strip, cells)))


def _column(name: str, tables: Sequence[Table]) -> Column:
    if lacking := next((table for table in tables if not table.has(name)), None):
        return Column(name, "note", f"{lacking.source} has no such column")
    filled = [_filled(table.column(name)) for table in tables]
    cells = [cell for own in filled for cell in own]
    if not cells:
        return Column(name, "constant", "it is empty")
    sample = cells[:: len(cells) // _SAMPLE + 1]
    if 2 * sum(is_embedded(cell) or cell[-5:].casefold().endswith(SUFFIXES) for cell in sample) > len(sample):
        return Column(name, "image")
    read = numbers_in(sample)
    values = [each for each in read if each and not all(map(math.isnan, each))]
    distinct, bad = len(set(cells)), read.count(None)
    distinct = len(set(map(label_key, set(cells)))) if distinct <= 4 * _MOST_WORDS else distinct
    few = distinct <= min(_MOST_WORDS, len(cells) / 2)
    # A failing sensor writes the same word among many numbers, and a category such as "5+" has few of them.
    unread = {cell for cell, each in zip(sample, read, strict=True) if each is None}
    varied = len({each[0] for each in values}) > 5 * len(unread)
    numeric = varied or len(values) > (4 * bad if few and bad > 1 else bad)
    words = " ".join(re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).casefold()
    share = len(cells) / sum(len(table.rows) for table in tables)
    length = statistics.mode(map(len, values)) if numeric else 1
    if share < (0.05 if numeric and distinct > 1 else 0.25):
        return Column(name, "note", f"it is filled in {len(cells):,} of the rows", numeric, length)
    if distinct == 1:
        return Column(name, "constant", "it has one value", numeric, length)
    if length > 1:
        return Column(name, "series", numeric=True, length=length)
    if re.search(r"^labels?[ \d]|\blabel$", words):
        return Column(name, "label", "it is named as labels too", numeric)
    if numeric and bad > max(2, len(values)):
        return Column(name, "number", "most of its cells are not numbers", numeric)
    if numeric:
        return Column(name, *_of_numbers(words, max(filled, key=len)), numeric=True)
    return _of_words(name, words, sample, few and distinct, share)


def _of_numbers(name: str, cells: Sequence[str]) -> tuple[Role, str]:
    values = [each[0] for each in numbers_in(cells) if each and not math.isnan(each[0])]
    steps = [after - before for before, after in pairwise(values) if after != before]
    rising = sum(step > 0 for step in steps)
    # A clock or a counter may start again with each recording.
    ordered = len(steps) >= 3 and max(rising, len(steps) - rising) >= 0.85 * len(steps)
    whole, low, high = all(map(float.is_integer, values)), min(values, default=0), max(values, default=0)
    usual = statistics.median(steps) if ordered and len(steps) >= max(9, 0.9 * len(values)) else 0
    near = sum(abs(step / usual - 1) <= (0.5 if whole else 0.05) for step in steps) if usual else 0
    even = bool(usual) and near >= 0.8 * len(steps)
    gaps = {round(after - before, 6) for before, after in pairwise(sorted(values))}
    unique = len(values) >= 10 and 0 not in gaps
    since_1970 = any(low / unit >= 9e8 and high / unit <= 2.2e9 for unit in (1, 1e3, 1e6, 1e9))
    clock = bool(_CLOCK.search(name))
    if since_1970 and (ordered or clock or high < 1.1 * low):
        return "time", "it holds times since 1970"
    if all(_COMPACT_DATE.fullmatch(cell) for cell in cells[:_SAMPLE]):
        return "time", "it holds dates"
    if _TIME.search(name) or (clock and (ordered or (unique and len(gaps) == 1))):
        return "time", "it is named as a time"
    if whole and (_IDENTIFIER.search(name) or (_COUNTER.search(name) and (ordered or unique))):
        return "identifier", "it is named as an identifier"
    if whole and unique:
        # Measurements so close together would repeat, and seldom all have the same many digits.
        crowded = len(values) ** 2 >= 10 * ((high - low) / math.gcd(*map(int, gaps)) + 1)
        coded = len(set(map(len, cells))) == 1 and (len(cells[0]) >= 8 or min(cells)[0] == "0")
        if crowded or (coded and all(map(str.isdigit, cells))):
            return "identifier", _COUNTS
    # A reading may rise evenly too, but a clock starts at 0, or counts a spreadsheet's days.
    counting = even and unique and (whole or abs(low) <= abs(usual) or 36_000 < low < high < 55_000)
    return ("identifier", _COUNTS) if counting else ("number", "")


def _of_words(name: str, spelt: str, sample: Sequence[str], few: int, share: float) -> Column:
    """`few` is the number of different cells, if that is small, and `share` that of the rows with one."""

    def mostly(fits: Callable[[str], object]) -> bool:
        return sum(bool(fits(cell[:200])) for cell in sample) >= 0.8 * len(sample)

    def length(cells: Iterable[str]) -> float:
        return statistics.fmean(len(_WORD.findall(cell[:200])) for cell in cells)

    words, numbered, usual = length(sample), mostly(re.compile(r"\d").search), statistics.mode(sample)
    rest = [cell for cell in sample if cell != usual] or sample
    if mostly(lambda cell: _MOMENT.fullmatch(cell.casefold())) or (_TIME.search(spelt) and numbered):
        return Column(name, "time", "it holds dates or times")
    # A device or a subject may be a kind, or a topic.
    if _IDENTIFIER.search(spelt) and (words < 2 or numbered) and spelt not in ("device", "subject"):
        return Column(name, "identifier", "it is named as an identifier")
    if mostly(re.compile(r'\{\s*"').match):
        return Column(name, "note", "it holds JSON objects, whose fields need columns of their own")
    if TEXT_NAME.fullmatch(spelt) and words >= 1.5 and share >= 0.5 and (spelt == "text" or not few):
        return Column(name, "text", words=words)
    if len(rest) < min(len(sample) / 2, 2 * len(set(rest))) and length(rest) >= _SENTENCE_WORDS:
        return Column(name, "note", f"most rows have {usual[:30]!r}, and a few a remark", words=words)
    if few and (words < 4 or few < 8):
        return Column(name, "category", words=words)
    if mostly(_WITH_UNIT.fullmatch):
        return Column(name, "note", f"its numbers have a unit, as {usual[:30]!r} does; delete that to use it")
    if words < _SENTENCE_WORDS:
        if mostly(re.compile(r"[\w#-]*\d[\w.-]*", re.ASCII).fullmatch):
            return Column(name, "identifier", "it holds codes that seldom repeat")
        return Column(name, "note", "its cells are neither numbers, sentences nor a few words", words=words)
    if _PLACE.search(spelt) or (words < 5 and mostly(str.istitle)):
        return Column(name, "note", "it holds names or places", words=words)
    why = "" if share >= 0.5 else "it is empty in most rows"
    return Column(name, "note" if why else "text", why, words=words)
