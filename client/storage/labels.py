"""A store's labels, as one task sees them."""

from dataclasses import dataclass

from fewfed.client.storage.store import Store
from fewfed.common.data.examples import class_finder, is_reserved, is_unlabelled
from fewfed.common.recipe.schema import Task


@dataclass(frozen=True)
class Labels:
    """Labels are stored as they were given, so one of an unknown class waits for a run that has it."""

    gold: dict[int, str]  # classes by id, of those that a run may learn from
    reserved: dict[int, str]  # of those that are kept back for publishing
    unknown: int
    pool: int
    blank: list[int]  # ids in the pool that were stored with a label, which to this task means none

    @classmethod
    def of(cls, store: Store, task: Task, reserved_share: float | None = None) -> "Labels":
        class_of, unlabelled, stored = class_finder(task), is_unlabelled(task), store.gold()
        blank = [at for at, label in stored.items() if unlabelled(label)]
        stored = {at: label for at, label in stored.items() if not unlabelled(label)}
        known = {at: name for at, label in stored.items() if (name := class_of(label)) is not None}
        reserved = {
            at: name
            for at, name in known.items()
            if reserved_share and is_reserved(store.inputs(at, task.columns), reserved_share)
        }
        gold = {at: name for at, name in known.items() if at not in reserved}
        return cls(gold, reserved, len(stored) - len(known), store.sizes()[0] - len(stored), blank)

    @property
    def counts(self) -> dict[str, int]:
        return {"gold": len(self.gold), "pool": self.pool}
