"""A device: it answers serialised requests from its own store, whichever engine carries them."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import version
from typing import Any

from pydantic.alias_generators import to_snake

from fewfed.client import handlers
from fewfed.client.approved_models import ApprovedModels
from fewfed.client.budget import Budget
from fewfed.client.context import RequestContext
from fewfed.client.handlers.serving import FleetContext
from fewfed.client.lock import FairLock
from fewfed.client.masking import Masker
from fewfed.client.meters.capacity import capacity
from fewfed.client.meters.clock import CancelledError, Clock
from fewfed.client.meters.health import Health, NotedFaults, reason_to_rest, spend, watching_supply
from fewfed.client.meters.meter import Meter, PeakMemory
from fewfed.client.meters.sensors import Gauge, find_sensor
from fewfed.client.model_cache import ModelCache
from fewfed.client.settings import DeviceSettings
from fewfed.client.statistics.release import Releaser
from fewfed.client.statistics.tally import Tally
from fewfed.client.storage.local_data import LocalData
from fewfed.client.storage.served import Served
from fewfed.client.storage.snapshots import Snapshots
from fewfed.client.storage.store import HeldStore, Labels, Store
from fewfed.client.stream.live import LiveStream
from fewfed.common.boards import FLOWER_BYTES
from fewfed.common.errors import DamagedError, InputError, RefusalError, reason_for_server
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.coverage import SAMPLE, unreadable_share
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.features import ProgressCallback
from fewfed.common.models.ref import ModelRef
from fewfed.common.models.source import has_torch
from fewfed.common.progress import ProgressFile
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.protocol.consent import ALL, Consent
from fewfed.common.protocol.masks import Reveal
from fewfed.common.protocol.message import Reply, Request, RunEnvelope, Scope, read_request
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import PROTOCOL, SERVER, Payload
from fewfed.common.protocol.private import NoisySums, SumPrivately
from fewfed.common.protocol.serving import Assess, Confusions, Describe, FleetRequest, Publish
from fewfed.common.protocol.statistics import AskReady, SumServed
from fewfed.common.seeds import generator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Callback(ProgressCallback):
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
    def __init__(
        self,
        settings: DeviceSettings,
        model_cache: ModelCache,
        memory: PeakMemory | None,
        now: Callable[[], float] = time.time,
    ) -> None:
        self.settings, self._model_cache, self._memory = settings, model_cache, memory
        self._approved_models, self._snapshots = ApprovedModels(settings), Snapshots(settings.folder)
        self._consent = settings.consent if settings.real else Consent(allow_clear=[ALL])
        # An emulated device is not asked twice, and many stored replies would fill the one disk.
        self._masker = Masker(settings.folder, self._consent, keeps_reply=settings.real)
        self._budget = Budget(settings.folder, self._consent)
        self.tally = Tally(settings.folder, now)
        self._releaser = Releaser(settings.folder, self._consent, self._masker, self.tally)
        self._private = bool(self._consent.epsilon)  # then all that depends on its examples is withheld
        self._progress = ProgressFile(settings.progress_file)
        cache_folder = settings.cache_folder or settings.folder / "cache"
        self._cache = FeatureCache(cache_folder, settings.cache_limit_bytes)
        sensor = find_sensor(settings.system) if settings.real else None
        self._gauge = Gauge(sensor) if sensor else None
        self.meter = self._new_meter()  # feeding is charged to the next reply
        self.answering, self.turns = threading.Lock(), FairLock()

    def answer(
        self, request: bytes, wanted: Callable[[], bool] = lambda: True, left_s: float = math.inf
    ) -> bytes:
        """Never raises: a failure becomes a reply with `error`, and its details stay in this device's log."""
        with self.answering, self.turns.taken(), self._gauge.running() if self._gauge else nullcontext():
            meter, aside = self.meter, False
            try:
                with closing(self._cache):
                    payload = Payload.from_bytes(request)
                    aside = bool(payload.fields.get("aside"))
                    reply = self._serve(payload, wanted, left_s)
            except CancelledError as error:
                reply = Payload.failure(str(error))
            except Exception as error:
                reply = Payload.failure(self._reason(error))
            self._progress.end()
            self.meter = meter if aside else self._new_meter()
            # Meters betray the length of texts. An emulated device's are the server's own.
            withheld = aside or (self._private and self.settings.real)
            readings = {"phases": {}} if withheld else self._readings(meter)
            return Payload(reply.fields | readings, reply.arrays).to_bytes()

    @contextmanager
    def local_data(self) -> Iterator[LocalData]:
        with closing(Store(self.settings.folder)) as store:
            yield LocalData(self.settings, store, self._cache)

    def live(self, store: Store) -> LiveStream | None:
        settings = self.settings
        return LiveStream(settings.name, store, settings.own) if settings.own and settings.live else None

    def encoder(self, setup: ClientConfig, ref: ModelRef | None = None, *, keep: bool = True) -> Encoder:
        ref = ref or ModelRef.of(setup)
        source = self._approved_models.source_of(ref, setup)
        encoder = self._model_cache.get(ref, source, setup, self.meter, keep=keep)
        encoder.use_threads(self.settings.thread_count)
        return encoder

    def _reason(self, error: Exception) -> str:
        """The one way by which an error's text reaches the server."""
        if isinstance(error, DamagedError) and not self.settings.real:  # its files are the server's own
            return str(error)
        if not isinstance(error, RefusalError):
            log.error("%s: %s", self.settings.name, error, exc_info=not isinstance(error, InputError))
        return reason_for_server(error)

    def _serve(self, payload: Payload, wanted: Callable[[], bool], left_s: float) -> Payload:
        settings, (request, model) = self.settings, read_request(payload)
        described = payload.fields.get("run" if isinstance(request, Describe) else "setup")
        if described:
            private = bool(described.get("spending")) and (settings.real or settings.name != SERVER)
            self._private = private or bool(self._consent.epsilon)
        if isinstance(request, Describe):
            return Payload(self._description(request))
        if isinstance(request, Reveal):
            return self._masker.reveal(request)
        if isinstance(request, AskReady):
            return self._releaser.readiness(request)
        admitted = self._masker.admit(request, payload)
        if admitted and admitted.sent:
            return admitted.sent
        if isinstance(request, SumServed):
            return self._releaser.release(request, admitted)
        run = None if isinstance(request, FleetRequest) else RunEnvelope.model_validate(payload.fields)
        spending = ClientConfig.model_validate(run.setup).spending if run and self._private else None
        if not isinstance(request, Publish):
            self._budget.admit(spending, request)
        with self.local_data() as local_data:
            if settings.real and not isinstance(request, Publish):
                health = Health.of(settings.system)
                if reason := reason_to_rest(health, settings.limits, local_data.store):
                    return Payload.failure(f"it sits out, since {reason}", absent=True)
            deadline_s = run.deadline_s if run else math.inf
            clock = Clock(settings, self._model_cache.flops, payload.size_bytes, deadline_s, left_s)
            callback = _Callback(self.meter, clock, self._progress, wanted, self._let_arrivals_in)
            with self._metered(request.phase or request.verb, local_data.store, callback):
                if run:
                    setup = self._admitted(run.setup, local_data, wait=False)
                    with self._rows(run, local_data.store) as store:
                        reply, scope = self._in_run(request, model, run, setup, store, callback)
                else:
                    context = FleetContext(model, local_data, self._approved_models, callback)
                    reply = _handled(request, context)
                clock.keep_pace(wanted)
        if isinstance(request, Publish):
            return Payload(self._description(Describe()))
        if run and spending and isinstance(request, SumPrivately) and isinstance(reply, NoisySums):
            pod = admitted.masking.pod if admitted else []
            reply = self._budget.noised(request, reply, spending, run.turn, pod)
        if not admitted:
            envelope = reply.envelope if reply.declared() else reply.envelope.but(status=None)
            return reply.but(envelope=envelope).payload()
        layout = Confusions.layout_for(request.task) if isinstance(request, Assess) else request.layout(scope)
        with self.meter.phase("mask"):
            return self._masker.masked(admitted, request, model, layout, reply)

    @contextmanager
    def _metered(self, phase: str, store: Store, callback: _Callback) -> Iterator[None]:
        self._progress.begin(phase)
        try:
            with watching_supply(self.settings, store), callback.phase(phase):
                yield
        finally:
            if self.settings.limits.daily_energy_j:
                costs, profile = self._readings(callback.meter)["phases"].values(), self.settings.profile
                spend(store, sum(cost.get("measured_j") or profile.energy_j(cost["flops"]) for cost in costs))
        self._require_room(callback.meter)

    def _rows(self, run: RunEnvelope, store: Store) -> AbstractContextManager[Store]:
        """An emulated device's never change, and a stream's must."""
        if run.stage and self.settings.real and not self.settings.live:
            return closing(HeldStore(store.folder, run.stage))
        return nullcontext(store)

    def _in_run(
        self,
        request: Request,
        model: Parameters,
        run: RunEnvelope,
        setup: ClientConfig,
        store: Store,
        callback: _Callback,
    ) -> tuple[Reply, Scope]:
        settings = self.settings
        encoder, epoch = self.encoder(setup, run.ref), store.epoch
        self._snapshots.keep_only(run.keep)
        snapshot = self._snapshots.load(run.snapshot, epoch)
        encoder.load(model)
        context = RequestContext(
            settings.name,
            setup,
            model,
            snapshot,
            encoder,
            partial(self.encoder, setup),
            store,
            self._cache,
            bool(settings.cache_folder or settings.inherited or settings.real),
            generator(setup.seed, settings.name, run.turn),
            callback,
            self.live(store),
        )
        scope, name = Scope(setup, encoder.feature_width, model), run.snapshot
        reply = _handled(request, context)
        if context.snapshot is not snapshot:
            # Its name is its digest, against which the server could otherwise try guesses at pseudo labels.
            salt = {"salt": self._masker.salt} if settings.real else {}
            name = self._snapshots.save(context.snapshot | salt, epoch)
        counts = _counts(store) if self._private else Labels.of(store, setup.task, setup.reserved).counts
        return reply.but(envelope=reply.envelope.but(snapshot=name, **counts)), scope

    def _admitted(self, described: dict[str, Any], local_data: LocalData, *, wait: bool) -> ClientConfig:
        """A run's setup, if this device can serve it."""
        settings, setup = self.settings, ClientConfig.model_validate(described)
        self._approved_models.model_of(setup)
        if settings.own and settings.live != bool(setup.stream.capacity):
            its, runs = ("a", "none") if settings.live else ("no", "one")
            remedy = "give both the same method"
            raise RefusalError(f"its recipe has {its} stream, and the run has {runs}; {remedy}")
        if setup.spending and setup.stream.capacity:
            raise RefusalError("a stream cannot be private, since each arrival decides what else is kept")
        if settings.real:
            local_data.adopt(setup.task, wait=wait)
        return setup

    def _description(self, asked: Describe) -> dict[str, Any]:
        """A real device gives one even if its store is damaged, so that the server can say so."""
        settings = self.settings
        own: dict[str, Any] = {"name": settings.name, "version": version("fewfed"), "protocol": PROTOCOL}
        own |= {"board": settings.board, "consent": self._consent.model_dump(), **capacity(settings)}
        own["light"] = not has_torch() or (not settings.real and settings.profile.light)
        if not settings.real:
            with self.local_data() as local_data:
                return own | _counts(local_data.store) | {"key": self._masker.public_key}
        health = Health.of(settings.system)
        own |= asdict(health) | {"identity": settings.identity, "served": Served(settings.folder).id}
        own["faults"] = NotedFaults(settings.folder).read()
        run = asked.run
        if asked.version and (asked.version, asked.protocol) != (own["version"], PROTOCOL):
            run, own["misfit"] = None, "it runs another version of fewfed; install the same one on both"
        try:
            own |= {"key": self._masker.public_key, "epsilon_spent": self._budget.spent}
            with self.local_data() as local_data:
                state = self._fit(run, local_data) if run else self._serving(local_data)
                state["fault"] = local_data.fault() or state.get("fault")
                resting = reason_to_rest(health, settings.limits, local_data.store)
                state["correction"] = None if self._consent.epsilon else local_data.store.correction
                return own | _counts(local_data.store) | state | {"resting": resting}
        except DamagedError as error:
            return own | dict.fromkeys(["fault", "misfit"], self._reason(error))

    def _fit(self, run: dict[str, Any], local_data: LocalData) -> dict[str, Any]:
        try:
            self._budget.admit(ClientConfig.model_validate(run).spending)  # before it adopts the run's task
            setup = self._admitted(run, local_data, wait=True)
            if setup.spending:
                return {}
            unreadable = self._unreadable(setup, local_data.store)
        except InputError as error:
            return {"misfit": self._reason(error)}
        labels = Labels.of(local_data.store, setup.task, setup.reserved)
        unread = (local_data.store.note("unread labels") or b"").decode()
        return labels.counts | {"unknown": labels.unknown, "unread": unread, "unreadable": unreadable}

    def _unreadable(self, setup: ClientConfig, store: Store) -> float:
        """Rounded, so that it says little of any one text."""
        if setup.task.shape["kind"] != "text":
            return 0.0
        texts = [" ".join(cells) for cells in store.texts(store.sample(SAMPLE), setup.task.columns)]
        return round(unreadable_share(self._approved_models.model_of(setup), texts), 2)

    def _serving(self, local_data: LocalData) -> dict[str, Any]:
        """A damaged model counts as none, so that the fleet sends it again."""
        try:
            task = Served(self.settings.folder).verified_task()
        except InputError as error:
            return {"served": None, "fault": self._reason(error)}
        reason = task and local_data.unreadable_by(task)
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
            held = self._model_cache.held.values() if self.settings.live else ()
            in_training = [(each, each.loaded()) for each in held]
            self.turns.give_way()
            for encoder, model in in_training:
                encoder.load(model)

    def _new_meter(self) -> Meter:
        joules = self._gauge.joules if self._gauge else None
        return Meter(self._model_cache.flops, self._memory, joules=joules)

    def _readings(self, meter: Meter) -> dict[str, Any]:
        if self._gauge and self._gauge.sound:
            sensor = self._gauge.sensor
            return {"phases": meter.phases, "sensor": [sensor.source, sensor.coverage]}
        unread = {"measured_j": None} if self._gauge else {}
        return {"phases": {name: cost | unread for name, cost in meter.phases.items()}}


def _handled(request: Request, context: RequestContext | FleetContext) -> Reply:
    """Handlers are imported when first needed, since some bring torch."""
    kind = type(request)
    module = import_module(f"{handlers.__name__}.{kind.__module__.rpartition('.')[2]}")
    return getattr(module, to_snake(kind.__name__))(request, context)


def _counts(store: Store) -> dict[str, int]:
    total, gold = store.sizes()
    return {"gold": gold, "pool": total - gold}
