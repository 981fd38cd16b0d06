"""The report: what it reads of a run, finished or not, its charts as coordinates for SVG, and the page."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from rich.filesize import decimal

from fewfed.common.errors import InputError
from fewfed.common.files import write_atomically
from fewfed.common.models.source import public_name
from fewfed.common.pages import render
from fewfed.common.stats.measures import class_scores
from fewfed.common.wording import duration
from fewfed.server.run.costs import totals
from fewfed.server.run.folder import RunFolder

_MOST_DEVICES = 40
_MOST_MATRIX_CLASSES = 24
_STRAGGLER = 2  # times the round's usual device
LEFT, RIGHT, TOP, BOTTOM = 44, 340, 10, 196  # of the plot, in a picture of 360 by 240
_SCORES = {"accuracy": ("Accuracy, %", 100), "pearson": ("Pearson", 1), "loss": ("Training loss", 1)}
_BYTES, _JOULES = {"kB": 1e3, "MB": 1e6, "GB": 1e9}, {"mJ": 1e-3, "J": 1, "kJ": 1e3}
_MOST_DOTS = 40
Cost = Callable[[Mapping[str, Any]], float]


@dataclass(frozen=True)
class Run:
    name: str
    recipe: dict[str, Any]
    lines: list[dict[str, Any]]
    summary: dict[str, Any]  # of an unfinished run, only its costs so far
    finished: bool

    @classmethod
    def read(cls, path: Path) -> "Run":
        folder = RunFolder(path)
        if not (folder.summary.exists() or folder.checkpoint.exists()):
            raise InputError(f"{path} is not a run folder. Give the folder that `fewfed run --out` wrote.")
        recipe, lines, finished = folder.read_recipe(), folder.read_rounds(), folder.summary.exists()
        wall_s = sum(line["wall_s"] for line in lines)
        summary = folder.read_summary() if finished else totals(lines) | {"wall_s": wall_s}
        return cls(path.resolve().name, recipe, lines, summary, finished)

    @property
    def shareable_recipe(self) -> dict[str, Any]:
        """With files by their names alone."""

        def bare(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: each if key == "task" else bare(each) for key, each in value.items()}
            return public_name(value) if isinstance(value, str) else value

        return bare(self.recipe)


def by_recipe(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Runs that differ only in their seed, under a name for them all."""
    alike = defaultdict(list)
    for run in runs:
        alike[repr(run.recipe | {"seed": None})].append(run)
    named: dict[str, list[Run]] = {}
    for group in alike.values():
        seeds = f", {len(group)} seeds" if len(group) > 1 else ""
        name = f"{group[0].name}: {group[0].recipe['method']}{seeds}"
        named[f"{name} ({len(named) + 1})" if name in named else name] = group
    return named


def timeline(run: Run) -> dict[str, Any]:
    """Each round is as wide as its slowest device. Of a large fleet, it shows those with most trouble."""
    clock = "modelled_s" if run.recipe.get("split", {}).get("board") else "time_s"
    bars, start = defaultdict(list), 0.0
    for line in run.lines:
        costs = {each["name"]: each["phases"].values() for each in line["devices"]}
        times = {name: sum(cost.get(clock, 0) for cost in own) for name, own in costs.items()}
        width, usual = max([1e-6, *times.values()]), float(np.median([*times.values()] or [0]))
        for record in line["devices"]:
            seconds = times[record["name"]]
            late = "work_done" in record or (seconds > _STRAGGLER * usual and seconds > 0.05)
            state = "out" if record["excluded"] else "slow" if late else "fine"
            share = f", {record['work_done']:.0%} of its work" if "work_done" in record else ""
            outcome = record["excluded"] or f"{seconds:.3g} s{share}"
            title = f"Round {line['round']}, {line['stage']}: {outcome}"
            length = width if state == "out" else seconds
            bars[record["name"]].append({"start": start, "width": length, "state": state, "title": title})
        start += width
    worst = sorted(bars, key=lambda name: -sum(bar["state"] != "fine" for bar in bars[name]))[:_MOST_DEVICES]
    reasons = Counter(each["excluded"] for line in run.lines for each in line["devices"] if each["excluded"])
    return {
        "devices": {name: bars[name] for name in sorted(worst)},
        "hidden": len(bars) - len(worst),
        "total_s": start,
        "modelled": clock == "modelled_s",
        "reasons": reasons.most_common(5),
    }


def phases(run: Run) -> dict[str, dict[str, float]]:
    """Summed over devices, the dearest in CPU first."""
    keys = "cpu_s", "flops", "bytes_up", "bytes_down", "energy_j"
    sums: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(keys, 0))
    for record in (record for line in run.lines for record in line["devices"]):
        for phase, cost in record["phases"].items():
            sums[phase] = {key: total + cost.get(key, 0) for key, total in sums[phase].items()}
    return dict(sorted(sums.items(), key=lambda item: -item[1]["cpu_s"]))


def classes(run: Run) -> dict[str, Any] | None:
    if not run.summary.get("confusion"):
        return None
    names, cells = run.summary["classes"], run.summary["confusion"]
    matrix = np.zeros((len(names), len(names)), int)
    for truth, predicted, count in cells:
        matrix[truth, predicted] = count
    mistakes = sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])
    return {
        "names": names,
        "scores": class_scores(matrix, names),
        "matrix": matrix.tolist() if len(names) <= _MOST_MATRIX_CLASSES else None,
        "mistakes": mistakes[:_MOST_MATRIX_CLASSES],
    }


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
    return "measured" if "modelled" not in sources else "partly modelled" if len(sources) > 1 else "modelled"


def charts_of(groups: Mapping[str, Sequence[Run]]) -> list[Chart]:
    """Of the first score that any run has."""
    runs = [run for group in groups.values() for run in group]
    scored = {key for run in runs for line in run.lines for key in _SCORES if line.get(key) is not None}
    score = next((key for key in _SCORES if key in scored), None)
    costs: dict[str, tuple[Cost, dict[str, float]]] = {  # with units, the smallest first
        "Rounds{}": (lambda line: 1, {"": 1}),
        "Elapsed time, {}": (lambda line: line["wall_s"], {"s": 1, "min": 60, "h": 3600}),
        "Traffic, {}": (lambda line: line["bytes_up"] + line["bytes_down"], _BYTES),
        f"Energy, {{}} ({energy_note(runs)})": (lambda line: line["energy_j"], _JOULES),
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


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\n<title>fewfed: " in file.read(1000)


def write_report(folders: Sequence[Path], output: Path) -> None:
    runs = list(map(Run.read, dict.fromkeys(folder.resolve() for folder in folders)))
    groups = by_recipe(runs)
    page = render(
        "report.html",
        runs=runs,
        groups=groups,
        plots=charts_of(groups),
        charts={"LEFT": LEFT, "RIGHT": RIGHT, "BOTTOM": BOTTOM, "energy_note": energy_note},
        details={"timeline": timeline, "phases": phases, "classes": classes},
        mean=_mean,
        percent=_percent,
        duration=duration,
        size=lambda count: decimal(round(count)),
        toml=tomli_w.dumps,
    )
    write_atomically(output, page.encode())


def _mean(runs: Sequence[Run], key: str) -> float:
    return statistics.mean(run.summary[key] for run in runs)


def _percent(runs: Sequence[Run], key: str) -> str:
    values = [100 * run.summary[key] for run in runs if run.summary.get(key) is not None]
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{spread}" if values else "-"
