"""`fewfed smoke`: proof that the installed package works across real processes, with no network."""

import os
import signal
from pathlib import Path
from typing import Any

from fewfed.common.errors import RunError
from fewfed.common.recipe.reading import read_recipe
from fewfed.deploy.workflows.observer import SILENT, Observer
from fewfed.deploy.workflows.run import launch
from fewfed.server.run.folder import RunFolder


class _OutOfTime(BaseException):
    """Not an Exception, so that no library on the way out can swallow it."""


def smoke(folder: Path, devices: int, limit_s: int, observer: Observer = SILENT) -> dict[str, Any]:
    def give_up(*_: object) -> None:
        raise _OutOfTime

    os.environ["HF_HUB_OFFLINE"] = "1"
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(limit_s)
    try:
        from fewfed.deploy.simulation.tiny import write_project

        split = {"devices": devices, "labels": 24, "label_skew": 1000}
        rounds = {"devices": devices, "gold_rounds": 1}
        recipe = read_recipe(write_project(folder, method="fedfsl-bias", rounds=1, split=split, round=rounds))
        summary = launch(recipe, folder / "run", "local", resume=False, observer=observer)
    except _OutOfTime:
        remedy = "Raise --limit on a slow machine."
        raise RunError(f"The smoke run took more than {limit_s} s. {remedy}") from None
    finally:
        signal.alarm(0)
    check_contributions(RunFolder(folder / "run"), devices)
    return summary


def check_contributions(run: RunFolder, devices: int) -> None:
    for line in run.read_rounds():
        for record in line["devices"]:
            if record["excluded"]:
                raise RunError(f"{record['name']} failed in round {line['round']}: {record['excluded']}.")
    if (contributed := run.read_summary()["devices_contributed"]) < devices:
        raise RunError(f"Only {contributed} of {devices} devices contributed.")
