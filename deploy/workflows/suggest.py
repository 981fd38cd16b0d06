"""`fewfed suggest`: the unlabelled examples most worth a label. An emulated split picks its gold likewise."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fewfed.common.data.examples import Example
from fewfed.common.data.inputs import stored_examples
from fewfed.common.data.pictures import is_embedded
from fewfed.common.data.table import Table
from fewfed.common.data.windows import read_for
from fewfed.common.errors import InputError
from fewfed.common.files import located
from fewfed.common.models.bundle import read_task
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.choice import source_for
from fewfed.common.models.embedder import Embedder
from fewfed.common.models.features import ProgressCallback
from fewfed.common.models.saved import Members, build_encoder
from fewfed.common.portable.head import apply_head
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Recipe, Task
from fewfed.common.seeds import generator, sample
from fewfed.common.stats.picking import by_entropy, doubt, nearest_centres, spread_out
from fewfed.deploy.workflows.observer import SILENT, Observer

Read = Callable[[Sequence[Example]], tuple[np.ndarray, np.ndarray]]
MOST_CANDIDATES = 10_000  # of more, a seeded sample is read


@dataclass(frozen=True)
class Suggestions:
    """Rows with an empty label, which can be read back once it is filled in."""

    header: Sequence[str]
    rows: list[list[str]]


def _read(
    embedder: Embedder, model: Arrays, examples: Sequence[Example], bar: ProgressCallback | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Features and logits."""
    blocks = embedder.outputs([example.inputs for example in examples], bar)
    logits = np.concatenate([apply_head(model, block.logits, block.features) for block in blocks])
    return np.concatenate([block.features for block in blocks]), logits


def saved_reader(run: Path, level: int | None, cache: FeatureCache | None, bar: ProgressCallback) -> Read:
    """An ensemble's features lie side by side, and its logits add up."""
    members = Members(run, level)

    def read(examples: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
        own = members.each(lambda encoder, model: _read(Embedder(encoder, cache), model, examples, bar))
        features, logits = zip(*own, strict=True)
        return np.hstack(features), np.sum(logits, axis=0)

    return read


def suggest(
    run: Path,
    source: str,
    count: int,
    rule: str,
    encoding: str,
    level: int | None = None,
    observer: Observer = SILENT,
) -> Suggestions:
    task = read_task(run)
    table = read_for(task, source, encoding).with_column(task.label_column)
    examples, faults = stored_examples(table, task)
    observer.left_out(table.notes, faults)
    with observer.progress("reading") as bar:
        places = picked(list(examples.values()), count, rule, saved_reader(run, level, None, bar), 0)
    return suggestions_of(table, task, examples, places)


def suggestions_of(
    table: Table, task: Task, examples: Mapping[int, Example], places: Sequence[int]
) -> Suggestions:
    if not places:
        remedy = f"Add some, or empty its column {task.label_column!r}."
        raise InputError(f"{table.source} has no unlabelled row to suggest. {remedy}")
    usable = list(examples)
    rows = [usable[place] for place in places]
    cells = [table.rows[row] for row in rows]
    if task.kind == "image":  # the output may be saved in another folder
        at = table.place(task.columns[0])
        for row, line in zip(rows, cells, strict=True):
            path = located(line[at].strip(), table.folder.resolve()) if not is_embedded(line[at]) else None
            line[at] = str(path) if path else examples[row].inputs[0]
    return Suggestions(table.header, cells)


def picked_gold(recipe: Recipe, examples: Sequence[Example], count: int) -> list[int]:
    """By the untrained model, which sees no label."""
    encoder = build_encoder(source_for(recipe), recipe.task, recipe.tune, recipe.seed)
    cache = FeatureCache(Path(recipe.cache.folder), recipe.cache.limit_bytes) if recipe.cache.folder else None
    reader = partial(_read, Embedder(encoder, cache, recipe.precision), encoder.loaded())
    unlabelled = [Example(each.inputs) for each in examples]
    with closing(cache) if cache else nullcontext():
        return picked(unlabelled, count, recipe.split.pick, reader, recipe.seed)


def picked(examples: Sequence[Example], count: int, rule: str, read: Read, seed: int) -> list[int]:
    """Positions of unlabelled examples, none of them the twin of another or of a labelled one."""
    known = {example.inputs: at for at, example in enumerate(examples) if example.label is not None}
    filled = {row.inputs: at for at, row in enumerate(examples) if any(row.inputs)}
    distinct = [at for inputs, at in filled.items() if inputs not in known]
    pool, labelled = (
        [places[at] for at in sample(len(places), MOST_CANDIDATES, seed, "candidates")]
        for places in (distinct, list(known.values()))
    )
    if not pool or not count:
        return []
    features, logits = read([examples[at] for at in pool + labelled])
    (points, fixed), logits = np.split(spread_out(features), [len(pool)]), logits[: len(pool)]
    random = generator(seed, "pick")
    if rule == "entropy":
        return [pool[at] for at in by_entropy(points, logits, count, random)]
    # A label says little where the prompt is already sure, once its liking for some classes is taken out.
    weights = doubt(logits - logits.mean(axis=0))
    return [pool[at] for at in nearest_centres(points, weights, fixed, count, random)]
