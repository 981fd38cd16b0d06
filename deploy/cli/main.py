"""The command line. Each command imports what it needs, so that `--help` answers at once."""

import os
import signal
import sys
from collections.abc import Callable

import typer

from fewfed.common.errors import InputError, RunError
from fewfed.deploy.cli import checks, device, fleet, models, training
from fewfed.deploy.cli.terminal import accept_any_character, command_of

app = typer.Typer(
    help="Train a classifier across small devices from a few dozen labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: list[Callable[..., None]] = [
    *(training.init, training.run),
    *(models.predict, models.evaluate, models.suggest, models.adapt, models.report, models.export),
    *(training.plan, training.presets, checks.doctor, checks.smoke),
]
for command in _COMMANDS:
    app.command()(command)
app.add_typer(fleet.app, name="fleet")
app.add_typer(device.app, name="device")


def main() -> None:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads would be metered as work
    accept_any_character()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        command_of(app)(prog_name="fewfed")
    except (InputError, RunError) as error:
        print(f"fewfed: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
