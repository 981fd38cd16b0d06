"""What the page needs of the rows that it labels, be they a file's or a device's."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from filelock import FileLock

from fewfed.common.data.examples import Inputs
from fewfed.common.recipe.schema import Task
from fewfed.deploy.labelling.labels import Labels


@dataclass(frozen=True)
class Row:
    inputs: Inputs
    about: Mapping[str, str]  # other cells, which the model does not read


@dataclass(frozen=True)
class Step:
    """What to do with the labels."""

    text: str
    command: str


class Rows(Protocol):
    name: str
    task: Task  # its classes are not the page's
    notes: list[str]
    lock: FileLock  # held from reading the labels to writing them, so that processes take turns

    @property
    def keys(self) -> Collection[int]:
        """Each stays with its row, wherever that moves."""

    def read(self) -> Labels: ...

    def write(self, labels: Labels) -> None:
        """They are on disk when it returns."""

    def get(self, keys: Sequence[int]) -> dict[int, Row]:
        """Those that can be used."""

    def search(self, words: Sequence[str], most: int) -> list[int]:
        """The rows that have every word, in any letter case."""

    def embed(self, keys: Sequence[int]) -> dict[int, np.ndarray]:
        """Of those that can be used. One thread makes all calls of this and the next."""

    def embed_names(self, phrases: Sequence[str]) -> np.ndarray:
        """Empty if the model does not go by names."""

    def finish(self, labels: Labels, program: str) -> list[Step]:
        """Make ready to train."""
