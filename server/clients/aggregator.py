"""The one place where the server adds devices' replies, or hands them on one by one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Generic

import numpy as np

from fewfed.common.protocol.checks import (
    UNREADABLE,
    WRONG_SHAPE,
    envelope_fault,
    norm,
    own_fault,
    rows_of,
    within_bounds,
)
from fewfed.common.protocol.fedavg import Training
from fewfed.common.protocol.fixed_point import FixedPoint, intact
from fewfed.common.protocol.masks import SEED_BYTES, SEEDS, WORDS, Masking, Reveal, add_mask
from fewfed.common.protocol.message import Envelope, Layout, R, Request, envelope_of
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import Payload
from fewfed.server.clients.checks import Magnitudes, outliers
from fewfed.server.clients.pods import Pod, maskings_of, members
from fewfed.server.clients.transport import UNNEEDED, LazyDict
from fewfed.strategies.core.exchange import Each, Total

Replies = dict[str, Payload]
Ask = Callable[[Replies], Replies]  # from requests, by name
OFFLINE = Payload.failure("it is offline", absent=True)


class Aggregation(Generic[R]):
    """The replies to one request. Send those that are `due`, give them to `settle`, and then read the result.

    Members of `pods` mask theirs, and any other device replies in clear. Both become the same integers.
    """

    def __init__(
        self,
        request: Request[R],
        model: Parameters,
        layout: Layout,
        names: Collection[str],
        pods: Sequence[Pod] = (),
        run: str = "",
        *,
        summed: bool = True,
    ) -> None:
        """A pod is asked whole if any of `names` is in it."""
        self._request, self._model, self._layout, self._run = request, model, layout, run
        self.pods = [pod for pod in pods if not pod.keys().isdisjoint(names)]
        self.clear = set(names) - members(self.pods)
        self.names = self.clear | members(self.pods)
        self._fixed, self._summed = FixedPoint(request.reply, layout, len(self.names)), summed
        self._weights_length = norm(request.start(model)) if isinstance(request, Training) else 0
        self._present: list[Pod] = []  # those that could be asked
        self._maskings: dict[str, Masking] = {}
        self._replies: Replies = {}
        self._seeds: dict[str, dict[str, bytes]] = {}  # that each device has revealed, by its neighbour's key
        self._masked_sum = np.zeros(self._fixed.words, np.uint64)
        self.faults: Replies = {}  # why each device at fault does not count
        self.opened = False  # whether the total was split into the pods'
        self.move: float | None = None  # of the masked updates' mean

    def due(self, hindered: Mapping[str, Payload], again: Collection[str] = ()) -> dict[str, Masking | None]:
        """Who is to be asked, and how it masks. `hindered` has the failure of each that cannot be asked."""
        present = [pod for pod in self.pods if hindered.keys().isdisjoint(pod)]
        if present != self._present:  # other neighbours need other masks, and so another nonce
            self._present, self._maskings = present, maskings_of(self._run, present, len(self.names))
            self._replies = {name: self._replies[name] for name in self.clear & self._replies.keys()}
            self._seeds = {name: {} for name in self._maskings}
        self._replies = {name: reply for name, reply in self._replies.items() if name not in again}
        self._replies = {name: hindered[name] for name in self.names & hindered.keys()} | self._replies
        wanted = (self.clear | self._maskings.keys()) - self._replies.keys()
        return {name: self._maskings.get(name) for name in sorted(wanted)}

    def settle(self, replies: Replies, ask: Ask, last_move: float | None = None) -> None:
        """Find who counts. Only a dropout or a suspect total makes it `ask` for seeds."""
        self._replies |= {name: replies[name] for name in self.names & replies.keys()}
        self.faults = {
            name: Payload.failure(fault, absent=reply.absent)
            for name, reply in self._replies.items()
            if (fault := self._fault(name, reply))
        }
        sound = self.clear - self.faults.keys()
        clear = {name: self._magnitudes(self._clear(name), [name]) for name in sound}
        absurd = outliers(clear, self._weights_length)
        self.faults |= {name: Payload.failure(why) for name, why in absurd.items()}
        self._masked_sum = self._added(pods := self._repaired(ask, opening=False))
        if not pods:
            return
        found = self._examined(self._masked_sum, pods)
        self.move = found.move if found and found.move else None
        if not found or (len(pods) > 1 and found.suspect(self._weights_length, last_move)):
            self.opened, self.move = len(pods) > 1, None
            self._compare(self._repaired(ask, opening=True))
            self._masked_sum = self._added(self._whole())

    @property
    def failures(self) -> Replies:
        """Of those at fault, and of their pod-mates."""
        failures: Replies = {}
        for pod in self.pods:
            if blamed := sorted(pod.keys() & self.faults.keys()):
                unneeded = all(self.faults[name].error == UNNEEDED for name in blamed)
                reason = UNNEEDED if unneeded else f"its pod is incomplete without {blamed[0]}"
                failures |= dict.fromkeys(pod, Payload.failure(reason))
        return failures | self.faults

    @property
    def senders(self) -> dict[str, Envelope]:
        return {name: envelope_of(self._replies[name]) for name in sorted(self.names - self.failures.keys())}

    def total(self) -> Total[R]:
        words = self._masked_sum.copy()
        for name in self.clear - self.faults.keys():
            words += self._fixed.encoded(self._replies[name].arrays)
        return Total(self.senders, self._decoded(words))

    def each(self) -> Each[R]:
        return Each(self.senders, LazyDict(self._clear, {name: name for name in self.senders}))

    def _fault(self, name: str, reply: Payload) -> str | None:
        if name in self.clear:
            fixed = self._fixed if self._summed else None
            return own_fault(self._request, self._model, self._layout, reply, fixed)
        shaped = _holds(reply, WORDS, np.uint64, self._fixed.words)
        return envelope_fault(reply, self._fixed.words) or (None if shaped else WRONG_SHAPE)

    def _whole(self) -> list[Pod]:
        return [pod for pod in self._present if self.faults.keys().isdisjoint(pod)]

    def _repaired(self, ask: Ask, *, opening: bool) -> list[Pod]:
        """The pods that count, once they have revealed their seeds with the rest; if `opening`, with all."""
        while True:
            pods, requests = self._whole(), {}
            staying = set() if opening else {key for pod in pods for key in pod.values()}
            for name in sorted(members(pods)):
                masking, known = self._maskings[name], self._seeds[name]
                if keys := [key for key in masking.neighbours if key not in staying and key not in known]:
                    requests[name] = Reveal(nonce=masking.nonce, neighbours=keys)
            if not requests:
                return pods
            for name, reply in ask({name: each.payload() for name, each in requests.items()}).items():
                keys = requests[name].neighbours
                if _holds(reply, SEEDS, np.uint8, len(keys), SEED_BYTES):
                    self._seeds[name] |= zip(keys, map(bytes, reply.arrays[SEEDS]), strict=True)
                else:
                    self.faults[name] = Payload.failure(reply.error or UNREADABLE, absent=reply.absent)

    def _added(self, pods: Sequence[Pod]) -> np.ndarray:
        """Less their masks with devices outside these pods. The rest cancel."""
        words, keys = np.zeros(self._fixed.words, np.uint64), {key for pod in pods for key in pod.values()}
        for name, own in (member for pod in pods for member in pod.items()):
            words += self._replies[name].arrays[WORDS]
            for other in set(self._maskings[name].neighbours) - keys:
                add_mask(words, self._seeds[name][other], other, own)
        return words

    def _examined(self, words: np.ndarray, pods: Sequence[Pod]) -> Magnitudes | None:
        """None if these pods cannot have given that total."""
        names, reply = members(pods), self._decoded(words)
        found = self._magnitudes(reply, names)
        return found if intact(words) and within_bounds(reply, found.rows, len(names)) else None

    def _compare(self, pods: Sequence[Pod]) -> None:
        found = {min(pod): self._examined(self._added([pod]), [pod]) for pod in pods}
        absurd = outliers({first: each for first, each in found.items() if each}, self._weights_length)
        for pod in pods:
            if fault := absurd.get(min(pod)) if found[min(pod)] else "its total failed the checks":
                self.faults |= dict.fromkeys(pod, Payload.failure(f"its pod was left out, since {fault}"))

    def _magnitudes(self, reply: R, names: Collection[str]) -> Magnitudes:
        return Magnitudes.of(reply, sum(rows_of(envelope_of(self._replies[name])) for name in names))

    def _clear(self, name: str) -> R:
        return self._request.reply.from_arrays(self._replies[name].arrays, self._layout)  # type: ignore[return-value]

    def _decoded(self, words: np.ndarray) -> R:
        return self._request.reply.from_arrays(self._fixed.decoded(words), self._layout)  # type: ignore[return-value]


def _holds(reply: Payload, name: str, dtype: type, *shape: int) -> bool:
    if list(reply.arrays) != [name]:
        return False
    array = reply.arrays[name]
    return (array.dtype, array.shape) == (dtype, shape)
