"""Pairwise masks: what a request says of them, the mask that a seed gives, and the repair after a dropout.

Two devices share a seed. One adds its mask and the other subtracts it, so it cancels in their sum. Seeds
between pod-mates are *inner*, and never leave a device. Those with its other neighbours are *outer*.
"""

from typing import Annotated

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from pydantic import BaseModel, Field

from fewfed.common.protocol.consent import Key
from fewfed.common.protocol.fixed_point import CHUNK_WORDS
from fewfed.common.protocol.message import Reply, Request
from fewfed.common.protocol.payload import Payload

MASKING = "masking"  # the field of a request
WORDS, SEEDS = "words", "seeds"  # the one array of a masked reply, and of the reply to `Reveal`
SEED_BYTES = 32
Token = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


class Masking(BaseModel, frozen=True):
    """With whom one device masks one reply."""

    run: Token
    nonce: Token
    pod: list[Key]  # with its own
    neighbours: list[Key]  # in other pods
    summands: int  # at most

    def attached(self, request: Payload) -> Payload:
        return Payload(request.fields | {MASKING: self.model_dump()}, request.arrays)


class Reveal(Request[Reply]):
    """Answered with a row of SEEDS for each of these neighbours: the outer seed under that nonce."""

    verb = "reveal"

    nonce: Token
    neighbours: list[Key]


def add_mask(words: np.ndarray, seed: bytes, own: str, other: str) -> None:
    """In place, as the holder of the key `own` does. With the two keys swapped, it takes the mask off."""
    stream = Cipher(algorithms.ChaCha20(seed, bytes(16)), None).encryptor()  # a seed is used only once
    combine, zeros = np.add if own < other else np.subtract, memoryview(bytes(8 * CHUNK_WORDS))
    for start in range(0, len(words), CHUNK_WORDS):
        part = words[start : start + CHUNK_WORDS]
        combine(part, np.frombuffer(stream.update(zeros[: part.nbytes]), "<u8"), out=part)
