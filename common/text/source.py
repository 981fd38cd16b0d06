"""Where a pretrained model's files are, and which weights they hold."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from fewfed.common.errors import InputError

_DESCRIPTIONS = ["*.json", "*.txt", "*.model"]
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]  # in order of preference


@dataclass(frozen=True)
class Source:
    name: str  # a Hub name, or a folder's absolute path
    revision: str | None
    folder: Path
    fingerprint: str


def find_model(name: str, revision: str | None = None) -> Source:
    """Locate a model, downloading it if it is on the Hub."""
    folder = Path(name)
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


def _weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHTS)), [])


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        for weights in _WEIGHTS:
            patterns = [*_DESCRIPTIONS, weights]
            folder = Path(
                snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"])
            )
            if _weight_files(folder):
                break
    except Exception as error:  # the Hub client has no common base for its errors
        raise InputError(
            f"The model {name!r} is not a folder, and the Hub did not supply it ({type(error).__name__}). "
            "Check the name, such as FacebookAI/roberta-base, and your connection."
        ) from None
    return folder
