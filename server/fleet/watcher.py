"""Notes how a fleet's devices are, and brings each the published model. It never waits for a reply."""

import threading
import time
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from fewfed.common.errors import DamagedError
from fewfed.common.protocol.description import Description
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.serving import Describe, Publish
from fewfed.server.clients.transport import Transport
from fewfed.server.fleet.folder import FleetFolder, Publication, Report, Reports

DESCRIBE_S = 60
_LONG_S = 900  # for a model, or for a question that may wait behind a run's work
_ASK_SOONEST_S, _ASK_LATEST_S = 60, 600
_REST = 30  # times what an answer takes, since each wakes a board's worker and starts a process
_ASK_AGAIN_S = 30  # after no answer
_OFFER_AGAIN_S = 600
_MOST_URGENT, _MOST_ROUTINE = 20, 2  # requests in one look, or a large fleet would swamp its SuperLink
_SAVE_EVERY_S, _STAND_IN_S = 30, 3
_STUCK_S = 600  # with no look, after which the reports are left to age, so that the stall shows


@dataclass
class _Link:
    """To a device, for as long as it stays online. It has one request under way at most."""

    name: str
    greeted: bool = False  # whether a first question has been answered, or has failed
    due_at: float = 0  # when it is next asked how it is
    offer_at: float = 0  # when a model that it refused may be sent again
    sent_at: float | None = None  # of the request under way
    offered: Publication | None = None  # in that request
    answers_s: deque[float] = field(default_factory=lambda: deque([0], maxlen=5))

    @property
    def rest_s(self) -> float:
        """By its quickest recent answer, since others may have waited behind work."""
        return min(max(_REST * min(self.answers_s), _ASK_SOONEST_S), _ASK_LATEST_S)


class Watcher:
    def __init__(self, folder: FleetFolder, transport: Transport) -> None:
        self._folder, self._transport = folder, transport
        self.reports = Reports()
        with suppress(DamagedError):  # the devices will say it all again
            self.reports = folder.reports()
        self._links: dict[int, _Link] = {}
        self._changed, self._looked_at, self._lock = True, time.time(), threading.Lock()

    @property
    def online(self) -> dict[int, str]:
        return {node: link.name for node, link in self._links.items()}

    @property
    def newcomers(self) -> set[int]:
        """What they last said may be out of date."""
        return {node for node, link in self._links.items() if not link.greeted}

    def hindrance(self, name: str) -> str | None:
        """Why it must not be sent a model, which another version might misread."""
        said = self.reports.devices[name].said
        if said is None:
            return "it has not described itself"
        return said.other_version and f"it {said.other_version}"

    def look(self, awaited: Collection[int] = ()) -> None:
        """`awaited` are the nodes that are at work on a task."""
        in_run, replies = self._folder.is_held("run"), self._transport.collect()
        with self._lock:
            self._note_presence()
            for node, reply in replies.items():
                if (link := self._links.get(node)) and link.sent_at is not None:
                    self._take(link, reply, excused=in_run or node in awaited)
            self._ask(awaited, in_run)
            self._offer(awaited)
            self._save(sorted(link.name for node, link in self._links.items() if node in awaited))
            self._looked_at = time.time()

    def stand_in(self) -> None:
        """For another thread. Flower's pull blocks while a reply is on its way, and for three minutes if its
        link was cut. Who is online must be known all the same.
        """
        with self._lock:
            if _STAND_IN_S < time.time() - self._looked_at < _STUCK_S:
                self._note_presence()
                self._save(self.reports.awaited)

    def _save(self, awaited: list[str]) -> None:
        now = time.time()
        if self._changed or awaited != self.reports.awaited or now > self.reports.at + _SAVE_EVERY_S:
            self.reports.awaited, self.reports.at, self._changed = awaited, now, False
            self._folder.save(self.reports)

    def _note_presence(self) -> None:
        """From Flower's heartbeats, which a device sends anyway, also while it works."""
        roster, nodes = self._folder.roster(), self._transport.nodes()
        self._links = {node: self._links.get(node) or _Link(roster[node]) for node in roster if node in nodes}
        for node, name in roster.items():
            report = self.reports.devices.setdefault(name, Report())
            if report.online != (node in nodes):
                report.online, report.silent_since, self._changed = node in nodes, None, True
            report.seen_at = time.time() if report.online else report.seen_at

    def _take(self, link: _Link, reply: Payload, *, excused: bool) -> None:
        report, said, now = self.reports.devices[link.name], Description.of(reply), time.time()
        offered, took_s = link.offered, now - (link.sent_at or now)
        link.greeted, link.sent_at, link.offered, self._changed = True, None, None, True
        mended = said and report.said and report.said.fault and not said.fault
        if said:
            report.said, report.asked_at, report.silent_since = said, now, None
        if offered is None and said:
            link.answers_s.append(took_s)
            link.due_at = now + link.rest_s
            report.fault = None if said.served and said.served == report.refused else report.fault
            report.refused = None if mended or now >= link.offer_at else report.refused
        elif offered is None:
            link.due_at = now + _ASK_AGAIN_S
            report.silent_since = report.silent_since or (None if excused else now - took_s)
        elif offered.at == self.reports.offered_at:
            taken = said and said.served == offered.id
            report.refused = None if taken else offered.id
            report.fault = None if taken else reply.error or "it serves another model"
            link.due_at = now + (_ASK_AGAIN_S if reply.absent else link.rest_s)
            link.offer_at = now + (0 if taken or reply.absent else _OFFER_AGAIN_S)

    def _ask(self, awaited: Collection[int], in_run: bool) -> None:
        """A node answers one message at a time, so in a run it answers between two of the run's."""
        now = time.time()
        due = [node for node, link in self._idle(awaited).items() if now >= link.due_at]
        due.sort(key=lambda node: self._links[node].due_at)
        fresh = [node for node in due if not self._links[node].greeted][:_MOST_URGENT]
        for node in fresh + [node for node in due if self._links[node].greeted][:_MOST_ROUTINE]:
            deadline_s = _LONG_S if in_run and node not in fresh else DESCRIBE_S
            self._post(node, Describe(aside=in_run or None).payload(), deadline_s)

    def _offer(self, awaited: Collection[int]) -> None:
        """One that refuses is offered the model again later, just after it has described itself."""
        if (published := self._folder.published()) is None:
            return
        if self.reports.offered_at != published.at:  # what was said of an earlier offer no longer holds
            self.reports.offered_at, self._changed = published.at, True
            for report in self.reports.devices.values():
                report.fault = report.refused = None
        behind = {
            node: link
            for node, link in self._idle(awaited).items()
            if link.greeted and _lacks(self.reports.devices[link.name], published)
        }
        if not behind:
            return
        request, damage = Payload({}), None
        try:
            bundle = self._folder.bundle(published.id)
            request = Publish(**bundle.fields).payload(bundle.arrays)
        except DamagedError as error:
            damage = str(error)
        for node, link in list(behind.items())[:_MOST_URGENT]:
            if reason := damage or self.hindrance(link.name):
                report = self.reports.devices[link.name]
                report.refused, report.fault, self._changed = published.id, reason, True
            else:
                link.offered = published
                self._post(node, at_level(request, published.levels, link.name), _LONG_S)

    def _idle(self, awaited: Collection[int]) -> dict[int, _Link]:
        links = self._links.items()
        return {node: link for node, link in links if link.sent_at is None and node not in awaited}

    def _post(self, node: int, request: Payload, deadline_s: float) -> None:
        self._links[node].sent_at = time.time()
        self._transport.post(node, request, deadline_s)


def _lacks(report: Report, published: Publication) -> bool:
    return published.id not in (report.refused, report.said and report.said.served)


def at_level(request: Payload, levels: Mapping[str, int], name: str) -> Payload:
    """A device that the run never placed gets the shallowest, which is the likeliest to fit."""
    own = {"level": levels.get(name, min(levels.values()))} if levels else {}
    return Payload(request.fields | own, request.arrays)
