"""The keys and secrets that Flower's programs take."""

import ipaddress
import secrets
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from cryptography.x509.oid import NameOID

from fewfed.common.files import reading, write_atomically
from fewfed.common.flower import commands

_SECRET_BYTES = 32


def write_secrets(folder: Path) -> None:
    """New at each start, so that none is ever missing, damaged or old."""
    for name in (commands.CONTROL_TOKEN, commands.EXECUTOR_SECRET):
        write_atomically(folder / name, secrets.token_hex(_SECRET_BYTES).encode(), 0o600)


def control_token(authority: Path | None) -> str | None:
    """A SuperLink of ours has one beside its authority's certificate."""
    if authority is None or not (path := authority.with_name(commands.CONTROL_TOKEN)).exists():
        return None
    with reading(path, "Restart `fewfed fleet up`, which writes a new one."):
        if len(bytes.fromhex(token := path.read_text("ascii"))) != _SECRET_BYTES:
            raise ValueError
    return token


def loopback_credentials(folder: Path) -> Path:
    """Secrets and a self-signed certificate, for processes that start together on this machine.

    The certificate stops another user from posing as a server while its port is free. It has no end, since
    a board's clock may jump by years.
    """
    folder.mkdir(0o700, exist_ok=True)
    key, name = ec.generate_private_key(ec.SECP256R1()), common_name("fewfed loopback")
    lasting = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *lasting)
        .add_extension(x509.SubjectAlternativeName([alternative_name(commands.LOOPBACK)]), False)
        .sign(key, hashes.SHA256())
    )
    write_key(folder / commands.KEY, key)
    for file in (commands.AUTHORITY, commands.CERTIFICATE):
        write_atomically(folder / file, certificate.public_bytes(Encoding.PEM))
    write_secrets(folder)
    return folder


def new_node_key() -> tuple[bytes, str]:
    """Private and public, in the one kind and format that Flower takes."""
    key = ec.generate_private_key(ec.SECP384R1())
    public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()), public.decode()


def write_key(path: Path, key: ec.EllipticCurvePrivateKey) -> None:
    write_atomically(path, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()), 0o600)


def common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
