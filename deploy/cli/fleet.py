"""`fewfed fleet ...`"""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from fewfed.common.errors import RunError, listed
from fewfed.deploy.cli.options import AsJson
from fewfed.deploy.cli.terminal import json_text, say

if TYPE_CHECKING:
    from fewfed.server.fleet.folder import FleetFolder

app = typer.Typer(
    help="Set up and look after a fleet of real devices.", no_args_is_help=True, rich_markup_mode=None
)
Fleet = Annotated[Path, Argument(help="The fleet's folder.")]
Name = Annotated[str, Argument(help="The device's name.")]


@app.command()
def init(
    fleet: Fleet,
    address: Annotated[str, Option(metavar="HOST:PORT", help="The address that devices dial.")],
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The local address, if a router forwards to it.")
    ] = None,
    control_port: Annotated[
        int | None, Option(min=1, max=65535, help="The port for control, on loopback. Default: the next one.")
    ] = None,
) -> None:
    """Make a fleet's folder, with a certificate authority and the server's certificate."""
    from fewfed.deploy.fleet.enrolment import create
    from fewfed.server.fleet.folder import FleetFolder

    create(FleetFolder(fleet.resolve()), address, listen, control_port)
    print(f"Made {fleet}. Next: {shlex.join(['fewfed', 'fleet', 'up', str(fleet)])}")


@app.command()
def up(
    fleet: Fleet,
    external: Annotated[bool, Option("--external", help="Use a SuperLink that you run yourself.")] = False,
    dashboard: Annotated[
        int | None,
        Option(
            metavar="PORT", min=0, max=65535, help="Serve a page and /metrics on loopback. 0 is any port."
        ),
    ] = None,
) -> None:
    """Run the fleet's server: Flower's SuperLink, and the service that watches the devices."""
    from fewfed.deploy.fleet.up import up as keep_up

    try:
        keep_up(opened(fleet), say, external=external, dashboard_port=dashboard, announce=_show_address)
    except KeyboardInterrupt:
        say("The fleet has stopped.")


def _show_address(url: str) -> None:
    say("The dashboard is at this address, and Prometheus can read /metrics beside it:")
    print(url, flush=True)


@app.command()
def add(
    fleet: Fleet,
    name: Name,
    board: Annotated[str, Option(help="Its board: pi4, pi5, zero2, tx2 or orin.")],
    out: Annotated[Path, Option(metavar="KIT.tar.gz", help="The kit to write.")],
    data: Annotated[
        str | None, Option(metavar="PATH", help="Its data file or folder, on the device.")
    ] = None,
    encoding: Annotated[str | None, Option(help="That file's encoding. Default: utf-8.")] = None,
    model: Annotated[
        list[str] | None, Option(metavar="NAME", help="A model that it may load. Default: fewfed's defaults.")
    ] = None,
    offline: Annotated[bool, Option("--offline", help="Pack the wheels, and each --model.")] = False,
    light: Annotated[
        bool | None,
        Option(
            "--light/--full",
            help="A light kit has no torch, so it cannot tune. Default: as its last kit, or full.",
        ),
    ] = None,
    allow_clear: Annotated[
        bool, Option("--allow-clear", help="A new device may reply unmasked, as in a fleet of one or two.")
    ] = False,
) -> None:
    """Enrol a device and write its kit. For one that is enrolled, write a kit that upgrades it."""
    from fewfed.deploy.fleet import enrolment
    from fewfed.deploy.kit.packing import CONSENT

    keyed = enrolment.add(
        opened(fleet),
        name,
        board.casefold(),
        out,
        data,
        encoding,
        model or [],
        offline=offline,
        light=light,
        allow_clear=allow_clear,
    )
    upgrade = f"It upgrades {name}, and has no key. For a new key, revoke it first."
    kind = "It holds the device's key: keep it private." if keyed else upgrade
    if allow_clear and not keyed:
        kind += f" An installed device keeps its owner.toml: its owner adds {CONSENT} at the top of it."
    unpack = shlex.join(["tar", "-xzf", out.name])
    print(f"Wrote {out}. {kind}\nOn the board:\n  {unpack}\n  sudo fewfed-kit/install.sh")


@app.command()
def revoke(fleet: Fleet, name: Name) -> None:
    """Shut a device out."""
    from fewfed.deploy.fleet import enrolment

    enrolment.revoke(folder := opened(fleet), name)
    print(f"{name} is shut out{' once `fewfed fleet up` runs' if enrolment.is_pending(folder) else ''}.")


@app.command()
def renew(
    fleet: Fleet,
    address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="A new address. Devices then need new kits.")
    ] = None,
) -> None:
    """Renew the certificates. Devices go on trusting them."""
    from fewfed.deploy.fleet import authority, enrolment

    enrolment.renew(folder := opened(fleet), address)
    print(f"The server's certificate now lasts until {authority.expiry(folder).date()}.")


@app.command()
def due(fleet: Fleet, recipe: Annotated[Path, Argument(help="The recipe that would be run.")]) -> None:
    """Print the reasons to retrain: new or corrected labels, and drift. With none, it prints nothing."""
    from fewfed.common.recipe.reading import read_recipe
    from fewfed.deploy.fleet.retraining import reasons_to_retrain

    for reason in reasons_to_retrain(opened(fleet), read_recipe(recipe)):
        print(reason)


@app.command()
def status(
    fleet: Fleet,
    as_json: AsJson = False,
    check: Annotated[
        bool, Option("--check", help="For cron: print only the alerts, and exit 1 if there are any.")
    ] = False,
) -> None:
    """Show how each device is, the model in force, the run in progress, and the alerts."""
    from fewfed.deploy.cli.fleet_status import alert_text, status_text
    from fewfed.deploy.fleet.status import status_of

    found = status_of(opened(fleet))
    if as_json:
        print(json_text(found))
    elif not check:
        print(status_text(found))
    elif found.alerts:
        print("\n".join(map(alert_text, found.alerts)))
    raise typer.Exit(check and bool(found.alerts))


@app.command()
def publish(
    fleet: Fleet,
    run: Annotated[Path, Argument(help="A run folder. An earlier one, or FLEET/models/ID, rolls back.")],
) -> None:
    """Have every device serve a run's model, whatever its score."""
    from fewfed.server.fleet import publishing

    publication = publishing.publish(folder := opened(fleet), run)
    print(f"Published {run} as {publication.id}. {publishing.delivery_text(folder, publication)}")
    if refused := publishing.refusals(folder, publication):
        raise RunError(
            f"Refused by {listed(refused)}. Each goes on serving what it had. Correct that and publish "
            "again, or publish the earlier run to roll back."
        )


def opened(fleet: Path) -> "FleetFolder":
    from fewfed.server.fleet.folder import FleetFolder

    return FleetFolder.existing(fleet)
