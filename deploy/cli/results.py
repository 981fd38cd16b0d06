"""The text of `evaluate`, `run --dry-run` and `init`."""

from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal

from fewfed.common.stats.measures import weakest
from fewfed.common.wording import counted, duration, table_text
from fewfed.deploy.workflows.evaluate import (
    ClassifierScores,
    FileEvaluation,
    FleetEvaluation,
    RegressionScores,
    Scores,
)
from fewfed.deploy.workflows.init import Findings, option_text

_MOST_INPUTS_SHOWN = 40
_MOST_CLASSES_SHOWN = 24
_MOST_MISTAKES_SHOWN = 8
_EXCERPT = 60  # characters


def scores_text(found: FileEvaluation | FleetEvaluation) -> str:
    lines = [_headline(found.scores)]
    if isinstance(found, FleetEvaluation):
        lines[0] += f" from {counted(found.devices, 'device')}, most of which a run may have fitted"
        lines += [f"On those that no run fits: {_headline(found.held_out)}"] if found.held_out else []
        lines += [f"Devices left out: {', '.join(found.left_out)}"] if found.left_out else []
    elif found.all_fitted:
        lines += ["The model has fitted every one of these, so this says nothing of new rows. Label others."]
    elif found.fitted:
        lines += [f"Left out, since the model has fitted them: {_headline(found.fitted)}"]
    if isinstance(found.scores, RegressionScores):
        return "\n".join(lines)
    parts = [
        "\n".join(lines),
        _classes_text(found.scores),
        *_confused_text(found.scores),
        *_set_aside_text(found.scores),
    ]
    return "\n\n".join(parts + (_wrong_text(found) if isinstance(found, FileEvaluation) else []))


def _classes_text(scores: ClassifierScores) -> str:
    shown, note = scores.classes, ""
    if len(shown) > _MOST_CLASSES_SHOWN:
        shown = weakest(shown, _MOST_CLASSES_SHOWN // 2)
        note = f"The weakest {len(shown)} of {len(scores.classes):,} classes. --json gives them all.\n"
    rows = [
        {
            "Class": each["class"],
            "Rows": each["rows"],
            "Precision": _percent(each["precision"]),
            "Recall": _percent(each["recall"]),
            "Its 95% interval": _interval(each["recall_interval"]),
            "F1": _percent(each["f1"]),
        }
        for each in shown
    ]
    return note + table_text([*rows[0]], [[*row.values()] for row in rows])


def _confused_text(scores: ClassifierScores) -> list[str]:
    rows = [[*each.values()] for each in scores.confused[:_MOST_MISTAKES_SHOWN]]
    return [table_text(["Most confused", "Taken for", "Rows"], rows)] if rows else []


def _set_aside_text(scores: ClassifierScores) -> list[str]:
    rows = [
        [
            f"{each['share']:.0%}",
            f"{each['below']:.4f}" if each["share"] else None,
            _percent(each["accuracy"]),
        ]
        for each in scores.set_aside
    ]
    header = ["Least sure set aside", "Confidence below", "Accuracy of the rest"]
    return [table_text(header, rows)] if len(rows) > 1 and scores.accuracy < 1 else []


def _wrong_text(found: FileEvaluation) -> list[str]:
    rows = [
        [
            each.row,
            "".join(filter(str.isprintable, each.label[:_EXCERPT])),  # it may be no class
            each.prediction,
            f"{each.confidence:.4f}",
            text[:_EXCERPT] + "..." * (len(text) > _EXCERPT),
        ]
        for each, text in zip(found.wrong[:_MOST_MISTAKES_SHOWN], found.wrong_rows.excerpts, strict=False)
    ]
    table = table_text(["Wrong row", "Label", "Taken for", "Confidence", "Input"], rows)
    more = f"\nThese are the surest of {len(found.wrong):,}. --output FILE writes them all."
    return [table + more * (len(found.wrong) > len(rows))] if rows else []


def _headline(scores: Scores) -> str:
    labels = counted(scores.rows, "label")
    if isinstance(scores, RegressionScores):
        fit = "" if scores.r_squared is None else f", R² {scores.r_squared:.3f},"
        return f"Root mean square error {scores.root_mean_square_error:.3g}{fit} on {labels}"
    return (
        f"Accuracy {scores.accuracy:.1%} (95% interval {_interval(scores.accuracy_interval)}), "
        f"macro F1 {scores.macro_f1:.1%}, on {labels}"
    )


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.1%}"


def _interval(ends: tuple[float, float] | None) -> str | None:
    return ends and f"{ends[0]:.1%} to {ends[1]:.1%}"


def estimate_text(figures: Mapping[str, Any]) -> str:
    slowest = sorted(figures["devices"], key=lambda each: -each["time_s"])[:10]
    rows = [
        [
            each["name"],
            each["board"],
            f"{each['rows']:,}",
            duration(each["time_s"]),
            f"{each['energy_j']:,.0f} J",
            decimal(each["memory_bytes"]) + " (too much)" * (not each["fits"]),
            decimal(each["bytes_up"]),
            decimal(each["bytes_down"]),
        ]
        for each in slowest
    ]
    whose = (
        f"each kind of board, with {figures['assumed_rows']:,} rows"
        if figures["assumed_rows"]
        else f"the slowest {len(rows)} of {len(figures['devices']):,}"
    )
    return (
        f"At most {counted(figures['rounds'], 'round')}. Modelled costs, of {whose}:\n\n"
        f"{table_text(['Device', 'Board', 'Rows', 'Time', 'Energy', 'Memory', 'Up', 'Down'], rows)}\n\n"
        "Memory includes Flower. Time leaves out its several seconds an exchange. Nothing was run."
        + (f"\n\n{figures['privacy']}" if figures.get("privacy") else "")
    )


def findings_text(found: Findings) -> str:
    task, counts, notes = found.task, found.counts, list(found.notes)
    hidden = set(task.columns[_MOST_INPUTS_SHOWN:])
    uses = [
        [each.name, each.role, f"left out: {each.why}" if each.why else "input"]
        for each in found.description.columns[1:]
        if each.name not in hidden
    ]
    if hidden:
        uses.append([f"{len(hidden):,} more", "", "input"])
    if found.twins:
        notes.append(f"Left out: {counted(found.twins, 'row')} that another file has with a label.")
    if others := found.description.others:
        other = "text" if task.kind == "numbers" else "numbers"
        notes.append(f"To read the {other} instead, give {option_text('--inputs', others)}.")
    columns = table_text(["Column", "Role", "Use"], [[task.label_column, "label", "to predict"], *uses])
    if task.range:
        labels = "The label is a number from {:g} to {:g}.".format(*task.range)
    else:
        labels = table_text(["Class", "Rows"], [[name, f"{counts[name]:,}"] for name in task.classes])
    marks = f", as does {' or '.join(map(repr, task.unlabelled))}" if task.unlabelled else ""
    summary = (
        f"Of {counts.total():,} rows, {counts.total() - counts[None]:,} have a label. "
        f"An empty cell means unlabelled{marks}. "
        f"The model reads {'images' if task.kind == 'image' else task.kind}."
    )
    return "\n".join([columns, "", labels, "", *_sizes(found), summary, *notes])


def _sizes(found: Findings) -> list[str]:
    rows = [
        [
            cost.size + " (chosen)" * (cost.size == found.size),
            " + ".join(name.rpartition("/")[2] for name in cost.models),
            duration(cost.time_s),
            f"{cost.energy_j:,.0f} J",
            decimal(round(cost.model_bytes)),
        ]
        for cost in found.costs
    ]
    table = table_text(["--size", "Model", "Time", "Energy", "Storage"], rows)
    return ["What these rows would cost a Pi 4, as modelled:", table, ""] if rows else []
