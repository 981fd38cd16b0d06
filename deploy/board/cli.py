"""`fewfed device ...`"""

import json
import socket
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fewfed.common.errors import InputError
from fewfed.deploy.options import AsJson, Authority, Encoding, Overrides

app = typer.Typer(help="Run and feed a real device.", no_args_is_help=True, rich_markup_mode=None)
Folder = Annotated[Path, Argument(help="The device's own folder, which holds its examples.")]


@app.command()
def up(
    folder: Folder,
    recipe: Annotated[Path, Option(help="Names the model, the task and any stream's capacity.")],
    superlink: Annotated[str, Option(metavar="HOST:PORT", help="The SuperLink's Fleet API.")],
    name: Annotated[str | None, Option(help="Unique in the fleet. Default: the host's name.")] = None,
    board: Annotated[str, Option(help="The profile behind modelled time and energy.")] = "pi4",
    authority: Authority = None,
    key: Annotated[
        Path | None, Option(exists=True, dir_okay=False, resolve_path=True, help="The node's private key.")
    ] = None,
    insecure: Annotated[bool, Option("--insecure", help="Dial without TLS.")] = False,
    overrides: Overrides = None,
) -> None:
    """Start a worker and a SuperNode, and restart either if it ends."""
    if insecure == bool(authority) or (insecure and key):
        raise InputError("Give either --root-certificates, with any --key, or --insecure.")
    if not superlink.rpartition(":")[2].isdigit() or ":" not in superlink or "/" in superlink:
        raise InputError(f"--superlink {superlink} is not an address. Write HOST:PORT, as in 10.0.0.5:9092.")

    from fewfed.common.recipe.reading import read_recipe
    from fewfed.deploy.board import up as starting
    from fewfed.deploy.board.folder import DeviceFolder

    device, known_as = DeviceFolder(folder.resolve()), name or socket.gethostname()
    settings = starting.settings_for(device, read_recipe(recipe, overrides or ()), known_as, board)
    try:
        starting.up(device, settings, starting.Uplink(superlink, authority, key), _say)
    except KeyboardInterrupt:
        _say(f"{known_as} has stopped.")


@app.command()
def feed(
    folder: Folder,
    source: Annotated[str, Option("--input", metavar="FILE", help="Default: standard input.")] = "-",
    encoding: Encoding = "utf-8",
    as_json: AsJson = False,
) -> None:
    """Send examples to the running worker. An empty label means unlabelled."""
    from fewfed.common.data.lines import STANDARD_INPUT
    from fewfed.deploy.board import feed as feeding
    from fewfed.deploy.board.folder import DeviceFolder

    fed = feeding.feed(
        DeviceFolder(folder.resolve()), STANDARD_INPUT if source == "-" else source, encoding, _say
    )
    text = f"Fed {fed.judged:,} rows, {fed.labelled:,} of them labelled. The device stores {fed.stored:,}."
    print(json.dumps(asdict(fed)) if as_json else text)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
