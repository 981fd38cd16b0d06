"""From a recipe to its stages. `common/rules.py` names the function that builds each."""

from collections.abc import Sequence
from dataclasses import replace

from fewfed.common.protocol.config import period_of
from fewfed.common.protocol.fedavg import Train
from fewfed.common.protocol.fl2 import TrainWithPeers
from fewfed.common.protocol.life import Distil
from fewfed.common.protocol.ode import StreamReport, StreamTrain
from fewfed.common.recipe.schema import CLOSED_FORM, Merge, Recipe
from fewfed.common.rules import rule
from fewfed.strategies.auto.moments import Moments
from fewfed.strategies.auto.names import Member
from fewfed.strategies.auto.teaching import Teaching
from fewfed.strategies.core.averaging import GOLD_DEVICES, Averaging
from fewfed.strategies.core.stage import Stage
from fewfed.strategies.core.validation import EarlyStopping
from fewfed.strategies.fedavg import Gold, WarmUp
from fewfed.strategies.fes.centring import Closing, Opening
from fewfed.strategies.fes.deepening import Deepening
from fewfed.strategies.fes.pacing import Pace, PaceSearch, Pseudo, Search
from fewfed.strategies.fes.server_adam import ServerAdam
from fewfed.strategies.fl2.alternate import Alternate, FedMatch
from fewfed.strategies.life.guard import Guarded
from fewfed.strategies.life.heads import Heads
from fewfed.strategies.life.layers import Level
from fewfed.strategies.life.life import Life
from fewfed.strategies.life.stage import Inclusive, Levelled
from fewfed.strategies.life.streamed import Streamed, Summed
from fewfed.strategies.ode.streaming import Streaming
from fewfed.strategies.personal import Personalising
from fewfed.strategies.private import Private
from fewfed.strategies.scaling import Scaling

_PSEUDO_DEVICES = 5
_LEVEL_DEVICES = 6
_LEADS_IN_A_PERIOD = 20
_ROUNDS_WORTH_A_SEARCH = 60  # ten times what the quick search adds


def stages_of(
    recipe: Recipe,
    levels: Sequence[Level] = (),
    members: Sequence[Member] = (),
    deepening: Deepening | None = None,
) -> list[Stage]:
    """Numbers are scaled first. An opening corrects a prompt, and a closing ends what centring began."""
    task = recipe.task
    if recipe.privacy.epsilon:
        return [Private(len(task.classes), members[0] if members else Member(), recipe.privacy)]
    wanted = {"opening": task.prompted, "closing": recipe.label.centred, "heads": _has_heads(recipe)}
    names = [name for name in recipe.stages if wanted.get(name, True)]
    given = {
        "gold": lambda: gold(recipe, deepening),
        "heads": lambda: _heads(recipe, levels),
        "levels": lambda: _levels(recipe, levels),
        "moments": lambda: moments(recipe, members),
        "opening": lambda: opening(recipe, deepening),
    }
    stages = [given[name]() if name in given else rule("stage", name)(recipe) for name in names]
    stages += [Personalising()] * recipe.personal.on_devices
    scaling = Scaling(logs=recipe.model in CLOSED_FORM)
    return [scaling, *stages] if task.kind == "numbers" and task.scale != "none" else stages


def clear_verbs(recipe: Recipe) -> list[str]:
    """The requests to which its stages need each device's own reply."""
    led = "levels" in recipe.stages and recipe.levels.rule == "life" and recipe.levels.share
    needed = {
        Train.verb: recipe.merge.rule != "mean" and bool(recipe.rounds) and not recipe.stream.capacity,
        TrainWithPeers.verb: recipe.update.loss == "fedmatch",
        StreamReport.verb: recipe.stream.capacity,
        StreamTrain.verb: recipe.stream.capacity,
        Distil.verb: led and recipe.rounds,
    }
    return [verb for verb, wanted in needed.items() if wanted and not _streams_by_sums(recipe)]


def opening(recipe: Recipe, deepening: Deepening | None = None) -> Stage:
    return Opening(recipe.seed, deepening)


def closing(recipe: Recipe) -> Stage:
    return Closing(recipe.seed, recipe.round.devices or _PSEUDO_DEVICES)


def gold(recipe: Recipe, deepening: Deepening | None = None) -> Stage:
    devices = recipe.round.devices or GOLD_DEVICES
    averaging = replace(_averaging(recipe, devices, recipe.update.gold_epochs), examples="gold")
    if deepening and recipe.update.optimiser == "adamw":
        averaging = ServerAdam(**vars(averaging), rates=deepening.rates, clip=recipe.update.clip)
    if recipe.stages[-1] != "gold":
        rounds = recipe.round.gold_rounds
        plain = replace(averaging, merge=Merge(), posterior_from=None, rounds=rounds)
        return WarmUp(rounds, replace(plain, hold_out=_holds_out(recipe)))
    whole = Gold(recipe.rounds, averaging)
    if not _stops_early(recipe):
        return whole
    inner = Gold(recipe.rounds - 1, replace(averaging, hold_out=True))
    return EarlyStopping(inner, whole, recipe.stop.patience)


def pseudo(recipe: Recipe) -> Stage:
    averaging, label = _with_pseudo_labels(recipe), recipe.label
    whole = Pseudo(recipe.rounds, averaging, label)
    if not _holds_out(recipe):
        return whole
    inner: Stage = Pseudo(recipe.rounds - 1, replace(averaging, hold_out=True), label)
    if search := _search(recipe):
        inner = PaceSearch(inner, search)
    return EarlyStopping(inner, whole, recipe.stop.patience or recipe.rounds)


def alternate(recipe: Recipe) -> Stage:
    kind = FedMatch if recipe.update.loss == "fedmatch" else Alternate
    pools = replace(_with_pseudo_labels(recipe), examples="pool")
    return kind(recipe.rounds, pools, recipe.update.gold_epochs, centre=recipe.label.centred)


def stream(recipe: Recipe) -> Streaming:
    lead = max(1, (recipe.stream.period or recipe.rounds) // _LEADS_IN_A_PERIOD)
    lead += period_of(recipe) * _has_heads(recipe)
    averaging, capacity = _with_pseudo_labels(recipe), recipe.stream.capacity or 0
    return Streaming(recipe.rounds, averaging, recipe.keep, capacity, lead, recipe.label)


def _heads(recipe: Recipe, levels: Sequence[Level]) -> Heads:
    task, period = recipe.task, period_of(recipe) if recipe.stream.capacity else 0
    return Heads(_levelled(recipe, levels), len(task.classes), prompted=task.prompted, period=period)


def _levels(recipe: Recipe, levels: Sequence[Level]) -> Stage:
    stage = _levelled(recipe, levels)
    return Guarded(stage, _heads(recipe, levels)) if _has_heads(recipe) else stage


def _has_heads(recipe: Recipe) -> bool:
    """They are classifiers."""
    return "heads" in recipe.stages and not recipe.task.range


def _streams_by_sums(recipe: Recipe) -> bool:
    apart = recipe.keep.plan or recipe.merge.rule != "mean"
    return bool(_has_heads(recipe) and recipe.stream.capacity and not apart)


def _levelled(recipe: Recipe, levels: Sequence[Level]) -> Levelled:
    averaging = _averaging(recipe, recipe.round.devices or _LEVEL_DEVICES, recipe.update.gold_epochs)
    kind = {"life": Life, "inclusive": Inclusive}.get(recipe.levels.rule, Levelled)
    settings = recipe.levels
    if recipe.data.train and not (recipe.split.board or settings.ratios):  # emulated devices, all alike
        settings = settings.model_copy(update={"ratios": [1] * len(settings.depths)})
    averaging = replace(averaging, examples="gold", gold_weight=recipe.label.gold_weight)
    averaging = replace(averaging, hold_out=_has_heads(recipe))
    arguments = recipe.rounds, averaging, settings, levels
    if recipe.stream.capacity:
        streamed = Summed if _streams_by_sums(recipe) else Streamed
        return streamed(*arguments, streaming=stream(recipe), centre=recipe.label.centred)
    return kind(*arguments)


def moments(recipe: Recipe, members: Sequence[Member] = ()) -> Stage:
    return Moments(len(recipe.task.classes), members or [Member(recipe.task.prompted)])


def teaching(recipe: Recipe) -> Stage:
    return Teaching(recipe.rounds, _with_pseudo_labels(recipe))


def _with_pseudo_labels(recipe: Recipe) -> Averaging:
    averaging = _averaging(recipe, recipe.round.devices or _PSEUDO_DEVICES, recipe.update.epochs)
    return replace(averaging, gold_weight=recipe.label.gold_weight)


def _averaging(recipe: Recipe, devices: int, epochs: int) -> Averaging:
    burn_in = recipe.update.burn_in_rounds if recipe.update.delta == "posterior" else None
    averaging = Averaging(devices, epochs, recipe.seed, recipe.merge, rounds=recipe.rounds)
    return replace(averaging, posterior_from=burn_in, extra=recipe.round.extra)


def _stops_early(recipe: Recipe) -> bool:
    """Labels are too scarce to hold out for a rule that could not end the stage before its last round."""
    return 0 < recipe.stop.patience < recipe.rounds - 1


def _holds_out(recipe: Recipe) -> bool:
    return _stops_early(recipe) or (_search(recipe) is not None and recipe.rounds > 1)


def _search(recipe: Recipe) -> Search | None:
    label, training_cost = recipe.label, 3 if recipe.tune.rule == "all" else 2
    if label.search == "published":
        return Search.published(training_cost)
    wanted = label.search == "quick" or (label.search == "auto" and recipe.rounds >= _ROUNDS_WORTH_A_SEARCH)
    return Search.quick(Pace(*label.pace), training_cost) if wanted and label.pace else None
