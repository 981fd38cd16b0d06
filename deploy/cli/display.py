"""What a person sees of a run: progress on standard error, and the result."""

import json
import shlex
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.text import Text

from fewfed.common.progress import read_step
from fewfed.common.wording import counted, duration
from fewfed.deploy.cli.progress import Terminal
from fewfed.server.run.folder import RunFolder

_POLL_S = 0.25
_PLAIN_EVERY_S = 10  # between progress lines where they cannot overwrite each other
_FAULTS_SHOWN = 10  # of a round
_TUNING = {
    True: "kept: held-out labels support it",
    False: "dropped: held-out labels showed no clear gain",
}
_ACTIVITIES = {"train": "training, step", "test": "scoring test row"}


class _Tail:
    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, path.stat().st_size

    def new_lines(self) -> list[str]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        self._offset += sum(len(line) + 1 for line in lines)
        return [line.decode() for line in lines]


class Display(Terminal):
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def say(self, text: str) -> None:
        self._console.print(text)

    @contextmanager
    def following(self, run: Path) -> Iterator[None]:
        """Show rounds and progress from the run folder, whichever process writes them."""
        folder, over = RunFolder(run), threading.Event()
        tails = _Tail(folder.rounds), _Tail(folder.notices)
        thread = threading.Thread(target=self._follow, args=(folder, *tails, over), daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def _follow(self, folder: RunFolder, rounds: _Tail, notices: _Tail, over: threading.Event) -> None:
        idle, said, quiet_since, ending = "starting", "", time.monotonic(), False
        with self._console.status(idle) as status:
            while not ending:
                ending = over.wait(_POLL_S)
                for notice in notices.new_lines():
                    self.say(notice)
                for line in rounds.new_lines():
                    self.say(_round_text(json.loads(line)))
                    idle, quiet_since = "waiting for devices", time.monotonic()
                activity = _activity(folder) or idle
                idle = idle if activity == idle else "waiting for devices"
                status.update(Text(activity))
                due = time.monotonic() - quiet_since > _PLAIN_EVERY_S
                if due and activity != said and not self._console.is_terminal:
                    self.say(f"  {activity}")
                    said, quiet_since = activity, time.monotonic()


def _activity(folder: RunFolder) -> str | None:
    """Of those at work, the one that will take longest."""
    steps = {path.name: step for path in folder.progress.glob("*") if (step := read_step(path))}
    if not steps:
        return None
    name, step = max(steps.items(), key=lambda item: item[1].remaining_s or 0)
    others = f" ({len(steps) - 1} more at work)" if len(steps) > 1 else ""
    left = f", about {duration(step.remaining_s)} left" if step.remaining_s is not None else ""
    doing = _ACTIVITIES.get(step.activity, "reading example")
    return f"{name}: {doing} {step.done:,} of {step.total:,}{left}{others}"


def _round_text(line: Mapping[str, Any]) -> str:
    rounds_left = line["most_rounds"] - line["stage_round"]
    parts = [
        f"round {line['round']:>2}",
        f"{line['stage']} {line['stage_round']}/{line['most_rounds']}",
        f"trial of pace {line['trial']}" if line["trial"] else "",
        counted(sum(record["contributed"] for record in line["devices"]), "device"),
        f"loss {line['loss']:.3f}" if line["loss"] is not None else "",
        f"held out {line['held_out_score']:.2f}" if line["held_out_score"] is not None else "",
        f"{line['pseudo_coverage']:.0%} labelled" if line["pseudo_coverage"] is not None else "",
        f"accuracy {line['accuracy']:.1%}" if line["accuracy"] is not None else "",
        f"Pearson {line['pearson']:.3f}" if "pearson" in line else "",
        f"{decimal(line['bytes_up'])} up",
        duration(line["wall_s"]),
        f"(up to {duration(rounds_left * line['wall_s'])} left in this stage)" if rounds_left > 0 else "",
    ]
    excluded = [each for each in [*line["devices"], line["server"]] if each and each["excluded"]]
    faults = [f"\n  {each['name']} did not count: {each['excluded']}" for each in excluded]
    faults[_FAULTS_SHOWN:] = [f"\n  and {len(faults) - _FAULTS_SHOWN:,} more"] * (len(faults) > _FAULTS_SHOWN)
    return "  ".join(filter(None, parts)) + "".join(faults)


def _deepening_text(found: dict[str, Any] | None) -> str | None:
    if not (found and found["needed"]):
        return None
    outcome = "so more were tuned" if found["done"] else "but a device has too little memory to tune more"
    return f"with the lower ones frozen, {found['accuracy']:.0%} of held-out labels were right, {outcome}"


def _estimate_text(summary: Mapping[str, Any]) -> str | None:
    if summary["estimated_accuracy"] is None:
        return None
    low, high = summary["estimated_accuracy_interval"]
    interval = f"95% interval {low:.0%} to {high:.0%}"
    return f"{summary['estimated_accuracy']:.0%} by cross-validation on the labels ({interval})"


def _personal_text(figures: Mapping[str, Any] | None, who: str) -> str | None:
    if not figures:
        return None
    return (
        f"{figures['personal_accuracy']:.1%} after adapting and {figures['accuracy']:.1%} before, on "
        f"{counted(figures['held_out'], 'held-out label')} of {counted(figures[f'{who}s'], who)}"
    )


def _score_text(scores: Mapping[str, Any]) -> str:
    if scores.get("pearson") is not None:
        return "Pearson {pearson:.3f}, Spearman {spearman:.3f}, mean error {mean_error:.3g}".format(**scores)
    return "not scored" if scores["accuracy"] is None else f"{scores['accuracy']:.1%}"


def _level_text(depth: int, level: Mapping[str, Any], tuned: Collection[int]) -> str:
    cost = f"{counted(level['devices'], 'device')}, {duration(level['device_cpu_s'])} of CPU"
    if (other := level.get("serves", depth)) != depth:
        return f"{_score_text(level)}, with level {other}'s model, for want of labels of some class; {cost}"
    return f"{_score_text(level)}{', tuned' * (depth in tuned)}; {cost}"


def result_text(summary: Mapping[str, Any], out: Path, program: str) -> str:
    if summary.get("pearson") is not None:
        accuracy = f"{_score_text(summary)} on {counted(summary['test_rows'], 'test row')}"
    elif summary["accuracy"] is None:
        accuracy = "not measured; set data.test to a labelled file"
    else:
        references = {
            "zero-shot": summary["zero_shot_accuracy"],
            "from the labels alone": summary["gold_only_accuracy"],
        }
        beside = "".join(f"; {name} {value:.1%}" for name, value in references.items() if value is not None)
        accuracy = f"{summary['accuracy']:.1%} on {counted(summary['test_rows'], 'test row')}{beside}"
        accuracy += f"; calibration error {summary['calibration_error']:.1%}"
    peak = f", peak memory {decimal(summary['peak_rss_bytes'])}" if summary["peak_rss_bytes"] else ""
    rows = {
        "Accuracy": accuracy,
        **{
            f"Level {depth}": _level_text(int(depth), level, summary.get("tuned_levels") or ())
            for depth, level in (summary["levels"] or {}).items()
        },
        "Estimate": _estimate_text(summary),
        "Tuning": _TUNING.get(summary["tuning_kept"]),
        "Layers": _deepening_text(summary.get("deepening")),
        "Personal": _personal_text(summary.get("personal_models"), "device"),
        "Unseen": _personal_text(summary.get("unseen_owners"), "owner"),
        "Run": f"{counted(summary['rounds'], 'round')} in {duration(summary['wall_s'])}; "
        f"{summary['devices_contributed']} of {counted(summary['devices_joined'], 'device')} contributed"
        + (f"; stopped by the {summary['stopped_by']}" if summary["stopped_by"] else ""),
        "Masks": "the server read only sums over three or more devices"
        if summary.get("masked")
        else "not on every reply, so the server could read a device's own",
        "Privacy": summary.get("epsilon")
        and "at most epsilon {epsilon:g} at delta {delta:g}; real devices withhold their meters".format(
            **summary
        ),
        "Devices": f"{duration(summary['device_cpu_s'])} of CPU, {decimal(summary['bytes_up'])} up, "
        f"{decimal(summary['bytes_down'])} down{peak}",
        "On boards": f"{duration(summary['modelled_s'])} (modelled) and {summary['energy_j']:,.0f} J "
        f"({summary['energy_source']})",
        "Fleet": (summary.get("publication") or {}).get("verdict"),
        "Model": str(out / "model"),
        "Report": str(out / "report.html"),
        "Next": f"{shlex.join([program, 'predict', str(out)])} --input FILE",
    }
    return "\n".join(f"{name:<11}{text}" for name, text in rows.items() if text)
