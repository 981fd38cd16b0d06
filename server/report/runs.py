"""What the report reads of a run, finished or not."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewfed.common.errors import InputError
from fewfed.common.models.source import public_name
from fewfed.server.run.costs import totals
from fewfed.server.run.folder import RunFolder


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
