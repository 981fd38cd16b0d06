"""`fewfed adapt`, and the test of personalising on owners who took no part in a run."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fewfed.client.personal import FEWEST_LABELS, Comparison, Personaliser
from fewfed.common.data.examples import Example, tag_of
from fewfed.common.data.inputs import stored_examples
from fewfed.common.data.windows import read_for
from fewfed.common.errors import InputError
from fewfed.common.files import FORMAT, write_atomically, writing
from fewfed.common.models.bundle import read_members, read_task, read_tensors
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.saved import load_model, save_model
from fewfed.common.models.source import ensemble
from fewfed.common.recipe.reading import build_recipe, recipe_text
from fewfed.common.recipe.schema import Recipe
from fewfed.deploy.workflows.observer import SILENT, Observer
from fewfed.server.run.folder import RunFolder


@dataclass(frozen=True)
class Adaptation:
    """As in personal.json. The accuracies are on the held-out labels, before and after adapting."""

    format: int
    labels: int
    held_out: int
    accuracy: float
    personal_accuracy: float
    helped: bool
    clear: bool
    adapted: bool  # if not, the saved model is the run's own
    unseen_classes: list[str]  # of which the owner has no label


def adapt(
    run: Path, source: str, out: Path, encoding: str, level: int | None = None, observer: Observer = SILENT
) -> Adaptation:
    task, folder = read_task(run), RunFolder(out)
    if task.range:
        raise InputError(
            f"{run} predicts a number, and only a classifier can be adapted. Train with your rows."
        )
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists. Give --out a new or empty folder.")
    recipe, fitted = build_recipe(RunFolder(run).read_recipe()), RunFolder(run).read_fitted()
    table = read_for(task, source, encoding, labelled=True)
    usable, faults = stored_examples(table, task)
    observer.left_out(table.notes, faults)
    examples = [example for example in usable.values() if example.label is not None]
    if len(tags := {tag_of(example.inputs) for example in examples}) < FEWEST_LABELS:
        raise InputError(f"{source} has {len(tags)} different labelled rows. Label at least {FEWEST_LABELS}.")
    with writing(out):
        folder.make()
    with _personaliser(run, recipe, observer, level) as personaliser:
        model, verdict = personaliser.chosen(examples)
        save_model(folder.model, personaliser.encoder, model)
    folder.write_fitted(
        fitted | tags if verdict.adapted else fitted, complete=RunFolder(run).records_all_fitted()
    )
    evidence, seen = verdict.evidence, {example.label for example in examples}
    result = Adaptation(
        FORMAT,
        len(examples),
        **_figures(evidence),
        helped=evidence.helped,
        clear=evidence.clear,
        adapted=verdict.adapted,
        unseen_classes=[name for name in task.classes if name not in seen],
    )
    write_atomically(folder.recipe, recipe_text(recipe).encode())
    write_atomically(out / "personal.json", json.dumps(asdict(result), indent=2).encode() + b"\n")
    return result


def unseen_owners(
    run: Path, recipe: Recipe, owners: Sequence[Sequence[Example]], observer: Observer = SILENT
) -> dict[str, Any] | None:
    """Each adapts on their first `personal.shots` rows of every class, and is scored on the later ones."""
    episodes = [support_and_query(rows, recipe.personal.shots) for rows in owners]
    if not (episodes := [(support, query) for support, query in episodes if query]):
        return None
    with _personaliser(run, recipe, observer) as personaliser:
        trials = [personaliser.tried(*episode) for episode in episodes]
    total = sum((trial for trial, _ in trials), Comparison())
    right = sum(trial.after if kept else trial.before for trial, kept in trials)
    return {"owners": len(episodes), **_figures(total), "kept_accuracy": right / total.held_out}


def support_and_query(rows: Sequence[Example], shots: int) -> tuple[list[Example], list[Example]]:
    """A row next to a support row is in neither, since windows of a series may overlap."""
    seen: Counter[str | None] = Counter()
    shown = set()
    for at, example in enumerate(rows):
        seen[example.label] += 1
        shown |= {at} if seen[example.label] <= shots else set()
    query = [example for at, example in enumerate(rows) if shown.isdisjoint([at - 1, at, at + 1])]
    return [rows[at] for at in sorted(shown)], query


def _figures(comparison: Comparison) -> dict[str, Any]:
    before, after = comparison.before / comparison.held_out, comparison.after / comparison.held_out
    return {"held_out": comparison.held_out, "accuracy": before, "personal_accuracy": after}


@contextmanager
def _personaliser(
    run: Path, recipe: Recipe, observer: Observer, level: int | None = None
) -> Iterator[Personaliser]:
    with (
        tempfile.TemporaryDirectory(prefix="fewfed-") as scratch,
        closing(FeatureCache(Path(scratch), recipe.cache.limit_bytes)) as cache,
        observer.progress("adapting") as bar,
    ):
        encoder, model = load_model(run, level)
        others = [load_model(run, level, at)[0] for at in range(1, len(read_members(run)))]
        if others:
            encoder.source = ensemble(each.source for each in [encoder, *others])  # as it will be saved
            model = read_tensors(run) | model
        yield Personaliser(
            encoder, model, recipe.update, recipe.personal, recipe.precision, cache, bar, others
        ).loosened()
