"""Checks of the path to a SuperLink. Flower itself only says that it could not connect."""

import socket
import ssl
from collections.abc import Iterator

from fewfed.common.flower import control
from fewfed.deploy.device.folder import Uplink
from fewfed.deploy.doctor.machine import SET_CLOCK, Finding, fault, note
from fewfed.deploy.names import host_and_port

_PATIENCE_S = 10
_RENEW = "On the server, run `fewfed fleet renew`"
_WRONG_NAME = (
    "server name",
    "the server's certificate is for another name",
    f"Dial the fleet's own address. Or: {_RENEW} with --address.",
)
_WRONG_AUTHORITY = (
    "authority",
    "the server's certificate is from another authority",
    "Install a kit of this fleet.",
)
_BY_OPENSSL_CODE = {
    9: ("clock", "it is before the start of the server's certificate, so it is behind", SET_CLOCK),
    10: ("certificate", "the server's has expired", f"{_RENEW}, unless this machine's clock is far ahead."),
    62: _WRONG_NAME,
    64: _WRONG_NAME,
}


def link_findings(uplink: Uplink) -> Iterator[Finding]:
    host, port = host_and_port(uplink.address)
    try:
        connection = socket.create_connection((host, port), _PATIENCE_S)
    except socket.gaierror:
        yield fault("server name", f"{host} is not known here", "Correct the address, or this machine's DNS.")
        return
    except OSError as error:
        remedy = f"Start `fewfed fleet up` on the server, and let port {port} through its firewall."
        yield fault("server", f"{uplink.address}: {error.strerror or error}", remedy)
        return
    with connection:
        yield Finding("server", f"{uplink.address} answers")
        if uplink.authority is None:
            remedy = "Use a kit, which has TLS and a key."
            yield note("certificate", "none: the link is not encrypted", remedy)
            return
        yield (secured := _certificate_finding(connection, host, uplink))
    if secured.state == "ok" and uplink.key:
        yield _key_finding(uplink)


def _certificate_finding(connection: socket.socket, host: str, uplink: Uplink) -> Finding:
    try:
        context = ssl.create_default_context(cafile=uplink.authority)
        context.set_alpn_protocols(["h2"])
        with context.wrap_socket(connection, server_hostname=host) as secured:
            return Finding("certificate", f"valid until {(secured.getpeercert() or {})['notAfter']}")
    except ssl.SSLCertVerificationError as error:
        return fault(*_BY_OPENSSL_CODE.get(error.verify_code, _WRONG_AUTHORITY))
    except OSError as error:
        remedy = f"Check {uplink.authority}, and that this is the fleet's port."
        return fault("certificate", f"no TLS: {error}", remedy)


def _key_finding(uplink: Uplink) -> Finding:
    """The SuperLink does not say whether it knows the key. `fewfed fleet status` does."""
    assert uplink.authority and uplink.key
    try:
        refusal = control.refusal(uplink.address, uplink.authority, uplink.key, _PATIENCE_S)
    except (OSError, ValueError) as error:
        remedy = "Revoke the device, add it again, and install the new kit."
        return fault("key", f"{uplink.key}: {error}", remedy)
    if control.WRONG_TIME in refusal:
        return fault("clock", "over 5 s ahead of the server's, or 5 minutes behind", SET_CLOCK)
    if refusal == control.WRONG_NODE:
        return Finding("clock", "agrees with the server's")
    return note("key", f"the server's answer was unexpected: {refusal}")
