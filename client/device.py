"""A device: it answers serialised requests from its own store, whichever engine carries them."""

import json
import logging
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from importlib.metadata import version

import psutil
import torch

from fewfed.client.held.intake import examples_in
from fewfed.client.held.snapshots import Snapshots
from fewfed.client.held.store import Store
from fewfed.client.meters.capacity import capacity
from fewfed.client.meters.meter import Meter, PeakMemory
from fewfed.client.settings import DeviceSettings
from fewfed.client.shelf import Shelf
from fewfed.client.stream.live import LiveStream
from fewfed.client.turns import Turns
from fewfed.client.verbs.centring import centre, sketch
from fewfed.client.verbs.leading import lead
from fewfed.client.verbs.learning import adapt, label, scale, score, sums, teach, train
from fewfed.client.verbs.streaming import foresee, listen, rehearse
from fewfed.client.visit import Visit
from fewfed.common.errors import InputError
from fewfed.common.messages import Packet
from fewfed.common.models.cache import Cache
from fewfed.common.models.classifier import Classifier
from fewfed.common.models.features import Watcher
from fewfed.common.models.kinds import sentence_encoder
from fewfed.common.progress import ProgressFile
from fewfed.common.recipe.setup import Setup
from fewfed.common.seeds import generator

log = logging.getLogger(__name__)
VERBS = {
    verb.__name__: verb
    for verb in (
        adapt,
        centre,
        foresee,
        label,
        lead,
        listen,
        rehearse,
        scale,
        score,
        sketch,
        sums,
        teach,
        train,
    )
}


class CancelledError(Exception):
    """Nobody is waiting for the reply any more."""


@dataclass(frozen=True)
class _Watcher(Watcher):
    meter: Meter
    progress: ProgressFile
    wanted: Callable[[], bool]
    pause: Callable[[], None]

    def phase(self, name: str) -> AbstractContextManager[None]:
        return self.meter.phase(name)

    def advance(self, done: int, total: int) -> None:
        if not self.wanted():
            raise CancelledError("the deadline passed")
        self.progress.advance(done, total)
        self.pause()


class Device:
    def __init__(self, settings: DeviceSettings, shelf: Shelf, memory: PeakMemory | None) -> None:
        self._settings, self._shelf, self._memory = settings, shelf, memory
        self._snapshots = Snapshots(settings.folder)
        self._progress = ProgressFile(settings.progress_file)
        self._cache = Cache(settings.cache_folder or settings.folder / "cache", settings.cache_limit_bytes)
        self._meter = Meter(shelf.flops, memory)  # feeding is charged to the next reply
        self._answering, self._turns = threading.Lock(), Turns()

    def answer(self, request: bytes, wanted: Callable[[], bool] = lambda: True) -> bytes:
        """Never raises: a failure becomes a reply with `error`, and its details stay in this device's log."""
        with self._answering, self._turns.taken():
            watcher = _Watcher(self._meter, self._progress, wanted, self._let_arrivals_in)
            try:
                with closing(Store(self._settings.folder)) as store, closing(self._cache):
                    reply = self._serve(Packet.from_bytes(request), store, watcher)
            except (InputError, CancelledError) as error:
                reply = Packet({"error": str(error)})
            except Exception as error:  # its text might quote an example
                log.exception("%s failed", self._settings.name)
                reply = Packet({"error": f"{type(error).__name__}; see the device's log"})
            self._progress.end()
            self._meter = Meter(self._shelf.flops, self._memory)
        return Packet({**reply.fields, "phases": watcher.meter.phases}, reply.arrays).to_bytes()

    def feed(self, request: bytes) -> bytes:
        """Returns once every row has been judged, which is what slows a producer down."""
        own = self._settings.own
        if own is None:
            raise InputError("This device is emulated. Feed one that `fewfed device up` started.")
        examples = examples_in(request, own.task)
        with self._turns.taken(), closing(Store(self._settings.folder)) as store:
            if not (live := self._live(store)):
                store.add(own.task.columns, examples)
            elif examples:
                torch.set_num_threads(self._settings.threads or default_threads())
                classifier = self._classifier(live.setup)
                with self._meter.phase("keep"):
                    live.admit(classifier, examples)
            return json.dumps({"judged": len(examples), "stored": sum(store.counts().values())}).encode()

    def _let_arrivals_in(self) -> None:
        """They are judged under the last model received, so the weights in training are put aside."""
        if self._turns.awaited:
            in_training = [(each, each.loaded()) for each in self._shelf.held.values() if self._settings.live]
            self._turns.give_way()
            for classifier, model in in_training:
                classifier.load(model)

    def _live(self, store: Store) -> LiveStream | None:
        settings = self._settings
        return LiveStream(settings.name, store, settings.own) if settings.own and settings.live else None

    def _classifier(self, setup: Setup, depth: int | None = None) -> Classifier:
        wanted = self._settings.model, setup.task, setup.tune.at(depth or setup.tune.depth)
        if classifier := self._shelf.holding(*wanted):
            return classifier
        with self._meter.phase("load"):
            return self._shelf.load(*wanted)

    def _serve(self, request: Packet, store: Store, watcher: _Watcher) -> Packet:
        settings, verb = self._settings, request.fields["verb"]
        torch.set_num_threads(settings.threads or default_threads())
        if verb == "describe":
            description = {"name": settings.name, "version": version("fewfed"), "board": settings.board}
            description |= {"identity": settings.identity} if settings.identity else {}
            return Packet(description | store.counts() | capacity(settings))

        setup = Setup.model_validate(request.fields["setup"])
        settings.check(setup)
        classifier = self._classifier(setup, request.fields.get("level"))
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
                lambda depth: self._classifier(setup, depth),
                store,
                self._cache,
                shared,
                random,
                watcher,
                self._live(store),
            )
            reply = VERBS[verb](visit)
            name = (
                request.fields["snapshot"]
                if visit.snapshot is snapshot
                else self._snapshots.save(visit.snapshot)
            )
        return Packet({**reply.fields, **store.counts(), "snapshot": name}, reply.arrays)

    def _encoder(self, setup: Setup) -> Classifier:
        source = self._settings.encoder
        if source is None or source.fingerprint != setup.keep.encoder:
            raise InputError("it does not have the server's keep.encoder; install the same one")
        return sentence_encoder(source, setup.task)


def default_threads() -> int:
    process = psutil.Process()
    usable = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else 4
    return min(4, usable, psutil.cpu_count(logical=False) or 1)
