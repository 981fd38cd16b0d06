"""`fewfed plan`: FeS's co-planning of frozen, bias-only and fully trained layers, on a public proxy task."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fewfed.common.errors import InputError
from fewfed.common.models.choice import source_for
from fewfed.common.models.saved import build_encoder
from fewfed.common.recipe.schema import Budget, Cache, Recipe, Tune
from fewfed.deploy.workflows.dataset import load_dataset
from fewfed.deploy.workflows.observer import SILENT, Observer
from fewfed.deploy.workflows.run import launch

_TOLERANCE = 0.01  # of accuracy


@dataclass(frozen=True)
class Candidate:
    layers: int
    full_layers: int
    memory_bytes: int
    accuracy: float | None = None  # None: it does not fit, so it was not run
    modelled_s: float | None = None
    bytes_up: int | None = None


@dataclass(frozen=True)
class Plan:
    chosen: Candidate  # the quickest on the board, of those that came within a point of the best accuracy
    tried: list[Candidate]


def search(depth: int, attempt: Callable[[int, int], Candidate]) -> Plan:
    """Bisect for the fewest tuned layers, then the fewest full ones, within a point of the best accuracy."""
    tried: dict[tuple[int, int], Candidate] = {}

    def trial(layers: int, full: int) -> Candidate:
        if (layers, full) not in tried:
            tried[layers, full] = attempt(layers, full)
        return tried[layers, full]

    def close(each: Candidate) -> bool:
        best = max(other.accuracy or 0 for other in tried.values())
        return each.accuracy is not None and each.accuracy >= best - _TOLERANCE - 1e-9

    def fewest(low: int, high: int, plan: Callable[[int], Candidate]) -> int:
        while high > low and plan(high).accuracy is None:
            high -= 1
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if close(plan(middle)) else (middle + 1, high)
        return high

    layers = fewest(1, depth, lambda layers: trial(layers, 0))
    if trial(layers, 0).accuracy is None:
        raise InputError(
            f"No plan fits; the smallest budget that would work is {trial(1, 0).memory_bytes}. "
            "Raise budget.memory_bytes, or choose a smaller model."
        )
    fewest(0, layers, lambda full: trial(layers, full))
    return Plan(min(filter(close, tried.values()), key=lambda each: each.modelled_s or 0), [*tried.values()])


def plan(proxy: Recipe, out: Path, observer: Observer = SILENT) -> Plan:
    """Each trial is an ordinary inline run of `proxy`, in a folder of its own, so the search resumes."""
    if proxy.data.test is None:
        raise InputError("Plans are compared on the proxy task's data.test. Set it to public labelled rows.")
    proxy = load_dataset(proxy).recipe
    if proxy.task.kind != "text":
        raise InputError("Plans can be searched for text models only. Set tune.layers yourself.")
    if len(proxy.models) > 1:
        raise InputError("An ensemble is never tuned, so it has no plan. Give the proxy task one model.")
    proxy = proxy.changed(backend="torch")
    task, source = proxy.task, source_for(proxy)

    def attempt(layers: int, full_layers: int) -> Candidate:
        tune = Tune(rule="plan", layers=layers, full_layers=full_layers)
        memory = build_encoder(source, task, tune).worker_bytes(proxy.update.batch)
        if memory > (proxy.budget.memory_bytes or memory):
            return Candidate(layers, full_layers, memory)
        # An empty cache each time, since the first pass is part of a plan's cost.
        recipe = proxy.changed(tune=tune, budget=Budget(), cache=Cache())
        folder = out / f"layers-{layers}-full-{full_layers}"
        summary = launch(recipe, folder, "inline", resume=True, observer=observer)
        figures = {key: summary[key] for key in ("accuracy", "modelled_s", "bytes_up")}
        return Candidate(layers, full_layers, memory, **figures)

    return search(build_encoder(source, task, Tune(rule="plan")).tuned_depth, attempt)
