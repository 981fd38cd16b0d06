"""What a device with a stream can be asked to do."""

import math

import numpy as np

from fewfed.client.context import RequestContext
from fewfed.client.handlers.fedavg import learn
from fewfed.client.stream.policy import BufferPolicy, Stream
from fewfed.client.stream.replay import arrivals
from fewfed.client.update.context import Labelled
from fewfed.common.protocol.payload import Arrays, Payload

Buffer = tuple[np.ndarray, np.ndarray, np.ndarray]
_SAMPLE = 64  # of a share, for the exact gradient


def listen(context: RequestContext) -> Payload:
    """Report on the arrivals since the last request, and take in the server's news."""
    return Payload({}, _caught_up(context)[1])


def rehearse(context: RequestContext) -> Payload:
    """`listen`, then train on the buffer, or as much of it as the pace allows."""
    stream, report = _caught_up(context)
    ids, labels, gold = _paced(context, *buffered(context, stream))
    velocities = report["velocities"]
    weights = np.ones(len(labels)) * velocities.sum() / max(1, len(labels))
    if context.setup.keep.weights == "velocity":
        weights = velocities[labels] / np.bincount(labels, minlength=1)[labels]
    elif context.setup.keep.weights == "class":
        weights = context.arrays["class_weights"][labels]
    weights = weights * np.where(gold, context.fields["gold_weight"], 1)
    total, stored = float(weights.sum()), context.features(ids, at_once=True)
    rows = enumerate(zip(labels.tolist(), (weights * len(labels) / (total or 1)).tolist(), strict=True))
    examples = [Labelled(stored, at, label, weight) for at, (label, weight) in rows if total]
    reply = learn(context, examples, context.arrays, gold=bool(gold.all()))
    status = {"status": stream.status} if stream.status else {}
    return Payload(
        reply.fields | status | {"count": total * reply.fields.get("work_done", 1), "stored": len(labels)},
        reply.arrays | report,
    )


def buffered(context: RequestContext, stream: Stream) -> Buffer:
    """The ids, labels and goldness of the stored examples that a run may learn from."""
    usable = ~np.isin(stream.ids, list(context.labels.reserved))
    return stream.ids[usable], stream.labels[usable], stream.gold[usable]


def _paced(context: RequestContext, ids: np.ndarray, labels: np.ndarray, gold: np.ndarray) -> Buffer:
    """All gold examples, and the request's `percent` of each class's others, the surest first."""
    kept, percent = gold.copy(), context.fields.get("percent", 100)
    if percent >= 100 or gold.all():
        return ids, labels, gold
    pseudo = np.flatnonzero(~gold)
    probabilities = context.logits(context.features(ids[pseudo], at_once=True)).softmax(dim=1).numpy()
    for label in np.unique(labels[pseudo]):
        own = labels[pseudo] == label
        kept[
            pseudo[own][
                np.argsort(-probabilities[own, label], kind="stable")[: math.ceil(own.sum() * percent / 100)]
            ]
        ] = True
    return ids[kept], labels[kept], gold[kept]


def foresee(context: RequestContext) -> Payload:
    """The mean gradient over a sample of the whole share, which a real device could not know."""
    ids, labels = _share(context)
    drawn = context.random.permutation(len(ids))[:_SAMPLE]
    scorer = _policy(context).scorer(Stream(news=context.arrays))
    gradient = scorer(context.features(ids[drawn]), labels[drawn], summed=True).gradient / len(drawn)
    return Payload({"count": len(ids)}, {"gradient": gradient})


def _caught_up(context: RequestContext) -> tuple[Stream, Arrays]:
    """The model is fixed between requests, so a replay may judge its arrivals late, with the same result."""
    setup, policy, stream = context.setup, _policy(context), Stream.among(context.snapshot)
    if context.live:
        report = context.live.hear(policy, context.arrays, context.fields["clock"])
        return context.live.stream, report
    if not stream.news or setup.keep.gradient == "exact":
        stream = policy.inform(stream, context.arrays)
    ids, labels = _share(context)
    with context.callback.phase("keep"):
        for batch in arrivals(
            labels, stream.seen, context.fields["clock"], setup.stream, [setup.seed, context.name]
        ):
            stream = policy.admit(stream, ids[batch], labels[batch])
        stream, report = policy.inform(stream, context.arrays).reported(
            context.fields["clock"], len(setup.task.classes)
        )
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
