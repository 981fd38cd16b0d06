"""A device's half of differential privacy: what it refuses, the noise that it adds, and its ledger."""

import math
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from fewfed.common.database import querying
from fewfed.common.errors import RefusalError
from fewfed.common.files import make_folder
from fewfed.common.protocol.config import Spending
from fewfed.common.protocol.consent import Consent
from fewfed.common.protocol.message import Request
from fewfed.common.protocol.private import SENSITIVITY, NoisySums, SumPrivately
from fewfed.common.stats.accounting import epsilon_of, rho_of
from fewfed.common.stats.noise import discrete_gaussian

_STEPS = 2**14  # in a unit. Sums and noise are whole numbers of them, which the fixed point holds exactly.
_FLOAT_MARGIN = 1.001
_LEAST_DEVIATION = 16  # steps, from which a sum of discrete Gaussians is as good as one
_TABLE = "CREATE TABLE IF NOT EXISTS releases (run TEXT NOT NULL, rho REAL NOT NULL)"


class Budget:
    def __init__(self, folder: Path, consent: Consent) -> None:
        self._path, self._consent = folder / "privacy.db", consent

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
        if (
            most
            and spending
            and spending.rho > (left := rho_of(most, delta) - self._rho("run != ?", spending.run))
        ):
            room = math.floor(100 * epsilon_of(max(0, left), delta)) / 100
            raise RefusalError(
                f"its owner's budget of epsilon = {most:g} has room for privacy.epsilon = {room:g} at most, "
                f"with delta = {delta:g}"
            )

    def noised(self, request: SumPrivately, exact: NoisySums, spending: Spending, pod: int) -> NoisySums:
        """The charge is on disk once this returns. The noise of all but one of the `pod` is enough.

        If repeated requests have used up the run's share, it sends only its noise, which its pod-mates need.
        """
        sharing = max(1, pod - 1)
        reach = _FLOAT_MARGIN * SENSITIVITY * _STEPS + math.sqrt(exact.sums.size)  # with rounding
        deviation = max(_LEAST_DEVIATION, math.ceil(reach / math.sqrt(2 * request.rho * sharing)))
        rho = reach**2 / (2 * sharing * deviation**2)
        steps = discrete_gaussian(deviation, exact.sums.size).reshape(exact.sums.shape)
        if self._rho("run = ?", spending.run) + rho <= spending.rho:
            with self._opened() as database:
                database.execute("INSERT INTO releases VALUES (?, ?)", [spending.run, rho])
            steps += np.rint(exact.sums * _STEPS).astype(np.int64)
        return exact.but(sums=steps / _STEPS, variance=(deviation / _STEPS) ** 2)

    def _rho(self, condition: str, *values: str) -> float:
        if not self._path.exists():
            return 0.0
        with self._opened() as database:
            return database.execute(f"SELECT total(rho) FROM releases WHERE {condition}", values).fetchone()[
                0
            ]

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        make_folder(self._path.parent)
        remedy = "Restore it. Deleting it would forget what the device has spent."
        with querying(self._path, remedy), closing(sqlite3.connect(self._path)) as database, database:
            database.executescript(f"PRAGMA synchronous = EXTRA; {_TABLE};")
            yield database
