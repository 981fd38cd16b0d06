"""A fleet's status as Prometheus metrics. What is not known has no sample."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fewfed.common.stats.serving import DAY_S
from fewfed.deploy.fleet.alerts import KINDS
from fewfed.deploy.fleet.devices import DeviceStatus
from fewfed.deploy.fleet.status import FleetStatus
from fewfed.server.fleet.folder import Period

Samples = Iterable[tuple[Mapping[str, str], float | None]]
_OF_DEVICES: dict[str, tuple[str, Callable[[DeviceStatus], float | None]]] = {
    "online": ("Whether it is online.", lambda each: each.state == "online"),
    "joined": ("Whether it has ever been online.", lambda each: each.seen_at is not None),
    "silent": ("Whether it is online, and does not answer.", lambda each: each.silent),
    "last_seen_timestamp_seconds": ("When it was last online.", lambda each: each.seen_at),
    "report_timestamp_seconds": ("When it last said how it is.", lambda each: each.reported_at),
    "faults": ("Its faults, which the page names.", lambda each: len(each.faults)),
    "temperature_celsius": ("Its temperature.", lambda each: each.celsius),
    "throttled": (
        "Whether it is throttled or short of power now.",
        lambda each: None if each.throttling is None else any("earlier" not in it for it in each.throttling),
    ),
    "resting": ("Whether it sits out of runs.", lambda each: bool(each.resting)),
    "labelled_rows": ("Its rows with a label.", lambda each: each.gold),
    "unlabelled_rows": ("Its rows with none.", lambda each: each.pool),
    "epsilon_spent": ("The privacy that it has spent.", lambda each: each.epsilon_spent),
    "epsilon_left": ("What is left of its owner's privacy budget.", lambda each: each.epsilon_left),
}
_OF_PERIODS: dict[str, tuple[str, Callable[[Period], float | None]]] = {
    "end_timestamp_seconds": ("When the latest period ended.", lambda each: (each.day + 1) * DAY_S),
    "rows": ("The rows of the latest period.", lambda each: each.count),
    "confidence": ("Their mean confidence.", lambda each: each.confidence),
    "unfamiliar_ratio": ("The share of them that are unfamiliar.", lambda each: each.unfamiliar),
    "agreement_ratio": ("The share of new labels that the model predicts.", lambda each: each.agreement),
    "shift": ("How far their mean features have moved, in standard deviations.", lambda each: each.shift),
}


def metrics_text(fleet: FleetStatus) -> bytes:
    return generate_latest(_Snapshot(fleet))


@dataclass(frozen=True)
class _Snapshot(Collector):
    fleet: FleetStatus

    def collect(self) -> Iterator[Metric]:
        for part in (_of_fleet, _of_devices, _of_runs, _of_model):
            yield from part(self.fleet)


def _gauge(name: str, text: str, samples: Samples) -> Metric:
    family = GaugeMetricFamily(f"fewfed_{name}", text)
    for labels, value in samples:
        if value is not None:
            family.add_sample(family.name, dict(labels), float(value))
    return family


def _of_fleet(fleet: FleetStatus) -> Iterator[Metric]:
    counts = Counter(each.kind for each in fleet.alerts)
    alerts = (({"kind": kind}, counts[kind]) for kind in KINDS)
    end = datetime.fromisoformat(fleet.certificate_expires).replace(tzinfo=UTC).timestamp()
    yield _gauge("fleet_up", "Whether the fleet's service runs.", [({}, fleet.up)])
    yield _gauge("alerts", "Those of `fewfed fleet status`.", alerts)
    yield _gauge("certificate_expiry_timestamp_seconds", "The day on which the server's ends.", [({}, end)])


def _of_devices(fleet: FleetStatus) -> Iterator[Metric]:
    """A revoked device is no longer enrolled, and should raise no alert."""
    devices = [({"device": each.name}, each) for each in fleet.devices if each.state != "revoked"]
    for name, (text, read) in _OF_DEVICES.items():
        yield _gauge(f"device_{name}", text, ((labels, read(each)) for labels, each in devices))

    def facts(each: DeviceStatus) -> dict[str, str]:
        known = {"board": each.board, "version": each.version, "model": each.served, "pod": each.pod}
        return {key: str(value or "") for key, value in known.items()}

    yield _gauge("device_info", "Always 1.", ((labels | facts(each), 1) for labels, each in devices))
    serves = ((labels, it.served == last.id) for last in fleet.publications[-1:] for labels, it in devices)
    yield _gauge("device_serves_published", "Whether it serves the model in force.", serves)


def _of_runs(fleet: FleetStatus) -> Iterator[Metric]:
    progress, ended = fleet.progress, [each for each in fleet.runs if each.state != "running"][-1:]
    awaited = (({"device": each}, 1) for each in (progress.awaited if progress else ()))
    failed = (({"run": each.name}, each.state != "finished") for each in ended)
    yield _gauge("run_in_progress", "Whether a run is under way.", [({}, progress is not None)])
    yield _gauge("run_round", "The round that it is in.", [({}, progress.round if progress else None)])
    yield _gauge("run_awaits", "1 for each device that holds it up.", awaited)
    yield _gauge("last_run_failed", "Whether the last run to end did not finish.", failed)


def _of_model(fleet: FleetStatus) -> Iterator[Metric]:
    in_force = [({"model": each.id, "run": each.run}, each) for each in fleet.publications[-1:]]
    times = ((labels, each.at) for labels, each in in_force)
    yield _gauge("model_published_timestamp_seconds", "When the model in force was published.", times)
    skills = ((labels, each.skill) for labels, each in in_force)
    yield _gauge("model_skill", "Its kappa on the fleet's labels then.", skills)
    latest = {each.source: each for each in fleet.periods for _, model in in_force if each.model == model.id}
    periods = [({"source": str(source)}, each) for source, each in latest.items()]
    for name, (text, read) in _OF_PERIODS.items():
        yield _gauge(f"serving_{name}", text, ((labels, read(each)) for labels, each in periods))
    mix = ((labels | {"class": name}, it.shares[name]) for labels, it in periods for name in it.shares)
    yield _gauge("serving_class_ratio", "The share of them in each of the commonest predicted classes.", mix)
