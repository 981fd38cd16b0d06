"""Emulated devices, and the server's own worker: their stores, settings and caches in a run's folder."""

import shutil
from contextlib import closing
from itertools import cycle
from pathlib import Path

from fewfed.client.settings import DeviceSettings
from fewfed.client.storage.store import Store
from fewfed.common.data.examples import tag_of
from fewfed.common.models.cache import FeatureCache
from fewfed.common.protocol.payload import SERVER
from fewfed.deploy.workflows.dataset import Dataset
from fewfed.server.run.folder import RunFolder
from fewfed.server.run.job import Job


def create_devices(folder: RunFolder, dataset: Dataset, earlier: RunFolder | None) -> None:
    """Each also gets what an earlier run had cached of its rows, and nothing of rows that have gone."""
    shutil.rmtree(folder.work, ignore_errors=True)
    for name, examples in dataset.shares.items():
        with closing(Store(folder.device(name))) as store:
            store.add(dataset.recipe.task.columns, examples)
    if earlier and earlier.cache.exists() and not dataset.recipe.cache.folder:
        with closing(FeatureCache(earlier.cache, 0)) as kept:
            for path, tags in _caches(folder, dataset).items():
                with closing(FeatureCache(path, dataset.recipe.cache.limit_bytes)) as cache:
                    cache.copy_from(kept, tags)


def keep_caches(folder: RunFolder, dataset: Dataset) -> None:
    if dataset.recipe.cache.keep:
        with closing(FeatureCache(folder.cache, dataset.recipe.cache.limit_bytes)) as kept:
            for path, tags in _caches(folder, dataset).items():
                with closing(FeatureCache(path, 0)) as cache:
                    kept.copy_from(cache, tags if path.exists() else ())


def settings_of(folder: RunFolder, job: Job, *, throttled: bool = False) -> list[DeviceSettings]:
    recipe, split = job.recipe, job.recipe.split
    names = sorted(job.holders, key=lambda name: name == SERVER)
    speeds: list[float | None] = [*split.gflops] or [None]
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
            gflops=gflops if name != SERVER else None,
            modelled=bool(split.board) and name != SERVER,
            throttled=bool(split.board) and name != SERVER and throttled,
            inherited=job.inherited,
        )
        for name, board, gflops in zip(names, cycle(split.board or ["pi4"]), cycle(speeds))
    ]


def _caches(folder: RunFolder, dataset: Dataset) -> dict[Path, list[int]]:
    """With the tags of the examples that each is for."""
    rows = {folder.device(name) / "cache": share for name, share in dataset.shares.items()}
    rows[folder.test_cache] = dataset.test
    return {path: sorted({tag_of(each.inputs) for each in examples}) for path, examples in rows.items()}
