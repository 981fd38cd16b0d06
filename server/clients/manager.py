"""The devices of a run, by name: who has joined, whose replies count, and whether the run can go on."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from fewfed.common.errors import RunError, listed
from fewfed.common.models.coverage import MOST_UNREADABLE, refusal
from fewfed.common.models.ref import ModelRef
from fewfed.common.protocol.checks import UNREADABLE, WRONG_SHAPE
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.protocol.description import Description
from fewfed.common.protocol.message import RunEnvelope, Scope
from fewfed.common.protocol.payload import PROTOCOL, SERVER, Payload
from fewfed.common.protocol.serving import Describe
from fewfed.common.recipe.schema import Round
from fewfed.server.clients.admission import Admission
from fewfed.server.clients.aggregator import OFFLINE, Aggregation, Replies
from fewfed.server.clients.pods import members
from fewfed.server.clients.transport import OWN_NODE, UNNEEDED, Transport
from fewfed.server.run.costs import Ledger
from fewfed.server.run.job import Joining
from fewfed.strategies.core.exchange import Each, Exchange, Query, Total

Descriptions = dict[str, Description]
Parts = list[tuple[Query, Aggregation]]  # of an exchange
_MALFORMED = UNREADABLE, WRONG_SHAPE
_POLL_S, _RETRY_S = 0.2, 3
_FIRST_GREETING_S, _LATER_GREETING_S = 600, 30  # the first may include reading a large data file
_SHORT_ROUNDS = 5  # in a row without a quorum, which end the run


class ClientManager:
    def __init__(
        self,
        transport: Transport,
        setup: ClientConfig,
        rules: Round,
        joining: Joining,
        say: Callable[[str], None],
        width_of: Callable[[ModelRef], int],
        admission: Admission,
    ) -> None:
        self._config, self._width_of, self._admission = setup, width_of, admission
        self._transport, self._rules, self._joining, self._say = transport, rules, joining, say
        self._setup = setup.model_dump(exclude_none=True)
        self._nodes: dict[str, int] = {}
        self._members: dict[str, Description] = {}
        self._met: set[int] = set()  # a restarted device's old node lingers for a minute
        self._mute: set[int] = set()  # that have failed to describe themselves
        self._restarting = False  # whether one of those may well do so if it is asked again
        self._failures: Replies = {}  # of those whose last exchange failed
        self._levels: Mapping[str, int] = {}
        self._moves: dict[int | None, float] = {}  # of each level's last masked update
        self._short_rounds = 0

    def gather(self, ledger: Ledger) -> Descriptions:
        """Wait a bounded time for the devices, and name those that are missing or do not fit."""
        joining, give_up = self._joining, time.monotonic() + self._joining.wait_s
        while (
            len(come := self._transport.nodes() - {OWN_NODE}) < joining.awaited and time.monotonic() < give_up
        ):
            self._transport.on_wait(joining.roster.keys() - come)
            time.sleep(_POLL_S)
        replies, reasons = self._greeted(ledger, [], _FIRST_GREETING_S)
        # One that is only restarting would otherwise lose its pod, which shows the server its sums.
        while self._restarting and not reasons and time.monotonic() < give_up:
            time.sleep(_RETRY_S)
            later, reasons = self._greeted(ledger, [], _FIRST_GREETING_S)
            replies |= later
        if reasons and not joining.skip_misfits:
            remedy = "Correct that, or go on without them by adding --skip-misfits."
            raise RunError("\n".join([*reasons, remedy]))
        for reason in reasons:
            self._say(reason)
        if absent := sorted(name for node, name in joining.roster.items() if node not in self._met):
            self._say(f"Not yet joined: {listed(absent)}. `fewfed doctor` on a device says why.")
        if not self._nodes.keys() - ({SERVER} if self._nodes.get(SERVER) == OWN_NODE else set()):
            raise RunError(f"No device joined within {joining.wait_s:g} s.")
        return replies

    def greet(self, ledger: Ledger, again: Iterable[str] = ()) -> Descriptions:
        """Ask new nodes to describe themselves, and `again` those of these that can have been fed since."""
        feedable = {name for name, said in self._members.items() if said.identity} - self._failures.keys()
        nodes = [self._nodes[name] for name in again if name in feedable]
        deadline_s = min(_FIRST_GREETING_S, max(_LATER_GREETING_S, self._rules.deadline_s))
        replies, reasons = self._greeted(ledger, nodes, deadline_s)
        for reason in reasons:
            self._say(reason)
        return replies

    def deal(self, levels: Mapping[str, int], *, launching: bool) -> list[list[str]]:
        """The pods, with new ones for the devices that have joined."""
        self._levels = levels
        self._admission.deal(self._members, levels, launching=launching)
        return [sorted(pod) for pod in self._admission.cohort.pods]

    def exchange(
        self, exchange: Exchange, turn: list[Any], keep: Callable[[str], Iterable[str]], ledger: Ledger
    ) -> Sequence[Total | Each]:
        """`turn` seeds the devices; `keep` gives the snapshots that a device must not delete."""
        usual = RunEnvelope(setup=self._setup, turn=turn, keep=[], deadline_s=self._rules.deadline_s)
        parts = [(query, self._aggregation(query, exchange.summed)) for query in exchange.queries]
        requests, cohort = {}, self._admission.cohort
        stages = dict.fromkeys(members(self._admission.masking_pods), f"{cohort.run} {turn[:1]}")
        for query, part in parts:
            for name in sorted(part.names):  # with pod-mates that the stage had no need of
                envelope = usual.but(
                    ref=query.ref,
                    stage=stages.get(name),
                    snapshot=query.snapshots.get(name),
                    keep=sorted(set(keep(name))),
                )
                requests[name] = query.request_for(name).payload(query.model, envelope)
        self._insist(exchange, parts, requests, ledger)
        cohort.blamed = []
        senders = {name: said for _, part in parts for name, said in part.senders.items()}
        if not self._quorate(exchange, senders.keys(), ledger):
            return [Total({}, own.request.reply()) if exchange.summed else Each({}, {}) for own, _ in parts]
        for name, said in senders.items():
            ledger.accept(name, said)
        answers = []
        for query, part in parts:
            named = {name: senders[name] for name in query.snapshots if name in senders}
            answers.append(replace(part.total(), senders=named) if exchange.summed else part.each())
        return answers

    def _aggregation(self, query: Query, summed: bool) -> Aggregation:
        request, admission = query.request, self._admission
        layout = request.layout(Scope(self._config, self._width_of(query.ref), query.model))
        pods = admission.masking_pods if summed and layout else []
        return Aggregation(
            request, query.model, layout, query.snapshots, pods, admission.cohort.run, summed=summed
        )

    def _insist(self, exchange: Exchange, parts: Parts, requests: Replies, ledger: Ledger) -> None:
        """If real devices are all away, they are asked again for as long as the run first waited for them."""
        faults = self._ask(exchange, parts, requests, ledger)
        give_up = time.monotonic() + self._joining.wait_s
        if self._lifeless(requests):  # one malformed reply is no reason to end, even from the only device
            malformed = [name for name, own in faults.items() if own.error in _MALFORMED]
            faults = self._ask(exchange, parts, requests, ledger, malformed) if malformed else faults
        while lifeless := self._lifeless(requests):
            away = [name for name, own in faults.items() if own.absent]
            if not (self._joining.real and away and time.monotonic() < give_up):
                reasons = {name: str(own.error) for name, own in faults.items()}
                raise self._admission.stopped(lifeless, reasons)
            self._transport.on_wait([self._nodes[name] for name in away if name in self._nodes])
            time.sleep(_RETRY_S)
            self._greeted(ledger, [], _LATER_GREETING_S, newcomers=False)
            faults = self._ask(exchange, parts, requests, ledger, away)

    def _greeted(
        self, ledger: Ledger, again: Iterable[int], deadline_s: float, *, newcomers: bool = True
    ) -> tuple[Descriptions, list[str]]:
        """Without `newcomers`, only devices that have come back under a new node are taken in."""
        run = Describe(run=self._setup, version=version("fewfed"), protocol=PROTOCOL)
        request, replies, reasons = (run if self._joining.real else Describe()).payload(), {}, []
        nodes = [*again, *sorted(self._transport.nodes() - self._met)]
        answers = self._transport.send(dict.fromkeys(nodes, request), deadline_s)
        silent = [node for node, reply in answers.items() if not Description.of(reply)]
        malformed = [node for node in silent if answers[node].error in (None, UNREADABLE)]
        answers |= self._transport.send(dict.fromkeys(malformed, request), deadline_s)
        self._restarting = self._joining.real and any(reply.absent for reply in answers.values())
        for node, reply in sorted(answers.items()):
            if (said := Description.of(reply)) is None:
                if (who := self._joining.roster.get(node)) and node not in self._met | self._mute:
                    self._say(f"{who} is online, and could not join: {reply.error or UNREADABLE!r}")
                self._mute.add(node)
                continue  # it is asked again before the next round
            name, first = self._joining.roster.get(node, said.name), node not in self._met
            if not newcomers and name not in self._members:
                continue
            self._met.add(node)
            if reason := self._incompatibility(name, node, said):
                reasons.append(reason)
                continue
            if said.fault and (first or said.fault != self._members.get(name, said).fault):
                self._say(f"{name} has a fault: {said.fault}.")
            self._nodes[name] = node
            self._members[name] = replies[name] = said
            ledger.note(name, said, "describe", request, reply)
            if first:
                self._remark_on(name, said)
        ledger.close_exchange()
        return dict(sorted(replies.items())), reasons

    def _remark_on(self, name: str, said: Description) -> None:
        if said.unknown:
            self._say(
                f"{name} keeps {said.unknown:,} labels of classes that this run lacks. "
                "To use them, add those to [task.labels]."
            )
        if said.unread:
            self._say(
                f"{name} has a column {said.unread!r}, which this run does not read. "
                "If it holds labels, give it the name in task.label_column."
            )
        if self._joining.real and not said.gold + said.pool:
            self._say(f"{name} holds no examples yet.")

    def _incompatibility(self, name: str, node: int, said: Description) -> str | None:
        if said.other_version:
            return f"{name} {said.other_version}."
        taken = name in self._members and self._members[name].identity != said.identity
        if taken or (node not in self._joining.roster and name in self._joining.roster.values()):
            return f"Two devices are called {name}. Restart one with another --name."
        if said.unreadable > MOST_UNREADABLE:
            model, prompted = self._config.model or "the model", self._config.task.prompted
            return f"{name} does not fit this run: {refusal(model, said.unreadable, prompted=prompted)}"
        if said.misfit:
            return f"{name} does not fit this run: {said.misfit}."
        return self._admission.lacking_consent(name, said)

    def _ask(
        self, exchange: Exchange, parts: Parts, requests: Replies, ledger: Ledger, again: Collection[str] = ()
    ) -> Replies:
        """Those who have not answered yet, and these `again`. It gives the failures of those at fault."""
        online, barred = self._transport.nodes(), self._admission.barred_from(summed=exchange.summed)
        hindered = {name: OFFLINE for name in requests if self._nodes.get(name) not in online}
        hindered |= {name: Payload.failure(barred[name]) for name in barred if name in requests}
        due, groups, faults = Replies(), list[Collection[str]](), Replies()
        for query, part in parts:
            for name, masking in part.due(hindered, again).items():
                due[name] = masking.attached(requests[name]) if masking else requests[name]
            groups += [*part.pods, *([name] for name in part.clear - {SERVER})]
            self._admission.note_clear(part.clear & due.keys() if query.request.reply.declared() else ())
        phases = {
            name: query.request.phase or query.request.verb for query, part in parts for name in part.names
        }
        enough = (self._rules.extra and exchange.enough) or 0
        replies = self._sent(due, ledger, phases, groups if enough else [], enough)
        for query, part in parts:
            last_move = self._moves.get(query.ref.depth)
            part.settle(replies, lambda repairs: self._sent(repairs, ledger), last_move)
            self._moves |= {query.ref.depth: part.move} if part.move else {}
            if part.opened:
                self._say("A total looked wrong, so the server read each pod's own, to compare them.")
            faults, failures = faults | part.faults, part.failures
            for name in sorted(part.names):
                self._failures.pop(name, None)
                if failure := failures.get(name):
                    ledger.exclude(name, str(failure.error))
                    self._failures |= {} if failure.error == UNNEEDED else {name: failure}
                ledger.place(name, self._levels.get(name))
        return faults

    def _sent(
        self,
        requests: Replies,
        ledger: Ledger,
        phases: Mapping[str, str] | None = None,
        groups: Iterable[Collection[str]] = (),
        enough: int = 0,
    ) -> Replies:
        """One trip, metered. It ends once whole `groups` with `enough` devices have answered."""
        spare = [{self._nodes[name] for name in group} for group in groups if requests.keys() >= set(group)]
        by_node = {self._nodes[name]: request for name, request in requests.items()}
        answers = self._transport.send(by_node, self._rules.deadline_s, spare, enough)
        replies = {name: answers[self._nodes[name]] for name in requests}
        for name, request in requests.items():
            phase = phases[name] if phases else request.fields["verb"]
            ledger.note(name, self._members[name], phase, request, replies[name])
        ledger.close_exchange()
        return replies

    def _quorate(self, exchange: Exchange, senders: Collection[str], ledger: Ledger) -> bool:
        quorum, devices = self._rules.quorum, exchange.asked.keys() - {SERVER}
        wanted = min(exchange.enough or 0, len(devices))
        if not (quorum and wanted):
            return True
        needed = min(wanted, quorum if isinstance(quorum, int) else math.ceil(quorum * wanted))
        came = len(devices.intersection(senders))
        self._short_rounds = self._short_rounds + 1 if came < needed else 0
        if self._short_rounds >= _SHORT_ROUNDS:
            raise RunError(
                f"{_SHORT_ROUNDS} rounds in a row lacked the quorum of {needed} devices. Bring more online."
            )
        for name in senders if came < needed else ():
            ledger.exclude(name, f"only {came} of a quorum of {needed} answered")
        return came >= needed

    def _lifeless(self, asked: Collection[str]) -> str | None:
        """Why the run cannot go on."""
        devices = {*self._nodes, *asked} - {SERVER} - self._admission.barred.keys()
        failed = self._failures.keys()
        labelled = {name for name, said in self._members.items() if said.gold}
        # Holders of labels share pods, so one absence could take every label out of a sum over all devices.
        pods_asked = members(self._admission.masking_pods).intersection(asked)
        if devices and devices <= failed:
            who, name = "device", min(devices & set(asked) or devices)
        elif labelled and labelled <= failed and (set(asked) <= failed or labelled & pods_asked):
            who, name = "device with labels", min(labelled)
        else:
            return None
        return f"Every {who} has failed. {name}: {self._failures[name].error}."
