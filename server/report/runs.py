"""What the report reads of a run, finished or not, and the parts of the page that are of one run."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fewfed.common.errors import InputError
from fewfed.common.models.source import public_name
from fewfed.common.stats.measures import class_scores, confused_pairs, weakest
from fewfed.server.run.costs import totals
from fewfed.server.run.folder import RunFolder

MOST_WRONG_ROWS = 200
_MOST_DEVICES = 40
_MOST_MATRIX_CLASSES = 24
_MOST_MISTAKES = 12
_STRAGGLER = 2  # times the round's usual device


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
        times = {
            each["name"]: sum(cost.get(clock, 0) for cost in each["phases"].values())
            for each in line["devices"]
        }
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
    blank = dict.fromkeys(["cpu_s", "flops", "bytes_up", "bytes_down", "energy_j"], 0)
    sums: dict[str, dict[str, float]] = defaultdict(lambda: dict(blank))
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
    scores, many = class_scores(matrix, names), len(names) > _MOST_MATRIX_CLASSES
    return {
        "names": names,
        "scores": weakest(scores, len(names)) if many else scores,
        "shown": _MOST_MISTAKES if many else len(names),
        "matrix": None if many else matrix.tolist(),
        "mistakes": confused_pairs(matrix, names)[:_MOST_MISTAKES],
    }
