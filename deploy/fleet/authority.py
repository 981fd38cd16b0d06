"""A fleet's certificate authority, and the certificate of its server."""

import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID

from fewfed.common.files import reading, write_atomically
from fewfed.common.flower import commands as flower
from fewfed.common.flower.credentials import alternative_name, common_name, write_key
from fewfed.server.fleet.folder import FleetFolder

_AUTHORITY_DAYS, _SERVER_DAYS = 7300, 730


def issue(folder: FleetFolder, host: str, days: float = _SERVER_DAYS) -> None:
    """Make or renew both certificates. Keys and names stay, so devices go on trusting them."""
    issuer = common_name(f"fewfed authority {secrets.token_hex(4)}")
    if renewing := folder.authority.exists():
        with reading(folder.authority, "Copy it back from a device's folder or a backup."):
            issuer = x509.load_pem_x509_certificate(folder.authority.read_bytes()).subject
    signer = _key(folder.path / "ca.key", "Restore it from a backup, or make a new fleet.", make=not renewing)
    server = _key(folder.path / flower.KEY, "Delete it, and run `fewfed fleet renew`.", make=True)

    def signed(subject: x509.Name, key: Any, days: float, *extensions: x509.ExtensionType) -> bytes:
        now, public = datetime.now(UTC), key.public_key()
        lasting = now + timedelta(min(0, days) - 1), now + timedelta(days)
        builder = x509.CertificateBuilder(issuer, subject, public, x509.random_serial_number(), *lasting)
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        ):
            critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, critical)
        return builder.sign(signer, hashes.SHA384()).public_bytes(Encoding.PEM)

    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    authority = signed(issuer, signer, _AUTHORITY_DAYS, x509.BasicConstraints(True, 0), signs_certificates)
    write_atomically(folder.authority, authority)
    # Flower's own processes reach the same certificate on loopback.
    names = x509.SubjectAlternativeName(map(alternative_name, dict.fromkeys([host, flower.LOOPBACK])))
    serves = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    write_atomically(folder.certificate, signed(common_name("fewfed server"), server, days, names, serves))


def expiry(folder: FleetFolder) -> datetime:
    with reading(folder.certificate, "Run `fewfed fleet renew`."):
        return x509.load_pem_x509_certificate(folder.certificate.read_bytes()).not_valid_after_utc


def _key(path: Path, remedy: str, *, make: bool) -> Any:
    if make and not path.exists():
        write_key(path, ec.generate_private_key(ec.SECP384R1()))
    with reading(path, remedy):
        return load_pem_private_key(path.read_bytes(), None)
