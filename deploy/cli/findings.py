"""What `fewfed init` found, as text."""

from fewfed.common.wording import counted, table_text
from fewfed.deploy.workflows.init import Findings, option_text

_MOST_INPUTS_SHOWN = 40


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
    marks = "".join(f" or {mark!r}" for mark in task.unlabelled)
    summary = (
        f"Of {counts.total():,} rows, {counts.total() - counts[None]:,} have a label. "
        f"An empty cell{marks} means unlabelled. "
        f"The model reads {'images' if task.kind == 'image' else task.kind}."
    )
    return "\n".join([columns, "", labels, "", summary, *notes])
