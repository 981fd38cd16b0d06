"""The verbs that belong to no run: score a finished model, and serve one."""

import tempfile
from pathlib import Path

import numpy as np

from fewfed.client.held.holdings import Holdings
from fewfed.client.held.labels import Labels
from fewfed.client.held.served import Served
from fewfed.client.library import Library
from fewfed.client.refusal import RefusalError
from fewfed.common.messages import Packet
from fewfed.common.models.bundle import unbundle
from fewfed.common.models.features import Watcher
from fewfed.common.models.model import Predictor
from fewfed.common.models.source import Source
from fewfed.common.recipe.schema import Task
from fewfed.common.tally import tally_of


def publish(request: Packet, holdings: Holdings, library: Library, watcher: Watcher) -> Packet:
    """A model that would not load, or could not read the rows, is refused, and the one in service stays."""
    if reason := holdings.unreadable_by(Task.model_validate(request.fields["model"]["task"])):
        raise RefusalError(reason)
    source, level = library.under(request), request.fields["level"]
    _loaded(request, source, level)
    Served(holdings.settings.folder).switch(request, source, level)
    return Packet()


def assess(request: Packet, holdings: Holdings, library: Library, watcher: Watcher) -> Packet:
    """Tallies under the request's `task`: of the gold labels that runs may fit, and of the reserved ones."""
    task = Task.model_validate(request.fields["task"])
    holdings.admit(task)
    labels = Labels.of(holdings.store, task, request.fields["reserved"])
    model = _loaded(request, library.under(request), request.fields["level"])
    tallies = {}
    for side, own in {"fitted": labels.gold, "reserved": labels.reserved}.items():
        texts = holdings.store.texts(np.array(list(own)), task.columns)
        predictions = [name for name, _ in model.classify(texts, watcher, holdings.cache)]
        tallies[side] = tally_of(task, list(own.values()), predictions)
    return Packet({"unknown": labels.unknown}, tallies)


def _loaded(bundle: Packet, source: Source, level: int | None) -> Predictor:
    with tempfile.TemporaryDirectory(prefix="fewfed-") as scratch:
        unbundle(bundle, source, Path(scratch))
        return Predictor(Path(scratch), level)
