"""What a device with a stream can be asked to do."""

import math
from collections.abc import Iterator

import numpy as np

from fewfed.client.context import RequestContext
from fewfed.client.handlers.fedavg import learn
from fewfed.client.stream.policy import BufferPolicy, StreamState
from fewfed.client.update.context import Labelled
from fewfed.common.protocol import ode
from fewfed.common.protocol.message import Envelope
from fewfed.common.protocol.model import NONE, Parameters
from fewfed.common.recipe.schema import Stream
from fewfed.common.seeds import generator

Buffer = tuple[np.ndarray, np.ndarray, np.ndarray]
_SAMPLE = 64  # of a share, for the exact gradient
_AT_ONCE = 256


def stream_report(request: ode.StreamReport, context: RequestContext) -> ode.Arrivals:
    return _shared(request, caught_up(request, context)[1])


def stream_train(request: ode.StreamTrain, context: RequestContext) -> ode.StreamUpdate:
    stream, report = caught_up(request, context)
    ids, labels, gold = _paced(context, request.percent, *buffered(context, stream, request.hold_out))
    velocities = report.velocities
    weights = np.ones(len(labels)) * velocities.sum() / max(1, len(labels))
    if context.setup.keep.weights == "velocity":
        weights = velocities[labels] / np.bincount(labels, minlength=1)[labels]
    elif context.setup.keep.weights == "class":
        weights = request.class_weights[labels]
    weights = weights * np.where(gold, request.gold_weight, 1)
    total, stored = float(weights.sum()), context.features(ids, at_once=True)
    rows = enumerate(zip(labels.tolist(), (weights * len(labels) / (total or 1)).tolist(), strict=True))
    examples = [Labelled(stored, at, label, weight) for at, (label, weight) in rows if total]
    learnt = learn(request, context, examples, Parameters(context.model), gold=bool(gold.all()))
    said, shared = Envelope(status=stream.status), _shared(request, report)
    return learnt.update(
        request, context, total, said, velocities=shared.velocities, gradient=shared.gradient
    )


def _shared(request: ode.StreamRequest, report: ode.Arrivals) -> ode.Arrivals:
    return report.but(velocities=NONE) if request.summed else report


def buffered(context: RequestContext, stream: StreamState, hold_out: bool) -> Buffer:
    """The ids, labels and goldness of the stored examples that a run may learn from."""
    usable = ~np.isin(stream.ids, list(context.labels.reserved))
    if hold_out:
        usable &= ~stream.gold | np.isin(stream.ids, context.gold_ids[context.fitted(hold_out)])
    return stream.ids[usable], stream.labels[usable], stream.gold[usable]


def _paced(
    context: RequestContext, percent: int, ids: np.ndarray, labels: np.ndarray, gold: np.ndarray
) -> Buffer:
    """All gold examples, and a `percent` of each class's others, the surest first."""
    kept = gold.copy()
    if percent >= 100 or gold.all():
        return ids, labels, gold
    pseudo = np.flatnonzero(~gold)
    probabilities = context.probabilities(context.features(ids[pseudo], at_once=True))
    for label in np.unique(labels[pseudo]):
        own = labels[pseudo] == label
        surest = pseudo[own][np.argsort(-probabilities[own, label], kind="stable")]
        kept[surest[: math.ceil(own.sum() * percent / 100)]] = True
    return ids[kept], labels[kept], gold[kept]


def exact_gradient(request: ode.ExactGradient, context: RequestContext) -> ode.GradientSum:
    ids, labels = _share(context)
    drawn = context.random.permutation(len(ids))[:_SAMPLE]
    scorer = _policy(context).scorer(StreamState(received=context.model))
    gradient = scorer(context.features(ids[drawn]), labels[drawn], summed=True).gradient / len(drawn)
    return ode.GradientSum(count=len(ids), gradient=len(ids) * gradient)


def caught_up(request: ode.StreamRequest, context: RequestContext) -> tuple[StreamState, ode.Arrivals]:
    """The model is fixed between requests, so a replay may judge its arrivals late, with the same result."""
    setup, policy, stream = context.setup, _policy(context), StreamState.among(context.snapshot)
    received = context.model | request.arrays()
    if context.live:
        report = context.live.hear(policy, received, request.clock, summed=request.summed)
        return context.live.stream, report
    if not stream.judging or setup.keep.gradient == "exact":
        stream = policy.inform(stream, received)
    ids, labels = _share(context)
    with context.callback.phase("keep"):
        for batch in arrivals(labels, stream.seen, request.clock, setup.stream, [setup.seed, context.name]):
            stream = policy.admit(stream, ids[batch], labels[batch])
        stream = policy.inform(stream, received)
        stream, report = stream.reported(request.clock, len(setup.task.classes), summed=request.summed)
    context.snapshot = context.snapshot | stream.arrays()
    return stream, report


def _policy(context: RequestContext) -> BufferPolicy:
    return BufferPolicy(context.name, context.setup, context.classifier, context.features)


def _share(context: RequestContext) -> tuple[np.ndarray, np.ndarray]:
    """Every id in order, and its class or -1."""
    gold, pool, task = context.labels.gold, context.store.pool(), context.setup.task
    ids = np.concatenate([np.array(list(gold), np.int64), pool])
    order = ids.argsort()
    return ids[order], np.array([*map(task.target, gold.values()), *[-1] * len(pool)], np.int64)[order]


def arrivals(
    labels: np.ndarray, seen: int, clock: int, settings: Stream, seed: object
) -> Iterator[np.ndarray]:
    """Positions in the share, from the `seen`-th arrival to the last of round `clock`, in batches."""
    size = len(labels)
    due = clock * size // (settings.period or 1)
    while seen < due:
        lap, start = divmod(seen, size)
        random = generator(seed, "lap", lap)
        order = np.arange(size) if settings.order == "file" else random.permutation(size)
        if settings.order == "class":
            turns = random.permutation(labels.max() + 2)
            order = order[np.argsort(turns[labels[order]], kind="stable")]
        batch = order[start : start + min(_AT_ONCE, due - seen)]
        seen += len(batch)
        yield batch
