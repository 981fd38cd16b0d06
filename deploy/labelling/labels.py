"""The classes and labels of some rows, as one value, and the changes that the page makes to it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from fewfed.common.data.examples import label_key, labels_in
from fewfed.common.errors import InputError
from fewfed.common.recipe.schema import MOST_CLASSES

LONGEST_NAME = 100
Origin = Literal["data", "chosen", "random"]  # the label came with the data, or the row was picked so


@dataclass(frozen=True)
class Mark:
    label: str | None  # None for a skipped row
    origin: Origin = "data"
    confirmed: bool = False  # on a second look


@dataclass(frozen=True)
class Labels:
    classes: tuple[str, ...] = ()
    marks: Mapping[int, Mark] = field(default_factory=dict)  # by rows' keys, the oldest first

    @classmethod
    def of(cls, classes: Iterable[str], marks: Mapping[int, Mark]) -> "Labels":
        """With a class for every label, and one spelling for each class."""
        names: dict[str, str] = {}
        used = dict.fromkeys(mark.label for mark in marks.values() if mark.label)
        spelt = {name: names.setdefault(label_key(name), name) for name in (*classes, *used)}
        respelt = {
            key: replace(mark, label=spelt[mark.label])
            for key, mark in marks.items()
            if mark.label and spelt[mark.label] != mark.label
        }
        return cls(tuple(names.values()), {**marks, **respelt})

    @cached_property
    def given(self) -> dict[int, str]:
        return {key: mark.label for key, mark in self.marks.items() if mark.label}

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(self.given.values())

    def named(self, name: str) -> str | None:
        """The class that is spelt so, or nearly so."""
        return next((each for each in self.classes if label_key(each) == label_key(name)), None)

    def with_class(self, name: str) -> "Labels":
        if self.named(name):
            return self
        if len(self.classes) >= MOST_CLASSES:
            raise InputError(f"A classifier has at most {MOST_CLASSES:,} classes. Merge some.")
        return replace(self, classes=(*self.classes, class_name(name)))

    def with_mark(self, key: int, mark: Mark) -> "Labels":
        marks = dict(self.marks)
        marks.pop(key, None)
        return replace(self, marks=marks | {key: mark})

    def renamed(self, old: str, new: str) -> "Labels":
        """If `new` is another class, the two are merged."""
        other = self.named(new)
        merging = other not in (None, old)
        new = other if other and merging else class_name(new)
        classes = (new if each == old else each for each in self.classes if not (merging and each == old))
        moved = {key: replace(mark, label=new) for key, mark in self.marks.items() if mark.label == old}
        return Labels(tuple(classes), {**self.marks, **moved})

    def without(self, name: str) -> "Labels":
        if self.counts[name]:
            raise InputError(f"{name!r} has labels. Merge it into another class.")
        return replace(self, classes=tuple(each for each in self.classes if each != name))


@dataclass(frozen=True)
class Change:
    """What one action did, as pairs of before and after."""

    classes: tuple[tuple[str, ...], tuple[str, ...]]
    marks: Mapping[int, tuple[Mark | None, Mark | None]]

    @classmethod
    def between(cls, before: Labels, after: Labels) -> "Change":
        old, new = before.marks, after.marks
        marks: dict[int, tuple[Mark | None, Mark | None]]
        marks = {key: (old.get(key), mark) for key, mark in new.items() if old.get(key) is not mark}
        marks |= {key: (old[key], None) for key in old.keys() - new.keys()}
        return cls((before.classes, after.classes), marks)

    def undone(self, labels: Labels) -> Labels:
        """All that others have done since stays."""
        (before, after), marks = self.classes, dict(labels.marks)
        for key, (old, new) in self.marks.items():
            if marks.get(key) != new:
                raise InputError("That cannot be undone, since it has been changed again in another tab.")
            if old:
                marks[key] = old
            else:
                del marks[key]
        kept = [name for name in before if name in labels.classes or name not in after]
        return Labels.of([*kept, *(name for name in labels.classes if name not in after)], marks)


def class_name(typed: str) -> str:
    """One that a file of labels can hold."""
    name = " ".join(typed.encode(errors="replace").decode().replace("\0", "").split())
    if not 0 < len(name) <= LONGEST_NAME or not label_key(name):
        raise InputError(f"Give the class a name of 1 to {LONGEST_NAME} characters.")
    if labels_in(name) != [name]:
        raise InputError(f"In a file, {name!r} would be read as a list of labels. Leave the brackets out.")
    return name
