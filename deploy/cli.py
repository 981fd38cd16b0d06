"""The command line. Each command imports what it needs, so that `--help` answers at once."""

import json
import os
import shlex
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from fewfed.common.errors import InputError, RunError
from fewfed.deploy.board import cli as board
from fewfed.deploy.options import AsJson, Authority, Encoding, Level, Output, Overrides

app = typer.Typer(
    help="Train a classifier across small devices from a few dozen labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(board.app, name="device")


@app.command()
def run(
    recipe: Annotated[Path, Argument(help="A TOML recipe.")],
    out: Annotated[Path, Option(metavar="RUN", help="The run folder to write.")],
    engine: Annotated[str, Option(help="local: real Flower processes. inline: one process.")] = "local",
    overrides: Overrides = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in RUN from its last round.")] = False,
    superlink: Annotated[
        int | None,
        Option(
            metavar="PORT", min=1, max=65535, help="Train real devices, through this machine's SuperLink."
        ),
    ] = None,
    wait_for: Annotated[int, Option(min=1, metavar="N", help="Real devices to wait for.")] = 1,
    authority: Authority = None,
    as_json: AsJson = False,
) -> None:
    """Train a model."""
    from fewfed.common.recipe.reading import read_recipe
    from fewfed.deploy.display import Display, result_text
    from fewfed.deploy.engines.superlink import SuperLink
    from fewfed.deploy.launch import launch
    from fewfed.server.folder import RunFolder

    if (engine != "local") if superlink else (authority or wait_for > 1):
        raise InputError("Give --engine to emulate devices, or --superlink with its options, but not both.")
    where = (
        ["--superlink", str(superlink), "--wait-for", str(wait_for)] if superlink else ["--engine", engine]
    )
    where += ["--root-certificates", str(authority)] if authority else []
    grid = SuperLink(superlink, authority, wait_for) if superlink else engine
    try:
        summary = launch(read_recipe(recipe, overrides or ()), out, grid, resume=resume, display=Display())
    except (RunError, KeyboardInterrupt) as error:
        folder = RunFolder(out)
        if not folder.checkpoint.exists():
            raise
        again = shlex.join([_program(), "run", str(folder.recipe), "--out", str(out), *where, "--resume"])
        raise RunError(
            f"{error if isinstance(error, RunError) else 'Interrupted.'}\n"
            f"The model so far is in {folder.model}, and the logs in {folder.logs}. To continue:\n  {again}"
        ) from None
    print(json.dumps(summary, indent=2) if as_json else result_text(summary, out, _program()))


@app.command()
def predict(
    run: Annotated[Path, Argument(help="A run folder.")],
    source: Annotated[str, Option("--input", metavar="FILE", help="The rows to classify.")],
    output: Output = None,
    level: Level = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Classify a file's rows, as CSV: its columns, then prediction and confidence."""
    _check_output(output, source)

    from fewfed.deploy.commands.predict import predict_csv

    _write(predict_csv(run, source, encoding, level), output)


@app.command()
def suggest(
    run: Annotated[Path, Argument(help="A run folder. It may have been trained on no labels.")],
    source: Annotated[str, Option("--input", metavar="FILE", help="Rows, of which some may have labels.")],
    count: Annotated[int, Option(min=1, max=1000, metavar="N", help="How many rows you will label.")],
    rule: Annotated[
        Literal["centres", "entropy"], Option(help="Nearest to cluster centres, or the published rule.")
    ] = "centres",
    output: Output = None,
    level: Level = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Print the unlabelled rows most worth labelling, as CSV with an empty label column."""
    _check_output(output, source)
    if output and output.exists():
        raise InputError(f"{output} exists, and may hold labels that you have filled in. Name another file.")

    from fewfed.deploy.commands.suggest import suggest_csv

    _write(suggest_csv(run, source, count, rule, encoding, level), output, encoding)  # to be read back alike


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
    from fewfed.deploy.commands import adapt as adapting

    summary = adapting.adapt(run, source, out, encoding, level)
    print(json.dumps(summary, indent=2) if as_json else adapting.adapt_text(summary, run, out))


@app.command()
def export(
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder.")],
    level: Level = None,
) -> None:
    """Write a model that stock transformers or torch loads without fewfed."""
    from fewfed.deploy.commands.export import export as write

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
    from fewfed.deploy.commands import planning
    from fewfed.deploy.display import Display

    chosen, tried = planning.plan(read_recipe(recipe, overrides or ()), out, Display())
    table = {"chosen": asdict(chosen), "tried": list(map(asdict, tried))}
    print(json.dumps(table, indent=2) if as_json else planning.plan_text(chosen, tried))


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
    from fewfed.deploy.commands.smoke import smoke as run_smoke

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


def _check_output(output: Path | None, source: str) -> None:
    if output and output.resolve() == Path(source).resolve():
        raise InputError(f"--output would overwrite the input {source}. Name another file.")
    if output and (output.is_dir() or not os.access(output.parent, os.W_OK) or not output.parent.is_dir()):
        raise InputError(f"Cannot write {output}. Give --output a file in a folder that exists.")


def _write(text: str, output: Path | None, encoding: str = "utf-8") -> None:
    try:
        content = text.encode(encoding)
    except (LookupError, UnicodeError):
        raise InputError(f"These rows cannot be written as {encoding}. Leave --encoding out.") from None
    if output:
        output.write_bytes(content)
    else:
        sys.stdout.buffer.write(content)


def _program() -> str:
    """This command, as the user can type it again."""
    on_path = shutil.which("fewfed")
    return "fewfed" if on_path and Path(on_path) == Path(sys.argv[0]) else sys.argv[0]


def main() -> None:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads would be metered as work
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="fewfed")
    except (InputError, RunError) as error:
        print(f"fewfed: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
