"""`fewfed run --dry-run`: what a run would cost a device, from the work counted on a few of its rows."""

from itertools import chain, cycle
from typing import TypedDict

from fewfed.client.keep.pool import kept_count
from fewfed.common.boards import BOARDS, FLOWER_BYTES, profile_of
from fewfed.common.models.choice import source_for
from fewfed.common.protocol.payload import SERVER
from fewfed.common.recipe.schema import CLOSED_FORM
from fewfed.common.seeds import sample
from fewfed.deploy.workflows.dataset import Dataset
from fewfed.deploy.workflows.run import classifiers_of
from fewfed.strategies.core.stage import Workload
from fewfed.strategies.method import stages_of
from fewfed.strategies.private import Private

_SAMPLE = 8
_ASSUMED_ROWS = 1000  # on a real device, whose data the server cannot see


class DeviceEstimate(TypedDict):
    name: str
    board: str
    rows: int
    flops: int
    time_s: float
    energy_j: float
    bytes_up: int
    bytes_down: int
    memory_bytes: int
    fits: bool


class Estimate(TypedDict):
    rounds: int
    assumed_rows: int | None
    devices: list[DeviceEstimate]
    privacy: str | None  # what would be spent, and whether noise would drown the examples


def estimate(dataset: Dataset) -> Estimate:
    """Every stage is taken to use all its rounds, and every device to have the deepest level."""
    recipe = dataset.recipe
    models = classifiers_of(recipe, source_for(recipe))
    members, rows = models.members, [each.inputs for share in dataset.shares.values() for each in share]
    sampled = [rows[at] for at in sample(len(rows), _SAMPLE, 0, "estimate")]
    costs = [each.flops_per_row(sampled or [each.noise()]) for each in members]
    frozen, scoring, training = map(sum, zip(*costs, strict=True))
    counts = {
        name: (sum(each.label is not None for each in share), len(share))
        for name, share in sorted(dataset.shares.items())
        if name != SERVER
    }
    real = not counts
    torchless = all(each.source.graph or each.source.name in CLOSED_FORM for each in members)
    able = [name for name, board in BOARDS.items() if torchless or not board.light]
    counts = counts or dict.fromkeys(able, (0 if dataset.shares else 16, _ASSUMED_ROWS))
    boards = able if real else recipe.split.board or ["pi4"]
    stages, devices = stages_of(recipe, models.levels), []
    speeds: list[float | None] = [*recipe.split.gflops] or [None]
    memory = round(max(each.worker_bytes(recipe.update.batch) for each in members) + FLOWER_BYTES)
    for (name, (gold, total)), board, gflops in zip(counts.items(), cycle(boards), cycle(speeds)):
        pool, fleet = total - gold, 1 if real else len(counts)
        kept = kept_count(pool, recipe.keep)
        workloads = [
            Workload(recipe, gold, pool, kept, fleet, each.weights().size, each.feature_width)
            for each in members
        ]
        by_member = [[stage.estimate(each) for stage in stages] for each in workloads]
        work, sent, profile = by_member[0], [*chain(*by_member)], profile_of(board, gflops)
        flops = frozen * max((each.read for each in work), default=0)
        flops += sum(scoring * each.scored + training * each.trained for each in work)
        up, down = 4 * round(sum(each.up for each in sent)), 4 * round(sum(each.down for each in sent))
        devices.append(
            DeviceEstimate(
                name=name,
                board=board,
                rows=total,
                flops=round(flops),
                time_s=profile.time_s(flops, up + down),
                energy_j=profile.energy_j(flops, up + down),
                bytes_up=up,
                bytes_down=down,
                memory_bytes=memory,
                fits=memory <= profile.memory_bytes,
            )
        )
    rounds = sum(stage.most_rounds for stage in stages)
    held, width = [] if real else [*counts.values()], members[0].feature_width
    privacy = stages[0].forecast(held, width) if isinstance(stages[0], Private) else None
    return Estimate(
        rounds=rounds, assumed_rows=_ASSUMED_ROWS if real else None, devices=devices, privacy=privacy
    )
