"""A stage says what a round is, and what it would cost."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Recipe
from fewfed.strategies.core.exchange import Steps
from fewfed.strategies.core.state import State

_PASSES = {"sharpness": 2, "mixup": 2, "fedmatch": 2, "fedcon": 3, "maml": 3}  # of a loss, where plain has 1


@dataclass(frozen=True)
class Workload:
    """One device in a run that has yet to start."""

    recipe: Recipe
    gold: int
    pool: int
    kept: int  # of the pool, by the filter
    devices: int  # in the whole run
    weights: int  # of the model, that train
    width: int  # of its features

    @property
    def passes(self) -> int:
        """Over each example in a step of training."""
        return _PASSES.get(self.recipe.update.loss, 1)

    def turns(self, rounds: int, sampled: int) -> float:
        """In which it takes part, if each round samples so many devices."""
        return rounds * min(1, sampled / self.devices)


@dataclass(frozen=True)
class Work:
    """Of one device, in examples and in numbers sent."""

    read: float = 0  # through the frozen layers, once
    scored: float = 0
    trained: float = 0
    up: float = 0
    down: float = 0


class Stage(ABC):
    name: str
    most_rounds: int = 1
    needs_gold: bool = False  # it is skipped where nobody has a gold label

    @abstractmethod
    def round(self, state: State) -> Steps[State]:
        """Ask the clients, and return the next state. Keep nothing on `self`."""

    @abstractmethod
    def estimate(self, device: Workload) -> Work:
        """For `--dry-run`, if it uses all its rounds."""

    def levels(self, state: State) -> dict[str, int]:
        """Each client's, if it sums levels apart. A pod lies within one."""
        return {}

    def begin(self, state: State) -> State:
        """The state to start from, given the one that the stage before left."""
        return state

    def best(self, state: State) -> State:
        """The state to keep if the run must end now."""
        return state

    def gold_only(self, state: State) -> Arrays | None:
        """From the finished stage, its model that has learnt from gold labels alone, if it has one."""
        return None

    def findings(self, state: State) -> dict[str, Any]:
        """What the stage adds to the run's summary."""
        return {}

    def rounds_expected(self, state: State) -> int:
        """The total to show beside its progress."""
        return state.round if self.finished(state) else self.most_rounds

    def finished(self, state: State) -> bool:
        return state.done or state.round >= self.most_rounds or (self.needs_gold and not state.having("gold"))
