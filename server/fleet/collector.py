"""Collects the devices' serving statistics as masked totals, once a day, and looks for drift in them.

No row is ever in two replies, so pods need not be fixed: they are dealt among the devices that are ready.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from fewfed.common.errors import listed
from fewfed.common.models.reference import reference_of
from fewfed.common.protocol.consent import SMALLEST_POD
from fewfed.common.protocol.description import Description
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.statistics import FEWEST_ROWS, AskReady, Readiness, SumServed
from fewfed.common.stats.drift import Means, Monitor
from fewfed.common.stats.serving import DAY_S, SOURCES, Figures, Reference, Source, Sums, day_of
from fewfed.server.clients.aggregator import Aggregation, Ask
from fewfed.server.clients.pods import dealt, members, new_token
from fewfed.server.fleet.folder import FleetFolder, Period, Statistics

_GRACE_S = 1800  # after midnight, for devices whose clocks are a little slow
_ASK_AGAIN_S = 3 * 3600  # while a day has no total
_KEPT_PERIODS = 400  # of each source
_SILENT_DAYS, _STALE_DAYS = 3, 14


@dataclass(frozen=True)
class _Total:
    sums: Sums
    devices: int
    masked: bool


def collection_due(folder: FleetFolder, now: float) -> bool:
    if folder.published() is None:
        return False
    kept = folder.statistics()
    if _closed_day(now) != _closed_day(kept.asked_at):
        return True
    has_total = kept.periods and kept.periods[-1].day == _closed_day(now)
    return not has_total and abs(now - kept.asked_at) >= _ASK_AGAIN_S


def collect(folder: FleetFolder, devices: Mapping[str, Description], ask: Ask, now: float) -> None:
    """`devices` are those online, by name. `ask` sends requests, and gives a reply or a failure for each."""
    if (published := folder.published()) is None:
        return
    kept, day = folder.statistics(), _closed_day(now)
    if kept.model != published.id:
        kept = Statistics(periods=kept.periods, model=published.id)
    kept.asked_at = now
    if published.private:  # whose epsilon would mean little beside exact sums of the same rows
        kept.blind_spots = ["Drift is not watched, since this model's run had a privacy.epsilon."]
        folder.save(kept)
        return
    folder.save(kept)  # so that a failure below is not tried again at once
    reference = reference_of(folder.model(published.id))
    serving = {name: said for name, said in devices.items() if said.served == published.id}
    asking = AskReady(served=published.id, fleet=_shared(kept)).payload()
    ready = {name: Readiness.of(reply) for name, reply in ask(dict.fromkeys(serving, asking)).items()}
    for source in SOURCES:
        if folder.is_held("run"):  # a device keeps only its last reply, which the run may ask for again
            break
        tickets = {name: each.tickets[source] for name, each in ready.items() if source in each.tickets}
        classes, every = len(reference.classes), sorted(tickets.values())
        request = SumServed(served=published.id, source=source, classes=classes, tickets=every)
        if total := _total(request, {name: serving[name] for name in tickets}, ask):
            _record(kept, source, day, total, reference)
            folder.save(kept)
    for source, monitor in kept.monitors.items():
        if day - monitor.recent[-1].day > _STALE_DAYS:  # nothing else would end its alert
            kept.monitors[source] = monitor.model_copy(update={"alert": None})
    kept.blind_spots = _blind_spots(kept, devices, reference, day, day_of(published.at))
    kept.blind_spots += ["Features are not compared, since each level has its own."] * bool(published.levels)
    folder.save(kept)


def _closed_day(now: float) -> int:
    return day_of(now - _GRACE_S - DAY_S)


def _shared(kept: Statistics) -> dict[Source, Sums]:
    """An owner who lets the server read a device has not let other devices do so."""
    clear = {each.source for each in kept.periods if each.model == kept.model and not each.masked}
    return {source: each.latest for source, each in kept.monitors.items() if source not in clear}


def _total(request: SumServed, ready: Mapping[str, Description], ask: Ask) -> _Total | None:
    """A device replies in clear only if no pod can form, and its owner agrees."""
    holders = {name: said.model_copy(update={"gold": 0, "pool": 1}) for name, said in ready.items()}
    pods = dealt([], holders, {}, fixed=False)
    names = members(pods) or {name for name, said in ready.items() if said.consent.allows_clear(request.verb)}
    if not names:
        return None
    aggregation = Aggregation(request, Parameters(), request.fixed_layout, names, pods, new_token())
    payload, due = request.payload(), aggregation.due({})
    requests = {name: masking.attached(payload) if masking else payload for name, masking in due.items()}
    replies = ask(requests)
    if lost := {name: requests[name] for name, reply in replies.items() if reply.absent}:
        replies |= ask(lost)  # a device that had answered sends the same bytes again
    aggregation.settle(replies, ask)
    total = aggregation.total()
    sums = Sums.of(total.sums.vector)
    return _Total(sums, len(total.senders), bool(pods)) if sums.rows >= 1 else None


def _record(kept: Statistics, source: Source, day: int, total: _Total, reference: Reference) -> None:
    sums, before = total.sums, kept.monitors.get(source) or Monitor(source=source)
    monitor = kept.monitors[source] = before.after(day, sums, reference)
    figures = Figures.of(sums, source, reference).model_dump()
    shift = None if source == "labelled" else Means.of(sums).shift(before.usual(reference))
    period = Period(
        day=day,
        model=str(kept.model),
        source=source,
        devices=total.devices,
        masked=total.masked,
        shift=shift and round(shift, 3),
        alert=bool(monitor.alert),
        **figures,
    )
    own = [at for at, each in enumerate(kept.periods) if each.source == source]
    if len(own) >= _KEPT_PERIODS:
        del kept.periods[own[0]]
    kept.periods.append(period)


def _blind_spots(
    kept: Statistics, devices: Mapping[str, Description], reference: Reference, day: int, first_day: int
) -> list[str]:
    days = [each.recent[-1].day for source, each in kept.monitors.items() if source != "labelled"]
    spots = []
    if (silent := day - max([first_day - 1, *days])) >= _SILENT_DAYS:
        spots.append(
            f"No statistics have come for {silent} days, so drift is not watched. A masked total needs "
            f"{SMALLEST_POD} devices that have each met {FEWEST_ROWS} new rows. With fewer, owners can put "
            f"{SumServed.verb!r} in allow_clear, in owner.toml."
        )
    if off := sorted(name for name, said in devices.items() if not said.consent.statistics):
        spots.append(f"The owners of {listed(off)} have turned statistics off.")
    if private := sorted(name for name, said in devices.items() if said.consent.epsilon):
        spots.append(f"Statistics are withheld by {listed(private)}, under a privacy budget.")
    return spots + reference.blind_spots
