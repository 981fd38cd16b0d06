"""The verbs that sum, label, train and score."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from typing import cast

import numpy as np

from fewfed.client.label.threshold import learning_status, passing
from fewfed.client.personal import FEWEST_LABELS, Adapter, Trial
from fewfed.client.update import loop
from fewfed.client.update.lesson import Labelled, Lesson
from fewfed.client.visit import Visit
from fewfed.common import moments
from fewfed.common.data.examples import HELD_OUT_FOLDS, Example
from fewfed.common.data.numbers import channels_of
from fewfed.common.messages import Arrays, Packet
from fewfed.common.models.features import Features
from fewfed.common.models.saved import save_model
from fewfed.common.models.scratch import Sample
from fewfed.common.numbers.spread import pooled, spread_sums
from fewfed.common.recipe.schema import View
from fewfed.common.rules import rule

_NONE = np.empty(0, np.int64)
_MEASURED_EXAMPLES = 256  # for batch norm's statistics


def scale(visit: Visit) -> Packet:
    """Per channel: the count, mean and summed squared deviation of the values that are not missing."""
    task = visit.setup.task
    total = visit.live.take_spread(task) if visit.live else np.zeros((3, channels_of(task).shape[0]))
    for examples in (visit.gold, visit.pool):
        for start in range(0, len(examples), _MEASURED_EXAMPLES):
            rows = range(start, min(len(examples), start + _MEASURED_EXAMPLES))
            values = np.hstack([cast(Sample, examples.item(at)).values for at in rows])
            total = pooled([total, spread_sums(values)])
    return Packet({}, {"sums": total})


def sums(visit: Visit) -> Packet:
    """The moment head's sums over every example. Only the first request costs a pass."""

    def blocks(features: Features, labels: np.ndarray, folds: np.ndarray) -> Iterator[moments.Block]:
        for block in features.outputs(remember=True):
            rows = slice(block.start, block.start + len(block.features))
            logits = block.logits.numpy() if visit.setup.task.prompted else None
            yield moments.Block(block.features.numpy(), logits, labels[rows], folds[rows])

    unlabelled = np.full(len(visit.pool), -1), np.zeros(len(visit.pool), int)
    everything = chain(
        blocks(visit.gold, visit.gold_labels, visit.gold_folds), blocks(visit.pool, *unlabelled)
    )
    return Packet({}, moments.sums(visit.arrays, everything))


def label(visit: Visit, *, remember: bool = False) -> Packet:
    """Replace this device's pseudo labels, so that old mistakes do not last."""
    settings, remember = visit.setup.label, remember or visit.setup.label.centred
    view: View = "none" if remember or visit.setup.update.view == "none" else "weak"
    chances = visit.logits(visit.pool, remember=remember, view=view).double().softmax(dim=1).numpy()
    if not len(chances):
        return Packet({"pseudo": 0})
    percent = visit.fields.get("percent")
    count = settings.count if percent is None else math.floor(len(chances) * percent / 100)
    chosen, labels = (
        passing(chances, settings.threshold)
        if settings.rule == "fixed-threshold"
        else rule("label", settings.rule)(chances, count)
    )
    visit.snapshot = visit.snapshot | {
        "pseudo_ids": visit.pool_ids[chosen],
        "pseudo_labels": labels,
        "pseudo_sure": chances[chosen].max(axis=1) >= settings.threshold,
    }
    return Packet({"pseudo": len(chosen), "status": learning_status(chances)})


def teach(visit: Visit) -> Packet:
    """Label the pool with this model, and note how it does on the held-out labels, for `score` to compare."""
    visit.snapshot = visit.snapshot | {"teacher_errors": _brier(*_held_out(visit, remember=True))}
    teaching = visit.name in visit.fields["pools"] and visit.setup.label.rule != "none"
    return label(visit, remember=True) if teaching else Packet()


def train(visit: Visit) -> Packet:
    """On the `examples` that the request names: `gold`, a freshly labelled `pool`, or `all` that have labels.

    Gold examples weigh more beside pseudo-labelled ones, and `count` says so.
    """
    setup, which, model = visit.setup, visit.fields["examples"], visit.arrays
    figures = label(visit).fields if which == "pool" and setup.label.rule != "none" else {}
    pseudo = [] if which == "gold" else _pseudo_labelled(visit)
    gold = [] if which == "pool" else visit.fitted.tolist()
    weight = visit.fields["gold_weight"]
    examples = [Labelled(visit.gold, at, visit.gold_labels[at].item(), weight) for at in gold] + pseudo
    if setup.label.centred and pseudo:
        # With this device's class shares already in the logits, training has no reason to learn them.
        counts = np.bincount([example.label for example in examples], minlength=len(setup.task.classes))
        model = model | {"head_bias": model.get("head_bias", 0) + np.log(counts + 0.5)}
    reply = learn(visit, examples, model, gold=not pseudo)
    return Packet(figures | reply.fields, reply.arrays)


def learn(visit: Visit, examples: list[Labelled], model: Arrays, *, gold: bool) -> Packet:
    update, which, classifier = visit.setup.update, visit.fields["examples"], visit.classifier
    if not examples:
        return Packet({"count": 0, "loss": 0}, classifier.loaded())
    changes = {"epochs": visit.fields["epochs"], "delta": visit.fields.get("delta", "last")}
    if which == "gold":
        changes |= {"view": update.gold_view, "batch": update.gold_batch or update.batch}
    update = update.model_copy(update=changes)
    lesson = Lesson(classifier, examples, update, visit.random, model, visit.snapshot, gold)
    outcome = loop.train(lesson, visit.watcher, visit.fields["progress"])
    if outcome.memory:
        visit.snapshot = visit.snapshot | outcome.memory
    statistics = {}
    if "statistics" in model and which != "pool":  # after a pool, the holders of gold labels measure them
        drawn = visit.random.permutation(len(examples))[:_MEASURED_EXAMPLES]
        statistics = classifier.measure(lesson.whole([examples[at] for at in drawn], "none").batch)
    count = sum(example.weight for example in examples)
    cut_short = {"count": count * outcome.done, "work_done": outcome.done} if outcome.done < 1 else {}
    return Packet({"count": count, "loss": outcome.loss, **cut_short}, outcome.shared | statistics)


def _pseudo_labelled(visit: Visit) -> list[Labelled]:
    if visit.fields["examples"] == "pool" and visit.setup.label.rule == "none":
        return [Labelled(visit.pool, at, -1) for at in range(len(visit.pool))]  # for a loss without labels
    ids, labels, sure = (visit.snapshot.get(f"pseudo_{name}", _NONE) for name in ("ids", "labels", "sure"))
    if not len(ids):
        return []
    rows = zip(np.searchsorted(visit.pool_ids, ids).tolist(), labels.tolist(), sure.tolist(), strict=True)
    return [Labelled(visit.pool, at, label, sure=certain) for at, label, certain in rows]


def score(visit: Visit) -> Packet:
    """Sums over the held-out gold labels: of their probability, or of the gain on the teacher."""
    probabilities, truth = _held_out(visit)
    if visit.fields["measure"] == "chance":
        values = probabilities[truth]
    elif len(visit.snapshot.get("teacher_errors", _NONE)) == len(truth):
        values = visit.snapshot.get("teacher_errors", _NONE) - _brier(probabilities, truth)
    else:  # it missed the teacher, or has gained labels since
        values = np.empty(0)
    return Packet({"count": len(values), "sum": float(values.sum()), "squares": float(values @ values)})


def _held_out(visit: Visit, *, remember: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The model's probabilities on the validation fold, and a mask of the true classes."""
    held_out = np.flatnonzero(visit.gold_folds < HELD_OUT_FOLDS)
    logits = visit.logits(visit.features(visit.gold_ids[held_out]), remember=remember)
    return logits.double().softmax(dim=1).numpy(), visit.gold_labels[held_out, None] == np.arange(
        logits.shape[1]
    )


def _brier(probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return ((probabilities - truth) ** 2).sum(axis=1)


def adapt(visit: Visit) -> Packet:
    """Save a personal model in this device's folder, and say only how the adapting did on held-out labels."""
    setup, labelled = visit.setup, visit.labels.gold.items()
    examples = [Example(visit.store.inputs(each, setup.task.columns), label) for each, label in labelled]
    if len(examples) < FEWEST_LABELS:
        return Packet(asdict(Trial()))
    adapter = Adapter(
        visit.classifier,
        visit.arrays,
        setup.update,
        setup.personal,
        setup.precision,
        visit.cache,
        visit.watcher,
    ).loosened()
    model, trial = adapter.chosen(examples)
    save_model(visit.store.folder / "personal" / "model", adapter.classifier, model)
    return Packet(asdict(trial))
