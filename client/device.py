"""A device: it answers serialised requests from its own store, whichever engine carries them."""

import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

import torch

from fewfed.client.held.holdings import Holdings
from fewfed.client.held.labels import Labels
from fewfed.client.held.served import Served
from fewfed.client.held.snapshots import Snapshots
from fewfed.client.held.store import Store
from fewfed.client.library import Library, fitting
from fewfed.client.meters.capacity import capacity, default_threads
from fewfed.client.meters.clock import CancelledError, Clock
from fewfed.client.meters.gauge import Gauge
from fewfed.client.meters.health import Health, reason_to_rest, spend, watching_supply
from fewfed.client.meters.meter import Meter, PeakMemory
from fewfed.client.meters.sensors import find_sensor
from fewfed.client.refusal import RefusalError, reason_for_server
from fewfed.client.settings import DeviceSettings
from fewfed.client.shelf import Shelf
from fewfed.client.stream.live import LiveStream
from fewfed.client.turns import Turns
from fewfed.client.verbs.centring import centre, sketch
from fewfed.client.verbs.leading import lead
from fewfed.client.verbs.learning import adapt, label, scale, score, sums, teach, train
from fewfed.client.verbs.serving import assess, publish
from fewfed.client.verbs.streaming import foresee, listen, rehearse
from fewfed.client.visit import Visit
from fewfed.common.boards import FLOWER_BYTES
from fewfed.common.errors import DamagedError, InputError
from fewfed.common.messages import PROTOCOL, Packet
from fewfed.common.models.cache import Cache
from fewfed.common.models.classifier import Classifier
from fewfed.common.models.features import Watcher
from fewfed.common.models.kinds import sentence_encoder
from fewfed.common.progress import ProgressFile
from fewfed.common.recipe.setup import Setup
from fewfed.common.seeds import generator
from fewfed.common.text.coverage import SAMPLE, unreadable_share

log = logging.getLogger(__name__)
_RUN_VERBS = {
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
_ERRANDS = {verb.__name__: verb for verb in (assess, publish)}


@dataclass(frozen=True)
class _Watcher(Watcher):
    meter: Meter
    clock: Clock
    progress: ProgressFile
    wanted: Callable[[], bool]
    pause: Callable[[], None]

    def phase(self, name: str) -> AbstractContextManager[None]:
        return self.meter.phase(name)

    def advance(self, done: int, total: int) -> None:
        self.clock.keep_pace(self.wanted)
        self.progress.advance(done, total)
        self.pause()

    def time_spent(self) -> float:
        return self.clock.spent()


class Device:
    def __init__(self, settings: DeviceSettings, shelf: Shelf, memory: PeakMemory | None) -> None:
        self.settings, self._shelf, self._memory = settings, shelf, memory
        self._library, self._snapshots = Library(settings), Snapshots(settings.folder)
        self._progress = ProgressFile(settings.progress_file)
        self._cache = Cache(settings.cache_folder or settings.folder / "cache", settings.cache_limit_bytes)
        sensor = find_sensor(settings.system) if settings.real else None
        self._gauge = Gauge(sensor) if sensor else None
        self.meter = self._new_meter()  # feeding is charged to the next reply
        self.answering, self.turns = threading.Lock(), Turns()

    def answer(
        self, request: bytes, wanted: Callable[[], bool] = lambda: True, left_s: float = math.inf
    ) -> bytes:
        """Never raises: a failure becomes a reply with `error`, and its details stay in this device's log."""
        with self.answering, self.turns.taken(), self._gauge.running() if self._gauge else nullcontext():
            meter = self.meter
            try:
                with closing(self._cache):
                    reply = self._serve(Packet.from_bytes(request), wanted, left_s)
            except CancelledError as error:
                reply = Packet({"error": str(error)})
            except Exception as error:
                reply = Packet({"error": self._reason(error)})
            self._progress.end()
            self.meter = self._new_meter()
            return Packet(reply.fields | self._readings(meter), reply.arrays).to_bytes()

    @contextmanager
    def holdings(self) -> Iterator[Holdings]:
        with closing(Store(self.settings.folder)) as store:
            yield Holdings(self.settings, store, self._cache)

    def live(self, store: Store) -> LiveStream | None:
        settings = self.settings
        return LiveStream(settings.name, store, settings.own) if settings.own and settings.live else None

    def classifier(self, setup: Setup, depth: int | None = None) -> Classifier:
        source = self._library.model_of(setup)
        wanted = source, setup.task, setup.tune.at(depth or setup.tune.depth)
        if not (classifier := self._shelf.holding(*wanted)):
            with self.meter.phase("load"):
                classifier = self._shelf.load(*wanted)
        return fitting(classifier, setup)

    def use_threads(self) -> None:
        """Torch keeps the number for each calling thread."""
        torch.set_num_threads(self.settings.threads or default_threads())

    def _reason(self, error: Exception) -> str:
        """The one way by which an error's text reaches the server."""
        if isinstance(error, DamagedError) and not self.settings.real:  # its files are the server's own
            return str(error)
        if not isinstance(error, RefusalError):
            log.error("%s: %s", self.settings.name, error, exc_info=not isinstance(error, InputError))
        return reason_for_server(error)

    def _serve(self, request: Packet, wanted: Callable[[], bool], left_s: float) -> Packet:
        self.use_threads()
        if request.fields["verb"] == "describe":
            return Packet(self._description(request.fields))
        with self.holdings() as holdings:
            reply = self._work(request, holdings, wanted, left_s)
        return Packet(self._description({})) if request.fields["verb"] == "publish" else reply

    def _work(self, request: Packet, holdings: Holdings, wanted: Callable[[], bool], left_s: float) -> Packet:
        settings, verb = self.settings, request.fields["verb"]
        if (
            settings.real
            and verb != "publish"
            and (reason := reason_to_rest(Health.of(settings.system), settings.limits, holdings.store))
        ):
            return Packet({"error": f"it sits out, since {reason}", "absent": True})
        clock = Clock(
            settings,
            self._shelf.flops,
            request.size_bytes,
            request.fields.get("deadline_s", math.inf),
            left_s,
        )
        watcher = _Watcher(self.meter, clock, self._progress, wanted, self._let_arrivals_in)
        self._progress.begin(verb)
        try:
            with watching_supply(settings, holdings.store), watcher.phase(verb):
                errand = _ERRANDS.get(verb)
                reply = (
                    errand(request, holdings, self._library, watcher)
                    if errand
                    else self._visit(request, holdings, watcher)
                )
                clock.keep_pace(wanted)
        finally:
            if settings.limits.daily_energy_j:
                spend(holdings.store, self._joules(watcher.meter))
        self._require_room(watcher.meter)
        return reply

    def _visit(self, request: Packet, holdings: Holdings, watcher: _Watcher) -> Packet:
        settings, store, fields = self.settings, holdings.store, request.fields
        setup = self._admitted(fields["setup"], holdings, wait=False)
        classifier, epoch = self.classifier(setup, fields.get("level")), store.epoch
        self._snapshots.keep_only(fields["keep"])
        snapshot = self._snapshots.load(fields["snapshot"], epoch)
        classifier.load(request.arrays)
        visit = Visit(
            settings.name,
            setup,
            fields,
            request.arrays,
            snapshot,
            classifier,
            lambda: sentence_encoder(self._library.encoder_of(setup), setup.task),
            lambda depth: self.classifier(setup, depth),
            store,
            self._cache,
            bool(settings.cache_folder or settings.inherited or settings.real),
            generator(setup.seed, settings.name, fields["turn"]),
            watcher,
            self.live(store),
        )
        reply = _RUN_VERBS[fields["verb"]](visit)
        name = (
            fields["snapshot"] if visit.snapshot is snapshot else self._snapshots.save(visit.snapshot, epoch)
        )
        counts = Labels.of(store, setup.task, setup.reserved).counts
        return Packet({**reply.fields, **counts, "snapshot": name}, reply.arrays)

    def _admitted(self, described: dict[str, Any], holdings: Holdings, *, wait: bool) -> Setup:
        """A run's setup, if this device can serve it."""
        settings, setup = self.settings, Setup.model_validate(described)
        self._library.model_of(setup)
        if settings.own and settings.live != bool(setup.stream.capacity):
            has = (
                "has a stream, and the run has none"
                if settings.live
                else "has no stream, and the run has one"
            )
            raise RefusalError(f"its recipe {has}; give both the same method")
        if settings.real:
            holdings.adopt(setup.task, wait=wait)
        return setup

    def _description(self, asked: dict[str, Any]) -> dict[str, Any]:
        """A real device gives one even if its store is damaged, so that the server can say so."""
        settings = self.settings
        own: dict[str, Any] = {"name": settings.name, "version": version("fewfed"), "protocol": PROTOCOL}
        own |= {"board": settings.board, **capacity(settings)}
        if not settings.real:
            with self.holdings() as holdings:
                return own | _counts(holdings.store)
        health = Health.of(settings.system)
        own |= asdict(health) | {"identity": settings.identity, "served": Served(settings.folder).id}
        run = asked.get("run")
        if "version" in asked and (asked["version"], asked.get("protocol")) != (own["version"], PROTOCOL):
            run, own["misfit"] = None, "it runs another version of fewfed; install the same one on both"
        try:
            with self.holdings() as holdings:
                state = self._fit(run, holdings) if run else self._serving(holdings)
                state["fault"] = holdings.fault() or state.get("fault")
                resting = reason_to_rest(health, settings.limits, holdings.store)
                return own | _counts(holdings.store) | state | {"resting": resting}
        except DamagedError as error:
            return own | dict.fromkeys(["fault", "misfit"], self._reason(error))

    def _fit(self, run: dict[str, Any], holdings: Holdings) -> dict[str, Any]:
        try:
            setup = self._admitted(run, holdings, wait=True)
            unreadable = self._unreadable(setup, holdings.store)
        except InputError as error:
            return {"misfit": self._reason(error)}
        labels = Labels.of(holdings.store, setup.task, setup.reserved)
        unread = (holdings.store.note("unread labels") or b"").decode()
        return labels.counts | {"unknown": labels.unknown, "unread": unread, "unreadable": unreadable}

    def _unreadable(self, setup: Setup, store: Store) -> float:
        """Rounded, so that it says little of any one text."""
        if setup.task.shape["kind"] != "text":
            return 0.0
        texts = [" ".join(cells) for cells in store.texts(store.sample(SAMPLE), setup.task.columns)]
        return round(unreadable_share(self._library.model_of(setup), texts), 2)

    def _serving(self, holdings: Holdings) -> dict[str, Any]:
        """A damaged model counts as none, so that the fleet sends it again."""
        try:
            task = Served(self.settings.folder).verified_task()
        except InputError as error:
            return {"served": None, "fault": self._reason(error)}
        reason = task and holdings.unreadable_by(task)
        return {"fault": f"it cannot predict with the model that it serves, since {reason}"} if reason else {}

    def _require_room(self, meter: Meter) -> None:
        peak = max(cost["peak_rss_bytes"] or 0 for cost in meter.phases.values()) + FLOWER_BYTES
        if self.settings.throttled and peak > (limit := self.settings.profile.memory_bytes):
            raise RefusalError(
                f"with Flower it needs {peak / 1e9:.1f} GB, and a {self.settings.board} has {limit / 1e9:g}; "
                "tune fewer layers, or choose another board"
            )

    def _let_arrivals_in(self) -> None:
        """They are judged under the last model received, so the weights in training are put aside."""
        if self.turns.awaited:
            in_training = [(each, each.loaded()) for each in self._shelf.held.values() if self.settings.live]
            self.turns.give_way()
            for classifier, model in in_training:
                classifier.load(model)

    def _new_meter(self) -> Meter:
        return Meter(self._shelf.flops, self._memory, joules=self._gauge.joules if self._gauge else None)

    def _readings(self, meter: Meter) -> dict[str, Any]:
        if self._gauge and self._gauge.sound:
            return {
                "phases": meter.phases,
                "sensor": [self._gauge.sensor.source, self._gauge.sensor.coverage],
            }
        unread = {"measured_j": None} if self._gauge else {}
        return {"phases": {name: cost | unread for name, cost in meter.phases.items()}}

    def _joules(self, meter: Meter) -> float:
        costs = self._readings(meter)["phases"].values()
        return sum(cost.get("measured_j") or self.settings.profile.energy_j(cost["flops"]) for cost in costs)


def _counts(store: Store) -> dict[str, int]:
    total, gold = store.sizes()
    return {"gold": gold, "pool": total - gold}
