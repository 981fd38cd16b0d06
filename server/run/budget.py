"""Whether a run can afford another round."""

from collections.abc import Mapping, Sequence
from typing import Any

from fewfed.common.recipe.schema import Recipe


def exhausted(recipe: Recipe, lines: Sequence[Mapping[str, Any]], wall_s: float, stage: str) -> str | None:
    """The budget that one more round like the last would break.

    Time is the boards' modelled time where the recipe names a board, and the clock's where it does not.
    """
    budget = recipe.budget
    like_next = lines[-1] if lines and lines[-1]["stage"] == stage else {}
    clock = "modelled_s" if recipe.split.board else "wall_s"
    spent_s = sum(line["modelled_s"] for line in lines) if recipe.split.board else wall_s
    if budget.time_s and spent_s + like_next.get(clock, 0) > budget.time_s:
        return "time budget"
    if (
        budget.energy_j
        and sum(line["energy_j"] for line in lines) + like_next.get("energy_j", 0) > budget.energy_j
    ):
        return "energy budget"
    return None
