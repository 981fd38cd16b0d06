"""From a recipe's `model` and `backend` to the files that a new run uses."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fewfed.common.backends.onnx.prepare import prepare
from fewfed.common.backends.onnx.prepared import Precision, Prepared
from fewfed.common.errors import InputError, listed
from fewfed.common.models.source import Source, ensemble, find_model, graph_cache
from fewfed.common.recipe.schema import Recipe


def source_for(recipe: Recipe, found: Sequence[Source] = ()) -> Source:
    """`found` are its pretrained models, if they are to be read as an earlier run read them."""
    members = list(found) or [find_model(name, recipe.revision) for name in recipe.models]
    if len({each.fingerprint for each in members}) < len(members):
        raise InputError(f"Two of {listed(recipe.models)} are the same model. Remove one.")
    if len(members) > 1 and recipe.task.prompted:
        members = [replace(each, prompt=is_masked(each.folder)) for each in members]
        if not any(each.prompt for each in members):
            raise InputError(
                f"None of {listed(recipe.models)} is a masked language model, so none can read the template. "
                "Add one, such as FacebookAI/roberta-base, or set task.prompt = false."
            )
    return ensemble(
        _on_onnx(each, recipe) if backend == "onnx" else each
        for each, backend in zip(members, recipe.backends, strict=True)
    )


def graph_for(name: str) -> Prepared:
    """As a run would usually have it: under a prompt only if it is a masked language model."""
    source = find_model(name)
    return prepare(source, graph_cache(), masked=is_masked(source.folder))


def is_masked(folder: Path) -> bool:
    """A sentence encoder's configuration may name a language-model head that its weights lack."""
    config = folder / "config.json"
    named_so = config.is_file() and b"ForMaskedLM" in config.read_bytes()
    return named_so and not (folder / "modules.json").exists()


def _on_onnx(source: Source, recipe: Recipe) -> Source:
    masked, depth = recipe.task.prompted and source.prompt, recipe.tune.depth
    precision: Precision = "fp32" if recipe.precision == "fp32" else "int8"
    return source.on(prepare(source, graph_cache(), masked=masked, depth=depth, precision=precision))
