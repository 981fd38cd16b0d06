"""Sums over the rows that a model has met in service, and what its training leads one to expect of them."""

from collections.abc import Iterable
from typing import Literal, get_args

import numpy as np
from pydantic import BaseModel

# Rows that an app had classified; new stored rows; and rows that were given a label after the model came.
Source = Literal["classified", "fed", "labelled"]
SOURCES: tuple[Source, ...] = get_args(Source)
WIDTH = 32  # of a row's features, once reduced
_NUMBERS = ("count", "rows", "confidence", "unfamiliar", "squares", "agreed", "unknown")
_NAMED_CLASSES = 12
DAY_S = 86_400


def day_of(seconds: float) -> int:
    """Counted from 1970, in UTC."""
    return int(seconds // DAY_S)


class Sums(BaseModel, frozen=True, allow_inf_nan=False):
    count: float = 0  # of all rows
    rows: float = 0  # of those that are summed, which may be a sample
    confidence: float = 0
    unfamiliar: float = 0
    squares: float = 0  # of all the features
    agreed: float = 0  # labels that the model predicts
    unknown: float = 0  # labels of classes that it lacks
    mix: list[float] = []  # by predicted class
    features: list[float] = []

    @staticmethod
    def size(classes: int) -> int:
        return len(_NUMBERS) + classes + WIDTH

    @property
    def vector(self) -> np.ndarray:
        return np.array([*(getattr(self, name) for name in _NUMBERS), *self.mix, *self.features])

    @classmethod
    def of(cls, vector: np.ndarray) -> "Sums":
        values = vector.tolist()
        numbers = dict(zip(_NUMBERS, values, strict=False))
        return cls(**numbers, mix=values[len(_NUMBERS) : -WIDTH], features=values[-WIDTH:])

    @classmethod
    def total(cls, parts: Iterable["Sums"]) -> "Sums":
        vectors = [part.vector for part in parts]
        return cls.of(np.sum(vectors, axis=0)) if vectors else cls()


class Reference(BaseModel, frozen=True):
    """What is known of a model before it has served. None is what it does not record."""

    classes: list[str] = []  # of a number, the parts of its range
    shares: list[float] | None = None  # of the classes, in training
    unfamiliar: float | None = None  # the share that is flagged among rows like those
    whitened: int = 0  # so many of the features have mean 0 and variance 1 over them
    numbers: bool = False  # whether it reads numbers

    @property
    def blind_spots(self) -> list[str]:
        if self.unfamiliar is not None:
            return []
        return [
            "This model keeps no record of its training rows. So it flags none as unfamiliar, and is "
            "compared only with its own first weeks in service."
        ]


class Figures(BaseModel):
    """Sums as people read them. None is what their source or their model does not give."""

    count: int  # of rows
    shares: dict[str, float] = {}  # of the commonest predictions
    confidence: float | None = None  # the mean
    unfamiliar: float | None = None  # a share, like the next
    agreement: float | None = None  # with labels that came later

    @classmethod
    def of(cls, sums: Sums, source: Source, reference: Reference) -> "Figures":
        def share(part: float) -> float:
            return round(min(1, max(0, part / max(1, sums.rows))), 4)

        if source == "labelled":
            return cls(count=round(sums.count), agreement=share(sums.agreed))
        commonest = sorted(zip(reference.classes, sums.mix, strict=True), key=lambda each: -each[1])
        return cls(
            count=round(sums.count),
            shares={name: share(rows) for name, rows in commonest[:_NAMED_CLASSES]},
            confidence=share(sums.confidence) or None,
            unfamiliar=None if reference.unfamiliar is None else share(sums.unfamiliar),
        )
