"""Write a kit from the files beside this one, a device's record, and our own installed code."""

import importlib
import io
import re
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import tomli_w

from fewfed.common.boards import BOARDS
from fewfed.common.errors import InputError
from fewfed.common.files import FORMAT
from fewfed.common.models.choice import graph_for
from fewfed.common.models.source import Source, find_model, model_files, weights_id
from fewfed.common.recipe.reading import DEFAULT_MODELS, LIGHT_MODEL
from fewfed.common.recipe.schema import CLOSED_FORM, NETWORKS
from fewfed.server.fleet.folder import Enrolled, FleetFolder

_HERE = Path(__file__).parent
_FILES = _HERE / "files"
_ROOT = Path("fewfed-kit")
# Each board's pins, and the minor version of the oldest glibc 2 that they allow.
PINS = dict.fromkeys(BOARDS, ("arm64", 28)) | {"tx2": ("tx2", 27)}
# For an environment that has torch, as on an x86 stand-in.
_STAY_LIGHT = b'import sys\n\nsys.modules["torch"] = None  # this is a light kit\n'
CONSENT = 'allow_clear = ["all"]'


def write_kit(
    out: Path, device: Enrolled, fleet: FleetFolder, key: bytes | None, *, offline: bool, allow_clear: bool
) -> None:
    """Only its owner can read it."""
    try:
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=out.parent) as scratch:
            contents = dict(_contents(device, fleet.settings.address, offline)) | dict(_code())
            contents[Path("ca.crt")] = fleet.authority
            if key:
                contents[Path("node.key")] = key
            if allow_clear:
                contents[Path("owner.toml")] = f"{CONSENT}\n".encode() + (_FILES / "owner.toml").read_bytes()
            for path in download_wheels(device, Path(scratch) / "wheels") if offline else ():
                contents[Path("wheels", path.name)] = path
            contents[Path("contents")] = "".join(f"{path}\n" for path in sorted(contents)).encode()
            (draft := Path(scratch) / "kit").touch(0o600)
            _archive(draft, contents)
            draft.rename(out)
    except OSError as error:
        raise InputError(
            f"Cannot write {out}: {error.strerror}. Give --out a file in a folder that exists."
        ) from None


def _contents(device: Enrolled, address: str, offline: bool) -> Iterator[tuple[Path, Path | bytes]]:
    yield from ((path.relative_to(_FILES), path) for path in _FILES.rglob("*") if path.is_file())
    models = list(device.models or ([LIGHT_MODEL] if device.light else DEFAULT_MODELS))
    for at, name in enumerate(models):
        if carried := _carried(name, device, offline):
            identity, folder, files = carried
            models[at] = f"./pretrained/{identity}"
            yield from ((models[at] / path.relative_to(folder), path) for path in files)
    own = device.model_dump(include={"name", "board", "data", "encoding"}, exclude_none=True)
    settings = {"format": FORMAT, **own, "superlink": address, "models": models}
    [uv] = re.findall(r"(?m)^uv==.*", _pins(device.board, light=False).read_text())  # which fetches Python
    variables = {"name": device.name, "board": device.board, "glibc": str(PINS[device.board][1]), "uv": uv}
    yield Path("kit.toml"), tomli_w.dumps(settings).encode()
    yield Path("kit.env"), "".join(f"{key}={shlex.quote(text)}\n" for key, text in variables.items()).encode()
    if device.light:
        yield Path("code/sitecustomize.py"), _STAY_LIGHT
    yield Path("requirements.txt"), _pins(device.board, light=device.light)


def _carried(name: str, device: Enrolled, offline: bool) -> tuple[str, Path, list[Path]] | None:
    """The id, folder and files of a model that the device could not fetch, or could not prepare."""
    if name in NETWORKS:
        if device.light and name not in CLOSED_FORM:
            raise InputError(
                f"The network {name} needs torch, which a light kit lacks. Give --full, or another --model."
            )
        return None
    if device.light:
        graph = graph_for(name)
        return graph.fingerprint[:32], graph.folder, graph.files
    if not (offline or Path(name).is_absolute()):
        return None
    model = _loadable(find_model(name), device.board)
    return weights_id(model.fingerprint), model.folder, model_files(model)


def _pins(board: str, *, light: bool) -> Path:
    return _HERE / "pins" / f"{PINS[board][0]}{'-light' * light}.txt"


def download_wheels(device: Enrolled, folder: Path) -> list[Path]:
    pins, glibc = _pins(device.board, light=device.light), PINS[device.board][1]
    tags = ["manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, glibc + 1))]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:"]
    command += ["--python-version", "3.11", *(f"--platform={tag}" for tag in tags), "--dest", str(folder)]
    if subprocess.run([*command, "-r", pins], stdout=sys.__stderr__).returncode:
        raise InputError("pip could not download the board's wheels. Check your connection.")
    return sorted(folder.glob("*.whl"))


def _loadable(model: Source, board: str) -> Source:
    """transformers refuses pickled weights below torch 2.6, which cannot load them safely."""
    if board == "tx2" and any(path.suffix == ".bin" for path in model_files(model)):
        raise InputError(
            f"{model.name} has its weights in .bin files, which a TX2's torch cannot load. Save it again "
            "with save_pretrained, which writes safetensors, and use that folder here and in the recipe."
        )
    return model


def _code() -> Iterator[tuple[Path, Path | bytes]]:
    """The server's own version, so that the two always match."""
    parts = "client", "common", "deploy", "server", "strategies"
    for package in ("fewfed", *(f"fewfed.{part}" for part in parts)):
        source = Path(importlib.import_module(package).__path__[0])
        for path in source.rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                yield Path("code", *package.split("."), path.relative_to(source)), path
    metadata = f"Metadata-Version: 2.1\nName: fewfed\nVersion: {version('fewfed')}\n"
    yield Path("code", f"fewfed-{version('fewfed')}.dist-info", "METADATA"), metadata.encode()


def _archive(path: Path, contents: dict[Path, Path | bytes]) -> None:
    modes = {"install.sh": 0o755, "fewfed": 0o755, "node.key": 0o600}
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, content in sorted(contents.items()):
            member = tarfile.TarInfo(str(_ROOT / name))
            member.mode, member.mtime = modes.get(str(name), 0o644), int(time.time())
            member.size = len(content) if isinstance(content, bytes) else content.stat().st_size
            with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
                archive.addfile(member, file)
