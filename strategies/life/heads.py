"""A closed-form head for every level, from sums alone.

A device's one pass gives the features of its own depth and of every shallower one. So a level's head is
fitted to the examples of all devices that are at least as deep, each labelled by the deepest model that its
device has. That is how deeper levels teach. Their rows are pooled with the level's own, so a few taught rows
move a head by little, and the moment head's guard still weighs the result against the gold labels alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import numpy as np

from fewfed.common.errors import RunError
from fewfed.common.protocol.auto import GROUPS, SPLITS, ClassSums, MomentSums
from fewfed.common.protocol.life import LevelMoments, LevelSums, Tally
from fewfed.common.protocol.message import R, Request
from fewfed.common.protocol.model import NONE, Parameters
from fewfed.common.protocol.payload import Arrays
from fewfed.common.stats.moments import pack, unpack
from fewfed.strategies.auto import discriminant, fit, tracks
from fewfed.strategies.auto.basis import fit_basis
from fewfed.strategies.auto.fit import Fit
from fewfed.strategies.auto.guard import findings_of
from fewfed.strategies.core.exchange import Query, Steps, ask_sums
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State, note
from fewfed.strategies.fes.centring import centred
from fewfed.strategies.life.layers import digest
from fewfed.strategies.life.stage import Levelled

_TAUGHT_COMPONENTS = 160  # soft labels from a better model can pick out minor directions
_STORED_PASSES = 2  # whose candidates know no arrivals, so that the guard can do without those
_CENTRINGS = 2
_LEAD = 6  # the first of so many parts of a stream fills the buffers, on which the prompt is centred
_ENOUGH_LABELS, _SCARCE = 100, 0.25  # of one class at a level: in number, and as a share of the next level's
_NEGLIGIBLE = 0.01  # of the labels: classes so rare are not worth a model's upper layers


@dataclass(frozen=True)
class Fitted:
    """One level's heads. Split 0 has not seen the validation fold, and the last has seen every label."""

    linear: np.ndarray  # [S, width + 1, C], of ``[features, 1]``, as if all classes were equally common
    prompt_weight: float
    gold: np.ndarray  # [C] counts
    shares: np.ndarray  # [C], among the examples that it was fitted to
    estimate: dict[str, Any]  # of its accuracy on those, under a summary's names

    def head(self, split: int, shares: np.ndarray) -> Arrays:
        weight, bias = (
            np.ascontiguousarray(self.linear[split, :-1].T),
            self.linear[split, -1] + np.log(shares),
        )
        return {"prompt_weight": np.array([self.prompt_weight]), "head_weight": weight, "head_bias": bias}


@dataclass(frozen=True)
class _Estimates:
    estimates: dict[str, dict[str, Any]] = note({})  # by level, of the head that it serves


class Heads(Stage):
    """It hands on, as `unfitted`, heads that have not seen the validation fold, and the `class_shares`."""

    name, needs_gold = "heads", True

    def __init__(self, levels: Levelled, classes: int, *, prompted: bool, period: int = 0) -> None:
        """Streams run for a `period` of their clock, in which an emulated device's share arrives once."""
        self._levels, self._classes, self._prompted, self._period = levels, classes, prompted, period
        self._depths = [level.depth for level in levels.trained_levels]

    def round(self, state: State) -> Steps[State]:
        state = self._levels.placed(state)
        state, arrivals = yield from self._streamed(state.but(model=self._headless(state.model)))
        fitted: dict[int, Fitted] = {}
        for depth in self._depths:
            state, fitted[depth] = yield from self._fitted(state, depth, arrivals.get(depth, NONE))
            state = state.but(model=self._headed(state.model, {depth: fitted[depth]}, GROUPS))
        if others := stand_ins({depth: own.gold for depth, own in fitted.items()}, prompted=self._prompted):
            state = state.but(model=state.model.but(stand_ins=np.array([*others.items()])))
        shares = fitted[self._depths[-1]].shares
        model, unfitted = (self._headed(state.model, fitted, split, shares) for split in (GROUPS, 0))
        state = yield from self.listening(state.but(model=model))
        estimates = _Estimates({str(depth): fitted[model.serving(depth)].estimate for depth in fitted})
        return state.but(unfitted=unfitted.but(class_shares=shares), round=1).keeping(estimates)

    def listening(self, state: State) -> Steps[State]:
        """Until the next run, a real stream labels its arrivals by this state's heads, and sums them."""
        return (yield from self._tallied(state, 0))[0] if self._period else state

    def levels(self, state: State) -> dict[str, int]:
        return self._levels.levels(state)

    def findings(self, state: State) -> dict[str, Any]:
        return {"levels": state.recall(_Estimates).estimates}

    def estimate(self, device: Workload) -> Work:
        rows, count = device.gold + device.pool, len(self._depths)
        sums = SPLITS * _TAUGHT_COMPONENTS**2 / 2
        asked = device.weights + device.width * _TAUGHT_COMPONENTS
        return Work(rows, rows, 0, count * (device.width**2 + fit.PASSES * sums), count * fit.PASSES * asked)

    def _headless(self, model: Parameters) -> Parameters:
        """A head that an earlier run trained by gradients would add its logits to the new one's."""
        models = {depth: weights.copy() for depth, weights in self._levels.models(model).items()}
        for level in self._levels.trained_levels:
            for name in level.spans.keys() & {"head.weight", "head.bias"}:
                models[level.depth][level.spans[name]] = 0
        return model.but(**self._levels.parameters(models))

    def _headed(
        self, model: Parameters, fitted: dict[int, Fitted], split: int, shares: np.ndarray | None = None
    ) -> Parameters:
        for depth, own in fitted.items():
            head = own.head(split, own.shares if shares is None else shares)
            weights = self._levels.models(model)[depth]
            model = self._levels.with_level(model, depth, Parameters(head, weights=weights))
        return model

    def _streamed(self, state: State) -> Steps[tuple[State, dict[int, np.ndarray]]]:
        """In a first run, only the deepest level's prompt can label arrivals. FeS's centring corrects it."""
        if not self._period:
            return state, {}
        state, backlog = yield from self._tallied(state, -(-self._period // _LEAD))
        deepest, members = self._depths[0], self._levels.members(state, self._depths[0])
        own = self._levels.at(state, deepest)
        for _ in range(_CENTRINGS * self._prompted):
            own = yield from centred(own, members, members)
        state = state.but(clients=own.clients, model=state.model.with_head(own.model.head))
        state, arrivals = yield from self._tallied(state, self._period)
        return state, {depth: backlog.get(depth, 0) + rows for depth, rows in arrivals.items()}

    def _tallied(self, state: State, clock: int) -> Steps[tuple[State, dict[int, np.ndarray]]]:
        """By depth, the sums of the arrivals at every level that gives it."""
        given = {own: self._in_one_pass(state, own) for own in self._depths}
        state, totals = yield from self._each_level(
            state, self._depths, lambda own: Tally(clock=clock, tallied=np.array(given[own]))
        )
        arrivals: dict[int, np.ndarray] = {}
        for own, total in totals.items():
            for depth, rows in zip(given[own], total.rows, strict=False):
                arrivals[depth] = arrivals.get(depth, 0) + rows
        return state, arrivals

    def _fitted(self, state: State, depth: int, arrivals: np.ndarray) -> Steps[tuple[State, Fitted]]:
        """One track of the moment head. Only the deepest level's prompt says anything."""
        state, total = yield from self._summed(state, depth, LevelMoments)
        classes, taught = self._classes, depth != self._depths[0]
        if not total.count:
            raise RunError(f"No device of level {depth} sent sums for its head. Bring one back, and resume.")
        # As for a prompt, features keep their lengths. A head is then linear, and can take in other sums.
        fewest = _TAUGHT_COMPONENTS * taught
        spanned = spanning(total, arrivals) if arrivals.any() else total
        centre, projection, _ = fit_basis(spanned, classes, prompted=True, named=False, fewest=fewest)
        prior_centre = total.z / total.count if self._prompted and not taught else NONE
        own = Fit(exchanges=1, centre=centre, projection=projection, prior_centre=prior_centre)
        while not fit.finished(own):
            asked = tracks.request([own], classes)
            state, sums = yield from self._summed(state, depth, LevelSums, **dict(asked))
            if arrivals.any() and own.passes >= _STORED_PASSES and sums.count:
                sums = with_arrivals(sums, arrivals, own)
            [own] = tracks.refitted([own], asked, sums)
        return state, self._unprojected(own)

    def _unprojected(self, own: Fit) -> Fitted:
        """With no prompt, the weight is that of the head that gradients train, which starts at zero."""
        classes, even = self._classes, np.full(self._classes, 1 / self._classes)
        gold = own.gold[-1, :, -1] if own.gold.size else np.zeros(classes)
        if not own.candidates.size:
            return Fitted(np.zeros((SPLITS, len(own.centre) + 1, classes)), 1.0, gold, even, {})
        linear, prompt_weight = fit.taught(own)
        matrix = own.projection @ linear[:, :-1]
        known = own.log_shares > fit.NEVER / 2
        bias = linear[:, -1] - own.log_shares * known - own.centre @ matrix
        shares = np.where(known[-1], np.exp(own.log_shares[-1]), even)  # a prompt may yet know such a class
        linear = np.concatenate([matrix, bias[:, None]], axis=1)
        weight = prompt_weight if self._prompted else 1.0
        return Fitted(linear, weight, gold, shares / shares.sum(), _estimate(own, gold))

    def _summed(
        self, state: State, depth: int, kind: type[Request[R]], **fields: Any
    ) -> Steps[tuple[State, R]]:
        """Over every level that is at least so deep."""

        def request(own: int) -> Request[R]:
            depths = self._in_one_pass(state, own)
            shallower = NONE if depth in depths else self._levels.models(state.model)[depth]
            return kind.model_validate(fields | {"depth": depth, "depths": depths, "shallower": shallower})

        state, totals = yield from self._each_level(
            state, self._depths[: self._depths.index(depth) + 1], request
        )
        return state, cast(R, kind.reply.added(totals.values()))

    def _each_level(
        self, state: State, depths: Sequence[int], request: Callable[[int], Request[R]]
    ) -> Steps[tuple[State, dict[int, R]]]:
        """Each level has its own model and pods, so it is summed apart."""
        levels = self._levels
        queries = [
            Query.of(levels.at(state, own), request(own), levels.everyone(state, own)) for own in depths
        ]
        totals = dict(zip(depths, (yield from ask_sums(queries)), strict=True))
        for total in totals.values():
            state = state.accepting(total.senders)
        return state, {own: total.sums for own, total in totals.items()}

    def _in_one_pass(self, state: State, own: int) -> list[int]:
        """A shallower model is the bottom of a deeper one only while neither has been tuned."""
        models = self._levels.models(state.model)
        nested = [at.depth for at in self._levels.trained_levels if digest(models[at.depth]) == at.pretrained]
        return [depth for depth in nested if depth <= own] if own in nested else [own]


def _estimate(own: Fit, gold: np.ndarray) -> dict[str, Any]:
    if (estimate := fit.estimate(own)) is None:
        return {}
    return findings_of(estimate) | {"class_shares": (gold / gold.sum()).tolist()}


def stand_ins(gold: dict[int, np.ndarray], *, prompted: bool = False) -> dict[int, int]:
    """Which levels should serve a shallower one's model. `gold` counts labels by class, deepest first.

    A few devices may hardly have some class, and without a prompt nothing else can tell their model of it.
    The level below has their labels and many more, and they can run its model too. With a prompt, the deepest
    level needs no label of a class, and one that it teaches needs only one.
    """
    found: dict[int, int] = {}
    for lower, upper in pairwise(reversed([*gold][prompted:])):
        scarce = gold[upper] < np.minimum(1 if prompted else _ENOUGH_LABELS, _SCARCE * gold[lower])
        if gold[lower][scarce].sum() > _NEGLIGIBLE * gold[lower].sum():
            found[upper] = found.get(lower, lower)
    return found


def spanning(stored: MomentSums, arrivals: np.ndarray) -> MomentSums:
    """With the spread of the `arrivals`' class means, which a few stored examples do not span."""
    weights = arrivals[:, -1:] * stored.count / arrivals[:, -1].sum()
    means = discriminant.class_means(arrivals)[:, :-1] - stored.sum / stored.count
    return stored.but(scatter=stored.scatter + pack(means.T @ (weights * means)))


def with_arrivals(stored: ClassSums, arrivals: np.ndarray, basis: Fit) -> ClassSums:
    """The `arrivals` [C, width + 1] move the class means. Within a class they vary as stored examples do."""
    counts, width, soft = arrivals[:, -1:], basis.projection.shape[1], stored.soft[0, -1]
    rows = discriminant.class_means(soft) * counts  # which gives them a prompt's logits too
    rows[:, :width], rows[:, -1:] = (arrivals[:, :-1] - counts * basis.centre) @ basis.projection, counts

    def between(sums: np.ndarray) -> np.ndarray:
        return sums[:, :width].T @ discriminant.class_means(sums)[:, :width]

    count = stored.count + counts.sum()
    within = (unpack(stored.scatter) - between(soft)) * count / stored.count
    return stored.but(count=count, soft=stored.soft + rows, scatter=pack(within + between(soft + rows)))
