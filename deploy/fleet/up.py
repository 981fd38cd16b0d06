"""`fewfed fleet up`: keep a SuperLink and the fleet's service running."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from typing import NoReturn

from fewfed.common.errors import InputError, RunError
from fewfed.common.files import acquired
from fewfed.common.flower import commands as flower
from fewfed.common.flower.control import write_connection
from fewfed.common.flower.credentials import write_secrets
from fewfed.deploy.doctor.damage import require_sound
from fewfed.deploy.doctor.fleet import fleet_damage
from fewfed.deploy.fleet import authority, enrolment
from fewfed.deploy.fleet.dashboard import dashboard
from fewfed.deploy.names import host_and_port
from fewfed.deploy.processes.group import ProcessGroup, Supervisor, environment
from fewfed.server.fleet.folder import FleetFolder
from fewfed.server.handover import Handover

_RETRY_S = 45
_RENEW_WITHIN = timedelta(30)


def up(
    folder: FleetFolder,
    say: Callable[[str], None],
    *,
    external: bool,
    dashboard_port: int | None = None,
    announce: Callable[[str], None] = lambda _: None,
) -> NoReturn:
    """With an `external` SuperLink, it only registers keys and runs the fleet service.

    `announce` is given the dashboard's URL.
    """
    control = enrolment.control_of(folder)
    busy = f"{folder.path} is already up. Stop that, or use it as it is."
    with acquired(folder.lock("up"), busy), ExitStack() as stack:
        require_sound(fleet_damage(folder))
        if control.is_up != external:
            raise InputError(
                f"No SuperLink listens on port {control.port}. Start yours, or leave --external out."
                if external
                else f"Port {control.port} is in use. Free it, change control_port in fleet.json, "
                "or add --external."
            )
        if dashboard_port in (control.port, host_and_port(folder.settings.listen)[1]):
            raise InputError(f"Port {dashboard_port} is the SuperLink's. Give --dashboard another number.")
        if dashboard_port is not None:
            announce(stack.enter_context(dashboard(folder, dashboard_port)))
        folder.logs.mkdir(exist_ok=True)
        group = stack.enter_context(ProcessGroup(folder.logs))
        supervisor = Supervisor(group, environment(group.scratch), say)
        _renew_if_due(folder, say)
        certificate = folder.certificate.read_bytes()
        write_secrets(folder.path)
        write_connection(folder.path / "flower", control.port, folder.authority)  # for `flwr`
        if not external:
            supervisor.start("superlink", _superlink(folder))
            group.wait(lambda: control.is_up, "the SuperLink")
            supervisor.start("executor", flower.executor_command(control.port, folder.path))
        enrolment.reconcile(folder)
        say(f"The fleet is up. Devices dial {folder.settings.address}. Logs: {folder.logs}")
        try_at = 0.0
        while True:
            supervisor.look()
            _renew_if_due(folder, say)
            if not external and certificate != folder.certificate.read_bytes() and not folder.is_held("run"):
                certificate = folder.certificate.read_bytes()
                supervisor.stop("superlink")
                supervisor.start("superlink", _superlink(folder))
            if time.monotonic() > try_at and control.is_up and _attend(folder, say):
                try_at = time.monotonic() + _RETRY_S
            time.sleep(1)


def _superlink(folder: FleetFolder) -> list[str]:
    settings = folder.settings
    return flower.superlink_command(settings.listen, settings.control_port, folder.path, folder.database)


def _attend(folder: FleetFolder, say: Callable[[str], None]) -> bool:
    """Whether there was anything to do."""
    unserved, pending = not folder.is_held("service"), enrolment.is_pending(folder)
    try:
        if unserved:
            enrolment.control_of(folder).submit(Handover(fleet=str(folder.path)).leave())
        if pending:
            enrolment.reconcile(folder)
    except RunError as error:
        say(str(error))
    return unserved or pending


def _renew_if_due(folder: FleetFolder, say: Callable[[str], None]) -> None:
    if authority.expiry(folder) < datetime.now(UTC) + _RENEW_WITHIN:
        enrolment.renew(folder)
        say("The server's certificate was near or past its end, and has been renewed.")
