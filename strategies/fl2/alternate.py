"""Alternate training, as in SemiFL and (FL)², and FedMatch's form of it, which is reconstructed."""

from dataclasses import dataclass, replace

import numpy as np

from fewfed.common.protocol.fl2 import TrainWithPeers
from fewfed.common.recipe.schema import Merge
from fewfed.strategies.core.averaging import GOLD_DEVICES, Averaging
from fewfed.strategies.core.exchange import Query, Steps, ask_each
from fewfed.strategies.core.merge import Merged
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State, array, arrays, note
from fewfed.strategies.fes.centring import centred

_PASSING = 0.5  # of a pool, that is expected to pass a threshold
_PEERS = 2
_REFRESH_ROUNDS = 10
_FIRST_PSI = 0.2  # times sigma


class Alternate(Stage):
    """The round of SemiFL and (FL)². The gold labels are usually the server's, but may be anywhere."""

    name = "alternate"

    def __init__(self, most_rounds: int, pools: Averaging, gold_epochs: int, *, centre: bool = False) -> None:
        self.most_rounds, self._pools, self._centre = most_rounds, pools, centre
        self._gold = Averaging(GOLD_DEVICES, gold_epochs, pools.seed, Merge(), "gold", rounds=pools.rounds)

    def round(self, state: State) -> Steps[State]:
        trainers, labelled_clients = (each.trainers(state, self.name) for each in (self._pools, self._gold))
        if self._centre:
            state = yield from centred(state, trainers, labelled_clients)
        state = yield from self._learn_from_pools(state, trainers)
        corrected = yield from self._gold.train(state, labelled_clients)
        if self._centre and state.round + 1 == self.most_rounds:  # the head should fit the final weights
            corrected = yield from centred(corrected, trainers, labelled_clients)
        return corrected.but(round=state.round + 1).reporting(loss=state.figures.loss)

    def estimate(self, device: Workload) -> Work:
        turns, gold = device.turns(self.most_rounds, self._pools.devices), device.gold
        trained = turns * device.kept * _PASSING * self._pools.epochs * device.passes
        trained += self.most_rounds * gold * self._gold.epochs
        sent = (turns + self.most_rounds * bool(gold)) * device.weights
        return Work(gold + device.pool, turns * device.kept, trained, sent, sent)

    def _learn_from_pools(self, state: State, trainers: list[str]) -> Steps[State]:
        return (yield from self._pools.train(state, trainers))


@dataclass(frozen=True)
class _Peers:
    psi: np.ndarray = array()
    latest: dict[str, np.ndarray] = arrays("signature.*")  # by device
    names: list[str] = note([], "helpers")  # of those whose models serve as peers
    weights: np.ndarray = array("helpers")
    signatures: np.ndarray = array()

    def nearest(self, name: str) -> np.ndarray:
        """A device that has not trained yet is taken to be like the mean."""
        distances = np.linalg.norm(self.signatures - self.latest.get(name, self.signatures.mean(0)), axis=1)
        others = [at for at in distances.argsort(kind="stable") if self.names[at] != name]
        return self.weights[others[:_PEERS]]


class FedMatch(Alternate):
    """The weights are `sigma + psi`: what devices change is `psi`, and what gold labels change is `sigma`.

    Peers are drawn from the models of one round's devices, which are replaced every ten rounds.
    """

    def _learn_from_pools(self, state: State, trainers: list[str]) -> Steps[State]:
        weights, peers = state.model.weights, state.recall(_Peers)
        sigma = weights - (peers.psi if peers.psi.size else weights * (_FIRST_PSI / (1 + _FIRST_PSI)))
        request = self._pools.request(TrainWithPeers, state, sigma=sigma)
        personal = {name: request.but(peers=peers.nearest(name)) for name in trainers if peers.names}
        query = Query.of(state, request, trainers, personal)
        [each] = yield from ask_each([query], self._pools.devices)
        state = self._pools.stepped(state, Merged.of_each(query, each, self._pools.merge))
        trained = {name: reply for name, reply in each.replies.items() if reply.count}
        signatures = {name: reply.signature for name, reply in trained.items()}
        if trained and (not peers.names or state.round % _REFRESH_ROUNDS == 0):
            models = np.stack([reply.trained(request, query.model).weights for reply in trained.values()])
            stacked = np.stack([*signatures.values()])
            peers = replace(peers, names=list(trained), weights=models, signatures=stacked)
        return state.keeping(peers, psi=state.model.weights - sigma, latest=peers.latest | signatures)
