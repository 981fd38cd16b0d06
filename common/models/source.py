"""Where a pretrained model's files are, which model they hold, and how it is read."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fewfed.common.backends.onnx.prepared import Prepared, form_of, is_prepared, open_prepared
from fewfed.common.errors import InputError, listed
from fewfed.common.models.declared import PROCESSOR, declared_reading, module_folders, pooling_of
from fewfed.common.portable.reading import Reading
from fewfed.common.recipe.schema import CLOSED_FORM, NETWORKS

NETWORK_SIDE = 32  # of the images that built-in networks read
CACHE_VARIABLE = "FEWFED_CACHE"
_DESCRIPTIONS = ["*.json", "*.txt", "*.model"]
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]  # in order of preference
_MODULE_FILES = ["config.json", "model.safetensors"]
_TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
_VOCABULARY = ["vocab.txt", "vocab.json", "merges.txt", "*.model"]
_SENTENCE_ENCODER = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
_PROCESSING = [*_TOKENIZER, *_VOCABULARY, PROCESSOR, *_SENTENCE_ENCODER]


@dataclass(frozen=True)
class Source:
    name: str  # a built-in network, a Hub name, or a folder's absolute path
    revision: str | None
    folder: Path
    fingerprint: str  # of the config and weights; then, after a dot, of all else that decides its outputs
    reading: Reading = Reading()  # noqa: RUF009
    backend: str = "torch"  # what runs it; on ONNX Runtime, with the form that `Manifest.backend` gives
    graph: str = ""  # there, the fingerprint of the prepared files in `folder`
    prompt: bool = True  # False for an ensemble's member that leaves the template to another
    others: tuple["Source", ...] = ()  # the members that follow it in an ensemble

    @property
    def members(self) -> list["Source"]:
        return [replace(self, others=()), *self.others]

    @property
    def pretrained(self) -> bool:
        return self.name not in NETWORKS

    def as_recorded(self, fingerprint: str, reading: Reading, backend: str) -> "Source | None":
        """As a run or a saved model has it, or None if that is another model."""
        same = fingerprint in (self.fingerprint, weights_id(self.fingerprint))
        same &= not self.graph or (reading, backend) == (self.reading, self.backend)
        return replace(self, fingerprint=fingerprint, reading=reading, backend=backend) if same else None

    def on(self, prepared: Prepared) -> "Source":
        """The same model, as this graph of it."""
        backend = prepared.manifest.backend
        return replace(self, folder=prepared.folder, backend=backend, graph=prepared.fingerprint)


class Pretrained(BaseModel, frozen=True):
    """What a saved model records of the one under it."""

    name: str
    revision: str | None
    fingerprint: str
    reading: Reading = Reading()
    backend: str = "torch"
    prompt: bool = True
    others: tuple["Pretrained", ...] = ()

    @property
    def members(self) -> list["Pretrained"]:
        return [self.model_copy(update={"others": ()}), *self.others]


def ensemble(members: Iterable[Source]) -> Source:
    """The first stands for all, wherever a run or a saved model has one model."""
    first, *others = members
    return replace(first, others=tuple(others))


def has_torch() -> bool:
    """A light device has none."""
    return find_spec("torch") is not None


def on_onnx(backend: str) -> bool:
    return backend.partition(":")[0] == "onnx"


def graph_cache() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or Path.home() / ".cache" / "fewfed").absolute() / "graphs"


def weights_id(fingerprint: str) -> str:
    """The part for the config and weights, which is all that format 1 recorded."""
    return fingerprint.partition(".")[0]


def find_model(name: str, revision: str | None = None) -> Source:
    """For a new run: read as its makers declare, and downloaded if it is on the Hub."""
    source = locate(name, revision)
    if not source.pretrained:
        return replace(source, reading=Reading(resize=NETWORK_SIDE if NETWORKS[name] == "image" else None))
    if source.graph:
        raise InputError(f"{name} holds a prepared graph. Name the model that it was made from.")
    in_hub_cache = Path(name).is_absolute() and source.folder.parent.name == "snapshots"
    published = source.folder.parent.parent.name if in_hub_cache else public_name(name)
    return replace(source, reading=declared_reading(source.folder, published))


def find_recorded(before: Source | Pretrained, graphs: Iterable[Path] = ()) -> Source | None:
    """One member under a run or a saved model, or None if its files have changed.

    Where one of `graphs` is the right one, the pretrained model's own files are not needed.
    """
    recorded = before.fingerprint, before.reading, before.backend
    own: dict[str, Any] = {"name": before.name, "prompt": before.prompt}
    for folder in graphs if on_onnx(before.backend) else ():
        if source := locate(str(folder)).as_recorded(*recorded):
            return replace(source, revision=before.revision, **own)
    copy = locate(before.name, before.revision, whole=before.fingerprint != weights_id(before.fingerprint))
    source = copy.as_recorded(*recorded)
    return source and replace(with_graph(source, graph_cache()), **own)


def with_graph(source: Source, cache: Path) -> Source:
    """If its back end calls for a graph, and it has only the pretrained weights, one is made from those."""
    if source.graph or not on_onnx(source.backend):
        return source
    from fewfed.common.backends.onnx.prepare import prepare

    prepared = prepare(source, cache, **form_of(source.backend))
    if prepared.manifest.backend != source.backend:
        raise InputError(f'On this machine {prepared.manifest.note} Train it again with precision = "fp32".')
    return source.on(prepared)


def locate(name: str, revision: str | None = None, *, whole: bool = True) -> Source:
    """Its reading is still to be set. Unless `whole`, what the Hub's cache has of it is not added to."""
    folder = Path(name)
    if name in NETWORKS:
        return Source(name, None, folder, name, backend="numpy" if name in CLOSED_FORM else "torch")
    if folder.is_absolute() and is_prepared(folder):
        prepared = open_prepared(folder, None)
        return Source(name, None, folder, prepared.manifest.source, prepared.manifest.reading).on(prepared)
    if not folder.is_absolute():
        folder = _download(name, revision, whole)
        revision = folder.name
    if not (folder / "config.json").is_file() or not _weight_files(folder):
        raise InputError(
            f"The model {name} has no config.json and weights. "
            "Give a Hugging Face model's name, or a folder written by save_pretrained."
        )
    weights = _digest([folder / "config.json", *_weight_files(folder)])
    processing = _digest([*_matching(folder, _PROCESSING), *_module_files(folder, "Dense")])
    processing.update(pooling_of(folder).encode())
    return Source(name, revision, folder, f"{weights.hexdigest()[:32]}.{processing.hexdigest()[:16]}")


def find_files(name: str, revision: str | None, files: list[str]) -> Path:
    """A model's folder. From the Hub it takes only these files, and none if its cache has one of them."""
    if name in NETWORKS or Path(name).is_absolute():
        return Path(name)
    with suppress(InputError):
        folder = _fetch(name, revision, files[:1], offline=True)
        if _matching(folder, files):
            return folder
    return _fetch(name, revision, files)


def public_name(name: str) -> str:
    """A model's name without the path to it."""
    return Path(name).name if Path(name).is_absolute() else name


def model_files(source: Source) -> list[Path]:
    """All that loading it reads. Some are in subfolders."""
    modules = _module_files(source.folder, "Pooling", "Dense")
    return [*_matching(source.folder, _DESCRIPTIONS), *modules, *_weight_files(source.folder)]


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def _module_files(folder: Path, *kinds: str) -> list[Path]:
    return [path for module in module_folders(folder, *kinds) for path in _matching(module, _MODULE_FILES)]


def _weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (_matching(folder, [pattern]) for pattern in _WEIGHTS)), [])


def _digest(files: Iterable[Path]) -> "hashlib._Hash":
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest


def _download(name: str, revision: str | None, whole: bool) -> Path:
    """The Hub's cache keeps the revision that it has, and the network supplies only what it lacks."""
    folder = None
    with suppress(InputError):
        folder = _fetch(name, revision, ["config.json", _WEIGHTS[0]], offline=True)
    if not (folder and _weight_files(folder) and _matching(folder, ["tokenizer*", "preprocessor*"])):
        folder = _fetch(name, revision, [*_DESCRIPTIONS, _WEIGHTS[0]])
        folder = folder if _weight_files(folder) else _fetch(name, folder.name, _WEIGHTS[1:])
    if whole:
        with suppress(InputError):  # with no network, a file that matters is named when it is read
            _complete(name, folder.name, _DESCRIPTIONS)
            modules = module_folders(folder, "Pooling", "Dense")
            if files := [f"{module.name}/{file}" for module in modules for file in _MODULE_FILES]:
                _complete(name, folder.name, files)
    return folder


def _complete(name: str, commit: str, patterns: list[str]) -> None:
    """Other programs cache only the files that they read, and leave no list of the rest."""
    from huggingface_hub import get_cached_repo_tree

    try:
        get_cached_repo_tree(name, revision=commit)
        _fetch(name, commit, patterns, offline=True)
    except Exception:  # the Hub client has no common base for its errors
        _fetch(name, commit, patterns)


def _fetch(name: str, revision: str | None, patterns: list[str], *, offline: bool = False) -> Path:
    from huggingface_hub import snapshot_download

    ignored = [] if any("/" in pattern for pattern in patterns) else ["*/*"]
    files: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": ignored}
    try:
        return Path(snapshot_download(name, revision=revision, local_files_only=offline, **files))
    except Exception as error:  # the Hub client has no common base for its errors
        raise InputError(
            f"The model {name!r} is not a folder, and the Hub did not supply it ({type(error).__name__}). "
            f"Check its name, its revision and your connection. Built in: {listed(NETWORKS)}."
        ) from None
