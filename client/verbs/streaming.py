"""What a device with a stream can be asked to do."""

import numpy as np

from fewfed.client.stream.judge import Judge, Stream
from fewfed.client.stream.replay import arrivals
from fewfed.client.update.lesson import Labelled
from fewfed.client.verbs.learning import learn
from fewfed.client.visit import Visit
from fewfed.common.messages import Arrays, Packet

_SAMPLE = 64  # of a share, for the exact gradient


def listen(visit: Visit) -> Packet:
    """Report on the arrivals since the last request, and take in the server's news."""
    return Packet({}, _caught_up(visit)[1])


def rehearse(visit: Visit) -> Packet:
    """`listen`, then train on the buffer."""
    stream, report = _caught_up(visit)
    velocities, labels = report["velocities"], stream.labels
    weights = np.ones(len(labels)) * velocities.sum() / max(1, len(labels))
    if visit.setup.keep.weights == "velocity":
        weights = velocities[labels] / np.bincount(labels, minlength=1)[labels]
    elif visit.setup.keep.weights == "class":
        weights = visit.arrays["class_weights"][labels]
    total, stored = float(weights.sum()), visit.features(stream.ids, at_once=True)
    rows = enumerate(zip(labels.tolist(), (weights * len(labels) / (total or 1)).tolist(), strict=True))
    examples = [Labelled(stored, at, label, weight) for at, (label, weight) in rows if total]
    reply = learn(visit, examples, visit.arrays, gold=bool(stream.gold.all()))
    return Packet(reply.fields | {"count": total, "stored": len(labels)}, reply.arrays | report)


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
    pool = visit.store.pool()
    ids = np.concatenate([visit.gold_ids, pool])
    order = ids.argsort()
    return ids[order], np.concatenate([visit.gold_labels, np.full(len(pool), -1)])[order]
