"""`fewfed fleet status`, from what the fleet service last noted."""

import time
from importlib.metadata import version
from typing import Any

from fewfed.common.protocol.payload import PROTOCOL
from fewfed.common.wording import duration, table_text
from fewfed.deploy.fleet.authority import expiry
from fewfed.server.fleet.folder import FleetFolder, Report

_SAID = ("version", "protocol", "celsius", "throttling", "resting", "served", "gold", "pool")


def status_of(folder: FleetFolder) -> dict[str, Any]:
    address, up, reports = folder.settings.address, folder.is_held("service"), folder.reports().devices
    devices = []
    for name, record in folder.enrolled().items():
        report = reports.get(name, Report())
        state = "revoked" if record.revoked else "online" if up and report.online else "offline"
        devices.append(
            {"name": name, "board": record.board, "state": state, "seen_at": report.seen_at or None}
            | {key: getattr(report.said, key, None) for key in _SAID}
            | {"reported_at": report.asked_at or None, "fault": report.fault}
            | {"faults": faults_of(report)}
        )
    return {
        "up": up,
        "address": address,
        "version": version("fewfed"),
        "protocol": PROTOCOL,
        "certificate_expires": expiry(folder).date().isoformat(),
        "publications": [
            each.model_dump(include={"id", "run", "at"}) for each in folder.history().publications
        ],
        "devices": devices,
    }


def status_text(status: dict[str, Any]) -> str:
    models = {each["id"]: f"{each['run']} ({each['id']})" for each in status["publications"]}
    header = [
        "Device",
        "State",
        "Last seen",
        "Version",
        "Board",
        "°C",
        "Throttling",
        "Labelled",
        "Serves",
        "Note",
    ]
    rows = [
        [
            each["name"],
            each["state"],
            f"{duration(time.time() - each['seen_at'])} ago" if each["seen_at"] else "never",
            each["version"],
            each["board"],
            each["celsius"] and f"{each['celsius']:.0f}",
            None if each["throttling"] is None else ", ".join(each["throttling"]) or "none",
            None if each["gold"] is None else f"{each['gold']:,} of {each['gold'] + each['pool']:,}",
            models.get(each["served"], each["served"]),
            _note(each),
        ]
        for each in status["devices"]
    ]
    published = models[status["publications"][-1]["id"]] if models else "nothing yet"
    return (
        f"The fleet at {status['address']} is {'up' if status['up'] else 'down'}. "
        f"Its certificate lasts until {status['certificate_expires']}.\nPublished: {published}\n\n"
        + (table_text(header, rows) if rows else "It has no devices. Add one with `fewfed fleet add`.")
    )


def faults_of(report: Report) -> list[str]:
    """Each can follow the device's name."""
    said = report.said
    if said and said.other_version:
        return [said.other_version]
    faults = [
        said and said.fault and f"has a fault: {said.fault}",
        report.fault and f"lacks the published model: {report.fault}",
    ]
    return [fault for fault in faults if isinstance(fault, str)]


def _note(device: dict[str, Any]) -> str:
    resting = [f"sits out, since {device['resting']}"] if device["resting"] else []
    return "; ".join(resting + device["faults"])
