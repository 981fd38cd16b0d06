"""From a TOML file, its preset and `--set` overrides to a checked recipe."""

import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, TypeGuard, get_args

import tomli_w
from pydantic import BaseModel, ValidationError

from fewfed.common.errors import InputError, suggest
from fewfed.common.files import FORMAT, check_format, located
from fewfed.common.recipe.mixes import objections
from fewfed.common.recipe.schema import CLOSED_FORM, EVERY_COLUMN, NETWORKS, Recipe

Table = dict[str, Any]
HUB_PREFIX = "hf:"
_MASKED_MODEL = "FacebookAI/roberta-base"
_ENCODERS = {"text": "sentence-transformers/all-mpnet-base-v2", "image": "facebook/dinov2-small"}
LIGHT_MODEL = "intfloat/e5-small-v2"
BASE_MODEL = "intfloat/e5-base-v2"
DEFAULT_MODELS = [LIGHT_MODEL, BASE_MODEL, _MASKED_MODEL, *_ENCODERS.values()]
_TRAINABLE = {"kernel": "mlp", "summary": "cnn1d"}
# Presets are written for pretrained models. A built-in network takes these, then its preset's [scratch].
_SCRATCH = {
    "precision": "fp32",
    "tune": {"rule": "all", "layers": "all"},
    "update": {"optimiser": "sgd", "schedule": "constant", "batch": 32},
}
_PATH_KEYS = [("data", "train"), ("data", "test"), ("data", "server"), ("cache", "folder")]
_PRESETS = {
    file.name.removesuffix(".toml"): file.read_text("utf-8")
    for file in sorted((resources.files("fewfed.common") / "presets").iterdir(), key=lambda file: file.name)
}


def presets() -> dict[str, Table]:
    return {name: tomllib.loads(text) for name, text in _PRESETS.items()}


def read_recipe(path: Path, overrides: Iterable[str] = ()) -> Recipe:
    """Paths in the file are relative to it; those in `overrides`, to the working directory."""
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"The recipe {path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"The recipe {path} is not valid TOML: {error}. Correct that line.") from None
    if not table:
        raise InputError(f"The recipe {path} is empty. Write one with `fewfed init`, or restore it.")
    if isinstance(version := table.pop("format", FORMAT), int):
        check_format(version, path)
    return build_recipe(_anchored(table, path.parent), overrides)


def build_recipe(table: Mapping[str, Any], overrides: Iterable[str] = ()) -> Recipe:
    written, changes = table, [_parse_override(override) for override in overrides]
    for change in changes:
        table = _merged(table, change)
    if isinstance(only := table.get("model"), list) and len(only) == 1:
        table = {**table, "model": only[0]}
    if "stages" in written and table.get("method") != written.get("method"):
        raise InputError(
            "This recipe spells out its method's stages and keys, as a run folder's does, so another "
            "method would change only its name. Set the method on the recipe that you wrote."
        )
    method = str(table.get("method", Recipe.model_fields["method"].default))
    if method not in _PRESETS:
        raise InputError(f"Unknown method {method!r}. {suggest(method, _PRESETS)}")
    defaults = tomllib.loads(_PRESETS[method])
    model_named = any("model" in change for change in changes)
    only_method = table.get("method") != written.get("method") and not model_named
    asked = Recipe.model_construct(stages=defaults["stages"], rounds=table.get("rounds", 1))
    if only_method and asked.needs_gradients:
        table = _trainable(table)
    model = str(table.get("model", "")).casefold()
    for_scratch = defaults.pop("scratch", {})
    defaults = {key: value for key, value in defaults.items() if key not in ("use", "group")}
    if isinstance(table.get("levels"), dict) and "depths" in table["levels"]:
        ratios = defaults.get("levels", {}).get("ratios", [])
        if not isinstance(table["levels"]["depths"], list) or len(ratios) != len(table["levels"]["depths"]):
            ratios.clear()  # they went with the preset's depths
    if table.get("stages", defaults["stages"]) != defaults["stages"]:
        defaults.get("stream", {}).pop("period", None)  # it went with the preset's stages
    if model in NETWORKS or _has_own_plan(table):
        defaults.get("tune", {}).pop("most_layers", None)  # it went with the preset's
    if model in CLOSED_FORM and method == "auto":  # which has nothing to tune
        defaults, for_scratch = {"stages": ["moments"]}, {"tune": {"rule": "head"}}
    if model in NETWORKS:
        task = {"kind": NETWORKS[model], "inputs": ["image" if NETWORKS[model] == "image" else EVERY_COLUMN]}
        defaults = _merged(_merged(defaults, {**_SCRATCH, "task": task}), for_scratch)
        table = {**table, "model": model}
    return _checked(_anchored(_merged(defaults, table), Path.cwd()))


def _has_own_plan(table: Mapping[str, Any]) -> bool:
    """Whether it says what is tuned, or leaves out the stage that would choose."""
    tune, stages = table.get("tune"), table.get("stages")
    tuned = isinstance(tune, dict) and bool(tune.keys() & {"rule", "layers"})
    return tuned or (isinstance(stages, list) and "opening" not in stages)


def _trainable(table: Mapping[str, Any]) -> Mapping[str, Any]:
    """With the nearest model that gradients can train, in place of an ensemble or of fixed features."""
    if isinstance(model := table.get("model"), list) and model:
        prompted = isinstance(task := table.get("task"), dict) and "template" in task
        masked = _MASKED_MODEL if _MASKED_MODEL in model else model[-1]
        return {**table, "model": masked if prompted else model[0], "backend": "torch"}
    network = _TRAINABLE.get(str(model).casefold())
    return {"rounds": 30, **table, "model": network} if network else table  # as `init` gives a network


def settled(recipe: Recipe, **task: Any) -> Recipe:
    """With the keys of its task that the data decides and, unless it names one, the model that suits them."""
    table = _merged(recipe.model_dump(), {"task": task})
    return _checked(table if recipe.model else _merged(table, _default_model(recipe, task["kind"])))


def following(recipe: Recipe, model: str) -> Recipe:
    """For a run that starts from one on `model`. Which encoder is the default for text differs by method."""
    usual = _default_model(recipe, "text")["model"]
    swapped = not recipe.model and {usual, model} == {LIGHT_MODEL, _ENCODERS["text"]}
    return recipe.changed(model=model) if swapped else recipe


def _default_model(recipe: Recipe, kind: str) -> Table:
    if recipe.task.template or recipe.levels.depths:
        return {"model": _MASKED_MODEL}
    if kind != "text" or recipe.needs_gradients or "moments" not in recipe.stages:
        return {"model": _ENCODERS.get(kind, "")}
    backend = "onnx" if recipe.backend == "auto" else recipe.backend
    return {"model": LIGHT_MODEL, "backend": backend, "task": {"names": recipe.task.names is not False}}


def _checked(table: Table) -> Recipe:
    try:
        recipe = Recipe.model_validate(table)
    except ValidationError as error:
        # A misspelt key also shows up as a missing one, and the spelling is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(_explain(first)) from None
    if objection := next(objections(recipe), None):
        raise InputError(f"In the recipe: {objection}.")
    return recipe.changed(tune=recipe.tune.at(recipe.levels.trained[0])) if recipe.levels.depths else recipe


def recipe_text(recipe: Recipe) -> str:
    return tomli_w.dumps({"format": FORMAT, **recipe.model_dump(exclude_none=True)})


def _parse_override(override: str) -> Table:
    key, equals, value = override.partition("=")
    if not equals:
        raise InputError(f"--set {override} has no value. Write KEY=VALUE, as in --set split.devices=4.")
    for spelling in (override, f"{key} = {tomli_w.dumps({'': value.strip()}).partition('=')[2]}"):
        try:
            return tomllib.loads(spelling)
        except tomllib.TOMLDecodeError:
            continue  # a bare word is a string
    raise InputError(f"--set {override} has no valid key. Write a dotted one, as in --set split.devices=4.")


def _merged(base: Mapping[str, Any], top: Mapping[str, Any]) -> Table:
    merged = dict(base)
    for key, value in top.items():
        below = merged.get(key)
        merged[key] = _merged(below, value) if isinstance(below, dict) and isinstance(value, dict) else value
    return merged


def _anchored(table: Table, folder: Path) -> Table:
    """`table` with its paths made absolute."""

    def absolute(path: str) -> Path:
        return located(path, folder).resolve()

    def anchored(path: object) -> object:
        return str(absolute(path)) if isinstance(path, str) and not path.startswith(HUB_PREFIX) else path

    for section, key in _PATH_KEYS:
        value = table[section].get(key) if isinstance(table.get(section), dict) else None
        if value is not None:
            paths = list(map(anchored, value)) if isinstance(value, list) else anchored(value)
            table = _merged(table, {section: {key: paths}})

    def is_folder(model: object) -> TypeGuard[str]:
        if not isinstance(model, str) or model in ("", *NETWORKS):
            return False
        return absolute(model).is_dir() or model.startswith((".", "~"))

    def anchored_model(model: object) -> object:
        return str(absolute(model)) if is_folder(model) else model

    if model := table.get("model"):
        models = list(map(anchored_model, model)) if isinstance(model, list) else anchored_model(model)
        table = {**table, "model": models}
    if isinstance(table.get("keep"), dict) and (encoder := table["keep"].get("encoder")):
        table = _merged(table, {"keep": {"encoder": anchored_model(encoder)}})
    return table


def known_keys(model: type[BaseModel] = Recipe, prefix: str = "") -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        keys.append(prefix + name)
        if section := section_in(field.annotation):
            keys += known_keys(section, f"{prefix}{name}.")
    return keys


def section_in(annotation: Any) -> type[BaseModel] | None:
    """The table that a key holds, or may hold."""
    kinds = (each for each in (annotation, *get_args(annotation)) if isinstance(each, type))
    return next((each for each in kinds if issubclass(each, BaseModel)), None)


def _explain(problem: Mapping[str, Any]) -> str:
    path = [str(part) for part in problem["loc"]]
    known = known_keys()
    if problem["type"] == "extra_forbidden":
        key = ".".join(path)
        misplaced = [other for other in known if other.rpartition(".")[2] == path[-1]]
        siblings = [other for other in known if other.split(".")[:-1] == path[:-1]]
        hint = f"Did you mean {' or '.join(map(repr, misplaced))}?" if misplaced else suggest(key, siblings)
        return f"Unknown key {key!r} in the recipe. {hint}"
    key = ".".join(path[: max(end for end in range(4) if not end or ".".join(path[:end]) in known)])
    if problem["type"] == "missing":
        return f"The recipe lacks {key!r}. Add it; docs/recipes.md lists the keys."
    if problem["type"] == "value_error":
        place = f" under [{key}]" if key else ""
        return f"In the recipe{place}: {problem['ctx']['error']}.".replace("?.", "?")
    wanted = "Input should be a table" if problem["type"] == "model_type" else problem["msg"]
    return f"The recipe's {key} cannot be {problem['input']!r}. {wanted.replace('Input', 'It', 1)}."
