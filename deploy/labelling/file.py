"""A file's rows for the page. The labels go in a folder beside it, and the file is never changed."""

import hashlib
import json
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from pydantic import BaseModel

from fewfed.common.data.cells import NO_VALUE, csv_text, spelling
from fewfed.common.data.examples import Inputs, inputs_of, label_key, tag_of
from fewfed.common.data.inputs import stored_inputs, stored_labels
from fewfed.common.data.pictures import BrokenPictureError, is_embedded, picture_path, stored_picture
from fewfed.common.errors import InputError, listed
from fewfed.common.files import (
    FORMAT,
    acquired,
    check_format,
    make_folder,
    reading,
    write_atomically,
    writing,
)
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.embedder import Embedder
from fewfed.common.recipe.reading import HUB_PREFIX
from fewfed.common.recipe.schema import Cache
from fewfed.common.wording import counted
from fewfed.deploy.labelling.labels import Labels, Mark, Origin, class_name
from fewfed.deploy.labelling.rows import Row, Step
from fewfed.deploy.workflows.init import encoding_option
from fewfed.deploy.workflows.unlabelled import Pile

_ELSEWHERE = "Give --out another folder for the labels."


class _Saved(BaseModel):
    """`labels.json`"""

    format: int = FORMAT
    task: dict[str, Any] = {}  # guessed once, since the rows' keys depend on it
    classes: list[str] = []
    offered: list[str] = []  # by the data or by --classes, so that one that was renamed does not come back
    marks: dict[int, tuple[str | None, Origin, bool]] = {}  # those that the data does not have
    beneath: dict[int, list[str]] = {}  # the data's own labels of those rows, when they were last seen
    written: list[str] = []  # digests of the files made for training, which alone may be replaced


def folder_for(source: str) -> Path:
    path = Path(source.replace("/", "-").replace(":", "-") if source.startswith(HUB_PREFIX) else source)
    return Path(f"{os.path.abspath(path)}.labels")  # noqa: PTH100, since a link's own place is wanted


class FileRows:
    def __init__(
        self,
        source: str,
        out: Path | None = None,
        encoding: str = "utf-8",
        *,
        label: str | None = None,
        inputs: Sequence[str] = (),
        classes: Sequence[str] = (),
        model: str | None = None,
    ) -> None:
        self.folder = (out or folder_for(source)).absolute()
        self._source, self._encoding, self._path = source, encoding, self.folder / "labels.json"
        self.name = Path(source).resolve().name.encode(errors="replace").decode()
        self.lock = FileLock(self.folder / ".lock")
        if self.folder.resolve().is_relative_to(Path(source).resolve()):
            raise InputError(f"{self.folder} would be read as part of {source}. {_ELSEWHERE}")
        self._last: tuple[bytes, _Saved, Labels] | None = None
        classes = Labels.of(map(class_name, classes), {}).classes
        if (saved := self._parsed(self._content())).marks:
            self._pile = Pile.read_as(source, encoding, saved.task, model)
            self._require_same(label, inputs)
        else:
            self._pile = Pile.read(source, encoding, label=label, inputs=inputs, classes=classes, model=model)
        self.task, self.notes = self._pile.task, list(self._pile.table.notes)
        self._index()
        self._begin([*self.task.classes, *classes])

    def _require_same(self, label: str | None, inputs: Sequence[str]) -> None:
        task = self._pile.task
        other_inputs = inputs and set(map(spelling, inputs)) != set(map(spelling, task.columns))
        if other_inputs or (label and spelling(label) != spelling(task.label_column)):
            raise InputError(
                f"The labels in {self.folder} are for {task.label_column!r}, from {listed(task.columns)}. "
                "Leave --label and --inputs out or, to start afresh, give --out another folder."
            )

    def _index(self) -> None:
        """A row's key comes from what the model reads of it, or from a picture's path. Twins share one."""
        table, task = self._pile.table, self.task
        if task.kind == "image":  # which are opened only when needed
            rows = enumerate(inputs_of(table, task.columns))
            self._inputs = {row: cells for row, cells in rows if cells[0]}
        else:
            self._inputs, faults = stored_inputs(table, task)
            self.notes += [f"Skipped {fault}" for fault in faults]
        if not self._inputs:
            raise InputError(f"No row of {self._source} has an input under {listed(task.columns)}. Add some.")
        self._key_of = {row: _key(cells) for row, cells in self._inputs.items()}
        self.keys = {key: row for row, key in reversed(self._key_of.items())}
        self._own = [
            label if label and (label in task.labels or not NO_VALUE.fullmatch(label)) else None
            for label in stored_labels(table, task, keep_unknown=True)
        ]
        self._own_marks = {key: Mark(label) for row, key in self._key_of.items() if (label := self._own[row])}
        self._beneath: dict[int, list[str]] = {}  # twins may disagree
        for row, key in self._key_of.items():
            if label := self._own[row]:
                self._beneath[key] = sorted({*self._beneath.get(key, ()), label_key(label)})

    def _begin(self, offered: Sequence[str]) -> None:
        with writing(self.folder, _ELSEWHERE):
            make_folder(self.folder.parent)
            self.folder.mkdir(0o700, exist_ok=True)  # it will hold a copy of the data
            with acquired(self.lock, f"Another fewfed is busy with {self.folder}. Try again.", 30):
                saved = self._after_edits(self._parsed(self._content()))
                new = [name for name in dict.fromkeys(offered) if name not in saved.offered]
                task = saved.task if saved.marks else self._pile.keys
                self._save(saved, task=task, classes=[*saved.classes, *new], offered=[*saved.offered, *new])
        if absent := sum(key not in self.keys and bool(mark[0]) for key, mark in saved.marks.items()):
            self.notes.append(
                f"The rows of {counted(absent, 'label')} have changed or gone. Those are kept, but not used."
            )

    def _after_edits(self, saved: _Saved) -> _Saved:
        """A label that has been edited in the data is newer than the page's, and takes its place."""
        marks, beneath = dict(saved.marks), dict(saved.beneath)
        for key in saved.marks.keys() & self.keys.keys():
            before, beneath[key] = beneath.get(key, []), self._beneath.get(key, [])
            if beneath[key] not in (before, [label_key(marks[key][0] or "")]):
                del marks[key]
        if replaced := sum(bool(saved.marks[key][0]) for key in saved.marks.keys() - marks.keys()):
            self.notes.append(
                f"Later edits of {self.name} have replaced {counted(replaced, 'label')} given here."
            )
        return saved.model_copy(update={"marks": marks, "beneath": beneath})

    def _content(self) -> bytes | None:
        with reading(self._path, _ELSEWHERE):
            return self._path.read_bytes() if self._path.exists() else None

    def _parsed(self, content: bytes | None) -> _Saved:
        with reading(self._path, "Restore it from a backup or, to start afresh, move it away."):
            saved = _Saved() if content is None else _Saved.model_validate_json(content)
        check_format(saved.format, self._path)
        return saved

    def _current(self) -> tuple[_Saved, Labels]:
        if (content := self._content()) is None:
            raise InputError(f"{self._path} has gone. Put it back, or start fewfed label again.")
        if not (last := self._last) or last[0] != content:
            saved = self._parsed(content)
            if (saved.task.get("inputs"), saved.task.get("length")) != (self.task.inputs, self.task.length):
                raise InputError(
                    f"Another fewfed label has set {self.folder} up for other inputs. Start again."
                )
            marks = {key: Mark(*mark) for key, mark in saved.marks.items() if key in self.keys}
            last = self._last = content, saved, Labels.of(saved.classes, self._own_marks | marks)
        return last[1:]

    def _save(self, saved: _Saved, **changes: Any) -> None:
        with writing(self.folder, "Nothing was saved. Make room there, or allow it, and try again."):
            write_atomically(self._path, saved.model_copy(update=changes).model_dump_json().encode())

    def read(self) -> Labels:
        return self._current()[1]

    def write(self, labels: Labels) -> None:
        saved, own = self._current()[0], self._own_marks
        absent = {key: mark for key, mark in saved.marks.items() if key not in self.keys}
        marks = {
            key: (mark.label, mark.origin, mark.confirmed)
            for key, mark in labels.marks.items()
            if mark is not own.get(key) and mark != own.get(key)
        }
        beneath = {key: saved.beneath[key] for key in absent.keys() & saved.beneath.keys()}
        beneath |= {key: self._beneath[key] for key in marks.keys() & self._beneath.keys()}
        self._save(saved, classes=list(labels.classes), marks=absent | marks, beneath=beneath)

    def get(self, keys: Sequence[int]) -> dict[int, Row]:
        table, task, found = self._pile.table, self.task, {}
        inputs_shown = task.columns if task.kind != "image" else []
        unshown = {"", *map(spelling, [task.label_column, *inputs_shown])}
        for key, inputs in self._stored(keys).items():
            cells = zip(table.header, table.rows[self.keys[key]], strict=True)
            about = {name: cell for name, cell in cells if spelling(name) not in unshown}
            found[key] = Row(inputs, {name: cell for name, cell in about.items() if not is_embedded(cell)})
        return found

    def _stored(self, keys: Sequence[int]) -> dict[int, Inputs]:
        found = {key: self._inputs[self.keys[key]] for key in keys if key in self.keys}
        if self.task.kind != "image":
            return found
        pictures: dict[int, Inputs] = {}
        for key, [cell] in found.items():
            with suppress(BrokenPictureError):
                pictures[key] = (stored_picture(cell, self._pile.table.folder),)
        return pictures

    def search(self, words: Sequence[str], most: int) -> list[int]:
        found = (key for key, text in self._searched.items() if all(word in text for word in words))
        return list(islice(found, most))

    @cached_property
    def _searched(self) -> dict[int, str]:
        rows, series = self._pile.table.rows, (self.task.length or 1) > 1
        return {
            key: " ".join(
                cell for cell in rows[row] if not (is_embedded(cell) or (series and cell.startswith("[")))
            ).casefold()
            for key, row in sorted(self.keys.items(), key=lambda pair: pair[1])
        }

    @cached_property
    def _embedder(self) -> Embedder:
        cache = FeatureCache(self.folder / "cache", Cache().limit_bytes)
        return self._pile.embedder(list(self._inputs.values()), cache)

    def embed(self, keys: Sequence[int]) -> dict[int, np.ndarray]:
        stored = self._stored(keys)
        return dict(zip(stored, self._embedder.rows(list(stored.values())), strict=True))

    def embed_names(self, phrases: Sequence[str]) -> np.ndarray:
        return self._embedder.names_if_used(phrases)

    def finish(self, labels: Labels, program: str) -> list[Step]:
        """Writes a copy of the rows with their labels, and a recipe for it."""
        if len(labels.classes) < 2:
            raise InputError("A model needs at least two classes. Label a few rows of each.")
        draft = self._pile.draft(labels.classes)
        if draft.recipe.needs_labels and len(labels.counts) < 2:
            raise InputError(
                "A model of these rows needs labels of at least two classes. Label a few of each."
            )
        header, rows = self._pile.table.header, list(self._labelled_rows(labels))
        if any(is_embedded(cell) or "\0" in cell for row in rows for cell in row):  # which CSV cannot hold
            lines = (json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows)
            copy = self._place("labelled", ".jsonl", "".join(lines).encode())
        else:
            copy = self._place("labelled", ".csv", csv_text([header, *rows]).encode())
        recipe = self._place("recipe", ".toml", draft.content(copy, [str(copy)], "utf-8", []))
        run = next(path for path in self._numbered("run", "") if not path.exists())
        hub = self._source.startswith(HUB_PREFIX)
        data = [self._source if hub else os.path.abspath(self._source)]  # noqa: PTH100
        data += encoding_option(self._encoding)
        predict = ["predict", run, "--input", *data, "--output", self.folder / "predictions.csv"]
        advice = f"Train on these labels. {copy.name} has every row with its label:"
        training = Step(advice, _command(program, "run", recipe, "--out", run))
        return [training, Step("Then classify all the rows:", _command(program, *predict))]

    def _labelled_rows(self, labels: Labels) -> Iterator[list[str]]:
        """Only the first of some twins gets a label from the page, or it would count many times."""
        table = self._pile.table
        label_at, input_at = table.place(self.task.label_column), table.place(self.task.columns[0])
        for row, key in self._key_of.items():
            cells, own, label = list(table.rows[row]), self._own[row], labels.given.get(key, "")
            if own and labels.marks[key] == self._own_marks[key] and own != label:
                label = labels.named(own) or label  # the data's twins disagree
            cells[label_at] = label if own or (self.keys[key] == row and key not in self._own_marks) else ""
            if self.task.kind == "image" and not is_embedded(cell := self._inputs[row][0]):
                path = picture_path(cell, table.folder.resolve())
                cells[input_at] = os.path.relpath(path, self.folder.resolve())
            yield cells

    def _place(self, stem: str, suffix: str, content: bytes) -> Path:
        """A file that the user has edited is left alone."""
        saved = self._current()[0]
        with writing(self.folder, "Make room there, or allow it, and try again."):
            paths, own = self._numbered(stem, suffix), saved.written
            path = next(each for each in paths if not each.exists() or _digest(each.read_bytes()) in own)
            self._save(saved, written=[*dict.fromkeys([*saved.written, _digest(content)])])
            write_atomically(path, content)
        return path

    def _numbered(self, stem: str, suffix: str) -> Iterator[Path]:
        return (self.folder / f"{stem}{f'-{number}' * (number > 1)}{suffix}" for number in count(1))


def _key(cells: Inputs) -> int:
    """A spreadsheet may change line ends and spaces."""
    return tag_of(tuple(" ".join(cell.split()) for cell in cells))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _command(*words: object) -> str:
    return shlex.join(map(str, words))
