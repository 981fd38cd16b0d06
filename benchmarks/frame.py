"""What every benchmark shares: its arguments, resumable runs over seeds, and tables of mean and deviation."""

import argparse
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from benchmarks.sets import RECIPES, folder_of
from fewfed.common.recipe.reading import read_recipe
from fewfed.common.recipe.schema import Recipe
from fewfed.deploy.display import Display
from fewfed.deploy.launch import launch

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads would be metered as work


def add_data_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, help="a folder of SET/{train,test}.parquet; default: the Hub")


def recipe_for(task: str, data: Path | None, overrides: Iterable[str]) -> Recipe:
    folder = folder_of(task, data)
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
        recipe = self.recipe(task, settings, cold=cold)
        with FileLock(self.out / f"{name}.lock"):  # tables made side by side may share a run
            return launch(recipe, self.out / name, engine, resume=True, display=Display())

    def over_seeds(self, name: str, task: str, settings: Sequence[str], usual: int = 1) -> list[dict]:
        return [self.run(f"{name}-{seed}", task, [*settings, f"seed={seed}"]) for seed in self.seeds(usual)]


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
    values = [100 * summary[key] for summary in summaries if summary[key] is not None]
    if not values:
        return ""
    return f"{statistics.mean(values):.1f}" + (
        f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
