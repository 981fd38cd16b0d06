"""How a model's makers say that it should be read, from the files beside its weights."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fewfed.common.errors import InputError, listed
from fewfed.common.portable.reading import Reading

PROCESSOR = "preprocessor_config.json"
_E5 = re.compile(r"(^|[-_/])e5-(small|base|large)(?!.*instruct)", re.IGNORECASE)  # only its card says so
_UNLIMITED = 10**6  # a tokenizer with no limit declares a huge one
_SQUEEZED_FROM = 384  # by the processor that ResNets use


class _UnsupportedError(Exception):
    """Its text is what the model declares."""


def declared_reading(folder: Path, name: str) -> Reading:
    """`name` is the one that the model was published under, if that is known."""
    with _explained(name):
        processor = _settings(folder / PROCESSOR)
        family = _settings(folder / "config.json").get("model_type")
        fields = _of_images(processor, family) if processor else _of_text(folder, name)
        try:
            return TypeAdapter(Reading).validate_python(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            raise _UnsupportedError(f"{fault['loc'][0]} = {fault['input']!r}") from None


def modules_of(folder: Path) -> list[tuple[str, Path]]:
    """The kind and folder of each part of a sentence-transformers model."""
    with _explained(folder.name):
        listing = _settings(folder / "modules.json")
        if any(Path(each["path"]).name != each["path"] or each["path"] == ".." for each in listing):
            raise _UnsupportedError("a module outside its own folder")
        return [(each["type"].rpartition(".")[2], folder / each["path"]) for each in listing]


def module_folders(folder: Path, *kinds: str) -> list[Path]:
    return [place for kind, place in modules_of(folder) if kind in kinds]


def pooling_of(folder: Path) -> str:
    """Several modes are joined by a plus."""
    with _explained(folder.name):
        configs = (_settings(place / "config.json") for place in module_folders(folder, "Pooling"))
        settings: dict[str, Any] = next(configs, {})
        flags = (re.fullmatch(r"pooling_mode_(\w+?)(_tokens?)?", key) for key, on in settings.items() if on)
        modes = settings.get("pooling_mode") or [flag[1] for flag in flags if flag] or "mean"
        return modes if isinstance(modes, str) else "+".join(modes)


def _of_text(folder: Path, name: str) -> dict[str, Any]:
    modules = modules_of(folder)
    kinds = [kind for kind, _ in modules]
    if modules and not re.fullmatch(r"Transformer Pooling( Dense)*( Normalize)?", " ".join(kinds)):
        raise _UnsupportedError(f"the modules {listed(kinds)}")
    prefix, dense = _prefix(folder, name), []
    for kind, place in modules:
        for file in {"Pooling": ["config.json"], "Dense": ["config.json", "model.safetensors"]}.get(kind, []):
            if not (place / file).is_file():
                raise InputError(
                    f"The model {name} lacks {place.name}/{file}, which its modules.json calls for. "
                    "Fetch or copy the model again, with its subfolders."
                )
        settings = _settings(place / "config.json")
        if kind == "Pooling" and prefix and not settings.get("include_prompt", True):
            raise _UnsupportedError("include_prompt = false")
        if kind == "Dense":
            dense.append(settings.get("activation_function", "Tanh").rpartition(".")[2])
    sentence = _settings(folder / "sentence_bert_config.json")
    length = sentence.get("max_seq_length")
    length = length or _settings(folder / "tokenizer_config.json").get("model_max_length")
    return {
        "max_length": length if length and length < _UNLIMITED else None,
        "prefix": prefix,
        "lowercase": bool(sentence.get("do_lower_case")),
        "paired": True,
        "pooling": pooling_of(folder),
        "dense": dense,
        "normalised": "Normalize" in kinds,
    }


def _prefix(folder: Path, name: str) -> str:
    """Its prompt for classifying, or else its default one."""
    settings = _settings(folder / "config_sentence_transformers.json")
    prompts = {key.casefold(): text for key, text in (settings.get("prompts") or {}).items()}
    default = (settings.get("default_prompt_name") or "").casefold()
    return prompts.get("classification") or prompts.get(default) or ("query: " if _E5.search(name) else "")


def _of_images(settings: dict[str, Any], family: str | None) -> dict[str, Any]:
    """Where the file is silent, as the family's own processor does."""
    for key, usual in {"do_resize": True, "do_rescale": True, "do_normalize": True}.items():
        if settings.get(key, usual) != usual:
            raise _UnsupportedError(f"{key} = false")
    if abs(settings.get("rescale_factor", 1 / 255) * 255 - 1) > 1e-3:
        raise _UnsupportedError(f"rescale_factor = {settings['rescale_factor']}")
    if "size" not in settings:
        return {}  # not a model that fewfed can load, which loading it will say
    size, side = settings["size"], side_of(settings)
    if isinstance(size, dict) and len(set(size.values())) > 1:
        raise _UnsupportedError(f"size = {size}, which is not square")
    resize = side_of({"size": size})
    squeeze = "height" in size if isinstance(size, dict) else family == "vit"
    if family == "resnet" and not squeeze and not settings.get("crop_size"):
        squeeze = side >= _SQUEEZED_FROM
        resize = side if squeeze else int(side / (settings.get("crop_pct") or 0.875))
    if resize < side:
        raise _UnsupportedError("a crop_size above its size")
    return {
        "resize": resize if settings.get("do_center_crop", True) or family == "resnet" else side,
        "squeeze": squeeze,
        "resample": settings.get("resample", 2 if family == "vit" else 3),
    }


def side_of(settings: dict[str, Any]) -> int:
    """Of the square that an image model reads, given its processor's settings."""
    size = settings.get("crop_size") or settings["size"]
    return size if isinstance(size, int) else min(size.values())


def _settings(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _UnsupportedError as error:
        raise InputError(
            f"The model {name} declares {error}, which fewfed cannot honour. Choose another model."
        ) from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"The settings of the model {name} are damaged. Fetch or copy it again.") from None
