"""The layout of a device's folder."""

import json
import tomllib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import tomli_w
from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from fewfed.client.settings import DeviceSettings, Limits
from fewfed.client.storage.local_data import DEFAULT_DATA, LocalData, erase
from fewfed.client.storage.store import Store
from fewfed.common.errors import DamagedError, InputError, RunError
from fewfed.common.files import FORMAT, Subpath, check_format, located, reading, write_atomically, writing
from fewfed.common.models.cache import FeatureCache
from fewfed.common.protocol.consent import ALL, Consent
from fewfed.common.protocol.worker_socket import calling
from fewfed.common.recipe.schema import Count, Section


class Uplink(BaseModel, frozen=True):
    address: str
    authority: Path | None = None
    key: Path | None = None


class Kit(Section):
    """What a kit's installer has left."""

    format: int
    name: str
    board: str
    superlink: str
    models: list[str]
    data: str = DEFAULT_DATA
    encoding: str = "utf-8"


class Owner(Consent):
    data: str | None = None
    encoding: str | None = None
    threads: Count | None = None
    limits: Limits = Limits()

    @property
    def consent(self) -> Consent:
        return Consent(**self.model_dump(include=set(Consent.model_fields)))


Written = TypeVar("Written", Kit, Owner)


@dataclass(frozen=True)
class DeviceFolder:
    path: Path

    settings = Subpath("device.json")
    socket = Subpath("worker.sock")
    lock = Subpath(".lock")
    logs = Subpath("logs")

    @property
    def kit(self) -> Kit | None:
        remedy = "Install the device's kit again."
        if (kit := self._read(Kit, "kit.toml", remedy)) is None and (self.path / "kit.env").exists():
            raise DamagedError(f"{self.path / 'kit.toml'} is missing. {remedy}")
        return kit

    @property
    def owner(self) -> Owner:
        """A cut file looks like an edited one, so a limit in force is lifted only by a line that says so."""
        path = self.path / "owner.toml"
        owner = self._read(Owner, path.name, "Correct it, or restore it.") or Owner()
        before = self.read_settings() if self.settings.exists() else Owner()
        if lines := owner.limits.lifted_unsaid(before.limits):
            held = tomli_w.dumps(before.limits.model_dump(exclude_defaults=True)).splitlines()
            raise DamagedError(
                f"{path} has lost limits that the device last ran under: {'; '.join(held)}. Put them back "
                f"under [limits] or, to lift them, write there: {'; '.join(lines)}."
            )
        if lines := owner.lifted_unsaid(before.consent):
            raise DamagedError(
                f"{path} has lost rules of privacy that the device last ran under. Put them back from "
                f"{self.settings} or, to lift them, write at its top: {'; '.join(lines)}."
            )
        if path.exists() and not path.stat().st_size:
            raise DamagedError(f"{path} is empty. Restore it or, if it should set nothing, delete it.")
        return owner

    def allow_clear(self) -> None:
        """The line goes first, since after a table's heading it would belong to that table."""
        path, owner = self.path / "owner.toml", self.owner
        if ALL in owner.allow_clear:
            return
        if "allow_clear" in owner.model_fields_set:
            raise InputError(f'{path} already sets allow_clear. Change it there, to ["{ALL}"].')
        with writing(self.path, "Give another folder."):
            text = path.read_text("utf-8-sig") if path.exists() else ""
            write_atomically(path, f'allow_clear = ["{ALL}"]\n{text}'.encode())

    @property
    def uplink(self) -> Uplink | None:
        """The kit's, or else the last that was dialled."""
        if kit := self.kit:
            return Uplink(address=kit.superlink, authority=self.path / "ca.crt", key=self.path / "node.key")
        path = self.path / "uplink.json"
        with reading(path, "Delete it, and run `fewfed device up` with --superlink."):
            return Uplink.model_validate_json(path.read_bytes()) if path.exists() else None

    def write_uplink(self, uplink: Uplink) -> None:
        write_atomically(self.path / "uplink.json", uplink.model_dump_json().encode())

    def data_path(self, typed: str | None = None) -> Path | None:
        data = typed or self.owner.data or (self.kit and self.kit.data)
        return located(data, self.path) if data else None

    @contextmanager
    def local_data(self) -> Iterator[LocalData]:
        """Beside any worker, which may be using them too."""
        settings = self.read_settings()
        with (
            closing(Store(self.path)) as store,
            closing(FeatureCache(self.path / "cache", settings.cache_limit_bytes)) as cache,
        ):
            yield LocalData(settings, store, cache)

    def erase(self) -> None:
        """Through the worker, if the device is up."""
        try:
            with FileLock(self.lock, timeout=0):
                erase(self.path)
        except Timeout:
            try:
                with calling(self.socket, "Erase", 3600) as call:
                    call(b"")
            except ConnectionError as error:
                raise RunError(
                    f"Cannot erase {self.path}: {error}. Stop the device, and try again."
                ) from None

    def _read(self, kind: type[Written], name: str, remedy: str) -> Written | None:
        path = self.path / name
        try:
            table = tomllib.loads(path.read_text("utf-8-sig"))
            check_format(table.get("format", FORMAT), path)
            return kind.model_validate(table)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise InputError(
                f"Cannot read {path}: {error.strerror}. Act as the device's user: sudo -u fewfed."
            ) from None
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(
                f"{path}, {'.'.join(map(str, problem['loc']))}: {problem['msg']}. {remedy}"
            ) from None
        except (tomllib.TOMLDecodeError, UnicodeError) as error:
            raise InputError(f"{path} is not valid TOML: {error}. {remedy}") from None

    def read_settings(self) -> DeviceSettings:
        try:
            content = self.settings.read_bytes()
        except OSError as error:
            raise InputError(
                f"Cannot read {self.settings}: {error.strerror}. Give the folder of `fewfed device up`."
            ) from None
        with reading(self.settings, "Delete it, and start the device again. Its examples stay."):
            check_format(json.loads(content)["format"], self.settings)
            return DeviceSettings.model_validate_json(content)

    def write_settings(self, settings: DeviceSettings) -> None:
        content = {"format": FORMAT, **settings.model_dump(mode="json")}
        write_atomically(self.settings, json.dumps(content, indent=2).encode() + b"\n")
