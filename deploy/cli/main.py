"""The command line. Each command imports what it needs, so that `--help` answers at once."""

import atexit
import gc
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from fewfed.common.errors import InputError, RunError
from fewfed.deploy.cli import device, fleet, labelling, models, training
from fewfed.deploy.cli.options import AsJson
from fewfed.deploy.cli.terminal import accept_any_character, command_of, json_text

if TYPE_CHECKING:
    from fewfed.deploy.doctor.machine import Finding

Examined = Annotated[Path | None, Argument(help="A device's or fleet's folder. Default: an installed kit's.")]
SmokeOut = Annotated[Path | None, Option(help="Where to keep the run and its logs. Default: a new folder.")]
app = typer.Typer(
    help="Train a classifier across small devices from a few dozen labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"fewfed {version('fewfed')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def doctor(folder: Examined = None, as_json: AsJson = False) -> None:
    """Check this machine and its path to the server, and give the remedy for each fault."""
    from fewfed.deploy.doctor.examination import examine

    findings = examine(folder)
    print(json_text(findings) if as_json else "\n".join(map(finding_text, findings)))
    raise typer.Exit(any(finding.state == "fault" for finding in findings))


def finding_text(finding: "Finding") -> str:
    line = f"{'FAULT' if finding.state == 'fault' else finding.state:<7}{finding.check:<13}{finding.found}"
    return f"{line}\n{'':<20}{finding.remedy}" if finding.remedy else line


def smoke(
    out: SmokeOut = None,
    devices: Annotated[int, Option(min=1, max=12, help="How many devices to start.")] = 2,
    limit: Annotated[int, Option(min=1, help="Fail after this many seconds.")] = 240,
    as_json: AsJson = False,
) -> None:
    """Check this installation: real Flower processes, a tiny generated model, no network."""
    from fewfed.common.files import writing
    from fewfed.deploy.cli.display import Display
    from fewfed.deploy.workflows.smoke import smoke as run_smoke

    with writing(out or Path(tempfile.gettempdir())):
        if out:
            out.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="fewfed-smoke-", dir=out))
    logs = folder / "run" / "logs"
    try:
        summary = run_smoke(folder, devices, limit, Display())
    except RunError as error:
        raise RunError(f"{error}\nLogs: {logs}") from None
    passed = f"Passed: {devices} of {devices} devices contributed in {summary['wall_s']:.0f} s. Logs: {logs}"
    print(json_text({**summary, "logs": str(logs)}) if as_json else passed)


_COMMANDS: list[Callable[..., None]] = [
    *(labelling.label, training.init, training.run),
    *(models.predict, models.evaluate, models.audit, models.suggest),
    *(models.adapt, models.report, models.export),
    *(training.plan, training.presets, doctor, smoke),
]
for command in _COMMANDS:
    app.command()(command)
app.add_typer(fleet.app, name="fleet")
app.add_typer(device.app, name="device")


def main() -> None:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads would be metered as work
    atexit.register(gc.freeze)  # or Python spends a second on torch's objects before it exits
    accept_any_character()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        command_of(app)(prog_name="fewfed")
    except (InputError, RunError) as error:
        print(f"fewfed: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except ModuleNotFoundError as error:
        sys.exit(f"fewfed: this needs {error.name}, which is not installed here. A light kit cannot train.")
