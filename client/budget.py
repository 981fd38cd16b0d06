"""A device's half of differential privacy: what it refuses, the noise that it adds, and its ledger."""

import hashlib
import json
import math
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from fewfed.common.database import querying
from fewfed.common.errors import DamagedError, RefusalError
from fewfed.common.files import read_arrays, write_arrays, write_atomically
from fewfed.common.protocol.config import Spending
from fewfed.common.protocol.consent import Consent
from fewfed.common.protocol.message import Request
from fewfed.common.protocol.payload import Arrays
from fewfed.common.protocol.private import SENSITIVITY, NoisySums, SumPrivately
from fewfed.common.stats.accounting import epsilon_of, rho_of
from fewfed.common.stats.noise import discrete_gaussian

_STEPS = 2**14  # in a unit. Sums and noise are whole numbers of them, which the fixed point holds exactly.
_FLOAT_MARGIN = 1.001
_LEAST_DEVIATION = 16  # steps, from which a sum of discrete Gaussians is as good as one
_TABLE = "CREATE TABLE releases (request TEXT PRIMARY KEY, run TEXT NOT NULL, rho REAL NOT NULL)"


class Budget:
    def __init__(self, folder: Path, consent: Consent) -> None:
        self._path, self._released, self._consent = folder / "privacy.db", folder / "released", consent

    @property
    def spent(self) -> float:
        """The epsilon of all its releases, at its owner's delta."""
        return epsilon_of(self._rho("1"), self._consent.delta)

    def admit(self, spending: Spending | None, request: Request | None = None) -> None:
        """Before any work. A run must fit the budget whole, so that it does not stop halfway."""
        most, delta = self._consent.epsilon, self._consent.delta
        if most and not spending:
            raise RefusalError(
                "its owner has set epsilon in owner.toml, so it serves only runs with privacy.epsilon"
            )
        if request and isinstance(request, SumPrivately) != bool(spending):
            raise RefusalError(
                f"it answers {SumPrivately.verb!r} in a run with privacy.epsilon, and then nothing else"
            )
        left = rho_of(most, delta) - self._rho("run != ?", spending.run) if most and spending else math.inf
        if spending and spending.rho > left:
            room = math.floor(100 * epsilon_of(max(0, left), delta)) / 100
            raise RefusalError(
                f"its owner's budget of epsilon = {most:g} has room for privacy.epsilon = {room:g} at most, "
                f"with delta = {delta:g}"
            )

    def noised(
        self, request: SumPrivately, exact: NoisySums, spending: Spending, turn: object, pod: Sequence[str]
    ) -> NoisySums:
        """The charge is on disk once this returns. `pod` has its members' keys, and is empty in clear.

        Noise is drawn once for a request in a pod. Asked again, as after a dropout or a resume, every member
        masks the same noisy sums, which tells the server nothing new and so is free.
        """
        asked = json.dumps([spending.run, turn, sorted(pod)]).encode() + request.payload().to_bytes()
        name = hashlib.sha256(asked).hexdigest()
        kept = self._released / f"{name}.safetensors"
        with self._opened() as database:
            known = database.execute("SELECT 1 FROM releases WHERE request = ?", [name]).fetchone()
        if not known:
            room = spending.rho - self._rho("run = ?", spending.run)
            arrays, rho = _with_noise(exact.sums, request.rho, max(1, len(pod) - 1), room)
            write_arrays(kept, arrays)
            with self._opened() as database:
                database.execute("INSERT INTO releases VALUES (?, ?, ?)", [name, spending.run, rho])
        elif not kept.exists():  # new noise, beside its pod-mates' old, would hide too little
            raise RefusalError("it has been erased since it first answered that request; start a new run")
        arrays = read_arrays(kept, "Delete it.")
        said = exact.envelope.but(
            rho=self._rho("run = ?", spending.run), work_done=None if self._rho("request = ?", name) else 0.0
        )
        return NoisySums(sums=arrays["sums"], variance=arrays["variance"].item(), envelope=said)

    def _rho(self, condition: str, *values: str) -> float:
        if not (self._path.exists() or self._released.exists()):
            return 0.0
        with self._opened() as database:
            [rho] = database.execute(f"SELECT total(rho) FROM releases WHERE {condition}", values).fetchone()
        return rho

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """It is made whole and before any release, so an empty or a lost one is never taken for a new one."""
        remedy = f"Restore it or, to forget what the device has spent, delete it and {self._released}."
        if not self._path.exists():
            if self._released.exists():
                raise DamagedError(f"{self._path} is missing. {remedy}")
            with closing(sqlite3.connect(":memory:")) as blank:
                blank.execute(_TABLE)
                write_atomically(self._path, blank.serialize())
        with querying(self._path, remedy), closing(sqlite3.connect(self._path)) as database, database:
            database.execute("PRAGMA synchronous = EXTRA")
            yield database


def _with_noise(exact: np.ndarray, most: float, sharing: int, room: float) -> tuple[Arrays, float]:
    """The noise of `sharing` such devices together keeps the cost, which it also gives, within `most`.

    If the run has no `room` for that, it gives only the noise, which its pod-mates need, and costs nothing.
    """
    reach = _FLOAT_MARGIN * SENSITIVITY * _STEPS + math.sqrt(exact.size)  # with rounding
    deviation = max(_LEAST_DEVIATION, math.ceil(reach / math.sqrt(2 * most * sharing)))
    rho = reach**2 / (2 * sharing * deviation**2)
    steps = discrete_gaussian(deviation, exact.size).reshape(exact.shape)
    if affordable := rho <= room:
        steps += np.rint(exact * _STEPS).astype(np.int64)
    return {"sums": steps / _STEPS, "variance": np.array([(deviation / _STEPS) ** 2])}, rho * affordable
