"""What every benchmark shares: its arguments, resumable runs over seeds, and tables of mean and deviation."""

import argparse
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from filelock import FileLock

from benchmarks.sets import RECIPES, folder_of, held_out, rows_of, write_set
from fewfed.common.errors import RunError
from fewfed.common.recipe.reading import read_recipe, recipe_text
from fewfed.common.recipe.schema import Recipe
from fewfed.common.seeds import sample, seed_of
from fewfed.deploy.cli.display import Display
from fewfed.deploy.workflows.run import launch
from fewfed.server.run.folder import RunFolder

RATES = [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0]
TUNING_SEED = 100

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads would be metered as work


def add_data_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, help="a folder of SET/{train,test}.parquet; default: the Hub")


def recipe_for(task: str, data: Path | None, overrides: Iterable[str]) -> Recipe:
    """`task` names a recipe, whose last part names the set."""
    folder = folder_of(Path(task).name, data)
    files = [f"data.{part}={folder / part}.parquet" for part in ("train", "test")]
    return read_recipe(RECIPES / f"{task}.toml", [*files, *overrides])


@dataclass(frozen=True)
class Bench:
    data: Path | None
    out: Path
    paper_scale: bool
    most_seeds: int | None
    overrides: list[str]

    def seeds(self, usual: int) -> range:
        return range(self.most_seeds or (3 if self.paper_scale else usual))

    def recipe(self, task: str, settings: Iterable[str], *, cold: bool = False) -> Recipe:
        """Runs share one cache, unless they are `cold`, as those whose costs are compared must be."""
        cache = [] if cold else [f"cache.folder={self.out / 'cache'}", "cache.limit_bytes=30_000_000_000"]
        return recipe_for(task, self.data, ["data.test_every=0", *cache, *settings, *self.overrides])

    def run(
        self, name: str, task: str, settings: Iterable[str], *, cold: bool = False, engine: str = "inline"
    ) -> dict:
        """The summary of `out/name`, which is run, resumed or only read."""
        print(f"== {name}", file=sys.stderr)
        recipe, folder = self.recipe(task, settings, cold=cold), RunFolder(self.out / name)
        with FileLock(self.out / f"{name}.lock"):  # tables made side by side may share a run
            stamp = self.out / f"{name}.toml"  # spares a finished run the reading of its data
            if folder.summary.exists() and stamp.exists() and stamp.read_text() == recipe_text(recipe):
                return folder.read_summary()
            summary = launch(recipe, folder.path, engine, resume=True, observer=Display())
            stamp.write_text(recipe_text(recipe))
            return summary

    def over_seeds(self, name: str, task: str, settings: Sequence[str], usual: int = 1) -> list[dict]:
        return [self.run(f"{name}-{seed}", task, [*settings, f"seed={seed}"]) for seed in self.seeds(usual)]

    def curve(self, name: str, task: str, settings: Sequence[str]) -> dict[int, float]:
        """A run's test scores by round of its last stage. A run that diverged scores 0."""
        name = named(name, settings)
        try:
            self.run(name, task, settings)
        except RunError:
            return {1: 0.0}
        lines = RunFolder(self.out / name).read_rounds()
        last = [line for line in lines if line["stage"] == lines[-1]["stage"]]
        return {line["stage_round"]: line["accuracy"] for line in last if line["accuracy"] is not None}

    def cut(self, task: str, train_rows: int, test_rows: int) -> "Bench":
        """At small scale, a bench with a fixed sample of the set, in file order, which is quicker to read."""
        if self.paper_scale:
            return self
        data = self.out / f"data-{train_rows}-{test_rows}"
        if not (data / task / "test.parquet").exists():
            train, test = (rows_of(folder_of(task, self.data), part) for part in ("train", "test"))
            parts = [(train, train_rows), (test, test_rows)]
            write_set(
                data / task, *([rows[at] for at in sample(len(rows), most, 0, "cut")] for rows, most in parts)
            )
        return replace(self, data=data)

    def tuning(self, task: str) -> "Bench":
        """A bench whose test rows are a fifth of this one's train rows."""
        data = self.out / f"tuning-{self.data.name if self.data else 'data'}"
        if not (data / task / "test.parquet").exists():
            write_set(data / task, *held_out(rows_of(folder_of(task, self.data), "train")))
        return replace(self, data=data, out=self.out / "tuning")


def named(group: str, settings: Sequence[str]) -> str:
    """A run's name, for settings too long to spell out in one."""
    return f"{group}/{seed_of(list(settings)):x}"


def climb(score: Callable[[float], float], grid: Sequence[float], start: float) -> float:
    """The grid's best value, found by walking uphill from `start` until both neighbours are worse."""
    at, score = grid.index(start), cache(score)
    while True:
        near = [each for each in (at, at - 1, at + 1) if 0 <= each < len(grid)]
        if (best := max(near, key=lambda each: score(grid[each]))) == at:
            return grid[at]
        at = best


def tuned(
    score: Callable[[list[str]], float], knobs: Mapping[str, tuple[Sequence[float], float]]
) -> list[str]:
    """Settings for keys that each have a grid and a start. They are climbed in turn, once."""
    values = {key: start for key, (_, start) in knobs.items()}

    def settings(changes: Mapping[str, float]) -> list[str]:
        return [f"{key}={value}" for key, value in {**values, **changes}.items()]

    for key, (grid, start) in knobs.items():
        values[key] = climb(lambda value, key=key: score(settings({key: value})), grid, start)
    return settings({})


def mean_curve(curves: Sequence[Mapping[int, float]]) -> dict[int, float]:
    return {at: statistics.mean(curve.get(at, 0) for curve in curves) for at in max(curves, key=len)}


def final(curve: Mapping[int, float]) -> float:
    """The mean of the last three scores, since one swings with the devices sampled."""
    return statistics.mean(list(curve.values())[-3:])


def rounds_to(level: float, curve: Mapping[int, float]) -> int | None:
    return next((at for at, score in curve.items() if score >= level - 1e-9), None)


def main(description: str | None, tables: Mapping[str, Callable[[Bench], None]]) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--table", action="append", choices=list(tables), help="default: all of them")
    add_data_argument(parser)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/benchmarks"), help="a stopped benchmark resumes here"
    )
    parser.add_argument("--scale", choices=["small", "paper"], default="small")
    parser.add_argument("--seeds", type=int, help="default: as the manual's table")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="applied to every run"
    )
    parser.add_argument("--jobs", type=int, default=1, help="tables made at once, on one thread each")
    arguments = parser.parse_args()
    out = arguments.out.resolve() / arguments.scale
    overrides = arguments.set if arguments.jobs == 1 else ["threads=1", *arguments.set]
    bench = Bench(arguments.data, out, arguments.scale == "paper", arguments.seeds, overrides)
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for table in [pool.submit(tables[name], bench) for name in arguments.table or tables]:
            table.result()


def percent(summaries: Sequence[Mapping], key: str) -> str:
    return spread(summary[key] for summary in summaries if summary[key] is not None)


def spread(fractions: Iterable[float]) -> str:
    """Mean and deviation, in percent."""
    values = [100 * fraction for fraction in fractions]
    if not values:
        return ""
    return f"{statistics.mean(values):.1f}" + (
        f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def plot(path: Path, panels: Mapping[tuple[str, str], Mapping[str, Mapping[float, float]]]) -> None:
    """Panels side by side, by their axes' labels, each with named lines over a logarithmic x."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.8 * len(panels), 3), layout="constrained")
    for axes, ((across, up), lines) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for name, line in lines.items():
            axes.plot(list(line), list(line.values()), marker="o", label=name)
        axes.set(xscale="log", xlabel=across, ylabel=up, ylim=(0, None))
        axes.legend(fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
    print(f"Plot: {path}\n")
