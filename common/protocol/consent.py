"""What a device's owner lets the server read. The device enforces it, and tells the server of it."""

from typing import Annotated

from pydantic import Field

from fewfed.common.recipe.schema import Delta, PositiveOrNone, Section

SMALLEST_POD = 3  # of two devices, each can subtract itself from the total
ALL = "all"
Key = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]  # an X25519 public key
_Verb = Annotated[str, Field(pattern="^[a-z_]{1,40}$")]


class Consent(Section):
    min_pod: Annotated[int, Field(ge=SMALLEST_POD)] = SMALLEST_POD
    allow_clear: list[_Verb] = Field(default=[])  # or ALL
    pod_mates: list[Key] = Field(default=[])  # the only devices that may share its pod, if any are given
    # The device's budget of differential privacy, over all runs. With one, nothing leaves it without noise.
    epsilon: PositiveOrNone = None
    delta: Delta = 1e-6
    statistics: bool = True  # whether it keeps sums of what it serves, and adds them to masked totals

    def allows_clear(self, verb: str) -> bool:
        return bool({verb, ALL} & set(self.allow_clear))

    def accepts(self, mate: str | None) -> bool:
        return not self.pod_mates or mate in self.pod_mates

    def lifted_unsaid(self, before: "Consent") -> list[str]:
        """For each safeguard that this lifts only by leaving it out, a line of TOML that would say so."""
        usual = {"min_pod": SMALLEST_POD, "pod_mates": [], "epsilon": "inf", "delta": self.delta}
        usual |= {"statistics": "true"}
        unsaid = (key for key in usual if key not in self.model_fields_set)
        return [f"{key} = {usual[key]}" for key in unsaid if getattr(before, key) != getattr(self, key)]
