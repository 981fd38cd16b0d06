"""The layout of a run folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewfed.common.files import check_format, write_atomically


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.toml"

    @property
    def rounds(self) -> Path:
        return self.path / "rounds.jsonl"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint" / "state.safetensors"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def notices(self) -> Path:
        return self.logs / "notices.txt"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def cache(self) -> Path:
        """What a finished run's emulated devices had cached."""
        return self.path / "cache"

    @property
    def work(self) -> Path:
        """Emulated devices, caches and the like, which only an unfinished run needs."""
        return self.path / "checkpoint" / "work"

    @property
    def test_cache(self) -> Path:
        return self.work / "cache"

    @property
    def job(self) -> Path:
        return self.work / "job.json"

    @property
    def progress(self) -> Path:
        return self.work / "progress"

    @property
    def server_pid(self) -> Path:
        return self.work / "server.pid"

    @property
    def server_lock(self) -> Path:
        return self.work / "server.lock"

    @property
    def failure(self) -> Path:
        return self.work / "failure.txt"

    def say(self, text: str) -> None:
        """To whoever follows the run."""
        with self.notices.open("a", encoding="utf-8") as notices:
            notices.write(text + "\n")

    def device(self, name: str) -> Path:
        return self.work / "devices" / name

    def read_rounds(self) -> list[dict[str, Any]]:
        """Every whole line; one that is being written, or was cut short, is left out."""
        lines = self.rounds.read_bytes().split(b"\n")[:-1] if self.rounds.exists() else []
        return [json.loads(line) for line in lines]

    def read_summary(self) -> dict[str, Any]:
        summary = json.loads(self.summary.read_bytes())
        check_format(summary["format"], self.summary)
        return summary

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_atomically(self.summary, json.dumps(summary, indent=2).encode() + b"\n")
