"""Where a run has got to, saved whole after each round."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields

from fewfed.common.files import FORMAT, write_arrays
from fewfed.common.models.ref import ModelRef
from fewfed.common.protocol.payload import Arrays, Payload
from fewfed.server.clients.pods import Cohort
from fewfed.server.run.folder import RunFolder
from fewfed.server.run.summary import Results, RoundRecord
from fewfed.strategies.core.state import State


@dataclass
class Checkpoint:
    state: State
    stage: int = 0  # its position in the recipe's stages
    lines: int = 0  # of rounds.jsonl
    wall_s: float = 0.0
    results: Results = field(default_factory=Results)  # the summary's figures that are known so far
    cohort: Cohort = field(default_factory=Cohort)

    def save(self, folder: RunFolder, line: RoundRecord | None = None) -> None:
        """The line goes first: one that no checkpoint vouches for is dropped."""
        if line is not None:
            with folder.rounds.open("a") as rounds:
                rounds.write(json.dumps(line) + "\n")
                rounds.flush()
                os.fsync(rounds.fileno())
            self.lines += 1
        state = self.state.packed()
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        values["cohort"] = self.cohort.model_dump()
        stored = Payload({**values, "format": FORMAT, "state": state.fields}, state.arrays)
        write_arrays(folder.checkpoint, stored.to_arrays())

    @classmethod
    def load(cls, folder: RunFolder, ref_of: Callable[[Arrays], ModelRef]) -> "Checkpoint":
        """`ref_of` says which of its job's models the stored arrays are of."""
        stored = folder.read_checkpoint()
        stored.fields["cohort"] = _cohort(stored)
        state = State.unpacked(stored.fields.pop("state"), stored.arrays, ref_of(stored.arrays))
        return cls(state, **stored.fields)


def cohort_of(folder: RunFolder) -> Cohort:
    return _cohort(folder.read_checkpoint())


def _cohort(stored: Payload) -> Cohort:
    """A checkpoint that has none is of a run that began without masks."""
    return Cohort.model_validate(stored.fields.get("cohort", {}))
