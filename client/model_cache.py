"""Keeps classifiers loaded between requests."""

from fewfed.common.backends.torch.classifier import Classifier
from fewfed.common.models.encoder import Counter
from fewfed.common.models.kinds import build_classifier
from fewfed.common.models.source import Source
from fewfed.common.recipe.schema import Task, Tune

_ROOM = 2  # a device's own level and one that it leads, which is what placing it allows for


class ModelCache:
    """Of one run at a time: its model, at the depths last asked for.

    Devices in one process have a `shared` shelf, which keeps every depth.
    """

    def __init__(self, *, shared: bool = False) -> None:
        self.work, self._shared = Counter(), shared
        self._run: tuple[Source, Task, Tune] | None = None
        self.held: dict[int | None, Classifier] = {}  # the least recently used first

    def holding(self, source: Source, task: Task, tune: Tune) -> Classifier | None:
        if self._run != (source, task, tune.at(None)) or tune.depth not in self.held:
            return None
        classifier = self.held[tune.depth] = self.held.pop(tune.depth)
        return classifier

    def load(self, source: Source, task: Task, tune: Tune) -> Classifier:
        """Makes room before the next is in memory too."""
        if self._run != (source, task, tune.at(None)):
            self._run, self.held = (source, task, tune.at(None)), {}
        if not self._shared and len(self.held) == _ROOM:
            del self.held[next(iter(self.held))]
        classifier = self.held[tune.depth] = build_classifier(source, task, tune)
        classifier.work = self.work
        return classifier

    def flops(self) -> int:
        return self.work.flops
