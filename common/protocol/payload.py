"""What travels between the server and a device: a few JSON fields and named arrays."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy

Arrays = dict[str, np.ndarray]

# The arrays of a model that `apply_head` reads.
HEAD = ("head_weight", "head_bias", "prompt_weight", "head_centre", "head_projection")
PROTOCOL = 3  # rises whenever a request or a reply changes; a device that gives none speaks 1
SERVER = "server"  # the worker that holds the server's labels
LEVEL = "level."  # and a depth: the flat weights of a model below the deepest
MOST_MESSAGE_BYTES = 2_000_000_000  # gRPC carries little more
_FIELDS = "__fields__"


@dataclass(frozen=True)
class Payload:
    fields: dict[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(self.to_arrays())

    def to_arrays(self) -> Arrays:
        """With the fields as one more array, of bytes."""
        arrays = {name: np.asarray(array, order="C") for name, array in self.arrays.items()}
        return {**arrays, _FIELDS: np.frombuffer(self._json(), np.uint8)}

    @classmethod
    def from_bytes(cls, content: bytes) -> "Payload":
        return cls.from_arrays(safetensors.numpy.load(content))

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Payload":
        return cls(json.loads(arrays.pop(_FIELDS).tobytes()), dict(sorted(arrays.items())))

    @classmethod
    def failure(cls, reason: str, *, absent: bool = False) -> "Payload":
        return cls({"error": reason, "absent": absent})

    @property
    def error(self) -> str | None:
        """Why there is no reply, fit to print."""
        if "error" not in self.fields:
            return None
        return "".join(filter(str.isprintable, str(self.fields["error"])[:300])) or "it gave no reason"

    @property
    def absent(self) -> bool:
        """After a failure: the device may well answer if it is asked again."""
        return self.fields.get("absent") is True

    @property
    def size_bytes(self) -> int:
        return len(self._json()) + sum(array.nbytes for array in self.arrays.values())

    def _json(self) -> bytes:
        return json.dumps(self.fields, separators=(",", ":")).encode()
