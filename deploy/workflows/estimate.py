"""`fewfed run --dry-run`: what a run would cost a device, from the work counted on a few of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
from rich.filesize import decimal

from fewfed.client.handlers.life import RELAYED_EXAMPLES
from fewfed.client.keep.pool import kept_count
from fewfed.common.backends.torch.classifier import Classifier
from fewfed.common.boards import BOARDS, FLOWER_BYTES, profile_of
from fewfed.common.data.examples import Inputs
from fewfed.common.models.features import Features
from fewfed.common.models.source import find_model
from fewfed.common.protocol.payload import SERVER
from fewfed.common.recipe.schema import Recipe
from fewfed.common.seeds import sample
from fewfed.common.wording import counted, duration, table_text
from fewfed.deploy.workflows.dataset import Dataset
from fewfed.deploy.workflows.run import classifiers_of
from fewfed.strategies.core.averaging import GOLD_DEVICES
from fewfed.strategies.fes.heads import CLOSING_FITS
from fewfed.strategies.method import stages_of

_SAMPLE = 8
_ASSUMED_ROWS = 1000  # on a real device, whose data the server cannot see
_RUNTIME_BYTES, _COPIES_OF_TRAINED = 400e6, 9
_PASSES = {"sharpness": 2, "mixup": 2, "fedmatch": 2, "fedcon": 3, "maml": 3}  # of a loss, where plain has 1
_PASSING = 0.5  # of a pool, that passes a threshold
_COMPONENTS = 96  # of the moment head


@dataclass(frozen=True)
class _Work:
    """Of one device, in examples and in numbers sent."""

    read: float = 0  # through the frozen layers, once
    scored: float = 0
    trained: float = 0
    up: float = 0
    down: float = 0


def estimate(dataset: Dataset) -> dict[str, Any]:
    """Every stage is taken to use all its rounds, and every device to have the deepest level and to lead."""
    recipe = dataset.recipe
    classifiers = classifiers_of(recipe, find_model(recipe.model, recipe.revision))
    model, rows = classifiers.main, [each.inputs for share in dataset.shares.values() for each in share]
    frozen, scoring, training = _flops(
        model, [rows[at] for at in sample(len(rows), _SAMPLE, 0, "estimate")] or [model.noise()]
    )
    counts = {
        name: (sum(each.label is not None for each in share), len(share))
        for name, share in dataset.shares.items()
        if name != SERVER
    }
    real = not counts
    counts = counts or dict.fromkeys(BOARDS, (0 if dataset.shares else 16, _ASSUMED_ROWS))
    boards = list(BOARDS) if real else recipe.split.board or ["pi4"]
    stages, devices = stages_of(recipe, classifiers.levels), []
    speeds: list[float | None] = [*recipe.split.gflops] or [None]
    for (name, (gold, total)), board, gflops in zip(
        sorted(counts.items()) if not real else counts.items(), cycle(boards), cycle(speeds)
    ):
        work = [
            _stage_work(
                stage.name, stage.most_rounds, recipe, model, gold, total - gold, 1 if real else len(counts)
            )
            for stage in stages
        ]
        flops = frozen * max((each.read for each in work), default=0)
        flops += sum(scoring * each.scored + training * each.trained for each in work)
        up, down = (4 * round(sum(getattr(each, way) for each in work)) for way in ("up", "down"))
        profile = profile_of(board, gflops)
        costs = {"time_s": profile.time_s(flops, up + down), "energy_j": profile.energy_j(flops, up + down)}
        memory = round(_worker_bytes(model, recipe) + FLOWER_BYTES)
        devices.append(
            {
                "name": name,
                "board": board,
                "rows": total,
                "flops": round(flops),
                **costs,
                "bytes_up": up,
                "bytes_down": down,
            }
            | {"memory_bytes": memory, "fits": memory <= profile.memory_bytes}
        )
    return {
        "rounds": sum(stage.most_rounds for stage in stages),
        "assumed_rows": _ASSUMED_ROWS if real else None,
        "devices": devices,
    }


def estimate_text(figures: dict[str, Any]) -> str:
    slowest = sorted(figures["devices"], key=lambda each: -each["time_s"])[:10]
    rows = [
        [
            each["name"],
            each["board"],
            f"{each['rows']:,}",
            duration(each["time_s"]),
            f"{each['energy_j']:,.0f} J",
            decimal(each["memory_bytes"]) + " (too much)" * (not each["fits"]),
            decimal(each["bytes_up"]),
            decimal(each["bytes_down"]),
        ]
        for each in slowest
    ]
    whose = (
        f"each kind of board, with {figures['assumed_rows']:,} rows"
        if figures["assumed_rows"]
        else f"the slowest {len(rows)} of {len(figures['devices']):,}"
    )
    return (
        f"At most {counted(figures['rounds'], 'round')}. Modelled costs, of {whose}:\n\n"
        f"{table_text(['Device', 'Board', 'Rows', 'Time', 'Energy', 'Memory', 'Up', 'Down'], rows)}\n\n"
        "Memory includes Flower. Time leaves out its several seconds an exchange. Nothing was run."
    )


def _flops(model: Classifier, rows: Sequence[Inputs]) -> list[float]:
    """Per example: of the frozen layers, of scoring above them, and of training there."""
    features, readings = Features(model, rows), [model.work.flops]
    prepared = list(map(features.prepared, range(len(rows))))
    for training in (False, True):
        readings.append(model.work.flops)
        for example in prepared:
            with torch.set_grad_enabled(training), model.eval_mode():
                model(*features.batch([example]))
    return [
        (after - before) / len(rows)
        for before, after in zip(readings, [*readings[1:], model.work.flops], strict=True)
    ]


def _stage_work(
    stage: str, rounds: int, recipe: Recipe, model: Classifier, gold: int, pool: int, devices: int
) -> _Work:
    update, label, width = recipe.update, recipe.label, model.feature_width
    weights, everything = sum(tensor.numel() for tensor in model.trainable.values()), gold + pool
    turns = rounds * min(1, (recipe.round.devices or (GOLD_DEVICES if stage == "gold" else 5)) / devices)
    kept, passes = kept_count(pool, recipe.keep), _PASSES.get(update.loss, 1)
    sums = 2 * width * recipe.task.outputs
    if recipe.stream.capacity and stage in ("stream", "levels"):
        arrivals, held = (
            everything * rounds / (recipe.stream.period or rounds or 1),
            min(everything, recipe.stream.capacity),
        )
        judged = (
            0 if recipe.keep.rule in ("reservoir", "fifo", "all") and not pool else arrivals + turns * held
        )
        epochs, valuing = (
            update.epochs if stage == "stream" else update.gold_epochs,
            recipe.keep.rule == "valuable",
        )
        return _Work(
            everything,
            judged,
            valuing * arrivals + turns * held * epochs * passes,
            *[(1 + valuing) * (turns + 1) * weights] * 2,
        )
    if stage == "levels" and recipe.levels.rule == "life" and recipe.levels.share:
        levels = recipe.levels
        relayed = bool(levels.relay and rounds) * min(gold, RELAYED_EXAMPLES) * (1 + levels.variants)
        led, sent = turns * gold * levels.share + relayed, bool(gold) * (2 * turns + bool(relayed)) * weights
        return _Work(gold, led, turns * gold * update.gold_epochs + led, sent, 2 * sent)
    if stage in ("gold", "levels"):
        return _Work(gold, 0, turns * gold * update.gold_epochs, *[bool(gold) * turns * weights] * 2)
    if stage == "moments":
        return _Work(
            everything,
            everything,
            0,
            width**2 + rounds * _COMPONENTS**2,  # a triangle in float64
            rounds * (weights + width * _COMPONENTS),
        )
    if stage in ("opening", "closing"):
        rows, fits = (gold + kept, bool(gold) + CLOSING_FITS) if stage == "closing" else (gold, 1)
        return _Work(rows, rows, 0, fits * (2 * sums + 48 * width), fits * 3 * (weights + sums))
    if stage == "alternate":
        sent = (turns + rounds * bool(gold)) * weights
        return _Work(
            everything,
            turns * kept,
            turns * kept * _PASSING * update.epochs * passes + rounds * gold * update.gold_epochs,
            sent,
            sent,
        )
    if stage in ("pseudo", "teaching"):
        labelled = (
            kept * min(label.most_percent, label.pace[2] * (rounds + 1) / 2) / 100
            if label.pace
            else min(kept, label.count)
        )
        relabelled = turns * (gold + kept) * (stage == "pseudo")
        return _Work(
            everything,
            relabelled,
            turns * (gold + labelled) * update.epochs * passes,
            turns * weights,
            3 * turns * weights,
        )
    return _Work(gold, 0, 4 * gold * recipe.personal.epochs, 0, weights) if stage == "personal" else _Work()


def _worker_bytes(model: Any, recipe: Recipe) -> float:
    if recipe.task.kind == "text":
        from fewfed.common.backends.torch.text.memory import worker_bytes

        return worker_bytes(model, recipe.update.batch)
    sizes = (tensor.nbytes * (1 + _COPIES_OF_TRAINED * tensor.requires_grad) for tensor in model.parameters())
    return _RUNTIME_BYTES + sum(sizes)
