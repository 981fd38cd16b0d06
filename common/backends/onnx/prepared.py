"""A prepared model's folder: one graph, a tokenizer if it reads text, and a manifest that pins them."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import TypeAdapter

from fewfed.common.errors import DamagedError, InputError
from fewfed.common.files import check_format, reading
from fewfed.common.portable.reading import Reading

GRAPH, TOKENIZER, MANIFEST = "model.onnx", "tokenizer.json", "manifest.json"
REMEDY = "Delete its folder, then prepare or copy the model again."
_FORMAT = 1

Precision = Literal["int8", "int8-mixed", "int8-blocks", "fp32"]  # from the fastest to the safest
PRECISIONS: tuple[Precision, ...] = get_args(Precision)


@dataclass(frozen=True)
class Manifest:
    model: str  # its public name
    revision: str | None
    source: str  # the fingerprint of what it was made from
    reading: Reading
    masked: bool  # whether it reads a prompt's mask
    depth: int | None
    precision: Precision
    drifted: tuple[Precision, ...]  # the faster precisions that failed the probes
    width: int
    flops: tuple[int, int, int]  # per row, per token, and per pair of tokens

    # Of text.
    positions: int = 0
    token_types: int = 0
    special_tokens: dict[str, int | None] = field(default_factory=dict)

    # Of images, whose mean and spread are in the graph.
    side: int | None = None

    @property
    def backend(self) -> str:
        """How requests and saved models name this form of the model, as in `onnx:int8`."""
        return f"onnx:{self.precision}{':masked' * self.masked}{f':{self.depth}' * bool(self.depth)}"

    @property
    def note(self) -> str | None:
        """For the user, if it is slower than it could have been."""
        if not self.drifted:
            return None
        return f"{self.model} runs in {self.precision}, since its features drift in {self.drifted[-1]}."


@dataclass(frozen=True)
class Prepared:
    folder: Path
    fingerprint: str  # of the graph's bytes, the tokenizer's and the manifest
    manifest: Manifest

    @property
    def files(self) -> list[Path]:
        return [*_pinned(self.folder, self.manifest), self.folder / MANIFEST]


def form_of(backend: str) -> dict[str, Any]:
    """The inverse of `Manifest.backend`, as options for `prepare`."""
    if not (parts := re.fullmatch(rf"onnx:({'|'.join(PRECISIONS)})(:masked)?(?::([1-9]\d?))?", backend)):
        raise InputError(f"This version of fewfed cannot prepare a model as {backend!r}. Upgrade it.")
    return {"precision": parts[1], "masked": bool(parts[2]), "depth": parts[3] and int(parts[3])}


def is_prepared(folder: Path) -> bool:
    begun = (folder / GRAPH).exists() or (folder / MANIFEST).exists()
    return begun and not (folder / "config.json").exists()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    settings = {"format": _FORMAT, **asdict(manifest)}
    settings["fingerprint"] = _fingerprint(settings, _pinned(folder, manifest))
    (folder / MANIFEST).write_text(json.dumps(settings, indent=2, sort_keys=True))


def open_prepared(folder: Path, expected: str | None) -> Prepared:
    """Hashes every file. With no `expected` fingerprint that finds damage, but not a substitute."""
    with reading(folder / MANIFEST, REMEDY):
        settings = json.loads((folder / MANIFEST).read_bytes())
        check_format(settings["format"], folder / MANIFEST, _FORMAT)
        recorded = settings.pop("fingerprint")
        manifest = TypeAdapter(Manifest).validate_python(settings)
    found = _fingerprint(settings, _pinned(folder, manifest))
    if found != recorded:
        raise DamagedError(f"The files in {folder} have changed since they were prepared. {REMEDY}")
    if expected not in (None, found):
        raise DamagedError(f"{folder} holds the model {found}, not the expected {expected}. {REMEDY}")
    return Prepared(folder, found, manifest)


def _pinned(folder: Path, manifest: Manifest) -> list[Path]:
    return [folder / GRAPH] if manifest.side else [folder / GRAPH, folder / TOKENIZER]


def _fingerprint(settings: dict[str, Any], files: list[Path]) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for path in files:
        with reading(path, REMEDY), path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
