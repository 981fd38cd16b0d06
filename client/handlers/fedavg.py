"""The verbs that sum, label, train and score."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from typing import cast

import numpy as np

from fewfed.client.context import RequestContext
from fewfed.client.label.threshold import learning_status, passing
from fewfed.client.personal import FEWEST_LABELS, Personaliser, Trial
from fewfed.client.update import loop
from fewfed.client.update.context import Labelled, TrainContext
from fewfed.common.backends.torch.scratch import Sample
from fewfed.common.data.examples import HELD_OUT_FOLDS, Example
from fewfed.common.data.numbers import channels_of
from fewfed.common.models.features import Features
from fewfed.common.models.saved import save_model
from fewfed.common.protocol.payload import Arrays, Payload
from fewfed.common.recipe.schema import View
from fewfed.common.rules import rule
from fewfed.common.stats import moments
from fewfed.common.stats.spread import pooled, spread_sums

_NONE = np.empty(0, np.int64)
_MEASURED_EXAMPLES = 256  # for batch norm's statistics


def scale(context: RequestContext) -> Payload:
    """Per channel: the count, mean and summed squared deviation of the values that are not missing."""
    task = context.setup.task
    total = context.live.take_spread(task) if context.live else np.zeros((3, channels_of(task).shape[0]))
    for examples in (context.gold, context.pool):
        for start in range(0, len(examples), _MEASURED_EXAMPLES):
            rows = range(start, min(len(examples), start + _MEASURED_EXAMPLES))
            values = np.hstack([cast(Sample, examples.item(at)).values for at in rows])
            total = pooled([total, spread_sums(values)])
    return Payload({}, {"sums": total})


def sums(context: RequestContext) -> Payload:
    """The moment head's sums over every example. Only the first request costs a pass."""

    def blocks(features: Features, labels: np.ndarray, folds: np.ndarray) -> Iterator[moments.Block]:
        for block in features.outputs(cache_outputs=True):
            rows = slice(block.start, block.start + len(block.features))
            logits = block.logits.numpy() if context.setup.task.prompted else None
            yield moments.Block(block.features.numpy(), logits, labels[rows], folds[rows])

    unlabelled = np.full(len(context.pool), -1), np.zeros(len(context.pool), int)
    everything = chain(
        blocks(context.gold, context.gold_labels, context.gold_folds), blocks(context.pool, *unlabelled)
    )
    return Payload({}, moments.sums(context.arrays, everything))


def label(context: RequestContext, *, cache_outputs: bool = False) -> Payload:
    """Replace this device's pseudo labels, so that old mistakes do not last."""
    settings, cache_outputs = context.setup.label, cache_outputs or context.setup.label.centred
    view: View = "none" if cache_outputs or context.setup.update.view == "none" else "weak"
    predicted = (
        context.logits(context.pool, cache_outputs=cache_outputs, view=view).double().softmax(dim=1).numpy()
    )
    if not len(predicted):
        return Payload({"pseudo": 0})
    percent = context.fields.get("percent")
    count = settings.count if percent is None else math.floor(len(predicted) * percent / 100)
    chosen, labels = (
        passing(predicted, settings.threshold)
        if settings.rule == "fixed-threshold"
        else rule("label", settings.rule)(predicted, count)
    )
    context.snapshot = context.snapshot | {
        "pseudo_ids": context.pool_ids[chosen],
        "pseudo_labels": labels,
        "pseudo_sure": predicted[chosen].max(axis=1) >= settings.threshold,
    }
    return Payload({"pseudo": len(chosen), "status": learning_status(predicted)})


def teach(context: RequestContext) -> Payload:
    """Label the pool with this model, and note how it does on the held-out labels, for `score` to compare."""
    context.snapshot = context.snapshot | {"teacher_errors": _brier(*_held_out(context, cache_outputs=True))}
    teaching = context.name in context.fields["pools"] and context.setup.label.rule != "none"
    return label(context, cache_outputs=True) if teaching else Payload()


def train(context: RequestContext) -> Payload:
    """On the `examples` that the request names: `gold`, a freshly labelled `pool`, or `all` that have labels.

    Gold examples weigh more beside pseudo-labelled ones, and `count` says so.
    """
    setup, which, model = context.setup, context.fields["examples"], context.arrays
    figures = label(context).fields if which == "pool" and setup.label.rule != "none" else {}
    pseudo = [] if which == "gold" else _pseudo_labelled(context)
    gold = [] if which == "pool" else context.fitted.tolist()
    weight = context.fields["gold_weight"]
    examples = [Labelled(context.gold, at, context.gold_labels[at].item(), weight) for at in gold] + pseudo
    if setup.label.centred and pseudo:
        # With this device's class shares already in the logits, training has no reason to learn them.
        counts = np.bincount([example.label for example in examples], minlength=len(setup.task.classes))
        model = model | {"head_bias": model.get("head_bias", 0) + np.log(counts + 0.5)}
    reply = learn(context, examples, model, gold=not pseudo)
    return Payload(figures | reply.fields, reply.arrays)


def learn(context: RequestContext, examples: list[Labelled], model: Arrays, *, gold: bool) -> Payload:
    update, which, classifier = context.setup.update, context.fields["examples"], context.classifier
    if not examples:
        return Payload({"count": 0, "loss": 0}, classifier.loaded())
    changes = {"epochs": context.fields["epochs"], "delta": context.fields.get("delta", "last")}
    if which == "gold":
        changes |= {"view": update.gold_view, "batch": update.gold_batch or update.batch}
    update = update.model_copy(update=changes)
    training = TrainContext(classifier, examples, update, context.random, model, context.snapshot, gold)
    outcome = loop.train(training, context.callback, context.fields["progress"])
    if outcome.memory:
        context.snapshot = context.snapshot | outcome.memory
    statistics = {}
    if "statistics" in model and which != "pool":  # after a pool, the holders of gold labels measure them
        drawn = context.random.permutation(len(examples))[:_MEASURED_EXAMPLES]
        statistics = classifier.measure(training.whole([examples[at] for at in drawn], "none").batch)
    count = sum(example.weight for example in examples)
    cut_short = {"count": count * outcome.done, "work_done": outcome.done} if outcome.done < 1 else {}
    return Payload({"count": count, "loss": outcome.loss, **cut_short}, outcome.shared | statistics)


def _pseudo_labelled(context: RequestContext) -> list[Labelled]:
    if context.fields["examples"] == "pool" and context.setup.label.rule == "none":
        return [
            Labelled(context.pool, at, -1) for at in range(len(context.pool))
        ]  # for a loss without labels
    ids, labels, sure = (context.snapshot.get(f"pseudo_{name}", _NONE) for name in ("ids", "labels", "sure"))
    if not len(ids):
        return []
    rows = zip(np.searchsorted(context.pool_ids, ids).tolist(), labels.tolist(), sure.tolist(), strict=True)
    return [Labelled(context.pool, at, label, sure=certain) for at, label, certain in rows]


def score(context: RequestContext) -> Payload:
    """Sums over the held-out gold labels: of their probability, or of the gain on the teacher."""
    probabilities, truth = _held_out(context)
    if context.fields["measure"] == "chance":
        values = probabilities[truth]
    elif len(context.snapshot.get("teacher_errors", _NONE)) == len(truth):
        values = context.snapshot.get("teacher_errors", _NONE) - _brier(probabilities, truth)
    else:  # it missed the teacher, or has gained labels since
        values = np.empty(0)
    return Payload({"count": len(values), "sum": float(values.sum()), "squares": float(values @ values)})


def _held_out(context: RequestContext, *, cache_outputs: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The model's probabilities on the validation fold, and a mask of the true classes."""
    held_out = np.flatnonzero(context.gold_folds < HELD_OUT_FOLDS)
    logits = context.logits(context.features(context.gold_ids[held_out]), cache_outputs=cache_outputs)
    return logits.double().softmax(dim=1).numpy(), context.gold_labels[held_out, None] == np.arange(
        logits.shape[1]
    )


def _brier(probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return ((probabilities - truth) ** 2).sum(axis=1)


def adapt(context: RequestContext) -> Payload:
    """Save a personal model in this device's folder, and say only how the adapting did on held-out labels."""
    setup, labelled = context.setup, context.labels.gold.items()
    examples = [Example(context.store.inputs(each, setup.task.columns), label) for each, label in labelled]
    if len(examples) < FEWEST_LABELS:
        return Payload(asdict(Trial()))
    personaliser = Personaliser(
        context.classifier,
        context.arrays,
        setup.update,
        setup.personal,
        setup.precision,
        context.cache,
        context.callback,
    ).loosened()
    model, trial = personaliser.chosen(examples)
    save_model(context.store.folder / "personal" / "model", personaliser.classifier, model)
    return Payload(asdict(trial))
