"""From a row's cells to what a numeric network reads.

A column of numbers is stored as a JSON list and gives one channel. A category is stored as its word, and
gives a channel for each of its words.
"""

import json
import math
import re
import unicodedata
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from .numbers import BadNumberError, UnreadableError, marks_in, values_in

_EMPTY_JSON = re.compile(r'[\[{]([\s\[\]{},]|"\s*"|null|NaN)*[\]}]')


def word_key(word: str) -> str:
    """Equal for spellings of one word: another letter case, stray spaces, `1` and `1.0`."""
    key = " ".join(unicodedata.normalize("NFKC", word).split()).casefold()
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", key)


def is_blank(cell: Any) -> bool:
    """Nothing, NaN, only characters that do not show, or a container of no more, even as JSON text."""
    if isinstance(cell, list | tuple | dict):
        return all(map(is_blank, cell))
    if isinstance(cell, str):
        unseen = all(unicodedata.category(each) in ("Cc", "Cf", "Zs", "Zl", "Zp") for each in cell)
        return unseen or bool(_EMPTY_JSON.fullmatch(cell))
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def stored_numbers(cell: str, length: int, marks: Collection[str]) -> str:
    values = values_in(cell, marks)
    if len(values) != length and not all(map(math.isnan, values)):
        raise BadNumberError(f"it has {len(values)} values, and the model reads {length}. Pad or cut it")
    return json.dumps(values if len(values) == length else [math.nan] * length)


def typed(cell: Any) -> Any:
    """A program's own number or array as a list, in which a point is never taken to mark thousands."""
    if isinstance(cell, np.ndarray | tuple):
        return np.asarray(cell).tolist()
    return [float(cell)] if isinstance(cell, float | np.floating) and math.isfinite(cell) else cell


class Channels:
    def __init__(
        self, columns: Sequence[str], categories: Mapping[str, Sequence[str]], length: int | None, scale: str
    ) -> None:
        self._columns, self._length, self._log = columns, length or 1, scale == "log"
        self.words = {name: list(dict.fromkeys(map(word_key, words))) for name, words in categories.items()}
        counts = [len(self.words.get(name, ())) for name in columns]
        self.word_counts = np.repeat(counts, np.maximum(counts, 1))  # of each channel's column; 0 for numbers
        self.shape = len(self.word_counts), self._length

    def values(self, stored: Sequence[str]) -> np.ndarray:
        """[channels, length], with NaN for what is missing. So is a word that the model lacks."""
        rows = []
        for name, cell in zip(self._columns, stored, strict=True):
            if (words := self.words.get(name)) is None:
                rows.append(json.loads(cell))
            else:
                key = word_key(cell)
                rows += [[word == key if key in words else math.nan] * self._length for word in words]
        values = np.array(rows, np.float32)
        return np.sign(values) * np.log1p(abs(values)) if self._log else values

    def read(self, cells: Sequence[Any]) -> np.ndarray:
        """`values`, of a row as a program gives it."""
        stored = {
            name: "" if is_blank(cell) else str(cell if name in self.words else typed(cell)).strip()
            for name, cell in zip(self._columns, cells, strict=True)
        }
        numeric = {name: cell for name, cell in stored.items() if name not in self.words}
        marks = marks_in(numeric.values())
        for name, cell in numeric.items():
            try:
                stored[name] = stored_numbers(cell, self._length, marks)
            except UnreadableError as error:
                warnings.warn(f"Column {name!r}: {error}, so it counts as missing.", stacklevel=2)
                stored[name] = stored_numbers("", self._length, marks)
        return self.values(list(stored.values()))


def has_input(values: np.ndarray, scale: np.ndarray) -> bool:
    """A channel that never varied in training says nothing."""
    return not np.isnan(values[scale[1] > 0]).all()


def scaled(values: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """By each channel's mean and spread. What is missing becomes the mean, as does all at a spread of 0."""
    mean, spread = scale[..., None]
    known = (spread > 0) & ~np.isnan(values)
    return np.divide(values - mean, spread, out=np.zeros_like(values), where=known)
