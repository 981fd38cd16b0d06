"""Numbers and lists of numbers as people type them."""

import math
import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-"}
_LARGEST = 1e30
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # its mark may be for decimals or for thousands
_BY_DECIMAL_MARK = {
    ".": re.compile(r"[+-]?(\d*\.\d+([eE][+-]?\d+)?|\d+\.|[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?)"),
    ",": re.compile(r"[+-]?(\d*,\d+([eE][+-]?\d+)?|\d+,|[1-9]\d{0,2}(\.\d{3})+(,\d*)?)"),
}
_NEGATIVE = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-")  # as accounts write it
_SPACE_IN_THOUSANDS = re.compile(r"(?<=\d) (?=\d{3}\b)")


class BadNumberError(ValueError):
    """Its text says why, and what to do."""


class UnreadableError(BadNumberError):
    """No number at all, as a failing sensor writes."""


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def decimal_mark(cell: str) -> str:
    """The point or the comma, if this cell alone shows which marks decimals."""
    if cell.startswith("[") or not ("." in cell or "," in cell) or _EITHER.fullmatch(plain := _plain(cell)):
        return ""
    return next((mark for mark, form in _BY_DECIMAL_MARK.items() if form.fullmatch(plain)), "")


def marks_in(cells: Collection[str]) -> set[str]:
    point = any(decimal_mark(cell) == "." for cell in cells)
    comma = any(decimal_mark(cell) == "," for cell in cells if "," in cell or cell.count(".") > 1)
    return set("." * point + "," * comma)


def values_in(cell: str, marks: Collection[str] = ()) -> list[float]:
    """NaN where a value is missing. `marks` are the decimal marks seen beside it, which settle `1,450`.

    A list is in brackets, with commas, semicolons or spaces between.
    """
    if not (cell.startswith("[") and cell.endswith("]")):
        return [_number(cell, marks)]
    inner = cell[1:-1].strip()
    separator = ";" if ";" in inner else "," if "," in inner else None
    parts = inner.split(separator)
    with suppress(ValueError):  # most lists are plain, and have very many values
        if sum(map(abs, values := list(map(float, parts)))) <= _LARGEST:
            return values
    parts = [part.strip() for part in parts]
    marks = marks_in(parts) | {"," for part in parts if "," in part}
    return [_number(part, marks) for part in parts]


def _plain(text: str) -> str:
    if text[-1:] in ")-" and (negative := _NEGATIVE.fullmatch(text)):
        return f"-{negative[1] or negative[2]}"
    if text.isascii() and " " not in text:
        return text
    return _SPACE_IN_THOUSANDS.sub("", unicodedata.normalize("NFKC", text)).replace("\N{MINUS SIGN}", "-")


def _number(text: str, marks: Collection[str]) -> float:
    plain = _plain(text)
    if "," in plain or "," in marks or plain.count(".") > 1:
        if _EITHER.fullmatch(plain) and len(marks) != 1:
            raise BadNumberError(
                f"the {'comma' if ',' in plain else 'point'} in {text!r} may mark decimals or thousands. "
                "Write all decimals with a point, and thousands with no mark"
            )
        if mark := next(iter(marks)) if _EITHER.fullmatch(plain) else decimal_mark(plain):
            plain = plain.replace("." if mark == "," else ",", "").replace(",", ".")
    try:
        value = float(plain)
    except ValueError:
        if is_missing(text):
            return math.nan
        if text.casefold() in ("true", "false"):
            return float(text.casefold() == "true")
        raise UnreadableError(f"{text[:40]!r} is not a number") from None
    if abs(value) > _LARGEST:
        raise UnreadableError(f"{text[:40]!r} is too large")
    return value
