"""A file that may have no labels, no classes and no run: how it is read, and the features of its rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fewfed.client.settings import default_threads
from fewfed.common.data.cells import NO_VALUE, spelling
from fewfed.common.data.classes import find_classes, holds_labels, range_of
from fewfed.common.data.combining import read_tables
from fewfed.common.data.examples import Example, Inputs, single_label
from fewfed.common.data.inputs import stored_examples
from fewfed.common.data.roles import label_column
from fewfed.common.data.table import Table
from fewfed.common.data.windows import windowed
from fewfed.common.errors import InputError
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.choice import source_for
from fewfed.common.models.embedder import SCALING_ROWS, Embedder
from fewfed.common.models.saved import build_encoder
from fewfed.common.recipe.schema import CLOSED_FORM, NETWORKS, Task
from fewfed.common.seeds import sample
from fewfed.deploy.workflows import init
from fewfed.deploy.workflows.observer import SILENT, Observer
from fewfed.deploy.workflows.suggest import Suggestions, picked, suggestions_of

_LEAST_GAPS = 0.2  # of a column that is taken for the labels, though its name does not say so
_ANY_CLASSES = ("yes", "no")  # features do not depend on them, but an encoder is built for a task


@dataclass(frozen=True)
class Pile:
    table: Table  # with a label column
    keys: dict[str, Any]  # of its task, which may have fewer than two classes
    model: str | None

    @classmethod
    def read(
        cls,
        source: str,
        encoding: str,
        *,
        label: str | None = None,
        inputs: Sequence[str] = (),
        classes: Sequence[str] = (),
        model: str | None = None,
    ) -> "Pile":
        """Described as `init` would."""
        model, tables = _with_features(model), read_tables([source], inputs, None, encoding)
        guessed, label = not label, label or _label_column(tables[0], classes, inputs)
        [table], _, keys = init.described(tables, label, inputs, model)
        if guessed and label != init.usual_label_column(tables):
            note = f"{label!r} is taken for the labels. If it is not, give --label a name for a new column."
            table = replace(table, notes=(*table.notes, note))
        if not classes and range_of(table.column(label)):
            raise InputError(f"{label!r} holds numbers, not classes. Give --label a name for a new column.")
        task = Task(label_column=keys["label_column"], labels={name: [name] for name in classes})
        found, marks = find_classes(
            [table], task, lambda names: f"give {init.option_text('--classes', names)}", 0
        )
        return cls(table, keys | {"labels": {name: name for name in found}, "unlabelled": marks}, model)

    @classmethod
    def read_as(cls, source: str, encoding: str, keys: dict[str, Any], model: str | None) -> "Pile":
        """With nothing guessed."""
        task = Task.model_validate(keys)
        [table] = windowed(read_tables([source], task.columns, None, encoding), task)
        return cls(table.with_column(task.label_column), keys, _with_features(model))

    @property
    def task(self) -> Task:
        return Task.model_validate(self.keys)

    def draft(self, classes: Sequence[str]) -> init.Draft:
        """Of the recipe that `init` would write for it, if an empty cell were its only mark for no label."""
        keys = self.keys | {"labels": {name: name for name in classes}, "unlabelled": []}
        return init.drafted([self.table], keys, [], model=self.model)

    def embedder(self, examples: Sequence[Inputs], cache: FeatureCache | None = None) -> Embedder:
        """That recipe's. Numbers are scaled by these of its rows."""
        draft = self.draft(_ANY_CLASSES)
        plain = {key: value for key, value in draft.task.items() if key != "template"}
        recipe = replace(draft, task=plain).recipe
        embedder = Embedder(build_encoder(source_for(recipe), recipe.task, recipe.tune, recipe.seed), cache)
        embedder.encoder.use_threads(default_threads())
        if recipe.model in CLOSED_FORM:
            embedder.scale_to([examples[at] for at in sample(len(examples), SCALING_ROWS, 0, "scale")])
        return embedder


def suggest_without_run(pile: Pile, count: int, observer: Observer = SILENT) -> Suggestions:
    """By the features of the model that `init` would choose. It needs no classes."""
    examples, faults = stored_examples(pile.table, pile.task)
    observer.left_out(pile.table.notes, faults)
    with observer.progress("reading") as bar:

        def read(wanted: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
            embedder = pile.embedder([example.inputs for example in examples.values()])
            features = embedder.rows([example.inputs for example in wanted], bar)
            return features, np.zeros((len(features), 1))

        places = picked(list(examples.values()), count, "centres", read, 0)
    return suggestions_of(pile.table, pile.task, examples, places)


def _with_features(model: str | None) -> str | None:
    if (model := init.model_named(model)) in NETWORKS and model not in CLOSED_FORM:
        raise InputError(f"{model} tells rows apart only once it is trained. Leave --model out.")
    return model


def _label_column(table: Table, classes: Sequence[str], inputs: Sequence[str]) -> str:
    """Whoever asks for rows to label has few labels, so a full column of few values is not taken for them."""
    if table.has(usual := init.usual_label_column([table])):
        return usual
    with suppress(InputError):
        cells = table.column(name := label_column([table]))
        gaps = sum(bool(NO_VALUE.fullmatch(single_label(cell))) for cell in cells)
        likely = holds_labels([table], classes) if classes else gaps >= _LEAST_GAPS * len(cells)
        if likely and spelling(name) not in map(spelling, inputs):
            return name
    return usual
