"""The layout of a run folder, and its files, verified as they are read."""

import json
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fewfed.common import files
from fewfed.common.files import Subpath, reading
from fewfed.common.protocol.payload import Payload
from fewfed.server.run.job import Job

_RESTORE = "Restore it from a copy, or train again in a new folder, with --from to keep what was learnt."


@dataclass(frozen=True)
class RunFolder:
    path: Path

    recipe = Subpath("recipe.toml")
    rounds = Subpath("rounds.jsonl")
    summary = Subpath("summary.json")
    model = Subpath("model")
    checkpoint = Subpath("checkpoint/state.safetensors")
    fitted = Subpath("fitted.safetensors")
    logs = Subpath("logs")
    notices = Subpath("logs/notices.txt")
    report = Subpath("report.html")
    cache = Subpath("cache")  # what a finished run's emulated devices had cached
    work = Subpath("checkpoint/work")  # emulated devices, caches and all that only an unfinished run needs
    test_cache = Subpath("checkpoint/work/cache")
    job = Subpath("checkpoint/work/job.json")
    progress = Subpath("checkpoint/work/progress")
    waiting = Subpath("checkpoint/work/waiting.json")
    server_pid = Subpath("checkpoint/work/server.pid")
    server_lock = Subpath("checkpoint/work/server.lock")
    failure = Subpath("checkpoint/work/failure.txt")

    def say(self, text: str) -> None:
        """To whoever follows the run."""
        with self.notices.open("a", encoding="utf-8") as notices:
            notices.write(text + "\n")

    def device(self, name: str) -> Path:
        return self.work / "devices" / name

    def make(self) -> None:
        """Private, since it holds rows and features of them."""
        files.make_folder(self.path)
        self.path.chmod(0o700)

    def read_recipe(self) -> dict[str, Any]:
        """TOML that is cut between lines still parses, so its last key must be there."""
        with reading(self.recipe, _RESTORE):
            table = tomllib.loads(text := self.recipe.read_text("utf-8-sig"))
            files.check_format(table.pop("format", files.FORMAT), self.recipe)
            if "held_out" not in table["publish"] or not text.endswith("\n"):
                raise ValueError
        return table

    def read_checkpoint(self) -> Payload:
        with reading(self.checkpoint, _RESTORE):
            stored = Payload.from_arrays(files.read_arrays(self.checkpoint, _RESTORE))
            files.check_format(stored.fields.pop("format"), self.checkpoint)
        return stored

    def read_rounds(self) -> list[dict[str, Any]]:
        """Those that the summary or the checkpoint vouches for. A later line may be unfinished."""
        if self.summary.exists():
            count = self.read_summary()["rounds"]
        else:
            count = self.read_checkpoint().fields["lines"] if self.checkpoint.exists() else 0
        with reading(self.rounds, _RESTORE):
            lines = self.rounds.read_bytes().split(b"\n")[:-1] if count else []
            return [json.loads(lines[at]) for at in range(count)]

    def read_summary(self) -> dict[str, Any]:
        with reading(self.summary, _RESTORE):
            summary = json.loads(self.summary.read_bytes())
            files.check_format(summary["format"], self.summary)
        return summary

    def write_summary(self, summary: dict[str, Any]) -> None:
        files.write_atomically(self.summary, json.dumps(summary, indent=2).encode() + b"\n")

    def read_job(self) -> Job:
        with reading(self.job, _RESTORE):
            return Job.model_validate_json(self.job.read_bytes())

    def read_fitted(self) -> set[int]:
        """Tags of the labelled rows that the model has learnt from here. A real device keeps its own."""
        return set(self._fitted_record("tags"))

    def records_all_fitted(self) -> bool:
        """Not if the model, or one that it started from, has learnt on a fleet or in a run of format 1."""
        return any(self._fitted_record("complete"))

    def _fitted_record(self, name: str) -> list[int]:
        if not self.fitted.exists():
            return []
        remedy = "Restore it, or delete it. Without it, rows that were fitted are scored like new ones."
        with reading(self.fitted, remedy):
            return files.read_arrays(self.fitted, remedy).get(name, np.empty(0)).tolist()

    def write_fitted(self, tags: Collection[int], *, complete: bool) -> None:
        arrays = {"tags": np.array(sorted(tags), np.int64), "complete": np.array([complete], np.int64)}
        files.write_arrays(self.fitted, arrays)
