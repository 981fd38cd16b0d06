"""What a device with a stream can be asked to do."""

import math

import numpy as np

from fewfed.client.stream.judge import Judge, Stream
from fewfed.client.stream.replay import arrivals
from fewfed.client.update.lesson import Labelled
from fewfed.client.verbs.learning import learn
from fewfed.client.visit import Visit
from fewfed.common.messages import Arrays, Packet

Buffer = tuple[np.ndarray, np.ndarray, np.ndarray]
_SAMPLE = 64  # of a share, for the exact gradient


def listen(visit: Visit) -> Packet:
    """Report on the arrivals since the last request, and take in the server's news."""
    return Packet({}, _caught_up(visit)[1])


def rehearse(visit: Visit) -> Packet:
    """`listen`, then train on the buffer, or as much of it as the pace allows."""
    stream, report = _caught_up(visit)
    ids, labels, gold = _paced(visit, *buffered(visit, stream))
    velocities = report["velocities"]
    weights = np.ones(len(labels)) * velocities.sum() / max(1, len(labels))
    if visit.setup.keep.weights == "velocity":
        weights = velocities[labels] / np.bincount(labels, minlength=1)[labels]
    elif visit.setup.keep.weights == "class":
        weights = visit.arrays["class_weights"][labels]
    weights = weights * np.where(gold, visit.fields["gold_weight"], 1)
    total, stored = float(weights.sum()), visit.features(ids, at_once=True)
    rows = enumerate(zip(labels.tolist(), (weights * len(labels) / (total or 1)).tolist(), strict=True))
    examples = [Labelled(stored, at, label, weight) for at, (label, weight) in rows if total]
    reply = learn(visit, examples, visit.arrays, gold=bool(gold.all()))
    status = {"status": stream.status} if stream.status else {}
    return Packet(
        reply.fields | status | {"count": total * reply.fields.get("work_done", 1), "stored": len(labels)},
        reply.arrays | report,
    )


def buffered(visit: Visit, stream: Stream) -> Buffer:
    """The ids, labels and goldness of the stored examples that a run may learn from."""
    usable = ~np.isin(stream.ids, list(visit.labels.reserved))
    return stream.ids[usable], stream.labels[usable], stream.gold[usable]


def _paced(visit: Visit, ids: np.ndarray, labels: np.ndarray, gold: np.ndarray) -> Buffer:
    """All gold examples, and the request's `percent` of each class's others, the surest first."""
    kept, percent = gold.copy(), visit.fields.get("percent", 100)
    if percent >= 100 or gold.all():
        return ids, labels, gold
    pseudo = np.flatnonzero(~gold)
    chances = visit.logits(visit.features(ids[pseudo], at_once=True)).softmax(dim=1).numpy()
    for label in np.unique(labels[pseudo]):
        own = labels[pseudo] == label
        kept[
            pseudo[own][
                np.argsort(-chances[own, label], kind="stable")[: math.ceil(own.sum() * percent / 100)]
            ]
        ] = True
    return ids[kept], labels[kept], gold[kept]


def foresee(visit: Visit) -> Packet:
    """The mean gradient over a sample of the whole share, which a real device could not know."""
    ids, labels = _share(visit)
    drawn = visit.random.permutation(len(ids))[:_SAMPLE]
    appraiser = _judge(visit).appraiser(Stream(news=visit.arrays))
    gradient = appraiser(visit.features(ids[drawn]), labels[drawn], summed=True).gradient / len(drawn)
    return Packet({"count": len(ids)}, {"gradient": gradient})


def _caught_up(visit: Visit) -> tuple[Stream, Arrays]:
    """The model is fixed between requests, so a replay may judge its arrivals late, with the same result."""
    setup, judge, stream = visit.setup, _judge(visit), Stream.among(visit.snapshot)
    if visit.live:
        report = visit.live.hear(judge, visit.arrays, visit.fields["clock"])
        return visit.live.stream, report
    if not stream.news or setup.keep.gradient == "exact":
        stream = judge.inform(stream, visit.arrays)
    ids, labels = _share(visit)
    with visit.watcher.phase("keep"):
        for batch in arrivals(
            labels, stream.seen, visit.fields["clock"], setup.stream, [setup.seed, visit.name]
        ):
            stream = judge.admit(stream, ids[batch], labels[batch])
        stream, report = judge.inform(stream, visit.arrays).reported(
            visit.fields["clock"], len(setup.task.classes)
        )
    visit.snapshot = visit.snapshot | stream.arrays()
    return stream, report


def _judge(visit: Visit) -> Judge:
    return Judge(visit.name, visit.setup, visit.classifier, visit.features)


def _share(visit: Visit) -> tuple[np.ndarray, np.ndarray]:
    """Every id in order, and its class or -1."""
    gold, pool, task = visit.labels.gold, visit.store.pool(), visit.setup.task
    ids = np.concatenate([np.array(list(gold), np.int64), pool])
    order = ids.argsort()
    return ids[order], np.array([*map(task.target, gold.values()), *[-1] * len(pool)], np.int64)[order]
