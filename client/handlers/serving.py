"""The verbs that belong to no run: score a finished model, and serve one."""

import tempfile
from pathlib import Path

import numpy as np

from fewfed.client.approved_models import ApprovedModels
from fewfed.client.refusal import RefusalError
from fewfed.client.storage.labels import Labels
from fewfed.client.storage.local_data import LocalData
from fewfed.client.storage.served import Served
from fewfed.common.models.bundle import unbundle
from fewfed.common.models.features import ProgressCallback
from fewfed.common.models.model import Predictor
from fewfed.common.models.source import Source
from fewfed.common.protocol.payload import Payload
from fewfed.common.recipe.schema import Task
from fewfed.common.stats.confusion import confusion_of


def publish(
    request: Payload, local_data: LocalData, approved_models: ApprovedModels, callback: ProgressCallback
) -> Payload:
    """A model that would not load, or could not read the rows, is refused, and the one in service stays."""
    if reason := local_data.unreadable_by(Task.model_validate(request.fields["model"]["task"])):
        raise RefusalError(reason)
    source, level = approved_models.under(request), request.fields["level"]
    _loaded(request, source, level)
    Served(local_data.settings.folder).switch(request, source, level)
    return Payload()


def assess(
    request: Payload, local_data: LocalData, approved_models: ApprovedModels, callback: ProgressCallback
) -> Payload:
    """Tallies under the request's `task`: of the gold labels that runs may fit, and of the reserved ones."""
    task = Task.model_validate(request.fields["task"])
    local_data.admit(task)
    labels = Labels.of(local_data.store, task, request.fields["reserved"])
    model = _loaded(request, approved_models.under(request), request.fields["level"])
    confusions = {}
    for side, own in {"fitted": labels.gold, "reserved": labels.reserved}.items():
        texts = local_data.store.texts(np.array(list(own)), task.columns)
        predictions = [name for name, _ in model.classify(texts, callback, local_data.cache)]
        confusions[side] = confusion_of(task, list(own.values()), predictions)
    return Payload({"unknown": labels.unknown}, confusions)


def _loaded(bundle: Payload, source: Source, level: int | None) -> Predictor:
    with tempfile.TemporaryDirectory(prefix="fewfed-") as scratch:
        unbundle(bundle, source, Path(scratch))
        return Predictor(Path(scratch), level)
