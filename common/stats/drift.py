"""Whether a model's latest periods differ from its reference, or from its own first weeks in service.

Shares are compared as Cohen's h, the difference of 2 asin √p, whose standard error depends only on the
numbers of rows. A difference counts if it exceeds a tolerance by several of those errors.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from pydantic import BaseModel

from fewfed.common.stats.serving import Reference, Source, Sums

# In the order in which they are told, since the later ones are often symptoms of the earlier.
Change = Literal["features", "unfamiliar", "mix", "confidence", "unknown", "agreement"]
Tolerances = dict[Change, float]
Excess = dict[Change, np.ndarray]  # positive where it has changed; of the mix, by class

# Against the same days of earlier weeks; and against training or other days, where new users differ more.
CLOSE: Tolerances = {"features": 0.25, "unfamiliar": 0.1, "mix": 0.1, "confidence": 0.15, "agreement": 0.3}
WIDE: Tolerances = {"features": 0.5, "unfamiliar": 0.4, "mix": 0.35, "confidence": 0.3, "agreement": 0.4}
ERRORS = 3.0
_WEEK, _BASELINE_PERIODS = 7, 28
_WINDOWS = (1, 2, 3, _WEEK)  # periods that are pooled, since a small change shows only in many rows
_LATEST = 3  # periods in which a change must still be visible
_UNKNOWN_LABELS = 5

_LABEL = "Label some on the devices with `fewfed device label`, add a class if they need one, and retrain."
_NEW_CLASS = "Add the class to [task.labels], and retrain."
_ADVICE: dict[Change, str] = {
    "features": _LABEL,
    "unfamiliar": _LABEL,
    "mix": "If that is real, retrain, so that the model expects it. If not, label some rows on the devices.",
    "confidence": _LABEL,
    "agreement": "Check those labels, and retrain on them.",
}
_SENSORS = (
    "Check the inputs' units and order. If the change is meant, label new rows on the devices and retrain."
)


class Alert(BaseModel, frozen=True):
    change: Change
    source: Source
    since: int  # the day on which drift was first seen, counted from 1970 in UTC
    what: str  # a sentence
    advice: str

    @property
    def text(self) -> str:
        return f"{self.what} {self.advice}"


@dataclass(frozen=True)
class Means:
    rows: float
    shares: dict[Change, np.ndarray]  # and the mean confidence
    centre: np.ndarray
    variance: float  # summed over the features

    @classmethod
    def of(cls, sums: Sums) -> "Means":
        rows = max(sums.rows, 1)
        parts: dict[Change, list[float]] = {
            "unfamiliar": [sums.unfamiliar],
            "mix": sums.mix,
            "confidence": [sums.confidence],
            "agreement": [sums.agreed],
        }
        centre = np.array(sums.features) / rows
        shares = {change: np.clip(np.array(part) / rows, 0, 1) for change, part in parts.items()}
        return cls(rows, shares, centre, sums.squares / rows - centre @ centre)

    @classmethod
    def expected(cls, reference: Reference) -> "Means":
        known: dict[Change, object] = {"mix": reference.shares, "unfamiliar": reference.unfamiliar}
        shares = {change: np.array(each, ndmin=1) for change, each in known.items() if each is not None}
        return cls(math.inf, shares, np.zeros(1), reference.whitened)

    def shift(self, usual: "Means") -> float | None:
        """Of the mean features, in the usual standard deviations."""
        if usual.variance < 1e-9:
            return None
        return math.sqrt(((self.centre - usual.centre) ** 2).sum() / usual.variance)

    def excess(
        self, usual: "Means", tolerances: Tolerances, proven: Collection[Change | None] = ()
    ) -> Excess:
        """A fall in unfamiliar rows, or a rise in confidence or agreement, is no drift.

        A change that is already `proven` is allowed no margin for chance.
        """
        margin, found = ERRORS * math.sqrt(1 / self.rows + 1 / usual.rows), Excess()
        for change, share in usual.shares.items():
            rise = 2 * (np.arcsin(np.sqrt(self.shares[change])) - np.arcsin(np.sqrt(share)))
            gap = abs(rise) if change == "mix" else rise if change == "unfamiliar" else -rise
            found[change] = gap - tolerances[change] - margin * (change not in proven)
        if (shift := self.shift(usual)) is not None:  # a mean over many features strays less than one does
            gap = shift - tolerances["features"]
            found["features"] = np.array([gap - margin / 2 * ("features" not in proven)])
        return found


class Closed(BaseModel, frozen=True):
    day: int
    sums: Sums
    swing: bool = False  # it raised an alert that passed within a week, so it may be usual for its weekday


class Monitor(BaseModel, frozen=True):
    """Of one source of rows, under one model."""

    source: Source
    baseline: list[Closed] = []  # its first periods, but for any lasting drift from them
    recent: list[Closed] = []
    alert: Alert | None = None

    def after(self, day: int, sums: Sums, reference: Reference) -> "Monitor":
        recent = [*self.recent, Closed(day=day, sums=sums)][-_WEEK:]
        # Of labels, only agreement is summed.
        expected = Reference() if self.source == "labelled" else reference
        found = _changes(recent, self.baseline, expected, standing=self.alert.change if self.alert else None)
        since, alert = self.alert.since if self.alert else day, None
        if found:
            first = min(found, key=lambda each: get_args(Change).index(each.change))
            alert = first.alert(self.source, since, reference)
        elif (unknown := round(sum(each.sums.unknown for each in recent))) >= _UNKNOWN_LABELS:
            what = f"{unknown:,} recent labels are of classes that the model lacks."
            alert = Alert(change="unknown", source=self.source, since=since, what=what, advice=_NEW_CLASS)
        baseline = self.baseline
        if len(baseline) < _BASELINE_PERIODS and all(math.isinf(each.usual.rows) for each in found):
            under_alert = (each for each in recent[:-1] if recent[0].day <= since <= each.day)
            missed = [each for each in under_alert if each not in baseline]
            baseline = [*baseline, *(each.model_copy(update={"swing": True}) for each in missed), recent[-1]]
        return Monitor(source=self.source, baseline=baseline, recent=recent, alert=alert)

    @property
    def latest(self) -> Sums:
        return Sums.total(each.sums for each in self.recent[-_LATEST:])

    def usual(self, reference: Reference) -> Means:
        own = self.baseline and not reference.whitened
        return _pooled(self.baseline) if own else Means.expected(reference)


@dataclass(frozen=True)
class _Finding:
    change: Change
    excess: np.ndarray
    now: Means
    usual: Means

    def sentence(self, source: Source, reference: Reference, where: str) -> str:
        rows = "rows classified" if source == "classified" else "new rows"
        if self.change == "features":
            return f"The {rows} lie {self.now.shift(self.usual):.1f} standard deviations from those {where}."
        at = int(self.excess.argmax())
        now, usual = (f"{each.shares[self.change][at]:.0%}" for each in (self.now, self.usual))
        openings = {
            "unfamiliar": f"{now} of the {rows} are unfamiliar to the model",
            "mix": f"{now} of the {rows} are predicted as {reference.classes[at]!r}",
            "confidence": f"The mean confidence on the {rows} is {now}",
            "agreement": f"The model agrees with {now} of the new labels",
        }
        return f"{openings[self.change]}, against {usual} {where}."

    def alert(self, source: Source, since: int, reference: Reference) -> Alert:
        where = "in training" if math.isinf(self.usual.rows) else "in the model's first weeks"
        what = self.sentence(source, reference, where)
        of_sensors = reference.numbers and self.change in ("features", "unfamiliar")
        advice = _SENSORS if of_sensors else _ADVICE[self.change]
        return Alert(change=self.change, source=source, since=since, what=what, advice=advice)


def difference_from_fleet(
    own: Sums, fleet: Sums, source: Source, reference: Reference, alert: Alert | None
) -> str | None:
    """A sentence on how a device is the odd one out. Its class mix counts only if that has also changed.

    Only a minority of a total can lie over one of its standard deviations from its mean.
    """
    if len(own.mix) != len(fleet.mix) or len(own.features) != len(fleet.features):
        return None
    now, usual = Means.of(own), Means.of(fleet)
    excess = now.excess(usual, WIDE | {"features": 1.0})
    for change in get_args(Change):
        counts = change != "mix" or (alert and alert.change == change)
        if counts and change in excess and excess[change].max() > 0:
            return _Finding(change, excess[change], now, usual).sentence(source, reference, "in the fleet")
    return None


def _changes(
    recent: Sequence[Closed], baseline: Sequence[Closed], reference: Reference, standing: Change | None
) -> list[_Finding]:
    """One that is `standing` needs no fresh proof, so that an alert does not come and go."""
    latest, found = _pooled(recent[-_LATEST:]), []
    for size in sorted({min(size, len(recent)) for size in _WINDOWS}):
        window = recent[-size:]
        days = {each.day for each in window}
        now, earlier = _pooled(window), [each for each in baseline if each.day not in days]
        for usual, tolerances in _comparisons(window, earlier, reference):
            proven = standing if size >= _LATEST else None
            each = [now.excess(one, tolerances, [proven]) for one in usual]
            if size > _LATEST:
                each.append(latest.excess(usual[0], tolerances, get_args(Change)))
            for change in (change for change in each[0] if all(change in one for one in each)):
                if (excess := np.min([one[change] for one in each], axis=0)).max(initial=0) > 0:
                    found.append(_Finding(change, excess, now, usual[0]))
    return found


def _comparisons(
    window: Sequence[Closed], earlier: Sequence[Closed], reference: Reference
) -> list[tuple[list[Means], Tolerances]]:
    """A change counts if the window differs from all of one list: so a weekend must differ from weekends."""
    weekdays = {each.day % _WEEK for each in window}
    alike = [each for each in earlier if each.day % _WEEK in weekdays]
    known = {each.day % _WEEK for each in alike} == weekdays
    trained, steady = Means.expected(reference), [each for each in earlier if not each.swing]
    if not known:
        return [([trained], WIDE), *([([_pooled(steady)], WIDE)] if steady else [])]
    whole_week = [([trained], WIDE)] if len(window) == _WEEK else []
    return [([_pooled(steady), _pooled(alike)], CLOSE), *whole_week]


def _pooled(periods: Sequence[Closed]) -> Means:
    return Means.of(Sums.total(each.sums for each in periods))
