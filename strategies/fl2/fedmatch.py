"""FedMatch's server, reconstructed: it splits the weights in two, and gives each device its nearest peers."""

from dataclasses import dataclass, replace

import numpy as np

from fewfed.common.protocol.fl2 import TrainWithPeers
from fewfed.strategies.core.exchange import Query, Steps, ask_each
from fewfed.strategies.core.merge import Merged
from fewfed.strategies.core.state import State, array, arrays, note
from fewfed.strategies.fl2.alternate import Alternate

_PEERS = 2
_REFRESH_ROUNDS = 10
_FIRST_PSI = 0.2  # times sigma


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
