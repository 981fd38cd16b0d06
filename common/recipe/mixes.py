"""Mixes of the five choices that make no sense, each with its reason and remedy."""

from collections.abc import Iterator

from fewfed.common.recipe.schema import NETWORKS, Recipe


def objections(recipe: Recipe) -> Iterator[str]:
    stages, method = set(recipe.stages), f"method {recipe.method!r}"
    label, update, tune = recipe.label, recipe.update, recipe.tune
    if label.rule != "none" and not stages & {"pseudo", "teaching", "alternate"}:
        yield f'{method} has no stage that uses pseudo labels; remove label.rule, or choose "fedfsl-bias"'
    if recipe.keep.rule != "all" and not stages & {"pseudo", "alternate"}:
        yield f"{method} labels no pool, so there is nothing to filter; remove keep.rule"
    if (label.pace or label.search != "none") and "pseudo" not in stages:
        yield f'{method} has no curriculum; for a pace, choose "fes"'
    if label.centred and not stages & {"pseudo", "alternate"}:
        yield f'{method} does not relabel in rounds; for centring, choose "fes"'
    if label.rule == "none" and "alternate" in stages and update.loss != "fedcon":
        yield f'{method} needs pseudo labels; set label.rule, or choose "server-only"'
    if label.rule == "none" and update.loss in ("sharpness", "mixup"):
        yield f"the {update.loss} loss acts on pseudo labels; set label.rule, or remove update.loss"
    if label.rule == "none" and recipe.merge.weights == "status":
        yield "learning status comes from labelling a pool; set label.rule, or remove merge.weights"
    if update.loss in ("fedmatch", "fedcon") and "alternate" not in stages:
        yield f"the {update.loss} loss needs the rounds of its own method; set method = {update.loss!r}"
    if recipe.stop.patience and "alternate" in stages:
        yield f"{method} holds no gold label out to judge when to stop; remove stop.patience"
    if recipe.model in NETWORKS:
        if tune.rule not in ("all", "head") or tune.layers != "all":
            yield f"{recipe.model} is not pretrained, so all its weights must train; remove [tune]"
        if recipe.task.kind != (kind := NETWORKS[recipe.model]):
            yield f"{recipe.model} reads {kind} data; remove task.kind, or choose another model"
    if recipe.budget.memory_bytes and recipe.task.kind not in (None, "text"):
        yield "a worker's memory can be estimated for text models only; remove budget.memory_bytes"
