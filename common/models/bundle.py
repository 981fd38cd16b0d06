"""A saved model's files, and the same as one message. None of this needs torch."""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.numpy

from fewfed.common.errors import InputError
from fewfed.common.files import check_format, write_atomically
from fewfed.common.messages import Arrays, Packet
from fewfed.common.models.source import Source, public_name
from fewfed.common.recipe.schema import Task

DESCRIPTION, TENSORS = "model.json", "trained.safetensors"


def read_task(run: Path) -> Task:
    return Task.model_validate(read_description(run)["task"])


def read_description(run: Path) -> dict[str, Any]:
    path = run / "model" / DESCRIPTION
    try:
        description = json.loads(path.read_bytes())
    except (OSError, ValueError):
        raise InputError(
            f"{run} holds no fewfed model. Give the folder that `fewfed run --out` wrote."
        ) from None
    check_format(description["format"], path)
    return description


def read_tensors(run: Path) -> Arrays:
    try:
        return safetensors.numpy.load_file(run / "model" / TENSORS)
    except (OSError, safetensors.SafetensorError):
        raise InputError(f"{run / 'model' / TENSORS} is missing or damaged. Copy it again.") from None


def bundle_of(run: Path) -> Packet:
    """Its `model` is the description, which names no path."""
    description = read_description(run)
    description["pretrained"] |= {"name": public_name(description["pretrained"]["name"])}
    return Packet({"model": description}, dict(sorted(read_tensors(run).items())))


def bundle_id(bundle: Packet) -> str:
    return hashlib.sha256(Packet({"model": bundle.fields["model"]}, bundle.arrays).to_bytes()).hexdigest()[
        :12
    ]


def unbundle(bundle: Packet, source: Source, run: Path) -> None:
    """Save it over this machine's copy of the pretrained model."""
    pretrained = {"name": source.name, "revision": source.revision, "fingerprint": source.fingerprint}
    description = bundle.fields["model"] | {"pretrained": pretrained}
    write_atomically(run / "model" / TENSORS, safetensors.numpy.save(bundle.arrays))
    write_atomically(run / "model" / DESCRIPTION, json.dumps(description, indent=2).encode() + b"\n")
