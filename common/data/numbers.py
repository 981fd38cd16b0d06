"""Numbers and lists of numbers as people type them, and as a device stores them: in JSON."""

import json
import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from fewfed.common.data.examples import Inputs

MOST_VALUES = 100_000  # in one example
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-"}
_LARGEST = 1e30
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_GROUPED_BY_POINTS = re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+,\d*")
_SPACE_IN_THOUSANDS = re.compile(r"(?<=\d) (?=\d{3}\b)")


class BadNumberError(Exception):
    """Its text says why, and what to do."""


def has_decimal_commas(cells: Sequence[str]) -> bool | None:
    """None if the column's cells cannot tell a decimal comma from a separator of thousands."""
    with_commas = [cell for cell in cells if "," in cell and not cell.startswith("[")]
    if any(not _GROUPED.fullmatch(cell) for cell in with_commas):
        return True
    return False if any(cell.count(",") > 1 or "." in cell for cell in cells) or not with_commas else None


def values_in(cell: str, decimal_commas: bool | None = False) -> list[float]:
    """NaN where a value is missing. A list is in brackets, with commas, semicolons or spaces between."""
    if cell.startswith("[") and cell.endswith("]"):
        inner = cell[1:-1].strip()
        separator = ";" if ";" in inner else "," if "," in inner else None
        parts = inner.split(separator)
        with suppress(ValueError):  # most lists are plain, and have very many values
            if sum(map(abs, values := list(map(float, parts)))) <= _LARGEST:
                return values
        return [_number(part.strip(), separator == ";") for part in parts]
    return [_number(cell, decimal_commas)]


def stored_numbers(cell: str, length: int, decimal_commas: bool | None) -> str:
    values = values_in(cell, decimal_commas)
    if len(values) != length and not all(map(math.isnan, values)):
        raise BadNumberError(f"it has {len(values)} values, and the model reads {length}. Pad or cut it")
    return json.dumps(values if len(values) == length else [math.nan] * length)


def array_of(inputs: Inputs) -> np.ndarray:
    """[columns, values in each]."""
    return np.array(json.loads(f"[{','.join(inputs)}]"), np.float32)


def _number(text: str, decimal_commas: bool | None) -> float:
    try:
        if abs(value := float(text)) <= _LARGEST:
            return value
    except ValueError:
        pass
    plain = _SPACE_IN_THOUSANDS.sub("", unicodedata.normalize("NFKC", text)).replace("\N{MINUS SIGN}", "-")
    if "," in text:
        if decimal_commas is None:
            raise BadNumberError(
                f"the comma in {text!r} may mark decimals or thousands. Use a point, or none"
            )
        if _GROUPED_BY_POINTS.fullmatch(plain):
            plain = plain.replace(".", "")
        plain = plain.replace(",", "." if decimal_commas else "")
    try:
        value = float(plain)
    except ValueError:
        if text.casefold() in _MISSING:
            return math.nan
        if text.casefold() in ("true", "false"):
            return float(text.casefold() == "true")
        raise BadNumberError(
            f"{text[:40]!r} is not a number. Correct it, empty it, or leave the column out of task.inputs"
        ) from None
    if abs(value) > _LARGEST:
        raise BadNumberError(f"{text[:40]!r} is too large. Correct it or empty it")
    return value
