"""Reference losses and predictions of every preset. To change them on purpose: python tests/pins.py"""

import json
import tempfile
from pathlib import Path

from helpers import lines_of, write_number_project, write_picture_project

import fewfed
from fewfed.common.recipe.reading import presets
from fewfed.deploy.simulation.tiny import write_project

PINS = Path(__file__).parent / "fixtures/pins.json"
SHORT = ["round.gold_rounds=2", "rounds=3"]
FEW = ["split.rows=48", "split.labels=16", "data.test_rows=8", "update.batch=12"]
OTHERS = {
    "auto with tuning": ["method=auto", "rounds=2", "split.labels=60", "update.batch=12"],
    "moments without a prompt": ["method=moments", "task.prompt=false"],
    "median": ["method=fedavg", "rounds=2", "merge.rule=median", "split.devices=3", *FEW],
    "pace search": ["method=fes", "round.gold_rounds=2", "rounds=5", "label.search=quick", *FEW],
    "numbers": ["method=fedavg", "rounds=2", "personal.on_devices=true"],
    "numbers as a stream": ["method=ode", "keep.rule=valuable", "rounds=4"],
    "images": ["method=fl2", "rounds=2", "split.rows=60"],
}
CASES = [*presets(), *OTHERS]


def short(method):
    """Few rows and steps, since every preset runs many times. The tiny model has three layers."""
    levels = ["levels.depths=[3, 2]", "split.devices=4"] if "levels" in presets()[method] else []
    tunable = ["split.rows=112", "split.labels=104"] if "heads" in presets()[method]["stages"] else []
    return [f"method={method}", *SHORT, *FEW, *levels, *tunable]


def project_of(case, folder):
    """A recipe, its overrides, and rows to predict."""
    settings = ["precision=fp32", *(OTHERS.get(case) or short(case))]
    if case.startswith("numbers"):
        rows = [{"tiny": at / 1000, "huge": 5e6 + 1e3 * at} for at in range(3)]
        return write_number_project(folder), settings, rows
    if case == "images":
        rows = [{"image": str(folder / f"test/{name}.png")} for name in ("across/0", "blots/1", "down/2")]
        return write_picture_project(folder), settings, rows
    return write_project(folder), settings, [{"text": text} for text in ("fig pear", "a cat", "red plum")]


def figures_of(run, rows):
    answers = fewfed.load(run).predict(rows)
    return {
        "stages": [line["stage"] for line in lines_of(run)],
        "losses": [line["loss"] and round(line["loss"], 6) for line in lines_of(run)],
        "predictions": [answer["prediction"] for answer in answers],
        "confidences": [round(answer["confidence"], 6) for answer in answers],
    }


def measured(case, folder):
    recipe, settings, rows = project_of(case, folder)
    fewfed.run(recipe, folder / "run", engine="inline", overrides=settings, quiet=True)
    return figures_of(folder / "run", rows)


if __name__ == "__main__":
    lines = []
    for case in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            lines.append(f"{json.dumps(case)}: {json.dumps(measured(case, Path(scratch)))}")
    PINS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
