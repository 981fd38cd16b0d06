"""`fewfed device ...`"""

import json
import socket
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from fewfed.common.errors import InputError, RunError, listed
from fewfed.common.wording import table_text
from fewfed.deploy.cli import options
from fewfed.deploy.cli.destination import check_output, holds_predictions, write_output, write_predictions
from fewfed.deploy.cli.options import Authority, Overrides
from fewfed.deploy.cli.page import Port, serve_page
from fewfed.deploy.cli.terminal import say

if TYPE_CHECKING:
    from fewfed.deploy.device.feed import Fed
    from fewfed.deploy.device.status import OwnStatus

app = typer.Typer(help="A real device's own commands.", no_args_is_help=True, rich_markup_mode=None)
Folder = Annotated[Path, Argument(help="The device's own folder, which holds its rows.")]


@app.command()
def up(
    folder: Folder,
    superlink: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The address to dial. Default: the kit's.")
    ] = None,
    data: Annotated[Path | None, Option(resolve_path=True, help="The owner's data file or folder.")] = None,
    model: Annotated[list[str] | None, Option(metavar="NAME", help="A model that it may load.")] = None,
    recipe: Annotated[
        Path | None, Option(help="A recipe that fixes the model, the task and any stream's capacity.")
    ] = None,
    name: Annotated[str | None, Option(help="Its name in the fleet. Default: the host's.")] = None,
    board: Annotated[str | None, Option(help="The board on which its energy is modelled.")] = None,
    authority: Authority = None,
    key: Annotated[
        Path | None, Option(exists=True, dir_okay=False, resolve_path=True, help="The node's private key.")
    ] = None,
    insecure: Annotated[bool, Option("--insecure", help="Dial without TLS.")] = False,
    allow_clear: Annotated[
        bool,
        Option(
            "--allow-clear",
            help="Note in owner.toml that it may reply unmasked, as in a fleet of one or two.",
        ),
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Run a device: hold its rows, train and serve the model. A kit's folder needs no options."""
    from fewfed.client.meters.sensors import board_of
    from fewfed.common.recipe.reading import read_recipe
    from fewfed.deploy.device import up as starting
    from fewfed.deploy.device.folder import DeviceFolder, Uplink
    from fewfed.deploy.names import approved, host_and_port

    device = DeviceFolder(folder.resolve())
    kit, uplink = device.kit, device.uplink
    if not (kit and uplink) or superlink or authority or key or insecure:
        if not superlink:
            raise InputError("Give --superlink HOST:PORT, or only the folder in which a kit was installed.")
        if insecure == bool(authority) or (insecure and key):
            raise InputError("Give either --root-certificates, with any --key, or --insecure.")
        host_and_port(superlink)
        uplink = Uplink(address=superlink, authority=authority, key=key)
    if overrides and not recipe:
        raise InputError("--set changes a recipe. Give --recipe too.")
    if allow_clear:
        device.allow_clear()
    settings = starting.settings_for(
        device,
        read_recipe(recipe, overrides or ()) if recipe else None,
        name or (kit.name if kit else socket.gethostname()),
        board or (kit.board if kit else board_of(Path("/")) or "pi4"),
        data,
        list(map(approved, model or ())),
    )
    try:
        starting.up(device, settings, uplink, say)
    except KeyboardInterrupt:
        say(f"{settings.name} has stopped.")


@app.command()
def feed(
    folder: Folder,
    source: Annotated[
        str, Option("--input", metavar="FILE", help="The rows. Default: standard input.")
    ] = "-",
    encoding: options.Encoding = "utf-8",
    as_json: options.AsJson = False,
) -> None:
    """Send rows to the running device. An empty label means unlabelled."""
    from fewfed.common.data.lines import STANDARD_INPUT
    from fewfed.deploy.device import feed as feeding
    from fewfed.deploy.device.folder import DeviceFolder

    source = STANDARD_INPUT if source == "-" else source
    fed = feeding.feed(DeviceFolder(folder.resolve()), source, encoding, say)
    print(json.dumps(asdict(fed)) if as_json else _fed_text(fed))
    if fed.unmatched:
        raise RunError(
            f"{fed.unmatched:,} labels were not taken. Feed them to the device that suggested their rows or, "
            "to add them as new rows, empty their row_id."
        )


def _fed_text(fed: "Fed") -> str:
    sentences = [
        f"Fed {fed.judged:,} rows, {fed.labelled:,} of them labelled. The device stores {fed.stored:,}.",
        fed.answered and f"{fed.answered:,} were rows that it had suggested.",
        fed.unmatched
        and f"{fed.unmatched:,} have a row_id that is not this device's, or no longer is, and were left out.",
        fed.unknown_labels
        and f"The model has no class {listed(fed.unknown_labels)}; those labels are kept for a run that has.",
    ]
    return " ".join(map(str, filter(None, sentences)))


@app.command()
def status(folder: Folder, as_json: options.AsJson = False) -> None:
    """Show what the served model has met here, and whether that has drifted or differs from the fleet."""
    from pydantic_core import to_json

    from fewfed.deploy.device.folder import DeviceFolder
    from fewfed.deploy.device.status import status_of

    found = status_of(DeviceFolder(folder.resolve()))
    print(to_json(found).decode() if as_json else status_text(found))


def status_text(found: "OwnStatus") -> str:
    def percent(share: float | None) -> str | None:
        return None if share is None else f"{share:.0%}"

    if not found.served:
        return f"{found.name} serves no model yet. Run `fewfed run --fleet` on the server."
    rows = [
        [
            source.capitalize(),
            span,
            f"{each.count:,}",
            *map(percent, (each.confidence, each.unfamiliar, each.agreement)),
            ", ".join(f"{name} {share:.0%}" for name, share in list(each.shares.items())[:4] if share)
            or None,
        ]
        for source, spans in found.figures.items()
        for span, each in spans.items()
    ]
    header = ["", "", "Rows", "Confidence", "Unfamiliar", "Agreement", "Predictions"]
    lines = [f"{found.name} serves the model {found.served}."]
    if rows:
        lines += ["", table_text(header, rows), ""]
        lines += [f"Drift: {alert.text}" for alert in found.alerts] or ["No drift has been found here."]
        lines += {
            True: [f"It is the odd one out. {each}" for each in found.differences],
            False: ["Up to two days ago, its rows were like the fleet's."],
            None: ["The fleet has sent no totals to compare it with."],
        }[found.odd_one_out]
    elif found.recording:
        lines.append("It has met no rows under that model in the last 28 days.")
    return "\n".join([*lines, *found.blind_spots, found.sharing])


@app.command()
def erase(folder: Folder, yes: Annotated[bool, Option("--yes", help="Do not ask first.")] = False) -> None:
    """Overwrite every row and label that the device holds, its cache, statistics and personal model."""
    from fewfed.deploy.device.folder import DeviceFolder

    settings = (device := DeviceFolder(folder.resolve())).read_settings()
    if not yes:
        typer.confirm(f"Erase every row and label of {settings.name}?", abort=True)
    device.erase()
    print(f"{settings.name} holds no rows.")
    if settings.data and settings.data.exists():
        print(f"It will read {settings.data} again. To keep those rows out, delete that too.")


@app.command()
def predict(
    folder: Folder,
    source: options.Rows,
    top: options.Top = 1,
    output: options.Output = None,
    overwrite: options.Overwrite = False,
    encoding: options.Encoding = "utf-8",
) -> None:
    """Classify a file's rows with the published model. The device and the server need not be up."""
    check_output(output, source, overwrite=overwrite, is_own=holds_predictions)

    from fewfed.client.storage.served import Served
    from fewfed.deploy.cli.progress import Terminal
    from fewfed.deploy.cli.tables import predictions_csv
    from fewfed.deploy.device.folder import DeviceFolder
    from fewfed.deploy.device.status import recorder_of
    from fewfed.deploy.workflows.predict import predict as classify

    (device := DeviceFolder(folder)).read_settings()
    model, level = Served(folder).current()
    recorder = recorder_of(device, model, level)
    found = classify(model, source, encoding, level, Terminal(), recorder, top)
    write_predictions(predictions_csv(found), output)


@app.command()
def label(folder: Folder, port: Port = 0) -> None:
    """Label the device's own rows in a local page. It prints the page's address; the device must be up."""
    from fewfed.deploy.device.folder import DeviceFolder
    from fewfed.deploy.device.label import device_rows

    with device_rows(DeviceFolder(folder.resolve())) as rows:
        serve_page(rows, port)


@app.command()
def suggest(
    folder: Folder,
    count: options.LabelCount,
    rule: options.PickRule = "centres",
    output: options.Output = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Print the device's rows most worth labelling. Fill in the labels, and feed the file back."""
    check_output(output, overwrite=overwrite)

    from fewfed.common.data.cells import csv_text
    from fewfed.deploy.cli.progress import Terminal
    from fewfed.deploy.device.folder import DeviceFolder
    from fewfed.deploy.device.suggest import suggest as choose

    found = choose(DeviceFolder(folder.resolve()), count, rule, Terminal())
    write_output(csv_text([found.header, *found.rows]), output)
