"""What `fewfed fleet status` prints."""

from collections.abc import Iterator

from fewfed.common.wording import counted, duration, table_text
from fewfed.deploy.fleet.alerts import Alert, names_text
from fewfed.deploy.fleet.devices import DeviceStatus
from fewfed.deploy.fleet.status import FleetStatus
from fewfed.server.fleet.runs import Progress


def status_text(fleet: FleetStatus) -> str:
    models: dict[str | None, str] = {each.id: f"{each.run} ({each.id})" for each in fleet.publications}
    rows = [_row(each, models.get(each.served, each.served), fleet.at) for each in fleet.devices]
    table = rows and table_text([*rows[0]], [[*row.values()] for row in rows])
    parts = [
        "\n".join(_headlines(fleet)),
        table or "It has no devices. Add one with `fewfed fleet add`.",
        "\n".join([*map(alert_text, fleet.alerts), *(f"note   {each}" for each in fleet.blind_spots)]),
    ]
    return "\n\n".join(filter(None, parts))


def alert_text(alert: Alert) -> str:
    return f"ALERT  {alert.what} {alert.advice}".rstrip()


def _headlines(fleet: FleetStatus) -> Iterator[str]:
    yield (
        f"The fleet at {fleet.address} is {'up' if fleet.up else 'down'}. "
        f"Its certificate lasts until {fleet.certificate_expires}."
    )
    if not fleet.publications:
        yield "Published: nothing yet"
    for last in fleet.publications[-1:]:
        run = "a masked run" if last.masked else "an unmasked run"
        yield f"Published: {last.run} ({last.id}), {_ago(last.at, fleet.at)}, from {run}"
    for earlier in [each for each in fleet.publications if each.command][-1:]:
        yield f"To roll back to {earlier.run}: {earlier.command}"
    if fleet.progress:
        yield f"Running: {_progress_text(fleet.progress, fleet.at)}"
    for run_status in () if fleet.progress else fleet.runs[-1:]:
        outcome = {True: "published", False: "not published", None: run_status.state}[run_status.published]
        why = f": {' '.join(run_status.reason.split())}" if run_status.reason else ""
        yield f"Last run: {run_status.name}, {outcome}{why}"


def _progress_text(progress: Progress, now: float) -> str:
    text = f"{progress.run}, " + (f"round {progress.round}" if progress.round else "scoring its model")
    if progress.awaited:
        text += f", waiting for {names_text(progress.awaited)}"
        text += f" for {duration(now - progress.awaited_since)}" if progress.awaited_since else ""
    return text


def _row(device: DeviceStatus, serves: str | None, now: float) -> dict[str, object]:
    seen = _ago(device.seen_at, now) if device.seen_at else "never"
    gold, spent, budget = device.gold, device.epsilon_spent or 0, device.epsilon
    return {
        "Device": device.name,
        "State": device.state,
        "Last seen": "now" if device.state == "online" else seen,
        "Reported": device.reported_at and _ago(device.reported_at, now),
        "Version": device.version,
        "Board": device.board,
        "°C": device.celsius and f"{device.celsius:.0f}",
        "Throttling": None if device.throttling is None else ", ".join(device.throttling) or "none",
        "Labelled": None if gold is None else f"{gold:,} of {gold + (device.pool or 0):,}",
        "Pod": device.pod,
        "Epsilon spent": f"{spent:.3g}" + (f" of {budget:g}" if budget else "") if spent or budget else None,
        "Serves": serves,
        "Note": "; ".join([f"sits out, since {device.resting}"] * bool(device.resting) + device.faults),
    }


def _ago(then: float, now: float) -> str:
    days = round((now - then) / 86_400)
    return f"{counted(days, 'day') if days > 2 else duration(max(0, now - then))} ago"
