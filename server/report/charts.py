"""A score against what it cost, as coordinates for the page's SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from fewfed.server.report.runs import Run

LEFT, RIGHT, TOP, BOTTOM = 44, 340, 10, 196  # of the plot, in a picture of 360 by 240
_SCORES = {"accuracy": ("Accuracy, %", 100), "pearson": ("Pearson", 1), "loss": ("Training loss", 1)}
_MOST_DOTS = 40
Cost = Callable[[Mapping[str, Any]], float]


@dataclass(frozen=True)
class Series:
    colour: int
    line: str  # SVG points
    band: str  # likewise, of one deviation about the mean
    dots: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    across: str
    up: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]


def energy_note(runs: Sequence[Run]) -> str:
    sources = {part for run in runs for part in run.summary["energy_source"].split("+")}
    measured = "partly modelled" if "modelled" in sources else "measured"
    return "modelled" if sources == {"modelled"} else measured


def charts_of(groups: Mapping[str, Sequence[Run]]) -> list[Chart]:
    """Of the first score that any run has."""
    runs = [run for group in groups.values() for run in group]
    lines = [line for run in runs for line in run.lines]
    score = next((key for key in _SCORES if any(line.get(key) is not None for line in lines)), None)
    costs: dict[str, tuple[Cost, dict[str, float]]] = {  # with units, the smallest first
        "Rounds{}": (lambda line: 1, {"": 1}),
        "Elapsed time, {}": (lambda line: line["wall_s"], {"s": 1, "min": 60, "h": 3600}),
        "Traffic, {}": (
            lambda line: line["bytes_up"] + line["bytes_down"],
            {"kB": 1e3, "MB": 1e6, "GB": 1e9},
        ),
        f"Energy, {{}} ({energy_note(runs)})": (
            lambda line: line["energy_j"],
            {"mJ": 1e-3, "J": 1, "kJ": 1e3},
        ),
    }
    return [_chart(groups, score, title, *cost) for title, cost in costs.items()] if score else []


def _chart(
    groups: Mapping[str, Sequence[Run]], score: str, title: str, cost: Cost, units: dict[str, float]
) -> Chart:
    curves = {
        at: _mean_curve(own)
        for at, group in enumerate(groups.values())
        if (own := [c for run in group if (c := _curve(run, score, cost)).size])
    }
    x, mean, spread = np.hstack(list(curves.values()))
    unit = [next(iter(units)), *(name for name, size in units.items() if x.max() >= 2 * size)][-1]
    across = _ticks(0, max(x.max() / units[unit], 4 if not unit else 1e-9))
    up = _ticks((mean - spread).min(), (mean + spread).max())

    def placed(values: np.ndarray, ticks: np.ndarray, start: float, end: float) -> list[float]:
        return np.interp(values, ticks[[0, -1]], [start, end]).round(1).tolist()

    def points(x: np.ndarray, y: np.ndarray) -> list[tuple[float, float]]:
        return [*zip(placed(x / units[unit], across, LEFT, RIGHT), placed(y, up, BOTTOM, TOP), strict=True)]

    def written(pairs: list[tuple[float, float]]) -> str:
        return " ".join(f"{x},{y}" for x, y in pairs)

    series = [
        Series(
            at,
            written(points(x, mean)),
            written(points(x, mean + spread) + points(x, mean - spread)[::-1]) if spread.any() else "",
            points(x, mean)[-1 if len(x) > _MOST_DOTS else 0 :],
        )
        for at, (x, mean, spread) in curves.items()
    ]
    x_ticks = list(zip(placed(across, across, LEFT, RIGHT), map("{:g}".format, across), strict=True))
    y_ticks = list(zip(placed(up, up, BOTTOM, TOP), map("{:g}".format, up), strict=True))
    return Chart(title.format(unit), _SCORES[score][0], x_ticks, y_ticks, series)


def _curve(run: Run, score: str, cost: Cost) -> np.ndarray:
    """[2, points]. It starts from the zero-shot score, which costs nothing."""
    spent = zip(accumulate(map(cost, run.lines)), run.lines, strict=True)
    points = [(0, run.summary.get(f"zero_shot_{score}")), *((x, line.get(score)) for x, line in spent)]
    return np.array([(x, y * _SCORES[score][1]) for x, y in points if y is not None], float).T


def _mean_curve(curves: Sequence[np.ndarray]) -> np.ndarray:
    """[3, points]: cost, mean and deviation. A run that has ended keeps its last score."""
    if len(curves) == 1:
        return np.vstack([curves[0], np.zeros(curves[0].shape[1])])
    x = np.unique(np.concatenate([curve[0] for curve in curves]))
    x = x[x >= max(curve[0, 0] for curve in curves)]
    scores = np.array([np.interp(x, *curve) for curve in curves])
    return np.array([x, scores.mean(axis=0), scores.std(axis=0, ddof=1)])


def _ticks(low: float, high: float) -> np.ndarray:
    """Round numbers, at most seven, that enclose both."""
    low, high = (low - 1, high + 1) if high - low < 1e-12 else (low, high)
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(size * power for size in (1, 2, 5, 10) if (high - low) / (size * power) <= 5)
    return np.arange(math.floor(low / step), math.ceil(high / step) + 1) * step
