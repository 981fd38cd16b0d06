"""The command line. Each command imports what it needs, so that `--help` answers at once."""

import json
import os
import shlex
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fewfed.common.errors import InputError, RunError
from fewfed.deploy.cli import device as board
from fewfed.deploy.cli import fleet as fleets
from fewfed.deploy.cli.destination import check_output, holds_predictions, write_output, write_predictions
from fewfed.deploy.cli.options import (
    AsJson,
    Authority,
    Encoding,
    LabelCount,
    Level,
    OnFleet,
    Output,
    Overrides,
    Overwrite,
    PickRule,
    Rows,
)
from fewfed.deploy.cli.terminal import accept_any_character, command_of

_WAIT_S = 120

app = typer.Typer(
    help="Train a classifier across small devices from a few dozen labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(fleets.app, name="fleet")
app.add_typer(board.app, name="device")


@app.command()
def init(
    data: Annotated[
        list[str], Argument(help="Data files, or folders per class. Some rows must have labels.")
    ],
    out: Annotated[Path, Option(metavar="RECIPE", help="The recipe to write.")],
    fleet: OnFleet = None,
    label: Annotated[
        str | None, Option(metavar="COLUMN", help="Default: the one that looks like it.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="A Hub name, a folder or a built-in network.")
    ] = None,
    classes: Annotated[
        str | None, Option(metavar="A,B,...", help="Every class. Default: the labels in the data.")
    ] = None,
    inputs: Annotated[
        str | None, Option(metavar="A,B,...", help="The columns to read. Default: by their roles.")
    ] = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Write a commented recipe that fits your data. With --fleet, the data is the server's labels."""
    from fewfed.deploy.workflows.init import write_recipe

    if fleet:
        fleets.opened(fleet)
    found = write_recipe(
        data, out, label, encoding, on_fleet=bool(fleet), model=model, classes=classes, inputs=inputs
    )
    words = [_program(), "run", str(out), "--out", "runs/first", *(["--fleet", str(fleet)] if fleet else [])]
    print(f"{found}\nWrote {out}. Next: {shlex.join(words)}")


@app.command()
def run(
    recipe: Annotated[Path, Argument(help="A TOML recipe.")],
    out: Annotated[Path | None, Option(metavar="RUN", help="The run folder to write.")] = None,
    engine: Annotated[
        str | None, Option(help="local, the default: real Flower processes. inline: one process. ray.")
    ] = None,
    fleet: OnFleet = None,
    overrides: Overrides = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in RUN from its last round.")] = False,
    earlier: Annotated[
        Path | None, Option("--from", metavar="RUN", help="Start from this run's model and caches.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only estimate each device's time, memory and traffic.")
    ] = False,
    superlink: Annotated[
        int | None, Option(metavar="PORT", min=1, max=65535, help="Of your own SuperLink on this machine.")
    ] = None,
    authority: Authority = None,
    wait_for: Annotated[
        int | None, Option(min=1, metavar="N", help="Real devices to wait for. Default: a fleet's all, or 1.")
    ] = None,
    wait: Annotated[
        float, Option(min=0, metavar="SECONDS", help="The longest wait for real devices.")
    ] = _WAIT_S,
    skip_misfits: Annotated[
        bool, Option("--skip-misfits", help="Go on without devices that do not fit.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train a model."""
    from fewfed.common.recipe.reading import read_recipe
    from fewfed.deploy.cli.display import Display, result_text
    from fewfed.deploy.engines.engine import Engine, engine_named
    from fewfed.deploy.engines.fleet import FleetEngine
    from fewfed.deploy.engines.superlink import SuperLink
    from fewfed.deploy.processes.control import Control
    from fewfed.deploy.workflows.run import launch, prepared
    from fewfed.server.run.folder import RunFolder

    if sum(map(bool, [engine, fleet, superlink])) > 1:
        raise InputError("Give one of --engine, --fleet and --superlink.")
    if (authority and not superlink) or ((wait_for or skip_misfits) and not (fleet or superlink)):
        raise InputError(
            "--wait-for and --skip-misfits need --fleet or --superlink, and --root-certificates the latter."
        )
    where: Engine = (
        FleetEngine(fleets.opened(fleet), wait_for, wait, skip_misfits)
        if fleet
        else SuperLink(Control(superlink, authority), wait_for, wait, skip_misfits)
        if superlink
        else engine_named(engine or "local")
    )
    settings = read_recipe(recipe, overrides or ())
    if dry_run:
        dataset = prepared(settings, where)
        from fewfed.deploy.workflows.estimate import estimate, estimate_text

        figures = estimate(dataset)
        print(json.dumps(figures, indent=2) if as_json else estimate_text(figures))
        return
    if out is None:
        raise InputError("Give --out, the run folder to write.")
    try:
        summary = launch(settings, out, where, resume=resume, display=Display(), earlier=earlier)
    except (RunError, KeyboardInterrupt) as error:
        folder = RunFolder(out)
        if not folder.checkpoint.exists():
            raise
        options = {
            "engine": engine,
            "fleet": fleet,
            "superlink": superlink,
            "root-certificates": authority,
            "wait-for": wait_for,
            "wait": f"{wait:g}" if wait != _WAIT_S else None,
        }
        words = [word for name, value in options.items() if value for word in (f"--{name}", str(value))]
        words += ["--skip-misfits"] * skip_misfits
        again = shlex.join([_program(), "run", str(folder.recipe), "--out", str(out), *words, "--resume"])
        raise RunError(
            f"{error if isinstance(error, RunError) else 'Interrupted.'}\n"
            f"The model so far is in {folder.model}, and the logs in {folder.logs}. To continue:\n  {again}"
        ) from None
    print(json.dumps(summary, indent=2) if as_json else result_text(summary, out, _program()))


@app.command()
def predict(
    run: Annotated[Path, Argument(help="A run folder.")],
    source: Rows,
    output: Output = None,
    overwrite: Overwrite = False,
    level: Level = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Classify a file's rows, as CSV: its columns, then prediction and confidence."""
    check_output(output, source, overwrite=overwrite, is_own=holds_predictions)

    from fewfed.deploy.workflows.predict import predict_csv

    write_predictions(predict_csv(run, source, encoding, level), output)


@app.command()
def evaluate(
    run: Annotated[Path, Argument(help="A run folder, or a personal model's.")],
    source: Annotated[str | None, Option("--input", metavar="FILE", help="Labelled rows.")] = None,
    fleet: OnFleet = None,
    level: Level = None,
    encoding: Encoding = "utf-8",
    as_json: AsJson = False,
) -> None:
    """Score a model on a labelled file or, with --fleet, on the devices' own gold labels."""
    if bool(source) == bool(fleet):
        raise InputError("Give either --input, a labelled file, or --fleet.")

    from fewfed.deploy.workflows import evaluate as scoring

    scores = (
        scoring.on_fleet(run, fleets.opened(fleet), level)
        if fleet
        else scoring.on_file(run, str(source), encoding, level)
    )
    print(json.dumps(scores, indent=2) if as_json else scoring.scores_text(scores))


@app.command()
def suggest(
    run: Annotated[Path, Argument(help="A run folder. It may have been trained on no labels.")],
    source: Annotated[str, Option("--input", metavar="FILE", help="Rows, of which some may have labels.")],
    count: LabelCount,
    rule: PickRule = "centres",
    output: Output = None,
    overwrite: Overwrite = False,
    level: Level = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Print the unlabelled rows most worth labelling, as CSV with an empty label column."""
    check_output(output, source, overwrite=overwrite)

    from fewfed.deploy.workflows.suggest import suggest_csv

    write_output(
        suggest_csv(run, source, count, rule, encoding, level), output, encoding
    )  # to be read back alike


@app.command()
def adapt(
    run: Annotated[Path, Argument(help="A run folder.")],
    source: Annotated[str, Option("--input", metavar="FILE", help="One owner's labelled rows.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the personal model goes; predict accepts it.")],
    level: Level = None,
    encoding: Encoding = "utf-8",
    as_json: AsJson = False,
) -> None:
    """Personalise a model on one owner's labels, and say whether that helped."""
    from fewfed.deploy.workflows import adapt as adapting

    summary = adapting.adapt(run, source, out, encoding, level)
    print(json.dumps(summary, indent=2) if as_json else adapting.adapt_text(summary, run, out))


@app.command()
def report(
    runs: Annotated[list[Path], Argument(help="Run folders, finished or not.")],
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Default: RUN/report.html, or comparison.html.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write one HTML page that needs no network. Several runs are compared."""
    from fewfed.server.report.page import is_report, write_report

    output = output or (runs[0] / "report.html" if len(runs) == 1 else Path("comparison.html"))
    if runs[0].is_dir():  # or that is the fault to name
        check_output(output, overwrite=overwrite, is_own=is_report)
    write_report(runs, output)
    print(f"Wrote {output}")


@app.command()
def export(
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder.")],
    level: Level = None,
) -> None:
    """Write a model that stock transformers or torch loads without fewfed."""
    from fewfed.deploy.workflows.export import export as write

    write(run, out, level)
    print(f"Exported to {out}. Its README.md says how to use it.")


@app.command()
def plan(
    recipe: Annotated[Path, Argument(help="A recipe for a public task like yours, with data.test.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the trial runs go.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Search for the layers to freeze, tune and fully train on a board, and print them as recipe keys."""
    from dataclasses import asdict

    from fewfed.common.recipe.reading import read_recipe
    from fewfed.deploy.cli.display import Display
    from fewfed.deploy.workflows import plan as planning

    chosen, tried = planning.plan(read_recipe(recipe, overrides or ()), out, Display())
    table = {"chosen": asdict(chosen), "tried": list(map(asdict, tried))}
    print(json.dumps(table, indent=2) if as_json else planning.plan_text(chosen, tried))


@app.command()
def presets(as_json: AsJson = False) -> None:
    """List the methods, and when to use each."""
    from fewfed.common.recipe.reading import preset_uses
    from fewfed.common.wording import table_text

    print(
        json.dumps(preset_uses(), indent=2)
        if as_json
        else table_text(["Method", "Use it"], list(preset_uses().items()))
    )


@app.command()
def doctor(
    folder: Annotated[
        Path | None, Argument(help="A device's or a fleet's. Default: an installed kit's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check this machine and its path to the server, and give the remedy for each fault."""
    from dataclasses import asdict

    from fewfed.deploy.doctor.examination import examine

    findings = examine(folder)
    print(json.dumps(list(map(asdict, findings)), indent=2) if as_json else "\n".join(map(str, findings)))
    raise typer.Exit(any(finding.state == "fault" for finding in findings))


@app.command()
def smoke(
    out: Annotated[
        Path | None, Option(help="Where to keep the run and its logs. Default: a new folder.")
    ] = None,
    devices: Annotated[int, Option(min=1, max=12, help="How many SuperNodes and workers.")] = 2,
    limit: Annotated[int, Option(min=1, help="Fail after this many seconds.")] = 240,
    as_json: AsJson = False,
) -> None:
    """Check this installation: real Flower processes, a tiny generated model, no network."""
    from fewfed.deploy.workflows.smoke import smoke as run_smoke

    try:
        if out:
            out.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="fewfed-smoke-", dir=out))
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Give --out another folder.") from None
    logs = folder / "run" / "logs"
    try:
        summary = run_smoke(folder, devices, limit)
    except RunError as error:
        raise RunError(f"{error}\nLogs: {logs}") from None
    passed = f"Passed: {devices} of {devices} devices contributed in {summary['wall_s']:.0f} s. Logs: {logs}"
    print(json.dumps({**summary, "logs": str(logs)}, indent=2) if as_json else passed)


def _program() -> str:
    """This command, as the user can type it again."""
    by_name = shutil.which("fewfed"), str(Path(__file__).with_name("__main__.py"))
    return "fewfed" if sys.argv[0] in by_name else sys.argv[0]


def main() -> None:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads would be metered as work
    accept_any_character()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        command_of(app)(prog_name="fewfed")
    except (InputError, RunError) as error:
        print(f"fewfed: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
