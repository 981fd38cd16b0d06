"""Local training."""

from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from fewfed.client.context import RequestContext
from fewfed.client.handlers.fes import relabel
from fewfed.client.update import loop
from fewfed.client.update.context import Labelled, TrainContext, unskewed
from fewfed.common.protocol.fedavg import GoldGradient, GoldGradientSum, Training, U
from fewfed.common.protocol.message import Envelope
from fewfed.common.protocol.model import NONE, Parameters
from fewfed.common.recipe.schema import Update
from fewfed.common.seeds import generator

_MEASURED_EXAMPLES = 256  # for batch norm's statistics


@dataclass(frozen=True)
class Learnt:
    model: Parameters = field(default_factory=Parameters)  # what was trained, and what the loss shares
    loss: float = 0
    done: float = 1  # the share of the steps that there was time for

    def update(
        self, request: Training[U], context: RequestContext, count: float, said: Envelope, **more: Any
    ) -> U:
        """`count` is of the examples, each by its weight, had there been time for all."""
        kind = cast(type[U], request.reply)
        envelope = said.but(work_done=self.done if self.done < 1 else None)
        shared = self.model.keys() & kind.declared().keys() - {"statistics"}
        more |= {name: self.model[name] for name in shared}
        sent = Parameters(context.model)
        return kind.of(request, sent, self.model, count * self.done, self.loss, envelope=envelope, **more)


def train(request: Training[U], context: RequestContext) -> U:
    setup, which, model = context.setup, request.examples, Parameters(context.model)
    said = relabel(context) if which == "pool" and setup.label.rule != "none" else Envelope()
    pseudo = [] if which == "gold" else _pseudo_labelled(request, context)
    gold = [] if which == "pool" else context.fitted(request.hold_out).tolist()
    weight = request.gold_weight
    examples = [Labelled(context.gold, at, context.gold_labels[at].item(), weight) for at in gold] + pseudo
    if setup.label.centred and pseudo:
        # With this device's class shares already in the logits, training has no reason to learn them.
        counts = np.bincount([example.label for example in examples], minlength=len(setup.task.classes))
        model = model.with_bias(np.log(counts + 0.5))
    learnt = learn(request, context, examples, model, gold=not pseudo)
    return learnt.update(request, context, sum(example.weight for example in examples), said)


def gold_gradient(request: GoldGradient, context: RequestContext) -> GoldGradientSum:
    random = generator(context.setup.seed, context.name, "parts", request.shuffle)
    chosen = random.permutation(context.fitted(request.hold_out))[request.part :: request.parts].tolist()
    if not chosen:
        return GoldGradientSum()
    examples = [Labelled(context.gold, at, context.gold_labels[at].item()) for at in chosen]
    update = _on_gold(context.setup.update)
    training = TrainContext(context.classifier, examples, update, context.random, context.model)
    return loop.summed_gradient(training, context.callback)


def learn(
    request: Training, context: RequestContext, examples: list[Labelled], model: Parameters, *, gold: bool
) -> Learnt:
    if not examples:
        return Learnt()
    update, classifier, received = context.setup.update, context.classifier, model | request.arrays()
    update = _on_gold(update) if request.examples == "gold" else update
    update = update.model_copy(update={"epochs": request.epochs, "delta": request.delta or "last"})
    training = TrainContext(classifier, examples, update, context.random, received, context.snapshot, gold)
    outcome = loop.train(unskewed(training, request.class_shares), context.callback, request.progress)
    if outcome.memory:
        context.snapshot = context.snapshot | outcome.memory
    trained = Parameters(outcome.shared)
    if request.measures(model):
        drawn = context.random.permutation(len(examples))[:_MEASURED_EXAMPLES]
        trained |= classifier.measure(training.whole([examples[at] for at in drawn], "none").batch)
    return Learnt(trained, outcome.loss, outcome.done)


def _on_gold(update: Update) -> Update:
    return update.model_copy(update={"view": update.gold_view, "batch": update.gold_batch or update.batch})


def _pseudo_labelled(request: Training, context: RequestContext) -> list[Labelled]:
    if request.examples == "pool" and context.setup.label.rule == "none":  # for a loss without labels
        return [Labelled(context.pool, at, -1) for at in range(len(context.pool))]
    ids, labels, sure = (context.snapshot.get(f"pseudo_{name}", NONE) for name in ("ids", "labels", "sure"))
    if not len(ids):
        return []
    rows = zip(np.searchsorted(context.pool_ids, ids).tolist(), labels.tolist(), sure.tolist(), strict=True)
    return [Labelled(context.pool, at, label, sure=certain) for at, label, certain in rows]
