"""The fields of rounds.jsonl and summary.json. The manual says what each means."""

from typing import Any, TypedDict


class Costs(TypedDict):
    device_cpu_s: float
    flops: int
    bytes_up: int
    bytes_down: int
    energy_j: float
    energy_source: str
    modelled_s: float
    peak_rss_bytes: int | None


class RoundRecord(Costs):
    """A round that was tested has the other scores too."""

    format: int
    round: int
    stage: str
    stage_round: int
    most_rounds: int
    loss: float | None
    held_out_score: float | None
    trial: list[int] | None
    leaders: dict[str, list[str]] | None
    accuracy: float | None
    macro_f1: float | None
    wall_s: float
    pseudo_coverage: float | None
    pseudo_accuracy: float | None
    devices: list[dict[str, Any]]
    server: dict[str, Any] | None


class Results(TypedDict, total=False):
    """What a run finds as it goes. In a summary, what does not apply is None."""

    accuracy: float | None
    macro_f1: float | None
    zero_shot_accuracy: float | None
    zero_shot_macro_f1: float | None
    gold_only_accuracy: float | None
    gold_only_macro_f1: float | None
    calibration_error: float | None
    confusion: list[list[int]] | None
    set_aside: list[dict[str, float]] | None
    matthews: float | None
    f1: float | None
    pearson: float | None
    spearman: float | None
    mean_error: float | None
    estimated_accuracy: float | None
    estimated_accuracy_interval: list[float] | None
    class_shares: list[float] | None
    tuning_kept: bool | None
    tuned_levels: list[int] | None
    at_chance: bool | None
    deepening: dict[str, Any] | None
    epsilon: float | None
    delta: float | None
    stopped_by: str | None
    personal_models: dict[str, float] | None
    unseen_owners: dict[str, Any] | None
    publication: dict[str, Any] | None
    levels: dict[str, "LevelResults"] | None


class LevelResults(Results, total=False):
    """A summary adds the level's costs."""

    serves: int
    devices: int


class Summary(Results, Costs):
    format: int
    method: str
    test_rows: int
    classes: list[str]
    rounds: int
    wall_s: float
    devices_joined: int
    devices_contributed: int
    masked: bool
    model_sha256: str
