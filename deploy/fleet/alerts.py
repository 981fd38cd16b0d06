"""What about a fleet needs someone to act, and what to do."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, get_args

from fewfed.common.stats.serving import DAY_S
from fewfed.common.wording import duration
from fewfed.deploy.fleet.devices import Trouble
from fewfed.server.fleet.folder import FleetFolder

Kind = Literal["down", "stalled", "damaged", "certificate", "drift", Trouble]
KINDS: tuple[Kind, ...] = get_args(Kind)
_STALLED_S = 180  # the service saves at least every 30 s
_CERTIFICATE_DAYS = 14  # `fleet up` renews it well before
_NAMED = 5
_ADVICE: dict[Trouble, str] = {
    "offline": "Check the power and the network. On a device, `fewfed doctor` says why it does not join.",
    "never_joined": "Install the kit. On a device, `fewfed doctor` says why it does not join.",
    "silent": "Read logs/worker.log in the device's folder, and restart the device.",
    "version": "",  # its text has the remedy
    "fault": "On the device, `fewfed doctor` says more.",
    "model": "Correct that, or roll back. A device goes on serving what it had.",
    "resting": "Cool the board, and use its own power supply.",
}
_PLURAL = {"is": "are", "has": "have", "does": "do", "runs": "run", "lacks": "lack", "sits": "sit"}


@dataclass(frozen=True)
class Alert:
    kind: Kind
    what: str
    advice: str
    devices: list[str] = field(default_factory=list)  # all that it is about


def fleet_alerts(
    folder: FleetFolder, now: float, looked_at: float, expires: datetime, *, up: bool
) -> Iterator[Alert]:
    if not up:
        command = shlex.join(["fewfed", "fleet", "up", str(folder.path)])
        starting = f"If it is not just starting, read the logs in {folder.logs}."
        advice = starting if folder.is_held("up") else f"Run `{command}`, and leave it running."
        yield Alert("down", "The fleet is down, so nothing is known of its devices.", advice)
    elif looked_at and now - looked_at > _STALLED_S:
        what = f"The fleet's service last looked at the devices {duration(now - looked_at)} ago."
        yield Alert("stalled", what, f"Restart `fewfed fleet up`, and read the logs in {folder.logs}.")
    if expires.timestamp() < now + _CERTIFICATE_DAYS * DAY_S:
        what = f"The server's certificate lasts only until {expires.date()}."
        yield Alert("certificate", what, "Run `fewfed fleet renew`.")


def device_alerts(troubles: Iterable[tuple[str, Trouble, str]]) -> list[Alert]:
    """Devices with the same trouble share one alert, so that a large fleet's can be read."""
    alike: dict[tuple[Trouble, str], list[tuple[str, str]]] = defaultdict(list)
    for name, kind, text in troubles:
        alike[kind, re.sub(r"at \d+ °C", "too hot", text)].append((name, text))
    alerts = []
    for (kind, shared), each in sorted(alike.items(), key=lambda item: KINDS.index(item[0][0])):
        names = [name for name, _ in each]
        what = _sentence(names, shared if names[1:] else each[0][1])
        alerts.append(Alert(kind, what, _ADVICE[kind], names))
    return alerts


def _sentence(names: Sequence[str], text: str) -> str:
    """`text` is written for one device. Only its verbs up to a colon or "since" are of the device itself."""
    if len(names) > 1:
        head, *rest = re.split(r"(:|, since |\. )", text, maxsplit=1)
        text = " ".join(_PLURAL.get(word, word) for word in head.split()) + "".join(rest)
    return f"{names_text(names)} {text.rstrip('.')}."


def names_text(names: Sequence[str]) -> str:
    shown = [*names[:_NAMED], f"{len(names) - _NAMED:,} more"] if len(names) > _NAMED + 1 else list(names)
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
