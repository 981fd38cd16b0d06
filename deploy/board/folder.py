"""The layout of a device's folder."""

import json
from dataclasses import dataclass
from pathlib import Path

from fewfed.client.settings import DeviceSettings
from fewfed.common.errors import InputError
from fewfed.common.files import FORMAT, check_format, write_atomically


@dataclass(frozen=True)
class DeviceFolder:
    path: Path

    @property
    def settings(self) -> Path:
        return self.path / "device.json"

    @property
    def socket(self) -> Path:
        return self.path / "worker.sock"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def read_settings(self) -> DeviceSettings:
        try:
            content = self.settings.read_bytes()
        except OSError as error:
            raise InputError(
                f"Cannot read {self.settings}: {error.strerror}. Give the folder of `fewfed device up`."
            ) from None
        check_format(json.loads(content)["format"], self.settings)
        return DeviceSettings.model_validate_json(content)

    def write_settings(self, settings: DeviceSettings) -> None:
        content = {"format": FORMAT, **settings.model_dump(mode="json")}
        write_atomically(self.settings, json.dumps(content, indent=2).encode() + b"\n")
