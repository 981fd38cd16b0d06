"""`fewfed device status`: an owner's own figures, which need neither the server nor the worker."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from fewfed.client.statistics.recorder import Recorder
from fewfed.client.statistics.tally import Entry, Tally
from fewfed.client.storage.served import Served
from fewfed.common.models.reference import reference_of
from fewfed.common.protocol.consent import Consent
from fewfed.common.protocol.statistics import FEWEST_ROWS, SumServed
from fewfed.common.stats.drift import Alert, Monitor, difference_from_fleet
from fewfed.common.stats.serving import SOURCES, Figures, Reference, Source, Sums
from fewfed.deploy.device.folder import DeviceFolder

_SPANS = {"today": 1, "7 days": 7, "28 days": 28}
_COMPARED_DAYS = 3


@dataclass(frozen=True)
class OwnStatus:
    name: str
    served: str | None
    recording: bool  # whether its owner lets it keep statistics
    sharing: str  # a sentence on what leaves the device
    figures: dict[Source, dict[str, Figures]] = field(default_factory=dict)  # by span, under that model
    alerts: list[Alert] = field(default_factory=list)
    odd_one_out: bool | None = None  # None until the fleet has sent totals of days on which it had rows
    differences: list[str] = field(default_factory=list)  # from the fleet
    blind_spots: list[str] = field(default_factory=list)


def status_of(device: DeviceFolder, tally: Tally | None = None) -> OwnStatus:
    settings, served, tally = device.read_settings(), Served(device.path), tally or Tally(device.path)
    if not (served.id and settings.consent.statistics):
        return OwnStatus(settings.name, served.id, settings.consent.statistics, _sharing(settings.consent))
    reference, notes = reference_of(served.current()[0]), tally.notes(served.id)
    entries = [entry for entry in tally.entries(served.id) if entry.day <= tally.today]
    figures, alerts, differences = {}, [], []
    for source in SOURCES:
        if not (own := [entry for entry in entries if entry.source == source]):
            continue
        spans = {span: _total(own, tally.today, days) for span, days in _SPANS.items()}
        figures[source] = {span: Figures.of(it, source, reference) for span, it in spans.items() if it.rows}
        alert = _alert(own, source, reference) if "7 days" in figures[source] else None
        alerts += [alert] if alert else []
        if source not in notes.fleet:
            continue
        if (then := _total(own, notes.fleet_day, _COMPARED_DAYS)).rows >= FEWEST_ROWS:
            differences.append(difference_from_fleet(then, notes.fleet[source], source, reference, alert))
    said = [each for each in differences if each]
    odd = bool(said) if differences else None
    sharing = _sharing(settings.consent)
    return OwnStatus(
        settings.name, served.id, True, sharing, figures, alerts, odd, said, reference.blind_spots
    )


def recorder_of(device: DeviceFolder, model: Path, level: int | None) -> Recorder | None:
    """None for another user, such as root, whose files the worker could not add to."""
    recording = device.read_settings().consent.statistics and os.geteuid() == device.path.stat().st_uid
    return Recorder(Tally(device.path), model, level) if recording else None


def _total(entries: Sequence[Entry], last: int, days: int) -> Sums:
    return Sums.total(entry.sums for entry in entries if last - days < entry.day <= last)


def _alert(entries: Sequence[Entry], source: Source, reference: Reference) -> Alert | None:
    """One device's class mix need not be the whole fleet's, so it is compared only with its own past."""
    monitor, reference = Monitor(source=source), reference.model_copy(update={"shares": None})
    for day, own in groupby(entries, lambda entry: entry.day):
        monitor = monitor.after(day, Sums.total(entry.sums for entry in own), reference)
    return monitor.alert


def _sharing(consent: Consent) -> str:
    if not consent.statistics:
        return "Its owner has turned serving statistics off, in owner.toml."
    if consent.epsilon:
        return "These figures stay on the device, since its owner has set a privacy budget."
    clear = " Where no pod can form, its owner lets them go unmasked." * consent.allows_clear(SumServed.verb)
    return f"Finished days leave it only in masked totals over {consent.min_pod} or more devices.{clear}"
