"""The commands that use a run's model."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from fewfed.common.errors import InputError, listed
from fewfed.deploy.cli.destination import (
    check_output,
    holds_audit,
    holds_predictions,
    write_output,
    write_predictions,
)
from fewfed.deploy.cli.fleet import opened
from fewfed.deploy.cli.labelling import InputColumns, LabelColumn
from fewfed.deploy.cli.options import (
    AsJson,
    Encoding,
    LabelCount,
    Level,
    OnFleet,
    Output,
    Overwrite,
    PickRule,
    Rows,
    Run,
    Top,
)
from fewfed.deploy.cli.terminal import json_text

if TYPE_CHECKING:
    from fewfed.deploy.workflows.adapt import Adaptation


def predict(
    run: Run,
    source: Rows,
    top: Top = 1,
    output: Output = None,
    overwrite: Overwrite = False,
    level: Level = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Classify a file's rows, as CSV: its columns, then prediction, confidence and unfamiliar."""
    check_output(output, source, overwrite=overwrite, is_own=holds_predictions)

    from fewfed.deploy.cli.progress import Terminal
    from fewfed.deploy.cli.tables import predictions_csv
    from fewfed.deploy.workflows.predict import predict as classify

    write_predictions(predictions_csv(classify(run, source, encoding, level, Terminal(), top=top)), output)


def evaluate(
    run: Annotated[Path, Argument(help="A run folder, or a personal model's.")],
    source: Annotated[str | None, Option("--input", metavar="FILE", help="Labelled rows.")] = None,
    fleet: OnFleet = None,
    output: Annotated[Path | None, Option(metavar="FILE", help="Write the wrong rows here, as CSV.")] = None,
    overwrite: Overwrite = False,
    level: Level = None,
    encoding: Encoding = "utf-8",
    as_json: AsJson = False,
) -> None:
    """Score a model on a labelled file or, with --fleet, on the devices' own labels."""
    if bool(source) == bool(fleet):
        raise InputError("Give either --input, a labelled file, or --fleet.")
    if fleet and output:
        raise InputError("A device's rows never leave it, so --fleet has none to write. Leave --output out.")
    check_output(output, source, overwrite=overwrite, is_own=holds_predictions)

    from fewfed.deploy.cli.progress import Terminal
    from fewfed.deploy.cli.results import scores_text
    from fewfed.deploy.cli.tables import predictions_csv
    from fewfed.deploy.workflows.evaluate import on_file, on_fleet

    found = (
        on_fleet(run, opened(fleet), level, Terminal())
        if fleet
        else on_file(run, str(source), encoding, level, Terminal())
    )
    fields = dict(vars(found))
    if (wrong := fields.pop("wrong_rows", None)) and output:
        write_predictions(predictions_csv(wrong.predictions, sorted_rows=True), output)
    print(json_text(asdict(fields.pop("scores")) | fields) if as_json else scores_text(found))


def audit(
    run: Run,
    source: Annotated[str, Option("--input", metavar="FILE", help="Rows, of which some have labels.")],
    output: Output = None,
    overwrite: Overwrite = False,
    level: Level = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Rank a file's labelled rows, the likeliest mistakes first, as CSV with suggested and doubt."""
    check_output(output, source, overwrite=overwrite, is_own=holds_audit)

    from fewfed.deploy.cli.progress import Terminal
    from fewfed.deploy.cli.tables import audit_csv
    from fewfed.deploy.workflows.audit import audit as rank

    write_predictions(audit_csv(rank(run, source, encoding, level, Terminal())), output)


def suggest(
    first: Annotated[
        str | None,
        Argument(metavar="[RUN|FILE]", help="A run, whose model then picks from --input; or the rows."),
    ] = None,
    source: Annotated[
        str | None, Option("--input", metavar="FILE", help="Rows, of which some may have labels.")
    ] = None,
    count: LabelCount = 64,
    rule: PickRule = "centres",
    column: LabelColumn = None,
    inputs: InputColumns = None,
    classes: Annotated[
        str | None, Option(metavar="A,B,...", help="The classes, where its labels leave a doubt.")
    ] = None,
    output: Output = None,
    overwrite: Overwrite = False,
    level: Level = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Print the unlabelled rows most worth labelling, as CSV with an empty label column."""
    run, source = (first, source) if source else (None, first)
    if not source or (not run and Path(source, "model", "model.json").exists()):
        raise InputError("Give the rows to choose from, with --input FILE.")
    if not run and (level is not None or rule == "entropy"):
        raise InputError("--level and --rule entropy go by a run's model. Give the run, or leave them out.")
    if run and (column or inputs or classes):
        raise InputError("A run has its own --label, --inputs and --classes. Leave them out, or the run.")
    check_output(output, source, overwrite=overwrite)

    from fewfed.common.data.cells import csv_text
    from fewfed.deploy.cli.progress import Terminal
    from fewfed.deploy.workflows.init import names_in
    from fewfed.deploy.workflows.suggest import suggest as choose
    from fewfed.deploy.workflows.unlabelled import Pile, suggest_without_run

    if run:
        found = choose(Path(run), source, count, rule, encoding, level, Terminal())
    else:
        pile = Pile.read(source, encoding, label=column, inputs=names_in(inputs), classes=names_in(classes))
        found = suggest_without_run(pile, count, Terminal())
    write_output(csv_text([found.header, *found.rows]), output, encoding)  # to be read back alike


def adapt(
    run: Run,
    source: Annotated[str, Option("--input", metavar="FILE", help="One owner's labelled rows.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the personal model goes; predict accepts it.")],
    level: Level = None,
    encoding: Encoding = "utf-8",
    as_json: AsJson = False,
) -> None:
    """Personalise a model on one owner's labels, and say whether that helped."""
    from fewfed.deploy.cli.progress import Terminal
    from fewfed.deploy.workflows.adapt import adapt as personalise

    result = personalise(run, source, out, encoding, level, Terminal())
    print(json_text(result) if as_json else adapt_text(result, run, out))


def adapt_text(result: "Adaptation", run: Path, out: Path) -> str:
    if result.helped:
        verdict = f"It helped: use {out}, which is fitted on all {result.labels:,} labels."
    elif result.adapted:
        verdict = (
            f"It did no harm, and usually helps: use {out}, which is fitted on all {result.labels:,} labels."
        )
    else:
        gained = result.personal_accuracy > result.accuracy
        reason = "That gain may be chance, and more labels would tell" if gained else "It did not help"
        verdict = f"{reason}: keep using {run}. {out} holds the same model, not adapted."
    if result.unseen_classes:
        verdict += (
            f"\nNo label is of {listed(result.unseen_classes)}, so only a mild change was tried. "
            "Label two or more rows of each class that you meet."
        )
    return (
        f"On {result.held_out:,} held-out labels: {result.accuracy:.1%} before adapting, "
        f"{result.personal_accuracy:.1%} after.\n{verdict}"
    )


def report(
    runs: Annotated[list[Path], Argument(help="Run folders, finished or not.")],
    output: Annotated[
        Path | None, Option(metavar="FILE", help="The page. Default: RUN/report.html, or comparison.html.")
    ] = None,
    overwrite: Overwrite = False,
    source: Annotated[
        str | None,
        Option("--input", metavar="FILE", help="Labelled rows. The page then shows the wrong ones."),
    ] = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Write one HTML page that needs no network. Several runs are compared."""
    from fewfed.server.report.page import is_report, write_report

    if source and len(runs) > 1:
        raise InputError("--input shows one model's wrong rows. Give one run.")
    name = "report-with-rows.html" if source else "report.html"  # so that the usual one stays fit to share
    output = output or (runs[0] / name if len(runs) == 1 else Path("comparison.html"))
    if runs[0].is_dir():  # or that is the fault to name
        check_output(output, source, overwrite=overwrite, is_own=is_report)
    wrong = None
    if source:
        from fewfed.deploy.cli.progress import Terminal
        from fewfed.deploy.workflows.evaluate import on_file

        wrong = on_file(runs[0], source, encoding, None, Terminal())
    write_report(runs, output, wrong)
    print(f"Wrote {output}" + f". It holds rows of {source}." * bool(source))


def export(
    run: Run,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder.")],
    format: Annotated[
        Literal["transformers", "onnx"], Option(help="onnx writes one graph, which runs without torch.")
    ] = "transformers",
    level: Level = None,
) -> None:
    """Write a model that transformers or ONNX Runtime loads without fewfed."""
    from fewfed.deploy.workflows.export import export as write

    write(run, out, level, format)
    print(f"Exported to {out}. Its README.md says how to use it.")
