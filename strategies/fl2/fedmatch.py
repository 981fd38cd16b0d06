"""FedMatch's server, reconstructed: it splits the weights in two, and gives each device its nearest peers."""

import numpy as np

from fewfed.strategies.core.exchange import Steps
from fewfed.strategies.core.state import State
from fewfed.strategies.fl2.alternate import Alternate

_PEERS = 2
_REFRESH_ROUNDS = 10
_FIRST_PSI = 0.2  # times sigma


class FedMatch(Alternate):
    """The weights are `sigma + psi`: what devices change is `psi`, and what gold labels change is `sigma`.

    Peers are drawn from the models of one round's devices, which are replaced every ten rounds.
    """

    def _learn_from_pools(self, state: State, trainers: list[str]) -> Steps[State]:
        weights, memory = state.model["weights"], state.memory
        sigma = weights - memory.get("psi", weights * (_FIRST_PSI / (1 + _FIRST_PSI)))
        peers = {name: {"peers": self._peers_of(name, state)} for name in trainers if "helpers" in memory}
        replies = yield from self._pools.ask(state, trainers, {"sigma": sigma}, peers)
        state = self._pools.merged(state, replies)
        trained = {name: reply.arrays for name, reply in replies.items() if "signature" in reply.arrays}
        memory = state.memory | {"psi": state.model["weights"] - sigma}
        memory |= {f"signature.{name}": arrays["signature"] for name, arrays in trained.items()}
        if trained and ("helpers" not in memory or state.round % _REFRESH_ROUNDS == 0):
            memory["helpers"] = np.stack([arrays["weights"] for arrays in trained.values()])
            memory["signatures"] = np.stack([arrays["signature"] for arrays in trained.values()])
            state = state.noting(helpers=list(trained))
        return state.but(memory=memory)

    def _peers_of(self, name: str, state: State) -> np.ndarray:
        """A device that has not trained yet is taken to be like the mean."""
        signatures = state.memory["signatures"]
        distances = np.linalg.norm(
            signatures - state.memory.get(f"signature.{name}", signatures.mean(0)), axis=1
        )
        others = [at for at in distances.argsort(kind="stable") if state.notes["helpers"][at] != name]
        return state.memory["helpers"][others[:_PEERS]]
