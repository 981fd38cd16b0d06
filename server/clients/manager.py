"""The devices of a run, by name: who has joined, whose replies count, and whether the run can go on."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib.metadata import version
from typing import Any

from fewfed.common.errors import RunError, listed
from fewfed.common.models.coverage import MOST_UNREADABLE, refusal
from fewfed.common.models.ref import ModelRef
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.protocol.description import Description
from fewfed.common.protocol.message import Layout, RunEnvelope, Scope, envelope_of
from fewfed.common.protocol.payload import PROTOCOL, SERVER, Payload
from fewfed.common.protocol.serving import Describe
from fewfed.common.recipe.schema import Round
from fewfed.server.clients.aggregator import each_of, total_of
from fewfed.server.clients.checks import UNREADABLE, WRONG_SHAPE, faults
from fewfed.server.clients.transport import OWN_NODE, UNNEEDED, Transport
from fewfed.server.run.costs import Ledger
from fewfed.server.run.job import Joining
from fewfed.strategies.core.exchange import Each, Exchange, Query, Total

Replies = dict[str, Payload]
Descriptions = dict[str, Description]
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
    ) -> None:
        self._config, self._width_of = setup, width_of
        self._transport, self._rules, self._joining, self._say = transport, rules, joining, say
        self._setup = setup.model_dump(exclude_none=True)
        self._nodes: dict[str, int] = {}
        self._members: dict[str, Description] = {}
        self._met: set[int] = set()  # a restarted device's old node lingers for a minute
        self._mute: set[int] = set()  # that have failed to describe themselves
        self._failures: dict[str, Payload] = {}  # of those whose last exchange failed
        self._short_rounds = 0

    def gather(self, ledger: Ledger) -> Descriptions:
        """Wait a bounded time for the devices, and name those that are missing or do not fit."""
        joining, give_up = self._joining, time.monotonic() + self._joining.wait_s
        while len(self._transport.nodes() - {OWN_NODE}) < joining.awaited and time.monotonic() < give_up:
            time.sleep(_POLL_S)
        replies, reasons = self._greeted(ledger, [], _FIRST_GREETING_S)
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

    def exchange(
        self, exchange: Exchange, turn: list[Any], keep: Callable[[str], Iterable[str]], ledger: Ledger
    ) -> Sequence[Total | Each]:
        """`turn` seeds the devices; `keep` gives the snapshots that a device must not delete."""
        requests = {}
        usual = RunEnvelope(setup=self._setup, turn=turn, keep=[], deadline_s=self._rules.deadline_s)
        for name, query in exchange.asked.items():
            envelope = usual.but(ref=query.ref, snapshot=query.snapshots[name], keep=sorted(set(keep(name))))
            requests[name] = query.request_for(name).payload(query.model, envelope)
        replies = self._quorate(exchange, self._insisting(exchange, requests, ledger), ledger)
        for name, reply in replies.items():
            ledger.accept(name, envelope_of(reply))
        answer = total_of if exchange.summed else each_of
        return [answer(own.request.reply, self._layout(own), _to(own, replies)) for own in exchange.queries]

    def _layout(self, query: Query) -> Layout:
        """It follows from the run and the request, never from other replies."""
        scope = Scope(self._config, self._width_of(query.ref), query.model)
        return query.request.reply.layout(query.request.sizes(scope))

    def _insisting(self, exchange: Exchange, requests: dict[str, Payload], ledger: Ledger) -> Replies:
        """If real devices are all away, they are asked again for as long as the run first waited for them."""
        replies, give_up = self._ask(exchange, requests, ledger), time.monotonic() + self._joining.wait_s
        if self._lifeless(requests):  # one malformed reply is no reason to end, even from the only device
            malformed = {name for name, own in self._failures.items() if own.error in _MALFORMED}
            again = {name: requests[name] for name in sorted(malformed & requests.keys())}
            replies |= self._ask(exchange, again, ledger)
        while lifeless := self._lifeless(requests):
            away = {name: requests[name] for name in requests if self._failures.get(name, Payload()).absent}
            if not (self._joining.real and away and time.monotonic() < give_up):
                raise RunError(lifeless)
            time.sleep(_RETRY_S)
            self._greeted(ledger, [], _LATER_GREETING_S, newcomers=False)
            replies |= self._ask(exchange, away, ledger)
        return replies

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
        return said.misfit and f"{name} does not fit this run: {said.misfit}."

    def _ask(self, exchange: Exchange, requests: dict[str, Payload], ledger: Ledger) -> Replies:
        online, queries = self._transport.nodes(), exchange.asked
        asked = {self._nodes[name]: name for name in requests if self._nodes.get(name) in online}
        spare = [node for node, name in asked.items() if name != SERVER and exchange.enough]
        by_node = {node: requests[name] for node, name in asked.items()}
        answers = self._transport.send(by_node, self._rules.deadline_s, spare, exchange.enough or 0)
        replies = {name: Payload.failure("it is offline", absent=True) for name in requests}
        for node, name in asked.items():
            request, reply = queries[name].request, answers[node]
            ledger.note(name, self._members[name], request.phase or request.verb, requests[name], reply)
            replies[name] = reply
        ledger.close_exchange()
        found: dict[str, str] = {}
        for query in exchange.queries:
            found |= faults(query, self._layout(query), _to(query, replies))
        for name, reply in replies.items():
            self._failures.pop(name, None)
            if name in found:
                ledger.exclude(name, found[name])
                if found[name] != UNNEEDED:
                    self._failures[name] = Payload.failure(found[name], absent=reply.absent)
            ledger.place(name, queries[name].ref)
        return {name: reply for name, reply in replies.items() if name not in found}

    def _quorate(self, exchange: Exchange, replies: Replies, ledger: Ledger) -> Replies:
        quorum = self._rules.quorum
        wanted = min(exchange.enough or 0, len(exchange.asked.keys() - {SERVER}))
        if not (quorum and wanted):
            return replies
        needed = min(wanted, quorum if isinstance(quorum, int) else math.ceil(quorum * wanted))
        came = len(replies.keys() - {SERVER})
        self._short_rounds = self._short_rounds + 1 if came < needed else 0
        if self._short_rounds >= _SHORT_ROUNDS:
            raise RunError(
                f"{_SHORT_ROUNDS} rounds in a row lacked the quorum of {needed} devices. Bring more online."
            )
        for name in replies if came < needed else ():
            ledger.exclude(name, f"only {came} of a quorum of {needed} answered")
        return replies if came >= needed else {}

    def _lifeless(self, asked: Collection[str]) -> str | None:
        """Why the run cannot go on."""
        devices, failed = set(self._nodes) - {SERVER}, self._failures.keys()
        labelled = {name for name, said in self._members.items() if said.gold}
        if devices and devices <= failed:
            who, name = "device", min(devices & set(asked) or devices)
        elif labelled and {*labelled, *asked} <= failed:
            who, name = "holder of gold labels", min(labelled)
        else:
            return None
        return f"Every {who} has failed. {name}: {self._failures[name].error}."


def _to(query: Query, replies: Replies) -> Replies:
    return {name: replies[name] for name in query.snapshots if name in replies}
