"""From a recipe to a finished run folder: check everything, set the devices up, and start an engine."""

import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from fewfed.client.settings import DeviceSettings
from fewfed.common.errors import InputError, RunError, suggest
from fewfed.common.files import write_atomically
from fewfed.common.messages import SERVER
from fewfed.common.models.source import find_model
from fewfed.common.recipe.reading import read_recipe, recipe_text
from fewfed.common.recipe.schema import Recipe
from fewfed.deploy.dataset import Dataset, fleet_dataset, load_dataset
from fewfed.deploy.display import Display
from fewfed.server.folder import RunFolder
from fewfed.server.job import Job

if TYPE_CHECKING:
    from fewfed.deploy.engines.superlink import SuperLink

ENGINES = ("local", "inline")
_LOCK = ".lock"
_SERVER_EXIT_S = 15


def launch(
    recipe: Recipe, out: Path, engine: "str | SuperLink", *, resume: bool, display: Display
) -> dict[str, Any]:
    """Return the summary. Nothing is written, and no process starts, until all input has been checked."""
    began_at = time.time()
    if not isinstance(engine, str):
        engine.check()
    elif engine not in ENGINES:
        raise InputError(f"Unknown engine {engine!r}. {suggest(engine, ENGINES)}")
    folder = RunFolder(out.resolve())
    dataset = load_dataset(recipe) if isinstance(engine, str) else fleet_dataset(recipe)
    if recipe.budget.memory_bytes:
        from fewfed.deploy.memory import within_budget

        dataset = replace(dataset, recipe=within_budget(dataset.recipe, find_model(dataset.recipe.model)))
    recipe = dataset.recipe
    _check_folder(folder, dataset, resume)
    if folder.summary.exists():
        return _completed(folder, dataset)
    source = find_model(recipe.model)
    encoder = find_model(recipe.keep.encoder) if recipe.keep.encoder else None

    # Only now, so that a mistake is reported without the wait for torch.
    from fewfed.common.models.kinds import build_classifier, sentence_encoder
    from fewfed.deploy.engines.inline import run_inline
    from fewfed.deploy.engines.local import check_memory, run_local
    from fewfed.server.checkpoint import Checkpoint
    from fewfed.server.driver import begin
    from fewfed.server.levels import Classifiers

    classifier = build_classifier(source, recipe.task, recipe.tune, recipe.seed)
    classifiers = Classifiers.around(classifier, recipe)
    if encoder:
        sentence_encoder(encoder, recipe.task)  # refuses one that devices could not load
    if engine == "local":
        check_memory(len(dataset.shares), classifier)
    holders = sorted(dataset.shares)
    job = Job(
        recipe=recipe,
        source=source,
        encoder=encoder,
        holders=holders,
        awaited=len(holders) if isinstance(engine, str) else engine.devices,
        test=dataset.test,
        hidden=dataset.hidden,
        data_digest=dataset.digest(),
        began_at=began_at,
    )
    with _locked(folder):
        if not folder.checkpoint.exists():
            write_atomically(folder.recipe, recipe_text(recipe).encode())
            _stock_devices(folder, dataset)
        elif _stored_job(folder).source.fingerprint != source.fingerprint:
            raise InputError(f"{source.name} has changed since {out} began. Restore it, or use a new --out.")
        write_atomically(folder.job, job.model_dump_json().encode())
        if not folder.checkpoint.exists():
            begin(folder, classifiers)
        shutil.rmtree(folder.progress, ignore_errors=True)
        folder.logs.mkdir(exist_ok=True)
        Checkpoint.load(folder).trim_rounds(folder)
        folder.server_pid.unlink(missing_ok=True)
        folder.failure.unlink(missing_ok=True)
        display.introduce(dataset, engine if isinstance(engine, str) else None, fast=classifier.fast)
        try:
            with display.following(folder):
                if not isinstance(engine, str):
                    engine.run(folder)
                elif engine == "local":
                    run_local(folder, job, _devices(folder, job))
                else:
                    run_inline(folder, job, _devices(folder, job), classifiers)
        except OSError as error:
            raise RunError(f"{error}.") from error
        shutil.rmtree(folder.work)
        return _completed(folder, dataset)


def _completed(folder: RunFolder, dataset: Dataset) -> dict[str, Any]:
    """The summary, with the one test that needs a device's code, which the server does not have."""
    summary = folder.read_summary()
    if dataset.unseen and not summary.get("unseen_owners"):
        from fewfed.deploy.commands.adapt import unseen_owners

        summary["unseen_owners"] = unseen_owners(folder.path, dataset.recipe, dataset.unseen)
        folder.write_summary(summary)
    return summary


def _check_folder(folder: RunFolder, dataset: Dataset, resume: bool) -> None:
    path = folder.path
    if not path.exists() or (path.is_dir() and {entry.name for entry in path.iterdir()} <= {_LOCK}):
        return
    if not (folder.recipe.is_file() and (path / _LOCK).exists()) and not folder.checkpoint.exists():
        raise InputError(f"{path} exists and is not a run folder. Give --out a new or empty folder.")
    if not resume:
        state = "a finished run" if folder.summary.exists() else "a run; add --resume to continue it"
        raise InputError(f"{path} already holds {state}. To start afresh, give --out a new folder.")
    before, now = _flat(read_recipe(folder.recipe).model_dump()), _flat(dataset.recipe.model_dump())
    if changed := [key for key in before | now if before.get(key) != now.get(key)]:
        key = changed[0]
        raise InputError(
            f"{path} began with {key} = {before.get(key)!r}, and the recipe now says {now.get(key)!r}. "
            f"Resume with {folder.recipe}, or give --out a new folder."
        )
    if folder.job.exists() and _stored_job(folder).data_digest != dataset.digest():
        raise InputError(f"The data has changed since {path} began. Restore it, or give --out a new folder.")


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        section = isinstance(value, dict) and not prefix
        flat |= (
            _flat(value, f"{key}.")
            if section
            else {prefix + key: list(value.items()) if isinstance(value, dict) else value}
        )
    return flat


def _stored_job(folder: RunFolder) -> Job:
    if not folder.job.exists():
        raise InputError(f"{folder.work} is gone, so the run cannot continue. Give --out a new folder.")
    return Job.model_validate_json(folder.job.read_bytes())


@contextmanager
def _locked(folder: RunFolder) -> Iterator[None]:
    lock = FileLock(folder.path / _LOCK)
    try:
        lock.acquire(timeout=2)
        if folder.server_lock.exists():
            with FileLock(folder.server_lock, timeout=_SERVER_EXIT_S):
                pass  # an operator's SuperLink keeps a ServerApp going without its launcher
    except Timeout:
        lock.release()
        raise InputError(
            f"Another run is using {folder.path}. Wait for it, or give --out a new folder."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder.path}: {error.strerror}. Give --out another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _stock_devices(folder: RunFolder, dataset: Dataset) -> None:
    from fewfed.client.held.store import Store

    shutil.rmtree(folder.work, ignore_errors=True)
    for name, examples in dataset.shares.items():
        with closing(Store(folder.device(name))) as store:
            store.add(dataset.recipe.task.columns, examples)


def _devices(folder: RunFolder, job: Job) -> list[DeviceSettings]:
    recipe = job.recipe
    names = sorted(job.holders, key=lambda name: name == SERVER)
    return [
        DeviceSettings(
            name=name,
            folder=folder.device(name),
            model=job.source,
            encoder=job.encoder,
            board=board,
            threads=recipe.threads,
            cache_folder=Path(recipe.cache.folder) if recipe.cache.folder else None,
            cache_limit_bytes=recipe.cache.limit_bytes,
            progress_file=folder.progress / name,
        )
        for name, board in zip(names, cycle(recipe.split.board or ["pi4"]))
    ]
