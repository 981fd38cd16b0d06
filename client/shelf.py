"""Keeps classifiers loaded between requests. Devices in one process share a shelf."""

from fewfed.common.models.classifier import Classifier
from fewfed.common.models.kinds import build_classifier
from fewfed.common.models.source import Source
from fewfed.common.models.work import Counter
from fewfed.common.recipe.schema import Task, Tune


class Shelf:
    """Of one run at a time: its model, at each depth that has been asked for."""

    def __init__(self) -> None:
        self.work = Counter()
        self._run: tuple[Source, Task, Tune] | None = None
        self.held: dict[int | None, Classifier] = {}

    def holding(self, source: Source, task: Task, tune: Tune) -> Classifier | None:
        return self.held.get(tune.depth) if self._run == (source, task, tune.at(None)) else None

    def load(self, source: Source, task: Task, tune: Tune) -> Classifier:
        if self._run != (source, task, tune.at(None)):
            self._run, self.held = (source, task, tune.at(None)), {}  # before the next is in memory too
        classifier = self.held[tune.depth] = build_classifier(source, task, tune)
        classifier.work = self.work
        return classifier

    def flops(self) -> int:
        return self.work.flops
