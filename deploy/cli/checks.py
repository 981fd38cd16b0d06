"""The commands that check a machine and an installation."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from fewfed.common.errors import RunError
from fewfed.deploy.cli.options import AsJson
from fewfed.deploy.cli.terminal import json_text

if TYPE_CHECKING:
    from fewfed.deploy.doctor.machine import Finding


def doctor(
    folder: Annotated[
        Path | None, Argument(help="A device's or a fleet's. Default: an installed kit's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check this machine and its path to the server, and give the remedy for each fault."""
    from fewfed.deploy.doctor.examination import examine

    findings = examine(folder)
    print(json_text(findings) if as_json else "\n".join(map(finding_text, findings)))
    raise typer.Exit(any(finding.state == "fault" for finding in findings))


def finding_text(finding: "Finding") -> str:
    line = f"{'FAULT' if finding.state == 'fault' else finding.state:<7}{finding.check:<13}{finding.found}"
    return f"{line}\n{'':<20}{finding.remedy}" if finding.remedy else line


def smoke(
    out: Annotated[
        Path | None, Option(help="Where to keep the run and its logs. Default: a new folder.")
    ] = None,
    devices: Annotated[int, Option(min=1, max=12, help="How many SuperNodes and workers.")] = 2,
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
