"""Where a pretrained model's files are, and which weights they hold."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewfed.common.errors import InputError, listed
from fewfed.common.recipe.schema import NETWORKS

_DESCRIPTIONS = ["*.json", "*.txt", "*.model"]
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]  # in order of preference


@dataclass(frozen=True)
class Source:
    name: str  # a built-in network, a Hub name, or a folder's absolute path
    revision: str | None
    folder: Path
    fingerprint: str

    @property
    def pretrained(self) -> bool:
        return self.name not in NETWORKS


def find_model(name: str, revision: str | None = None) -> Source:
    """Locate a model, downloading it if it is on the Hub."""
    folder = Path(name)
    if name in NETWORKS:
        return Source(name, None, folder, name)
    if not folder.is_absolute():
        folder = _download(name, revision)
        revision = folder.name
    if not (folder / "config.json").is_file() or not _weight_files(folder):
        raise InputError(
            f"The model {name} has no config.json and weights. "
            "Give a Hugging Face model's name, or a folder written by save_pretrained."
        )
    digest = hashlib.sha256()
    for path in [folder / "config.json", *_weight_files(folder)]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return Source(name, revision, folder, digest.hexdigest()[:32])


def find_files(name: str, revision: str | None, files: list[str]) -> Path:
    """A model's folder. From the Hub it takes only these files, and none if its cache has one of them."""
    if name in NETWORKS or Path(name).is_absolute():
        return Path(name)
    with suppress(InputError):
        folder = _fetch(name, revision, files, offline=True)
        if any((folder / file).exists() for file in files):
            return folder
    return _fetch(name, revision, files)


def public_name(name: str) -> str:
    """A model's name without the path to it."""
    return Path(name).name if Path(name).is_absolute() else name


def model_files(source: Source) -> list[Path]:
    """All that loading it reads."""
    return [
        *(path for pattern in _DESCRIPTIONS for path in source.folder.glob(pattern)),
        *_weight_files(source.folder),
    ]


def _weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHTS)), [])


def _download(name: str, revision: str | None) -> Path:
    """A model that is already in the Hub's cache is used as it is, without the network."""
    with suppress(InputError):
        folder = _fetch(name, revision, [*_DESCRIPTIONS, _WEIGHTS[0]], offline=True)
        if _weight_files(folder) and [*folder.glob("tokenizer*"), *folder.glob("preprocessor*")]:
            return folder
    folder = _fetch(name, revision, [*_DESCRIPTIONS, _WEIGHTS[0]])
    return folder if _weight_files(folder) else _fetch(name, revision, _WEIGHTS[1:])


def _fetch(name: str, revision: str | None, patterns: list[str], *, offline: bool = False) -> Path:
    from huggingface_hub import snapshot_download

    files: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": ["*/*"]}
    try:
        return Path(snapshot_download(name, revision=revision, local_files_only=offline, **files))
    except Exception as error:  # the Hub client has no common base for its errors
        raise InputError(
            f"The model {name!r} is not a folder, and the Hub did not supply it ({type(error).__name__}). "
            f"Check its name and your connection. Built in: {listed(NETWORKS)}."
        ) from None
