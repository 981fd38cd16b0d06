"""What a device lets out of its serving statistics, whatever a server asks.

- A row is in at most one reply, ever. So no retry, repair or change of pod gives two totals to subtract.
- A reply covers only days that are over, under one model, with at least `FEWEST_ROWS` rows.
- A device with fewer refuses, and never sends zeros. Its pod's masks then do not cancel, so every total that
  can be read has rows of each member.
"""

import secrets
from pathlib import Path

from fewfed.client.masking import Admitted, Masker
from fewfed.client.statistics.tally import Entry, Tally
from fewfed.client.storage.served import Served
from fewfed.common.errors import RefusalError
from fewfed.common.protocol.consent import Consent
from fewfed.common.protocol.message import Envelope
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.statistics import FEWEST_ROWS, AskReady, Readiness, ServingSums, SumServed
from fewfed.common.stats.serving import SOURCES, Source, Sums

_WEEK = 7


class Releaser:
    def __init__(self, folder: Path, consent: Consent, masker: Masker, tally: Tally) -> None:
        self._served, self._consent, self._masker, self._tally = Served(folder), consent, masker, tally

    def readiness(self, request: AskReady) -> Payload:
        tickets = {}
        if self._consent.statistics and request.served == self._served.id:
            with self._tally.noting(request.served) as notes:
                notes.fleet, notes.fleet_day = request.fleet, self._tally.today - 2
                for source in SOURCES:
                    if self._due(request.served, self._closed(request.served, source)):
                        tickets[source] = notes.tickets.setdefault(source, secrets.token_hex(8))
        return Payload(Readiness(tickets=tickets).model_dump())

    def release(self, request: SumServed, admitted: Admitted | None) -> Payload:
        """They are spent on disk before the reply exists, so a crash can lose them, never repeat them."""
        if not (self._consent.statistics and request.served == self._served.id):
            raise RefusalError("it keeps no statistics of that model")
        with self._tally.noting(request.served) as notes:
            closed = self._closed(request.served, request.source)
            due = self._due(request.served, closed)
            if notes.tickets.pop(request.source, None) not in request.tickets or not due:
                raise RefusalError("it has no such statistics ready")
            self._tally.mark_sent(closed)
            if admitted:
                if notes.masked_under:  # its ticket is spent, so its masks cannot come again
                    self._masker.forget(*notes.masked_under)
                notes.masked_under = admitted.masking.run, admitted.masking.nonce
        total = Sums.total(entry.sums for entry in due)
        reply = ServingSums(vector=total.vector, envelope=Envelope(gold=0, pool=0))
        if not admitted:
            return reply.payload()
        return self._masker.masked(admitted, request, Parameters(), request.fixed_layout, reply)

    def _due(self, model: str, closed: list[Entry]) -> list[Entry]:
        """A long backlog is cut to a week, or to enough rows, since it would swamp its pod-mates' day."""
        if self._consent.epsilon:  # under a budget nothing leaves without noise
            return []
        days = sorted({entry.day for entry in closed})
        for first in reversed(days[: 1 - _WEEK] or days[:1]):
            if _rows(due := [entry for entry in closed if entry.day >= first]) >= FEWEST_ROWS:
                return [] if due[0].source == "fed" and self._classified_too(model, due) else due
        return []

    def _classified_too(self, model: str, fed: list[Entry]) -> bool:
        """An app may feed the rows that it has classified, and the two totals would differ by the rest."""
        classified = (entry for entry in self._tally.entries(model) if entry.source == "classified")
        return _rows([entry for entry in classified if entry.day >= fed[0].day - _WEEK]) >= FEWEST_ROWS

    def _closed(self, model: str, source: Source) -> list[Entry]:
        own = (entry for entry in self._tally.entries(model) if entry.source == source and not entry.sent)
        return [entry for entry in own if entry.day != self._tally.today]


def _rows(entries: list[Entry]) -> float:
    return sum(entry.sums.rows for entry in entries)
