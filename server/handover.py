"""What a launcher tells its ServerApp. Flower sends a run's configuration to every node, so that holds
only a random ticket, which names a private file on this machine.
"""

import atexit
import os
import secrets
import tempfile
from pathlib import Path

from pydantic import BaseModel, Field

from fewfed.common.errors import RunError
from fewfed.common.files import write_atomically


class Handover(BaseModel, frozen=True):
    """Either a `fleet` to look after, or a run in `out`."""

    launcher: int = Field(default_factory=os.getpid)  # the ServerApp ends with this process
    fleet: str | None = None
    out: str | None = None
    worker: str | None = None  # the socket of the one that holds the server's labels

    def leave(self) -> str:
        """Returns the ticket."""
        path = _path(ticket := secrets.token_hex(16))
        write_atomically(path, self.model_dump_json().encode(), 0o600)
        atexit.register(path.unlink, missing_ok=True)
        return ticket

    @classmethod
    def take(cls, ticket: str) -> "Handover":
        path = _path(ticket)
        if not path.exists() or path.lstat().st_uid != os.getuid():
            raise RunError(f"There is no {path} of this user's. Start the run as the SuperLink's user.")
        handover = cls.model_validate_json(path.read_bytes())
        path.unlink()
        return handover


def _path(ticket: str) -> Path:
    """Not by TMPDIR, in which a SuperLink and a launcher may differ."""
    return Path("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()) / f"fewfed-{ticket}.json"
