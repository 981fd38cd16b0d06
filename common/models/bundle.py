"""A saved model's files, and the same as one message."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from fewfed.common.errors import DamagedError, InputError
from fewfed.common.files import check_format, read_arrays, reading, write_arrays, write_atomically
from fewfed.common.models.source import Pretrained, Source, public_name
from fewfed.common.protocol.payload import LEVEL, Arrays, Payload
from fewfed.common.recipe.schema import Task, Tune

DESCRIPTION, TENSORS = "model.json", "trained.safetensors"
GRAPHS = "graphs"
MODEL_FORMAT = 2
_SEAL = "description_sha256"  # among the tensors, to tie them to their description
_REMEDY = "Restore the model's folder from a copy, train or publish it again, or resume its unfinished run."


def read_task(run: Path) -> Task:
    return Task.model_validate(read_description(run)["task"])


def read_members(run: Path) -> list[Pretrained]:
    """The pretrained model under it, or each of an ensemble's."""
    return Pretrained.model_validate(read_description(run)["pretrained"]).members


def graphs_in(run: Path) -> list[Path]:
    """The prepared graphs that it carries, so that it needs no other file and no torch."""
    return sorted((run / "model" / GRAPHS).absolute().glob("[!.]*"))


def read_description(run: Path) -> dict[str, Any]:
    path = run / "model" / DESCRIPTION
    if not path.exists() and not path.with_name(TENSORS).exists():
        raise InputError(f"{run} holds no fewfed model. Give the folder that `fewfed run --out` wrote.")
    with reading(path, _REMEDY):
        description = json.loads(path.read_bytes())
        check_format(description["format"], path, MODEL_FORMAT)
        for key, kind in {"pretrained": Pretrained, "task": Task, "tune": Tune}.items():
            kind.model_validate(description[key])  # type: ignore[attr-defined]
    return description


def read_tensors(run: Path) -> Arrays:
    description, path = read_description(run), run / "model" / TENSORS
    tensors = read_arrays(path, _REMEDY)
    if (seal := tensors.pop(_SEAL, None)) is None and description["format"] == 1:
        if _summarised_sha256(run) not in (None, model_sha256(_flattened(tensors))):
            raise DamagedError(f"{path} is damaged: it is not the model of summary.json. {_REMEDY}")
    elif seal is None or seal.tobytes() != _seal_of(description):
        raise DamagedError(f"{path} and {path.with_name(DESCRIPTION)} do not belong together. {_REMEDY}")
    return tensors


def write_model(folder: Path, description: dict[str, Any], tensors: Arrays) -> None:
    """A run's description never changes, so a cut between the two files leaves its model whole."""
    write_arrays(folder / TENSORS, tensors | {_SEAL: np.frombuffer(_seal_of(description), np.uint8)})
    write_atomically(folder / DESCRIPTION, json.dumps(description, indent=2).encode() + b"\n")


def model_sha256(model: Arrays) -> str:
    digest = hashlib.sha256()
    for name in sorted(model):
        digest.update(model[name].tobytes())
    return digest.hexdigest()


def bundle_of(run: Path) -> Payload:
    """Its `model` is the description, which names no path."""
    description = read_description(run)
    names = ({"name": public_name(each.name)} for each in read_members(run))
    return Payload({"model": _placed(description, names)}, read_tensors(run))


def bundle_id(bundle: Payload) -> str:
    content = Payload({"model": bundle.fields["model"]}, bundle.arrays).to_bytes()
    return hashlib.sha256(content).hexdigest()[:12]


def unbundle(bundle: Payload, source: Source, run: Path) -> None:
    """Save it over this machine's copy of the pretrained model."""
    places = (
        {"name": str(each.folder) if each.graph else each.name, "revision": each.revision}
        for each in source.members
    )
    write_model(run / "model", _placed(bundle.fields["model"], places), bundle.arrays)


def _placed(description: dict[str, Any], places: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """With these keys in each member's record."""
    records = [description["pretrained"], *description["pretrained"].get("others", ())]
    first, *others = (record | place for record, place in zip(records, places, strict=False))
    return description | {"pretrained": first | {"others": others} if others else first}


def _seal_of(description: dict[str, Any]) -> bytes:
    """Of all but where the pretrained model is, which its owner may change."""
    nowhere = _placed(description, repeat({"name": None, "revision": None}))
    return hashlib.sha256(json.dumps(nowhere).encode()).digest()


def _summarised_sha256(run: Path) -> str | None:
    """Format 1 has no digest of its own, but a finished run's summary has one."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads((run / "summary.json").read_bytes())["model_sha256"]
    return None


def _flattened(tensors: Arrays) -> Arrays:
    own = (name for name in tensors if not name.startswith(LEVEL))
    trained = [name for name in own if "." in name or name == "word_bias"]
    weights = np.concatenate([np.empty(0, np.float32), *(tensors[name].ravel() for name in trained)])
    return {name: array for name, array in tensors.items() if name not in trained} | {"weights": weights}
