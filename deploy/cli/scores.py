"""An evaluation as `fewfed evaluate` prints it."""

from fewfed.common.wording import counted, table_text
from fewfed.deploy.workflows.evaluate import FileEvaluation, FleetEvaluation, RegressionScores, Scores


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
    rows = [
        {
            "Class": each["class"],
            "Rows": each["rows"],
            "Precision": _percent(each["precision"]),
            "Recall": _percent(each["recall"]),
            "Its 95% interval": _interval(each["recall_interval"]),
            "F1": _percent(each["f1"]),
        }
        for each in found.scores.classes
    ]
    return "\n".join([*lines, "", table_text([*rows[0]], [[*row.values()] for row in rows])])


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
