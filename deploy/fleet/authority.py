"""Credentials: a fleet's certificates, devices' keys, and what guards the ports on loopback."""

import ipaddress
import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fewfed.common.files import reading, write_atomically
from fewfed.common.flower import commands as flower
from fewfed.server.fleet.folder import FleetFolder

_AUTHORITY_DAYS, _SERVER_DAYS = 7300, 730


def issue(folder: FleetFolder, host: str, days: float = _SERVER_DAYS) -> None:
    """Make or renew both certificates. Keys and names stay, so devices go on trusting them."""
    issuer = _name(f"fewfed authority {secrets.token_hex(4)}")
    if renewing := folder.authority.exists():
        with reading(folder.authority, "Copy it back from a device's folder or a backup."):
            issuer = x509.load_pem_x509_certificate(folder.authority.read_bytes()).subject
    signer = _key(folder.path / "ca.key", "Restore it from a backup, or make a new fleet.", make=not renewing)
    server = _key(folder.path / flower.KEY, "Delete it, and run `fewfed fleet renew`.", make=True)

    def signed(subject: x509.Name, key: Any, days: float, *extensions: x509.ExtensionType) -> bytes:
        now = datetime.now(UTC)
        lasting = now + timedelta(min(0, days) - 1), now + timedelta(days)
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), *lasting
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        ):
            builder = builder.add_extension(
                extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            )
        return builder.sign(signer, hashes.SHA384()).public_bytes(Encoding.PEM)

    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    write_atomically(
        folder.authority,
        signed(issuer, signer, _AUTHORITY_DAYS, x509.BasicConstraints(True, 0), signs_certificates),
    )
    # Flower's own processes reach the same certificate on loopback.
    names = x509.SubjectAlternativeName(map(_alternative_name, dict.fromkeys([host, flower.LOOPBACK])))
    serves = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    write_atomically(folder.certificate, signed(_name("fewfed server"), server, days, names, serves))


def write_secrets(folder: Path) -> None:
    """New at each start, so that none is ever missing, damaged or old."""
    for name in (flower.CONTROL_TOKEN, flower.EXECUTOR_SECRET):
        write_atomically(folder / name, secrets.token_hex(flower.SECRET_BYTES).encode(), 0o600)


def loopback_credentials(folder: Path) -> Path:
    """Secrets and a self-signed certificate, for processes that start together on this machine.

    The certificate stops another user from posing as a server while its port is free. It has no end, since
    a board's clock may jump by years.
    """
    folder.mkdir(0o700, exist_ok=True)
    key, name = ec.generate_private_key(ec.SECP256R1()), _name("fewfed loopback")
    lasting = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *lasting)
        .add_extension(x509.SubjectAlternativeName([_alternative_name(flower.LOOPBACK)]), False)
        .sign(key, hashes.SHA256())
    )
    _write_key(folder / flower.KEY, key)
    for file in (flower.AUTHORITY, flower.CERTIFICATE):
        write_atomically(folder / file, certificate.public_bytes(Encoding.PEM))
    write_secrets(folder)
    return folder


def expiry(folder: FleetFolder) -> datetime:
    with reading(folder.certificate, "Run `fewfed fleet renew`."):
        return x509.load_pem_x509_certificate(folder.certificate.read_bytes()).not_valid_after_utc


def new_node_key() -> tuple[bytes, str]:
    """Private and public, in the one kind and format that Flower takes."""
    key = ec.generate_private_key(ec.SECP384R1())
    public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()), public.decode()


def _key(path: Path, remedy: str, *, make: bool) -> Any:
    if make and not path.exists():
        _write_key(path, ec.generate_private_key(ec.SECP384R1()))
    with reading(path, remedy):
        return load_pem_private_key(path.read_bytes(), None)


def _write_key(path: Path, key: ec.EllipticCurvePrivateKey) -> None:
    write_atomically(path, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()), 0o600)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
