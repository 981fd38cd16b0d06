"""The requests that belong to no run: score a finished model, and serve one."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fewfed.client.approved_models import ApprovedModels
from fewfed.client.statistics.review import take_arrivals
from fewfed.client.statistics.tally import Tally
from fewfed.client.storage.local_data import LocalData
from fewfed.client.storage.served import Served
from fewfed.client.storage.store import Labels
from fewfed.common.data.examples import class_finder
from fewfed.common.errors import RefusalError
from fewfed.common.models.bundle import bundle_id, unbundle
from fewfed.common.models.features import ProgressCallback
from fewfed.common.models.model import Predictor
from fewfed.common.models.source import Source
from fewfed.common.protocol.message import Envelope, Reply
from fewfed.common.protocol.payload import Arrays
from fewfed.common.protocol.serving import Assess, Confusions, FleetRequest, Publish
from fewfed.common.stats.measures import by_confidence, confusion_of


@dataclass(frozen=True)
class FleetContext:
    tensors: Arrays  # of the request's model
    local_data: LocalData
    approved_models: ApprovedModels
    callback: ProgressCallback


def publish(request: Publish, context: FleetContext) -> Reply:
    """A model that would not load, or could not read the rows, is refused, and the one in service stays."""
    if reason := context.local_data.unreadable_by(request.trained_task):
        raise RefusalError(reason)
    source = context.approved_models.under(bundle := request.bundle(context.tensors))
    _loaded(request, context, source)
    settings = context.local_data.settings
    Served(settings.folder).switch(bundle, source, request.level)
    if settings.consent.statistics:  # rows that come from now on are new to it
        with suppress(OSError):
            take_arrivals(Tally(settings.folder), bundle_id(bundle), context.local_data.store)
    return Reply()


def assess(request: Assess, context: FleetContext) -> Confusions:
    task, local_data, class_of = request.task, context.local_data, class_finder(request.task)
    local_data.admit(task)
    labels = Labels.of(local_data.store, task, request.reserved)
    model = _loaded(request, context, context.approved_models.under(request.bundle(context.tensors)))

    def scored(own: dict[int, str]) -> tuple[np.ndarray, np.ndarray]:
        texts = local_data.store.texts(np.array(list(own)), task.columns)
        found, labels = model.classify(texts, context.callback, local_data.cache), list(own.values())
        right = [class_of(str(each.value)) == label for each, label in zip(found, labels, strict=True)]
        sureness = by_confidence([each.confidence or 0 for each in found], right)
        return confusion_of(task, labels, [each.value for each in found]), sureness

    (fitted, one), (reserved, other) = scored(labels.gold), scored(labels.reserved)
    said = Envelope(unknown=labels.unknown).but(**labels.counts)
    return Confusions(fitted=fitted, reserved=reserved, sureness=one + other, envelope=said)


def _loaded(request: FleetRequest, context: FleetContext, source: Source) -> Predictor:
    with tempfile.TemporaryDirectory(prefix="fewfed-") as scratch:
        unbundle(request.bundle(context.tensors), source, Path(scratch))
        return Predictor(Path(scratch), request.level, threads=context.local_data.settings.thread_count)
