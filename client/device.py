"""A device: it answers serialised requests from its own store, whichever engine carries them."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil
import torch
from pydantic import BaseModel

from fewfed.client.centring import centre, sketch
from fewfed.client.meter import Meter, PeakMemory
from fewfed.client.snapshots import Snapshots
from fewfed.client.store import Store
from fewfed.client.stream.verbs import foresee, listen, rehearse
from fewfed.client.verbs import label, scale, score, sums, teach, train
from fewfed.client.visit import Visit
from fewfed.common.errors import InputError
from fewfed.common.messages import Packet
from fewfed.common.models.cache import Cache
from fewfed.common.models.classifier import Classifier
from fewfed.common.models.features import Watcher
from fewfed.common.models.kinds import build_classifier, sentence_encoder
from fewfed.common.models.source import Source
from fewfed.common.progress import ProgressFile
from fewfed.common.recipe.setup import Setup
from fewfed.common.seeds import generator

log = logging.getLogger(__name__)
VERBS = {
    verb.__name__: verb
    for verb in (centre, foresee, label, listen, rehearse, scale, score, sketch, sums, teach, train)
}


class DeviceSettings(BaseModel, frozen=True):
    """What a device's owner decides. No request can change it."""

    name: str
    folder: Path
    model: Source
    encoder: Source | None = None  # for the representative filter
    board: str
    threads: int | None
    cache_folder: Path | None  # one that others share
    cache_limit_bytes: int
    progress_file: Path


class CancelledError(Exception):
    """Nobody is waiting for the reply any more."""


class Shelf:
    """Keeps the classifier loaded between requests. Devices in one process share one."""

    def __init__(self) -> None:
        self._classifier: Classifier | None = None

    def holding(self, source: Source, setup: Setup) -> Classifier | None:
        held = self._classifier
        return (
            held if held and (held.source, held.task, held.tune) == (source, setup.task, setup.tune) else None
        )

    def load(self, source: Source, setup: Setup) -> Classifier:
        self._classifier = None  # so that two are never in memory
        self._classifier = build_classifier(source, setup.task, setup.tune)
        return self._classifier

    def flops(self) -> int:
        return self._classifier.work.flops if self._classifier else 0


@dataclass(frozen=True)
class _Watcher(Watcher):
    meter: Meter
    progress: ProgressFile
    wanted: Callable[[], bool]

    def phase(self, name: str) -> AbstractContextManager[None]:
        return self.meter.phase(name)

    def advance(self, done: int, total: int) -> None:
        if not self.wanted():
            raise CancelledError("the deadline passed")
        self.progress.advance(done, total)


class Device:
    def __init__(self, settings: DeviceSettings, shelf: Shelf, memory: PeakMemory | None) -> None:
        self._settings, self._shelf, self._memory = settings, shelf, memory
        self._snapshots = Snapshots(settings.folder)
        self._progress = ProgressFile(settings.progress_file)
        self._cache = Cache(settings.cache_folder or settings.folder / "cache", settings.cache_limit_bytes)

    def answer(self, request: bytes, wanted: Callable[[], bool] = lambda: True) -> bytes:
        """Never raises: a failure becomes a reply with `error`, and its details stay in this device's log."""
        meter = Meter(self._shelf.flops, self._memory)
        try:
            with closing(Store(self._settings.folder)) as store, closing(self._cache):
                reply = self._serve(
                    Packet.from_bytes(request), store, _Watcher(meter, self._progress, wanted)
                )
        except (InputError, CancelledError) as error:
            reply = Packet({"error": str(error)})
        except Exception as error:  # its text might quote an example
            log.exception("%s failed", self._settings.name)
            reply = Packet({"error": f"{type(error).__name__}; see the device's log"})
        self._progress.end()
        return Packet({**reply.fields, "phases": meter.phases}, reply.arrays).to_bytes()

    def _serve(self, request: Packet, store: Store, watcher: _Watcher) -> Packet:
        settings, verb = self._settings, request.fields["verb"]
        counts = {"gold": len(store.gold()), "pool": len(store.pool())}
        if verb == "describe":
            return Packet(
                {"name": settings.name, "version": version("fewfed"), "board": settings.board, **counts}
            )

        setup = Setup.model_validate(request.fields["setup"])
        if setup.fingerprint != settings.model.fingerprint:
            raise InputError("its pretrained model differs from the server's; install the same one")
        torch.set_num_threads(settings.threads or default_threads())
        classifier = self._shelf.holding(settings.model, setup)
        if classifier is None:
            with watcher.meter.phase("load"):
                classifier = self._shelf.load(settings.model, setup)
        self._progress.begin(verb)
        with watcher.meter.phase(verb):
            self._snapshots.keep_only(request.fields["keep"])
            snapshot = self._snapshots.load(request.fields["snapshot"])
            classifier.load(request.arrays)
            random = generator(setup.seed, settings.name, request.fields["turn"])
            shared = settings.cache_folder is not None
            visit = Visit(
                settings.name,
                setup,
                request.fields,
                request.arrays,
                snapshot,
                classifier,
                lambda: self._encoder(setup),
                store,
                self._cache,
                shared,
                random,
                watcher,
            )
            reply = VERBS[verb](visit)
            name = (
                request.fields["snapshot"]
                if visit.snapshot is snapshot
                else self._snapshots.save(visit.snapshot)
            )
        return Packet({**reply.fields, **counts, "snapshot": name}, reply.arrays)

    def _encoder(self, setup: Setup) -> Classifier:
        source = self._settings.encoder
        if source is None or source.fingerprint != setup.keep.encoder:
            raise InputError("it does not have the server's keep.encoder; install the same one")
        return sentence_encoder(source, setup.task)


def default_threads() -> int:
    process = psutil.Process()
    usable = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else 4
    return min(4, usable, psutil.cpu_count(logical=False) or 1)
