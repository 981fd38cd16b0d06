"""A device's half of a masked sum: its key, its owner's rules, and its record of the nonces that it has used.

The key lies in the same file as that record, so a device that loses the record loses the key too.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fewfed.common.database import querying
from fewfed.common.errors import RefusalError
from fewfed.common.files import make_folder, read_arrays, write_arrays
from fewfed.common.protocol.checks import own_fault
from fewfed.common.protocol.consent import Consent
from fewfed.common.protocol.fixed_point import FixedPoint
from fewfed.common.protocol.masks import MASKING, SEED_BYTES, SEEDS, WORDS, Masking, Reveal, add_mask
from fewfed.common.protocol.message import Layout, Reply, Request
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import Payload

_TABLES = """
CREATE TABLE IF NOT EXISTS key (only INTEGER PRIMARY KEY, private BLOB);
CREATE TABLE IF NOT EXISTS pods (run TEXT PRIMARY KEY, keys TEXT);
CREATE TABLE IF NOT EXISTS nonces (nonce TEXT PRIMARY KEY, context BLOB, request TEXT);
"""
_PERSONAL = {MASKING, "snapshot", "keep", "level"}  # the fields in which devices' requests may differ
_OUTER = "outer"


@dataclass(frozen=True)
class Admitted:
    """A request that the owner's rules allow."""

    masking: Masking
    context: bytes  # a digest of what all devices were sent; with another, their masks do not cancel
    digest: str  # of the whole request
    sent: Payload | None  # the reply, if it has been answered before


class Masker:
    def __init__(self, folder: Path, consent: Consent, *, keeps_reply: bool = True) -> None:
        self._path, self._reply = folder / "masks.db", folder / "reply.safetensors"
        self._consent, self._keeps_reply = consent, keeps_reply

    @property
    def public_key(self) -> str:
        with self._opened() as (_, key):
            return _public(key)

    @property
    def salt(self) -> np.ndarray:
        """A secret, for digests that the server sees."""
        with self._opened() as (_, key):
            return np.frombuffer(_derived(key.private_bytes_raw(), None, "salt"), np.uint8)

    def admit(self, request: Request, payload: Payload) -> Admitted | None:
        """Before any work. None where the reply goes in clear, or has no numbers."""
        if MASKING not in payload.fields:
            if request.reply.declared() and not self._consent.allows_clear(request.verb):
                raise RefusalError(f"its owner has not put {request.verb!r} in allow_clear, in owner.toml")
            return None
        masking = Masking.model_validate(payload.fields[MASKING])
        context, digest = _digests(masking, payload)
        with self._opened() as (database, key):
            self._check_pod(masking, _public(key))
            pod = database.execute("SELECT keys FROM pods WHERE run = ?", [masking.run]).fetchone()
            used = database.execute("SELECT request FROM nonces WHERE nonce = ?", [masking.nonce]).fetchone()
        if pod and pod[0] != _joined(masking.pod):
            raise RefusalError("it has had another pod in this run")
        # Computing the reply again would show the server the difference between two plaintexts.
        sent = self._sent(digest) if used == (digest,) else None
        if used and not sent:
            raise RefusalError("it has used that nonce before")
        return Admitted(masking, context, digest, sent)

    def masked(
        self, admitted: Admitted, request: Request, model: Parameters, layout: Layout, reply: Reply
    ) -> Payload:
        """The server cannot check the reply, so that is done here. The nonce is on disk once this returns."""
        masking, clear = admitted.masking, reply.payload()
        fixed = FixedPoint(request.reply, layout, masking.summands)
        if fault := own_fault(request, model, layout, clear, fixed):
            raise RefusalError(fault)
        words, inner = fixed.encoded(clear.arrays), f"inner {_joined(masking.pod)}"
        with self._opened() as (database, key):
            own = _public(key)
            self._check_pod(masking, own)
            labels = dict.fromkeys(masking.neighbours, _OUTER) | dict.fromkeys(masking.pod, inner)
            for other in labels.keys() - {own}:
                add_mask(words, _seed(key, other, admitted.context, labels[other]), own, other)
            said = reply.envelope.model_dump(exclude={"status"}, exclude_none=True)
            if self._keeps_reply:
                kept = Payload({"request": admitted.digest, "said": said}, {WORDS: words})
                write_arrays(self._reply, kept.to_arrays())
            database.execute("INSERT OR IGNORE INTO pods VALUES (?, ?)", [masking.run, _joined(masking.pod)])
            record = masking.nonce, admitted.context, admitted.digest
            database.execute("INSERT INTO nonces VALUES (?, ?, ?)", record)
        return Payload(said, {WORDS: words})

    def reveal(self, request: Reveal) -> Payload:
        """Whichever keys are named, these are outer seeds. A pod-mate's is one that no mask was made from."""
        with self._opened() as (database, key):
            used = database.execute("SELECT context FROM nonces WHERE nonce = ?", [request.nonce]).fetchone()
        if not used:
            raise RefusalError("it has masked nothing under that nonce")
        seeds = b"".join(_seed(key, other, used[0], _OUTER) for other in request.neighbours)
        return Payload({}, {SEEDS: np.frombuffer(seeds, np.uint8).reshape(-1, SEED_BYTES)})

    def forget(self, run: str, nonce: str) -> None:
        """Only of a request that would be refused if it came again, so that the record need not grow."""
        with self._opened() as (database, _):
            database.execute("DELETE FROM pods WHERE run = ?", [run])
            database.execute("DELETE FROM nonces WHERE nonce = ?", [nonce])

    def _check_pod(self, masking: Masking, own: str) -> None:
        keys, consent = [*masking.pod, *masking.neighbours], self._consent
        if own not in masking.pod:
            raise RefusalError("its key is not the one in its pod")
        if len(set(keys)) < len(keys):
            raise RefusalError("it was sent one key twice")
        if len(masking.pod) < consent.min_pod:
            raise RefusalError(f"its owner has set min_pod = {consent.min_pod}, and its pod is smaller")
        if not all(consent.accepts(mate) for mate in masking.pod if mate != own):
            raise RefusalError("its pod has a device that is not among its owner's pod_mates")

    def _sent(self, digest: str) -> Payload | None:
        if not self._reply.exists():
            return None
        kept = Payload.from_arrays(read_arrays(self._reply, "Delete it."))
        return Payload(kept.fields["said"], kept.arrays) if kept.fields["request"] == digest else None

    @contextmanager
    def _opened(self) -> Iterator[tuple[sqlite3.Connection, X25519PrivateKey]]:
        """What the block writes is synced as it ends. The key is made when first needed."""
        make_folder(self._path.parent)
        self._path.touch(0o600)
        remedy = "Delete it. The device makes a new key, and joins a pod again in the next run."
        with querying(self._path, remedy), closing(sqlite3.connect(self._path)) as database, database:
            database.executescript(f"PRAGMA synchronous = EXTRA; BEGIN; {_TABLES} COMMIT;")
            fresh = X25519PrivateKey.generate().private_bytes_raw()
            database.execute("INSERT OR IGNORE INTO key VALUES (1, ?)", [fresh])
            [private] = database.execute("SELECT private FROM key").fetchone()
            yield database, X25519PrivateKey.from_private_bytes(private)


def _digests(masking: Masking, payload: Payload) -> tuple[bytes, str]:
    shared = {name: value for name, value in payload.fields.items() if name not in _PERSONAL}
    arrays = dict(sorted(payload.arrays.items()))
    shapes = [[name, str(array.dtype), array.shape] for name, array in arrays.items()]
    described = json.dumps([masking.run, masking.nonce, shared, shapes], sort_keys=True)
    context = hashlib.sha256(described.encode())
    for array in arrays.values():
        context.update(array.reshape(-1).data)
    whole = context.digest() + json.dumps(payload.fields, sort_keys=True).encode()
    return context.digest(), hashlib.sha256(whole).hexdigest()


def _seed(key: X25519PrivateKey, other: str, context: bytes, label: str) -> bytes:
    secret = key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(other)))
    return _derived(secret, context, f"{_joined([_public(key), other])} {label}")


def _derived(secret: bytes, context: bytes | None, purpose: str) -> bytes:
    return HKDF(SHA256(), SEED_BYTES, context, f"fewfed {purpose}".encode()).derive(secret)


def _public(key: X25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()


def _joined(keys: list[str]) -> str:
    return " ".join(sorted(keys))
