"""From a recipe to a finished run folder: check everything, set the devices up, and start an engine."""

import json
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from filelock import FileLock

from fewfed.common.backends.onnx.prepared import open_prepared
from fewfed.common.data.examples import tag_of
from fewfed.common.errors import InputError, RunError
from fewfed.common.files import acquired, write_atomically, writing
from fewfed.common.models.bundle import graphs_in, read_tensors
from fewfed.common.models.choice import source_for
from fewfed.common.models.coverage import MOST_UNREADABLE, refusal, unreadable_share
from fewfed.common.models.saved import sentence_encoder
from fewfed.common.models.source import Source
from fewfed.common.protocol.payload import MOST_MESSAGE_BYTES, SERVER
from fewfed.common.recipe.reading import read_recipe, recipe_text
from fewfed.common.recipe.schema import Recipe
from fewfed.common.wording import counted
from fewfed.deploy.doctor.damage import require_sound
from fewfed.deploy.doctor.device import store_damage
from fewfed.deploy.engines.engine import Engine, engine_named
from fewfed.deploy.simulation.emulated import create_devices, keep_caches
from fewfed.deploy.workflows.chance import mark_chance
from fewfed.deploy.workflows.constraints import for_light_devices, untuned, within_budget
from fewfed.deploy.workflows.dataset import Dataset
from fewfed.deploy.workflows.earlier import continuing, inherited, sources_of
from fewfed.deploy.workflows.observer import SILENT, Observer
from fewfed.server.clients.pods import new_token
from fewfed.server.driver import begin
from fewfed.server.report.page import write_report
from fewfed.server.run.folder import RunFolder
from fewfed.server.run.job import Job
from fewfed.server.run.models import Models
from fewfed.server.run.summary import Summary

_LOCK = ".lock"
_SERVER_EXIT_S = 15


def launch(
    recipe: Recipe,
    out: Path,
    engine: str | Engine,
    *,
    resume: bool,
    observer: Observer = SILENT,
    earlier: Path | None = None,
) -> dict[str, Any]:
    """Return the summary. Nothing is written, and no process starts, until all input has been checked."""
    began_at, folder = time.time(), RunFolder(out.resolve())
    engine = engine_named(engine) if isinstance(engine, str) else engine
    if earlier and recipe.privacy.epsilon:
        raise InputError(f"privacy.epsilon would not cover what {earlier} has learnt. Leave --from out.")
    resumed = None
    if resume and folder.checkpoint.exists():
        folder.read_recipe()  # if it is cut, that is the fault to name, and not the key that it lost
        resumed = read_recipe(folder.recipe)
    dataset = prepared(continuing(recipe, resumed, earlier), engine, resumed=bool(resumed))
    _check_folder(folder, dataset, resume)
    if folder.summary.exists():
        read_tensors(folder.path)  # no round is left that would write a damaged model again
        if not folder.job.exists():
            return folder.read_summary()
    recipe, fresh = dataset.recipe, not folder.checkpoint.exists()
    fitted = {tag_of(each.inputs) for share in dataset.shares.values() for each in share if each.label}
    complete = bool(recipe.data.train)  # real devices keep their labels to themselves
    if earlier and fresh:
        fitted |= RunFolder(earlier).read_fitted()
        complete &= RunFolder(earlier).records_all_fitted()
    stored = None if fresh else _stored_job(folder)
    source, encoder = sources_of(recipe, stored, earlier, graphs_in(folder.path))
    if fresh and recipe.task.kind == "text":
        for member in source.members:
            _require_readable(dataset, member)
    models = classifiers_of(recipe, source, encoder)
    engine.check(dataset, models)

    first_model = inherited(earlier, models, observer.say) if earlier and fresh else models.loaded()
    try:
        with engine.claimed(), _locked(folder):
            _check_folder(folder, dataset, resume)  # another run may have come and gone while torch loaded
            before = _stored_job(folder) if folder.checkpoint.exists() else None
            for name in before.holders if before else ():
                require_sound(store_damage(folder.device(name)))
            job = Job(
                recipe=recipe,
                source=source,
                encoder=encoder,
                layouts=[each.layout for each in models.every],
                holders=before.holders if before else sorted(dataset.shares),
                joining=engine.joining(dataset),
                test=before.test if before else dataset.test,
                hidden=before.hidden if before else dataset.hidden,
                data_digest=dataset.digest(),
                began_at=began_at,
                inherited=before.inherited if before else bool(earlier),
                token=before.token if before else new_token(),
            )
            if not before:
                write_atomically(folder.recipe, recipe_text(recipe).encode())
                folder.write_fitted(fitted, complete=complete)
                create_devices(folder, dataset, RunFolder(earlier) if earlier else None)
            write_atomically(folder.job, job.model_dump_json().encode())
            if not before:
                begin(folder, models, first_model)
            _clear_leftovers(folder)
            _introduce(dataset, engine.name, observer, models)
            with observer.following(folder.path), engine.recorded(folder, job):
                if not folder.summary.exists():
                    engine.run(folder, job, models)
                engine.finish(folder, job)
            return _completed(folder, dataset, observer)
    except (OSError, sqlite3.OperationalError) as error:
        raise RunError(f"Cannot write the run: {error}. If the disk is full, free some room.") from error


def prepared(recipe: Recipe, engine: Engine, *, resumed: bool = False) -> Dataset:
    """The data, and the recipe as the data, the devices and any memory budget settle it."""
    dataset = engine.dataset(recipe)
    recipe = untuned(dataset.recipe if resumed else for_light_devices(dataset, engine.joining(dataset)))
    if recipe.budget.memory_bytes:
        for member in source_for(recipe).members:
            recipe = within_budget(recipe, member)
    return replace(dataset, recipe=recipe)


def classifiers_of(recipe: Recipe, source: Source, encoder: Source | None = None) -> Models:
    """It loads a back end, which is slow, so call it after the other checks."""
    models = Models.of(source, recipe)
    if encoder:
        sentence_encoder(encoder, recipe.task)  # refuses one that devices could not load
    trained = sum(each.weights().nbytes for each in models.every)
    trained *= 2 if recipe.privacy.masking else 1  # a masked weight takes eight bytes
    if trained > MOST_MESSAGE_BYTES:
        raise InputError(
            f"The trained weights take {trained / 1e9:.1f} GB, "
            f"and a message at most {MOST_MESSAGE_BYTES / 1e9:g}. "
            'Set tune.rule = "bias" or "lora".'
        )
    return models


def _require_readable(dataset: Dataset, source: Source) -> None:
    texts = [" ".join(example.inputs) for share in dataset.shares.values() for example in share]
    if (share := unreadable_share(source, texts)) > MOST_UNREADABLE:
        raise InputError(refusal(source.name, share, prompted=dataset.recipe.task.prompted and source.prompt))


def _introduce(dataset: Dataset, engine: str | None, observer: Observer, models: Models) -> None:
    recipe, examples = dataset.recipe, [example for share in dataset.shares.values() for example in share]
    gold = sum(example.label is not None for example in examples)
    emulated = (
        f"{counted(len(dataset.shares.keys() - {SERVER}), 'device')}, engine {engine}: "
        f"{counted(len(examples), 'example')}, {gold:,} labelled,"
    )
    answers = "a number to predict" if recipe.task.range else f"{len(recipe.task.classes)} classes"
    observer.say(
        f"{recipe.method} with {' and '.join(recipe.models)} on "
        f"{emulated if engine else 'real devices:'} {answers}"
    )
    observer.left_out(dataset.notes, dataset.skipped)
    for source in models.main.source.members:
        if source.graph and (note := open_prepared(source.folder, source.graph).manifest.note):
            observer.say(note)
    if recipe.privacy.epsilon:
        observer.say("With privacy.epsilon, the run fits a head to noisy sums, and tunes nothing.")
    elif recipe.frozen and "teaching" in recipe.stages:
        needs = "one model, and " * bool(models.others)
        observer.say(f'This run fits a head, and tunes nothing. To tune too, use {needs}backend = "torch".')
    if not all(each.fast for each in models.members):
        observer.say(
            "Notice: this model runs through its stock forward pass, with no cache. "
            "RoBERTa, XLM-R, BERT and DistilBERT models are several times faster."
        )


def _clear_leftovers(folder: RunFolder) -> None:
    """Of a launch that was cut off."""
    shutil.rmtree(folder.progress, ignore_errors=True)
    folder.logs.mkdir(exist_ok=True)
    folder.notices.touch()
    lines = "".join(json.dumps(line) + "\n" for line in folder.read_rounds())
    write_atomically(folder.rounds, lines.encode())
    folder.server_pid.unlink(missing_ok=True)
    folder.failure.unlink(missing_ok=True)
    folder.waiting.unlink(missing_ok=True)


def _completed(folder: RunFolder, dataset: Dataset, observer: Observer) -> dict[str, Any]:
    """With the one test that needs a device's code, which the server does not have. The job goes last."""
    summary = folder.read_summary()
    if dataset.unseen and not summary.get("unseen_owners"):
        from fewfed.deploy.workflows.adapt import unseen_owners

        summary["unseen_owners"] = unseen_owners(folder.path, dataset.recipe, dataset.unseen, observer)
    warning = mark_chance(cast(Summary, summary), folder.path, dataset)
    folder.write_summary(summary)
    if warning:
        observer.say(warning)
    write_report([folder.path], folder.report)
    keep_caches(folder, dataset)
    folder.job.unlink()
    shutil.rmtree(folder.work)
    return summary


def _check_folder(folder: RunFolder, dataset: Dataset, resume: bool) -> None:
    path, leftovers = folder.path, {_LOCK, ".recipe.toml.draft"}
    if not path.exists() or (path.is_dir() and {entry.name for entry in path.iterdir()} <= leftovers):
        return
    if not (folder.recipe.is_file() and (path / _LOCK).exists()) and not folder.checkpoint.exists():
        raise InputError(f"{path} exists and is not a run folder. Give --out a new or empty folder.")
    if not resume:
        state = "a finished run" if folder.summary.exists() else "a run; add --resume to continue it"
        raise InputError(f"{path} already holds {state}. To start afresh, give --out a new folder.")
    before, now = _flat(read_recipe(folder.recipe)), _flat(dataset.recipe)
    if changed := [key for key in before | now if before.get(key) != now.get(key)]:
        key = changed[0]
        raise InputError(
            f"{path} began with {key} = {before.get(key)!r}, and the recipe now says {now.get(key)!r}. "
            f"Resume with {folder.recipe}, or give --out a new folder."
        )
    if not folder.job.exists() or (job := folder.read_job()).data_digest == dataset.digest():
        return
    # Format 1, which has no layouts, took in rows that are left out today. Its devices still hold them.
    if job.layouts or not (dataset.skipped or dataset.notes):
        raise InputError(f"The data has changed since {path} began. Restore it, or give --out a new folder.")


def _flat(recipe: Recipe) -> dict[str, Any]:
    """By dotted key. A table within a section becomes a list, since the order of classes matters."""
    flat = {}
    for name, section in recipe.model_dump().items():
        if not isinstance(section, dict):
            flat[name] = section
            continue
        for key, value in section.items():
            flat[f"{name}.{key}"] = list(value.items()) if isinstance(value, dict) else value
    return flat


def _stored_job(folder: RunFolder) -> Job:
    if not folder.job.exists():
        raise InputError(f"{folder.work} is gone, so the run cannot continue. Give --out a new folder.")
    return folder.read_job()


@contextmanager
def _locked(folder: RunFolder) -> Iterator[None]:
    busy = f"Another run is using {folder.path}. Wait for it, or give --out a new folder."
    with ExitStack() as stack:
        with writing(folder.path):
            folder.make()
            stack.enter_context(acquired(FileLock(folder.path / _LOCK), busy))
            # An operator's SuperLink keeps a ServerApp going without its launcher.
            if folder.server_lock.exists():
                acquired(FileLock(folder.server_lock), busy, _SERVER_EXIT_S).lock.release()
        yield
