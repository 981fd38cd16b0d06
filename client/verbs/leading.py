"""A leader's work: fine-tune the level below on some of its own labels, taught by its own level's model."""

import math
from dataclasses import replace

from fewfed.client.stream.judge import Stream
from fewfed.client.update import loop
from fewfed.client.update.distillation import Distillation
from fewfed.client.update.lesson import Labelled, Lesson
from fewfed.client.verbs.streaming import buffered
from fewfed.client.visit import Visit
from fewfed.common.messages import Packet


def lead(visit: Visit) -> Packet:
    """The request's model is the teacher, and its array `student` the weights to train."""
    fields, ids, labels = visit.fields, visit.gold_ids, visit.gold_labels
    if visit.setup.stream.capacity:  # then its pseudo labels serve too
        ids, labels, _ = buffered(visit, visit.live.stream if visit.live else Stream.among(visit.snapshot))
    count = len(ids)
    drawn = visit.random.permutation(count)[: math.ceil(fields["share"] * count)]
    taught = visit.logits(visit.features(ids[drawn], at_once=bool(visit.live))).float()
    student, model = visit.load_level(fields["student_level"]), {"weights": visit.arrays["student"]}
    student.load(model)
    features = replace(visit, classifier=student).features(ids[drawn], at_once=bool(visit.live))
    examples = [
        Labelled(features, at, label, taught=logits)
        for at, (label, logits) in enumerate(zip(labels[drawn].tolist(), taught, strict=True))
    ]
    if not examples:
        return Packet({"count": 0}, model)
    update = visit.setup.update
    # The result replaces the level's model, so the few examples are taken in more and gentler steps.
    batch = math.ceil((update.gold_batch or update.batch) / 4)
    update = update.model_copy(update={"epochs": 1, "delta": "last", "batch": batch})
    lesson = Lesson(student, examples, update, visit.random, model, gold=True, rate_factor=0.5)
    loss = Distillation(lesson, fields["distillation"], fields["temperature"])
    return Packet(
        {"count": len(examples)}, loop.train(lesson, visit.watcher, fields["progress"], loss).shared
    )
