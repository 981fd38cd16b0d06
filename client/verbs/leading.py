"""A leader's work: fine-tune the level below on some of its own labels, taught by its own level's model."""

import math
from dataclasses import replace

import numpy as np

from fewfed.client.stream.judge import Stream
from fewfed.client.update import loop
from fewfed.client.update.distillation import Distillation
from fewfed.client.update.lesson import Labelled, Lesson
from fewfed.client.verbs.streaming import buffered
from fewfed.client.visit import Visit
from fewfed.common.messages import Packet
from fewfed.common.models.classifier import Classifier

RELAYED_EXAMPLES = 256  # of one leader's, so that a turn's cost has a bound


def lead(visit: Visit) -> Packet:
    """The request's model is the teacher, and its array `student` the weights to train.

    A turn in the relay has a number of `variants`.
    """
    fields, update = visit.fields, visit.setup.update
    ids, labels = visit.gold_ids, visit.gold_labels
    if visit.setup.stream.capacity:  # then its pseudo labels serve too
        ids, labels, _ = buffered(visit, visit.live.stream if visit.live else Stream.among(visit.snapshot))
    batch = update.gold_batch or update.batch
    if "variants" in fields:
        count, schedule = RELAYED_EXAMPLES, "cosine"
    else:  # the result replaces the level's model, so a round's few examples get more and gentler steps
        count, schedule, batch = math.ceil(fields["share"] * len(ids)), update.schedule, math.ceil(batch / 4)
    drawn, model = visit.random.permutation(len(ids))[:count], {"weights": visit.arrays["student"]}
    if not len(drawn):
        return Packet({"count": 0}, model)
    student = visit.load_level(fields["student_level"])
    student.load(model)
    examples = _taught(visit, student, ids[drawn], labels[drawn])
    update = update.model_copy(update={"epochs": 1, "delta": "last", "batch": batch, "schedule": schedule})
    lesson = Lesson(student, examples, update, visit.random, model, gold=True, rate_factor=0.5)
    loss = Distillation(lesson, fields["distillation"], fields["temperature"])
    return Packet({"count": len(drawn)}, loop.train(lesson, visit.watcher, fields["progress"], loss).shared)


def _taught(visit: Visit, student: Classifier, ids: np.ndarray, labels: np.ndarray) -> list[Labelled]:
    """Everything is read before the first pass, during which an arrival might evict an example."""
    pupil, live = replace(visit, classifier=student), bool(visit.live)
    theirs, own = pupil.features(ids, at_once=live), visit.features(ids, at_once=live)
    variants = visit.variants(ids, visit.fields.get("variants", 0) * len(ids))
    examples = [
        Labelled(theirs, at, label, taught=logits)
        for at, (label, logits) in enumerate(zip(labels.tolist(), visit.logits(own).float(), strict=True))
    ]
    # A variant may no longer fit any label, so it has one of no weight.
    # Each has features of its own, since reading one would otherwise recompute its whole uncached block.
    return examples + [
        Labelled(pupil.uncached([inputs]), 0, examples[0].label, weight=0, taught=logits)
        for inputs, logits in zip(variants, visit.logits(visit.uncached(variants)).float(), strict=True)
    ]
