"""Mixes of the five choices that make no sense, each with its reason and remedy."""

from collections.abc import Iterator

from fewfed.common.recipe.schema import CLOSED_FORM, NETWORKS, Privacy, Recipe


def objections(recipe: Recipe) -> Iterator[str]:
    stages, method = set(recipe.stages), f"method {recipe.method!r}"
    label, update, tune = recipe.label, recipe.update, recipe.tune
    model = recipe.models[0]
    if recipe.privacy.epsilon:
        yield from _of_private_runs(recipe, method)
    elif recipe.privacy.min_pod != Privacy().min_pod:
        yield "privacy.min_pod shares out noise; set privacy.epsilon, or remove it"
    yield from _of_frozen_models(recipe, method)
    if model in CLOSED_FORM and (recipe.needs_gradients or stages - {"moments", "gold"}):
        yield f'{model} has no weights to train; set method = "moments", or model to "mlp" or "cnn1d"'
    if model in CLOSED_FORM and recipe.task.scale == "none":
        yield f'{model} always scales its inputs; remove task.scale, or set model to "mlp"'
    streamed = "stream" in stages or bool("levels" in stages and recipe.stream.capacity)
    if label.rule != "none" and not (streamed or stages & {"pseudo", "teaching", "alternate"}):
        yield f'{method} has no stage that uses pseudo labels; remove label.rule, or choose "fedfsl-bias"'
    yield from _of_streams(recipe, method, streamed)
    yield from _of_levels_and_numbers(recipe, method)
    yield from _of_posteriors_and_tasks(recipe, method)
    if recipe.keep.rule == "representative" and not stages & {"pseudo", "alternate"}:
        yield f"{method} makes no pseudo labels, so there is nothing to filter; remove keep.rule"
    if ((label.pace and not streamed) or label.search != "none") and "pseudo" not in stages:
        yield f'{method} has no curriculum; for a pace, choose "fes"'
    if label.centred and not (stages & {"pseudo", "alternate"} or (streamed and stages == {"levels"})):
        yield f'{method} does not relabel in rounds; for centring, choose "fes"'
    if label.rule == "none" and "alternate" in stages and update.loss != "fedcon":
        yield f'{method} needs pseudo labels; set label.rule, or choose "server-only"'
    if label.rule == "none" and update.loss in ("sharpness", "mixup"):
        yield f"the {update.loss} loss acts on pseudo labels; set label.rule, or remove update.loss"
    if label.rule == "none" and label.centred:
        yield "centring prepares the model to label; set label.rule, or remove label.centred"
    if recipe.merge.weights == "status" and (label.rule == "none" or not (streamed or "alternate" in stages)):
        yield 'learning status comes from labelling a pool as "fl2" does; choose it, or remove merge.weights'
    if update.loss in ("fedmatch", "fedcon") and "alternate" not in stages:
        yield f"the {update.loss} loss needs the rounds of its own method; set method = {update.loss!r}"
    if tune.most_layers and "opening" not in stages:
        yield f'{method} never changes its layers; remove tune.most_layers, or choose "fes"'
    if recipe.stop.patience and "pseudo" not in stages and recipe.stages[-1] != "gold":
        yield f"{method} cannot be stopped by a patience; remove stop.patience, and set rounds"
    if model in NETWORKS:
        if tune.rule not in ("all", "head") or tune.layers != "all":
            yield f"{model} is not pretrained, so all its weights must train; remove [tune]"
        if recipe.task.kind != (kind := NETWORKS[model]):
            yield f"{model} reads {kind} data; remove task.kind, or choose another model"
    elif recipe.task.kind == "numbers":
        yield 'the columns hold numbers; set model to "kernel", "mlp" or "cnn1d", or task.kind to "text"'
    if (plain := {"cnn1d": "mlp", "summary": "kernel"}.get(model)) and (recipe.task.length or 8) < 8:
        yield f'{model} reads lists of at least 8 values; for plain numbers choose "{plain}"'
    if recipe.budget.memory_bytes and recipe.task.kind not in (None, "text"):
        yield "a worker's memory can be estimated for text models only; remove budget.memory_bytes"


def _of_private_runs(recipe: Recipe, method: str) -> Iterator[str]:
    if recipe.stages not in (["moments"], ["moments", "teaching"]):
        yield f'{method} sends updates, to which privacy.epsilon adds no noise; choose "auto" or "moments"'
    if recipe.task.kind == "numbers" or recipe.models[0] in NETWORKS or len(recipe.models) > 1:
        yield "privacy.epsilon serves one pretrained model of text or images; name one, or remove it"
    if recipe.task.prompted:
        yield "privacy.epsilon cannot use a prompt; remove task.template, or set task.prompt = false"
    if recipe.personal.on_devices:
        yield "adapting reports its scores without noise; remove personal.on_devices, or privacy.epsilon"


def _of_frozen_models(recipe: Recipe, method: str) -> Iterator[str]:
    models = recipe.models
    if len(recipe.backends) != len(models):
        yield 'give one backend for all, or one for each model, such as backend = ["onnx", "torch"]'
    if len(models) > 1:
        if len(set(models)) < len(models) or {"", *NETWORKS}.intersection(map(str.casefold, models)):
            yield "an ensemble's members are pretrained models; name each once, and no built-in network"
        if recipe.needs_gradients:
            yield f'{method} trains one model; give it one or, for an ensemble, choose "moments"'
        if recipe.revision:
            yield "a revision belongs to one model; remove it, and give a member's folder to pin that"
        if recipe.personal.on_devices:
            yield "a device holds one member at a time; remove personal.on_devices, and use `fewfed adapt`"


def _of_streams(recipe: Recipe, method: str, streamed: bool) -> Iterator[str]:
    keep = recipe.keep
    if not streamed:
        if recipe.stream.capacity or keep.plan or keep.rule not in ("all", "representative"):
            yield f'{method} needs every example at hand; for a stream, choose "ode" or "reservoir"'
        return
    if keep.rule != "all" and not recipe.stream.capacity:
        yield "a stream needs a limit on storage; set stream.capacity"
    if keep.plan and keep.rule == "all":
        yield "unlimited storage needs no plan; set keep.plan = false"
    if keep.weights == "class" and not keep.plan:
        yield "class weights come from the storage plan; set keep.plan = true"
    if keep.gradient != "estimate" and keep.rule != "valuable" and "levels" not in recipe.stages:
        yield 'only keep.rule = "valuable" uses a gradient; set that, or remove keep.gradient'
    if keep.gradient == "head" and recipe.task.prompted and "levels" not in recipe.stages:
        yield "a prompt has no last layer of its own to value by; remove keep.gradient"
    if recipe.label.rule not in ("none", "fixed-threshold", "adaptive-threshold"):
        yield 'arrivals are labelled one by one; set label.rule to a threshold, or to "none"'
    unfit = recipe.levels.rule == "inclusive" or keep.gradient == "exact" or recipe.task.range
    if "levels" in recipe.stages and unfit:
        yield 'streams in levels need classes, leaders and an estimated gradient; start from "combined"'


def _of_posteriors_and_tasks(recipe: Recipe, method: str) -> Iterator[str]:
    update, last = recipe.update, [stage for stage in recipe.stages if stage != "closing"][-1:]
    if last == ["moments"] and (update.delta == "posterior" or recipe.merge.optimiser != "sgd"):
        yield f'{method} trains nothing; for FedPA or a server optimiser, choose "fedpa" or "fedadam"'
    if update.delta == "posterior":
        key = "gold_epochs" if last in (["gold"], ["levels"]) else "epochs"
        if getattr(update, key) <= update.burn_in_epochs:
            yield f"no epoch is left to sample the posterior; raise update.{key} above update.burn_in_epochs"
        if update.schedule == "linear":
            yield 'sampling a posterior needs a steady rate; set update.schedule = "constant"'
    if update.loss in ("maml", "protonet") and min(update.batch, update.gold_batch or update.batch) < 4:
        yield f"the {update.loss} loss splits each batch into support and query; raise update.batch"
    if update.loss == "protonet" and (recipe.task.prompted or recipe.tune.rule == "head"):
        yield 'ProtoNets tune features and use no prompt; set task.prompt = false, and tune more than "head"'


def _of_levels_and_numbers(recipe: Recipe, method: str) -> Iterator[str]:
    levelled, plain = "levels" in recipe.stages, recipe.update.loss == "plain"
    if recipe.levels.depths and not levelled:
        yield f'{method} trains one model; for levels, choose "life" or "inclusivefl"'
    if {"heads", "levels"} & set(recipe.stages) and recipe.stages not in (["levels"], ["heads", "levels"]):
        yield 'levels mix with no other stage; set stages to ["heads", "levels"] or ["levels"]'
    if levelled and (not recipe.levels.depths or recipe.personal.on_devices):
        yield "levels train several models; give levels.depths, and remove personal.on_devices"
    if (levelled or recipe.tune.depth) and recipe.task.kind not in (None, "text"):
        yield "only a text encoder can be cut to a depth; choose another method, and remove tune.depth"
    if recipe.task.range and (set(recipe.stages) - {"gold", "heads", "levels"} or not plain):
        yield f'{method} needs classes; to predict a number, choose "fedavg", "fedpa" or "life"'
    if recipe.task.range and (recipe.stop.patience or recipe.personal.on_devices or recipe.personal.shots):
        yield "held-out labels need classes; with task.range, set stop.patience and personal.shots to 0"
    if recipe.task.range and (recipe.split.balanced or recipe.split.class_skew):
        yield "a number has no classes to balance or skew; remove split.balanced and split.class_skew"
