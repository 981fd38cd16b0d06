"""Rows, and the state of the labelling, as the page's JSON. Keys are text, since they outgrow its numbers."""

import json
import math
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np

from fewfed.common.data.pictures import for_browser
from fewfed.deploy.labelling.labels import Origin
from fewfed.deploy.labelling.learner import FEWEST_CHECKS
from fewfed.deploy.labelling.rows import Row
from fewfed.deploy.labelling.session import CHECK_EVERY, Session

Json = dict[str, Any]
MOST_LISTED = 48
_CHARACTERS, _BRIEF_CHARACTERS = 20_000, 240
_CELLS, _BRIEF_CELLS = 200, 6
_PLOTS, _BRIEF_PLOTS = 16, 3
_POINTS = 512
_ABOUT, _ABOUT_CHARACTERS = 6, 80
_RANGE_ROWS = 64


class Views:
    def __init__(self, session: Session) -> None:
        self._session, self._task = session, session.rows.task

    def status(self) -> Json:
        session, learner = self._session, self._session.learner
        labels, fitted = session.labels, learner.fitted
        return {
            "rows": len(session.rows.keys),
            "unusable": len(learner.unusable),
            "encoded": [learner.passed, learner.total],
            "ready": session.ready,
            "fault": session.fault,
            "fitting": not (learner.is_current(labels) or session.fault or not learner.sample),
            "classes": [[name, labels.counts[name]] for name in labels.classes],
            "labelled": len(labels.given),
            "skipped": len(labels.marks) - len(labels.given),
            "doubtful": len(self._doubtful()),
            "estimate": fitted.estimate and asdict(fitted.estimate),
            "checks": [fitted.checks, FEWEST_CHECKS, CHECK_EVERY],
            "idle_labels": fitted.idle_labels,
            "notes": session.rows.notes,
        }

    def row(self, key: int, row: Row, origin: Origin) -> Json:
        about = [(name, _cut(cell, _ABOUT_CHARACTERS)) for name, cell in row.about.items() if cell.strip()]
        shown = {"origin": origin, "about": about[:_ABOUT], "guesses": self._session.guesses(key)}
        return self._row(key, row, brief=False) | shown

    def groups(self) -> list[Json]:
        sample = self._session.learner.sample
        groups = sample.groups if sample else []
        return [{"share": share, "rows": self._listed(keys)} for share, keys in groups]

    def listing(self, which: str, query: str) -> Json:
        """`query` is the words to search for, or the class whose rows are wanted."""
        session, marks = self._session, self._session.labels.marks
        if which == "search":
            keys = session.rows.search(query.casefold().split(), MOST_LISTED + 1)
        elif which == "doubtful":
            keys = self._doubtful()
        elif which == "skipped":
            keys = [key for key in reversed([*marks]) if not marks[key].label]
        else:
            keys = [key for key, label in reversed(session.labels.given.items()) if query in ("", label)]
        return {"rows": self._listed(keys[:MOST_LISTED]), "more": len(keys) > MOST_LISTED}

    def _doubtful(self) -> list[int]:
        """But for those that have been looked at since the last fit."""
        fitted, marks = self._session.learner.fitted, self._session.labels.marks
        return [key for key in fitted.doubtful if marks.get(key) == fitted.labels.marks[key]]

    def _listed(self, keys: list[int]) -> list[Json]:
        return [self._row(key, row, brief=True) for key, row in self._session.rows.get(keys).items()]

    def _row(self, key: int, row: Row, *, brief: bool) -> Json:
        label, task = self._session.labels.given.get(key), self._task
        suggested = self._session.learner.fitted.doubtful.get(key)
        suggested = suggested if suggested != label else None
        shown: Json = {"key": str(key), "label": label, "suggested": suggested}
        cells = dict(zip(task.columns, row.inputs, strict=True))
        if task.kind == "image":
            return shown | {"image": for_browser(row.inputs[0], whole=not brief)}
        if task.kind != "numbers":
            most = _BRIEF_CHARACTERS if brief else _CHARACTERS
            return shown | {"texts": [(name, _cut(cell, most)) for name, cell in cells.items() if cell]}
        series = [name for name in cells if (task.length or 1) > 1 and name not in task.categories]
        values = [(name, self._value(name, cell)) for name, cell in cells.items() if name not in series]
        plots = [self._plot(name, cells[name]) for name in series[: _BRIEF_PLOTS if brief else _PLOTS]]
        return shown | {"values": values[: _BRIEF_CELLS if brief else _CELLS], "plots": plots}

    def _value(self, name: str, cell: str) -> str:
        if name in self._task.categories:
            return _cut(cell, _ABOUT_CHARACTERS)
        [number] = json.loads(cell)
        return "" if math.isnan(number) else f"{number:.10g}"

    def _plot(self, name: str, cell: str) -> Json:
        """On a scale that most rows share, so that a faint signal looks faint."""
        values = np.array(json.loads(cell), float)
        if len(values) > _POINTS:  # each part's ends, so that a spike still shows
            parts = np.array_split(values, _POINTS // 2)
            values = np.array([(np.fmin.reduce(part), np.fmax.reduce(part)) for part in parts]).ravel()
        known = [*values[np.isfinite(values)], *self._usual_ranges[name]]
        points = [float(f"{value:.7g}") if math.isfinite(value) else None for value in values]
        return {"name": name, "points": points, "low": min(known, default=0), "high": max(known, default=0)}

    @cached_property
    def _usual_ranges(self) -> dict[str, list[float]]:
        rows = self._session.rows.get(self._session.learner.order[:_RANGE_ROWS]).values()
        ranges = {}
        for at, name in enumerate(self._task.columns):
            if name not in self._task.categories:
                values = np.array([json.loads(row.inputs[at]) for row in rows], float)
                known = values[np.isfinite(values)]
                ranges[name] = np.quantile(known, [0.01, 0.99]).tolist() if known.size else []
        return ranges


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}…"
