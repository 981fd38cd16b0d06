"""What a person does at the page. Each change is on disk before it is answered."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from fewfed.common.errors import InputError
from fewfed.common.files import acquired
from fewfed.deploy.labelling.labels import Change, Labels, Mark, Origin
from fewfed.deploy.labelling.learner import Learner
from fewfed.deploy.labelling.rows import Row, Rows, Step

log = logging.getLogger(__name__)
CHECK_EVERY = 4  # one row in so many is drawn at random, to estimate the accuracy
_RETRY_S = 20


class Session:
    """Tabs and threads may share it."""

    def __init__(self, rows: Rows, seed: int = 0) -> None:
        self.rows, self.learner, self.labels = rows, Learner(rows, seed), rows.read()
        self.fault: str | None = None  # why the learner has stopped
        self._showing: dict[str, int] = {}  # by tab
        self._changes: list[Change] = []
        self._lock, self._news = threading.RLock(), threading.Event()

    @contextmanager
    def learning(self) -> Iterator[None]:
        """The learner works in a thread while the block runs."""
        stopping = threading.Event()
        thread = threading.Thread(target=self._learn, args=[stopping], name="learner", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            self._news.set()
            thread.join(10)

    def _learn(self, stopping: threading.Event) -> None:
        """Rows can be labelled without it, in a random order, so a failure is shown and tried again."""
        while not stopping.is_set():
            self._news.clear()
            try:
                busy, self.fault = self.learner.step(self.labels), None
            except Exception as error:
                if self.fault != (fault := str(error) or type(error).__name__):
                    log.warning("%s", fault, exc_info=not isinstance(error, InputError))
                self.fault = fault
                stopping.wait(_RETRY_S)
                continue
            if not busy and not stopping.is_set():
                self._news.wait()

    @property
    def ready(self) -> bool:
        learner = self.learner
        return bool(learner.sample or self.fault or len(learner.unusable) >= learner.total)

    def refresh(self) -> Labels:
        """With what other processes have done."""
        with self._lock:
            self.labels = self.rows.read()
            self._news.set()
            return self.labels

    def next_row(self, tab: str) -> tuple[int, Row, Origin] | None:
        """One that no other tab shows, unless only such rows are left. None if there is none, or none yet."""
        with self._lock:
            self._showing.pop(tab, None)
            while self.ready and (picked := self._pick({*self._showing.values()}) or self._pick(set())):
                key, origin = picked
                if row := self.rows.get([key]).get(key):
                    self._showing[tab] = key
                    return key, row, origin
                self.learner.unusable.add(key)
            return None

    def _pick(self, shown: set[int]) -> tuple[int, Origin] | None:
        learner, marks = self.learner, self.labels.marks
        origins = [mark.origin for mark in marks.values() if mark.origin != "data"]
        checking = CHECK_EVERY * (origins.count("random") + 1) <= len(origins) + 1
        taken = {*marks, *shown}
        if not checking and (sample := learner.sample):
            best = sample.best(taken, {*learner.unusable}, learner.fitted.doubt)
            if best is not None:
                return best, "chosen"
        free = (key for key in learner.order if key not in taken and key not in learner.unusable)
        return next(((key, "random") for key in free), None)

    def guesses(self, key: int, most: int = 9) -> list[tuple[str, float]]:
        """The likeliest classes, with their probabilities. A row that is not encoded yet is done next."""
        head, features = self.learner.fitted.head, self.learner.features.get(key)
        if features is None and key in self.rows.keys:
            self.learner.wanted.add(key)
            self._news.set()
        if head is None or features is None:
            return []
        chances = dict(zip(head.classes, head.probabilities(features[None])[0].tolist(), strict=True))
        current = (name for name in self.labels.classes if name in chances)
        return sorted(((name, chances[name]) for name in current), key=lambda pair: -pair[1])[:most]

    def label(
        self, key: int, name: str | None, origin: Origin = "chosen", was: str | None = None, new: bool = False
    ) -> int:
        """None skips the row. `was` is the label that the page showed, and `new` allows a new class."""

        def labelled(labels: Labels) -> Labels:
            if key not in self.rows.keys:
                raise InputError("That row is no longer in the data.")
            labels = labels.with_class(name) if name is not None and new else labels
            label, before = None if name is None else _existing(labels, name), labels.marks.get(key)
            had = before and before.label
            if had not in (was, label):
                raise InputError(
                    f"This row has been {f'labelled {had!r}' if had else 'cleared'} in another tab."
                )
            if had and label is None:
                return labels
            mark = replace(before, label=label, confirmed=bool(was)) if before else Mark(label, origin)
            return labels.with_mark(key, mark)

        return self._change(labelled)

    def add_class(self, name: str) -> int:
        return self._change(lambda labels: labels.with_class(name))

    def rename(self, old: str, new: str) -> int:
        """Into the name of another class, it merges the two."""
        return self._change(lambda labels: labels.renamed(_existing(labels, old), new))

    def remove_class(self, name: str) -> int:
        return self._change(lambda labels: labels.without(_existing(labels, name)))

    def undo(self, change: int) -> tuple[int, Origin] | None:
        """By the number that the change returned. Gives its row, if it was about one alone."""
        if not 0 <= change < len(self._changes):
            raise InputError("There is nothing to undo.")
        undone = self._changes[change]
        self._change(undone.undone)
        marks = [(key, mark.origin) for key, pair in undone.marks.items() for mark in pair if mark]
        return marks[0] if len(undone.marks) == 1 else None

    def finish(self, program: str) -> list[Step]:
        with self._writing() as labels:
            return self.rows.finish(labels, program)

    def _change(self, changed: Callable[[Labels], Labels]) -> int:
        with self._writing() as before:
            self.rows.write(after := changed(before))
            self.labels = after
            self._changes.append(Change.between(before, after))
            self._news.set()
            return len(self._changes) - 1

    @contextmanager
    def _writing(self) -> Iterator[Labels]:
        busy = "Another fewfed is saving labels for these rows. Try again."
        with self._lock, acquired(self.rows.lock, busy, 30):
            self.labels = self.rows.read()
            yield self.labels


def _existing(labels: Labels, name: str) -> str:
    if found := labels.named(name):
        return found
    raise InputError(f"There is no class {name!r} now. It may have been renamed in another tab.")
